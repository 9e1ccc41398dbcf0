//! A node's certificate and key, and the CAs whose certificates it takes for its cluster's.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::UnixTime;
use rustls::sign::SingleCertAndKey;
use rustls::version::TLS13;
use rustls::{CertificateError, ClientConfig, Error, RootCertStore, ServerConfig};

use crate::tls::files::{self, Pair};
use crate::tls::verify::{Admits, Verifier};
use crate::tls::{self, Connector, FileError, Renewable, pem};

const CA: &str = "the cluster's CA";
const CERTIFICATE: &str = "this node's certificate";
const KEY: &str = "this node's key";

/// What a node shows and demands, whether it dials or listens.
#[derive(Clone)]
pub struct Credentials(Renewable<Configs>);

#[derive(Clone)]
struct Configs {
    dialling: Arc<ClientConfig>,
    proxying: Arc<ClientConfig>,
    listening: Arc<ServerConfig>,
}

impl Credentials {
    /// By this a handshake says that it is a node's.
    pub const ALPN: &[u8] = b"geminga-peer";

    /// By this it says that the node makes its clients' HTTP requests, and claims no right of its own.
    pub const PROXY_ALPN: &[u8] = b"geminga-proxy";

    /// Reads three PEM files, blocking. `certificate` has the node's own first, then any
    /// intermediate ones, and may be the same file as `key`.
    ///
    /// It is checked as a peer would check it, so that a mistake is reported by the node that has
    /// it, at start.
    pub fn load(ca: &Path, certificate: &Path, key: &Path) -> Result<Self, FileError> {
        Self::load_apart_from(None, ca, certificate, key)
    }

    /// Also refuses a `ca` under which a certificate from `clients_ca` could pass for a node's.
    pub fn load_apart_from(
        clients_ca: Option<&Path>,
        ca: &Path,
        certificate: &Path,
        key: &Path,
    ) -> Result<Self, FileError> {
        let own = [ca, certificate, key].map(PathBuf::from);
        let clients_ca = clients_ca.map(PathBuf::from);
        let watched = own.iter().chain(&clients_ca).cloned().collect();
        let load = move || Configs::load(&own, clients_ca.as_deref());
        Renewable::new("the certificates for other nodes", watched, load).map(Self)
    }

    /// Takes up files that have changed, blocking. Call it about once a second.
    pub fn renew(&self) {
        self.0.renew();
    }

    pub fn connector(&self) -> Connector {
        self.0.current().dialling.into()
    }

    pub fn proxy_connector(&self) -> Connector {
        self.0.current().proxying.into()
    }

    pub fn listening(&self) -> Arc<ServerConfig> {
        self.0.current().listening
    }
}

impl Configs {
    fn load(
        [ca, certificate, key]: &[PathBuf; 3],
        clients_ca: Option<&Path>,
    ) -> Result<Self, FileError> {
        let roots = Arc::new(files::roots(ca, CA)?);
        if let Some(clients_ca) = clients_ca {
            keep_apart(&roots, ca, clients_ca)?;
        }
        let verifier = Arc::new(Verifier::new(roots.clone(), Admits::Nodes));
        let pair = Pair {
            certificate: (certificate, CERTIFICATE),
            key: (key, KEY),
        };
        let own = pair.load(|own, intermediates| {
            let verified = verifier.verify(own, intermediates, UnixTime::now());
            verified.map_err(|error| why_untrusted(error, ca))
        })?;

        const SUPPORTED: &str = "ring has TLS 1.3";
        let own = Arc::new(SingleCertAndKey::from(own));
        let mut dialling = ClientConfig::builder_with_provider(tls::provider())
            .with_protocol_versions(&[&TLS13])
            .expect(SUPPORTED)
            .with_root_certificates(roots)
            .with_client_cert_resolver(own.clone());
        let mut proxying = dialling.clone();
        dialling.alpn_protocols = vec![Credentials::ALPN.to_vec()];
        proxying.alpn_protocols = vec![Credentials::PROXY_ALPN.to_vec()];
        let listening = ServerConfig::builder_with_provider(tls::provider())
            .with_protocol_versions(&[&TLS13])
            .expect(SUPPORTED)
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(own);
        let mut listening = tls::without_resumption(listening);
        listening.alpn_protocols = vec![Credentials::ALPN.into(), Credentials::PROXY_ALPN.into()];
        Ok(Configs {
            dialling: Arc::new(dialling),
            proxying: Arc::new(proxying),
            listening: Arc::new(listening),
        })
    }
}

/// No CA of the clients may be one of the cluster's, or be issued by one.
fn keep_apart(roots: &RootCertStore, ca: &Path, clients_ca: &Path) -> Result<(), FileError> {
    let blame = |problem| FileError::new(clients_ca, "the clients' CA", problem);
    let theirs = pem::certificates(clients_ca).map_err(blame)?;
    match theirs.iter().any(|it| tls::verify::is_under(roots, it)) {
        false => Ok(()),
        true => Err(FileError::new(
            ca,
            CA,
            format!(
                "a client's certificate from {} could pass for a node's; give the nodes a CA of their own",
                clients_ca.display()
            ),
        )),
    }
}

fn why_untrusted(error: Error, ca: &Path) -> String {
    use CertificateError::*;
    files::why_untimely(&error).unwrap_or_else(|| match error {
        Error::InvalidCertificate(UnknownIssuer | BadSignature) => format!(
            "no CA in {} signed it; if an intermediate one did, add that to the end of this file",
            ca.display()
        ),
        Error::InvalidCertificate(InvalidPurpose | InvalidPurposeContext { .. }) => {
            "a node both dials and listens, so its extended key usage must have clientAuth and \
             serverAuth"
                .into()
        }
        other => format!("it must start with an X.509 v3 certificate that is not a CA's ({other})"),
    })
}
