//! Deciding which ledgers a log must keep, and until when.

use std::time::Duration;

use crate::chain::{Chain, bytes_between};
use crate::log::Shared;
use crate::{Config, Log, Offset};

/// What holds entries in a log, besides its durable cursors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keep {
    /// The slowest attached reader. A full disk overrides it.
    pub readers_from: Option<Offset>,
    /// Holds even on a full disk.
    pub pinned_from: Option<Offset>,
    pub retention: Retention,
}

/// How much of what is consumed is kept, also on a full disk. A ledger goes once either limit is
/// passed. `None` is no limit, and zero in either keeps nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    /// Counts from the closing of the ledger.
    pub time: Option<Duration>,
    /// A ledger goes if the log has this many bytes of payload without it.
    pub bytes: Option<u64>,
}

impl Retention {
    pub const NOTHING: Self = Self {
        time: Some(Duration::ZERO),
        bytes: Some(0),
    };

    /// What holds in a log that has no durable cursor.
    fn unsubscribed(self, config: &Config) -> Self {
        let grace = Self {
            time: Some(Duration::from_secs(config.unsubscribed_keep_seconds)),
            bytes: None,
        };
        if self.keeps_nothing() { grace } else { self }
    }

    fn keeps_nothing(self) -> bool {
        self.time == Some(Duration::ZERO) || self.bytes == Some(0)
    }
}

impl Default for Retention {
    fn default() -> Self {
        Self::NOTHING
    }
}

impl Log {
    /// What it would keep under this retention if it had no durable cursor.
    pub fn unsubscribed_retention(&self, retention: Retention) -> Retention {
        retention.unsubscribed(&self.0.shard.config)
    }
}

/// All that holds entries in a log, at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    /// Entries from here on are not consumed.
    from: u64,
    retention: Retention,
}

impl Needs {
    /// `cursors_from` is the lowest position of the durable cursors, if there are any.
    pub fn new(cursors_from: Option<u64>, keep: Keep, config: &Config) -> Self {
        let others = [keep.readers_from, keep.pinned_from].into_iter().flatten();
        let from = others.map(|offset| offset.0).chain(cursors_from).min();
        let retention = match cursors_from {
            None => keep.retention.unsubscribed(config),
            Some(_) => keep.retention,
        };
        Self {
            from: from.unwrap_or(u64::MAX),
            retention,
        }
    }

    /// With what that log withholds, which no cursor can consume.
    pub fn of(self, log: &Shared) -> Self {
        let withheld = log.isolation.withheld_from();
        let from = withheld.map_or(self.from, |offset| offset.0.min(self.from));
        Self { from, ..self }
    }

    pub fn below(Offset(from): Offset) -> Self {
        let retention = Retention::NOTHING;
        Self { from, retention }
    }

    /// The wall time from which the ledger at `index` may go, unless it stays for good.
    pub fn expiry_ms(&self, chain: &Chain, index: usize) -> Option<u64> {
        let (closed_ms, end) = (
            chain.links.get(index)?.closed_ms?,
            chain.start_of(index + 1),
        );
        let Retention { time, bytes } = self.retention;
        if end.offset > self.from {
            None
        } else if self.retention.keeps_nothing()
            || bytes.is_some_and(|limit| bytes_between(end, chain.end) >= limit)
        {
            Some(0)
        } else {
            closed_ms.checked_add(time?.as_millis().try_into().ok()?)
        }
    }

    /// About how many bytes of the open ledger, which is `age` old, stay only because it is open.
    pub fn dead_bytes(&self, chain: &Chain, age: Duration) -> u64 {
        let Some(start) = chain.open_link().map(|link| link.start) else {
            return 0;
        };
        let (entries, bytes) = (
            chain.end.offset - start.offset,
            bytes_between(start, chain.end),
        );
        let consumed = self.from.saturating_sub(start.offset).min(entries);
        let consumed_bytes = consumed * (bytes / entries.max(1));
        match self.retention {
            Retention {
                time: Some(time), ..
            } if age >= time => consumed_bytes,
            Retention {
                bytes: Some(limit), ..
            } => consumed_bytes.min(bytes.saturating_sub(limit)),
            _ => 0,
        }
    }
}
