//! Reads PEM files as people save them, and says what is wrong with the rest. It blocks.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::printable;

/// Several times a bundle of every public CA.
const FILE_BYTES_MAX: u64 = 1 << 20;

/// Every certificate in the file, of which there is at least one.
pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    sections(&text(path)?, "certificate")
}

pub fn key(path: &Path) -> Result<PrivateKeyDer<'static>, String> {
    let text = text(path)?;
    if text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err("the key has a passphrase; save a copy without it by `openssl pkey`".into());
    }
    match <[_; 1]>::try_from(sections(&text, "private key")?) {
        Ok([key]) => Ok(key),
        Err(keys) => Err(format!("it holds {} private keys; keep one", keys.len())),
    }
}

fn sections<T: PemObject>(text: &str, wanted: &str) -> Result<Vec<T>, String> {
    let found: Vec<T> = T::pem_slice_iter(text.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|_| "its PEM text is damaged or cut short")?;
    if !found.is_empty() {
        return Ok(found);
    }
    let label = text
        .lines()
        .find_map(|line| line.strip_prefix("-----BEGIN "));
    Err(match label {
        Some(label) => {
            let label = printable(label.trim_end_matches('-'));
            format!("it holds no {wanted}, but a section marked {label:.60}")
        }
        None if text.is_empty() => "it is empty".into(),
        None => "it has no -----BEGIN line; if it is DER or PKCS #12, convert it to PEM".into(),
    })
}

/// The file's lines, without what editors, shells and configuration templates add to them.
pub fn text(path: &Path) -> Result<String, String> {
    let bytes = contents(path).map_err(|error| error.to_string())?;
    if bytes.len() as u64 > FILE_BYTES_MAX {
        return Err("it is over 1 MiB, which is too much for a PEM file".into());
    }
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] = bytes[..] {
        return Err("it is in UTF-16; save it as UTF-8".into());
    }
    // Joining files puts byte-order marks in the middle, and an END and a BEGIN on one line.
    let text = String::from_utf8_lossy(&bytes)
        .replace('\u{feff}', "")
        .replace("----------BEGIN", "-----\n-----BEGIN");
    let lines = text.split(['\r', '\n']).map(str::trim);
    let lines: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
    Ok(lines.join("\n"))
}

/// The file, or enough of it to tell that it is too large.
pub(super) fn contents(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut file = File::open(path)?.take(FILE_BYTES_MAX + 1);
    file.read_to_end(&mut bytes).map(|_| bytes)
}
