//! A CA for the tests, and the certificates that it issues.

use std::path::{Path, PathBuf};

use geminga_netproto::tls::{ClientFiles, Connector};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::scratch;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// In PEM.
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

fn named(common_name: &str, hosts: &[&str]) -> CertificateParams {
    let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
    let mut params = CertificateParams::new(hosts).unwrap();
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    params
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = named(name, &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn issue(&self, common_name: &str, hosts: &[&str]) -> Pair {
        let key = KeyPair::generate().unwrap();
        Pair {
            certificate: named(common_name, hosts)
                .signed_by(&key, &self.0)
                .unwrap()
                .pem(),
            key: key.serialize_pem(),
        }
    }

    /// A client that trusts this CA alone.
    pub fn connector(&self, shows: Option<&Pair>) -> Connector {
        let dir = scratch();
        let ca = dir.path().join("ca.pem");
        std::fs::write(&ca, self.pem()).unwrap();
        let files = ClientFiles {
            ca: Some(ca),
            identity: shows.map(|pair| pair.save(dir.path(), "client")),
        };
        Connector::load(&files).unwrap()
    }
}

impl Pair {
    /// As `NAME.pem` and `NAME.key`.
    pub fn save(&self, dir: &Path, name: &str) -> (PathBuf, PathBuf) {
        let save = |extension, text| {
            let path = dir.join(format!("{name}.{extension}"));
            std::fs::write(&path, text).unwrap();
            path
        };
        (save("pem", &self.certificate), save("key", &self.key))
    }
}
