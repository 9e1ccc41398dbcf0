//! Keys and users that change while the server runs.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use anyhow::{Context, Result};
use geminga_remote::file;

/// Content is compared, since times and inodes mislead behind the links of a mounted secret.
const LOOK_EVERY: Duration = Duration::from_millis(500);

#[derive(Clone, Default)]
pub(crate) struct Generation(Arc<AtomicU64>);

impl Generation {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }
}

/// The latest good version of something. The lock is held only to copy or swap a pointer.
pub(crate) struct Current<T> {
    value: RwLock<Arc<T>>,
    generation: Generation,
}

impl<T> Current<T> {
    pub fn get(&self) -> Arc<T> {
        let value = self.value.read();
        value.unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn replace(&self, value: T) {
        let mut current = self.value.write().unwrap_or_else(PoisonError::into_inner);
        let old = std::mem::replace(&mut *current, Arc::new(value));
        drop((current, old));
        // Last, so that whoever has seen the new generation also sees the new value.
        self.generation.0.fetch_add(1, Ordering::Release);
    }
}

/// What a look at a file found.
type Content = Result<Vec<u8>, String>;

#[derive(Default)]
pub(crate) struct Files {
    generation: Generation,
    /// Each looks at one file.
    looks: Vec<Box<dyn FnMut() + Send>>,
}

impl Files {
    pub fn current<T>(&self, value: T) -> Arc<Current<T>> {
        Arc::new(Current {
            value: RwLock::new(Arc::new(value)),
            generation: self.generation.clone(),
        })
    }

    /// A bad file is an error now. Later it is logged, and the last good one stays in force.
    pub fn read<T: Send + Sync + 'static>(
        &mut self,
        key: &'static str,
        path: &Path,
        parse: fn(&[u8]) -> Result<T>,
    ) -> Result<Arc<Current<T>>> {
        let name = format!("{path:?} as auth.{key}");
        let blame = || format!("cannot use {name}");
        let bytes = file::bytes(path).with_context(blame)?;
        let current = self.current(parse(&bytes).with_context(blame)?);
        // A pipe would seem empty the second time.
        if !path.is_file() {
            return Ok(current);
        }
        let (path, target) = (path.to_owned(), current.clone());
        let mut settling = Settling::new(Ok(bytes));
        self.looks.push(Box::new(move || {
            let content = file::bytes(&path).map_err(|error| error.to_string());
            let Some(content) = settling.observe(content) else {
                return;
            };
            match content.and_then(|bytes| parse(&bytes).map_err(|error| format!("{error:#}"))) {
                Ok(value) => {
                    target.replace(value);
                    tracing::info!("reloaded {name}");
                }
                Err(cause) => {
                    tracing::warn!("cannot use {name}, so its last good version stays: {cause}");
                }
            }
        }));
        Ok(current)
    }

    /// Looks for changes for as long as the generation that it returns is kept.
    pub fn watch(self) -> Result<Generation> {
        let Self {
            generation,
            mut looks,
        } = self;
        if !looks.is_empty() {
            let wanted = generation.clone();
            let own_copies = looks.len() + 1;
            let look = move || {
                while Arc::strong_count(&wanted.0) > own_copies {
                    std::thread::sleep(LOOK_EVERY);
                    looks.iter_mut().for_each(|look| look());
                }
            };
            spawn("auth-files", look)?;
        }
        Ok(generation)
    }
}

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(work);
    thread.map(drop).context("cannot start a thread")
}

/// `htpasswd` and most editors empty a file before they fill it, and taking that for a change would
/// disconnect every user. So new content counts once two looks in a row have found it.
struct Settling {
    seen: Content,
    is_reported: bool,
}

impl Settling {
    fn new(seen: Content) -> Self {
        let is_reported = true;
        Self { seen, is_reported }
    }

    fn observe(&mut self, content: Content) -> Option<Content> {
        if content != self.seen {
            (self.seen, self.is_reported) = (content, false);
            return None;
        }
        (!std::mem::replace(&mut self.is_reported, true)).then_some(content)
    }
}

#[cfg(test)]
mod tests {
    use super::Settling;

    #[test]
    fn a_file_caught_in_the_middle_of_a_write_is_passed_over() {
        let mut settling = Settling::new(Ok("old".into()));
        let looks = ["old", "", "ne", "new", "new", "new"];
        let reported = looks.map(|content| settling.observe(Ok(content.into())));
        assert_eq!(
            reported,
            [None, None, None, None, Some(Ok("new".into())), None]
        );
    }
}
