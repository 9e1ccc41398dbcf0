//! Settings that follow the files they were loaded from.
//!
//! Contents are compared, and not times or inodes, so it does not matter how a file is replaced.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use super::{FileError, pem};

/// Of each file, or `None` if it could not be read.
type Contents = Vec<Option<Vec<u8>>>;

#[derive(Clone)]
pub(crate) struct Renewable<T>(Arc<Inner<T>>);

struct Inner<T> {
    name: &'static str,
    files: Vec<PathBuf>,
    load: Box<dyn Fn() -> Result<T, FileError> + Send + Sync>,
    /// Never held while a file is read, since shards take it.
    current: Mutex<T>,
    history: Mutex<History>,
}

struct History {
    loaded: Contents,
    last_seen: Contents,
    has_warned: bool,
}

fn look(files: &[PathBuf]) -> Contents {
    files.iter().map(|path| pem::contents(path).ok()).collect()
}

impl<T: Clone> Renewable<T> {
    pub fn new(
        name: &'static str,
        files: Vec<PathBuf>,
        load: impl Fn() -> Result<T, FileError> + Send + Sync + 'static,
    ) -> Result<Self, FileError> {
        let loaded = look(&files);
        Ok(Self(Arc::new(Inner {
            current: Mutex::new(load()?),
            history: Mutex::new(History {
                last_seen: loaded.clone(),
                loaded,
                has_warned: false,
            }),
            load: Box::new(load),
            name,
            files,
        })))
    }

    pub fn current(&self) -> T {
        self.0
            .current
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    /// Loads the files once they have been the same for two calls in a row, since a certificate
    /// and its key are seldom written at the same instant.
    pub fn renew(&self) {
        let Inner {
            name,
            files,
            load,
            current,
            history,
        } = &*self.0;
        let mut history = history.lock().unwrap_or_else(PoisonError::into_inner);
        let seen = look(files);
        if seen != history.last_seen {
            (history.last_seen, history.has_warned) = (seen, false);
            return;
        }
        if seen == history.loaded {
            return;
        }
        // A failure is tried again, since a certificate that is not valid yet will become so.
        match load() {
            _ if look(files) != seen => {}
            Ok(renewed) => {
                *current.lock().unwrap_or_else(PoisonError::into_inner) = renewed;
                history.loaded = seen;
                tracing::info!("reloaded {name}");
            }
            Err(error) if !history.has_warned => {
                history.has_warned = true;
                tracing::warn!("keeping {name} as they were: {error}");
            }
            Err(_) => {}
        }
    }
}
