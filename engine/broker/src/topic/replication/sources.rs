//! How far each other cluster's log has been stored here, and so which of its entries are repeats.
//!
//! Notes hold a snapshot. The entries after it are not trimmed, and are replayed before a replicator
//! is let in. So what is known here never parts from what the log holds.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;
use geminga_coord::{MetadataError, record};
use geminga_log::{Log, LogError, NOTES_PER_WRITE_MAX, Offset};
use geminga_netproto::pulsar::marker::Place;
use geminga_netproto::pulsar::replicated::{Envelope, SourcePosition};
use geminga_shard::Pacer;
use geminga_shard::time::{self, Instant};
use tracing::warn;

use super::{Inbound, records_generated as stored};
use crate::BrokerError;
use crate::topic::dedup::{SNAPSHOT_AGE_MAX, SNAPSHOT_ENTRIES_MAX};
use crate::topic::{FORMAT_VERSION, Topic};

const NOTES: &str = "source/";

/// Beyond this, the one that has been quiet for longest is forgotten. A snapshot is one write.
const SOURCES_MAX: usize = NOTES_PER_WRITE_MAX - 1;

/// After every position.
const NONE_YET: SourcePosition = (u64::MAX, u64::MAX);

/// The entries of a source that are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Stretch {
    first: SourcePosition,
    last: SourcePosition,
    /// The highest publish time among them.
    latest_ms: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Source {
    incarnation: Option<u64>,
    stretch: Option<Stretch>,
    /// Its entries before this came from an earlier incarnation. 0 if none did.
    renewed_at: Offset,
}

impl Source {
    /// Positions begin again in a source that was rebuilt or restored. One that names no incarnation
    /// shows that only by an entry which cannot be among those stored.
    fn has(&self, position: SourcePosition, publish_ms: u64) -> bool {
        self.stretch.is_some_and(|stretch| {
            position <= stretch.last
                && publish_ms <= stretch.latest_ms
                && (self.incarnation.is_some() || position >= stretch.first)
        })
    }

    fn note(&mut self, position: SourcePosition, publish_ms: u64) {
        let before = self.stretch.filter(|stretch| stretch.last < position);
        self.stretch = Some(Stretch {
            first: before.map_or(position, |it| it.first),
            last: position,
            latest_ms: before.map_or(0, |it| it.latest_ms).max(publish_ms),
        });
    }

    fn encode(&self, until: Offset) -> Bytes {
        let stretch = (self.stretch).map(
            |Stretch {
                 first,
                 last,
                 latest_ms,
             }| {
                stored::StretchRecord::new(first.0, first.1, last.0, last.1, latest_ms)
            },
        );
        let source = stored::SourceRecordArgs {
            until: until.0,
            incarnation: self.incarnation,
            stretch: stretch.as_ref(),
            renewed_at: self.renewed_at.0,
        };
        let mut builder = FlatBufferBuilder::new();
        let root = stored::SourceRecord::create(&mut builder, &source);
        record::seal_table(FORMAT_VERSION, builder, root)
    }

    fn decode(key: &str, sealed: &[u8]) -> Result<(Self, Offset), MetadataError> {
        let saved = record::open_table::<stored::SourceRecord>(key, sealed, FORMAT_VERSION)?;
        let source = Self {
            incarnation: saved.incarnation(),
            stretch: saved.stretch().map(|it| Stretch {
                first: (it.first_ledger(), it.first_entry()),
                last: (it.last_ledger(), it.last_entry()),
                latest_ms: it.latest_ms(),
            }),
            renewed_at: Offset(saved.renewed_at()),
        };
        Ok((source, Offset(saved.until())))
    }
}

#[derive(Default)]
pub(super) struct Sources {
    by_cluster: RefCell<BTreeMap<Rc<str>, Source>>,
    /// The notes cover every entry before this. With it, when they were written or read.
    saved: Cell<Option<(Offset, Instant)>>,
    /// Entries from before the load have yet to be replayed.
    is_behind: Cell<bool>,
}

impl Sources {
    pub fn has(&self, cluster: &str, position: SourcePosition, publish_ms: u64) -> bool {
        (self.by_cluster.borrow().get(cluster)).is_some_and(|it| it.has(position, publish_ms))
    }

    /// For an entry that has just been appended.
    pub fn note(&self, cluster: &str, position: SourcePosition, publish_ms: u64) {
        if let Some(source) = self.by_cluster.borrow_mut().get_mut(cluster) {
            source.note(position, publish_ms);
        }
    }

    pub fn are_due(&self, topic: &Topic) -> bool {
        self.saved.get().is_some_and(|(until, at)| {
            let entries = topic.log.end().0.saturating_sub(until.0);
            let is_urgent = self.is_behind.get() || topic.shared.logs.is_full();
            entries >= SNAPSHOT_ENTRIES_MAX
                || (entries > 0 && (is_urgent || at.elapsed() >= SNAPSHOT_AGE_MAX))
        })
    }

    /// It is left until it is needed, so that entries which cannot be read keep out only replicators.
    async fn catch_up(&self, log: &Log) -> Result<(), LogError> {
        let Some((until, _)) = self.saved.get().filter(|_| self.is_behind.get()) else {
            return Ok(());
        };
        let mut sources = self.by_cluster.borrow().clone();
        let (mut reader, end, mut pacer) = (log.replay(until), log.end(), Pacer::new());
        reader.give_up_on_store();
        while reader.next_offset() < end {
            let (_, entry) = reader.take_next().await?;
            if let Ok(envelope) = Envelope::of(&entry.payload)
                && let Some((cluster, position)) = envelope.replicated_from.zip(envelope.position)
                && let Ok(cluster) = str::from_utf8(cluster)
                && let Some(source) = sources.get_mut(cluster)
            {
                source.note(position, envelope.publish_time);
            }
            pacer.pace().await;
        }
        self.by_cluster.replace(sources);
        self.is_behind.set(false);
        Ok(())
    }
}

impl Topic {
    pub(super) fn recover_sources(&self) -> Result<(), BrokerError> {
        for (key, note) in self.log.notes(NOTES) {
            let (source, until) = Source::decode(&key, &note)?;
            let sources = &self.replication().sources;
            (sources.by_cluster.borrow_mut()).insert(key[NOTES.len()..].into(), source);
            sources.saved.set(Some((until, time::now())));
            sources.is_behind.set(until < self.log.end());
        }
        Ok(())
    }

    /// The entries from here on must not be trimmed.
    pub(in crate::topic) fn sources_until(&self) -> Option<Offset> {
        Some(self.replication.get()?.sources.saved.get()?.0)
    }

    /// The entries of that cluster before this are from a log that it may no longer have.
    pub fn source_renewed_at(&self, cluster: &str) -> Offset {
        let sources = self.replication.get().map(|it| &it.sources.by_cluster);
        let source = sources.and_then(|it| it.borrow().get(cluster).copied());
        source.unwrap_or_default().renewed_at
    }

    /// The position of the first entry that this log has had from each cluster, or `None` until the
    /// replay has shown that. No one position can say it of a cluster whose positions have begun again.
    pub(in crate::topic) fn held_from(&self) -> Option<Vec<(String, Place)>> {
        let sources = &self.replication().sources;
        let place = |(cluster, source): (&Rc<str>, &Source)| {
            let (ledger_id, entry_id) = source.stretch.map_or(NONE_YET, |it| it.first);
            let first = Place {
                ledger_id,
                entry_id,
            };
            (source.renewed_at == Offset(0)).then(|| (cluster.to_string(), first))
        };
        let by_cluster = sources.by_cluster.borrow();
        (!sources.is_behind.get()).then(|| by_cluster.iter().filter_map(place).collect())
    }

    /// Gets ready for a replicator's entries. The caller holds `changes`.
    pub(in crate::topic) async fn meet_source(&self, inbound: &Inbound) -> Result<(), BrokerError> {
        let (sources, cluster) = (&self.replication().sources, &inbound.cluster);
        sources.catch_up(&self.log).await?;
        // One that names no positions may pass on any that an application has set.
        let wanted =
            (inbound.names_positions && self.name.is_persistent()).then_some(inbound.incarnation);
        let known = sources.by_cluster.borrow().get(cluster).copied();
        let renewed_at = match known {
            _ if known.map(|it| it.incarnation) == wanted => return Ok(()),
            Some(earlier) if earlier.stretch.is_some() => self.flush().await?,
            _ => known.unwrap_or_default().renewed_at,
        };
        let wanted = wanted.map(|incarnation| Source {
            incarnation,
            stretch: None,
            renewed_at,
        });
        let forgotten = {
            let mut by_cluster = sources.by_cluster.borrow_mut();
            let forgotten = match (known, wanted) {
                (_, None) => Some(cluster.clone()),
                (None, _) if by_cluster.len() >= SOURCES_MAX => {
                    let quietest = (by_cluster.iter())
                        .filter(|(name, _)| self.producers.replicator_from(name).is_none())
                        .min_by_key(|(_, source)| source.stretch.map(|it| it.latest_ms));
                    let busy = format!("{SOURCES_MAX} clusters already replicate to the topic");
                    Some(quietest.ok_or(BrokerError::ProducerBusy(busy))?.0.clone())
                }
                _ => None,
            };
            by_cluster.retain(|name, _| Some(name) != forgotten.as_ref());
            by_cluster.extend(wanted.map(|source| (cluster.clone(), source)));
            forgotten
        };
        self.introduce_subscriptions(cluster);
        // At once, or a replay would take the earlier incarnation's entries for this one's.
        self.save_sources(forgotten).await
    }

    /// The caller holds `changes`. A failure leaves the last snapshot, and entries to replay.
    pub(super) async fn save_sources_or_complain(&self) {
        let sources = &self.replication().sources;
        if (sources.saved.get()).is_none_or(|(until, _)| until >= self.log.end()) {
            return;
        }
        let saved = async {
            sources.catch_up(&self.log).await?;
            self.save_sources(None).await
        };
        if let Err(error) = saved.await
            && !self.closing.get()
        {
            warn!(topic = %self.name, "cannot note how far other clusters have replicated: {error}");
        }
    }

    async fn save_sources(&self, forgotten: Option<Rc<str>>) -> Result<(), BrokerError> {
        let sources = &self.replication().sources;
        let snapshot = sources.by_cluster.borrow().clone();
        // A position that outlived its entry would have the entry's resend dropped.
        let until = self.flush().await?;
        let kept = (snapshot.into_iter()).map(|(cluster, it)| (cluster, Some(it.encode(until))));
        let changes = kept.chain(forgotten.map(|cluster| (cluster, None)));
        let notes = changes.map(|(cluster, note)| (format!("{NOTES}{cluster}"), note));
        self.write_notes(notes.collect()).await?;
        sources.saved.set(Some((until, time::now())));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_1_note_stays_readable() {
        let source = Source {
            incarnation: Some(7),
            stretch: Some(Stretch {
                first: (0x107, 1),
                last: (0x207, 2),
                latest_ms: 99,
            }),
            renewed_at: Offset(8),
        };
        let fresh = source.encode(Offset(15));
        for note in [
            &include_bytes!("../../../samples/source-v1.bin")[..],
            &fresh,
        ] {
            assert_eq!(Source::decode("k", note).unwrap(), (source, Offset(15)));
        }
    }
}
