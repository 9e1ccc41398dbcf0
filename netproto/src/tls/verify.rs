//! Whose certificate a listener accepts.

use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::{CertificateDer, TrustAnchor, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};

use super::{legacy, provider};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Admits {
    /// Also those that show no certificate.
    AnyClients,
    CertifiedClients,
    /// Their certificates must be good for a server too, which one issued to a client should not be.
    Nodes,
}

#[derive(Debug)]
pub(crate) struct Verifier {
    roots: Arc<RootCertStore>,
    admits: Admits,
    webpki: Arc<dyn ClientCertVerifier>,
}

impl Verifier {
    /// `roots` is not empty.
    pub fn new(roots: Arc<RootCertStore>, admits: Admits) -> Self {
        let webpki = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider()).build();
        Self {
            webpki: webpki.expect("there is a CA"),
            roots,
            admits,
        }
    }

    pub fn verify(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        if self.admits == Admits::Nodes {
            as_server(&self.roots, own, intermediates, now)?;
        } else if let Some(upgraded) = legacy::upgrade(own) {
            return upgraded.verify_as_client(&self.roots, intermediates, now);
        }
        self.webpki
            .verify_client_cert(own, intermediates, now)
            .map(drop)
    }
}

/// Every check that a client makes, but that of the name.
pub(super) fn as_server(
    roots: &RootCertStore,
    own: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
    now: UnixTime,
) -> Result<(), Error> {
    let (own, algorithms) = (
        ParsedCertificate::try_from(own)?,
        provider().signature_verification_algorithms,
    );
    verify_server_cert_signed_by_trust_anchor(&own, roots, intermediates, now, algorithms.all)
}

/// Whether a CA has the key of one of `roots`, or names one of them as its issuer without being a
/// root itself. Two roots may well have the same name.
pub(crate) fn is_under(roots: &RootCertStore, ca: &CertificateDer<'_>) -> bool {
    let ca = legacy::readable(ca);
    let parsed = webpki::anchor_from_trusted_cert(&ca).ok();
    let has_key_of = |root: &TrustAnchor<'_>| {
        (parsed.as_ref())
            .is_some_and(|it| it.subject_public_key_info == root.subject_public_key_info)
    };
    let named = webpki::EndEntityCert::try_from(&ca).ok();
    let issuer = named
        .as_ref()
        .filter(|it| it.issuer() != it.subject())
        .map(|it| it.issuer());
    (roots.roots.iter()).any(|root| has_key_of(root) || issuer == Some(&*root.subject))
}

impl ClientCertVerifier for Verifier {
    fn client_auth_mandatory(&self) -> bool {
        self.admits != Admits::AnyClients
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        // Given names, Go and Java show no certificate unless one of them issued it. A client with
        // an untrusted one would then be let in as anonymous, and nobody would learn why.
        &[]
    }

    fn verify_client_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify(own, intermediates, now)
            .map(|()| ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki
            .verify_tls12_signature(message, &legacy::readable(own), signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki
            .verify_tls13_signature(message, &legacy::readable(own), signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki.supported_verify_schemes()
    }
}
