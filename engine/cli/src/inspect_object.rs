//! `geminga inspect object`: checks and describes one object of an offloaded ledger.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use geminga_log::{is_object, read_object};
use serde_json::{Value, json};

use crate::dates::in_millis;

/// Enough to tell an object from any other file, before all of it is read.
const START_BYTES: u64 = 4096;

pub(crate) fn fields(path: &Path) -> Result<Vec<(&'static str, Value)>> {
    let read = || {
        let (mut file, mut bytes) = (File::open(path)?, Vec::new());
        (&mut file).take(START_BYTES).read_to_end(&mut bytes)?;
        ensure!(
            is_object(&bytes),
            "it is not an object of an offloaded ledger"
        );
        file.read_to_end(&mut bytes)?;
        Ok(read_object(bytes.into())?)
    };
    let object = read().with_context(|| format!("cannot use {path:?}"))?;
    let ends = object.entries.first().zip(object.entries.last());
    let ends = ends.map(|(first, last)| (&first.header, &last.header));
    Ok(vec![
        ("topic", json!(object.log)),
        ("ledger", json!(object.ledger.0)),
        ("ledger_entries", json!(object.ledger_entries)),
        ("ledger_closed", json!(in_millis(object.closed_ms))),
        ("part", json!(object.part)),
        ("is_last_part", json!(object.is_last)),
        ("first_entry", json!(ends.map(|(first, _)| first.entry.0))),
        ("last_entry", json!(ends.map(|(_, last)| last.entry.0))),
        (
            "first_time",
            json!(ends.map(|(first, _)| in_millis(first.time_ms))),
        ),
        (
            "last_time",
            json!(ends.map(|(_, last)| in_millis(last.time_ms))),
        ),
    ])
}
