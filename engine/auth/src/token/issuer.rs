//! Following the key set at an issuer's URL, on a thread of its own.
//!
//! A token whose key is unknown waits for the next fetch. So it is never refused on the word of a set
//! that is older than itself, and no number of such tokens makes the fetches come faster.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::channel::oneshot;
use geminga_netproto::tls::{ClientFiles, Connector};
use jsonwebtoken::Algorithm;
use ureq::Agent;
use ureq::http::{StatusCode, Uri};

use super::jwks;
use super::key::{HMAC, Key};
use crate::reload::{self, Current};
use crate::{Config, Refusal};

const FETCH_TIME_MAX: Duration = Duration::from_secs(5);
const SET_BYTES_MAX: u64 = 1 << 20;

/// The least time between fetches. A connection has 5 s to renew its credentials.
const REST: Duration = Duration::from_secs(2);

/// After a failure, if no token asks sooner.
const RETRY: Duration = Duration::from_secs(30);

/// Enough for every client of a broker to arrive with a new key at once.
const WAITING_MAX: usize = 16_384;

/// Is told whether the fetch succeeded.
type Waiter = oneshot::Sender<bool>;

pub(super) struct Issuer {
    keys: Arc<Current<Vec<Key>>>,
    waiters: SyncSender<Waiter>,
}

impl Issuer {
    /// Does not wait for the first fetch: a server must be able to start while its issuer is down.
    pub fn follow(url: &str, config: &Config, keys: Arc<Current<Vec<Key>>>) -> Result<Self> {
        let fetcher = Fetcher::new(url, config, keys.clone())?;
        let (waiters, waiting) = mpsc::sync_channel(WAITING_MAX);
        reload::spawn("auth-jwks", move || fetcher.run(&waiting))?;
        Ok(Self { keys, waiters })
    }

    /// Whether a newer set could have the key of a token that the present ones refuse.
    pub fn may_have_news(&self, algorithm: Algorithm, key_id: Option<&str>) -> bool {
        let is_known = |id| {
            self.keys
                .get()
                .iter()
                .any(|it| it.id.as_deref() == Some(id))
        };
        !HMAC.contains(&algorithm) && !key_id.is_some_and(is_known)
    }

    pub async fn fetch(&self) -> Result<(), Refusal> {
        let (waiter, outcome) = oneshot::channel();
        // If there is no room the waiter is dropped, which reads as a failure.
        drop(self.waiters.try_send(waiter));
        match outcome.await {
            Ok(true) => Ok(()),
            _ => Err(Refusal::KeysUnavailable),
        }
    }
}

struct Fetcher {
    agent: Agent,
    url: Uri,
    /// The URL without its query, which may hold a secret.
    name: String,
    refresh: Duration,
    keys: Arc<Current<Vec<Key>>>,
    /// What `keys` were made from.
    content: Option<Vec<u8>>,
    /// The failure that was last logged, while it lasts.
    trouble: Option<String>,
}

impl Fetcher {
    fn new(url: &str, config: &Config, keys: Arc<Current<Vec<Key>>>) -> Result<Self> {
        const FORM: &str = "auth.token_jwks must be a file's path, or an https:// or http:// URL \
                            without a user or password";
        let url: Uri = url.parse().ok().context(FORM)?;
        let (scheme, authority) = url.scheme_str().zip(url.authority()).context(FORM)?;
        ensure!(matches!(scheme, "https" | "http"), FORM);
        ensure!(!authority.as_str().contains('@'), FORM);
        let name = format!("{scheme}://{authority}{}", url.path());
        if scheme == "http" && !is_loopback(authority.host()) {
            tracing::warn!("{name} is not https: whoever can alter its answer can sign any token");
        }
        let files = ClientFiles {
            ca: config.token_jwks_ca_file.clone(),
            identity: None,
        };
        let tls = (scheme == "https").then(|| Connector::load(&files));
        let tls = tls.transpose().context("cannot use auth.token_jwks")?;
        let limits = Agent::config_builder().timeout_global(Some(FETCH_TIME_MAX));
        Ok(Self {
            agent: geminga_remote::agent(limits.max_idle_connections(0), tls),
            url,
            name,
            refresh: Duration::from_secs(config.token_jwks_refresh_seconds.get().into()),
            keys,
            content: None,
            trouble: None,
        })
    }

    fn run(mut self, waiting: &Receiver<Waiter>) {
        // Those who come during the first fetch are as old as the server, and so are served by it.
        let mut is_good = self.update();
        answer(waiting.try_iter().take(WAITING_MAX).collect(), is_good);
        loop {
            std::thread::sleep(REST);
            let due = if is_good {
                self.refresh
            } else {
                self.refresh.min(RETRY)
            };
            let first = match waiting.recv_timeout(due.saturating_sub(REST)) {
                Err(RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            let rest = waiting.try_iter().take(WAITING_MAX);
            let waiters: Vec<_> = first.into_iter().chain(rest).collect();
            is_good = self.update();
            answer(waiters, is_good);
        }
    }

    /// Whether the keys are now the issuer's.
    fn update(&mut self) -> bool {
        let trouble = self.fetch().err().map(|error| format!("{error:#}"));
        match &trouble {
            _ if trouble == self.trouble => {}
            Some(cause) => tracing::warn!(
                "cannot fetch auth.token_jwks from {}, so its last good keys stay: {cause}",
                self.name
            ),
            None => tracing::info!("auth.token_jwks can be fetched again"),
        }
        self.trouble = trouble;
        self.trouble.is_none()
    }

    fn fetch(&mut self) -> Result<()> {
        let answer = self.agent.get(&self.url).call()?;
        let status = answer.status();
        ensure!(status == StatusCode::OK, "it answered {status}");
        let body = answer.into_body().into_with_config();
        let content = body.limit(SET_BYTES_MAX).read_to_vec()?;
        if self.content.as_ref() != Some(&content) {
            self.keys.replace(jwks::parse(&content)?);
            self.content = Some(content);
        }
        Ok(())
    }
}

fn answer(waiters: Vec<Waiter>, is_good: bool) {
    for waiter in waiters {
        // Its client may have left.
        waiter.send(is_good).ok();
    }
}

fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse();
    host == "localhost" || address.is_ok_and(|it: IpAddr| it.is_loopback())
}
