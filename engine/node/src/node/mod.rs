//! Wires the roles of a cluster's node together, on real or simulated shards.
//!
//! The executor that calls [`start`] keeps the lease, the mirrors, the planning of repair and the
//! coord role. It is not a shard, so no load on the data path can make the node look dead.

mod broker;
mod footing;
mod peer_port;
mod shard;

use std::fmt::Display;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::channel::oneshot;
use futures::future::{join_all, select};
use geminga_admin::metrics::{Probe, Sources};
use geminga_bookie::{BookieId, BookieSeed, OpenError, Redundancy, Storage};
use geminga_broker::BrokerHandle;
use geminga_coord::{Metadata, MetadataError, Session};
use geminga_ledger_client::repair::{self, Keeper, Repair, Throttle};
use geminga_ledger_client::restore::{Aftermath, RestoreError};
use geminga_ledger_client::{Advert, Announcer, Roster};
use geminga_log::Reconciler;
use geminga_netproto::peer::{Identity, Transport};
use geminga_shard::sync::Stop;
use geminga_shard::{BufferPool, PerShard, Remote, ShardId, Shards, spawn, time};
use tracing::warn;

pub(crate) use self::footing::CONTROL_BYTES;
pub use self::footing::{Footing, Store};
use crate::config::Roles;
use crate::wiring::{self, Failure};

const RETRY_AFTER: Duration = Duration::from_millis(200);

/// How long a stop waits for topics to close, and then for each step that needs the metadata
/// store. What is left undone, the next owner recovers.
const HAND_OVER_TIME_MAX: Duration = Duration::from_secs(10);
const FAREWELL_TIME_MAX: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Options {
    pub base: wiring::Options,
    pub roles: Roles,
    /// The name by which clients and other nodes reach this one.
    pub host: String,
    pub peer_port: u16,
    pub http_port: u16,
    pub shard_port_base: Option<u16>,
    pub rack: String,
    pub transport: Transport,
    pub lease: Duration,
    pub ledgers: geminga_ledger_client::Config,
    pub repair: repair::Config,
}

/// A running node.
pub struct Node {
    pub broker: Option<BrokerHandle>,
    pub roster: Roster,
    pub peer_address: SocketAddr,
    site: Site,
    footing: Footing,
    shard_tasks: Vec<Remote<()>>,
}

/// What all the parts of a node share.
#[derive(Clone)]
struct Site {
    options: Options,
    shards: Shards,
    identity: Identity,
    metadata: Metadata,
    session: Session,
    roster: Roster,
    keepers: PerShard<Keeper>,
    probes: PerShard<Probe>,
    /// For each shard, what other nodes send to it and read from it.
    peer_pools: Vec<BufferPool>,
    throttle: Throttle,
    failure: Failure,
    aftermath: Aftermath,
    /// Given in this order: to repair and the announcer, to the shards, and to the rest.
    leaving: Stop,
    stopping: Stop,
    stopped: Stop,
}

/// Returns once every role is served. It waits for the metadata store, however long that takes.
pub async fn start(shards: Shards, options: Options, store: Store) -> Result<Node> {
    Footing::lay(shards, options, store).await?.start().await
}

impl Footing {
    /// The rest of [`start`].
    pub async fn start(self) -> Result<Node> {
        let Self {
            options,
            shards,
            metadata,
            mut identity,
            ..
        } = self.clone();
        let bookies = match options.roles.bookie {
            true => open_storage(&shards, &options, &metadata).await?,
            false => Vec::new(),
        };
        let session = Session::new(metadata.clone(), options.lease);
        let mut aftermath = Aftermath::default();
        // The coord role alone writes nothing, so that a backup can be restored into its store.
        if options.roles.bookie || options.roles.broker {
            let name = &identity.cluster_name;
            let learn_id = async || geminga_bookie::cluster_id(&metadata, name).await;
            identity.cluster_id = Some(patiently(learn_id, is_store_away).await?);
            aftermath = reconcile(&metadata, bookies.first()).await?;
            spawn(session.clone().run());
        } else {
            let reach = async || metadata.list("", None, 0).await;
            patiently(reach, |error| {
                matches!(error, MetadataError::Unavailable(_))
            })
            .await?;
        }
        let site = Site {
            peer_pools: self.port.pools.clone(),
            roster: Roster::new(metadata.clone()),
            keepers: PerShard::new(shards.clone()),
            probes: PerShard::new(shards.clone()),
            throttle: Throttle::new(&options.repair),
            failure: Failure::default(),
            leaving: Stop::new(),
            stopping: Stop::new(),
            stopped: Stop::new(),
            aftermath,
            session,
            options,
            shards,
            identity,
            metadata,
        };
        spawn(site.roster.clone().follow(site.stopped.clone()));
        spawn((site.aftermath.clone()).follow(site.metadata.clone(), site.stopped.clone()));
        site.roster.loaded().await;
        site.start_roles(bookies, self).await
    }
}

async fn open_storage(
    shards: &Shards,
    options: &Options,
    metadata: &Metadata,
) -> Result<Vec<BookieSeed>> {
    let open = async || {
        let storage = options.base.for_storage(shards.count(), Redundancy::Peers);
        let metadata = metadata.clone();
        shards
            .spawn_on(ShardId(0), async move || {
                Storage::open(storage, &metadata).await
            })
            .await
    };
    Ok(patiently(open, is_store_away).await?)
}

/// If the metadata has just been restored, waits until it fits the cluster's bookies.
async fn reconcile(metadata: &Metadata, bookie: Option<&BookieSeed>) -> Result<Aftermath> {
    let reconciler = Reconciler {
        metadata,
        bookie,
        is_alone: false,
        perishables: geminga_broker::PERISHABLES,
    };
    let may_pass =
        |error: &_| matches!(error, RestoreError::Metadata(MetadataError::Unavailable(_)));
    Ok(patiently(async || reconciler.run().await, may_pass).await?)
}

fn is_store_away(error: &OpenError) -> bool {
    matches!(error, OpenError::Metadata(MetadataError::Unavailable(_)))
}

/// Repeats `attempt` for as long as it fails in a way that may pass.
async fn patiently<T, E: Display>(
    mut attempt: impl AsyncFnMut() -> Result<T, E>,
    may_pass: impl Fn(&E) -> bool,
) -> Result<T, E> {
    let mut has_warned = false;
    loop {
        match attempt().await {
            Err(error) if may_pass(&error) => {
                if !std::mem::replace(&mut has_warned, true) {
                    warn!("waiting to start, since {error}");
                }
                time::sleep(RETRY_AFTER).await;
            }
            outcome => return outcome,
        }
    }
}

impl Site {
    async fn start_roles(self, bookies: Vec<BookieSeed>, footing: Footing) -> Result<Node> {
        let bookie = bookies.first().map(BookieSeed::id);
        let (broker, brokers) = match self.options.roles.broker {
            true => self
                .plan_broker()
                .await
                .map(|(broker, seeds)| (Some(broker), seeds))?,
            false => (None, Vec::new()),
        };
        let (mut bookies, mut brokers) = (bookies.into_iter(), brokers.into_iter());
        let mut shard_tasks = Vec::new();
        for id in self
            .shard_ids()
            .filter(|_| bookie.is_some() || broker.is_some())
        {
            let (site, seeds) = (self.clone(), (bookies.next(), brokers.next()));
            let (ready, is_ready) = oneshot::channel();
            shard_tasks.push(
                self.shards
                    .spawn_on(id, move || site.run_shard(id, seeds, ready)),
            );
            is_ready.await.context("a shard ended while starting")??;
        }
        let handle = broker.as_ref().map(|planned| planned.handle.clone());
        footing.port.admit(self.clone(), bookie, handle);
        let peer_address = footing.port.address;
        if let Some(bookie) = bookie {
            self.announce(bookie, peer_address.port()).await?;
        }
        let broker = match broker {
            Some(planned) => Some(self.start_broker(planned, peer_address.port()).await?),
            None => None,
        };
        Ok(Node {
            broker,
            roster: self.roster.clone(),
            peer_address,
            site: self,
            footing,
            shard_tasks,
        })
    }

    fn shard_ids(&self) -> impl Iterator<Item = ShardId> + use<> {
        (0..self.shards.count() as u16).map(ShardId)
    }

    async fn announce(&self, bookie: BookieId, port: u16) -> Result<()> {
        let advert = Advert {
            address: format!("{}:{port}", self.options.host),
            rack: self.options.rack.clone(),
            shards: self.shards.count() as u16,
            ..Advert::default()
        };
        let Self {
            roster,
            session,
            leaving,
            ..
        } = self.clone();
        let enrolled = self.keepers.call(ShardId(0), async move |keeper| {
            let mut announcer = Announcer {
                roster,
                session,
                bookie: keeper.bookie.clone(),
                advert,
            };
            let may_pass = |error: &_| matches!(error, MetadataError::Unavailable(_));
            patiently(async || announcer.enrol().await, may_pass).await?;
            spawn(announcer.run(leaving));
            Ok::<_, MetadataError>(())
        });
        enrolled
            .await
            .context("the bookie ended while starting")??;
        let repair = Repair {
            config: self.options.repair.clone(),
            bookie,
            roster: self.roster.clone(),
            keepers: self.keepers.clone(),
        };
        spawn(repair.run(self.leaving.clone()));
        Ok(())
    }
}

impl Node {
    /// What its HTTP port serves.
    pub fn services(&self) -> geminga_admin::Services {
        let Site { options, .. } = &self.site;
        // The little that brokers send each other has no share of the budget.
        let has_share = options.roles.bookie;
        let peer_pools = has_share.then(|| self.site.peer_pools.clone());
        geminga_admin::Services {
            broker: self.broker.clone(),
            bookies: Some((self.roster.clone(), options.ledgers.quorum)),
            is_bookie: options.roles.bookie,
            websocket: None,
            front: None,
            metrics: Box::new(Sources {
                cluster_name: options.base.cluster_name.clone(),
                roles: options.roles.into(),
                probes: self.site.probes.clone(),
                peer_pools: peer_pools.unwrap_or_default(),
                session: Some(self.site.session.clone()),
            }),
        }
    }

    /// Resolves once a write or sync has failed. Nothing more is confirmed, and only a restart
    /// can tell what the disk holds.
    pub async fn failed(&self) -> String {
        let (bookie, coord) = (
            pin!(self.site.failure.reason()),
            pin!(self.footing.failed()),
        );
        select(bookie, coord).await.factor_first().0
    }

    /// Hands the topics over, leaves the cluster, and closes the storage.
    pub async fn stop(self) {
        let site = self.site;
        self.footing.announce_stop(&site.session).await;
        if let Some(broker) = &self.broker
            && time::timeout(HAND_OVER_TIME_MAX, broker.stop())
                .await
                .is_err()
        {
            warn!("some topics did not close in time; their next owners will recover them");
        }
        site.leaving.stop();
        if !matches!(
            time::timeout(FAREWELL_TIME_MAX, site.session.end()).await,
            Ok(Ok(()))
        ) {
            warn!("cannot give up this node's lease, which will run out by itself");
        }
        self.footing.outlast_stopping_nodes().await;
        site.stopping.stop();
        join_all(self.shard_tasks).await;
        site.stopped.stop();
        self.footing.close().await;
    }
}
