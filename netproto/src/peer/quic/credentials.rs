//! A node's certificate and key, and the CAs whose certificates it takes for its cluster's.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{CertificateError, CipherSuite, ClientConfig, Error, RootCertStore, ServerConfig};

use super::pem;

pub(super) const ALPN: &[u8] = b"geminga-peer";

#[derive(Debug, thiserror::Error)]
#[error("cannot use {} as {role}: {problem}", path.display())]
pub struct CredentialsError {
    path: PathBuf,
    role: &'static str,
    problem: String,
}

/// What a node shows and demands, whether it dials or listens.
#[derive(Clone)]
pub struct Credentials {
    pub(super) dialling: Arc<QuicClientConfig>,
    pub(super) listening: Arc<QuicServerConfig>,
}

impl Credentials {
    /// Reads three PEM files, blocking. `certificate` has the node's own first, then any
    /// intermediate ones, and may be the same file as `key`.
    ///
    /// It is checked as a peer would check it, so that a mistake is reported by the node that has
    /// it, at start.
    pub fn load(ca: &Path, certificate: &Path, key: &Path) -> Result<Self, CredentialsError> {
        let blame = |path: &Path, role, problem| CredentialsError {
            path: path.to_owned(),
            role,
            problem,
        };
        let bad_ca = |problem| blame(ca, "the cluster's CA", problem);
        let bad_certificate = |problem| blame(certificate, "this node's certificate", problem);
        let bad_key = |problem| blame(key, "this node's key", problem);

        // rustls warns that ring has no post-quantum key exchange. It is used for its simple build.
        #[allow(deprecated)]
        let mut provider = ring::default_provider();
        // Quicker than rustls's first choice, and as strong as the key exchange.
        let preferred = CipherSuite::TLS13_AES_128_GCM_SHA256;
        (provider.cipher_suites).sort_by_key(|suite| suite.suite() != preferred);
        let provider = Arc::new(provider);
        let roots = Arc::new(roots(ca).map_err(bad_ca)?);
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone())
            .build()
            .map_err(|error| bad_ca(error.to_string()))?;

        let chain = pem::certificates(certificate).map_err(bad_certificate)?;
        check(&chain, &roots, &*verifier, &provider)
            .map_err(|error| bad_certificate(why_untrusted(error, ca)))?;

        let key = pem::key(key).map_err(bad_key)?;
        let own = CertifiedKey::from_der(chain, key, &provider).map_err(|error| {
            bad_key(match error {
                Error::InconsistentKeys(_) => format!(
                    "it does not belong to the first certificate in {}",
                    certificate.display()
                ),
                _ => {
                    "it is not an ECDSA P-256 or P-384, Ed25519 or 2048 to 4096-bit RSA key".into()
                }
            })
        })?;
        Ok(Credentials::new(own, roots, verifier, provider))
    }

    fn new(
        own: CertifiedKey,
        roots: Arc<RootCertStore>,
        verifier: Arc<dyn ClientCertVerifier>,
        provider: Arc<CryptoProvider>,
    ) -> Credentials {
        const SUPPORTED: &str = "ring has TLS 1.3 and the cipher that QUIC starts with";
        let own = Arc::new(SingleCertAndKey::from(own));
        let mut dialling = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])
            .expect(SUPPORTED)
            .with_root_certificates(roots)
            .with_client_cert_resolver(own.clone());
        dialling.alpn_protocols = vec![ALPN.to_vec()];
        let mut listening = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])
            .expect(SUPPORTED)
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(own);
        listening.alpn_protocols = vec![ALPN.to_vec()];
        // A resumed session shows no certificate, and would outlive one that has expired.
        listening.send_tls13_tickets = 0;
        Credentials {
            dialling: Arc::new(dialling.try_into().expect(SUPPORTED)),
            listening: Arc::new(listening.try_into().expect(SUPPORTED)),
        }
    }
}

fn roots(path: &Path) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    for (number, certificate) in (1..).zip(pem::certificates(path)?) {
        roots
            .add(certificate)
            .map_err(|_| format!("certificate {number} in it is damaged"))?;
    }
    Ok(roots)
}

fn check(
    chain: &[CertificateDer<'_>],
    roots: &RootCertStore,
    verifier: &dyn ClientCertVerifier,
    provider: &CryptoProvider,
) -> Result<(), Error> {
    let (own, intermediates) = chain.split_first().ok_or(Error::NoCertificatesPresented)?;
    let (now, algorithms) = (UnixTime::now(), provider.signature_verification_algorithms);
    verifier.verify_client_cert(own, intermediates, now)?;
    let own = ParsedCertificate::try_from(own)?;
    verify_server_cert_signed_by_trust_anchor(&own, roots, intermediates, now, algorithms.all)
}

fn why_untrusted(error: Error, ca: &Path) -> String {
    use CertificateError::*;
    match error {
        Error::InvalidCertificate(UnknownIssuer | BadSignature) => format!(
            "no CA in {} signed it; if an intermediate one did, add that to the end of this file",
            ca.display()
        ),
        Error::InvalidCertificate(Expired | ExpiredContext { .. }) => "it has expired".into(),
        Error::InvalidCertificate(NotValidYet | NotValidYetContext { .. }) => {
            "it is not valid yet; check this machine's clock".into()
        }
        Error::InvalidCertificate(InvalidPurpose | InvalidPurposeContext { .. }) => {
            "a node both dials and listens, so its extended key usage must have clientAuth and \
             serverAuth"
                .into()
        }
        other => format!("it must start with an X.509 v3 certificate that is not a CA's ({other})"),
    }
}
