//! Counts of what runs went through, to show that the checks had something to check.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::AddAssign;

use geminga_shard::sim::Counters;

use crate::faults::{Fault, Moment};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Seen {
    Seed,
    ServerStart,
    ShardCountChange,
    StartOnFullDisk,
    UnknownMetadataOutcome,
    SendReceipt,
    /// A send that got no receipt was stored all the same.
    UnconfirmedSendStored,
    PublishRefused,
    ExclusiveDelivery,
    FailoverDelivery,
    SharedDelivery,
    KeySharedDelivery,
    ReaderDelivery,
    /// A message was delivered by a later server process than the one that stored it.
    ReadBack,
    IndividualAckReceipt,
    BatchIndexAckReceipt,
    CumulativeAckReceipt,
    /// The mover rewrote a segment only because it was finely interleaved.
    SegmentReordered,
    FlipWasHarmless,
    FlipStoppedServer,
    FlipCostData,
}

impl Seen {
    pub const IN_CRASH_RUNS: [Seen; 16] = [
        Seen::ShardCountChange,
        Seen::StartOnFullDisk,
        Seen::UnknownMetadataOutcome,
        Seen::SendReceipt,
        Seen::UnconfirmedSendStored,
        Seen::PublishRefused,
        Seen::ExclusiveDelivery,
        Seen::FailoverDelivery,
        Seen::SharedDelivery,
        Seen::KeySharedDelivery,
        Seen::ReaderDelivery,
        Seen::ReadBack,
        Seen::IndividualAckReceipt,
        Seen::BatchIndexAckReceipt,
        Seen::CumulativeAckReceipt,
        Seen::SegmentReordered,
    ];
}

#[derive(Default)]
pub struct Tally {
    faults: BTreeMap<(Fault, Moment), u64>,
    seen: BTreeMap<Seen, u64>,
    /// A cluster's faults and recovery paths, each by its name.
    paths: BTreeMap<String, u64>,
    pub events: Counters,
}

impl Tally {
    pub fn add_fault(&mut self, fault: Fault, moment: Moment) {
        *self.faults.entry((fault, moment)).or_default() += 1;
    }

    pub fn add(&mut self, seen: Seen, count: u64) {
        *self.seen.entry(seen).or_default() += count;
    }

    pub fn add_path(&mut self, path: impl fmt::Debug, count: u64) {
        *self.paths.entry(format!("{path:?}")).or_default() += count;
    }

    pub fn paths(&self, path: impl fmt::Debug) -> u64 {
        self.paths.get(&format!("{path:?}")).copied().unwrap_or(0)
    }

    pub fn strikes(&self, fault: Fault, moment: Moment) -> u64 {
        self.faults.get(&(fault, moment)).copied().unwrap_or(0)
    }

    pub fn faults(&self, fault: Fault) -> u64 {
        Moment::ALL
            .into_iter()
            .map(|moment| self.strikes(fault, moment))
            .sum()
    }

    /// Power cuts, full disks and failed syncs.
    pub fn storage_faults(&self) -> u64 {
        let kinds = [
            Fault::PowerCut,
            Fault::DiskFilledByServer,
            Fault::DiskFilledFromOutside,
            Fault::DiskKeptFull,
            Fault::FailedSync,
        ];
        kinds.into_iter().map(|fault| self.faults(fault)).sum()
    }

    pub fn seen(&self, seen: Seen) -> u64 {
        self.seen.get(&seen).copied().unwrap_or(0)
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Tally) {
        for (key, count) in other.faults {
            *self.faults.entry(key).or_default() += count;
        }
        other
            .seen
            .into_iter()
            .for_each(|(seen, count)| self.add(seen, count));
        for (path, count) in other.paths {
            *self.paths.entry(path).or_default() += count;
        }
        self.events += other.events;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.storage_faults() {
            0 => writeln!(f, "Faults and recovery paths:")?,
            count => writeln!(
                f,
                "{count} power cuts, full disks and failed syncs. Injected:"
            )?,
        }
        for (path, count) in &self.paths {
            writeln!(f, "{count:>12} {path}")?;
        }
        for ((fault, moment), count) in &self.faults {
            writeln!(f, "{count:>12} {fault:?} in {moment:?}")?;
        }
        writeln!(f, "In the simulated machine:\n{}Checked:", self.events)?;
        self.seen
            .iter()
            .try_for_each(|(seen, count)| writeln!(f, "{count:>12} {seen:?}"))
    }
}
