//! One client. In each round it reads from a pair of keys, and then commits on what it knows.

use std::time::Duration;

use anyhow::{Context, Result};
use geminga_coord::{MetadataError, Outcome, Revision, Txn, Versioned, record};
use geminga_shard::{random, time};

use super::history::{Change, Condition, Ending, Event, Operation, now_ns};
use super::{PREFIX, Run, SHARED_PAIRS};

const FORMAT_VERSION: u16 = 1;

/// Clients that share keys all go for one pair for this long, and then for the next. So they meet,
/// they come back to what they wrote minutes ago, and no one pair's history grows too long to check.
const TURN_NS: u64 = 2_000_000_000;

/// One round in so many goes to any pair, where what the client knows is long out of date.
const STRAY_ONE_IN: u64 = 8;

/// One in so many clients that share keys only reads. A leader that is cut off holds up every
/// commit, so nobody else would be left to catch it answering a read.
const READER_ONE_IN: usize = 3;

pub struct Client<'a> {
    run: &'a Run,
    number: usize,
    /// For each key of each pair, the revision that this client last saw. `None` if it saw none.
    seen: Vec<[Option<Revision>; 2]>,
}

fn prefix_of(pair: usize) -> String {
    format!("{PREFIX}{pair:04}/")
}

fn key_of(pair: usize, key: usize) -> String {
    format!("{}{key}", prefix_of(pair))
}

impl<'a> Client<'a> {
    /// Clients that know how every key stands, from one listing that goes into the history too.
    pub async fn hire(run: &'a Run) -> Result<Vec<Self>> {
        let count = usize::from(run.args.clients);
        let pairs = if run.args.shared { SHARED_PAIRS } else { count };
        let mut first = Self {
            run,
            number: 0,
            seen: vec![[None; 2]; pairs],
        };
        let began_ns = now_ns();
        let rows = run.metadata.list_all(PREFIX).await?;
        let span = (began_ns, now_ns());
        (0..pairs).try_for_each(|pair| first.learn_from(&rows, pair, span))?;
        let client = |number| Self {
            run,
            number,
            seen: first.seen.clone(),
        };
        Ok((0..count).map(client).collect())
    }

    pub async fn work(mut self) -> Result<()> {
        let args = &self.run.args;
        let only_reads = args.shared && (self.number + 1).is_multiple_of(READER_ONE_IN);
        while self.run.next_round().await {
            let pair = match args.shared {
                false => self.number,
                true if random::below(STRAY_ONE_IN) == 0 => random::u64() as usize % SHARED_PAIRS,
                true => (now_ns() / TURN_NS) as usize % SHARED_PAIRS,
            };
            self.read(pair).await?;
            if !only_reads {
                self.commit(pair).await?;
            }
        }
        Ok(())
    }

    async fn read(&mut self, pair: usize) -> Result<()> {
        let (metadata, began_ns) = (&self.run.metadata, now_ns());
        let key = Some(random::below(3) as usize).filter(|&key| key < 2);
        let rows = match key.map(|key| key_of(pair, key)) {
            Some(name) => {
                let row = metadata.get(&name).await;
                row.map(|row| Vec::from_iter(row.map(|row| (name, row))))
            }
            None => metadata.list(&prefix_of(pair), None, 2).await,
        };
        let span = (began_ns, now_ns());
        let rows = match rows {
            Ok(rows) => rows,
            Err(error) => {
                self.run.tally.borrow_mut().unanswered_reads += 1;
                return bear(error).await;
            }
        };
        self.run.tally.borrow_mut().read.record(length(span), 1);
        match key {
            Some(key) => self.learn(pair, key, rows.first(), span),
            None => self.learn_from(&rows, pair, span),
        }
    }

    /// A listing is no snapshot, so it counts as a read of each key.
    fn learn_from(&mut self, rows: &[Row], pair: usize, span: Span) -> Result<()> {
        (0..2).try_for_each(|key| {
            let name = key_of(pair, key);
            self.learn(pair, key, rows.iter().find(|row| row.0 == name), span)
        })
    }

    fn learn(&mut self, pair: usize, key: usize, row: Option<&Row>, span: Span) -> Result<()> {
        let revision = row.map(|(_, stored)| stored.revision);
        self.seen[pair][key] = revision;
        let event = Event::Read {
            key,
            value: row.map(value_of).transpose()?,
            revision: revision.map(|it| it.0),
        };
        self.record(pair, span, event)
    }

    /// Each key is left out, only compared, or compared and then put or deleted.
    async fn commit(&mut self, pair: usize) -> Result<()> {
        // Tells this transaction from every other. Any reader of JSON keeps 53 bits.
        let value = random::u64() >> 11;
        let (mut txn, mut conditions, mut writes) = (Txn::new(), Vec::new(), Vec::new());
        let left_out = random::below(4) as usize;
        for key in (0..2).filter(|&key| key != left_out) {
            let (name, seen) = (key_of(pair, key), self.seen[pair][key]);
            txn = txn.if_unchanged(&name, seen);
            let revision = seen.map(|it| it.0);
            conditions.push(Condition { key, revision });
            let value = match random::below(8) {
                0 => continue,
                1 | 2 if seen.is_some() => None,
                _ => Some(value),
            };
            txn = match value {
                Some(value) => {
                    let body = [&value.to_le_bytes()[..], &self.run.filler].concat();
                    txn.put(name, record::seal(FORMAT_VERSION, &body))
                }
                None => txn.delete(name),
            };
            writes.push(Change { key, value });
        }

        let began_ns = now_ns();
        let outcome = self.run.metadata.commit(txn).await;
        let span = (began_ns, now_ns());
        let (outcome, revision, error) = match outcome {
            Outcome::Applied(revision) => {
                for change in &writes {
                    self.seen[pair][change.key] = change.value.map(|_| revision);
                }
                let mut tally = self.run.tally.borrow_mut();
                match writes.is_empty() {
                    true => tally.comparison.record(length(span), 1),
                    false => tally.write.record(length(span), 1),
                }
                (Ending::Applied, Some(revision.0), None)
            }
            Outcome::Rejected => {
                let mut tally = self.run.tally.borrow_mut();
                tally.rejection.record(length(span), 1);
                (Ending::Rejected, None, None)
            }
            Outcome::Unknown(error) => {
                self.run.tally.borrow_mut().unknown_outcomes += 1;
                (Ending::Unknown, None, Some(error))
            }
        };
        let event = Event::Commit {
            conditions,
            writes,
            outcome,
            revision,
        };
        self.record(pair, span, event)?;
        match error {
            Some(error) => bear(error).await,
            None => Ok(()),
        }
    }

    fn record(&self, pair: usize, (began_ns, ended_ns): Span, event: Event) -> Result<()> {
        let Some(history) = &self.run.history else {
            return Ok(());
        };
        history.borrow_mut().record(&Operation {
            client: self.number,
            pair,
            began_ns,
            ended_ns,
            event,
        })
    }
}

type Row = (String, Versioned);

/// When a request began and ended, by [`now_ns`].
type Span = (u64, u64);

fn length((began_ns, ended_ns): Span) -> Duration {
    Duration::from_nanos(ended_ns - began_ns)
}

fn value_of((key, stored): &Row) -> Result<u64> {
    let (_, body) = record::open(key, &stored.value, FORMAT_VERSION)?;
    let value = body.first_chunk().copied().map(u64::from_le_bytes);
    value.with_context(|| format!("{key:?} was not written by `geminga perf metadata`"))
}

/// Goes on after an error that may pass, without spinning if the store gives it at once.
async fn bear(error: MetadataError) -> Result<()> {
    let MetadataError::Unavailable(_) = error else {
        return Err(error.into());
    };
    time::sleep(Duration::from_millis(10)).await;
    Ok(())
}
