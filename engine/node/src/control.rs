//! Starts and stops the roles of a real process: a standalone server's on its first shard, and a
//! node's on a thread of their own, which also keeps the lease.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use futures::channel::oneshot;
use futures::future::{Either, select};
use geminga_admin::{Coordination, Services, Vitals};
use geminga_coord::Metadata;
use geminga_netproto::tls::Ports;
use geminga_raft::Group;
use geminga_shard::sync::Stop;
use geminga_shard::{ShardId, Shards};

use crate::node::{Footing, Options, Store};
use crate::{proxy, standalone, wiring};

/// The roles of a process, as its main thread follows them.
pub(crate) struct Life {
    /// Only a cluster's node can have any.
    pub has_coordination: Option<oneshot::Receiver<Coordination>>,
    pub is_ready: oneshot::Receiver<Ready>,
    pub has_ended: oneshot::Receiver<Result<()>>,
    pub stop: Stop,
}

pub(crate) struct Ready {
    pub services: Services,
    /// Of Pulsar's protocol.
    pub ports: Option<Ports>,
    pub peer_address: Option<SocketAddr>,
}

/// A request to stop that comes during the start is kept until the server is ready.
pub(crate) fn launch_standalone(
    shards: &Shards,
    options: wiring::Options,
    metadata: Metadata,
) -> Life {
    let (stop, (ready, is_ready), (ended, has_ended)) =
        (Stop::new(), oneshot::channel(), oneshot::channel());
    let (all, told) = (shards.clone(), stop.wait());
    let live = async move || {
        let server = standalone::start(all, options, metadata).await?;
        let services = server.services();
        drop(ready.send(Ready {
            ports: services.broker.as_ref().map(|it| it.identity().ports()),
            services,
            peer_address: None,
        }));
        if let Either::Left((failure, _)) = select(pin!(server.failed()), told).await {
            bail!(failure);
        }
        server.stop().await;
        Ok(())
    };
    shards.spawn_on(ShardId(0), async move || drop(ended.send(live().await)));
    Life {
        has_coordination: None,
        is_ready,
        has_ended,
        stop,
    }
}

pub(crate) fn launch_node(shards: Shards, options: Options, store: Store) -> Result<Life> {
    let (stop, (ready, is_ready), (ended, has_ended)) =
        (Stop::new(), oneshot::channel(), oneshot::channel());
    let ((coordination, has_coordination), told) = (oneshot::channel(), stop.clone());
    let run = move || {
        let life = async {
            match options.roles.proxy {
                true => proxy::live(shards, options, store, ready, told).await,
                false => live(shards, options, store, coordination, ready, told).await,
            }
        };
        let outcome = geminga_shard::block_on(life);
        // Nobody listens once the process is exiting.
        drop(ended.send(outcome.unwrap_or_else(|error| Err(error.into()))));
    };
    let thread = std::thread::Builder::new().name("control".to_owned());
    thread.spawn(run).context("cannot start a thread")?;
    Ok(Life {
        has_coordination: Some(has_coordination),
        is_ready,
        has_ended,
        stop,
    })
}

async fn live(
    shards: Shards,
    options: Options,
    store: Store,
    coordination: oneshot::Sender<Coordination>,
    ready: oneshot::Sender<Ready>,
    stop: Stop,
) -> Result<()> {
    let footing = Footing::lay(shards, options, store).await?;
    if let Some(offer) = coordination_of(&footing) {
        drop(coordination.send(offer));
    }
    // The start may wait for ever, and can be cut short anywhere, as a crash would.
    let (starting, failed) = (pin!(footing.clone().start()), pin!(footing.failed()));
    let node = match select(starting, select(failed, stop.wait())).await {
        Either::Left((started, _)) => started?,
        Either::Right((Either::Left((failure, _)), _)) => bail!(failure),
        Either::Right((Either::Right(_), _)) => {
            footing.close().await;
            return Ok(());
        }
    };
    let services = node.services();
    drop(ready.send(Ready {
        ports: node.broker.as_ref().map(|it| it.identity().ports()),
        services,
        peer_address: Some(node.peer_address),
    }));
    if let Either::Left((failure, _)) = select(pin!(node.failed()), stop.wait()).await {
        bail!(failure);
    }
    node.stop().await;
    Ok(())
}

fn coordination_of(footing: &Footing) -> Option<Coordination> {
    let vitals = |member: &Group| -> Arc<dyn Fn() -> Vitals + Send + Sync> {
        let monitor = member.monitor();
        Arc::new(move || Vitals {
            report: monitor.report(),
            elections: monitor.elections(),
            leader_changes: monitor.leader_changes(),
            commit_times: monitor.commit_times(),
        })
    };
    Some(Coordination {
        client: footing.client.clone()?,
        member: footing.member.as_ref().map(vitals),
    })
}
