//! One member of the group, with everything that openraft leaves to its user.
//!
//! It is a few tasks on one executor. Each looks at two things, openraft's metrics and what the
//! [`lookout`] has found at the other addresses, and looks again whenever there is news of either.
//! None of them decides what is safe: a wrong guess costs an election or a change of members,
//! and Raft orders both.

mod answering;
mod elections;
mod forming;
mod leases;
mod lookout;
mod members;
mod replica;
mod report;
mod stall;
mod steward;
mod terms;
#[cfg(test)]
mod tests;
mod timing;

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{Either, LocalBoxFuture, join_all, select};
use geminga_coord::served::{GroupId, MemberId, Replica};
use geminga_netproto::peer::{Connection, Dialer};
use geminga_shard::sync::{Notify, Stop};
use geminga_shard::time::{self, Instant};
use geminga_shard::{Task, random, spawn};
use openraft::RaftMetrics;
use openraft::rt::WatchReceiver;

use self::lookout::Lookout;
pub use self::report::Monitor;
use self::terms::Terms;
pub use self::timing::Tuning;
use crate::StoreFile;
use crate::network::{Caller, Network};
use crate::storage::Storage;
use crate::types::{Raft, Types};

/// Every write goes to each member, and more than nine survive nothing that is likely.
pub const MEMBERS_MAX: usize = 9;

pub struct Settings {
    /// The `host:port` that this node advertises for its peer port.
    pub own_address: String,
    /// The addresses of `--metadata`: the first members, or some of the present ones.
    pub seeds: Vec<String>,
    /// It has no cluster id, which is kept in the store.
    pub dialer: Dialer,
    pub tuning: Tuning,
}

/// This node's part in the replicated store. It runs until [`Group::stop`].
#[derive(Clone)]
pub struct Group(Rc<Core>);

struct Core {
    raft: Raft,
    storage: Storage,
    caller: Rc<Caller>,
    lookout: Rc<Lookout>,
    seeds: Vec<String>,
    tuning: Tuning,
    /// Tells this process from any other with the same member id.
    run: u64,
    started: Instant,
    /// Held while this node enters a group, which it does once.
    entering: tokio::sync::Mutex<()>,
    /// When it did, if that was since the start.
    entered_at: Cell<Option<Instant>>,
    /// With whom it is ready to form one.
    founders: RefCell<Vec<MemberId>>,
    /// When a peer last reached this member at the address that the log gives it.
    reached_at: Cell<Instant>,
    /// Another group that expects a member here, who said so, and when.
    rival: RefCell<Option<(GroupId, String, Instant)>>,
    /// When such a group's leader last called, which shows that the group is at work.
    rival_led_at: Cell<Option<Instant>>,
    /// When this member last heard from a leader, and when it last began to lead.
    followed_at: Cell<Option<Instant>>,
    elected_at: Cell<Instant>,
    /// The leases, as timed by this member when it last led.
    terms: RefCell<Option<Terms>>,
    is_retiring: Cell<bool>,
    monitor: Monitor,
    news: Rc<News>,
    stop: Stop,
    tasks: RefCell<Vec<Task<()>>>,
}

impl Group {
    /// Returns without waiting for any other node.
    pub async fn start(file: StoreFile, settings: Settings) -> Result<Group, String> {
        let named = settings.seeds.len();
        if !(1..=MEMBERS_MAX).contains(&named) {
            return Err(format!(
                "--metadata names {named} coord nodes, and a group has 1 to {MEMBERS_MAX}"
            ));
        }
        let storage = Storage::start(file).map_err(|error| error.to_string())?;
        let core = match Core::open(storage.clone(), settings).await {
            Ok(core) => Rc::new(core),
            Err(reason) => {
                storage.close().await;
                return Err(reason);
            }
        };
        if let Err(reason) = core.recall_group().await {
            Group(core).stop().await;
            return Err(reason);
        }
        core.monitor.publish(core.describe());
        core.run(|core| core.relay_changes().boxed_local());
        core.run(|core| core.keep_watch().boxed_local());
        core.run(|core| core.form().boxed_local());
        core.run(|core| core.replace_lost_leaders().boxed_local());
        core.run(|core| core.yield_when_stalled().boxed_local());
        core.run(|core| core.keep_members().boxed_local());
        core.run(|core| core.keep_leases().boxed_local());
        let (raft, stop) = (core.raft.clone(), core.stop.clone());
        let trimming = spawn(async move { storage.keep_log_short(raft, stop).await });
        core.tasks.borrow_mut().push(trimming);
        Ok(Group(core))
    }

    pub fn replica(&self) -> Rc<dyn Replica> {
        self.0.clone()
    }

    pub fn monitor(&self) -> Monitor {
        self.0.monitor.clone()
    }

    /// Serves a connection for [`Service::Raft`](geminga_netproto::peer::Service::Raft).
    pub fn serve_peer(&self, connection: Connection) -> LocalBoxFuture<'static, ()> {
        let core = self.0.clone();
        Box::pin(async move {
            select(core.stop.wait(), pin!(core.serve(connection))).await;
        })
    }

    /// Resolves once this member can do nothing more. That is final, so the node should stop.
    pub fn failed(&self) -> LocalBoxFuture<'static, String> {
        let (core, storage_failed) = (self.0.clone(), self.0.storage.failed());
        Box::pin(async move {
            let raft_failed = async {
                let mut metrics = core.raft.server_metrics();
                while metrics.changed().await.is_ok() {}
                if core.stop.is_stopped() {
                    std::future::pending::<()>().await;
                }
                let fault = core.look(|metrics| metrics.running_state.clone().err());
                let fault = fault.map_or("a panic".to_owned(), |fault| fault.to_string());
                format!("the metadata store's replication has stopped: {fault}")
            };
            match select(pin!(storage_failed), pin!(raft_failed)).await {
                Either::Left((error, _)) => error.to_string(),
                Either::Right((reason, _)) => reason,
            }
        })
    }

    /// Has another member lead, if this one does and another can. It takes a second at most, and
    /// from then on this member is the last choice for a leader.
    pub fn hand_over(&self) -> LocalBoxFuture<'_, ()> {
        self.0.is_retiring.set(true);
        self.0.hand_over().boxed_local()
    }

    /// Hands over if that is still to do, ends the tasks and closes the file.
    pub fn stop(&self) -> LocalBoxFuture<'_, ()> {
        Box::pin(async move {
            let core = &self.0;
            self.hand_over().await;
            core.stop.stop();
            core.lookout.watch_only(Vec::new());
            let Ok(()) = core.raft.shutdown().await;
            join_all(core.tasks.take()).await;
            core.storage.close().await;
        })
    }
}

impl Core {
    async fn open(storage: Storage, settings: Settings) -> Result<Core, String> {
        let (id, news) = (storage.member_id(), Rc::new(News::default()));
        let caller = Caller::new(id, settings.own_address, settings.dialer);
        let lookout = Lookout::new(caller.clone(), news.clone());
        let locator = lookout.clone();
        let network = Network {
            caller: caller.clone(),
            locate: Rc::new(move |member, recorded| locator.locate(member, recorded)),
        };
        let config = Arc::new(timing::config());
        let raft = Raft::new(id, config, network, storage.log(), storage.machine()).await;
        let raft = raft.map_err(|error| format!("cannot read the metadata store: {error}"))?;
        // The metrics are blank until the core has run once.
        let _ = raft.is_initialized().await;
        let now = time::now();
        Ok(Core {
            raft,
            storage,
            caller,
            lookout,
            seeds: settings.seeds,
            tuning: settings.tuning,
            run: random::u64(),
            started: now,
            entering: tokio::sync::Mutex::new(()),
            entered_at: Cell::new(None),
            founders: RefCell::default(),
            reached_at: Cell::new(now),
            rival: RefCell::new(None),
            rival_led_at: Cell::new(None),
            followed_at: Cell::new(None),
            elected_at: Cell::new(now),
            terms: RefCell::new(None),
            is_retiring: Cell::new(false),
            monitor: Monitor::default(),
            news,
            stop: Stop::new(),
            tasks: RefCell::default(),
        })
    }

    fn run(self: &Rc<Self>, work: fn(&Core) -> LocalBoxFuture<'_, ()>) {
        let core = self.clone();
        self.tasks.borrow_mut().push(spawn(async move {
            select(core.stop.wait(), work(&core)).await;
        }));
    }

    fn id(&self) -> MemberId {
        self.caller.id
    }

    fn look<T>(&self, at: impl FnOnce(&RaftMetrics<Types>) -> T) -> T {
        at(&self.raft.metrics().borrow_watched())
    }
}

/// Says that the leader, the members or a sighting has changed.
#[derive(Default)]
struct News {
    edition: Cell<u64>,
    waiters: Notify,
}

impl News {
    fn announce(&self) {
        self.edition.update(|edition| edition + 1);
        self.waiters.notify_all();
    }

    /// Waits for the next announcement, or for `limit`.
    async fn next(&self, limit: Duration) {
        let seen = self.edition.get();
        self.until(limit, &|| self.edition.get() != seen).await;
    }

    /// Returns whether `condition` came to hold within `limit`.
    async fn until(&self, limit: Duration, condition: &dyn Fn() -> bool) -> bool {
        let holds = self.waiters.wait_until(condition);
        time::timeout(limit, holds).await.is_ok()
    }
}
