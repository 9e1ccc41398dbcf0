//! Stories of a few members in the simulator, asked directly and not through a client.

mod forming;
mod leading;
mod leases;
mod members;

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use geminga_coord::served::{
    Declined, MemberId, Replica, Reply, Report, State, Write, WriteId, Written,
};
use geminga_coord::{SimulatedFile, Txn};
use geminga_netproto::peer::{
    self, Acceptor, Connection, Desk, Dialer, Identity, Service, Transport,
};
use geminga_shard::sim::{self, Host, Process, Simulation};
use geminga_shard::sync::Stop;
use geminga_shard::{Budget, BufferPool, ShardId, Shards, Task, random, time};
use openraft::storage::RaftLogStorage;

use super::{Core, Group, Settings, Tuning};
use crate::storage::Storage;
use crate::types::Vote;
use crate::{Limits, StoreFile};

const SECOND: Duration = Duration::from_secs(1);

fn simulate(story: impl AsyncFn()) {
    for seed in sim::seeds(1) {
        let simulation = Simulation::new(seed).time_limit(600 * SECOND);
        simulation.plant(PLANTED.get()).run(story());
    }
}

thread_local! {
    static PLANTED: Cell<&'static str> = const { Cell::new("none") };
}

fn assert_catches(bug: &'static str, test: fn()) {
    PLANTED.set(bug);
    let outcome = std::panic::catch_unwind(test);
    PLANTED.set("none");
    assert!(outcome.is_err(), "{bug} went unnoticed");
}

struct Port(Group, BufferPool);

impl Desk for Port {
    fn pool(&self) -> &BufferPool {
        &self.1
    }

    fn serves(&self, service: &Service) -> bool {
        *service == Service::Raft
    }

    fn serve(&self, _: Service, connection: Connection) -> LocalBoxFuture<'static, ()> {
        self.0.serve_peer(connection)
    }
}

struct NoShards;

impl Acceptor for NoShards {
    fn shard_for(&self, _: &Service) -> Result<ShardId, String> {
        Err("no such role".to_owned())
    }

    fn serve(&self, _: Service, _: Connection) -> LocalBoxFuture<'static, ()> {
        unreachable!("none is admitted")
    }
}

fn identity() -> Identity {
    Identity {
        cluster_name: "test".to_owned(),
        cluster_id: None,
    }
}

fn pool() -> BufferPool {
    BufferPool::new(Budget::new(64 << 20))
}

struct Node {
    name: &'static str,
    host: Host,
    port: Cell<u16>,
    file: RefCell<SimulatedFile>,
    running: RefCell<Option<(Process, Group)>>,
}

impl Node {
    fn new(name: &'static str) -> Node {
        Node {
            name,
            host: Host::new(name),
            port: Cell::new(3181),
            file: RefCell::default(),
            running: RefCell::new(None),
        }
    }

    fn address(&self) -> String {
        format!("{}:{}", self.name, self.port.get())
    }

    async fn start<'a>(&self, seeds: impl IntoIterator<Item = &'a Node>) {
        let seeds = seeds.into_iter().map(Node::address).collect();
        self.start_with(seeds).await;
    }

    async fn start_with(&self, seeds: Vec<String>) {
        let (process, file) = (self.host.start(), self.file.borrow().clone());
        let port = SocketAddr::new(self.host.ip(), self.port.get());
        let own_address = self.address();
        let starting = process.spawn(async move {
            // Low enough that a member which missed a few writes is sent a snapshot, in pieces.
            let limits = Limits {
                log_entries: 8,
                piece_bytes: 128,
                ..Limits::default()
            };
            let settings = Settings {
                own_address,
                seeds,
                dialer: Dialer::new(identity(), Transport::Tcp, pool()),
                tuning: Tuning::default(),
            };
            let file = StoreFile::simulated(&file).unwrap().with_limits(limits);
            let group = Group::start(file, settings).await.unwrap();
            let server = peer::Server {
                identity: identity(),
                transport: Transport::Tcp,
                shards: Shards::simulated(1),
                pools: vec![pool()],
                acceptor: Arc::new(NoShards),
            };
            let desk = Rc::new(Port(group.clone(), pool()));
            peer::listen_apart(port, server, desk, Stop::new()).unwrap();
            group
        });
        let group = starting.await;
        self.running.replace(Some((process, group)));
    }

    fn process(&self) -> Process {
        self.running.borrow().as_ref().expect("it runs").0
    }

    fn group(&self) -> Group {
        self.running.borrow().as_ref().expect("it runs").1.clone()
    }

    fn kill(&self) {
        self.file.borrow().kill();
        self.running.take().expect("it runs").0.kill();
    }

    fn wipe(&self) {
        self.kill();
        self.file.take();
    }

    /// Gives its empty file another's id, as a copy of that one's would have.
    async fn pose_as(&self, member: MemberId) {
        let file = StoreFile::simulated(&self.file.borrow()).unwrap();
        let storage = Storage::start(file.with_member(member)).unwrap();
        let vote = Vote::new(0, member);
        storage.log().save_vote(&vote).await.unwrap();
        storage.close().await;
    }

    fn report(&self) -> Report {
        let running = self.running.borrow();
        running
            .as_ref()
            .map_or_else(Report::default, |(_, group)| group.0.report())
    }

    fn id(&self) -> MemberId {
        self.report().id
    }

    fn ask<T: 'static>(
        &self,
        request: impl FnOnce(&Core) -> Reply<'_, T> + 'static,
    ) -> Task<Result<T, Declined>> {
        let group = self.group();
        self.process().spawn(async move { request(&group.0).await })
    }

    async fn write(&self, write: Write) {
        let id = WriteId {
            client: random::u64().into(),
            sequence: 1,
            after: self.report().applied,
        };
        let written = self.ask(move |core| core.write(id, write)).await;
        assert!(matches!(written, Ok(Written::Applied(_))), "{written:?}");
    }

    async fn put(&self, key: &str, value: &'static str) {
        let txn = Txn::new().put(key, Bytes::from(value));
        self.write(Write::Commit(txn)).await;
    }

    fn get(&self, key: &str) -> impl Future<Output = Result<Option<Bytes>, Declined>> + use<> {
        let key = key.to_owned();
        let stored = self.ask(move |core| core.get(key));
        stored.map(|stored| Ok(stored?.map(|stored| stored.value)))
    }

    /// Enough that the log no longer holds the first.
    async fn fill(&self) {
        for n in 0..16 {
            self.put(&format!("/{n}"), "kept").await;
        }
        time::sleep(SECOND / 2).await;
    }

    async fn assert_filled(&self) {
        let rows = self
            .ask(|core| core.list("/".into(), "/".into(), 100))
            .await;
        let kept = rows
            .unwrap()
            .into_iter()
            .filter(|(_, it)| it.value == "kept");
        assert_eq!(kept.count(), 16);
    }

    async fn add(&self, other: &Node) -> Result<(), Declined> {
        let address = other.address();
        self.ask(move |core| core.add(address)).await
    }

    async fn remove(&self, member: MemberId) -> Result<(), Declined> {
        self.ask(move |core| core.remove(member)).await
    }
}

async fn eventually<T>(nodes: &[&Node], look: impl Fn() -> Option<T>) -> T {
    for _ in 0..2000 {
        if let Some(found) = look() {
            return found;
        }
        time::sleep(SECOND / 100).await;
    }
    let reports = Vec::from_iter(nodes.iter().map(|node| (node.name, node.report())));
    panic!("it never came about: {reports:#?}");
}

/// The one that leads and serves.
async fn leader<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> &'a Node {
    let nodes = Vec::from_iter(nodes);
    loop {
        let leads = |node: &&Node| node.report().state == State::Leader;
        let leader = eventually(&nodes, || nodes.iter().copied().find(leads)).await;
        if leader.get("/").await.is_ok() {
            return leader;
        }
        time::sleep(SECOND / 100).await;
    }
}

/// Waits until exactly these nodes are the members, all vote, and all say so. Returns the leader.
async fn whole<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> &'a Node {
    let nodes = Vec::from_iter(nodes);
    let mut expected = Vec::from_iter(nodes.iter().map(|it| (it.id(), it.address(), true)));
    expected.sort();
    let agrees = |node: &&Node| {
        let report = node.report();
        let members = report.members.into_iter();
        let members = members.map(|it| (it.id, it.address, it.is_voter));
        report.leader.is_some() && members.eq(expected.clone())
    };
    eventually(&nodes, || nodes.iter().all(agrees).then_some(())).await;
    leader(nodes).await
}

async fn three() -> [Node; 3] {
    let nodes = ["a", "b", "c"].map(Node::new);
    for node in &nodes {
        node.start(&nodes).await;
    }
    whole(&nodes).await;
    nodes
}

fn others<'a>(nodes: &'a [Node; 3], one: &Node) -> [&'a Node; 2] {
    let mut others = nodes.iter().filter(|node| node.name != one.name);
    [(); 2].map(|()| others.next().unwrap())
}

#[track_caller]
fn assert_refused(outcome: Result<(), Declined>, words: &str) {
    let says = matches!(&outcome, Err(Declined::Refused(reason)) if reason.contains(words));
    assert!(says, "{outcome:?}");
}

#[track_caller]
fn assert_waits(node: &Node, words: &str) {
    let report = node.report();
    assert!(
        report.group.is_none() && report.note.contains(words),
        "{report:?}"
    );
}
