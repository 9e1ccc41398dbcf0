//! ZooKeeper servers on loopback, at their default limits, and a plain client to look inside.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use zookeeper_client::Client;

use super::PATIENCE;

pub struct Ensemble {
    dir: TempDir,
    pub clients: Vec<String>,
    processes: Vec<Child>,
}

impl Ensemble {
    pub fn lone() -> Self {
        Self::start(1, 5)
    }

    /// A server gives a silent peer up after `sync_ticks` half seconds.
    pub fn start(size: usize, sync_ticks: u32) -> Self {
        // On 127.0.0.1 an outgoing connection could take a port between its choice and its use.
        let [a, b, ..] = geminga_shard::random::u64().to_le_bytes();
        let host = format!("127.2.{a}.{}", b % 250 + 1);
        let free = (0..3 * size).map(|_| TcpListener::bind((&*host, 0)).unwrap());
        let port = |listener: TcpListener| listener.local_addr().unwrap().port();
        let ports: Vec<_> = Vec::from_iter(free).into_iter().map(port).collect();
        let mut shared = format!(
            "tickTime=500\ninitLimit=40\nsyncLimit={sync_ticks}\n4lw.commands.whitelist=srvr\n\
             clientPortAddress={host}\npreAllocSize=1024\n"
        );
        for (n, own) in ports.chunks(3).enumerate().filter(|_| size > 1) {
            shared += &format!("server.{}={host}:{}:{}\n", n + 1, own[1], own[2]);
        }
        let mut ensemble = Self {
            dir: TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
            clients: Vec::new(),
            processes: Vec::new(),
        };
        for (server, own) in ports.chunks(3).enumerate() {
            let home = ensemble.home(server);
            fs::create_dir(&home).unwrap();
            fs::write(home.join("myid"), (server + 1).to_string()).unwrap();
            let config = format!(
                "{shared}dataDir={}\nclientPort={}\n",
                home.display(),
                own[0]
            );
            fs::write(home.join("zoo.cfg"), config).unwrap();
            ensemble.clients.push(format!("{host}:{}", own[0]));
            ensemble.processes.push(ensemble.spawn(server));
        }
        for server in 0..size {
            ensemble.mode(server);
        }
        ensemble
    }

    fn home(&self, server: usize) -> PathBuf {
        self.dir.path().join(server.to_string())
    }

    fn spawn(&self, server: usize) -> Child {
        let program = std::env::var_os("GEMINGA_TEST_ZOOKEEPER");
        let log = File::create(self.home(server).join("log")).unwrap();
        Command::new(program.expect("run this through tests/zookeeper"))
            .arg(self.home(server).join("zoo.cfg"))
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .expect("ZooKeeper starts")
    }

    /// Waits until the server serves.
    fn mode(&self, server: usize) -> String {
        let ask = || {
            let (mut stream, mut said) = (
                TcpStream::connect(&self.clients[server]).ok()?,
                String::new(),
            );
            stream.set_read_timeout(Some(Duration::from_secs(2))).ok()?;
            stream.write_all(b"srvr").ok()?;
            stream.read_to_string(&mut said).ok()?;
            Some(said.split_once("Mode: ")?.1.lines().next()?.to_owned())
        };
        let began = Instant::now();
        while began.elapsed() < PATIENCE {
            match ask() {
                Some(mode) => return mode,
                None => std::thread::sleep(Duration::from_millis(100)),
            }
        }
        let log = fs::read_to_string(self.home(server).join("log"));
        panic!("ZooKeeper does not serve:\n{}", log.unwrap());
    }

    pub fn leader(&self) -> usize {
        let leads = |&server: &usize| self.mode(server) == "leader";
        (0..self.clients.len()).find(leads).expect("one leads")
    }

    pub fn freeze(&self, server: usize) {
        kill_process(Pid::from_child(&self.processes[server]), Signal::STOP).unwrap();
    }

    pub fn thaw(&self, server: usize) {
        kill_process(Pid::from_child(&self.processes[server]), Signal::CONT).unwrap();
    }

    pub fn kill(&mut self, server: usize) {
        self.processes[server].kill().unwrap();
        self.processes[server].wait().unwrap();
    }

    pub fn wipe(&mut self, server: usize) {
        fs::remove_dir_all(self.home(server).join("version-2")).unwrap();
    }

    pub fn restart(&mut self, server: usize) {
        self.processes[server] = self.spawn(server);
    }

    pub fn raw<T>(&self, work: impl AsyncFnOnce(Client) -> T) -> T {
        self.raw_at(0, work)
    }

    /// Blocks the calling thread, which holds up no client of ours.
    pub fn raw_at<T>(&self, server: usize, work: impl AsyncFnOnce(Client) -> T) -> T {
        let runtime = tokio::runtime::Builder::new_current_thread().build();
        let connector = Client::connector().with_session_timeout(PATIENCE);
        let session = async { work(connector.connect(&self.clients[server]).await.unwrap()).await };
        runtime.unwrap().block_on(session)
    }

    /// How many nodes lie below `path`.
    pub fn count(&self, path: &str) -> usize {
        self.raw(async |zk| zk.count_descendants_number(path).await.unwrap())
    }
}

impl Drop for Ensemble {
    fn drop(&mut self) {
        (0..self.processes.len()).for_each(|server| self.kill(server));
    }
}
