//! The proxy's connections to the brokers' HTTP ports, a few of which are kept for the next request.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::BoxError;
use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use geminga_broker::Member;
use geminga_netproto::peer::{Credentials, HANDSHAKE_TIME_MAX};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use tokio::time::timeout;

use crate::Shared;

/// Each has one of a broker's seats.
const IDLE_MAX: usize = 32;

/// A broker closes a connection that is idle for 30 s or 60 s old, and must not do so under a request.
const REUSE_AGE_MAX: Duration = Duration::from_secs(20);

/// Until an answer begins. A broker gives up on a client's connection after as long.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(60);

pub(super) enum Unanswered {
    NotSent,
    Lost,
}

struct Connection {
    address: Arc<str>,
    sender: SendRequest<Body>,
    opened: Instant,
}

#[derive(Clone)]
pub(super) struct Connections {
    shared: Arc<Shared>,
    idle: Arc<Mutex<Vec<Connection>>>,
}

impl Connections {
    pub fn new(shared: Arc<Shared>) -> Self {
        let idle = Arc::default();
        Self { shared, idle }
    }

    pub async fn ask(
        &self,
        member: &Member,
        request: impl Fn() -> Request,
    ) -> Result<Response<Incoming>, Unanswered> {
        loop {
            let kept = self.take_idle(member);
            let is_fresh = kept.is_none();
            let mut connection = match kept {
                Some(kept) => kept,
                None => self.open(member).await.ok_or(Unanswered::NotSent)?,
            };
            let answer = connection.sender.try_send_request(request());
            let (outcome, cause) = match timeout(ANSWER_TIME_MAX, answer).await {
                Ok(Ok(answer)) => {
                    self.keep(connection);
                    return Ok(answer);
                }
                Ok(Err(mut error)) => match error.take_message() {
                    Some(_) if !is_fresh => continue,
                    Some(_) => (Unanswered::NotSent, error.into_error().to_string()),
                    None => (Unanswered::Lost, error.into_error().to_string()),
                },
                Err(_) => (Unanswered::Lost, "it did not answer in time".into()),
            };
            self.shared.brokers.blame(member, cause);
            return Err(outcome);
        }
    }

    fn take_idle(&self, member: &Member) -> Option<Connection> {
        let mut idle = self.idle.lock().expect("a panic ends the process");
        idle.retain(|it| it.opened.elapsed() < REUSE_AGE_MAX && it.sender.is_ready());
        let index = idle
            .iter()
            .rposition(|it| it.address == member.http_address)?;
        Some(idle.remove(index))
    }

    /// Once its answer has been read to the end, which a stop waits for.
    fn keep(&self, mut connection: Connection) {
        let (idle, busy) = (self.idle.clone(), self.shared.requests.charge(1));
        tokio::spawn(async move {
            if connection.sender.ready().await.is_ok() {
                let mut idle = idle.lock().expect("a panic ends the process");
                if idle.len() == IDLE_MAX {
                    idle.remove(0);
                }
                idle.push(connection);
            }
            drop(busy);
        });
    }

    async fn open(&self, member: &Member) -> Option<Connection> {
        let credentials = self.shared.options.transport.credentials();
        let dial = async {
            let dial = geminga_admin::dial(member, credentials.map(Credentials::proxy_connector));
            Ok::<_, BoxError>(Connection {
                sender: timeout(HANDSHAKE_TIME_MAX, dial).await??,
                address: member.http_address.clone(),
                opened: Instant::now(),
            })
        };
        self.shared.brokers.dial(member, dial).await
    }
}
