//! A CA that issues the tests' certificates, and the files that they are saved in.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use der::asn1::{AnyRef, BitStringRef};
use der::{Decode, Encode};
use geminga_netproto::peer::{Credentials, Quic, Transport};
use geminga_netproto::tls::FileError;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SigningKey,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tempfile::TempDir;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

fn ca_named(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

pub fn section(label: &str, der: &[u8]) -> String {
    format!(
        "-----BEGIN {label}-----\n{}\n-----END {label}-----\n",
        BASE64_STANDARD.encode(der)
    )
}

impl Authority {
    pub fn new(name: &str) -> Authority {
        let key = KeyPair::generate().unwrap();
        Authority(CertifiedIssuer::self_signed(ca_named(name), key).unwrap())
    }

    pub fn intermediate(&self) -> Authority {
        let key = KeyPair::generate().unwrap();
        Authority(CertifiedIssuer::signed_by(ca_named("intermediate"), key, &self.0).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// The files of a node on loopback that trusts this CA alone.
    pub fn issue(&self) -> Files {
        self.issue_with(|_| {})
    }

    pub fn issue_with(&self, change: impl FnOnce(&mut CertificateParams)) -> Files {
        let mut params = CertificateParams::new(["localhost".into(), "127.0.0.1".into()]).unwrap();
        change(&mut params);
        let key = KeyPair::generate().unwrap();
        Files {
            ca: self.pem(),
            certificate: params.signed_by(&key, &self.0).unwrap().pem(),
            key: key.serialize_pem(),
        }
    }

    /// Signs the certificate again as one of X.509 version 1, which has no extensions.
    pub fn as_version_1(&self, files: Files) -> Files {
        let modern = CertificateDer::from_pem_slice(files.certificate.as_bytes()).unwrap();
        let [body, algorithm, _] = <[AnyRef; 3]>::from_der(&modern).unwrap();
        let fields: Vec<AnyRef> = body.decode_as().unwrap();
        let body = fields[1..7].to_vec().to_der().unwrap();
        let signature = self.0.key().sign(&body).unwrap();
        let signature = BitStringRef::from_bytes(&signature)
            .unwrap()
            .to_der()
            .unwrap();
        let [body, signature] = [&body, &signature].map(|it| AnyRef::from_der(it).unwrap());
        Files {
            certificate: section(
                "CERTIFICATE",
                &[body, algorithm, signature].to_der().unwrap(),
            ),
            ..files
        }
    }
}

#[derive(Clone)]
pub struct Files {
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

impl Files {
    /// The CA, the certificate and the key.
    pub fn save(&self, dir: &TempDir) -> [PathBuf; 3] {
        let save = |name, text| {
            let path = dir.path().join(name);
            std::fs::write(&path, text).unwrap();
            path
        };
        [
            save("ca.pem", &self.ca),
            save("node.pem", &self.certificate),
            save("node.key", &self.key),
        ]
    }

    pub fn load(&self) -> Result<Credentials, FileError> {
        let dir = TempDir::new().unwrap();
        let [ca, certificate, key] = self.save(&dir);
        Credentials::load(&ca, &certificate, &key)
    }

    pub fn over_tcp(&self) -> Transport {
        Transport::Tls(self.load().unwrap())
    }

    pub fn transport(&self) -> Transport {
        self.transport_from_port(None)
    }

    pub fn transport_from_port(&self, first_shard_port: Option<u16>) -> Transport {
        Transport::Quic(Quic {
            credentials: self.load().unwrap(),
            first_shard_port,
        })
    }
}
