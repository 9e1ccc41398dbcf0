//! Finding a fit member of the etcd cluster, and giving it up when it fails.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tonic::codegen::http::uri::Authority;
use tonic::transport::Endpoint;
use tonic::{Code, Status};

use super::member::{self, Member};
use super::{Config, StartError, quota};
use crate::MetadataError;
use crate::metadata::{FAILURE_PAUSE, REMOTE_TIME_OUT};

/// Earlier releases can serve a stale linearizable read after a pause.
const OLDEST: [u64; 3] = [3, 6, 9];

/// For one member to accept a connection and say what it is.
const GREETING_TIME_OUT: Duration = Duration::from_secs(2);

const SILENT: &str = "it does not answer";

/// The others' head start over the member that failed last.
const HANDICAP: Duration = Duration::from_millis(200);

/// How long requests that are under way may still take once their member is given up.
const LAST_CHANCE: Duration = Duration::from_secs(1);

enum Unfit {
    ForNow(String),
    ForGood(String),
}

pub(super) struct Members {
    endpoints: Vec<(String, Endpoint)>,
    config: Arc<Config>,
    /// The id of the first cluster that answered.
    cluster: OnceLock<u64>,
    choice: Mutex<Option<Member>>,
    /// Why the last search found nobody.
    complaints: std::sync::Mutex<String>,
}

impl Members {
    pub(super) fn new(addresses: &[impl AsRef<str>], config: &Config) -> Result<Self, StartError> {
        if addresses.is_empty() {
            return Err(StartError::NoMember);
        }
        config.check()?;
        let scheme = config.ca_file.as_ref().map_or("http", |_| "https");
        let endpoints = addresses.iter().map(AsRef::as_ref).map(|address| {
            let endpoint =
                endpoint(scheme, address).ok_or_else(|| StartError::Address(address.to_owned()));
            endpoint.map(|endpoint| (address.to_owned(), endpoint))
        });
        Ok(Self {
            endpoints: endpoints.collect::<Result<_, _>>()?,
            config: Arc::new(config.clone()),
            cluster: OnceLock::new(),
            choice: Mutex::new(None),
            complaints: std::sync::Mutex::default(),
        })
    }

    /// Waits for a member, then gives it `limit` to answer `call`.
    pub(super) async fn call<T, F: Future<Output = Result<T, Status>>>(
        &self,
        limit: Duration,
        call: impl FnOnce(Member) -> F,
    ) -> Result<T, MetadataError> {
        let Ok(member) = timeout(REMOTE_TIME_OUT, self.choose()).await else {
            return Err(MetadataError::Unavailable(self.complaints().clone()));
        };
        let member = member?;
        let abandoned = member.given_up.wait().then(|()| sleep(LAST_CHANCE));
        let status = tokio::select! {
            biased;
            answer = call(member.clone()) => match answer {
                Ok(answer) => return Ok(answer),
                Err(status) => status,
            },
            _ = timeout(limit, abandoned) => Status::deadline_exceeded(SILENT),
        };
        let mut reason = self.blame(member.index, &member::reason(&status));
        match status.code() {
            Code::InvalidArgument => return Err(MetadataError::Invalid(reason)),
            Code::PermissionDenied | Code::DataLoss => {
                return Err(MetadataError::Failed(reason));
            }
            // The cluster is full or busy, and every member would say so.
            Code::ResourceExhausted if status.message().contains("space") => {
                reason = format!("{reason}; {}, then disarm its alarm", quota::REMEDY);
            }
            Code::ResourceExhausted => {}
            _ => member.given_up.stop(),
        }
        sleep(FAILURE_PAUSE).await;
        Err(MetadataError::Unavailable(reason))
    }

    /// Greets all members at once, since a frozen one would use up the time, and takes the first
    /// that is fit.
    async fn choose(&self) -> Result<Member, MetadataError> {
        let mut choice = self.choice.lock().await;
        let failed = match &*choice {
            Some(member) if !member.given_up.is_stopped() => return Ok(member.clone()),
            other => other.as_ref().map(|member| member.index),
        };
        loop {
            let greet = |index| self.greet_in_time(index, failed == Some(index));
            let mut greetings: FuturesUnordered<_> = (0..self.endpoints.len()).map(greet).collect();
            let (mut reasons, mut hope) = (Vec::new(), false);
            while let Some((index, greeting)) = greetings.next().await {
                hope |= matches!(greeting, Err(Unfit::ForNow(_)));
                match greeting {
                    Ok(member) => return Ok(choice.insert(member).clone()),
                    Err(Unfit::ForNow(reason) | Unfit::ForGood(reason)) => {
                        reasons.push(self.blame(index, &reason));
                    }
                }
            }
            if !hope {
                return Err(MetadataError::Failed(reasons.join("; ")));
            }
            *self.complaints() = reasons.join("; ");
            sleep(FAILURE_PAUSE).await;
        }
    }

    async fn greet_in_time(
        &self,
        index: usize,
        failed_last: bool,
    ) -> (usize, Result<Member, Unfit>) {
        if failed_last {
            sleep(HANDICAP).await;
        }
        let greeting = timeout(GREETING_TIME_OUT, self.greet(index)).await;
        let silent = |_| Err(Unfit::ForNow(SILENT.to_owned()));
        (index, greeting.unwrap_or_else(silent))
    }

    async fn greet(&self, index: usize) -> Result<Member, Unfit> {
        let unfit = |status: Status| match status.code() {
            // Later, a password may be in the middle of its change.
            Code::Unauthenticated | Code::PermissionDenied if self.cluster.get().is_none() => {
                Unfit::ForGood(member::reason(&status))
            }
            _ => Unfit::ForNow(member::reason(&status)),
        };
        let endpoint = self.endpoints[index].1.clone();
        let connecting = Member::connect(index, endpoint, self.config.clone());
        let member = connecting.await.map_err(unfit)?;
        let status = member.clone().status().await.map_err(unfit)?;
        if !is_recent(&status.version) {
            let [major, minor, patch] = OLDEST;
            return Err(Unfit::ForGood(format!(
                "it is version {}, which can serve stale reads: upgrade to \
                 {major}.{minor}.{patch} or later",
                status.version
            )));
        }
        let cluster = status.header.unwrap_or_default().cluster;
        if *self.cluster.get_or_init(|| cluster) != cluster {
            let reason = "it belongs to another etcd cluster than the one used so far";
            return Err(Unfit::ForGood(reason.to_owned()));
        }
        Ok(member)
    }

    fn blame(&self, index: usize, reason: &str) -> String {
        format!("etcd at {}: {reason}", self.endpoints[index].0)
    }

    fn complaints(&self) -> std::sync::MutexGuard<'_, String> {
        self.complaints
            .lock()
            .expect("no holder of the lock panics")
    }
}

fn endpoint(scheme: &str, address: &str) -> Option<Endpoint> {
    let authority: Authority = address.parse().ok()?;
    authority.port_u16()?;
    if authority.host().is_empty() || address.contains('@') {
        return None;
    }
    Endpoint::from_shared(format!("{scheme}://{address}")).ok()
}

/// A pre-release comes before the release of its number.
fn is_recent(version: &str) -> bool {
    let release = version.split('-').next().unwrap_or_default();
    let numbers: Result<Vec<u64>, _> = release.split('.').map(str::parse).collect();
    numbers.is_ok_and(|numbers| (&numbers[..], release == version) >= (&OLDEST[..], true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_as_numbers() {
        for version in ["3.6.9", "3.6.10", "3.7.0-rc.0", "3.10.0", "4.0.0"] {
            assert!(is_recent(version), "{version}");
        }
        for version in ["3.6.8", "3.6.9-rc.1", "3.5.30", "3.6", "", "new"] {
            assert!(!is_recent(version), "{version}");
        }
    }

    #[test]
    fn an_address_is_a_host_and_a_port() {
        for address in ["localhost:2379", "127.0.0.1:1", "[::1]:2379"] {
            assert!(endpoint("http", address).is_some(), "{address}");
        }
        for address in [
            "",
            "a",
            ":1",
            "a:70000",
            "http://a:1",
            "a:1/b",
            "me@a:1",
            "a b:1",
        ] {
            assert!(endpoint("http", address).is_none(), "{address}");
        }
    }
}
