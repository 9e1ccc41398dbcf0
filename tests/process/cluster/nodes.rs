//! A cluster to test. Each node has a loopback address of its own and the same ports as the others,
//! as on separate machines, and keeps them across restarts.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::{Index, IndexMut};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::certificates::Authority;
use crate::support::{Process, Server, eventually, geminga, request, scratch};

const PORT: u16 = 16650;
const HTTP_PORT: u16 = 18080;
const PEER_PORT: u16 = 13181;

/// The three commands of `docs/cluster.md`.
pub const ALL_IN_ONE: [&str; 3] = ["broker,bookie,coord"; 3];

/// Small files, and ledgers that a second of traffic rolls over several times.
const SETTINGS: [&str; 3] = [
    "storage.segment_bytes=1MiB",
    "storage.reserve_bytes=4MiB",
    "log.rollover_entries=50",
];

pub struct Cluster {
    pub nodes: Vec<Node>,
    network: [u8; 2],
    /// What every node has after `--metadata`.
    pub metadata: String,
    flags: Vec<String>,
    pub dir: TempDir,
}

impl Cluster {
    /// A stopped node for each of `roles`. Those with the coord role are the group's first members.
    pub fn plan(roles: &[&str], flags: &[&str]) -> Self {
        // Apart from the other tests of this run, and very likely from those of any other.
        static PLANNED: AtomicU8 = AtomicU8::new(0);
        let run = (std::process::id() % 200 + 2) as u8;
        let network = [run, PLANNED.fetch_add(1, Ordering::Relaxed)];
        let members = (0..roles.len()).filter(|&it| roles[it].contains("coord"));
        let members = members.map(|index| format!("{}:{PEER_PORT}", host(network, index)));
        let mut cluster = Self {
            nodes: Vec::new(),
            network,
            metadata: format!("coord://{}", Vec::from_iter(members).join(",")),
            flags: flags.iter().map(|&flag| flag.to_owned()).collect(),
            dir: scratch(),
        };
        for roles in roles {
            cluster.add(roles);
        }
        cluster
    }

    pub fn start(roles: &[&str], flags: &[&str]) -> Self {
        let mut cluster = Self::plan(roles, flags);
        cluster.start_all();
        cluster
    }

    pub fn start_all(&mut self) {
        self.nodes.iter_mut().for_each(Node::spawn);
        self.nodes.iter_mut().for_each(Node::wait_ready);
        for node in self.brokers() {
            eventually(|| match node.bookies().to_string() {
                list if list.contains("down")
                    || list.matches("address").count() < self.bookie_count() =>
                {
                    Err(list)
                }
                _ => Ok(()),
            });
        }
    }

    fn bookie_count(&self) -> usize {
        self.nodes
            .iter()
            .filter(|node| node.flags[1].contains("bookie"))
            .count()
    }

    /// A further node, which is not started.
    pub fn add(&mut self, roles: &str) -> &mut Node {
        let index = self.nodes.len();
        let host = host(self.network, index);
        // Shard counts differ, so that a ledger's slot falls on different shards.
        let (shards, metadata) = (1 + index % 2, &self.metadata);
        let peer_port = match roles {
            "proxy" => String::new(),
            _ => format!("--peer-port {PEER_PORT} "),
        };
        let flags = format!(
            "--roles {roles} --metadata {metadata} --cluster-name test --bind {host} \
             --port {PORT} --http-port {HTTP_PORT} {peer_port}--shards {shards} \
             --set {}",
            SETTINGS.join(" --set ")
        );
        let flags = flags.split(' ').map(str::to_owned);
        let dir = self.dir.path().join(format!("node{index}"));
        std::fs::create_dir(&dir).unwrap();
        self.nodes.push(Node {
            host,
            dir,
            flags: flags.chain(self.flags.clone()).collect(),
            is_broker: roles.contains("broker"),
            server: None,
        });
        &mut self.nodes[index]
    }

    pub fn brokers(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.is_broker)
    }

    /// Any broker that runs.
    pub fn broker(&self) -> &Server {
        let mut running = self.brokers().filter_map(|node| node.server.as_ref());
        running.next().expect("a broker runs")
    }

    /// The node whose address occurs in `url`.
    pub fn node_at(&self, url: &str) -> usize {
        let is_named = |node: &Node| url.contains(&format!("{}:", node.host));
        let found = self.nodes.iter().position(is_named);
        found.unwrap_or_else(|| panic!("{url} names no node"))
    }

    /// The node that serves a topic of `public/default`.
    pub fn owner(&self, topic: &str) -> usize {
        let route = format!("/lookup/v2/topic/persistent/public/default/{topic}");
        self.node_at(
            self.broker().get_json(&route)["brokerUrl"]
                .as_str()
                .unwrap(),
        )
    }

    /// Waits until every node that runs says that the coord role's group is just `members`, all
    /// voting and with one leader, and returns that one.
    #[track_caller]
    pub fn await_whole_group(&self, members: &[usize]) -> usize {
        let mut expected = Vec::from_iter(members.iter().map(|&it| self[it].peer_address()));
        expected.sort();
        unhurriedly(|| {
            let mut leaders = BTreeSet::new();
            for node in self.nodes.iter().filter(|node| node.server.is_some()) {
                let group = node.group()?;
                let rows = group["members"].as_array().unwrap().iter();
                let listed = rows.filter(|it| it["member"] == true);
                let listed = listed.map(|it| it["address"].as_str().unwrap());
                if group["healthy"] != true || !listed.eq(expected.iter().map(String::as_str)) {
                    return Err(format!("{} sees {group}", node.host));
                }
                leaders.insert(self.node_at(group["leaderAddress"].as_str().unwrap()));
            }
            match Vec::from_iter(leaders)[..] {
                [leader] => Ok(leader),
                ref several => Err(format!("the leaders are {several:?}")),
            }
        })
    }

    /// Waits until the coord role's group has a leader.
    #[track_caller]
    pub fn leader(&self) -> usize {
        let asked = self.nodes.iter().find(|node| node.server.is_some());
        unhurriedly(|| {
            let group = asked.expect("a node runs").group()?;
            let address = group["leaderAddress"].as_str().ok_or(group.to_string())?;
            Ok(self.node_at(address))
        })
    }

    pub fn stop_all(&mut self) {
        let running = self.nodes.iter_mut().filter(|node| node.server.is_some());
        running.rev().for_each(Node::stop);
    }
}

/// As [`eventually`], for questions that take so much work that they would slow what they wait for.
#[track_caller]
pub fn unhurriedly<T>(mut attempt: impl FnMut() -> Result<T, String>) -> T {
    eventually(|| attempt().inspect_err(|_| std::thread::sleep(Duration::from_millis(100))))
}

fn host([a, b]: [u8; 2], index: usize) -> Ipv4Addr {
    Ipv4Addr::new(127, a, b, index as u8 + 1)
}

impl Index<usize> for Cluster {
    type Output = Node;

    fn index(&self, index: usize) -> &Node {
        &self.nodes[index]
    }
}

impl IndexMut<usize> for Cluster {
    fn index_mut(&mut self, index: usize) -> &mut Node {
        &mut self.nodes[index]
    }
}

pub struct Node {
    pub host: Ipv4Addr,
    /// The working directory of its commands.
    pub dir: PathBuf,
    flags: Vec<String>,
    is_broker: bool,
    server: Option<Server>,
}

impl Node {
    /// Adds flags, which override the earlier ones.
    pub fn with(&mut self, flags: &[&str]) -> &mut Self {
        self.flags.extend(flags.iter().map(|&flag| flag.to_owned()));
        self
    }

    /// Gives it `nodes.pem`, `node.pem` and `node.key`.
    pub fn certify(&self, ca: &Authority) {
        std::fs::write(self.dir.join("nodes.pem"), ca.pem()).unwrap();
        ca.issue("node", &[&self.host.to_string()])
            .save(&self.dir, "node");
    }

    pub fn command(&self) -> Command {
        let mut command = geminga();
        command.current_dir(&self.dir).arg("node").args(&self.flags);
        command
    }

    pub fn url(&self) -> String {
        format!("pulsar://{}:{PORT}", self.host)
    }

    pub fn peer_address(&self) -> String {
        format!("{}:{PEER_PORT}", self.host)
    }

    pub fn spawn(&mut self) {
        assert!(self.server.is_none(), "{} runs already", self.host);
        self.server = Some(Server {
            process: Process::spawn(&mut self.command()),
            address: SocketAddr::new(self.host.into(), PORT),
            http_address: SocketAddr::new(self.host.into(), HTTP_PORT),
        });
    }

    /// What a load balancer would be told.
    pub fn is_ready(&self) -> bool {
        let url = format!("http://{}:{HTTP_PORT}/status.html", self.host);
        request("GET", &url, "").is_ok_and(|answer| answer.status() == 200)
    }

    pub fn wait_ready(&mut self) {
        eventually(|| {
            let (host, process) = (self.host, &mut self.server.as_mut().unwrap().process);
            assert!(process.is_running(), "{host} did not start");
            self.is_ready()
                .then_some(())
                .ok_or(format!("{host} is not ready"))
        });
    }

    pub fn start(&mut self) {
        self.spawn();
        self.wait_ready();
    }

    pub fn server(&self) -> &Server {
        self.server.as_ref().expect("the node runs")
    }

    pub fn stop(&mut self) {
        self.server.take().expect("the node runs").stop();
    }

    /// Waits for the end of a node that has been told to stop, and returns its log.
    pub fn await_exit(&mut self) -> String {
        let mut process = self.server.take().expect("the node runs").process;
        assert_eq!(process.wait().code(), Some(0));
        process.log().join("\n")
    }

    pub fn kill(&mut self) {
        let mut server = self.server.take().expect("the node runs");
        server.process.end_with(Signal::KILL);
    }

    /// Empties one of its directories, as a new disk would be.
    pub fn wipe(&self, name: &str) {
        std::fs::remove_dir_all(self.dir.join(name)).unwrap();
        std::fs::create_dir(self.dir.join(name)).unwrap();
    }

    /// Runs another command of `geminga` on its machine, and returns the output or the errors.
    pub fn run(&self, words: &str) -> Result<String, String> {
        let mut command = geminga();
        let output = command
            .current_dir(&self.dir)
            .args(words.split(' '))
            .output()
            .unwrap();
        match output.status.success() {
            true => Ok(String::from_utf8(output.stdout).unwrap()),
            false => Err(String::from_utf8(output.stderr).unwrap()),
        }
    }

    /// Runs `geminga admin bookies` against it.
    pub fn admin(&self, words: &str) -> Result<String, String> {
        self.run(&format!(
            "admin bookies {words} --admin-url http://{}:{HTTP_PORT}",
            self.host
        ))
    }

    pub fn bookies(&self) -> Value {
        self.server().get_json("/geminga/v1/bookies")
    }

    /// What it says of the coord role's group, ready or not.
    pub fn group(&self) -> Result<Value, String> {
        let url = format!("http://{}:{HTTP_PORT}/geminga/v1/coord", self.host);
        let answer = request("GET", &url, "").map_err(|error| error.to_string())?;
        match answer.status().is_success() {
            true => Ok(serde_json::from_str(answer.body()).unwrap()),
            false => Err(answer.into_body()),
        }
    }

    /// The entries of each ledger on the disk of a stopped bookie.
    pub fn holdings(&self) -> BTreeMap<i64, Vec<i64>> {
        let column = |view: &str, name: &str| -> Vec<i64> {
            let rows = self.run(&format!("inspect {view} --json")).unwrap();
            let rows: Vec<Value> = serde_json::from_str(&rows).unwrap();
            rows.iter().map(|row| row[name].as_i64().unwrap()).collect()
        };
        let holding = |ledger| (ledger, column(&format!("entries {ledger}"), "entry"));
        let ledgers = column("ledgers", "ledger");
        ledgers.into_iter().map(holding).collect()
    }
}
