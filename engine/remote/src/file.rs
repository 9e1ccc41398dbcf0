//! Small files that people write: keys, tokens, passwords, schemas and policies.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// More than any route takes, and room for 40,000 users' passwords.
const FILE_BYTES_MAX: usize = 4 << 20;

/// `-` is standard input. An error gives the cause without the path.
pub fn bytes(path: &Path) -> Result<Vec<u8>> {
    let input: Box<dyn Read> = match path == "-" {
        true => Box::new(io::stdin()),
        false => Box::new(File::open(path)?),
    };
    let mut bytes = Vec::new();
    input
        .take(FILE_BYTES_MAX as u64 + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= FILE_BYTES_MAX,
        "it is over {} MiB",
        FILE_BYTES_MAX >> 20
    );
    Ok(bytes)
}

/// The same text whatever its line endings, and with or without a byte-order mark.
pub fn as_text(bytes: &[u8]) -> Result<String> {
    // UTF-16 without a mark is valid UTF-8, with a zero in every other byte.
    let text = str::from_utf8(bytes).ok().filter(|it| !it.contains('\0'));
    let text = text.context("it is not UTF-8 text; save it as UTF-8")?;
    let text = text.trim_start_matches('\u{feff}');
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn text(path: &Path) -> Result<String> {
    let text = bytes(path).and_then(|bytes| as_text(&bytes));
    text.with_context(|| format!("cannot read {path:?}"))
}
