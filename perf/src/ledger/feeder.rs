//! One ledger's load: add what is due, time the confirmations, and at the end read it all back.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use geminga_bookie::LedgerId;
use geminga_ledger_client::{Ledgers, Writer};
use geminga_shard::time::{self, Instant};
use geminga_shard::{BufferPool, yield_now};

use super::Args;
use super::report::Tally;
use crate::alarm::Alarm;

/// Entries are stamped once a turn and written after it, so a turn must be short.
const TURN_BYTES_MAX: usize = 256 << 10;

/// How far sending may fall behind `--rate` before the run is given up.
const LATENESS_MAX: Duration = Duration::from_secs(30);

const READ_BYTES_MAX: usize = 2 << 20;

/// What the ledgers of one CPU share.
pub struct Load<'a> {
    pub args: &'a Args,
    pub payload: Bytes,
    pub started: Instant,
    /// What the disks allow each ledger, warm-up included.
    pub entries_max: u64,
    pub tally: &'a RefCell<Tally>,
}

struct Feeder<'a> {
    load: &'a Load<'a>,
    writer: Writer,
    /// Its place among all the run's ledgers, which take turns at a fixed rate.
    place: u64,
    /// Entries that may still be counted.
    quota: u64,
    confirmed: u64,
    /// When each unconfirmed entry was due.
    unconfirmed: VecDeque<Duration>,
    alarm: Alarm,
}

impl Load<'_> {
    /// Returns how many entries were confirmed, which is all that were sent. The ledger stays open:
    /// closing it would have repair look at a member that is merely a moment behind.
    pub async fn write(&self, writer: Writer, place: u64) -> Result<(LedgerId, u64)> {
        let ledgers = u64::from(self.args.ledgers);
        let share = |total: u64| total / ledgers + u64::from(place < total % ledgers);
        let mut feeder = Feeder {
            load: self,
            writer,
            place,
            quota: self.args.entries.map_or(u64::MAX, |it| share(it.get())),
            confirmed: 0,
            unconfirmed: VecDeque::new(),
            alarm: Alarm::default(),
        };
        while poll_fn(|cx| feeder.poll_turn(cx)).await? {
            yield_now().await;
        }
        Ok((feeder.writer.id(), feeder.confirmed))
    }

    /// The reader verifies each entry's checksum, which covers its ledger and id, and allows no gap.
    pub async fn read_back(
        &self,
        ledgers: &Ledgers,
        (ledger, confirmed): (LedgerId, u64),
        pool: &BufferPool,
    ) -> Result<()> {
        let (reader, mut next) = (ledgers.reader(ledger).await?, 0);
        while next < confirmed {
            for entry in reader.read(next..confirmed, READ_BYTES_MAX, pool).await? {
                ensure!(
                    entry.header.entry.0 == next && entry.payload == self.payload,
                    "entry {next} of ledger {ledger} is not what was written"
                );
                next += 1;
                self.tally.borrow_mut().read_back += 1;
            }
        }
        Ok(())
    }
}

impl Feeder<'_> {
    /// Ready with whether there is more to do.
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool>> {
        let Load { args, payload, .. } = self.load;
        let now = self.load.started.elapsed();
        self.take_confirmations(cx, now)?;
        let (window, wall_ms) = (args.entries_in_flight(), time::wall_ms());
        for _ in 0..(TURN_BYTES_MAX / (payload.len() + 64)).max(1) {
            let due = self.next_due().unwrap_or(now);
            // What fell due in time is sent however late, or the worst would go uncounted.
            let mut is_over = self.quota == 0 || due >= args.warm_up + args.duration;
            if !is_over && self.writer.sent().entries >= self.load.entries_max {
                self.load.tally.borrow_mut().cut_short = true;
                is_over = true;
            }
            if is_over && self.unconfirmed.is_empty() {
                return Poll::Ready(Ok(false));
            }
            if is_over || self.unconfirmed.len() >= window {
                return Poll::Pending;
            }
            if due > now {
                ready!(self.alarm.poll_until(cx, self.load.started + due));
                break;
            }
            if now - due > LATENESS_MAX {
                let why = format!("the bookies are over {LATENESS_MAX:?} behind --rate");
                return Poll::Ready(Err(anyhow::Error::msg(why)));
            }
            self.writer.add(payload.clone(), 1, wall_ms)?;
            self.unconfirmed.push_back(due);
            self.quota -= u64::from(due >= args.warm_up);
        }
        Poll::Ready(Ok(true))
    }

    fn take_confirmations(&mut self, cx: &mut Context<'_>, now: Duration) -> Result<()> {
        let mut tally = self.load.tally.borrow_mut();
        while let Poll::Ready(extent) = self.writer.poll_confirmed(cx)? {
            let newly = (extent.entries - self.confirmed) as usize;
            for due in self.unconfirmed.drain(..newly) {
                tally.confirm(self.load.args.warm_up, due, now);
            }
            self.confirmed = extent.entries;
        }
        Ok(())
    }

    fn next_due(&self) -> Option<Duration> {
        let (args, sent) = (self.load.args, self.writer.sent().entries);
        let turn = sent * u64::from(args.ledgers) + self.place;
        Some(Duration::from_secs(turn) / args.rate?.get())
    }
}
