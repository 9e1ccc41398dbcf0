//! Times as people read them. A stored or claimed time may be any number.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The end of the year 9999, after which a date has no RFC 3339 form.
pub const LAST_MS: u64 = 253_402_300_799_999;

fn time(ms: u64) -> Option<SystemTime> {
    (ms <= LAST_MS).then(|| UNIX_EPOCH + Duration::from_millis(ms))
}

pub fn in_seconds(ms: u64) -> Option<String> {
    time(ms).map(|time| humantime::format_rfc3339_seconds(time).to_string())
}

pub fn in_millis(ms: u64) -> Option<String> {
    time(ms).map(|time| humantime::format_rfc3339_millis(time).to_string())
}
