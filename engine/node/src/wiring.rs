//! What a standalone server and a cluster's node put together in the same way.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use futures::future::{Either, select};
use geminga_bookie::{Bookie, Redundancy};
use geminga_broker::Identity;
use geminga_log::Offloading;
use geminga_netproto::quic;
use geminga_netproto::tls::{Acceptor, Entrance, Ports};
use geminga_shard::net::Listener;
use geminga_shard::sync::Stop;
use geminga_shard::{Budget, BufferPool};

use crate::ports::cannot_listen;

#[derive(Clone)]
pub struct Options {
    pub cluster_name: String,
    pub bind: SocketAddr,
    pub advertise: Option<String>,
    pub journal_dir: PathBuf,
    pub ledger_dir: PathBuf,
    pub memory_bytes: usize,
    pub storage: geminga_bookie::Config,
    pub log: geminga_log::Config,
    pub offloading: Option<Offloading>,
    pub broker: geminga_broker::Config,
    pub authenticator: Option<geminga_auth::Authenticator>,
    pub tls: Option<Tls>,
    pub gateway: geminga_broker::remote::Gateway,
}

/// TLS for clients.
#[derive(Clone)]
pub struct Tls {
    pub acceptor: Acceptor,
    pub port: u16,
    /// It is open already.
    pub https_port: u16,
    /// Whether the plain ports stay closed.
    pub only: bool,
    /// Whether each TLS port takes QUIC too.
    pub quic: bool,
}

/// A number that is free for TCP may be taken for UDP, though seldom.
const FREE_PORT_TRIES: usize = 16;

/// Sixteenths of the memory budget for the bookie's caches, and for buffers: sockets, the tail
/// cache and read-ahead. The rest is left for the program itself, topics' state and I/O in flight.
const STORAGE_SIXTEENTHS: usize = 1;
pub(crate) const BUFFER_SIXTEENTHS: usize = 10;

impl Options {
    pub(crate) fn for_storage(
        &self,
        shards: usize,
        redundancy: Redundancy,
    ) -> geminga_bookie::Options {
        geminga_bookie::Options {
            journal_dir: self.journal_dir.clone(),
            ledger_dir: self.ledger_dir.clone(),
            config: self.storage.clone(),
            shards,
            memory_bytes: self.memory_bytes / 16 * STORAGE_SIXTEENTHS,
            cluster_name: self.cluster_name.clone(),
            redundancy,
        }
    }

    /// Opens the ports that clients are given. Call it on a shard.
    pub(crate) fn listen(&self) -> Result<Vec<Entrance>> {
        self.open(|tls| tls.map_or((self.bind.port(), "--port"), |tls| (tls.port, "tls.port")))
    }

    /// Opens the plain port and then the TLS port, if each is wanted, at the number that `choose`
    /// gives for it along with the setting behind that.
    pub(crate) fn open(
        &self,
        mut choose: impl FnMut(Option<&Tls>) -> (u16, &'static str),
    ) -> Result<Vec<Entrance>> {
        let plain = (!self.tls.as_ref().is_some_and(|tls| tls.only)).then_some(None);
        let open = |tls| {
            let (port, setting) = choose(tls);
            let address = SocketAddr::new(self.bind.ip(), port);
            let retries = if port == 0 { FREE_PORT_TRIES } else { 0 };
            let opened = (0..retries).find_map(|_| entrance(address, tls).ok());
            (opened.map_or_else(|| entrance(address, tls), Ok))
                .map_err(|error| cannot_listen(address, setting, error))
        };
        plain
            .into_iter()
            .chain(self.tls.as_ref().map(Some))
            .map(open)
            .collect()
    }

    /// Of a lone broker that listens on `ports`.
    pub(crate) fn identity(&self, ports: Ports) -> Identity {
        Identity {
            cluster_name: self.cluster_name.clone(),
            address: SocketAddr::new(self.bind.ip(), ports.first),
            tls_port: ports.tls,
            https_port: self.tls.as_ref().map(|tls| tls.https_port),
            node_credentials: None,
            advertise: self.advertise.clone(),
            cluster: None,
            authenticator: self.authenticator.clone(),
            gateway: self.gateway.clone(),
        }
    }

    /// One shard's part of that many sixteenths of the budget.
    pub(crate) fn pool(&self, sixteenths: usize, shards: usize) -> BufferPool {
        BufferPool::new(Budget::new(self.memory_bytes / 16 * sixteenths / shards))
    }
}

fn entrance(address: SocketAddr, tls: Option<&Tls>) -> io::Result<Entrance> {
    let listener = Listener::bind(address)?;
    let beside = |tls: &Tls| quic::Port::bind(listener.local_addr(), tls.acceptor.clone());
    Ok(Entrance {
        quic: tls.filter(|tls| tls.quic).map(beside).transpose()?,
        tls: tls.map(|tls| tls.acceptor.clone()),
        listener,
    })
}

/// The first storage failure on any shard.
#[derive(Clone, Default)]
pub(crate) struct Failure {
    reason: Arc<OnceLock<String>>,
    happened: Stop,
}

impl Failure {
    /// Runs `work` to its end, and meanwhile watches `bookie`.
    pub async fn watch(&self, bookie: &Bookie, work: impl Future<Output = ()> + Unpin) {
        if let Either::Left((error, work)) = select(std::pin::pin!(bookie.failed()), work).await {
            self.reason.get_or_init(|| error.to_string());
            self.happened.stop();
            work.await;
        }
    }

    pub async fn reason(&self) -> String {
        self.happened.wait().await;
        self.reason.get().cloned().unwrap_or_default()
    }
}
