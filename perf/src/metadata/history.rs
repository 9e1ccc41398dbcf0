//! What each request asked and was told, and when: the input of a linearizability checker.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;

/// Nanoseconds on the machine's monotonic clock, which all its processes share.
pub fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// One line of the file.
#[derive(Serialize)]
pub struct Operation {
    pub client: usize,
    pub pair: usize,
    pub began_ns: u64,
    pub ended_ns: u64,
    #[serde(flatten)]
    pub event: Event,
}

/// A key is named by its place in the pair.
#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Event {
    /// Both are `None` for a key that is absent.
    Read {
        key: usize,
        value: Option<u64>,
        revision: Option<u64>,
    },
    Commit {
        conditions: Vec<Condition>,
        writes: Vec<Change>,
        outcome: Ending,
        /// Only if it was applied.
        revision: Option<u64>,
    },
}

#[derive(Serialize)]
pub struct Condition {
    pub key: usize,
    /// `None` if the key must be absent.
    pub revision: Option<u64>,
}

#[derive(Serialize)]
pub struct Change {
    pub key: usize,
    /// `None` deletes the key.
    pub value: Option<u64>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    Applied,
    Rejected,
    Unknown,
}

pub struct History {
    path: PathBuf,
    file: BufWriter<File>,
}

impl History {
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create_new(path).with_context(|| format!("cannot create {path:?}"))?;
        Ok(Self {
            path: path.to_owned(),
            file: BufWriter::new(file),
        })
    }

    pub fn record(&mut self, operation: &Operation) -> Result<()> {
        let line = serde_json::to_string(operation)?;
        writeln!(self.file, "{line}").with_context(|| format!("cannot write {:?}", self.path))
    }

    pub fn finish(mut self) -> Result<()> {
        (self.file.flush()).with_context(|| format!("cannot write {:?}", self.path))
    }
}
