//! Writes Prometheus's text format into a response, a chunk at a time.

use std::fmt::Write;
use std::io;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use geminga_shard::Durations;
use tokio::sync::mpsc;

use super::courtesy::Courtesy;

/// About 50 µs to format and send.
const CHUNK_BYTES: usize = 48 << 10;

/// A client that takes nothing for this long loses its place.
const READER_PATIENCE: Duration = Duration::from_secs(10);

/// The bounds of a histogram of durations, in microseconds: from 32 µs to 17 s.
const BOUND_POWERS: std::ops::RangeInclusive<u32> = 5..=24;

/// The pairs between a sample's braces.
#[derive(Clone, Default)]
pub(super) struct Labels(Box<str>);

impl Labels {
    pub fn with(&self, name: &str, value: &str) -> Self {
        let comma = if self.0.is_empty() { "" } else { "," };
        let value = value
            .replace('\\', r"\\")
            .replace('"', "\\\"")
            .replace('\n', r"\n");
        let pairs = [&self.0, comma, name, "=\"", &value, "\""].concat();
        Self(pairs.into())
    }
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Counter,
    Gauge,
    Histogram,
    Summary,
}

impl Kind {
    /// Many of Pulsar's names break Prometheus's rules for their type, and tools accept them only
    /// without one.
    fn declared_for(self, name: &str) -> &'static str {
        match self {
            _ if name.ends_with("_count") || name.ends_with("_sum") => "untyped",
            Self::Counter if !name.ends_with("_total") => "untyped",
            Self::Counter => "counter",
            Self::Gauge => "gauge",
            Self::Histogram => "histogram",
            Self::Summary => "summary",
        }
    }
}

/// A name, its type and its help, and how to read its value from a `T`.
pub(super) type Family<T> = (&'static str, Kind, &'static str, fn(&T) -> f64);

/// In pages, so that no large array has to be moved as it grows.
pub(super) type Rows<T> = Vec<Vec<(Labels, T)>>;

/// The client has gone, or has stopped reading.
pub(super) struct Abandoned;

pub(super) struct Text {
    chunk: String,
    family: String,
    /// `None` ends the answer. Without it the client is told that it was cut short.
    chunks: mpsc::Sender<Option<Bytes>>,
    courtesy: Courtesy,
}

impl Text {
    pub fn new() -> (Self, Body) {
        let (chunks, mut sent) = mpsc::channel(1);
        let body = futures::stream::poll_fn(move |cx| {
            sent.poll_recv(cx).map(|chunk| match chunk {
                Some(chunk) => Option::<Bytes>::map(chunk, Ok),
                None => Some(Err(io::Error::from(io::ErrorKind::TimedOut))),
            })
        });
        let text = Self {
            chunk: String::new(),
            family: String::new(),
            chunks,
            courtesy: Courtesy::new(),
        };
        (text, Body::from_stream(body))
    }

    /// Each name begins once, and the samples up to the next are its own.
    pub fn family(&mut self, name: &str, kind: Kind, help: &str) {
        name.clone_into(&mut self.family);
        let kind = kind.declared_for(name);
        let lines = [
            "# HELP ",
            name,
            " ",
            help,
            "\n# TYPE ",
            name,
            " ",
            kind,
            "\n",
        ];
        self.chunk.extend(lines);
    }

    pub fn sample(&mut self, labels: &Labels, value: f64) {
        self.part("", labels, value);
    }

    /// A sample whose name has a suffix, such as `_count`.
    pub fn part(&mut self, suffix: &str, labels: &Labels, value: f64) {
        let chunk = &mut self.chunk;
        chunk.extend([&self.family, suffix, "{", &labels.0, "} "]);
        // Most values are whole, and those are far quicker to print as integers.
        let printed = match value as i64 {
            whole if whole as f64 == value => writeln!(chunk, "{whole}"),
            _ => writeln!(chunk, "{value}"),
        };
        printed.expect("a string takes all");
    }

    /// Families with one sample each.
    pub fn singles<T>(&mut self, families: &[Family<T>], labels: &Labels, of: &T) {
        self.few(families, &[(labels, of)]);
    }

    /// Families with so few samples that they need not be sent on the way.
    pub fn few<T>(&mut self, families: &[Family<T>], rows: &[(&Labels, &T)]) {
        for (name, kind, help, value) in families.iter().filter(|_| !rows.is_empty()) {
            self.family(name, *kind, help);
            for (labels, of) in rows {
                self.sample(labels, value(of));
            }
        }
    }

    pub async fn many<T>(
        &mut self,
        families: &[Family<T>],
        rows: &Rows<T>,
    ) -> Result<(), Abandoned> {
        for &(name, kind, help, value) in families {
            self.column(name, kind, help, rows, value).await?;
        }
        Ok(())
    }

    pub async fn column<T>(
        &mut self,
        name: &str,
        kind: Kind,
        help: &str,
        rows: &Rows<T>,
        value: impl Fn(&T) -> f64,
    ) -> Result<(), Abandoned> {
        if rows.iter().any(|page| !page.is_empty()) {
            self.family(name, kind, help);
        }
        for page in rows {
            for (labels, of) in page {
                self.sample(labels, value(of));
                self.send_if_full().await?;
            }
        }
        Ok(())
    }

    /// One histogram of the family. `buckets` are bounds in microseconds, with the count up to each.
    pub fn histogram(
        &mut self,
        labels: &Labels,
        buckets: impl Iterator<Item = (u64, u64)>,
        count: u64,
        sum_seconds: f64,
    ) {
        let bounded = buckets.map(|(micros, count)| ((micros as f64 / 1e6).to_string(), count));
        for (bound, count) in bounded.chain([("+Inf".to_owned(), count)]) {
            self.part("_bucket", &labels.with("le", &bound), count as f64);
        }
        self.part("_sum", labels, sum_seconds);
        self.part("_count", labels, count as f64);
    }

    pub fn durations(&mut self, labels: &Labels, of: &Durations) {
        let buckets = BOUND_POWERS.map(|power| (1 << power, of.count_below(1 << power)));
        self.histogram(labels, buckets, of.count(), of.sum_seconds());
    }

    pub async fn send_if_full(&mut self) -> Result<(), Abandoned> {
        if self.chunk.len() >= CHUNK_BYTES {
            let next = String::with_capacity(CHUNK_BYTES + CHUNK_BYTES / 8);
            let full = std::mem::replace(&mut self.chunk, next);
            self.send(Some(full.into())).await?;
            self.courtesy.give_way().await;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<(), Abandoned> {
        let rest = std::mem::take(&mut self.chunk);
        self.send(Some(rest.into())).await?;
        self.send(None).await
    }

    async fn send(&self, chunk: Option<Bytes>) -> Result<(), Abandoned> {
        let sent = self.chunks.send_timeout(chunk, READER_PATIENCE).await;
        sent.map_err(|_| Abandoned)
    }
}

pub(super) fn flag(is_set: bool) -> f64 {
    u8::from(is_set).into()
}
