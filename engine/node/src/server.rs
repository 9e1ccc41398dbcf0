//! The life of a server process: claim what it needs, serve, and stop on a signal or a failure.
//!
//! The main thread runs tokio, for HTTP and signals. Whatever can refuse a start is claimed before
//! anything is logged, so that a refusal is the only line printed.

use std::io::IsTerminal;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use futures::channel::oneshot;
use futures::future::OptionFuture;
use geminga_admin::{Offers, Services};
use geminga_auth::Authenticator;
use geminga_bookie::Storage;
use geminga_coord::embedded::Embedded;
use geminga_coord::etcd::Etcd;
use geminga_coord::zookeeper::ZooKeeper;
use geminga_netproto::peer::Credentials;
use geminga_netproto::tls::{Acceptor, Scheme};
use geminga_raft::StoreFile;
use geminga_shard::sync::Stop;
use geminga_shard::{Io, ShardId, Shards, ShardsConfig};
use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};
use tracing::{Level, field, info, warn};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::config::{Config, Membership, MetadataUrl, Roles};
use crate::directories::Directories;
use crate::node::Store;
use crate::ports::{listen, try_ports};
use crate::{control, machine, wiring};

pub(crate) const METADATA_FILE: &str = "metadata.redb";
const OFFLOAD_NOTE_FILE: &str = "offload-directory";

/// How often the files of certificates are looked at. A change counts once it has been seen twice.
const RENEWAL_PERIOD: Duration = Duration::from_secs(1);

/// Returns after a clean stop. After an error threads may still run, so the process must exit.
pub fn run_standalone(config: Config) -> Result<()> {
    config.keys.check_standalone()?;
    run(config, None)
}

/// As [`run_standalone`], for a node of a cluster.
pub fn run_node(config: Config) -> Result<()> {
    let membership = config.keys.membership(config.resources.shard_cpus.len())?;
    run(config, Some(membership))
}

fn run(config: Config, membership: Option<Membership>) -> Result<()> {
    let level = Level::from(config.keys.log_level);
    // These warn of every missed heartbeat or connection. Their users log what matters.
    let chatty = LevelFilter::from(Some(level).filter(|&level| level >= Level::DEBUG));
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .with_target(false)
        .log_internal_errors(false)
        .finish()
        .with(
            Targets::new()
                .with_default(level)
                .with_target("openraft", chatty)
                .with_target("zookeeper_client", chatty),
        )
        .init();
    Io::from(config.keys.io).choose();
    machine::confine_to(&config.resources.cpus)?;
    machine::raise_descriptor_limit()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(serve(config, membership))
}

async fn serve(Config { keys, resources }: Config, membership: Option<Membership>) -> Result<()> {
    let mut signals = Signals::listen()?;
    let roles = membership.as_ref().map_or(Roles::ALL, |it| it.roles);
    let authenticator = Authenticator::load(&keys.auth)?;
    let acceptor = keys.tls.acceptor()?;
    let directories = Directories::claim(&keys, roles)?;
    let note = membership
        .is_none()
        .then(|| keys.data_dir.join(OFFLOAD_NOTE_FILE));
    let start_stores = || geminga_store::start(&keys.offload, std::env::vars_os(), note.as_deref());
    let offloading = roles.broker.then(start_stores).transpose()?;
    try_ports(
        &keys,
        roles,
        membership.as_ref(),
        resources.shard_cpus.len(),
    )?;
    let open = |is_wanted: bool, port, setting| {
        let address = SocketAddr::new(keys.bind.0, port);
        let listener = is_wanted
            .then(|| listen(address, setting, TcpListener::bind))
            .transpose()?;
        let address = listener.as_ref().map(TcpListener::local_addr).transpose()?;
        anyhow::Ok((listener, address))
    };
    let (http, http_address) = open(!keys.tls.only, keys.http_port, "--http-port")?;
    let (https, https_address) = open(keys.tls.is_on(), keys.tls.http_port(), "tls.http_port")?;

    machine::choose_page_size(resources.memory_bytes / resources.shard_cpus.len());
    let shards = Shards::start(ShardsConfig {
        cpus: resources.shard_cpus,
        io_memory_bytes: keys.io_memory_bytes(roles),
    })?;
    if !resources.pins_shards {
        machine::spread_over(&resources.cpus, &shards).await?;
    }
    // Opening the metadata store writes to it, which a disk with no free byte would refuse.
    let [journal_dir, ledger_dir] = directories.storage.clone().unwrap_or_default();
    for directory in directories.storage.clone().into_iter().flatten() {
        let make_room = async move || Storage::make_room(&directory).await;
        shards.spawn_on(ShardId(0), make_room).await?;
    }
    let store_path = keys.data_dir.join(METADATA_FILE);
    let (embedded, file) = match &membership {
        None => (Some(Embedded::open(store_path)?), None),
        Some(_) if roles.coord => (None, Some(Box::new(StoreFile::open(store_path)?))),
        Some(_) => (None, None),
    };
    let options = wiring::Options {
        cluster_name: keys.cluster_name.0.clone(),
        bind: SocketAddr::new(keys.bind.0, keys.port),
        advertise: keys.advertise.clone().map(|host| host.0),
        journal_dir,
        ledger_dir,
        memory_bytes: resources.memory_bytes,
        storage: keys.storage.clone(),
        log: keys.log.clone(),
        offloading,
        broker: geminga_broker::Config {
            max_connections: resources.pulsar_connections_max,
            offload: keys.offload.rules(),
            transactions: keys.transactions.clone(),
            ..keys.broker.clone()
        },
        authenticator: authenticator.clone(),
        gateway: geminga_admin::gateway(),
        tls: acceptor
            .clone()
            .zip(https_address)
            .map(|(acceptor, https)| wiring::Tls {
                acceptor,
                port: keys.tls.port(),
                https_port: https.port(),
                only: keys.tls.only,
                quic: keys.tls.quic,
            }),
    };
    let credentials = membership
        .as_ref()
        .and_then(|it| it.transport.credentials());
    keep_renewing(acceptor.clone(), credentials.cloned())?;
    let (mut etcd, mut zookeeper) = (None, None);
    let own_store = embedded.as_ref().map(Embedded::metadata);
    let mut life = match membership {
        None => control::launch_standalone(&shards, options, own_store.expect("it has every role")),
        Some(membership) => {
            let store = match membership.metadata.clone() {
                MetadataUrl::Etcd(members) => {
                    Store::At(etcd.insert(Etcd::start(&members, &keys.etcd)?).metadata())
                }
                MetadataUrl::ZooKeeper(servers, path) => {
                    let client = ZooKeeper::start(&servers, &path, &keys.zookeeper)?;
                    Store::At(zookeeper.insert(client).metadata())
                }
                MetadataUrl::Coord(seeds) => Store::Coord { seeds, file },
            };
            let first = http_address.or(https_address).expect("one port is open");
            let options = membership.options(&keys, options, first.port());
            control::launch_node(shards.clone(), options, store)?
        }
    };

    let websocket = geminga_websocket::Service::new(
        keys.websocket.clone(),
        &keys.broker,
        resources.memory_bytes,
    );
    let (stop_http, (services, has_services)) = (Stop::new(), oneshot::channel());
    let admin = geminga_admin::serve(
        http,
        https.zip(acceptor),
        resources.http_connections_max,
        authenticator,
        keys.metrics.clone(),
        Offers {
            coordination: life.has_coordination.take(),
            services: has_services,
        },
        stop_http.clone(),
    );
    let mut admin = tokio::spawn(admin);
    let mut services = Some(services);
    // Nothing is flushed after a failure: all that was acknowledged is already on disk.
    loop {
        tokio::select! {
            biased;
            Some(failure) = OptionFuture::from(embedded.as_ref().map(Embedded::failed)) => return Err(failure.into()),
            ended = &mut life.has_ended => {
                ended.context("the server ended by itself")??;
                break;
            }
            Ok(ready) = &mut life.is_ready, if services.is_some() => {
                let ports = ready.ports;
                let url = |name, port: Option<u16>| port.map(|port| field::display(format!("{name}://{}", SocketAddr::new(keys.bind.0, port))));
                if let Some(offer) = services.take() {
                    drop(offer.send(Services { websocket: Some(websocket.clone()), ..ready.services }));
                }
                if !keys.auth.is_on() && !keys.bind.0.is_loopback() {
                    warn!("listening on {} without authentication: whoever can reach it may do anything", keys.bind.0);
                }
                info!(
                    pulsar = url("pulsar", ports.and_then(|it| it.get(Scheme::Plain))),
                    http = url("http", http_address.map(|it| it.port())),
                    pulsar_tls = url("pulsar+ssl", ports.and_then(|it| it.tls)),
                    pulsar_quic = url("pulsar+quic", ports.and_then(|it| it.tls).filter(|_| keys.tls.quic)),
                    https = url("https", https_address.map(|it| it.port())),
                    peer = ready.peer_address.map(field::display),
                    shards = shards.count(),
                    io = %Io::chosen(),
                    memory = ByteSize(resources.memory_bytes as u64).to_string(),
                    max_connections = resources.pulsar_connections_max,
                    "ready"
                );
            }
            ended = &mut admin, if !life.stop.is_stopped() => bail!("the HTTP server ended: {ended:?}"),
            signal = signals.next() => {
                if life.stop.is_stopped() {
                    bail!("a second signal, {signal}, cut the stop short");
                }
                info!(signal, "stopping");
                // Its sessions need the broker for their last receipts.
                websocket.stop().await;
                life.stop.stop();
                stop_http.stop();
            }
        }
    }
    // HTTP is not waited for, since a client that never ends its request could hold it for ever.
    admin.abort();
    let _cancelled = admin.await;
    shards.join();
    drop((embedded, etcd, zookeeper, directories));
    info!("stopped");
    Ok(())
}

/// On a thread of its own, which ends with the process: a file system that hangs holds up nothing else.
fn keep_renewing(for_clients: Option<Acceptor>, for_nodes: Option<Credentials>) -> Result<()> {
    if for_clients.is_none() && for_nodes.is_none() {
        return Ok(());
    }
    let renew = move || {
        loop {
            std::thread::sleep(RENEWAL_PERIOD);
            for_clients.iter().for_each(Acceptor::renew);
            for_nodes.iter().for_each(Credentials::renew);
        }
    };
    let thread = std::thread::Builder::new().name("certificates".to_owned());
    thread
        .spawn(renew)
        .map(drop)
        .context("cannot start a thread")
}

/// The requests to stop.
struct Signals {
    terminate: unix::Signal,
    interrupt: unix::Signal,
}

impl Signals {
    fn listen() -> std::io::Result<Self> {
        // Once handled, a write past `ulimit -f` is an error that names its file, not a core dump.
        drop(unix::signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?);
        Ok(Self {
            terminate: unix::signal(SignalKind::terminate())?,
            interrupt: unix::signal(SignalKind::interrupt())?,
        })
    }

    async fn next(&mut self) -> &'static str {
        tokio::select! {
            _ = self.terminate.recv() => "SIGTERM",
            _ = self.interrupt.recv() => "SIGINT",
        }
    }
}
