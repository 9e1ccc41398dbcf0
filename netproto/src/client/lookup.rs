//! Asks which topics there are, where one is, and how many partitions it has.

use std::time::Duration;

use geminga_shard::time;

use super::{Client, ClientError, ServerError, Transport, address};
use crate::pulsar::Command;
use crate::pulsar::proto::command_get_topics_of_namespace::Mode;
use crate::pulsar::proto::command_lookup_topic_response::LookupType;
use crate::pulsar::proto::command_partitioned_topic_metadata_response::LookupType as MetadataType;
use crate::pulsar::proto::{
    CommandGetTopicsOfNamespace, CommandLookupTopic, CommandLookupTopicResponse,
    CommandPartitionedTopicMetadata,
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
        self.ask_partitions(topic, None).await
    }

    /// Likewise, but a topic that is missing is `None`, and is not created for the asking.
    pub async fn partitions_if_exists(&self, topic: &str) -> Result<Option<u32>, ClientError> {
        match self.ask_partitions(topic, Some(false)).await {
            Err(error) if error.code() == Some(ServerError::TopicNotFound) => Ok(None),
            other => other.map(Some),
        }
    }

    async fn ask_partitions(&self, topic: &str, creates: Option<bool>) -> Result<u32, ClientError> {
        let ask = async |service: &str| {
            let connection = self.connection(Route::direct(service.to_owned()));
            let reply = connection.request(|request_id| CommandPartitionedTopicMetadata {
                topic: topic.to_owned(),
                request_id,
                metadata_auto_creation_enabled: creates,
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
        };
        self.until_ready(async || self.through_any_service(&ask).await)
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

    /// The full names of the plain topics and partitions in `tenant/namespace`, of either domain,
    /// that match a regular expression. `None` if the broker cannot use it.
    pub async fn topics_matching(
        &self,
        namespace: &str,
        pattern: &str,
    ) -> Result<Option<Vec<String>>, ClientError> {
        let ask = async |service: &str| {
            let connection = self.connection(Route::direct(service.to_owned()));
            let reply = connection.request(|request_id| CommandGetTopicsOfNamespace {
                request_id,
                namespace: namespace.to_owned(),
                mode: Some(Mode::All.into()),
                topics_pattern: Some(pattern.to_owned()),
                ..Default::default()
            });
            match reply.await? {
                Command::GetTopicsOfNamespaceResponse(reply) => {
                    Ok(reply.filtered().then_some(reply.topics))
                }
                other => Err(ClientError::unexpected(&other)),
            }
        };
        self.until_ready(async || self.through_any_service(&ask).await)
            .await
    }

    /// Finds the topic's owner, following redirects.
    pub async fn lookup(&self, topic: &str) -> Result<Route, ClientError> {
        (self.through_any_service(async |service: &str| self.look_up_at(service, topic).await))
            .await
    }

    /// Tries the URL's hosts in turn while they cannot be reached, and starts next time with the one
    /// that could.
    async fn through_any_service<T>(
        &self,
        attempt: impl AsyncFn(&str) -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        use ClientError::{Connect, Disconnected, TimedOut, Tls};
        let (services, first) = (&self.0.services, self.0.service_index.get());
        let mut index = first;
        loop {
            let result = attempt(&services[index]).await;
            let Err(Connect { .. } | Tls { .. } | Disconnected { .. } | TimedOut { .. }) = result
            else {
                self.0.service_index.set(index);
                return result;
            };
            index = (index + 1) % services.len();
            if index == first {
                return result;
            }
        }
    }

    async fn look_up_at(&self, service: &str, topic: &str) -> Result<Route, ClientError> {
        let mut route = Route::direct(service.to_owned());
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
                let steered = self.0.config.follow_steering && named != service;
                Route {
                    dial: service.to_owned(),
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

    /// A client that began with TLS never goes on without it. QUIC has the numbers of TLS's ports.
    fn broker_in(&self, reply: &CommandLookupTopicResponse) -> Result<String, ClientError> {
        let (wanted, url, kind) = match self.0.config.tls {
            Some(_) => (Transport::Tls, reply.broker_service_url_tls(), "with"),
            None => (Transport::Tcp, reply.broker_service_url(), "without"),
        };
        // Pulsar's proxy names a broker as it reaches that itself, which is then only a label.
        let fits = |transport| transport == wanted || reply.proxy_through_service_url();
        match (!url.is_empty())
            .then(|| address::from_url(url))
            .transpose()?
        {
            Some((transport, mut addresses)) if fits(transport) => Ok(addresses.swap_remove(0)),
            _ => Err(ClientError::Protocol(format!(
                "its lookup names no port {kind} TLS"
            ))),
        }
    }

    /// Repeats `attempt`, within the operation time-out, while the broker says that it is loading
    /// or moving the topic or coordinator, or has too many lookups. A refused request has had no
    /// effect, so this is safe.
    pub(super) async fn until_ready<T>(
        &self,
        attempt: impl AsyncFn() -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        let deadline = time::now() + self.0.config.operation_timeout;
        let mut delay = RETRY_DELAY_MIN;
        loop {
            let result = attempt().await;
            let code = result.as_ref().err().and_then(ClientError::code);
            let is_passing = matches!(
                code,
                Some(
                    ServerError::ServiceNotReady
                        | ServerError::TooManyRequests
                        | ServerError::TransactionCoordinatorNotFound
                )
            );
            if !is_passing || time::now() + delay > deadline {
                return result;
            }
            time::sleep(delay).await;
            delay = RETRY_DELAY_MAX.min(2 * delay);
        }
    }
}
