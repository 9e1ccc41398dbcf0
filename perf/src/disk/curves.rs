//! How a disk's bandwidth grows with the size of its requests, and with their number in flight.

use std::io;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;

use super::LARGE_WRITE_BYTES;
use super::profile::batch_bytes;
use super::scratch::{ScratchFile, Shape};

const KIB: usize = 1 << 10;

/// The largest of these come to 16 MiB, which is half of the least memory that a shard may have.
const WRITE_KIB: [usize; 5] = [128, 256, 512, 1024, 2048];
const WRITES_IN_FLIGHT: [usize; 4] = [1, 2, 4, 8];
pub const IN_FLIGHT_BYTES_MAX: usize = 16 << 20;

const READ_KIB: [usize; 7] = [4, 8, 16, 32, 64, 128, 256];
const READS_IN_FLIGHT: [usize; 4] = [8, 16, 32, 64];

/// What stays fixed while the other varies.
pub const USUAL_READS_IN_FLIGHT: usize = 16;
pub const USUAL_READ_BYTES: usize = 128 * KIB;

/// A curve's points take turns, so that a drift in the disk's speed falls on all alike.
const ROUNDS: usize = 3;

/// One round of one point takes this part of `--duration`.
const DURATION_DIVISOR: u32 = 10;

#[derive(Serialize)]
pub struct Curves {
    /// By bytes, one at a time.
    pub write_size: Curve,
    /// By count, of the size that the profile takes for a batch.
    pub writes_in_flight: Curve,
    pub read_size: Curve,
    pub reads_in_flight: Curve,
}

/// Pairs of a setting, in rising order, and the median bytes a second that it gave.
#[derive(Serialize)]
pub struct Curve(pub Vec<(usize, f64)>);

impl Curve {
    async fn measure(
        settings: &[usize],
        rate: impl AsyncFn(usize) -> io::Result<f64>,
    ) -> io::Result<Self> {
        let mut points = vec![[0.0; ROUNDS]; settings.len()];
        for round in 0..ROUNDS {
            for (rates, &setting) in points.iter_mut().zip(settings) {
                rates[round] = rate(setting).await?;
            }
        }
        let medians = points.into_iter().map(|mut rates| {
            rates.sort_by(f64::total_cmp);
            rates[ROUNDS / 2]
        });
        Ok(Self(settings.iter().copied().zip(medians).collect()))
    }

    pub fn best(&self) -> f64 {
        self.0.iter().map(|&(_, rate)| rate).fold(0.0, f64::max)
    }

    /// The least setting that gives `percent` of the best rate.
    pub fn reaches(&self, percent: u8) -> usize {
        let enough = self.best() * (f64::from(percent) / 100.0);
        let found = self.0.iter().find(|&&(_, rate)| rate >= enough);
        found.expect("the best point is among them").0
    }
}

impl Curves {
    pub async fn measure(dir: &Path, file_bytes: u64, duration: Duration) -> io::Result<Self> {
        let limit = duration / DURATION_DIVISOR;
        let shape = |request_bytes, in_flight| Shape {
            request_bytes,
            in_flight,
        };
        // A new file each time, since a journal under heavy load writes to preallocated segments.
        let write = async |shape| {
            let file = ScratchFile::create(dir, file_bytes).await?;
            let rate = file.write_rate(shape, limit).await?;
            file.close().await.map(|()| rate)
        };
        let by_size = async |bytes| write(shape(bytes, 1)).await;
        let write_size = Curve::measure(&WRITE_KIB.map(|it| it * KIB), by_size).await?;
        let by_count = async |count| write(shape(batch_bytes(&write_size), count)).await;
        let writes_in_flight = Curve::measure(&WRITES_IN_FLIGHT, by_count).await?;

        let file = ScratchFile::create(dir, file_bytes).await?;
        let (written, _) = file.write_through(LARGE_WRITE_BYTES, duration).await?;
        let written_bytes = written.samples * LARGE_WRITE_BYTES as u64;
        let read = async |shape| file.read_rate(written_bytes, shape, limit).await;
        let by_size = async |bytes| read(shape(bytes, USUAL_READS_IN_FLIGHT)).await;
        let read_size = Curve::measure(&READ_KIB.map(|it| it * KIB), by_size).await?;
        let by_count = async |count| read(shape(USUAL_READ_BYTES, count)).await;
        let reads_in_flight = Curve::measure(&READS_IN_FLIGHT, by_count).await?;
        file.close().await?;
        Ok(Self {
            write_size,
            writes_in_flight,
            read_size,
            reads_in_flight,
        })
    }
}
