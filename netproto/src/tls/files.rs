//! From PEM files to the keys and CAs that rustls works with.

use std::path::Path;

use rustls::pki_types::CertificateDer;
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, Error, RootCertStore};

use super::{FileError, legacy, pem, provider};

pub(crate) fn roots(path: &Path, role: &'static str) -> Result<RootCertStore, FileError> {
    let blame = |problem| FileError::new(path, role, problem);
    let mut roots = RootCertStore::empty();
    for (number, certificate) in (1..).zip(pem::certificates(path).map_err(blame)?) {
        roots
            .add(certificate)
            .map_err(|_| blame(format!("certificate {number} in it is damaged")))?;
    }
    Ok(roots)
}

/// Two files, or one twice, each with what an error calls it.
pub(crate) struct Pair<'a> {
    pub certificate: (&'a Path, &'static str),
    pub key: (&'a Path, &'static str),
}

impl Pair<'_> {
    /// `check` may object to the first certificate, given those that follow it.
    pub fn load(
        self,
        check: impl FnOnce(&CertificateDer<'_>, &[CertificateDer<'_>]) -> Result<(), String>,
    ) -> Result<CertifiedKey, FileError> {
        let Self { certificate, key } = self;
        let bad_certificate = |problem| FileError::new(certificate.0, certificate.1, problem);
        let bad_key = |problem| FileError::new(key.0, key.1, problem);

        let chain = pem::certificates(certificate.0).map_err(bad_certificate)?;
        check(&chain[0], &chain[1..]).map_err(bad_certificate)?;
        let secret = pem::key(key.0).map_err(bad_key)?;
        let signer = provider()
            .key_provider
            .load_private_key(secret)
            .map_err(|_| {
                bad_key(
                    "it is not an ECDSA P-256 or P-384, Ed25519 or 2048 to 4096-bit RSA key".into(),
                )
            })?;
        let readable = vec![legacy::readable(&chain[0]).into_owned()];
        match CertifiedKey::new(readable, signer.clone()).keys_match() {
            Ok(()) => Ok(CertifiedKey::new(chain, signer)),
            Err(Error::InconsistentKeys(_)) => Err(bad_key(format!(
                "it does not belong to the first certificate in {}",
                certificate.0.display()
            ))),
            Err(error) => Err(bad_certificate(format!(
                "its first certificate is damaged ({error})"
            ))),
        }
    }
}

pub(crate) fn why_untimely(error: &Error) -> Option<String> {
    use CertificateError::*;
    match error {
        Error::InvalidCertificate(Expired | ExpiredContext { .. }) => Some("it has expired".into()),
        Error::InvalidCertificate(NotValidYet | NotValidYetContext { .. }) => {
            Some("it is not valid yet; check this machine's clock".into())
        }
        _ => None,
    }
}
