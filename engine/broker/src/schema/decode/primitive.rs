//! Strings, numbers, dates and times, as Pulsar's Java client writes them.

use super::Decoded;
use crate::schema::{SchemaType, type_name};

const NANOS_PER_SECOND: i128 = 1_000_000_000;
const NANOS_PER_DAY: i128 = 86_400 * NANOS_PER_SECOND;

pub fn decode(
    kind: SchemaType,
    payload: &[u8],
    little_endian: bool,
) -> Result<Decoded<'static>, String> {
    use SchemaType::*;
    let size = match kind {
        String => {
            let text = str::from_utf8(payload).map_err(|_| "it is not UTF-8")?;
            return Ok(Decoded::Text(text.to_owned()));
        }
        Bool | Int8 => 1,
        Int16 => 2,
        Int32 | Float => 4,
        Instant => 12,
        LocalDateTime => 16,
        _ => 8,
    };
    if payload.len() != size {
        let (kind, found) = (type_name(kind), payload.len());
        return Err(format!("{kind} takes {size} bytes, and it has {found}"));
    }
    let (first, second) = payload.split_at(size.min(8));
    let (first, second) = match kind {
        Int16 | Int32 | Int64 if little_endian => (signed(first.iter().rev()), 0),
        _ => (signed(first.iter()), signed(second.iter())),
    };
    Ok(match kind {
        Bool => Decoded::Json((first != 0).to_string()),
        Float => Decoded::Json(float(f32::from_bits(first as u32))),
        Double => Decoded::Json(float(f64::from_bits(first as u64))),
        Date | Timestamp => Decoded::Text(date_time(first * 1_000_000) + "Z"),
        Instant => Decoded::Text(date_time(first * NANOS_PER_SECOND + second) + "Z"),
        Time => Decoded::Text(time_of_day(first * 1_000_000) + "Z"),
        LocalDate => Decoded::Text(date(first)),
        LocalTime => Decoded::Text(time_of_day(first)),
        LocalDateTime => Decoded::Text(date_time(first * NANOS_PER_DAY + second)),
        _ => Decoded::Json(first.to_string()),
    })
}

/// JSON has no number for an infinity or a NaN, so those become strings.
pub fn float<F: Into<f64> + Copy + std::fmt::Debug>(value: F) -> String {
    match value.into().is_finite() {
        true => format!("{value:?}"),
        false => format!("\"{value:?}\""),
    }
}

/// From its most significant byte on.
fn signed<'a>(mut bytes: impl Iterator<Item = &'a u8>) -> i128 {
    let first = bytes.next().map_or(0, |byte| byte.cast_signed().into());
    bytes.fold(first, |value, &byte| value << 8 | i128::from(byte))
}

fn date_time(nanos: i128) -> String {
    format!(
        "{}T{}",
        date(nanos.div_euclid(NANOS_PER_DAY)),
        time_of_day(nanos)
    )
}

fn time_of_day(nanos: i128) -> String {
    let nanos = nanos.rem_euclid(NANOS_PER_DAY);
    let (seconds, fraction) = (nanos / NANOS_PER_SECOND, nanos % NANOS_PER_SECOND);
    let fraction = format!(".{fraction:09}");
    let fraction = fraction.trim_end_matches("000").trim_end_matches('.');
    format!(
        "{:02}:{:02}:{:02}{fraction}",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60
    )
}

/// Counts in eras of 400 years that begin on 1 March, so that a leap day is a year's last.
fn date(days_since_1970: i128) -> String {
    let days = days_since_1970 + 719_468;
    let (era, day) = (days.div_euclid(146_097), days.rem_euclid(146_097));
    let year = (day - day / 1460 + day / 36_524 - day / 146_096) / 365;
    let day = day - (365 * year + year / 4 - year / 100);
    let month = (5 * day + 2) / 153;
    let day = day - (153 * month + 2) / 5 + 1;
    let year = 400 * era + year + i128::from(month >= 10);
    format!("{year:04}-{:02}-{day:02}", (month + 2) % 12 + 1)
}
