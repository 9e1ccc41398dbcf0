//! One shard's broker: what its connections share, and the inbox through which others reach it.

use std::cell::Cell;
use std::rc::Rc;

use geminga_coord::Metadata;
use geminga_log::Logs;
use geminga_netproto::peer::Dialer;
use geminga_shard::mailbox::Receiver;
use geminga_shard::{Budget, BufferPool, ShardId, spawn_background};

use crate::catalog::Catalog;
use crate::cluster::{self, Ownership};
use crate::quota::{self, Groups, Tenants};
use crate::remote::{self, Remotes};
use crate::tasks::Tasks;
use crate::topic::{Intake, Shared, Topics, resume_replication};
use crate::transaction::coordinator::{Coordinators, resume_coordinators};
use crate::transaction::courier::Courier;
use crate::{BrokerHandle, Config, schema, sweep};

pub(crate) type Job = Box<dyn FnOnce(&Rc<Broker>) + Send>;

/// What a shard's broker is built on.
pub struct Resources {
    pub metadata: Metadata,
    pub logs: Logs,
    /// The pool that `logs` uses too. Its budget covers sockets, the tail cache and read-ahead.
    pub pool: BufferPool,
    /// The way to the cluster's other brokers. A lone broker has none.
    pub dialer: Option<Dialer>,
}

/// One shard's broker before it has reached its shard.
pub struct BrokerSeed {
    pub(crate) shard: ShardId,
    pub(crate) config: Config,
    pub(crate) handle: BrokerHandle,
    pub(crate) inbox: Receiver<Option<Job>>,
}

impl BrokerSeed {
    /// Serves until [`BrokerHandle::stop`], and returns once all its tasks have ended.
    pub async fn run(self, resources: Resources) {
        let Self {
            shard,
            config,
            handle,
            mut inbox,
        } = self;
        let Resources {
            metadata,
            logs,
            pool,
            dialer,
        } = resources;
        let memory_bytes = pool.budget().limit();
        let schemas = schema::Registry::new(metadata.clone(), logs.floor());
        let cluster_name = &handle.identity().cluster_name;
        let [catalog, of_remotes] =
            [(); 2].map(|()| Catalog::new(metadata.clone(), logs.clone(), &config, cluster_name));
        let remotes = Remotes::new(
            handle.clone(),
            of_remotes,
            pool.clone(),
            config.keep_alive(),
        );
        let cluster = handle.identity().cluster.clone();
        let ownership = cluster.map(|cluster| Ownership::new(cluster, handle.draining().clone()));
        let authorizes = handle.identity().authenticator.is_some();
        let broker = Rc::new(Broker {
            shard,
            handle: handle.clone(),
            pool: pool.clone(),
            large_frames: Budget::new(memory_bytes / 4),
            topics: Topics::new(
                Shared {
                    config,
                    authorizes,
                    logs,
                    metadata,
                    created_while_full: Cell::new(0),
                    delay_memory: Budget::new(memory_bytes / 10),
                    repeat_memory: Budget::new(memory_bytes / 10),
                    compaction_turn: Default::default(),
                    intake: Intake::new(memory_bytes),
                    pool,
                    tenants: Tenants::new(memory_bytes),
                    groups: Groups::new(handle.clone()),
                    handle,
                    remotes,
                    counters: Default::default(),
                    replicating: Default::default(),
                },
                catalog,
                ownership,
                memory_bytes,
            ),
            schemas,
            coordinators: Coordinators::default(),
            courier: Courier::new(dialer.clone()),
            dialer,
            tasks: Tasks::default(),
        });
        let sweeps = [
            spawn_background(sweep::loaded_topics(broker.clone())),
            spawn_background(sweep::unloaded_topics(broker.clone())),
            spawn_background(resume_replication(broker.clone())),
        ];
        sweeps.into_iter().for_each(|it| broker.tasks.spawn(it));
        broker
            .tasks
            .spawn(cluster::release_lost_topics(broker.clone()));
        (broker.tasks).spawn(quota::share_with_other_brokers(broker.clone()));
        broker.tasks.spawn(remote::follow_records(broker.clone()));
        broker.tasks.spawn(resume_coordinators(broker.clone()));
        if shard == ShardId(0) {
            let spreading = remote::spread_partitioned_topics(broker.clone());
            broker.tasks.spawn(spawn_background(spreading));
        }
        while let Some(Some(job)) = inbox.recv().await {
            job(&broker);
        }
        // Whoever still waits on a queued job hears that it will not run.
        drop(inbox);
        broker.tasks.join().await;
    }
}

pub(crate) struct Broker {
    pub shard: ShardId,
    pub handle: BrokerHandle,
    pub pool: BufferPool,
    /// The part of the pool's budget that unfinished large frames may take.
    pub large_frames: Budget,
    pub topics: Rc<Topics>,
    pub schemas: schema::Registry,
    pub coordinators: Coordinators,
    pub courier: Courier,
    pub dialer: Option<Dialer>,
    pub tasks: Tasks,
}

impl Broker {
    pub fn config(&self) -> &Config {
        &self.topics.shared.config
    }

    /// Whether the budget is spent even with the tail cache given up.
    pub fn memory_is_short(&self) -> bool {
        let spent = || self.pool.budget().used() >= self.pool.budget().limit();
        if spent() {
            self.topics.shared.logs.shed_cache();
        }
        spent()
    }
}
