//! Why a client is not let in.

use crate::ROLE_BYTES_MAX;
use crate::proof::PROOF_BYTES_MAX;

/// It holds nothing that the client sent, and so no secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("Credentials are required")]
    NoCredentials,
    #[error("This server does not take {0}")]
    MethodOff(&'static str),
    #[error("The credentials are over {} KiB", PROOF_BYTES_MAX >> 10)]
    TooLarge,
    #[error("The role is empty, over {ROLE_BYTES_MAX} bytes, or has a control character")]
    BadRole,

    #[error("The token is not valid: {0}")]
    Malformed(&'static str),
    #[error("The token is not valid: it is not signed")]
    Unsigned,
    #[error("The token is not valid: this server has no key for its algorithm and key id")]
    UnknownKey,
    #[error("The token is not valid: its signature is wrong")]
    BadSignature,
    #[error("The token has expired")]
    Expired,
    #[error("The token is not valid yet")]
    Early,
    #[error("The token is not for this audience")]
    WrongAudience,
    #[error("The token is not from the expected issuer")]
    WrongIssuer,
    #[error("The token has no role in its claim {0:?}")]
    NoRole(String),
    #[error("The keys to check the token with cannot be fetched; try again")]
    KeysUnavailable,

    #[error("Basic credentials must be USER:PASSWORD, and over HTTP in Base64")]
    NotAPair,
    /// Which of the two, the client is not told.
    #[error("The user or the password is wrong")]
    WrongPassword,
    #[error("Too many passwords are waiting to be checked; try again")]
    Busy,
    #[error("Too many wrong passwords have been tried for this user; try again")]
    TooManyGuesses,

    #[error("No client certificate was shown")]
    NoCertificate,
    #[error("The certificate has no readable common name")]
    NoCommonName,
    #[error("The certificate has expired")]
    CertificateExpired,
}

impl Refusal {
    /// Whether the credentials were not judged, and may yet be good.
    pub fn is_temporary(&self) -> bool {
        matches!(
            self,
            Self::KeysUnavailable | Self::Busy | Self::TooManyGuesses
        )
    }
}
