//! One CPU's part of a run: open everything, run it, wait for the stragglers, tidy up.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::future::{Either, select};
use futures::stream::{self, FuturesUnordered, StreamExt, TryStreamExt};
use geminga_netproto::client::{ClientError, Outgoing, ProducerOptions};
use geminga_shard::random;
use geminga_shard::sync::Notify;
use geminga_shard::time::{self, Instant};

use super::Run;
use super::args::Mode;
use super::clients::Clients;
use super::publisher::{self, Publisher};
use super::report::Tally;
use super::subscriber::Subscription;
use super::topics;
use super::window::Window;

/// After Ctrl-C or a failure, tidying up must not keep the result waiting.
const ABORTED_TIDY_MAX: Duration = Duration::from_secs(2);

const REOPEN_PAUSE: Duration = Duration::from_millis(50);

/// What the producers and consumers of one CPU share.
pub struct Worker {
    pub run: Arc<Run>,
    pub tally: RefCell<Tally>,
    /// Told when a consumer has taken something.
    pub progressed: Notify,
    started: Cell<Instant>,
    window: Cell<Window>,
}

/// Works on every `count`th partition, from the one at `index`.
pub async fn work(run: Arc<Run>, partitions: Arc<[String]>, index: usize, count: usize) -> Tally {
    let worker = Rc::new(Worker {
        run: run.clone(),
        tally: RefCell::default(),
        progressed: Notify::new(),
        started: Cell::new(time::now()),
        window: Cell::new(Window::planned(&run.args)),
    });
    // Each is listed as soon as it exists, so that a failed start leaves none behind.
    let opened = RefCell::new(Vec::new());
    let mut subscriptions = Vec::new();
    let outcome = run.unless_aborted(async {
        let clients = Clients::for_producers_and_consumers(&run.args)?;
        let template = publisher::template(&run.args);
        let open = async |place: usize| {
            let opening = worker.open(&clients, &partitions, place, &template, &opened);
            let topic = &partitions[place];
            opening
                .await
                .with_context(|| format!("cannot open {topic:?}"))
        };
        let publishers = stream::iter((index..partitions.len()).step_by(count))
            .map(&open)
            .buffer_unordered(topics::AT_ONCE)
            .try_concat()
            .await?;
        subscriptions = opened.take();
        worker.drive(publishers, &subscriptions).await
    });
    let mut failure = outcome.await.and_then(Result::err);
    if failure.is_some() {
        run.abort.stop();
    }

    subscriptions.extend(opened.take());
    let mut tally = worker.tally.take();
    let measured_for = worker.clock().checked_sub(worker.window.get().from);
    tally.measured_from_unix_ms =
        measured_for.map(|time| time::wall_ms().saturating_sub(time.as_millis() as u64));
    if run.args.mode == Mode::Drain {
        tally.missing = subscriptions.iter().map(Subscription::gaps).sum();
    }
    let tidying = stream::iter(subscriptions)
        .map(Ok)
        .try_for_each_concurrent(topics::AT_ONCE, |each| tidy(each, run.args.mode));
    if run.abort.is_stopped() {
        time::timeout(ABORTED_TIDY_MAX, tidying).await.ok();
    } else {
        failure = tidying
            .await
            .context("cannot close the subscriptions")
            .err();
    }
    tally.failure = failure.map(|error| format!("{error:#}"));
    tally
}

/// A subscription left behind would keep all that later runs publish.
async fn tidy(subscription: Subscription, mode: Mode) -> Result<(), ClientError> {
    if mode == Mode::Backlog || subscription.has_backlog() {
        subscription.close().await
    } else {
        subscription.delete().await
    }
}

impl Worker {
    /// The time since the start.
    pub fn clock(&self) -> Duration {
        self.started.get().elapsed()
    }

    pub fn instant(&self, time: Duration) -> Instant {
        self.started.get() + time
    }

    /// With the cues that have been given by `now`.
    pub fn window(&self, now: Duration) -> Window {
        self.window
            .update(|window| window.after(&self.run.cues, now));
        self.window.get()
    }

    /// For a producer or a consumer that its broker has sent away. That broker may be stopping, and
    /// may be the only one in the URL.
    pub async fn reopen<T>(
        &self,
        open: impl AsyncFn() -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        use ClientError::{ClosedByBroker, Connect, Disconnected};
        self.tally.borrow_mut().reopened += 1;
        let deadline = time::now() + self.run.args.timeout;
        loop {
            match open().await {
                Err(ClosedByBroker | Connect { .. } | Disconnected { .. })
                    if time::now() < deadline =>
                {
                    time::sleep(REOPEN_PAUSE).await
                }
                opened => return opened,
            }
        }
    }

    /// Opens one partition's subscriptions, and after them its producers.
    async fn open(
        self: &Rc<Self>,
        [for_producers, for_consumers]: &[Clients; 2],
        partitions: &[String],
        place: usize,
        template: &Outgoing,
        opened: &RefCell<Vec<Subscription>>,
    ) -> Result<Vec<Publisher>, ClientError> {
        let (args, topic) = (&self.run.args, &partitions[place]);
        let mut own = Vec::new();
        for number in (0..args.subscriptions.get()).take_while(|_| args.mode != Mode::Publish) {
            let name = match args.mode {
                // Never that of a backlog, which it would consume and delete.
                Mode::EndToEnd => format!("{}-{:016x}", args.subscription, random::u64()),
                _ => format!("{}-{number}", args.subscription),
            };
            let subscription = Subscription::open(for_consumers, args, topic, name).await?;
            own.push(opened.borrow().len());
            opened.borrow_mut().push(subscription);
        }

        let each = u64::from(args.producers.get());
        let count = partitions.len() as u64 * each;
        let mut publishers = Vec::new();
        for number in (0..each).take_while(|_| args.mode != Mode::Drain) {
            let options = ProducerOptions {
                outstanding_max: args.sends_in_flight(count),
                ..ProducerOptions::default()
            };
            let own_place = for_producers.place(topic, options.clone());
            let producer = own_place.client.producer(topic, options).await?;
            for &position in &own {
                opened.borrow()[position].expect_producer(&producer.name());
            }
            let index = number * partitions.len() as u64 + place as u64;
            publishers.push(Publisher::new(
                self.clone(),
                own_place,
                producer,
                template.clone(),
                index,
                count,
            ));
        }
        Ok(publishers)
    }

    async fn drive(
        &self,
        publishers: Vec<Publisher>,
        subscriptions: &[Subscription],
    ) -> anyhow::Result<()> {
        let args = &self.run.args;
        // A drain has been flowing since its first subscription was opened.
        if args.mode != Mode::Drain {
            self.started.set(time::now());
        }
        let publishing = all(publishers.into_iter().map(Publisher::publish));
        if matches!(args.mode, Mode::Publish | Mode::Backlog) {
            return publishing.await;
        }
        let consuming = all(subscriptions.iter().flat_map(|subscription| {
            (0..subscription.consumer_count()).map(|index| subscription.consume(self, index))
        }));
        let finishing = async {
            publishing.await?;
            self.wait_for_consumers().await
        };
        match select(std::pin::pin!(consuming), std::pin::pin!(finishing)).await {
            Either::Left((consumed, _)) => Ok(consumed?),
            Either::Right((finished, _)) => finished,
        }
    }

    /// Returns once all that was published has arrived, or a drain has reached one of its limits.
    async fn wait_for_consumers(&self) -> anyhow::Result<()> {
        let args = &self.run.args;
        let copies = u64::from(args.subscriptions.get());
        let received = || self.tally.borrow().consume.messages_with_warm_up;
        let expected = self.tally.borrow().publish.messages_with_warm_up * copies;
        let enough = || match args.mode {
            Mode::Drain => {
                let in_all = self.run.received.load(Ordering::Relaxed);
                args.messages_max()
                    .is_some_and(|max| in_all / copies >= max)
                    || args
                        .deadline()
                        .is_some_and(|deadline| self.clock() >= deadline)
            }
            _ => received() >= expected,
        };
        while !enough() {
            let before = received();
            let progress = self.progressed.wait_until(|| received() > before);
            if time::timeout(args.timeout, progress).await.is_ok() {
                continue;
            }
            if args.mode == Mode::Drain {
                bail!(
                    "the backlog is not drained, but nothing has come for {:?}",
                    args.timeout
                );
            }
            self.tally.borrow_mut().missing = expected - before;
            break;
        }
        Ok(())
    }
}

/// Runs the futures side by side, polling only those that were woken, until one fails.
async fn all<E>(futures: impl Iterator<Item: Future<Output = Result<(), E>>>) -> Result<(), E> {
    futures.collect::<FuturesUnordered<_>>().try_collect().await
}
