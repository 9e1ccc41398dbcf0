//! Certificates of X.509 version 1, which webpki does not read and Pulsar accepts. Before OpenSSL
//! 3.2, `openssl x509 -req` made them unless it was given extensions.
//!
//! Such a certificate says the same as one of version 3 with no extensions. So webpki is shown
//! that one, and makes all its checks, while the signature is checked over the original bytes.

use der::asn1::AnyRef;
use der::{Decode, Encode, Tag, Tagged};
use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, SignatureVerificationAlgorithm, UnixTime,
};
use rustls::{CertificateError, Error, RootCertStore};
use webpki::{EndEntityCert, KeyUsage};

use super::provider;

/// The field that opens a certificate of version 3.
const VERSION_3: [u8; 5] = [0xa0, 3, 2, 1, 2];

/// Serial number, algorithm, issuer, validity, subject and key.
const VERSION_1_FIELDS: usize = 6;

pub(super) struct Upgraded {
    certificate: CertificateDer<'static>,
    /// Its signed part, and what the issuer really signed.
    shown: Vec<u8>,
    signed: Vec<u8>,
}

/// `None` unless the certificate is of version 1.
pub(super) fn upgrade(certificate: &[u8]) -> Option<Upgraded> {
    let [body, algorithm, signature] = <[AnyRef; 3]>::from_der(certificate).ok()?;
    let fields: [AnyRef; VERSION_1_FIELDS] = body.decode_as().ok()?;
    if fields[0].tag() != Tag::Integer {
        return None;
    }
    let contents = [&VERSION_3, body.value()].concat();
    let shown = AnyRef::new(Tag::Sequence, &contents).ok()?;
    Some(Upgraded {
        certificate: [shown, algorithm, signature].to_der().ok()?.into(),
        shown: shown.to_der().ok()?,
        signed: body.to_der().ok()?,
    })
}

/// The certificate in a form that webpki can take the key, names and dates from.
pub(super) fn readable<'a>(certificate: &'a [u8]) -> CertificateDer<'a> {
    upgrade(certificate).map_or(certificate.into(), |upgraded| upgraded.certificate)
}

impl Upgraded {
    pub fn verify_as_client(
        &self,
        roots: &RootCertStore,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        let known = provider().signature_verification_algorithms.all;
        let algorithms: Vec<_> = known.iter().map(|&it| OverOriginal(it, self)).collect();
        let algorithms: Vec<_> = algorithms.iter().map(|it| it as _).collect();
        let verified = EndEntityCert::try_from(&self.certificate).and_then(|own| {
            let usage = KeyUsage::client_auth();
            own.verify_for_usage(
                &algorithms,
                &roots.roots,
                intermediates,
                now,
                usage,
                None,
                None,
            )
            .map(drop)
        });
        verified.map_err(|error| {
            Error::from(match error {
                webpki::Error::CertExpired { .. } => CertificateError::Expired,
                webpki::Error::CertNotValidYet { .. } => CertificateError::NotValidYet,
                webpki::Error::UnknownIssuer => CertificateError::UnknownIssuer,
                _ => CertificateError::BadSignature,
            })
        })
    }
}

struct OverOriginal<'a>(&'static dyn SignatureVerificationAlgorithm, &'a Upgraded);

impl std::fmt::Debug for OverOriginal<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl SignatureVerificationAlgorithm for OverOriginal<'_> {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let Upgraded { shown, signed, .. } = self.1;
        let message = if message == shown { signed } else { message };
        self.0.verify_signature(key, message, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.0.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.0.signature_alg_id()
    }
}
