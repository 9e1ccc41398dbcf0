//! How bytes and times are written in JSON.

use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::{Engine, alphabet};
use chrono::{DateTime, SecondsFormat};

/// As Java's, which reads it with or without padding.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// The last that RFC 3339 can write. A producer may claim any.
const TIME_MS_MAX: u64 = 253_402_300_799_999;

pub(crate) fn to_base64(bytes: &[u8]) -> String {
    BASE64.encode(bytes)
}

pub(crate) fn from_base64(name: &str, text: &str) -> Result<Vec<u8>, String> {
    (BASE64.decode(text)).map_err(|error| format!("{name} is not Base64: {error}"))
}

pub(crate) fn to_time(ms: u64) -> String {
    let time = DateTime::from_timestamp_millis(ms.min(TIME_MS_MAX).cast_signed());
    (time.unwrap_or_default()).to_rfc3339_opts(SecondsFormat::Millis, true)
}

pub(crate) fn from_time(name: &str, text: &str) -> Result<u64, String> {
    let time = DateTime::parse_from_rfc3339(text).ok();
    (time.and_then(|time| time.timestamp_millis().try_into().ok()))
        .ok_or_else(|| format!("{name} must be a time since 1970, such as 2030-01-31T12:00:00.5Z"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_in_any_zone_and_written_in_utc() {
        let ms = from_time("time", "2021-10-29T16:01:38.967-07:00").unwrap();
        assert_eq!(ms, 1_635_548_498_967);
        assert_eq!(to_time(ms), "2021-10-29T23:01:38.967Z");
        assert_eq!(to_time(u64::MAX), "9999-12-31T23:59:59.999Z");
        assert!(from_time("time", "1969-12-31T23:59:59Z").is_err());
    }
}
