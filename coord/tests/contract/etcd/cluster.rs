//! etcd processes on loopback, and a relay that can hold back what one of them says.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use geminga_coord::Revision;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub struct Cluster {
    program: PathBuf,
    flags: Vec<String>,
    scheme: &'static str,
    dir: TempDir,
    pub clients: Vec<String>,
    peers: Vec<String>,
    processes: Vec<Child>,
}

impl Cluster {
    pub fn start(program: &str, size: usize, flags: &[&str]) -> Self {
        let mut cluster = Self::plan(program, size, flags);
        cluster.start_all();
        cluster
    }

    pub fn plan(program: &str, size: usize, flags: &[&str]) -> Self {
        let built = std::env::var_os("GEMINGA_TEST_ETCD_DIR").expect("run this through tests/etcd");
        // On 127.0.0.1 an outgoing connection could take a port between its choice and its use.
        let [a, b, ..] = geminga_shard::random::u64().to_le_bytes();
        let host = format!("127.1.{a}.{}", b % 250 + 1);
        let bind = |_| TcpListener::bind((&*host, 0)).unwrap();
        let free: Vec<_> = (0..2 * size).map(bind).collect();
        let address = |listener: TcpListener| listener.local_addr().unwrap().to_string();
        let mut clients: Vec<_> = free.into_iter().map(address).collect();
        Self {
            program: PathBuf::from(built).join(program),
            flags: flags.iter().map(ToString::to_string).collect(),
            scheme: "http",
            dir: TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
            peers: clients.split_off(size),
            clients,
            processes: Vec::new(),
        }
    }

    pub fn start_all(&mut self) {
        self.processes = (0..self.peers.len()).map(|it| self.spawn(it)).collect();
    }

    /// From each member's next start, with `ca.pem`, `server.pem` and `server.key` of `files`.
    pub fn demand_tls(&mut self, files: &Path) {
        let files = files.display();
        self.scheme = "https";
        self.flags.extend([
            "--client-cert-auth".into(),
            format!("--trusted-ca-file={files}/ca.pem"),
            format!("--cert-file={files}/server.pem"),
            format!("--key-file={files}/server.key"),
        ]);
    }

    fn spawn(&self, member: usize) -> Child {
        let all = self.peers.iter().enumerate();
        let all: Vec<_> = all.map(|(n, peer)| format!("m{n}=http://{peer}")).collect();
        let (client, peer) = (&self.clients[member], &self.peers[member]);
        Command::new(&self.program)
            .current_dir(self.dir.path())
            .env_clear()
            .arg(format!("--name=m{member}"))
            .arg(format!("--listen-client-urls={}://{client}", self.scheme))
            .arg(format!(
                "--advertise-client-urls={}://{client}",
                self.scheme
            ))
            .arg(format!("--listen-peer-urls=http://{peer}"))
            .arg(format!("--initial-advertise-peer-urls=http://{peer}"))
            .arg(format!("--initial-cluster={}", all.join(",")))
            .arg("--log-level=fatal")
            .args(&self.flags)
            .stdout(Stdio::null())
            .spawn()
            .expect("etcd starts")
    }

    pub fn freeze(&mut self, member: usize) {
        kill_process(Pid::from_child(&self.processes[member]), Signal::STOP).unwrap();
    }

    pub fn kill(&mut self, member: usize) {
        self.processes[member].kill().unwrap();
        self.processes[member].wait().unwrap();
    }

    pub fn restart(&mut self, member: usize) {
        self.processes[member] = self.spawn(member);
    }

    /// Discards the history before `revision`, as automatic compaction does.
    pub fn compact(&self, Revision(revision): Revision) {
        let fields = format!(r#""revision": {revision}, "physical": true"#);
        self.post("kv/compaction", None, &fields);
    }

    /// To the first member's JSON gateway.
    pub fn post(&self, route: &str, token: Option<&str>, fields: &str) -> String {
        let agent = ureq::Agent::config_builder()
            .proxy(None)
            .build()
            .new_agent();
        let mut request = agent.post(format!("http://{}/v3/{route}", self.clients[0]));
        if let Some(token) = token {
            request = request.header("Authorization", token);
        }
        let mut answer = request.send(format!("{{{fields}}}")).expect(route);
        answer.body_mut().read_to_string().unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        (0..self.processes.len()).for_each(|member| self.kill(member));
    }
}

/// Requests always pass. Its threads end with the test program.
pub struct Relay {
    pub address: String,
    gate: Arc<Gate>,
}

#[derive(Default)]
struct Gate {
    held: Mutex<bool>,
    changed: Condvar,
    /// The next request with these bytes begins to hold the answers.
    trigger: Mutex<Option<&'static [u8]>>,
}

impl Gate {
    fn see_request(&self, bytes: &[u8]) {
        let seen = |text: &mut &[u8]| bytes.windows(text.len()).any(|it| it == *text);
        if self.trigger.lock().unwrap().take_if(seen).is_some() {
            *self.held.lock().unwrap() = true;
        }
    }

    fn pass_answer(&self) {
        let held = self.held.lock().unwrap();
        drop(self.changed.wait_while(held, |held| *held));
    }
}

impl Relay {
    pub fn to(member: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self {
            address: listener.local_addr().unwrap().to_string(),
            gate: Arc::default(),
        };
        let (member, gate) = (member.to_owned(), relay.gate.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(&member) else {
                    continue;
                };
                let back = (server.try_clone().unwrap(), client.try_clone().unwrap());
                let (there, here) = (gate.clone(), gate.clone());
                thread::spawn(move || copy(client, server, |bytes| there.see_request(bytes)));
                thread::spawn(move || copy(back.0, back.1, |_| here.pass_answer()));
            }
        });
        relay
    }

    pub fn hold_answers(&self, held: bool) {
        *self.gate.held.lock().unwrap() = held;
        self.gate.changed.notify_all();
    }

    pub fn hold_answers_after(&self, request: &'static [u8]) {
        *self.gate.trigger.lock().unwrap() = Some(request);
    }
}

fn copy(mut from: TcpStream, mut to: TcpStream, before_passing: impl Fn(&[u8])) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut buffer = vec![0; 64 << 10];
    while let Ok(bytes @ 1..) = from.read(&mut buffer) {
        before_passing(&buffer[..bytes]);
        to.write_all(&buffer[..bytes])?;
    }
    to.shutdown(Shutdown::Both)
}
