//! A file that holds the password for another program's store.

use std::path::Path;

use geminga_netproto::tls::FileError;

/// `key` is the setting that names the file.
pub(crate) fn read(path: &Path, key: &'static str) -> Result<String, FileError> {
    let unfit = |why: String| FileError::new(path, key, why);
    let text = std::fs::read_to_string(path).map_err(|error| unfit(error.to_string()))?;
    // Spaces may be part of it.
    let password = text
        .trim_start_matches('\u{feff}')
        .trim_matches(['\r', '\n']);
    if password.is_empty() || password.contains(['\r', '\n', '\0']) {
        return Err(unfit("it must hold one line of UTF-8 text".into()));
    }
    Ok(password.into())
}
