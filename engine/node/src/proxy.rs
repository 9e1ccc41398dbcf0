//! Wires the proxy role, which has no peer port, lease or disk, and so shares no node with the others.

use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use futures::channel::oneshot;
use futures::future::{Either, select};
use geminga_admin::Services;
use geminga_admin::metrics::Sources;
use geminga_coord::served;
use geminga_netproto::peer::{Dialer, Identity};
use geminga_netproto::tls::Ports;
use geminga_proxy::Proxy;
use geminga_shard::sync::Stop;
use geminga_shard::{Budget, BufferPool, PerShard, Shards, spawn};

use crate::control::Ready;
use crate::node::{CONTROL_BYTES, Options, Store};
use crate::wiring::BUFFER_SIXTEENTHS;

/// The calling executor follows the list of brokers.
pub(crate) async fn live(
    shards: Shards,
    options: Options,
    store: Store,
    ready: oneshot::Sender<Ready>,
    stop: Stop,
) -> Result<()> {
    let Options {
        base, transport, ..
    } = options;
    let identity = Identity {
        cluster_name: base.cluster_name.clone(),
        cluster_id: None,
    };
    let metadata = match store {
        Store::At(metadata) => metadata,
        Store::Coord { seeds, .. } => {
            let pool = BufferPool::new(Budget::new(CONTROL_BYTES));
            let dialer = Dialer::new(identity.clone(), transport.clone(), pool);
            let (client, driver) = served::connect(dialer, seeds, stop.clone());
            spawn(driver);
            client.metadata()
        }
    };
    let own = geminga_proxy::Options {
        connections_max: base.broker.max_connections,
        authenticator: base.authenticator.clone(),
        advertise: base.advertise.clone(),
        is_on_loopback: base.bind.ip().is_loopback(),
        keep_alive: Duration::from_secs(base.broker.keep_alive_seconds.into()),
        http_ports: Ports {
            first: options.http_port,
            tls: base.tls.as_ref().map(|tls| tls.https_port),
        },
        identity,
        transport,
    };
    let sources = Sources {
        cluster_name: base.cluster_name.clone(),
        roles: options.roles.into(),
        probes: PerShard::new(shards.clone()),
        peer_pools: Vec::new(),
        session: None,
    };
    let pools =
        Vec::from_iter((0..shards.count()).map(|_| base.pool(BUFFER_SIXTEENTHS, shards.count())));
    let listen = move || base.listen();
    let starting = pin!(Proxy::start(
        own,
        metadata,
        &shards,
        pools,
        listen,
        stop.clone()
    ));
    let Either::Left((started, _)) = select(starting, stop.wait()).await else {
        return Ok(());
    };
    let proxy = started?;
    drop(ready.send(Ready {
        services: Services::proxy(proxy.front(), sources),
        ports: Some(proxy.ports()),
        peer_address: None,
    }));
    stop.wait().await;
    proxy.finish().await;
    Ok(())
}
