//! Reaching a cluster's bookies as a broker does, without becoming one of its members.

use anyhow::{Result, ensure};
use geminga_bookie::Registration;
use geminga_coord::{Metadata, Opened};
use geminga_ledger_client::{Config, Ledgers, Quorum, Roster, Status};
use geminga_netproto::peer::{Dialer, Identity, Transport};
use geminga_shard::sync::Stop;
use geminga_shard::{Budget, BufferPool, ShardId, spawn};

use crate::store;

/// For each CPU's sockets, and the entries that it is reading back.
const BUFFER_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub struct Cluster {
    pub metadata: Metadata,
    roster: Roster,
    identity: Identity,
    transport: Transport,
    /// Never given: the connections end with the process.
    forever: Stop,
}

pub fn pool() -> BufferPool {
    BufferPool::new(Budget::new(BUFFER_BYTES))
}

impl Cluster {
    /// The calling shard goes on to follow the metadata. Keep the store for as long.
    pub async fn join(args: &store::Args) -> Result<(Self, Opened)> {
        let (transport, forever) = (args.transport()?, Stop::new());
        let (store, url, mut identity) = (args.connect()?, &args.metadata, args.identity());
        let metadata = store.metadata.clone();
        // Asked first, since asking an empty store for the cluster's id would found a cluster.
        let bookies = metadata.list(Registration::PREFIX, None, 1).await?;
        ensure!(
            !bookies.is_empty(),
            "no bookie has joined {url}; start one with `geminga node --roles bookie`"
        );
        let id = geminga_bookie::cluster_id(&metadata, &identity.cluster_name).await?;
        identity.cluster_id = Some(id);

        let roster = Roster::new(metadata.clone());
        spawn(roster.clone().follow(forever.clone()));
        roster.loaded().await;
        let cluster = Self {
            metadata,
            roster,
            identity,
            transport,
            forever,
        };
        Ok((cluster, store))
    }

    /// The free bytes of the fullest writable bookie. Too few of those is an error: a ledger would
    /// also open with dead members, and be measured with fewer copies than asked.
    pub fn room_for(&self, quorum: Quorum) -> Result<u64> {
        let standings = self.roster.standings().into_values();
        let writable = standings.filter(|it| it.status() == Status::Writable);
        let free: Vec<_> = writable
            .filter_map(|it| Some(it.advert?.free_bytes))
            .collect();
        let (writable, (ensemble, ..)) = (free.len(), quorum.sizes());
        ensure!(
            writable >= ensemble.into(),
            "--ensemble is {ensemble}, but the number of writable bookies is {writable}"
        );
        Ok(free.into_iter().min().unwrap_or(0))
    }

    /// A ledger client on the calling shard, with connections of its own.
    pub fn ledgers(&self, quorum: Quorum) -> Ledgers {
        let dialer = Dialer::new(self.identity.clone(), self.transport.clone(), pool());
        let bookies = self.roster.on_shard(dialer, None, self.forever.clone());
        let config = Config::new(quorum);
        Ledgers::with_bookies(self.metadata.clone(), bookies, config, ShardId(0), 1)
    }
}
