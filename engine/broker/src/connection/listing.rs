//! Listing and watching a namespace's topics, for pattern subscriptions.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;

use futures::future::{Either, select};
use futures::lock::{Mutex, MutexGuard};
use geminga_netproto::pulsar::proto::command_get_topics_of_namespace::Mode;
use geminga_netproto::pulsar::proto::{
    CommandGetTopicsOfNamespace, CommandGetTopicsOfNamespaceResponse, CommandWatchTopicList,
    CommandWatchTopicListClose, CommandWatchTopicListSuccess, CommandWatchTopicUpdate,
};
use geminga_shard::sync::{Notify, Stop};
use tracing::warn;

use super::session::Session;
use crate::catalog::selection::{Pattern, Selection, hash};
use crate::catalog::{Feed, Listing};
use crate::line::Waiter;
use crate::permission::Need;
use crate::{BrokerError, Domain, NamespaceName};

/// Of one connection, for watchers and for requests that wait their turn. Each holds a pattern.
const WATCHERS_MAX: usize = 256;
const WAITING_MAX: usize = 512;

#[derive(Default)]
pub(super) struct Watchers {
    ends: RefCell<BTreeMap<u64, Stop>>,
    waiting: Cell<usize>,
    /// A list can be as large as a message, so one is made at a time, and only if there is room.
    turn: Mutex<()>,
    room: Rc<Notify>,
    closed: Cell<bool>,
}

impl Watchers {
    pub fn close(&self) {
        self.closed.set(true);
        self.room.notify_all();
        self.ends.take().values().for_each(Stop::stop);
    }

    fn end(&self, id: u64) {
        if let Some(end) = self.ends.borrow_mut().remove(&id) {
            end.stop();
        }
    }
}

impl Session {
    pub(super) fn list_topics(self: &Rc<Self>, command: &CommandGetTopicsOfNamespace) {
        let request = self.outbox.begin_request(command.request_id);
        let namespace = match self.admit_listing(&command.namespace) {
            Ok(namespace) => namespace,
            Err(error) => return request.conclude(Err(error)),
        };
        let domain = match command.mode() {
            Mode::Persistent => Some(Domain::Persistent),
            Mode::NonPersistent => Some(Domain::NonPersistent),
            Mode::All => None,
        };
        // A pattern that cannot be used here is left to the client.
        let pattern = (command.topics_pattern.as_deref()).and_then(|text| Pattern::new(text).ok());
        let selection = self.selection(domain, pattern);
        let known = u32::from_str_radix(command.topics_hash(), 16).ok();
        self.spawn(async move |session| {
            let listed = async {
                let _turn = session.listing_turn(&namespace).await?;
                let topics = match session.broker.topics.catalog.feed(&namespace).await {
                    Err(BrokerError::NoNamespace(_)) => Listing::default(),
                    feed => feed?.latest(),
                };
                selection.names(&topics).await
            };
            let listed = listed.await;
            session.watchers.waiting.update(|count| count - 1);
            let names = match listed {
                Ok(names) => names,
                Err(error) => return request.conclude(Err(error)),
            };
            let (request_id, hash) = (request.id, hash(&names));
            let changed = known != u32::from_str_radix(&hash, 16).ok();
            request.answer(CommandGetTopicsOfNamespaceResponse {
                request_id,
                topics: if changed { names } else { Vec::new() },
                filtered: Some(selection.pattern.is_some()),
                topics_hash: Some(hash),
                changed: Some(changed),
            });
        });
    }

    /// Asking again with a watcher's id begins it afresh.
    pub(super) fn watch_topics(self: &Rc<Self>, command: &CommandWatchTopicList) {
        let (request, id) = (
            self.outbox.begin_request(command.request_id),
            command.watcher_id,
        );
        self.watchers.end(id);
        let admit = || {
            if self.watchers.ends.borrow().len() >= WATCHERS_MAX {
                let reason = format!("A connection has at most {WATCHERS_MAX} topic watchers");
                return Err(BrokerError::NotAllowed(reason));
            }
            let pattern = Pattern::new(&command.topics_pattern)?;
            Ok((pattern, self.admit_listing(&command.namespace)?))
        };
        let (pattern, namespace) = match admit() {
            Ok(admitted) => admitted,
            Err(error) => return request.conclude(Err(error)),
        };
        let (selection, end) = (
            self.selection(Some(Domain::Persistent), Some(pattern)),
            Stop::new(),
        );
        self.watchers.ends.borrow_mut().insert(id, end.clone());
        self.spawn(async move |session| {
            let listed = async {
                let _turn = session.listing_turn(&namespace).await?;
                let feed = session.broker.topics.catalog.feed(&namespace).await?;
                let topics = feed.latest();
                Ok((selection.names(&topics).await?, feed, topics))
            };
            let listed = listed.await;
            session.watchers.waiting.update(|count| count - 1);
            let (names, feed, topics) = match listed {
                _ if end.is_stopped() => {
                    return request.conclude(Err(BrokerError::CLOSED_MEANWHILE));
                }
                Ok(listed) => listed,
                Err(error) => {
                    session.watchers.end(id);
                    return request.conclude(Err(error));
                }
            };
            let request_id = request.id;
            request.answer(CommandWatchTopicListSuccess {
                request_id,
                watcher_id: id,
                topics_hash: hash(&names),
                topic: names,
            });
            if feed.claim_following() {
                let (broker, feed) = (session.broker.clone(), feed.clone());
                session.broker.tasks.spawn(async move {
                    broker
                        .topics
                        .catalog
                        .follow(feed, broker.handle.draining())
                        .await;
                });
            }
            // The end is polled first, so that no update follows the answer to a close.
            let updates = pin!(session.send_updates(id, &feed, topics, &selection));
            if let Either::Right((Err(error), _)) = select(end.wait(), updates).await {
                warn!(%namespace, "a topic watcher has ended: {error}");
                session.watchers.end(id);
            }
        });
    }

    pub(super) fn close_watcher(self: &Rc<Self>, command: &CommandWatchTopicListClose) {
        self.watchers.end(command.watcher_id);
        self.outbox
            .begin_request(command.request_id)
            .conclude(Ok(()));
    }

    /// A client that is slow to read gets the net change when it is ready for it.
    async fn send_updates(
        &self,
        watcher_id: u64,
        feed: &Feed,
        mut told: Listing,
        selection: &Selection,
    ) -> Result<(), BrokerError> {
        loop {
            feed.after(&told).await;
            let _turn = self.listing_turn(&feed.namespace).await?;
            let before = selection.names(&told).await?;
            told = feed.latest();
            let after = selection.names(&told).await?;
            let topics_hash = hash(&after);
            let only_in = |names: &[String], other: &[String]| -> Vec<_> {
                (names
                    .iter()
                    .filter(|name| other.binary_search(name).is_err())
                    .cloned())
                .collect()
            };
            // Apart, since together they might not fit in a frame.
            for (new_topics, deleted_topics) in [
                (Vec::new(), only_in(&before, &after)),
                (only_in(&after, &before), Vec::new()),
            ] {
                if new_topics.len() + deleted_topics.len() > 0 {
                    let topics_hash = topics_hash.clone();
                    self.outbox.send(CommandWatchTopicUpdate {
                        watcher_id,
                        new_topics,
                        deleted_topics,
                        topics_hash,
                    });
                }
            }
        }
    }

    /// On success the request counts as waiting.
    fn admit_listing(&self, namespace: &str) -> Result<NamespaceName, BrokerError> {
        let namespace = NamespaceName::parse(namespace)?;
        if self.watchers.waiting.get() >= WAITING_MAX {
            return Err(BrokerError::NotReady(
                "Too many lists of topics are asked for at once",
            ));
        }
        self.watchers.waiting.update(|count| count + 1);
        Ok(namespace)
    }

    fn selection(&self, domain: Option<Domain>, pattern: Option<Pattern>) -> Selection {
        Selection {
            domain,
            pattern,
            bytes_max: self.broker.config().payload_bytes_max(),
        }
    }

    /// Each turn is authorized afresh, so a watcher hears of nothing after a revocation.
    async fn listing_turn(
        &self,
        namespace: &NamespaceName,
    ) -> Result<MutexGuard<'_, ()>, BrokerError> {
        let Watchers {
            turn, room, closed, ..
        } = &self.watchers;
        let (turn, waiter) = (turn.lock().await, Waiter::new(room.clone()));
        (room.wait_until(|| closed.get() || self.outbox.admits(&waiter))).await;
        (self.authorize(|| Need::Namespace(namespace.clone()))).await?;
        match closed.get() {
            true => Err(BrokerError::CLOSED_MEANWHILE),
            false => Ok(turn),
        }
    }
}
