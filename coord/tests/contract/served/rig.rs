//! Members and clients of a group, wired as a node wires them.

use std::cell::{Cell, OnceCell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use geminga_coord::served::{self, Client, MemberId, Report, State};
use geminga_coord::{Revision, SimulatedFile};
use geminga_netproto::peer::{
    self, Acceptor, Connection, Desk, Dialer, Identity, Service, Transport,
};
use geminga_raft::{Group, Limits, Settings, StoreFile, Tuning};
use geminga_shard::sim::{Host, Process};
use geminga_shard::sync::Stop;
use geminga_shard::{Budget, BufferPool, ShardId, Shards, planted, spawn, time};

pub const SECOND: Duration = Duration::from_secs(1);
const PORT: u16 = 3181;

fn identity(cluster: &str) -> Identity {
    Identity {
        cluster_name: cluster.to_owned(),
        cluster_id: None,
    }
}

pub fn pool() -> BufferPool {
    BufferPool::new(Budget::new(64 << 20))
}

pub fn dialer(cluster: &str) -> Dialer {
    Dialer::new(identity(cluster), Transport::Tcp, pool())
}

/// On the caller's host.
pub fn client(cluster: &str, addresses: Vec<String>) -> Client {
    let (client, driving) = served::connect(dialer(cluster), addresses, Stop::new());
    spawn(driving);
    client
}

pub fn listen(address: SocketAddr, shards: Shards, desk: Rc<dyn Desk>, stop: Stop) -> SocketAddr {
    let server = peer::Server {
        identity: identity("test"),
        transport: Transport::Tcp,
        shards,
        pools: vec![pool()],
        acceptor: Arc::new(NoOtherRole),
    };
    peer::listen_apart(address, server, desk, stop)
        .unwrap()
        .local_addr()
}

/// A peer port. It opens before its member starts, so that the system can choose its number.
pub struct Port {
    member: OnceCell<Group>,
    pool: BufferPool,
    stop: Stop,
}

impl Port {
    pub fn open(address: SocketAddr, shards: Shards) -> (Rc<Port>, SocketAddr) {
        let port = Rc::new(Port {
            member: OnceCell::new(),
            pool: pool(),
            stop: Stop::new(),
        });
        let bound = listen(address, shards, port.clone(), port.stop.clone());
        (port, bound)
    }

    pub async fn stop(&self) {
        self.member().stop().await;
        self.stop.stop();
    }

    pub fn seat(&self, member: Group) {
        self.member.get_or_init(|| member);
    }

    fn member(&self) -> &Group {
        self.member.get().unwrap()
    }
}

pub async fn start_member(file: StoreFile, own_address: String, seeds: Vec<String>) -> Group {
    let settings = Settings {
        own_address,
        seeds,
        dialer: dialer("test"),
        tuning: Tuning {
            lone_wait: Duration::ZERO,
        },
    };
    Group::start(file, settings).await.unwrap()
}

impl Desk for Port {
    fn pool(&self) -> &BufferPool {
        &self.pool
    }

    fn serves(&self, _: &Service) -> bool {
        self.member.get().is_some()
    }

    fn serve(&self, service: Service, connection: Connection) -> LocalBoxFuture<'static, ()> {
        let (member, stop) = (self.member(), self.stop.clone());
        match service {
            Service::Raft => member.serve_peer(connection),
            _ => Box::pin(served::serve(member.replica(), connection, stop)),
        }
    }
}

struct NoOtherRole;

impl Acceptor for NoOtherRole {
    fn shard_for(&self, _: &Service) -> Result<ShardId, String> {
        Err("it has not started".to_owned())
    }

    fn serve(&self, _: Service, _: Connection) -> LocalBoxFuture<'static, ()> {
        unreachable!("none is admitted")
    }
}

/// A simulated machine with the coord role.
pub struct Node {
    pub address: String,
    pub host: Host,
    seeds: Vec<String>,
    limits: Limits,
    file: RefCell<SimulatedFile>,
    running: RefCell<Option<(Process, Rc<Port>)>>,
    first_id: Cell<Option<MemberId>>,
}

impl Node {
    /// Does nothing if it runs.
    pub async fn start(&self) {
        if self.is_running() {
            return;
        }
        let (process, file, limits) = (self.host.start(), self.file.borrow().clone(), self.limits);
        let (address, seeds) = (self.address.clone(), self.seeds.clone());
        let old_id = self.first_id.get();
        let starting = process.spawn(async move {
            let mut file = StoreFile::simulated(&file).unwrap().with_limits(limits);
            if let Some(id) = old_id.filter(|_| planted("an_emptied_member_keeps_its_id")) {
                file = file.with_member(id);
            }
            let member = start_member(file, address, seeds).await;
            let bound = SocketAddr::new(Host::current().ip(), PORT);
            let (port, _) = Port::open(bound, Shards::simulated(1));
            port.seat(member);
            port
        });
        let port = starting.await;
        self.running.replace(Some((process, port)));
        self.first_id.set(old_id.or(Some(self.report().id)));
    }

    pub fn is_running(&self) -> bool {
        self.running.borrow().is_some()
    }

    pub fn process(&self) -> Option<Process> {
        self.running.borrow().as_ref().map(|(process, _)| *process)
    }

    /// Blank if it does not run.
    pub fn report(&self) -> Report {
        let running = self.running.borrow();
        let report = running
            .as_ref()
            .map(|(_, it)| it.member().replica().report());
        report.unwrap_or_default()
    }

    pub fn knows_changes_after(&self, revision: Revision) -> bool {
        let running = self.running.borrow();
        let replica = running.as_ref().expect("it runs").1.member().replica();
        let changes = replica.changes(revision).now_or_never();
        changes != Some(Ok(None))
    }

    pub fn kill(&self) {
        if let Some((process, _)) = self.running.take() {
            self.file.borrow().kill();
            process.kill();
        }
    }

    pub fn cut_power(&self) {
        self.file.borrow().cut_power();
        self.host.power_cut();
        self.running.take();
    }

    pub fn hang_disk(&self, hangs: bool) {
        self.file.borrow().hold_syncs(hangs);
    }

    pub async fn stop(&self) {
        let running = self.running.borrow().clone();
        if let Some((process, port)) = running {
            process.resume();
            process.spawn(async move { port.stop().await }).await;
            self.kill();
        }
    }

    pub fn wipe(&self) {
        self.kill();
        self.file.take();
    }
}

/// Machines, none of them started yet.
pub struct Nodes(pub Vec<Node>);

impl Nodes {
    /// The first `founders` of them are in everybody's `--metadata`.
    pub fn plan(count: usize, founders: usize, limits: Limits) -> Nodes {
        let address = |index| format!("coord{index}:{PORT}");
        let node = |index| Node {
            address: address(index),
            host: Host::new(&format!("coord{index}")),
            seeds: (0..founders).map(address).collect(),
            limits,
            file: RefCell::default(),
            running: RefCell::new(None),
            first_id: Cell::new(None),
        };
        Nodes((0..count).map(node).collect())
    }

    /// A group of this many, with a leader.
    pub async fn form(count: usize, limits: Limits) -> Nodes {
        let nodes = Nodes::plan(count, count, limits);
        nodes.start().await;
        nodes.leader().await;
        nodes
    }

    pub async fn start(&self) {
        for node in &self.0 {
            node.start().await;
        }
    }

    pub fn seeds(&self) -> Vec<String> {
        self.0[0].seeds.clone()
    }

    pub fn client(&self) -> Client {
        client("test", self.seeds())
    }

    /// Of those that say they lead, the newest.
    pub fn present_leader(&self) -> Option<&Node> {
        let leaders = self
            .0
            .iter()
            .filter(|it| it.report().state == State::Leader);
        leaders.max_by_key(|it| it.report().term)
    }

    pub async fn leader(&self) -> &Node {
        self.eventually(|| self.present_leader()).await
    }

    pub fn others(&self, one: &Node) -> impl Iterator<Item = &Node> {
        let host = one.host;
        self.0.iter().filter(move |node| node.host != host)
    }

    /// Cuts it off from the other members, and from no client.
    pub fn isolate(&self, node: &Node) {
        self.others(node)
            .for_each(|it| it.host.partition(node.host));
    }

    pub async fn eventually<T>(&self, look: impl Fn() -> Option<T>) -> T {
        for _ in 0..3000 {
            if let Some(found) = look() {
                return found;
            }
            time::sleep(SECOND / 50).await;
        }
        let reports: Vec<_> = self.0.iter().map(Node::report).collect();
        panic!("it never came about: {reports:#?}");
    }
}
