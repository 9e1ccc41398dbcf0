//! Child processes: started, watched through their log and `/proc`, and never left behind.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use geminga_netproto::client::{Client, ClientConfig};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use ureq::http::{Request, Response};

use super::{PATIENCE, eventually};

/// The binary, shielded from any settings in the developer's environment. `GEMINGA_TEST_IO` names
/// the back end of every server.
pub fn geminga() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_geminga"));
    command.env_clear().env("RUST_BACKTRACE", "1");
    command.envs(std::env::var_os("GEMINGA_TEST_IO").map(|name| ("GEMINGA_IO", name)));
    command.stdin(Stdio::null());
    command
}

/// A server on free ports and two shards. Flags added later override these.
pub fn standalone(data_dir: impl AsRef<Path>) -> Command {
    let mut command = geminga();
    command.args(["standalone", "--port", "0", "--http-port", "0"]);
    command.args(["--shards", "2", "--data-dir"]);
    command.arg(data_dir.as_ref());
    command
}

/// Killed when dropped. Its log is shown if the test fails.
pub struct Process {
    child: Child,
    log: Arc<Mutex<Vec<String>>>,
    log_reader: Option<JoinHandle<()>>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let log = Arc::<Mutex<Vec<String>>>::default();
        let written = log.clone();
        let log_reader = Some(std::thread::spawn(move || {
            lines.for_each(|line| written.lock().unwrap().push(line.unwrap()));
        }));
        Self {
            child,
            log,
            log_reader,
        }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn log(&self) -> Vec<String> {
        self.log.lock().unwrap().clone()
    }

    fn ready_line(&self) -> Option<String> {
        self.log().into_iter().find(|line| line.contains(" ready "))
    }

    /// The address that the server gave after `scheme` when it was ready.
    pub fn announced(&self, scheme: &str) -> Option<SocketAddr> {
        let line = self.ready_line()?;
        Some(
            line.split_once(scheme)?
                .1
                .split(' ')
                .next()?
                .parse()
                .unwrap(),
        )
    }

    /// Waits for the end of the process and of its log.
    pub fn wait(&mut self) -> ExitStatus {
        let running = || "the process still runs".to_owned();
        let status = eventually(|| self.child.try_wait().unwrap().ok_or_else(running));
        if let Some(reader) = self.log_reader.take() {
            reader.join().unwrap();
        }
        status
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn end_with(&mut self, signal: Signal) -> ExitStatus {
        assert_eq!(self.child.try_wait().unwrap(), None, "it ended by itself");
        kill_process(self.pid(), signal).unwrap();
        self.wait()
    }

    pub fn proc_path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.child.id()).into()
    }

    /// What each open descriptor refers to.
    pub fn descriptors(&self) -> Vec<PathBuf> {
        let entries = self.proc_path("fd").read_dir().unwrap();
        let targets = entries.filter_map(|entry| entry.ok()?.path().read_link().ok());
        targets.collect()
    }

    /// A figure such as `VmRSS`.
    pub fn memory_bytes(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(self.proc_path("status")).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        let kib: u64 = line.split_whitespace().nth(1).unwrap().parse().unwrap();
        kib << 10
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let _ = self.log_reader.take().map(JoinHandle::join);
            let log = self.log();
            let end = &log[log.len().saturating_sub(30)..];
            println!("The end of the process's log:\n{}", end.join("\n"));
        }
    }
}

/// A server that has said it is ready.
pub struct Server {
    pub process: Process,
    pub address: SocketAddr,
    pub http_address: SocketAddr,
}

impl Server {
    pub fn start(command: &mut Command) -> Self {
        let mut process = Process::spawn(command);
        eventually(|| {
            assert_eq!(process.child.try_wait().unwrap(), None, "it did not start");
            process
                .ready_line()
                .ok_or("the server is not ready".to_owned())
        });
        let first =
            |schemes: [&str; 2]| schemes.iter().find_map(|it| process.announced(it)).unwrap();
        Self {
            address: first(["pulsar://", "pulsar+ssl://"]),
            http_address: first(["http://", "https://"]),
            process,
        }
    }

    pub fn stop(mut self) {
        assert_eq!(self.process.end_with(Signal::TERM).code(), Some(0));
    }

    pub fn url(&self) -> String {
        format!("pulsar://{}", self.address)
    }

    pub fn client(&self) -> Client {
        client(&self.url())
    }

    /// Follows redirects, and returns the status and the body.
    pub fn http(&self, method: &str, path: &str, body: &str) -> (u16, String) {
        let mut url = format!("http://{}{path}", self.http_address);
        for _ in 0..5 {
            let response = request(method, &url, body).unwrap();
            match response.headers().get("location") {
                Some(location) => url = location.to_str().unwrap().to_owned(),
                None => return (response.status().as_u16(), response.into_body()),
            }
        }
        panic!("{path} is redirected without end");
    }

    pub fn get_json(&self, path: &str) -> Value {
        let (status, body) = self.http("GET", path, "");
        assert_eq!(status, 200, "{path}: {body}");
        serde_json::from_str(&body).unwrap()
    }
}

/// The process must fail with one line, which holds each of `expected`.
#[track_caller]
pub fn assert_refused(mut process: Process, expected: &[&str]) {
    assert_eq!(process.wait().code(), Some(1));
    let log = process.log();
    assert_eq!(log.len(), 1);
    assert!(
        expected.iter().all(|part| log[0].contains(part)),
        "{expected:?}"
    );
}

pub fn client(url: &str) -> Client {
    let config = ClientConfig {
        connect_timeout: PATIENCE,
        operation_timeout: PATIENCE,
        ..ClientConfig::default()
    };
    Client::new(url, config).unwrap()
}

pub fn request(method: &str, url: &str, body: &str) -> Result<Response<String>, ureq::Error> {
    let config = ureq::Agent::config_builder()
        .http_status_as_error(false)
        .max_redirects(0)
        .proxy(None)
        .timeout_global(Some(PATIENCE));
    let request = Request::builder()
        .method(method)
        .uri(url)
        .header("Content-Type", "application/json");
    let (head, mut body) = config
        .build()
        .new_agent()
        .run(request.body(body)?)?
        .into_parts();
    Ok(Response::from_parts(head, body.read_to_string()?))
}
