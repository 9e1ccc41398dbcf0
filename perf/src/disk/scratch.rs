//! The file that a measurement writes and reads.

use std::cell::Cell;
use std::io;
use std::path::Path;
use std::time::Duration;

use futures::future::try_join_all;
use geminga_shard::fs::{self, File, IoBuffer, Writes};
use geminga_shard::{random, time};

use crate::latency::{Latencies, Percentiles};
use crate::noise;

/// A preallocated file with no name, so that nothing is left however the process ends.
pub struct ScratchFile {
    file: File,
    bytes: u64,
}

/// The requests of one measurement.
#[derive(Clone, Copy)]
pub struct Shape {
    pub request_bytes: usize,
    pub in_flight: usize,
}

impl ScratchFile {
    pub async fn create(dir: &Path, bytes: u64) -> io::Result<Self> {
        let path = dir.join(format!("geminga-perf-{:016x}", random::u64()));
        let file = File::create(&path, Writes::Synced).await?;
        fs::remove(&path).await?;
        file.allocate(bytes).await?;
        file.sync().await?;
        Ok(Self { file, bytes })
    }

    /// Writes from the start, at least once, until the end or for `limit`. Returns the latencies
    /// and their sum.
    pub async fn write_through(
        &self,
        write_bytes: usize,
        limit: Duration,
    ) -> io::Result<(Percentiles, Duration)> {
        let data = noise(write_bytes);
        let (mut latencies, mut busy) = (Latencies::default(), Duration::ZERO);
        for position in (0..self.bytes).step_by(write_bytes) {
            let buffer = buffer_of(&data);
            let start = time::now();
            self.file.write_at(buffer, position).await?;
            let latency = start.elapsed();
            latencies.record(latency, 1);
            busy += latency;
            if busy >= limit {
                break;
            }
        }
        Ok((
            latencies.percentiles().expect("the file is not empty"),
            busy,
        ))
    }

    /// Bytes a second, written in sequence. The copy into each buffer counts, as in the journal.
    pub async fn write_rate(&self, shape: Shape, limit: Duration) -> io::Result<f64> {
        let (data, size) = (noise(shape.request_bytes), shape.request_bytes as u64);
        let write = async |index| self.file.write_at(buffer_of(&data), index * size).await;
        rate(shape, self.bytes / size, limit, write).await
    }

    /// Bytes a second, read at random from the first `written_bytes`. A read of blocks that are
    /// only reserved would never reach the device.
    pub async fn read_rate(
        &self,
        written_bytes: u64,
        shape: Shape,
        limit: Duration,
    ) -> io::Result<f64> {
        let size = shape.request_bytes as u64;
        let read = async |_| {
            let position = random::below((written_bytes / size).max(1)) * size;
            let read = self.file.read_at(position, shape.request_bytes).await;
            read.map(drop)
        };
        rate(shape, self.bytes / size, limit, read).await
    }

    pub async fn close(self) -> io::Result<()> {
        self.file.close().await
    }
}

fn buffer_of(data: &[u8]) -> IoBuffer {
    let mut buffer = IoBuffer::new(data.len());
    buffer.copy_from_slice(data);
    buffer
}

/// Makes up to `count` requests, which are numbered, and begins no second round after `limit`.
async fn rate(
    shape: Shape,
    count: u64,
    limit: Duration,
    request: impl AsyncFn(u64) -> io::Result<()>,
) -> io::Result<f64> {
    let (started, made) = (time::now(), Cell::new(0));
    let lane = async || {
        while made.get() < count {
            request(made.replace(made.get() + 1)).await?;
            if started.elapsed() >= limit {
                break;
            }
        }
        io::Result::Ok(())
    };
    try_join_all((0..shape.in_flight).map(|_| lane())).await?;
    let bytes = made.get() as f64 * shape.request_bytes as f64;
    Ok(bytes / started.elapsed().as_secs_f64().max(1e-9))
}
