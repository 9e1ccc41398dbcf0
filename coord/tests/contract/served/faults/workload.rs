//! The clients of a run, and what must hold of all that they are told.
//!
//! Writers raise one counter by compare-and-swap, and each attempt also writes a key of its own, so
//! the store at the end shows what became of every attempt.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use geminga_coord::served::Client;
use geminga_coord::{Lease, Metadata, Outcome, Revision, Txn, Versioned, Watch};
use geminga_shard::sim::Host;
use geminga_shard::sync::Notify;
use geminga_shard::{Task, random, spawn, time};

use crate::served::rig::{Nodes, SECOND, client};
use crate::{applied, keys, text};

pub const STALE: &str = "a read was stale";
pub const UNTRUE: &str = "a write's outcome was untrue";

const COUNTER: &str = "/counter";
const ATTEMPTS: &str = "/attempts/";

pub struct Workload {
    /// It has the lease and the watch, and is never cut off from a member.
    pub steady: Client,
    /// Those of the writers and the reader.
    pub hosts: Vec<Host>,
    /// The counter's newest revision that any client has been told of.
    newest: Cell<Revision>,
    outcomes: RefCell<BTreeMap<String, Outcome>>,
    attempts: Cell<usize>,
    attempted: Notify,
    hinted: RefCell<BTreeSet<String>>,
    gaps: RefCell<Vec<Gap>>,
    is_over: Cell<bool>,
    tasks: RefCell<Vec<Task<()>>>,
}

/// From the last key that a watch named before it ended, to the start of the next.
struct Gap {
    began: Revision,
    last: Option<String>,
    resumed: Revision,
}

impl Workload {
    pub async fn start(nodes: &Rc<Nodes>) -> Rc<Workload> {
        let steady = nodes.client();
        let store = steady.metadata();
        let kept = store.grant(3 * SECOND).await.unwrap();
        let dropped = store.grant(3 * SECOND).await.unwrap();
        let first = Txn::new()
            .put(COUNTER, text("0"))
            .put_leased("/leased/kept", text(""), kept.id)
            .put_leased("/leased/dropped", text(""), dropped.id);
        let workload = Rc::new(Workload {
            steady,
            hosts: ["reader", "writer1", "writer2"].map(Host::new).into(),
            newest: Cell::new(applied(&store, first).await),
            outcomes: RefCell::default(),
            attempts: Cell::new(0),
            attempted: Notify::new(),
            hinted: RefCell::default(),
            gaps: RefCell::default(),
            is_over: Cell::new(false),
            tasks: RefCell::default(),
        });
        let watch = store.watch(ATTEMPTS).await.unwrap();
        spawn(
            workload
                .clone()
                .listen(nodes.clone(), watch, workload.newest.get()),
        );
        spawn(keep(store, kept));
        for (index, host) in workload.hosts.iter().enumerate() {
            let (this, seeds) = (workload.clone(), nodes.seeds());
            let task = host.start().spawn(async move {
                let store = client("test", seeds).metadata();
                while !this.is_over.get() {
                    if let Some(counter) = this.read(&store).await
                        && index > 0
                    {
                        this.raise(&store, counter).await;
                    }
                    time::sleep(Duration::from_millis(random::below(800))).await;
                }
            });
            workload.tasks.borrow_mut().push(task);
        }
        workload
    }

    /// Returns at about the time that a write is on its way, or after a while if none is made.
    pub async fn await_write(&self) {
        let seen = self.attempts.get();
        let attempt = self.attempted.wait_until(|| self.attempts.get() > seen);
        let _ = time::timeout(SECOND, attempt).await;
        time::sleep(Duration::from_micros(random::below(3000))).await;
    }

    async fn read(&self, store: &Metadata) -> Option<Versioned> {
        let known = self.newest.get();
        let stored = store.get(COUNTER).await.ok()?;
        let revision = stored.as_ref().map_or(Revision::NONE, |it| it.revision);
        assert!(revision >= known, "{STALE}: {revision:?} after {known:?}");
        self.newest.set(self.newest.get().max(revision));
        stored
    }

    async fn raise(&self, store: &Metadata, counter: Versioned) {
        self.attempts.update(|attempts| attempts + 1);
        self.attempted.notify_all();
        let key = format!("{ATTEMPTS}{}", self.attempts.get());
        let txn = Txn::new()
            .if_revision(COUNTER, counter.revision)
            .put(COUNTER, text(&(count(&counter) + 1).to_string()))
            .put(&key, text(""));
        let outcome = store.commit(txn).await;
        if let Outcome::Applied(revision) = outcome {
            self.newest.set(self.newest.get().max(revision));
        }
        self.outcomes.borrow_mut().insert(key, outcome);
    }

    /// A watch may end only at a leader that has restarted, or got a snapshot, since it began.
    async fn listen(self: Rc<Self>, nodes: Rc<Nodes>, mut watch: Watch, mut began: Revision) {
        let store = self.steady.metadata();
        loop {
            let mut last = None;
            while let Some(key) = watch.next().await {
                self.hinted.borrow_mut().insert(key.clone());
                last = Some(key);
            }
            let leader = nodes.present_leader();
            assert!(
                !leader.is_some_and(|it| it.knows_changes_after(began)),
                "the watch ended"
            );
            let resumed;
            (watch, resumed) = loop {
                if let Ok(watch) = store.watch(ATTEMPTS).await
                    && let Some(counter) = self.read(&store).await
                {
                    break (watch, counter.revision);
                }
            };
            self.gaps.borrow_mut().push(Gap {
                began,
                last,
                resumed,
            });
            began = resumed;
        }
    }

    /// For a group that is whole again. Returns how many writes were applied.
    pub async fn finish(&self) -> usize {
        // Long enough for the dropped lease to end, whatever it was excused.
        time::sleep(9 * SECOND).await;
        self.is_over.set(true);
        join_all(self.tasks.take()).await;
        let store = self.steady.metadata();
        let counter = self.read(&store).await.expect("the group serves");
        let stored = BTreeMap::from_iter(store.list_all(ATTEMPTS).await.unwrap());
        assert_eq!(count(&counter), stored.len(), "{UNTRUE}");
        for (key, outcome) in self.outcomes.take() {
            let found = stored.get(&key).map(|it| it.revision);
            let is_true = match outcome {
                Outcome::Applied(revision) => found == Some(revision),
                Outcome::Rejected => found.is_none(),
                Outcome::Unknown(_) => true,
            };
            assert!(
                is_true,
                "{UNTRUE}: {key} was {outcome:?}, and is at {found:?}"
            );
        }
        assert_eq!(keys(&store, "/leased/").await, ["/leased/kept"]);
        time::sleep(SECOND).await;
        let (hinted, gaps) = (self.hinted.take(), self.gaps.take());
        assert!(hinted.iter().all(|key| stored.contains_key(key)));
        for (key, Versioned { revision, .. }) in &stored {
            let is_in = |gap: &Gap| {
                let told = gap
                    .last
                    .as_ref()
                    .map_or(gap.began, |it| stored[it].revision);
                told < *revision && *revision <= gap.resumed
            };
            assert!(
                hinted.contains(key) || gaps.iter().any(is_in),
                "the watch missed {key}"
            );
        }
        count(&counter)
    }
}

fn count(counter: &Versioned) -> usize {
    str::from_utf8(&counter.value).unwrap().parse().unwrap()
}

/// Renews as a session does.
async fn keep(store: Metadata, lease: Lease) {
    loop {
        let renewed = store.renew(lease).await;
        assert_ne!(renewed, Ok(false), "a lease that was being renewed ended");
        time::sleep(if renewed.is_ok() { SECOND } else { SECOND / 10 }).await;
    }
}
