//! Asks where a topic is, and how many partitions it has.

use std::time::Duration;

use geminga_shard::time;

use super::address::Scheme;
use super::{Client, ClientError, ServerError, address};
use crate::pulsar::Command;
use crate::pulsar::proto::command_lookup_topic_response::LookupType;
use crate::pulsar::proto::command_partitioned_topic_metadata_response::LookupType as MetadataType;
use crate::pulsar::proto::{
    CommandLookupTopic, CommandLookupTopicResponse, CommandPartitionedTopicMetadata,
};

/// As in the stock clients.
const REDIRECTS_MAX: usize = 20;

/// Far above any real topic; it bounds what one reply can make the client allocate.
const PARTITIONS_MAX: u32 = 1 << 20;

const RETRY_DELAY_MIN: Duration = Duration::from_millis(10);
const RETRY_DELAY_MAX: Duration = Duration::from_secs(1);

/// The way to a broker. Both addresses are `host:port`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub dial: String,
    /// The label to give in CONNECT, if the broker is reached through another address.
    pub logical: Option<String>,
}

impl Route {
    fn direct(dial: String) -> Self {
        Self {
            dial,
            logical: None,
        }
    }
}

impl Client {
    /// The number of partitions, or 0 for a plain topic.
    pub async fn partitions(&self, topic: &str) -> Result<u32, ClientError> {
        self.until_ready(async || {
            let connection = self.connection(Route::direct(self.0.service.clone()));
            let reply = connection.request(|request_id| CommandPartitionedTopicMetadata {
                topic: topic.to_owned(),
                request_id,
                ..Default::default()
            });
            match reply.await? {
                Command::PartitionMetadataResponse(reply) => match reply.partitions() {
                    _ if reply.response() == MetadataType::Failed => {
                        Err(ClientError::refused(reply.error(), reply.message()))
                    }
                    count @ ..=PARTITIONS_MAX => Ok(count),
                    count => Err(ClientError::Protocol(format!(
                        "it claims {count} partitions"
                    ))),
                },
                other => Err(ClientError::unexpected(&other)),
            }
        })
        .await
    }

    /// The names to produce to and subscribe to: each partition's, or just the plain topic's.
    pub async fn partition_topics(&self, topic: &str) -> Result<Vec<String>, ClientError> {
        Ok(match self.partitions(topic).await? {
            0 => vec![topic.to_owned()],
            count => (0..count)
                .map(|index| format!("{topic}-partition-{index}"))
                .collect(),
        })
    }

    /// Finds the topic's owner, following redirects.
    pub async fn lookup(&self, topic: &str) -> Result<Route, ClientError> {
        let mut route = Route::direct(self.0.service.clone());
        let mut authoritative = false;
        for _ in 0..=REDIRECTS_MAX {
            let connection = self.connection(route);
            let reply = connection.request(|request_id| CommandLookupTopic {
                topic: topic.to_owned(),
                request_id,
                authoritative: Some(authoritative),
                ..Default::default()
            });
            let reply = match reply.await? {
                Command::LookupTopicResponse(reply) => reply,
                other => return Err(ClientError::unexpected(&other)),
            };
            if reply.response.is_none() || reply.response() == LookupType::Failed {
                return Err(ClientError::refused(reply.error(), reply.message()));
            }
            let named = self.broker_in(&reply)?;
            route = if reply.proxy_through_service_url() {
                let steered = self.0.config.follow_steering && named != self.0.service;
                Route {
                    dial: self.0.service.clone(),
                    logical: steered.then_some(named),
                }
            } else {
                Route::direct(named)
            };
            if reply.response() == LookupType::Connect {
                return Ok(route);
            }
            authoritative = reply.authoritative();
        }
        Err(ClientError::Protocol(format!(
            "a lookup was redirected over {REDIRECTS_MAX} times"
        )))
    }

    /// A client that began with TLS never goes on without it.
    fn broker_in(&self, reply: &CommandLookupTopicResponse) -> Result<String, ClientError> {
        let (wanted, url) = match self.0.config.tls {
            Some(_) => (Scheme::Tls, reply.broker_service_url_tls()),
            None => (Scheme::Plain, reply.broker_service_url()),
        };
        match (!url.is_empty())
            .then(|| address::from_url(url))
            .transpose()?
        {
            Some((scheme, address)) if scheme == wanted => Ok(address),
            _ => Err(ClientError::Protocol(match wanted {
                Scheme::Tls => "its lookup names no port with TLS".into(),
                Scheme::Plain => "its lookup names no port without TLS".into(),
            })),
        }
    }

    /// Repeats `attempt`, within the operation time-out, while the broker says that it is loading
    /// or moving the topic. A refused request has had no effect, so this is safe.
    pub(super) async fn until_ready<T>(
        &self,
        attempt: impl AsyncFn() -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        let deadline = time::now() + self.0.config.operation_timeout;
        let mut delay = RETRY_DELAY_MIN;
        loop {
            let result = attempt().await;
            let code = result.as_ref().err().and_then(ClientError::code);
            if code != Some(ServerError::ServiceNotReady) || time::now() + delay > deadline {
                return result;
            }
            time::sleep(delay).await;
            delay = RETRY_DELAY_MAX.min(2 * delay);
        }
    }
}
