//! From a disk's measurements to the settings that suit it, each with its evidence.

use std::fmt::Write;

use super::curves::{Curve, Curves, USUAL_READ_BYTES, USUAL_READS_IN_FLIGHT};

/// Filler doubles the bytes of a light load, so it must gain more than noise does.
const PREWRITE_GAIN_MIN: f64 = 1.25;

/// Of the best bandwidth. A batch needs less, since overlapping makes up the rest.
const BATCH_PERCENT: u8 = 80;
const IN_FLIGHT_PERCENT: u8 = 90;
/// At half the bandwidth, a request costs as much as its bytes.
const RUN_PERCENT: u8 = 50;

const SEGMENT_SECONDS: f64 = 0.1;
const SEGMENT_BYTES: (usize, usize) = (64 << 20, 256 << 20);

/// Two of the requests that a bookie makes beside appends.
const BESIDE_APPENDS_BYTES_MIN: usize = 64 << 10;

/// The median time of a synced 4 KiB write, in microseconds.
#[derive(Clone, Copy)]
pub struct SmallWrites {
    pub pre_written_us: f64,
    pub preallocated_us: f64,
}

/// A key of `[storage]`.
pub struct Setting {
    key: &'static str,
    /// In TOML.
    value: String,
    reason: String,
}

pub fn batch_bytes(write_size: &Curve) -> usize {
    write_size.reaches(BATCH_PERCENT)
}

pub fn settings(small: SmallWrites, curves: &Curves) -> Vec<Setting> {
    let SmallWrites {
        pre_written_us,
        preallocated_us,
    } = small;
    let prewrite = preallocated_us >= PREWRITE_GAIN_MIN * pre_written_us;
    let write_us = if prewrite {
        pre_written_us
    } else {
        preallocated_us
    };
    let batch = batch_bytes(&curves.write_size);
    let batches = curves.writes_in_flight.reaches(IN_FLIGHT_PERCENT).max(2);
    let (write_rate, read_rate) = (
        curves.writes_in_flight.best(),
        curves.reads_in_flight.best(),
    );
    let segment = power_of_two(write_rate * SEGMENT_SECONDS, SEGMENT_BYTES);
    let reads = curves.reads_in_flight.reaches(IN_FLIGHT_PERCENT) * USUAL_READ_BYTES;
    let beside_appends = read_rate * write_us / 1e6;
    let beside_appends = power_of_two(beside_appends, (BESIDE_APPENDS_BYTES_MIN, reads));

    let setting = |key, value, reason| Setting { key, value, reason };
    let sized = |key, bytes, reason| setting(key, format!("\"{}\"", size(bytes)), reason);
    let count = |it: usize| it.to_string();
    vec![
        setting(
            "prewrite",
            prewrite.to_string(),
            format!(
                "Measured: a synced 4KiB write took {pre_written_us:.0} µs over written blocks, and \
                 {preallocated_us:.0} µs over\nallocated ones. Filler pays if the second takes \
                 {PREWRITE_GAIN_MIN} times as long."
            ),
        ),
        sized(
            "batch_bytes",
            batch,
            format!(
                "Measured: the smallest synced write that reached {BATCH_PERCENT}% of the best \
                 bandwidth, one at a time.\n{}",
                points(&curves.write_size, size)
            ),
        ),
        setting(
            "batches_in_flight",
            batches.to_string(),
            format!(
                "Measured: the fewest such writes in flight that reached {IN_FLIGHT_PERCENT}% of \
                 the best; at least 2, so that\nthe device works while the next is built.\n{}",
                points(&curves.writes_in_flight, count)
            ),
        ),
        sized(
            "segment_bytes",
            segment,
            format!(
                "Derived: about {SEGMENT_SECONDS} s of writing at {:.0} MB/s, from {} to {}, since \
                 each costs a few syncs.",
                write_rate / 1e6,
                size(SEGMENT_BYTES.0),
                size(SEGMENT_BYTES.1)
            ),
        ),
        sized(
            "reserve_bytes",
            2 * segment,
            "Derived: two segments, which is the least that lets a full disk drain.".to_owned(),
        ),
        sized(
            "reorder_below_run_bytes",
            curves.read_size.reaches(RUN_PERCENT),
            format!(
                "Measured: the smallest random read that reached {RUN_PERCENT}% of the best \
                 bandwidth, {USUAL_READS_IN_FLIGHT} at a time.\n{}",
                points(&curves.read_size, size)
            ),
        ),
        sized(
            "read_bytes_in_flight",
            reads,
            format!(
                "Measured: the fewest reads of {} in flight that reached {IN_FLIGHT_PERCENT}% of \
                 the best.\n{}",
                size(USUAL_READ_BYTES),
                points(&curves.reads_in_flight, count)
            ),
        ),
        sized(
            "read_bytes_beside_appends",
            beside_appends,
            format!(
                "Derived: about what is read, at {:.0} MB/s, in the {write_us:.0} µs of one synced \
                 write; at least {}.",
                read_rate / 1e6,
                size(BESIDE_APPENDS_BYTES_MIN)
            ),
        ),
    ]
}

/// `origin` is one line that says what was measured, and when.
pub fn to_toml(origin: &str, settings: &[Setting]) -> String {
    let mut text =
        format!("# {origin}\n# Keys that are not listed keep their defaults.\n\n[storage]");
    for Setting { key, value, reason } in settings {
        _ = writeln!(
            text,
            "\n# {}\n{key} = {value}",
            reason.replace('\n', "\n# ")
        );
    }
    text
}

/// The nearest within the bounds, which are powers of two themselves.
fn power_of_two(bytes: f64, (min, max): (usize, usize)) -> usize {
    (bytes.log2().round().exp2() as usize).clamp(min, max)
}

fn size(bytes: usize) -> String {
    match bytes.is_multiple_of(1 << 20) {
        true => format!("{}MiB", bytes >> 20),
        false => format!("{}KiB", bytes >> 10),
    }
}

fn points(curve: &Curve, label: impl Fn(usize) -> String) -> String {
    let point =
        |&(setting, rate): &(usize, f64)| format!("{:.0} at {}", rate / 1e6, label(setting));
    let points: Vec<_> = curve.0.iter().map(point).collect();
    format!("MB/s: {}.", points.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A device whose requests each take `latency_us` and then their share of the bandwidth.
    fn values(latency_us: f64, bandwidth: f64, iops: f64, preallocated_us: f64) -> String {
        let rate = |bytes: usize, in_flight: usize| {
            let seconds = latency_us / 1e6 + bytes as f64 / bandwidth;
            ((in_flight as f64 / seconds).min(iops) * bytes as f64).min(bandwidth)
        };
        let curve = |least: usize, points, rate: &dyn Fn(usize) -> f64| {
            let settings = (0..points).map(|it| least << it);
            Curve(settings.map(|it| (it, rate(it))).collect())
        };
        let write_size = curve(128 << 10, 5, &|it| rate(it, 1));
        let curves = Curves {
            writes_in_flight: curve(1, 4, &|it| rate(batch_bytes(&write_size), it)),
            write_size,
            read_size: curve(4 << 10, 7, &|it| rate(it, USUAL_READS_IN_FLIGHT)),
            reads_in_flight: curve(8, 4, &|it| rate(USUAL_READ_BYTES, it)),
        };
        let small = SmallWrites {
            pre_written_us: latency_us,
            preallocated_us,
        };
        let values = settings(small, &curves).into_iter().map(|it| it.value);
        values.collect::<Vec<_>>().join(" ").replace('"', "")
    }

    #[test]
    fn a_quick_device_gets_small_batches_and_large_segments() {
        let expected = "true 512KiB 2 256MiB 512MiB 4KiB 1MiB 64KiB";
        assert_eq!(values(30.0, 3e9, 8e5, 70.0), expected);
    }

    #[test]
    fn a_device_with_few_operations_a_second_gets_long_runs() {
        let expected = "true 512KiB 2 64MiB 128MiB 32KiB 1MiB 128KiB";
        assert_eq!(values(1000.0, 131e6, 3e3, 3000.0), expected);
    }

    #[test]
    fn a_distant_but_wide_device_gets_much_in_flight() {
        let expected = "true 2MiB 4 256MiB 512MiB 128KiB 8MiB 4MiB";
        assert_eq!(values(1000.0, 5e9, 2e5, 3000.0), expected);
    }

    #[test]
    fn filler_is_off_where_it_gains_no_more_than_noise() {
        assert!(values(100.0, 5e8, 9e4, 124.0).starts_with("false"));
        assert!(values(100.0, 5e8, 9e4, 125.0).starts_with("true"));
    }

    #[test]
    fn a_dip_after_the_knee_does_not_move_it() {
        let curve = Curve(vec![(1, 50.0), (2, 91.0), (4, 70.0), (8, 100.0)]);
        assert_eq!([50, 90, 100].map(|it| curve.reaches(it)), [1, 2, 8]);
    }
}
