//! Wires a bookie, the ledger layers and a broker together on every shard, real or simulated.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use futures::channel::oneshot;
use futures::future;
use geminga_admin::metrics::Probe;
use geminga_bookie::{BookieSeed, Redundancy, Storage};
use geminga_broker::{BrokerHandle, BrokerSeed, Resources};
use geminga_coord::Metadata;
use geminga_ledger_client::restore::{Aftermath, Restore, warn_of_suspension};
use geminga_log::{Ledgers, Logs, Offloading, Reconciler};
use geminga_netproto::tls::Ports;
use geminga_shard::{BufferPool, PerShard, Remote, ShardId, Shards};

use crate::wiring::{BUFFER_SIXTEENTHS, Failure};
pub use crate::wiring::{Options, Tls};

/// A running server. Its futures run on any thread.
pub struct Standalone {
    broker: BrokerHandle,
    probes: PerShard<Probe>,
    failure: Failure,
    tasks: Vec<Remote<()>>,
}

/// Returns once clients are being served. Call it on a shard.
pub async fn start(shards: Shards, options: Options, metadata: Metadata) -> Result<Standalone> {
    let entrances = options.listen()?;
    let storage = options.for_storage(shards.count(), Redundancy::Alone);
    let is_restored = Restore::fetch(&metadata).await?.is_some();
    let bookies = Storage::open(storage, &metadata).await?;
    let aftermath = match is_restored {
        true => reconcile(&metadata, &bookies[0]).await?,
        false => Aftermath::default(),
    };
    let identity = options.identity(Ports::of(&entrances));
    let (broker, brokers) = BrokerHandle::new(identity, &options.broker, shards.count());
    let mut server = Standalone {
        broker,
        probes: PerShard::new(shards.clone()),
        failure: Failure::default(),
        tasks: Vec::new(),
    };

    let mut readiness = Vec::new();
    for (id, (bookie, broker)) in (0..).map(ShardId).zip(bookies.into_iter().zip(brokers)) {
        let (ready, is_ready) = oneshot::channel();
        let shard = Shard {
            id,
            count: shards.count(),
            pool: options.pool(BUFFER_SIXTEENTHS, shards.count()),
            log: options.log.clone(),
            offloading: options.offloading.clone(),
            metadata: metadata.clone(),
            aftermath: aftermath.clone(),
            probes: server.probes.clone(),
            failure: server.failure.clone(),
        };
        server
            .tasks
            .push(shards.spawn_on(id, move || shard.run(bookie, broker, ready)));
        readiness.push(is_ready);
    }
    let started = async {
        for is_ready in readiness {
            is_ready.await.context("a shard ended while starting")??;
        }
        Ok(server.broker.initialise().await?)
    };
    if let Err(error) = started.await {
        server.stop().await;
        return Err(error);
    }
    server
        .tasks
        .push(geminga_shard::spawn(server.broker().accept(entrances)));
    Ok(server)
}

/// The store is this process's alone, so a restore cannot be finished while it runs.
async fn reconcile(metadata: &Metadata, bookie: &BookieSeed) -> Result<Aftermath> {
    let reconciler = Reconciler {
        metadata,
        bookie: Some(bookie),
        is_alone: true,
        perishables: geminga_broker::PERISHABLES,
    };
    let aftermath = reconciler.run().await?;
    if aftermath.suspends_deletion() {
        warn_of_suspension();
    }
    Ok(aftermath)
}

impl Standalone {
    pub fn address(&self) -> SocketAddr {
        self.broker.identity().address
    }

    pub fn broker(&self) -> BrokerHandle {
        self.broker.clone()
    }

    /// What its HTTP port serves.
    pub fn services(&self) -> geminga_admin::Services {
        geminga_admin::Services::standalone(self.broker(), self.probes.clone())
    }

    /// Resolves once a write or sync has failed. Nothing more is confirmed, and only a restart
    /// can tell what the disk holds.
    pub async fn failed(&self) -> String {
        self.failure.reason().await
    }

    /// Finishes the writes under way and closes every ledger.
    pub async fn stop(self) {
        self.broker.stop().await;
        future::join_all(self.tasks).await;
    }
}

struct Shard {
    id: ShardId,
    count: usize,
    pool: BufferPool,
    log: geminga_log::Config,
    offloading: Option<Offloading>,
    metadata: Metadata,
    aftermath: Aftermath,
    probes: PerShard<Probe>,
    failure: Failure,
}

impl Shard {
    async fn run(self, bookie: BookieSeed, broker: BrokerSeed, ready: oneshot::Sender<Result<()>>) {
        let Self {
            id,
            count,
            pool,
            log,
            offloading,
            metadata,
            aftermath,
            probes,
            failure,
        } = self;
        // Nobody listens for `ready` if another shard has already failed to start.
        let bookie = match bookie.start(geminga_log::admission(metadata.clone())).await {
            Ok(bookie) => bookie,
            Err(error) => return drop(ready.send(Err(error.into()))),
        };
        drop(ready.send(Ok(())));

        let ledgers = Ledgers::new(metadata.clone(), bookie.clone(), id, count).after(aftermath);
        let _probe = probes.install(id, Probe::new(&ledgers, Some(&bookie), &pool));
        let logs = Logs::new(ledgers.clone(), metadata.clone(), log, pool.clone());
        offloading.into_iter().for_each(|it| logs.offload_to(it));
        let serving = geminga_shard::spawn(broker.run(Resources {
            metadata,
            logs,
            pool,
            dialer: None,
        }));
        failure.watch(&bookie, serving).await;
        ledgers.stop().await;
        bookie.stop().await;
    }
}
