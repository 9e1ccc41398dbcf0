//! Finding a server of the ensemble that serves, whenever the last one has been given up.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::Mutex;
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

/// For one server to make a session and show the store. A frozen one holds up the next round of
/// greetings for this long, which must stay well within the grace that leases get.
const GREETING_TIME_OUT: Duration = Duration::from_secs(3);

pub(super) struct Servers {
    addresses: Vec<String>,
    path: String,
    config: Config,
    choice: Mutex<Option<Arc<Keyspace>>>,
    /// Why the last search found nobody.
    complaints: Shared<String>,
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
            complaints: Shared::new(blame(&addresses.join(","), SILENT)),
            addresses,
            path: if path.is_empty() { DEFAULT_PATH } else { path }.to_owned(),
            config: config.clone(),
            choice: Mutex::new(None),
        })
    }

    pub(super) async fn keyspace(&self) -> Result<Arc<Keyspace>> {
        let nobody = |_| {
            Err(MetadataError::Unavailable(
                self.complaints.read(Clone::clone),
            ))
        };
        let chosen = timeout(REMOTE_TIME_OUT, self.choose()).await;
        chosen.unwrap_or_else(nobody)
    }

    /// Greets all servers at once, since a frozen one would use up the time, and takes the first
    /// that is fit.
    async fn choose(&self) -> Result<Arc<Keyspace>> {
        let mut choice = self.choice.lock().await;
        let known = match &*choice {
            Some(space) if !space.zk.given_up.is_stopped() => return Ok(space.clone()),
            other => other.as_ref().map(|space| space.index.top),
        };
        loop {
            let mut greetings = FuturesUnordered::new();
            for address in &self.addresses {
                greetings.push(self.greet(address, known));
            }
            let (mut reasons, mut hope) = (Vec::new(), false);
            while let Some(greeting) = greetings.next().await {
                match greeting {
                    Ok(space) => return Ok(choice.insert(Arc::new(space)).clone()),
                    Err((reason, may_pass)) => {
                        reasons.push(reason);
                        hope |= may_pass;
                    }
                }
            }
            let reasons = reasons.join("; ");
            if !hope {
                return Err(MetadataError::Failed(reasons));
            }
            self.complaints.update(|complaints| *complaints = reasons);
            sleep(FAILURE_PAUSE).await;
        }
    }

    /// A failure comes with whether asking again may help.
    async fn greet(&self, address: &str, known: Option<Id>) -> Result<Keyspace, (String, bool)> {
        let opening = opening::open(address, &self.path, &self.config, known);
        let (reason, may_pass) = match timeout(GREETING_TIME_OUT, opening).await {
            Ok(Ok((connection, top))) => return Ok(Keyspace::new(connection, top)),
            Ok(Err(Unfit::ForNow(reason))) => (reason, true),
            Ok(Err(Unfit::Denied(reason))) => (reason, known.is_some()),
            Ok(Err(Unfit::ForGood(reason))) => (reason, false),
            Err(_) => (SILENT.to_owned(), true),
        };
        Err((blame(address, &reason), may_pass))
    }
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
