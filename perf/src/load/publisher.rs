//! One producer's loop: take the receipts, send what is due, wait.

use std::collections::VecDeque;
use std::fmt::Write;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anyhow::anyhow;
use geminga_netproto::client::{ClientError, Outgoing, Producer, ProducerOptions};
use geminga_shard::yield_now;

use super::Args;
use super::clients::Place;
use super::window::Window;
use super::worker::Worker;
use crate::alarm::Alarm;

/// Sends are stamped once a turn and written after it, so a turn must be short.
const TURN_BYTES_MAX: u64 = 256 << 10;

/// The entry that every producer sends, built once: only its metadata differs between sends.
pub fn template(args: &Args) -> Outgoing {
    let message = Outgoing::new(crate::noise(args.size.0 as usize));
    match args.batch_bytes {
        Some(_) => Outgoing::batch(vec![message; args.entry_messages() as usize]),
        None => message,
    }
}

pub struct Publisher {
    worker: Rc<Worker>,
    place: Place<ProducerOptions>,
    producer: Producer,
    template: Outgoing,
    /// This is producer `index` of `count` in the whole run.
    index: u64,
    count: u64,
    /// Messages sent, warm-up included, and messages that may still be counted.
    sent: u64,
    quota: u64,
    /// When each unconfirmed send was due, and how many messages it holds.
    unconfirmed: VecDeque<(Duration, u64)>,
    alarm: Alarm,
}

enum Turn {
    Again,
    Finished,
}

impl Publisher {
    pub fn new(
        worker: Rc<Worker>,
        place: Place<ProducerOptions>,
        producer: Producer,
        template: Outgoing,
        index: u64,
        count: u64,
    ) -> Self {
        let share = |total: u64| total / count + u64::from(index < total % count);
        Self {
            quota: worker.run.args.messages_max().map_or(u64::MAX, share),
            worker,
            place,
            producer,
            template,
            index,
            count,
            sent: 0,
            unconfirmed: VecDeque::new(),
            alarm: Alarm::default(),
        }
    }

    /// Ends once all that it had to send is confirmed.
    pub async fn publish(mut self) -> anyhow::Result<()> {
        loop {
            match poll_fn(|cx| self.poll_turn(cx)).await {
                Ok(Turn::Again) => yield_now().await,
                Ok(Turn::Finished) => return Ok(()),
                Err(error) if error.downcast_ref() == Some(&ClientError::ClosedByBroker) => {
                    self.reopen().await?
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Follows the topic, and repeats what has no receipt. Its latency runs on meanwhile.
    async fn reopen(&mut self) -> Result<(), ClientError> {
        let Place {
            client,
            topic,
            options,
        } = &self.place;
        let options = ProducerOptions {
            name: Some(self.producer.name()),
            ..options.clone()
        };
        let open = async || client.producer(topic, options.clone()).await;
        let producer = self.worker.reopen(open).await?;
        let unconfirmed = std::mem::take(&mut self.unconfirmed);
        let repeated: u64 = unconfirmed.iter().map(|&(_, messages)| messages).sum();
        producer.set_next_sequence_id(self.producer.next_sequence_id() - repeated);
        (self.producer, self.sent) = (producer, self.sent - repeated);
        (unconfirmed.into_iter()).try_for_each(|(due, messages)| self.transmit(due, messages))
    }

    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<anyhow::Result<Turn>> {
        let now = self.worker.clock();
        let window = self.worker.window(now);
        self.take_receipts(cx, window, now)?;
        let args = &self.worker.run.args;
        let too_late = window.until.saturating_add(args.timeout);
        // Even an empty message has some 64 bytes of command and metadata.
        let sends_max = (TURN_BYTES_MAX / (self.template.body.len() as u64 + 64)).max(1);
        for _ in 0..sends_max {
            let due = self.next_due().unwrap_or(now);
            // What fell due before the deadline is sent however late, or the worst would go uncounted.
            if self.quota == 0 || due >= window.until {
                return match self.unconfirmed.is_empty() {
                    true => Poll::Ready(Ok(Turn::Finished)),
                    false => Poll::Pending,
                };
            }
            if now >= too_late {
                return Poll::Ready(Err(anyhow!(
                    "the broker cannot keep up with --rate: sends are {:.0?} late",
                    now - due
                )));
            }
            if !self.producer.has_room() {
                return Poll::Pending;
            }
            if due > now {
                ready!(self.alarm.poll_until(cx, self.worker.instant(due)));
                break;
            }
            self.send(window, due)?;
        }
        Poll::Ready(Ok(Turn::Again))
    }

    fn take_receipts(
        &mut self,
        cx: &mut Context<'_>,
        window: Window,
        now: Duration,
    ) -> Result<(), ClientError> {
        let (run, mut tally) = (&self.worker.run, self.worker.tally.borrow_mut());
        let before = tally.publish.messages_with_warm_up;
        let outcome = loop {
            match self.producer.poll_receipt(cx) {
                Poll::Ready(Ok(_)) => {}
                Poll::Ready(Err(failure)) => break Err(failure),
                Poll::Pending => break Ok(()),
            }
            let (due, messages) = self.unconfirmed.pop_front().expect("a receipt has a send");
            tally
                .publish
                .record(window, Some(due), now, messages, messages * run.args.size.0);
        };
        run.confirmed.fetch_add(
            tally.publish.messages_with_warm_up - before,
            Ordering::Relaxed,
        );
        outcome
    }

    /// At a fixed rate the producers take turns, each on a schedule that no delay can shift.
    fn next_due(&self) -> Option<Duration> {
        let args = &self.worker.run.args;
        let rate = args.rate?.get();
        let place = self.sent * self.count + self.index * args.entry_messages();
        Some(Duration::from_secs_f64(place as f64 / rate as f64))
    }

    fn send(&mut self, window: Window, due: Duration) -> Result<(), ClientError> {
        let mut messages = self.full_entry_messages();
        if due >= window.from {
            messages = messages.min(self.quota);
            self.quota -= messages;
        }
        self.transmit(due, messages)
    }

    fn full_entry_messages(&self) -> u64 {
        u64::from(self.template.batch_size.unwrap_or(1))
    }

    fn transmit(&mut self, due: Duration, messages: u64) -> Result<(), ClientError> {
        let (args, full) = (&self.worker.run.args, self.full_entry_messages());
        if let Some(keys) = args.keys {
            let key = self.template.key.get_or_insert_default();
            key.clear();
            write!(key, "{}", (self.sent / full + self.index) % keys)
                .expect("a string takes any text");
        }
        // The consumers are on this worker, so they read this on the same clock.
        self.template.event_time = Some(due.as_nanos() as u64);
        if messages < full {
            // The last batch. Its messages are all alike, so any prefix of them is a batch too.
            let mut last = self.template.clone();
            (last.body).truncate(last.body.len() / full as usize * messages as usize);
            last.batch_size = Some(messages as u32);
            self.producer.send(&last)?;
        } else {
            self.producer.send(&self.template)?;
        }
        self.unconfirmed.push_back((due, messages));
        self.sent += messages;
        Ok(())
    }
}
