//! The side of a TLS connection that listens.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use geminga_shard::BufferPool;
use geminga_shard::net::Stream;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::NoServerSessionStorage;
use rustls::sign::SingleCertAndKey;
use rustls::{CertificateError, Error, RootCertStore, ServerConfig, ServerConnection};

use super::files::{self, Pair};
use super::verify::{self, Admits, Verifier};
use super::{Failure, FileError, Renewable, TlsStream, legacy, provider};

#[derive(Clone, Debug)]
pub struct ServerFiles {
    /// The server's own first, then any intermediate ones. It may be the same file as `key`.
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// With this, clients are asked for a certificate, and one that is not from here is refused.
    pub clients_ca: Option<PathBuf>,
    /// Also refuses a client that shows none. It needs `clients_ca`.
    pub requires_certificate: bool,
}

/// What a server shows its clients, and demands of them.
#[derive(Clone)]
pub struct Acceptor(Renewable<Arc<ServerConfig>>);

impl Acceptor {
    /// How long a client has for its handshake: a few round trips, each with a loss.
    pub const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(10);

    /// How long it has while others wait for its place.
    pub const CROWDED_HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(1);

    /// Blocks.
    pub fn load(files: ServerFiles) -> Result<Self, FileError> {
        assert!(files.clients_ca.is_some() || !files.requires_certificate);
        let watched = [&files.certificate, &files.key]
            .into_iter()
            .chain(&files.clients_ca);
        let watched = watched.cloned().collect();
        Renewable::new("the certificates for clients", watched, move || {
            files.load()
        })
        .map(Self)
    }

    /// Takes up files that have changed, blocking. Call it about once a second.
    pub fn renew(&self) {
        self.0.renew();
    }

    /// For one connection, since a later one may get another.
    pub fn config(&self) -> Arc<ServerConfig> {
        self.0.current()
    }
}

/// Shakes hands with a client. The caller limits the time.
pub async fn accept(
    config: Arc<ServerConfig>,
    stream: Stream,
    pool: &BufferPool,
) -> io::Result<TlsStream> {
    let session = ServerConnection::new(config).map_err(Failure::from)?;
    TlsStream::handshake(session.into(), stream, pool).await
}

impl ServerFiles {
    fn load(&self) -> Result<Arc<ServerConfig>, FileError> {
        let pair = Pair {
            certificate: (&self.certificate, "the server's certificate"),
            key: (&self.key, "the server's key"),
        };
        let own = pair.load(|own, _| why_unfit(own).map_or(Ok(()), Err))?;
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("ring has TLS 1.2 and 1.3");
        let config = match &self.clients_ca {
            None => config.with_no_client_auth(),
            Some(path) => {
                let roots = Arc::new(files::roots(path, "the clients' CA")?);
                let admits = match self.requires_certificate {
                    true => Admits::CertifiedClients,
                    false => Admits::AnyClients,
                };
                config.with_client_cert_verifier(Arc::new(Verifier::new(roots, admits)))
            }
        };
        let mut config = config.with_cert_resolver(Arc::new(SingleCertAndKey::from(own)));
        // Most clients ask for AES-256 first, which costs the server more.
        config.ignore_client_order = true;
        Ok(Arc::new(without_resumption(config)))
    }
}

/// What every client would object to, whichever CA it trusts. webpki looks at that before the issuer.
fn why_unfit(own: &CertificateDer<'_>) -> Option<String> {
    use CertificateError::{InvalidPurpose, InvalidPurposeContext};
    let (nobody, own) = (RootCertStore::empty(), legacy::readable(own));
    match verify::as_server(&nobody, &own, &[], UnixTime::now()).err()? {
        Error::InvalidCertificate(InvalidPurpose | InvalidPurposeContext { .. }) => {
            Some("it is not for a server: its extended key usage lacks serverAuth".into())
        }
        other => files::why_untimely(&other),
    }
}

/// A resumed session shows no certificate, and would outlive one that has expired.
pub(crate) fn without_resumption(mut config: ServerConfig) -> ServerConfig {
    config.send_tls13_tickets = 0;
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config
}
