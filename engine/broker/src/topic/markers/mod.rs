//! Replicated subscriptions: Pulsar's markers, by which a subscription's progress in one cluster
//! moves its namesakes in the others.
//!
//! A cluster asks the others how far their logs reach. Each answers once the asker has stored its
//! messages up to there, which makes a [snapshot](snapshots::Snapshot). When a subscription has
//! acked all below one, an update hands the others their places back.
//!
//! Markers travel beside the messages and are never stored, so nothing that reads a log meets one.
//! Losing one only delays an update.

mod exchange;
mod inbox;
#[allow(unsafe_code, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod records_generated;
mod snapshots;

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use geminga_log::Offset;
use geminga_netproto::pulsar::proto::MessageMetadata;
use geminga_shard::random;
use geminga_shard::sync::Stop;
use geminga_shard::time::{self, Instant};
use tracing::warn;

use self::exchange::Exchange;
use self::inbox::Inbox;
pub(crate) use self::snapshots::NOTE as SNAPSHOTS_NOTE;
use self::snapshots::{NOTE, Snapshots};
use super::Topic;
use crate::BrokerError;
use crate::subscription::{Replicated, Subscription};

/// Snapshots along a backlog are stored this often. A crash costs the later ones, and so repeats.
const SAVE_GAP: Duration = Duration::from_secs(30);

/// An idle topic stays loaded for this long while other clusters do not answer.
const LINGER: Duration = Duration::from_secs(60);

/// Empty until the topic has another cluster, and a replicated subscription or a marker.
#[derive(Default)]
pub(super) struct Markers(OnceCell<Box<State>>);

struct State {
    exchange: RefCell<Exchange>,
    inbox: Inbox,
    /// Stands as the ledger of every place that is handed out, with an offset as the entry. A place
    /// thus outlasts trimming, and means nothing to a later topic of the same name.
    incarnation: u64,
    is_stored: Cell<bool>,
    /// Since when the note has lacked a snapshot.
    unsaved_since: Cell<Option<Instant>>,
    closing: Stop,
}

impl Markers {
    fn exchange(&self) -> Option<RefMut<'_, Exchange>> {
        Some(self.0.get()?.exchange.borrow_mut())
    }

    pub fn close(&self) {
        self.0.get().inspect(|state| state.closing.stop());
    }

    /// Whether unloading now would leave a subscription behind in some cluster.
    pub fn are_busy(&self) -> bool {
        self.0.get().is_some_and(|state| {
            let exchange = state.exchange.borrow();
            state.inbox.is_busy() || exchange.is_under_way() && exchange.spoke.elapsed() < LINGER
        })
    }
}

fn report(topic: &Topic, exchange: &mut Exchange, subscription: &Subscription) {
    if subscription.has_news() {
        let is_new = subscription.replicated() == Replicated::New;
        let begins_empty = is_new && !subscription.has_backlog();
        exchange.report(
            &subscription.name,
            subscription.first_unacked(),
            begins_empty,
            topic.held_from(),
        );
    }
}

/// What replicators ask.
impl Topic {
    /// The next marker for a cluster, which has stored all that it is to get below `delivered`.
    pub fn take_marker(&self, remote: &str, delivered: Offset) -> Option<(MessageMetadata, Bytes)> {
        let marker = self.markers.exchange()?.take(remote, delivered)?;
        Some(marker.to_message(self.shared.remotes.own_cluster(), remote, time::wall_ms()))
    }

    pub fn has_markers_for(&self, remote: &str) -> bool {
        (self.markers.exchange()).is_some_and(|exchange| exchange.has_any_for(remote))
    }

    /// Called on each new link to a cluster, which may have lost what it was told on the last.
    pub fn greet_with_markers(&self, remote: &str) {
        if let Some(mut exchange) = self.markers.exchange() {
            exchange.repeat_to(remote);
        }
    }
}

impl Topic {
    /// `None` if the topic has had no other cluster since it was loaded, or is closing.
    fn marker_state(&self) -> Option<&State> {
        let rules = self.rules();
        let remotes: Vec<_> = (self.shared.remotes.named_in(&rules).map(String::from)).collect();
        let is_needless = remotes.is_empty() && self.markers.0.get().is_none();
        if is_needless || self.closing.get() || !self.name.is_persistent() {
            return None;
        }
        let state = self.markers.0.get_or_init(|| self.restore_markers().into());
        state.exchange.borrow_mut().follow(remotes);
        Some(state)
    }

    /// A new incarnation is always safe: the other clusters' snapshots are then void.
    fn restore_markers(&self) -> State {
        let stored = self.log.note(NOTE).and_then(|note| {
            let complain = |error| warn!(topic = %self.name, "taking snapshots anew: {error}");
            Snapshots::decode(&note).map_err(complain).ok()
        });
        let stored = stored.filter(|(_, snapshots)| !snapshots.reach_beyond(self.log.end()));
        let is_stored = stored.is_some();
        // Positive, since Pulsar takes it for a signed ledger id.
        let fresh = || (1 + random::below(i64::MAX as u64), Snapshots::default());
        let (incarnation, snapshots) = stored.unwrap_or_else(fresh);
        State {
            exchange: Exchange::new(snapshots).into(),
            inbox: Inbox::default(),
            incarnation,
            is_stored: is_stored.into(),
            unsaved_since: Cell::default(),
            closing: Stop::new(),
        }
    }

    fn replicated_subscriptions(&self) -> Vec<Rc<Subscription>> {
        let subscriptions = self.subscriptions.borrow();
        let replicated = subscriptions.values().filter(|it| it.is_replicated());
        replicated.cloned().collect()
    }

    /// Called when a subscription gets a consumer, or becomes replicated. The other clusters hear of
    /// it before the next message, which they must keep for it.
    pub(super) fn speak_for(&self, subscription: &Subscription) {
        if subscription.is_replicated()
            && let Some(state) = self.marker_state()
        {
            subscription.end_silence();
            let mut exchange = state.exchange.borrow_mut();
            exchange.is_stale = true;
            report(self, &mut exchange, subscription);
            drop(exchange);
            self.stir_replicators();
        }
    }

    /// Called when another cluster's topic is new, or has begun again. It must keep its messages for
    /// the subscriptions, or a consumer that comes there later would pass them unseen.
    pub(super) fn introduce_subscriptions(&self, cluster: &str) {
        let replicated = self.replicated_subscriptions();
        if !replicated.is_empty()
            && let Some(state) = self.marker_state()
        {
            let names = replicated.iter().map(|it| it.name.clone()).collect();
            state.exchange.borrow_mut().introduce(cluster, names);
            self.stir_replicators();
        }
    }

    /// Sends the updates that are due.
    fn report_progress(&self, state: &State) {
        let mut exchange = state.exchange.borrow_mut();
        let subscriptions = self.subscriptions.borrow();
        exchange.report_only(|name| subscriptions.get(name).is_some_and(|it| it.has_news()));
        exchange
            .introduce_only(|name| subscriptions.get(name).is_some_and(|it| it.is_replicated()));
        let mut slowest = self.log.end();
        for subscription in subscriptions.values().filter(|it| it.is_replicated()) {
            slowest = slowest.min(subscription.first_unacked());
            report(self, &mut exchange, subscription);
        }
        exchange.snapshots.forget_before(slowest);
    }

    /// Called each second while the topic is open. The caller holds `changes`.
    pub(super) async fn maintain_markers(&self) -> Result<(), BrokerError> {
        let replicated = self.replicated_subscriptions();
        let is_used = !replicated.is_empty() || self.markers.0.get().is_some();
        match is_used.then(|| self.marker_state()).flatten() {
            // Boxed, so that upkeep is no larger for other topics.
            Some(state) => Box::pin(self.exchange_markers(state, &replicated)).await,
            None => Ok(()),
        }
    }

    async fn exchange_markers(
        &self,
        state: &State,
        replicated: &[Rc<Subscription>],
    ) -> Result<(), BrokerError> {
        let new = || (replicated.iter()).filter(|it| it.replicated() == Replicated::New);
        let introduced = std::mem::take(&mut state.exchange.borrow_mut().introduced);
        for subscription in new().filter(|it| introduced.contains(&it.name)) {
            subscription.set_replicated(self, Replicated::Known).await?;
        }
        self.report_progress(state);
        let (late, snapshots, is_under_way) = {
            let mut exchange = state.exchange.borrow_mut();
            if !replicated.is_empty() {
                exchange.begin(self.log.end(), new().map(|it| it.name.clone()).collect());
            }
            let late = exchange.remind();
            (late, exchange.snapshots.count(), exchange.is_under_way())
        };
        if is_under_way {
            self.stir_replicators();
        }
        if !late.is_empty() {
            warn!(
                topic = %self.name,
                "replicated subscriptions stand still until {} answers; it must replicate this topic back",
                late.join(" and ")
            );
        }
        // Subscriptions that keep up need only the last two, which are soon made again.
        let is_old = |since: Instant| since.elapsed() >= SAVE_GAP;
        if snapshots > 2 && state.unsaved_since.get().is_some_and(is_old) {
            self.write_snapshots(state).await?;
        }
        Ok(())
    }

    /// Called before the log is closed.
    pub(super) async fn save_snapshots(&self) {
        if let Some(state) = self.markers.0.get()
            && state.unsaved_since.get().is_some()
        {
            // Without them a backlog is reported only once it has all been consumed.
            let _ = Box::pin(self.write_snapshots(state)).await;
        }
    }

    async fn write_snapshots(&self, state: &State) -> Result<(), BrokerError> {
        state.unsaved_since.take();
        let note = state.exchange.borrow().snapshots.encode(state.incarnation);
        self.write_notes(vec![(NOTE.into(), Some(note))]).await?;
        state.is_stored.set(true);
        Ok(())
    }
}
