//! What a coordinator knows, and the rules by which that changes. Nothing here waits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use roaring::RoaringTreemap;

use super::Config;
use crate::transaction::Outcome;
use crate::{BrokerError, TopicName};

/// Of the unfinished transactions of one coordinator. It is enough for 60,000 additions with names
/// of 60 bytes.
const WEIGHT_MAX: usize = 16 << 20;
const ROLE_WEIGHT_MAX: usize = WEIGHT_MAX / 4;

/// What an addition takes in memory beside its names.
const ADDITION_BYTES: usize = 128;

/// At two bytes each, half of it holds 250,000 aborts. Commits take nothing.
const ABORTED_BYTES_MAX: usize = 1 << 20;

/// A place where a transaction may publish, or with a subscription ack.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Addition {
    pub topic: TopicName,
    pub subscription: Option<String>,
    /// The topic's name as the client wrote it, by which its tools look for it in stats.
    pub given_name: String,
}

impl Addition {
    pub fn new(given_name: String, subscription: Option<String>) -> Result<Self, BrokerError> {
        Ok(Self {
            topic: TopicName::parse(&given_name)?,
            subscription,
            given_name,
        })
    }

    pub(super) fn weight(&self) -> usize {
        let subscription = self.subscription.as_ref().map_or(0, String::len);
        ADDITION_BYTES + self.topic.path().len() + subscription + self.given_name.len()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Opening {
    /// `None` without authentication.
    pub owner: Option<Arc<str>>,
    pub opened_ms: u64,
    pub deadline_ms: u64,
}

/// One that is open, or whose outcome some participant may not have yet.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Transaction {
    pub opening: Opening,
    pub additions: BTreeSet<Addition>,
    pub outcome: Option<Outcome>,
}

impl Transaction {
    pub fn participants(&self) -> Vec<TopicName> {
        let mut topics = Vec::from_iter(self.additions.iter().map(|it| it.topic.clone()));
        topics.dedup();
        topics
    }
}

/// Facts about one transaction. Applying one again changes nothing, so a snapshot is made of these
/// too, and a crash in the middle of one does no harm.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Change {
    pub sequence: u64,
    pub opening: Option<Opening>,
    pub additions: Vec<Addition>,
    pub outcome: Option<Outcome>,
}

impl Change {
    pub fn decision(sequence: u64, outcome: Outcome) -> Self {
        Self {
            sequence,
            outcome: Some(outcome),
            ..Self::default()
        }
    }
}

/// All that is kept of finished transactions.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Summary {
    pub next_sequence: u64,
    pub remembered_from: u64,
    pub aborted: RoaringTreemap,
}

impl Default for Summary {
    /// No id is all zeros, which a careless client could take for none.
    fn default() -> Self {
        Self {
            next_sequence: 1,
            remembered_from: 1,
            aborted: RoaringTreemap::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Usage {
    transactions: usize,
    weight: usize,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct State {
    pub unfinished: BTreeMap<u64, Transaction>,
    pub summary: Summary,
    /// Of the open ones, each with its sequence.
    deadlines: BTreeSet<(u64, u64)>,
    usage: BTreeMap<Option<Arc<str>>, Usage>,
    weight: usize,
}

impl State {
    /// A change that has no opening, to a transaction that is not here, comes from before the last
    /// snapshot. That snapshot has the rest.
    pub fn apply(&mut self, change: Change) {
        let sequence = change.sequence;
        if let Some(opening) = change.opening
            && !self.unfinished.contains_key(&sequence)
        {
            let next = &mut self.summary.next_sequence;
            *next = sequence.saturating_add(1).max(*next);
            self.deadlines.insert((opening.deadline_ms, sequence));
            let usage = self.usage.entry(opening.owner.clone()).or_default();
            usage.transactions += 1;
            let transaction = Transaction {
                opening,
                additions: BTreeSet::new(),
                outcome: None,
            };
            self.unfinished.insert(sequence, transaction);
        }
        let Some(transaction) = self.unfinished.get_mut(&sequence) else {
            return;
        };
        let usage = (self.usage.entry(transaction.opening.owner.clone())).or_default();
        for addition in change.additions {
            let weight = addition.weight();
            if transaction.additions.insert(addition) {
                usage.weight += weight;
                self.weight += weight;
            }
        }
        if let (None, Some(outcome)) = (transaction.outcome, change.outcome) {
            transaction.outcome = Some(outcome);
            (self.deadlines).remove(&(transaction.opening.deadline_ms, sequence));
            if outcome == Outcome::Aborted {
                self.summary.aborted.insert(sequence);
            }
        }
    }

    /// Lets go of a decided transaction.
    pub fn finish(&mut self, sequence: u64) {
        let is_decided = |_: &u64, it: &mut Transaction| it.outcome.is_some();
        let mut decided = (self.unfinished).extract_if(sequence..=sequence, is_decided);
        let Some((_, transaction)) = decided.next() else {
            return;
        };
        let weight: usize = transaction.additions.iter().map(Addition::weight).sum();
        self.weight -= weight;
        let owner = transaction.opening.owner;
        let usage = self.usage.entry(owner.clone()).or_default();
        usage.transactions -= 1;
        usage.weight -= weight;
        if usage.transactions == 0 {
            self.usage.remove(&owner);
        }
    }

    /// `None` while it is open, if it never existed, and once its outcome is forgotten.
    pub fn outcome(&self, sequence: u64) -> Option<Outcome> {
        if let Some(transaction) = self.unfinished.get(&sequence) {
            return transaction.outcome;
        }
        let summary = &self.summary;
        let is_remembered = (summary.remembered_from..summary.next_sequence).contains(&sequence);
        is_remembered.then(|| match summary.aborted.contains(sequence) {
            true => Outcome::Aborted,
            false => Outcome::Committed,
        })
    }

    /// The earliest of the open transactions' deadlines, and whose it is.
    pub fn first_deadline(&self) -> Option<(u64, u64)> {
        self.deadlines.first().copied()
    }

    pub fn beginning(&self, opening: Opening, config: &Config) -> Result<Change, BrokerError> {
        let crowded = |whose, count, key| {
            Err(BrokerError::NotAllowed(format!(
                "{whose} has {count} unfinished transactions, which is transactions.{key}"
            )))
        };
        let (all, own) = (self.unfinished.len(), self.usage_of(&opening).transactions);
        if all >= config.max_open {
            return crowded("This coordinator", all, "max_open");
        }
        if own >= config.max_open_per_role {
            return crowded("At this coordinator the role", own, "max_open_per_role");
        }
        Ok(Change {
            sequence: self.summary.next_sequence,
            opening: Some(opening),
            ..Change::default()
        })
    }

    /// Those of the additions that the transaction does not have yet, if they are within the limits.
    pub fn news(
        &self,
        transaction: &Transaction,
        additions: &BTreeSet<Addition>,
        config: &Config,
    ) -> Result<Vec<Addition>, BrokerError> {
        let is_new = |addition: &&Addition| !transaction.additions.contains(addition);
        let new = Vec::from_iter(additions.iter().filter(is_new).cloned());
        if new.is_empty() {
            return Ok(new);
        }
        if transaction.additions.len() + new.len() > config.max_participants {
            return Err(config.too_many_participants());
        }
        let weight: usize = new.iter().map(Addition::weight).sum();
        if self.weight + weight > WEIGHT_MAX
            || self.usage_of(&transaction.opening).weight + weight > ROLE_WEIGHT_MAX
        {
            return Err(BrokerError::NotAllowed(format!(
                "The topics and subscriptions of a coordinator's unfinished transactions may take \
                 {} MiB, and those of one role {} MiB",
                WEIGHT_MAX >> 20,
                ROLE_WEIGHT_MAX >> 20
            )));
        }
        Ok(new)
    }

    /// Without authentication there are no roles to keep apart, and so nothing counts.
    fn usage_of(&self, opening: &Opening) -> Usage {
        let usage = (self.usage.get(&opening.owner)).filter(|_| opening.owner.is_some());
        usage.copied().unwrap_or_default()
    }

    /// All about the first unfinished transaction among these.
    pub fn restate_first(&self, sequences: std::ops::Range<u64>) -> Option<Change> {
        let (&sequence, transaction) = self.unfinished.range(sequences).next()?;
        Some(Change {
            sequence,
            opening: Some(transaction.opening.clone()),
            additions: transaction.additions.iter().cloned().collect(),
            outcome: transaction.outcome,
        })
    }

    /// Goes on from a sequence that follows all of those given out before a restore. What became of
    /// them is unknown, so every finished outcome is forgotten.
    pub fn skip_to(&mut self, sequence: u64) {
        self.summary = Summary {
            next_sequence: sequence,
            remembered_from: sequence,
            aborted: RoaringTreemap::new(),
        };
    }

    /// Forgets the oldest outcomes, if they take too much room.
    pub fn forget_some(&mut self) {
        let summary = &mut self.summary;
        while summary.aborted.serialized_size() > ABORTED_BYTES_MAX
            && let Some(middle) = summary.aborted.select(summary.aborted.len() / 2)
        {
            summary.aborted.remove_range(..middle);
            summary.remembered_from = summary.remembered_from.max(middle);
        }
    }
}
