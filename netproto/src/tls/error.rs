//! What can be wrong with a file, and with a connection.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustls::{AlertDescription, Error};

use super::printable;
use crate::link::LinkError;

/// The first byte of every TLS connection, in either direction, unless that is an alert.
pub const RECORD_HANDSHAKE: u8 = 0x16;
pub(super) const RECORD_ALERT: u8 = 0x15;

#[derive(Debug, thiserror::Error)]
#[error("cannot use {} as {role}: {problem}", path.display())]
pub struct FileError {
    path: PathBuf,
    role: &'static str,
    problem: String,
}

impl FileError {
    pub fn new(path: &Path, role: &'static str, problem: impl ToString) -> Self {
        Self {
            path: path.to_owned(),
            role,
            problem: problem.to_string(),
        }
    }
}

/// Why TLS ended a connection. It travels inside an `io::Error`.
///
/// A client's part of a TLS 1.3 handshake ends before the server has judged its certificate, so it
/// hears of a refusal from its first read.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// No alert has been sent, so the other side can be answered in its own protocol.
    #[error("the other side does not speak TLS")]
    NotTls,
    #[error("the other side is not trusted ({0})")]
    Distrusts(String),
    #[error("the other side does not accept our certificate, or wants one ({0})")]
    Distrusted(String),
    #[error("TLS failed: {0}")]
    Broken(String),
}

impl Failure {
    pub fn within(error: &io::Error) -> Option<&Failure> {
        error.get_ref()?.downcast_ref()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use AlertDescription::*;
        let why = printable(&error.to_string());
        match error {
            Error::InvalidCertificate(_) | Error::NoCertificatesPresented => Self::Distrusts(why),
            Error::AlertReceived(
                BadCertificate
                | UnsupportedCertificate
                | CertificateRevoked
                | CertificateExpired
                | CertificateUnknown
                | CertificateRequired
                | UnknownCA
                | AccessDenied
                | DecryptError,
            ) => Self::Distrusted(why),
            _ => Self::Broken(why),
        }
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        let kind = match failure {
            Failure::Distrusts(_) | Failure::Distrusted(_) => ErrorKind::PermissionDenied,
            Failure::NotTls | Failure::Broken(_) => ErrorKind::InvalidData,
        };
        io::Error::new(kind, failure)
    }
}

/// Whether a plain link failed because it took the start of a TLS record for a frame's length.
pub fn was_read_as_frame(error: &LinkError) -> bool {
    let LinkError::Oversize { bytes, .. } = *error else {
        return false;
    };
    matches!(
        (bytes as u32).to_be_bytes(),
        [RECORD_HANDSHAKE | RECORD_ALERT, 3, ..]
    )
}
