//! The invariants of replication, checked at each fact that a writer, a bookie or the metadata
//! store shows. They catch a fault that has only made a loss possible.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use geminga_bookie::{BookieId, EntryHeader, Fact, LedgerId};
use geminga_coord::simulated::Applied;
use geminga_ledger_client::{LedgerRecord, State, ledger_in};
use geminga_shard::sim;
use geminga_shard::sync::Notify;
use geminga_shard::time::{self, Instant};

/// Opens the message of every failure here.
pub const BROKEN: &str = "an invariant is broken";

macro_rules! require {
    ($holds:expr, $ledger:expr, $($what:tt)+) => {
        assert!($holds, "{BROKEN}: ledger {} {}", $ledger, format!($($what)+))
    };
}

#[derive(Default)]
struct Ledger {
    /// `None` once it has been deleted.
    record: Option<LedgerRecord>,
    /// Its log has been deleted, which frees the name at once and the ledgers later.
    is_orphan: bool,
    sent: Vec<EntryHeader>,
    confirmed: u64,
    /// Since when each bookie has held each entry. A copy that a fault destroys stays listed.
    copies: BTreeMap<(BookieId, u64), Instant>,
    /// When each bookie was last known to be in the ensemble of the open ledger.
    writable_at: BTreeMap<BookieId, Instant>,
    fenced: BTreeSet<BookieId>,
    /// The entries that each bookie has said it lacks, after it was fenced.
    ruled_out: BTreeSet<(BookieId, u64)>,
}

#[derive(Default)]
pub struct Observer {
    ledgers: RefCell<BTreeMap<LedgerId, Ledger>>,
    /// Entries sent by a writer whose ledger someone else had begun to recover.
    pub sends_by_deposed: RefCell<u64>,
    pub recoveries: RefCell<u64>,
    pub ensemble_changes: Cell<u64>,
    /// Some ledger's record has changed.
    pub changed: Notify,
}

impl Observer {
    pub fn start() -> Rc<Observer> {
        let observer = Rc::<Observer>::default();
        let (of_facts, of_store) = (observer.clone(), observer.clone());
        sim::observe(move |fact| of_facts.see(*fact));
        sim::observe(move |Applied(writes)| {
            for (key, _) in writes.iter().filter(|(_, value)| value.is_none()) {
                if let Some((_, kind)) = key
                    .strip_prefix("/logs/annexes/")
                    .and_then(|it| it.split_once('/'))
                {
                    of_store.see_annex_deleted(kind);
                }
            }
            for (key, value) in writes
                .iter()
                .filter(|(key, _)| key.starts_with(LedgerRecord::PREFIX))
            {
                let record = value
                    .as_ref()
                    .map(|it| LedgerRecord::decode(key, it))
                    .transpose()
                    .unwrap_or_else(|error| panic!("{BROKEN}: {error}"));
                of_store.see_record(ledger_in(key).unwrap(), record);
            }
        });
        observer
    }

    pub fn records(&self) -> Vec<(LedgerId, LedgerRecord)> {
        let ledgers = self.ledgers.borrow();
        ledgers
            .iter()
            .filter_map(|(&id, it)| Some((id, it.record.clone()?)))
            .collect()
    }

    /// Unlike a topic's log, an annex is deleted without being recovered first.
    fn see_annex_deleted(&self, kind: &str) {
        let suffix = format!("#{kind}");
        for ledger in self.ledgers.borrow_mut().values_mut() {
            ledger.is_orphan |=
                (ledger.record.as_ref()).is_some_and(|it| it.owner.ends_with(&suffix));
        }
    }

    fn see_record(&self, id: LedgerId, record: Option<LedgerRecord>) {
        tracing::debug!("ledger {id} is now {record:?}");
        self.changed.notify_all();
        let mut ledgers = self.ledgers.borrow_mut();
        let is_new = !ledgers.contains_key(&id);
        let ledger = ledgers.entry(id).or_default();
        ledger.note_writable();
        let (before, Some(after)) = (
            std::mem::replace(&mut ledger.record, record),
            &ledger.record,
        ) else {
            return;
        };
        match (before.as_ref().map(|it| (it.state, it)), after.state) {
            (None, state) => require!(is_new && state == State::Open, id, "has come back"),
            (Some((State::Open, before)), State::Open) => {
                let is_changed = before.last_fragment().ensemble != after.last_fragment().ensemble;
                self.ensemble_changes
                    .update(|it| it + u64::from(is_changed));
            }
            (Some((State::Open, _)), State::Closed(_)) => {}
            (Some((State::Open | State::InRecovery, before)), State::InRecovery) => {
                *self.recoveries.borrow_mut() += 1;
                require!(
                    before.fragments == after.fragments,
                    id,
                    "changed its fragments in recovery"
                );
            }
            (Some((State::InRecovery, before)), State::Closed(extent)) => {
                ledger.check_fence(id, before);
                ledger.check_end(id, before, extent.entries);
            }
            (Some((before, _)), after) => {
                require!(before == after, id, "went from {before:?} to {after:?}")
            }
        }
        ledger.check_copies(id, 0);
    }

    fn see(&self, fact: Fact) {
        let mut ledgers = self.ledgers.borrow_mut();
        match fact {
            Fact::Sent(header) => {
                let id = header.ledger;
                if header.entry.0 == 0 && header.messages > 0 {
                    check_is_the_only_one_open(&ledgers, id);
                }
                let ledger = ledgers.entry(id).or_default();
                let is_known = header
                    .last_confirmed
                    .is_none_or(|it| it.0 < ledger.confirmed);
                require!(
                    is_known,
                    id,
                    "has an entry that claims too much as confirmed"
                );
                require!(
                    header.entry.0 == ledger.sent.len() as u64,
                    id,
                    "has a gap, or two writers"
                );
                ledger.sent.push(header);
                let is_open = ledger
                    .record
                    .as_ref()
                    .is_some_and(|it| it.state == State::Open);
                *self.sends_by_deposed.borrow_mut() += u64::from(!is_open);
            }
            Fact::Confirmed(id, entries) => {
                let ledger = ledgers.entry(id).or_default();
                let before = std::mem::replace(&mut ledger.confirmed, entries);
                ledger.check_copies(id, before);
            }
            Fact::Admitted(bookie, id, asked) => {
                let ledger = ledgers.entry(id).or_default();
                ledger.note_writable();
                require!(
                    ledger.writable_at.get(&bookie) >= Some(&asked),
                    id,
                    "was admitted by bookie {bookie}, which may no longer be written to"
                );
            }
            Fact::Accepted(bookie, id) => {
                let is_fenced = ledgers.entry(id).or_default().fenced.contains(&bookie);
                require!(
                    !is_fenced,
                    id,
                    "got an add past the fence of bookie {bookie}"
                );
            }
            Fact::Holds(bookie, header) => {
                let (id, entry) = (header.ledger, header.entry.0);
                let ledger = ledgers.entry(id).or_default();
                require!(
                    ledger.sent.get(entry as usize) == Some(&header),
                    id,
                    "has a foreign entry {entry}"
                );
                ledger
                    .copies
                    .entry((bookie, entry))
                    .or_insert_with(time::now);
            }
            Fact::Fenced(bookie, id) => _ = ledgers.entry(id).or_default().fenced.insert(bookie),
            Fact::Denied(bookie, id, entry, asked) => {
                let ledger = ledgers.entry(id).or_default();
                let is_unclosed = ledger
                    .record
                    .as_ref()
                    .is_some_and(|it| !matches!(it.state, State::Closed(_)));
                let had_it = ledger
                    .copies
                    .get(&(bookie, entry.0))
                    .is_some_and(|&since| since < asked);
                require!(
                    !(is_unclosed && had_it),
                    id,
                    "has its entry {entry} denied by bookie {bookie}"
                );
            }
            Fact::Missed(bookie, id, entry) => {
                let ledger = ledgers.entry(id).or_default();
                if ledger.fenced.contains(&bookie) {
                    ledger.ruled_out.insert((bookie, entry.0));
                }
            }
            Fact::Deleted(bookie, id) => {
                let ledger = ledgers.entry(id).or_default();
                ledger.copies.retain(|&(holder, _), _| holder != bookie);
                ledger.check_copies(id, 0);
            }
        }
    }
}

impl Ledger {
    fn note_writable(&mut self) {
        let open = self.record.iter().filter(|it| it.state == State::Open);
        let members = open.flat_map(|it| &it.last_fragment().ensemble);
        (self.writable_at).extend(members.map(|&bookie| (bookie, time::now())));
    }

    /// It ends after all that is confirmed, and each entry has an ack quorum where the record says.
    fn check_copies(&self, id: LedgerId, first: u64) {
        let Some(record) = &self.record else { return };
        let end = match record.state {
            State::Closed(extent) => extent.entries,
            _ => self.confirmed,
        };
        require!(
            end >= self.confirmed,
            id,
            "is closed at {end} of {} confirmed entries",
            self.confirmed
        );
        for entry in first..end {
            let (ensemble, (_, _, ack)) =
                (&record.fragment_of(entry).ensemble, record.quorum.sizes());
            let holders = record
                .quorum
                .write_set(entry)
                .filter(|&at| self.copies.contains_key(&(ensemble[at], entry)));
            let copies = holders.count();
            require!(
                copies >= ack.into(),
                id,
                "has {copies} copies of entry {entry}, for an ack quorum of {ack}"
            );
        }
    }

    /// The bookies that have not ruled the next entry out are too few to have confirmed it.
    fn check_end(&self, id: LedgerId, record: &LedgerRecord, end: u64) {
        let (ensemble, (_, _, ack)) = (&record.last_fragment().ensemble, record.quorum.sizes());
        let may_hold = |&at: &usize| !self.ruled_out.contains(&(ensemble[at], end));
        require!(
            record.quorum.write_set(end).filter(may_hold).count() < ack.into(),
            id,
            "was closed although entry {end} could have an ack quorum"
        );
    }

    /// No write set has an ack quorum left that would take the old writer's adds.
    fn check_fence(&self, id: LedgerId, record: &LedgerRecord) {
        let (ensemble, (size, _, ack)) = (&record.last_fragment().ensemble, record.quorum.sizes());
        for stripe in 0..size.into() {
            let open = record
                .quorum
                .write_set(stripe)
                .filter(|&at| !self.fenced.contains(&ensemble[at]));
            require!(
                open.count() < ack.into(),
                id,
                "was recovered while its writer could go on"
            );
        }
    }
}

/// A topic's earlier ledgers of messages are closed before the next is written.
fn check_is_the_only_one_open(ledgers: &BTreeMap<LedgerId, Ledger>, id: LedgerId) {
    let Some(own) = ledgers.get(&id).and_then(|it| it.record.as_ref()) else {
        return;
    };
    for (earlier, ledger) in ledgers.range(..id).filter(|(_, it)| !it.is_orphan) {
        let has_messages = ledger.sent.first().is_some_and(|it| it.messages > 0);
        let is_rival =
            |it: &LedgerRecord| it.owner == own.owner && !matches!(it.state, State::Closed(_));
        require!(
            !(has_messages && ledger.record.as_ref().is_some_and(is_rival)),
            id,
            "is written while {earlier} is unclosed"
        );
    }
}
