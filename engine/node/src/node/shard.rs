//! What runs on each shard of a node.

use anyhow::Result;
use futures::channel::oneshot;
use geminga_admin::metrics::Probe;
use geminga_bookie::BookieSeed;
use geminga_broker::{BrokerSeed, Resources};
use geminga_ledger_client::repair::Keeper;
use geminga_ledger_client::{Config, Ledgers, admission};
use geminga_log::Logs;
use geminga_netproto::peer::Dialer;
use geminga_shard::{ShardId, spawn, time};

use super::{FAREWELL_TIME_MAX, Site};
use crate::config::Roles;
use crate::wiring::BUFFER_SIXTEENTHS;

/// The sixteenths of the memory budget for what other nodes send to the bookie and read from it.
/// The other buffers get the rest.
pub(super) fn peer_sixteenths(roles: Roles) -> usize {
    match (roles.broker, roles.bookie) {
        (_, false) => 0,
        (true, true) => 2,
        (false, true) => 8,
    }
}

impl Site {
    pub(super) async fn run_shard(
        self,
        id: ShardId,
        (bookie, broker): (Option<BookieSeed>, Option<BrokerSeed>),
        ready: oneshot::Sender<Result<()>>,
    ) {
        let (options, count) = (&self.options, self.shards.count());
        let bookie = match bookie {
            Some(seed) => match seed.start(admission(self.metadata.clone())).await {
                Ok(bookie) => Some(bookie),
                Err(error) => return drop(ready.send(Err(error.into()))),
            },
            None => None,
        };
        let pool = options
            .base
            .pool(BUFFER_SIXTEENTHS - peer_sixteenths(options.roles), count);
        let dialer = Dialer::new(
            self.identity.clone(),
            options.transport.clone(),
            pool.clone(),
        );
        let bookies = self
            .roster
            .on_shard(dialer.clone(), bookie.clone(), self.stopping.clone());
        // What waits for a slow bookie must leave producers room to go on without it.
        let lag_bytes_max = options.ledgers.lag_bytes_max.min(pool.budget().limit() / 4);
        let config = Config {
            lag_bytes_max,
            ..options.ledgers
        };
        let ledgers = Ledgers::with_bookies(self.metadata.clone(), bookies, config, id, count)
            .after(self.aftermath.clone());
        let _probe = (self.probes).install(id, Probe::new(&ledgers, bookie.as_ref(), &pool));
        let _keeper = bookie.clone().map(|bookie| {
            let keeper = Keeper::new(bookie, ledgers.clone(), pool.clone(), self.throttle.clone());
            self.keepers.install(id, keeper)
        });
        if let Some(broker) = broker {
            let metadata = self.metadata.clone();
            let logs = Logs::new(
                ledgers.clone(),
                metadata.clone(),
                options.base.log.clone(),
                pool.clone(),
            );
            if let Some(offloading) = options.base.offloading.clone() {
                logs.offload_to(offloading);
            }
            spawn(broker.run(Resources {
                metadata,
                logs,
                pool,
                dialer: Some(dialer),
            }));
        }
        // Nobody listens if the start has been given up.
        drop(ready.send(Ok(())));

        match &bookie {
            Some(bookie) => self.failure.watch(bookie, self.stopping.wait()).await,
            None => self.stopping.wait().await,
        }
        _ = time::timeout(FAREWELL_TIME_MAX, ledgers.stop()).await;
        if let Some(bookie) = bookie {
            bookie.stop().await;
        }
    }
}
