//! The file of a secret key.
//!
//! Tools disagree on which key a file of text holds: Pulsar's takes its bytes, a script strips the
//! newline, and others decode Base64. Each reading is as hard to guess as the file, so all are taken.

use anyhow::{Result, anyhow, ensure};
use base64::Engine;
use geminga_remote::file;
use ring::rand::{self, SystemRandom};

use super::key::Key;
use super::{BASE64_URL, jwks, public_keys};
use crate::proof::BASE64;

/// Whoever holds one token can try secrets against it at leisure, and then sign as a superuser.
const SECRET_BYTES_MIN: usize = 16;

/// What RFC 7518 asks for. Pulsar refuses less.
const SECRET_BYTES_ADVISED: usize = 32;

const REMEDY: &str = "make one with `geminga token secret-key`";

/// Text without a newline, so that it can be pasted, and its bytes are the key.
pub fn generate_secret() -> Result<String> {
    let bytes = rand::generate::<[u8; 48]>(&SystemRandom::new());
    let bytes = bytes.map_err(|_| anyhow!("the system gives no randomness"))?;
    Ok(BASE64_URL.encode(bytes.expose()))
}

/// Text without the space around it, or else the bytes as they are.
pub(super) fn usual_reading(content: &[u8]) -> Vec<u8> {
    file::as_text(content).map_or_else(|_| content.to_vec(), |text| text.trim().into())
}

/// The reading to sign with, if this is fit to be a secret.
pub(super) fn check(content: &[u8]) -> Result<Vec<u8>> {
    let secret = usual_reading(content);
    let bytes = secret.len();
    ensure!(
        bytes >= SECRET_BYTES_MIN,
        "a secret needs {SECRET_BYTES_MIN} bytes or more, and this has {bytes}; {REMEDY}"
    );
    // As a secret, a public key would let anyone sign.
    let is_pem = content.windows(10).any(|bytes| bytes == b"-----BEGIN");
    ensure!(
        !is_pem && public_keys::parse(content).is_err() && jwks::parse(content).is_err(),
        "it holds a key pair's key, not a secret; {REMEDY}"
    );
    // As PowerShell redirects. No library would sign with these bytes.
    let is_wide = |first: usize| content.iter().skip(2 + first).step_by(2).all(|&it| it == 0);
    ensure!(
        !is_wide(0) && !is_wide(1),
        "it is UTF-16 text; save it as UTF-8"
    );
    if bytes < SECRET_BYTES_ADVISED {
        tracing::warn!("the secret for tokens has under {SECRET_BYTES_ADVISED} bytes; {REMEDY}");
    }
    Ok(secret)
}

pub(super) fn parse(content: &[u8]) -> Result<Vec<Key>> {
    let usual = check(content)?;
    // `openssl rand -base64 64` breaks its line.
    let mut joined = usual.clone();
    joined.retain(|byte| !byte.is_ascii_whitespace());
    let decoded = BASE64
        .decode(&joined)
        .or_else(|_| BASE64_URL.decode(&joined));
    let decoded = decoded.ok().filter(|it| it.len() >= SECRET_BYTES_MIN);
    let mut readings = vec![usual, content.to_vec()];
    readings.dedup();
    readings.extend(decoded);
    Ok(readings.iter().map(|secret| Key::secret(secret)).collect())
}
