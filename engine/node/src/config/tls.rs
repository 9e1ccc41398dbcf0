//! The `[tls]` table, and the ports that a process opens with and without it.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use documented::DocumentedFields;
use geminga_netproto::tls::{Acceptor, ServerFiles};
use serde::{Deserialize, Serialize};

use super::Keys;

const PORT_DEFAULT: u16 = 6651;
const HTTP_PORT_DEFAULT: u16 = 8443;

#[derive(Clone, Debug, Default, Serialize, Deserialize, DocumentedFields)]
#[serde(default)]
pub struct TlsKeys {
    /// The server's certificate, then any intermediates, as a [PEM file](tls.md#files). It turns
    /// [TLS](tls.md) on.
    cert_file: Option<PathBuf>,
    /// The key of `tls.cert_file`. Both may be in one file.
    key_file: Option<PathBuf>,
    /// Asks clients for a certificate, and refuses one that is not from these CAs.
    pub client_ca_file: Option<PathBuf>,
    /// Also refuses a client that shows no certificate.
    pub(super) require_client_certificate: bool,
    /// The port for `pulsar+ssl://`; 6651 once TLS is on. With 0 a free one is picked.
    port: Option<u16>,
    /// The port for `https://`; 8443 once TLS is on. With 0 a free one is picked.
    http_port: Option<u16>,
    /// Leaves `port`, `http_port` and the shards' plain ports closed.
    pub only: bool,
    /// Also takes [QUIC](links.md#quic) from other clusters, on UDP at the number of each
    /// `pulsar+ssl://` port.
    pub quic: bool,
}

impl TlsKeys {
    pub fn is_on(&self) -> bool {
        self.cert_file.is_some()
    }

    pub fn port(&self) -> u16 {
        self.port.unwrap_or(PORT_DEFAULT)
    }

    pub fn http_port(&self) -> u16 {
        self.http_port.unwrap_or(HTTP_PORT_DEFAULT)
    }

    pub(super) fn check(&self) -> Result<()> {
        let given = [
            ("key_file", self.key_file.is_some()),
            ("client_ca_file", self.client_ca_file.is_some()),
            (
                "require_client_certificate",
                self.require_client_certificate,
            ),
            ("port", self.port.is_some()),
            ("http_port", self.http_port.is_some()),
            ("only", self.only),
            ("quic", self.quic),
        ];
        if let Some((key, _)) = given
            .iter()
            .find(|(_, is_given)| *is_given && !self.is_on())
        {
            bail!("tls.{key} needs tls.cert_file to turn TLS on");
        }
        ensure!(
            self.key_file.is_some() || !self.is_on(),
            "tls.cert_file needs tls.key_file, which may name the same file"
        );
        ensure!(
            self.client_ca_file.is_some() || !self.require_client_certificate,
            "tls.require_client_certificate needs tls.client_ca_file"
        );
        Ok(())
    }

    /// Blocks. `None` if TLS is off.
    pub fn acceptor(&self) -> Result<Option<Acceptor>> {
        let Some((certificate, key)) = self.cert_file.clone().zip(self.key_file.clone()) else {
            return Ok(None);
        };
        Ok(Some(Acceptor::load(ServerFiles {
            certificate,
            key,
            clients_ca: self.client_ca_file.clone(),
            requires_certificate: self.require_client_certificate,
        })?))
    }
}

impl Keys {
    /// The binary protocol's and HTTP's, each after its key.
    pub(super) fn ports(&self) -> impl Iterator<Item = (&'static str, u16)> {
        let tls = &self.tls;
        let plain = [("port", self.port), ("http_port", self.http_port)];
        let secure = [("tls.port", tls.port()), ("tls.http_port", tls.http_port())];
        let (plain, secure) = ((!tls.only).then_some(plain), tls.is_on().then_some(secure));
        plain.into_iter().chain(secure).flatten()
    }

    pub(super) fn check_ports_differ(&self) -> Result<()> {
        for (index, (key, port)) in self.ports().enumerate() {
            let is_same = |&(_, other): &_| port != 0 && other == port;
            if let Some((other, _)) = self.ports().skip(index + 1).find(is_same) {
                bail!("{key} and {other} must differ, but both are {port}");
            }
        }
        Ok(())
    }

    /// How many ports `shard_port_base` takes: the plain ones, and then those for TLS.
    pub fn shard_port_count(&self, shards: usize) -> usize {
        shards * (usize::from(!self.tls.only) + usize::from(self.tls.is_on()))
    }
}
