//! What etcd is shown: a certificate, a user's password, or both. The files are read for each new
//! connection or token, so they can be replaced while a node runs.

use std::path::{Path, PathBuf};

use documented::DocumentedFields;
use geminga_netproto::tls::{ClientFiles, Connector, FileError, pem};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use super::{StartError, wire};
use crate::password;

/// The `[etcd]` table of the configuration.
#[derive(
    Clone, Debug, Default, PartialEq, serde::Deserialize, serde::Serialize, DocumentedFields,
)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The CAs of etcd's members. Turns on TLS to them.
    pub ca_file: Option<PathBuf>,
    /// A certificate to show to etcd.
    pub cert_file: Option<PathBuf>,
    /// The key of `etcd.cert_file`.
    pub key_file: Option<PathBuf>,
    /// A user of etcd.
    pub user: Option<String>,
    /// A file with the password of `etcd.user`.
    pub password_file: Option<PathBuf>,
}

impl Config {
    pub fn is_set(&self) -> bool {
        *self != Self::default()
    }

    /// The message starts with the name of the field.
    pub fn validate(&self) -> Result<(), &'static str> {
        if self.cert_file.is_some() != self.key_file.is_some() {
            Err("cert_file and etcd.key_file go together")
        } else if self.cert_file.is_some() && self.ca_file.is_none() {
            Err("cert_file needs etcd.ca_file, which turns TLS on")
        } else if self.user.is_some() != self.password_file.is_some() {
            Err("user and etcd.password_file go together")
        } else {
            Ok(())
        }
    }

    /// Finds now what would otherwise look like an etcd that is down.
    pub fn check(&self) -> Result<(), StartError> {
        self.validate().map_err(StartError::Config)?;
        if self.ca_file.is_some() {
            Connector::load(&ClientFiles {
                ca: self.ca_file.clone(),
                identity: self.cert_file.clone().zip(self.key_file.clone()),
            })?;
        }
        Ok(self.login().map(drop)?)
    }

    pub(super) fn tls(&self, host: &str) -> Result<Option<ClientTlsConfig>, FileError> {
        let Some(ca_file) = &self.ca_file else {
            return Ok(None);
        };
        let read = |path: &Path, key| pem::text(path).map_err(|why| FileError::new(path, key, why));
        let mut tls = ClientTlsConfig::new()
            .domain_name(host.trim_matches(['[', ']']))
            .ca_certificate(Certificate::from_pem(read(ca_file, "etcd.ca_file")?));
        if let (Some(certificate), Some(key)) = (&self.cert_file, &self.key_file) {
            let certificate = read(certificate, "etcd.cert_file")?;
            tls = tls.identity(Identity::from_pem(certificate, read(key, "etcd.key_file")?));
        }
        Ok(Some(tls))
    }

    pub(super) fn login(&self) -> Result<Option<wire::Login>, FileError> {
        let (Some(user), Some(path)) = (&self.user, &self.password_file) else {
            return Ok(None);
        };
        Ok(Some(wire::Login {
            user: user.clone(),
            password: password::read(path, "etcd.password_file")?,
        }))
    }
}
