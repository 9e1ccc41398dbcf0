//! The store as seen through one connection, and all that is remembered for as long.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use geminga_shard::sync::Stop;
use tokio::sync::Mutex;
use zookeeper_client::{EventType, PersistentWatcher};

use super::Result;
use super::connection::{ANY, Connection, Operation};
use super::index::Index;
use super::layout::{self, Id, KEYS};
use crate::Watch;
use crate::watch::Watchers;

pub(super) struct Keyspace {
    pub(super) zk: Arc<Connection>,
    pub(super) index: Index,
    rounds_begun: AtomicU64,
    /// The last round that succeeded. Held during the next.
    round_done: Mutex<u64>,
    /// Those known to exist. None is ever deleted.
    families: Mutex<BTreeSet<String>>,
    /// By the node that the server watches for them, which it does until the session ends.
    watchers: Mutex<Vec<(String, Arc<Mutex<Watchers>>)>>,
}

impl Keyspace {
    pub(super) fn new(zk: Connection, top: Id) -> Self {
        let zk = Arc::new(zk);
        Self {
            index: Index::new(zk.clone(), top),
            zk,
            rounds_begun: AtomicU64::new(0),
            round_done: Mutex::new(0),
            families: Mutex::default(),
            watchers: Mutex::default(),
        }
    }

    /// After this, reads show everything that was committed before it was called.
    ///
    /// A server answers reads from its own copy, and `sync` asks only the leader, which may have
    /// been deposed. A transaction needs a quorum even if it changes nothing, and the server
    /// applies all earlier ones before it answers. Callers that wait together share one.
    pub(super) async fn catch_up(&self) -> Result<()> {
        let too_early = self.rounds_begun.load(Ordering::SeqCst);
        let mut done = self.round_done.lock().await;
        if *done <= too_early {
            let round = self.rounds_begun.fetch_add(1, Ordering::SeqCst) + 1;
            let check = Operation::Check(layout::page_path(self.index.top), ANY);
            if !self.zk.write(&[check]).await?.is_done() {
                return Err(self.zk.store_is_gone());
            }
            *done = round;
        }
        Ok(())
    }

    /// Makes the nodes above the one of `key`.
    pub(super) async fn make_family(&self, key: &str) -> Result<()> {
        let family = layout::family_or_rest(key);
        let mut known = self.families.lock().await;
        if !known.contains(&family) && self.zk.node(family.clone()).await?.is_none() {
            let paths = [family.clone()].into_iter().chain(layout::buckets(&family));
            let create = |path| Operation::Create(path, Bytes::new());
            let operations: Vec<_> = paths.map(create).collect();
            // If this is refused, another client has been quicker.
            self.zk.write(&operations).await?;
        }
        known.insert(family);
        Ok(())
    }

    pub(super) async fn watch(&self, prefix: String) -> Result<Watch> {
        let node = layout::family_of(&prefix).unwrap_or_else(|| KEYS.to_owned());
        let mut all = self.watchers.lock().await;
        let (watchers, events) = match all.iter().find(|(watched, _)| *watched == node) {
            Some((_, watchers)) => (watchers.clone(), None),
            None => (Arc::default(), Some(self.zk.watch_below(&node).await?)),
        };
        let mut adding = watchers.lock().await;
        let watch = adding.add(prefix);
        if self.zk.given_up.is_stopped() {
            adding.end_all();
        }
        if let Some(events) = events {
            all.push((node, watchers.clone()));
            tokio::spawn(forward(events, watchers.clone(), self.zk.given_up.clone()));
        }
        Ok(watch)
    }
}

/// Every write of a key sets its node's data. Creating and deleting alone only proves an absence.
async fn forward(mut events: PersistentWatcher, watchers: Arc<Mutex<Watchers>>, given_up: Stop) {
    loop {
        let event = tokio::select! {
            event = events.changed() => event,
            () = given_up.wait() => break,
        };
        let name = event.path.rsplit('/').next().unwrap_or_default();
        match (event.event_type, layout::key_of(name)) {
            (EventType::Session, _) => break,
            (EventType::NodeDataChanged, Ok(key)) => watchers.lock().await.notify(&key),
            _ => {}
        }
    }
    given_up.stop();
    watchers.lock().await.end_all();
}
