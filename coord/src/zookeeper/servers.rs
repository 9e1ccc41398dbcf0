//! Finding a server of the ensemble that serves, whenever the last one has been given up.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};

use super::access::DEFAULT_PATH;
use super::connection::{SILENT, blame};
use super::keyspace::Keyspace;
use super::layout::Id;
use super::opening::{self, Unfit};
use super::{Config, Result, StartError, check_path};
use crate::MetadataError;
use crate::metadata::{FAILURE_PAUSE, REMOTE_TIME_OUT};
use crate::shared::Shared;

/// For one server to make a session and show the store.
const GREETING_TIME_OUT: Duration = Duration::from_secs(3);

/// Before greeting a server that only an operator can make fit. Each greeting costs it two writes.
const REFUSAL_PAUSE: Duration = Duration::from_secs(2);

pub(super) struct Servers {
    addresses: Vec<String>,
    path: String,
    config: Config,
    /// Or what the servers have against it. Only [`MetadataError::Unavailable`] is worth a wait.
    choice: Shared<Result<Arc<Keyspace>>>,
}

impl Servers {
    pub(super) fn new(
        addresses: &[impl AsRef<str>],
        path: &str,
        config: &Config,
    ) -> Result<Self, StartError> {
        let addresses: Vec<_> = addresses.iter().map(|it| it.as_ref().to_owned()).collect();
        if addresses.is_empty() {
            return Err(StartError::NoServer);
        }
        if let Some(bad) = addresses.iter().find(|address| !is_address(address)) {
            return Err(StartError::Address(bad.clone()));
        }
        check_path(path).map_err(StartError::Path)?;
        config.validate().map_err(StartError::Config)?;
        config.credentials()?;
        Ok(Self {
            choice: Shared::new(Err(nobody_yet(&addresses))),
            addresses,
            path: if path.is_empty() { DEFAULT_PATH } else { path }.to_owned(),
            config: config.clone(),
        })
    }

    pub(super) async fn keyspace(&self) -> Result<Arc<Keyspace>> {
        let settled = |choice: &Result<Arc<Keyspace>>| match choice {
            Ok(space) if space.zk.given_up.is_stopped() => None,
            Err(MetadataError::Unavailable(_)) => None,
            other => Some(other.clone()),
        };
        let chosen = timeout(REMOTE_TIME_OUT, self.choice.wait_for(settled)).await;
        chosen.unwrap_or_else(|_| self.choice.read(Clone::clone))
    }

    /// A task of its own, so that no caller's time-out cuts a greeting short.
    pub(super) async fn stay_connected(self: Arc<Self>) {
        let mut known = None;
        loop {
            let space = Arc::new(self.choose(known).await);
            known = Some(space.index.top);
            let given_up = space.zk.given_up.wait();
            self.choice.update(|choice| *choice = Ok(space));
            given_up.await;
            let nobody = Err(nobody_yet(&self.addresses));
            self.choice.update(|choice| *choice = nobody);
        }
    }

    /// Greets each server again and again, so that a frozen one holds up no other, and takes the
    /// first that is fit.
    async fn choose(&self, known: Option<Id>) -> Keyspace {
        let mut greetings = FuturesUnordered::new();
        let mut reasons = Vec::new();
        for (server, address) in self.addresses.iter().enumerate() {
            greetings.push(self.greet(server, known, Duration::ZERO));
            reasons.push(blame(address, SILENT));
        }
        let mut is_final = vec![false; reasons.len()];
        loop {
            let (server, greeting) = greetings.next().await.expect("each is renewed");
            let reason;
            (reason, is_final[server]) = match greeting {
                Ok(space) => return space,
                Err(Unfit::ForNow(reason)) => (reason, false),
                Err(Unfit::Denied(reason)) => (reason, known.is_none()),
                Err(Unfit::ForGood(reason)) => (reason, true),
            };
            reasons[server] = blame(&self.addresses[server], &reason);
            let error = match is_final.contains(&false) {
                true => MetadataError::Unavailable(reasons.join("; ")),
                false => MetadataError::Failed(reasons.join("; ")),
            };
            self.choice.update(|choice| *choice = Err(error));
            let pause = match is_final[server] {
                true => REFUSAL_PAUSE,
                false => FAILURE_PAUSE,
            };
            greetings.push(self.greet(server, known, pause));
        }
    }

    async fn greet(
        &self,
        server: usize,
        known: Option<Id>,
        after: Duration,
    ) -> (usize, Result<Keyspace, Unfit>) {
        sleep(after).await;
        let opening = opening::open(&self.addresses[server], &self.path, &self.config, known);
        let opened = timeout(GREETING_TIME_OUT, opening).await;
        let opened = opened.unwrap_or_else(|_| Err(Unfit::ForNow(SILENT.to_owned())));
        (server, opened.map(|(zk, top)| Keyspace::new(zk, top)))
    }
}

fn nobody_yet(addresses: &[String]) -> MetadataError {
    MetadataError::Unavailable(blame(&addresses.join(","), SILENT))
}

/// The client would read a comma as a list, a slash as a path, and assume a port.
fn is_address(address: &str) -> bool {
    address.rsplit_once(':').is_some_and(|(host, port)| {
        let plain = !host.is_empty() && !host.contains([',', '/', '@', ' ']);
        plain && port.parse::<std::num::NonZeroU16>().is_ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_one_host_and_its_port() {
        assert!(["zk1:2181", "[::1]:2181"].into_iter().all(is_address));
        for address in [
            "zk1",
            ":1",
            "a:0",
            "a:1,b:1",
            "a:1/b",
            "tcp://a:1",
            "me@a:1",
        ] {
            assert!(!is_address(address), "{address}");
        }
    }
}
