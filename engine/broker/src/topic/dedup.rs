//! Keeps deduplication's sequence ids across loads: a snapshot in the log's notes, and a replay of
//! the entries after it.

use std::time::Duration;

use geminga_log::{Entry, Offset};
use geminga_netproto::pulsar::message::Summary;
use geminga_netproto::pulsar::replicated::Envelope;
use geminga_shard::Pacer;
use geminga_shard::time::{self, Instant};

use super::Topic;
use super::doubts::Fate;
use super::replication::sequence_key;
use super::sequences::{Sequences, Stamp};
use crate::BrokerError;

const NOTES: &str = "sequence/";

/// Entries after the snapshot cannot be trimmed, and a crash has them replayed.
pub(super) const SNAPSHOT_AGE_MAX: Duration = Duration::from_secs(20);
pub(super) const SNAPSHOT_ENTRIES_MAX: u64 = 10_000;

/// Without new entries, a snapshot only notes who is still connected and who is forgotten.
const QUIET_SNAPSHOT_AGE: Duration = Duration::from_secs(1800);

pub(super) struct Dedup {
    pub sequences: Sequences,
    /// `None` until the first snapshot. Stored ids are then those of an earlier spell, after which
    /// producers may have begun counting anew.
    saved_at: Option<Instant>,
}

impl Dedup {
    pub fn new() -> Self {
        Self {
            sequences: Sequences::default(),
            saved_at: None,
        }
    }

    /// Its transactions must have been recovered.
    pub async fn recover(topic: &Topic, saved_until: Offset) -> Result<Self, BrokerError> {
        let (log, mut sequences) = (&topic.log, Sequences::default());
        for (key, saved) in log.notes(NOTES) {
            let producer = &key[NOTES.len()..];
            let fate_of = |entry| topic.fate_of(entry, None, producer);
            sequences.restore(producer, &saved, &fate_of)?;
        }
        let (mut reader, mut pacer, now_ms) =
            (log.replay(saved_until), Pacer::new(), time::wall_ms());
        while reader.next_offset() < log.end() {
            let (offset, Entry { payload, .. }) = reader.take_next().await?;
            if let Ok(summary) = Summary::parse(&payload)
                && let Ok(producer) = str::from_utf8(summary.producer_name)
                && crate::name::check("producer", producer).is_ok()
            {
                let stamp = Stamp::new(summary.sequence_id, summary.highest_sequence_id, &summary);
                match summary.replicated_from {
                    None => {
                        let fate = match summary.names_transaction {
                            true => topic.fate_of(offset, Some(&payload), producer),
                            false => Fate::Kept,
                        };
                        sequences.admit_as(producer, stamp, fate, now_ms);
                    }
                    // Its position stands for it.
                    Some(_) if Envelope::of(&payload).is_ok_and(|it| it.position.is_some()) => {}
                    Some(cluster) => {
                        if let Some(key) = sequence_key(cluster, summary.producer_name) {
                            sequences.admit(&key, stamp, now_ms);
                        }
                    }
                }
            }
            pacer.pace().await;
        }
        Ok(Self {
            sequences,
            saved_at: Some(time::now()),
        })
    }
}

impl Topic {
    /// Whether the notes were written under another setting than the one in force.
    pub(super) fn sequences_are_outdated(&self) -> bool {
        match &*self.dedup.borrow() {
            Some(dedup) => dedup.saved_at.is_none(),
            None => self.standing.get().sequences_until.is_some(),
        }
    }

    pub(super) fn sequences_are_due(&self) -> bool {
        let Some(saved_until) = self.standing.get().sequences_until else {
            return self.sequences_are_outdated();
        };
        let interval = self
            .rules()
            .deduplication_snapshot_interval
            .unwrap_or(Duration::MAX);
        let saved_at = self
            .dedup
            .borrow()
            .as_ref()
            .and_then(|dedup| dedup.saved_at);
        let entries = self.log.end().0.saturating_sub(saved_until.0);
        saved_at.is_none_or(|saved_at| {
            let is_old = saved_at.elapsed() >= interval.min(SNAPSHOT_AGE_MAX);
            entries >= SNAPSHOT_ENTRIES_MAX
                || saved_at.elapsed() >= QUIET_SNAPSHOT_AGE
                || (entries > 0 && (is_old || self.shared.logs.is_full()))
        })
    }

    /// The caller holds `changes`.
    pub(super) async fn save_sequences(&self) -> Result<(), BrokerError> {
        if self.dedup_is_void.get() {
            return Err(BrokerError::UNLOADING);
        }
        if self.sequences_are_outdated() {
            self.change_standing(|standing| standing.sequences_until = None)
                .await?;
            let void = self
                .log
                .notes(NOTES)
                .into_iter()
                .map(|(key, _)| (key, None));
            self.write_notes(void.collect()).await?;
        }
        let Some(changes) = self.dedup.borrow_mut().as_mut().map(|dedup| {
            dedup.saved_at = Some(time::now());
            (dedup.sequences).take_changes(time::wall_ms(), |name| self.producers.has(name))
        }) else {
            return Ok(());
        };
        // An id that outlived its entry would have the entry's resend dropped.
        let until = self.flush().await?;
        let notes = changes
            .into_iter()
            .map(|(producer, saved)| (format!("{NOTES}{producer}"), saved));
        self.write_notes(notes.collect()).await?;
        self.change_standing(|standing| standing.sequences_until = Some(until))
            .await
    }
}
