//! Lookups, and steering. A cluster redirects to the owner, which names its shard's own port. On a
//! lone broker each shard has a logical address that clients reach through the one
//! real port, and then name in CONNECT. So has each shard of a cluster, for a proxy's clients.

use geminga_netproto::pulsar::proto::{
    CommandLookupTopic, CommandLookupTopicResponse, CommandPartitionedTopicMetadata,
    CommandPartitionedTopicMetadataResponse, command_lookup_topic_response as lookup,
    command_partitioned_topic_metadata_response as metadata,
};
use geminga_netproto::tls::{Ports, Scheme};

use super::session::Session;
use crate::permission::{Action, Need};
use crate::transaction::{COORDINATORS, coordinators_topic};
use crate::{BrokerError, Cluster, Label, Owner, TopicName};

/// Which ports a proxy has open is not known here.
const PROXY_PORTS: Ports = Ports {
    first: 6650,
    tls: Some(6651),
};

/// A logical address is never dialled, so Pulsar's usual numbers stand for the ports that are open.
fn logical_ports(real: Ports) -> Ports {
    Ports {
        first: real.get(Scheme::Plain).map_or(6651, |_| 6650),
        tls: real.tls.map(|_| 6651),
    }
}

pub(super) async fn look_up(
    session: &Session,
    request: &CommandLookupTopic,
) -> CommandLookupTopicResponse {
    let response = match find(session, request).await {
        Ok(response) => response,
        Err(error) => CommandLookupTopicResponse {
            response: Some(lookup::LookupType::Failed.into()),
            error: Some(error.code().into()),
            message: Some(error.to_string()),
            ..Default::default()
        },
    };
    CommandLookupTopicResponse {
        request_id: request.request_id,
        ..response
    }
}

async fn find(
    session: &Session,
    request: &CommandLookupTopic,
) -> Result<CommandLookupTopicResponse, BrokerError> {
    if !request.advertised_listener_name().is_empty() {
        return Err(BrokerError::Unsupported("named listeners"));
    }
    let (broker, topic) = (&session.broker, TopicName::parse(&request.topic)?);
    (session.authorize(|| Need::Topic(topic.clone(), Action::LookUp))).await?;
    let is_proxied = session.outbox.client.is_proxied;
    let steered = is_proxied || broker.topics.ownership.is_none();
    let (handle, owner) = (
        &broker.handle,
        broker
            .topics
            .find_owner(&topic, request.authoritative())
            .await?,
    );
    let (kind, host, ports) = match owner {
        Owner::Elsewhere(member) if is_proxied => (
            lookup::LookupType::Connect,
            Label::new(Some(&member), member.shard_of(topic.slot())).host(),
            PROXY_PORTS,
        ),
        Owner::Here if is_proxied => {
            let own = handle.identity().cluster.as_ref().map(Cluster::own);
            let label = Label::new(own, handle.owner(&topic));
            (lookup::LookupType::Connect, label.host(), PROXY_PORTS)
        }
        Owner::Elsewhere(member) => (
            lookup::LookupType::Redirect,
            member.host().to_owned(),
            member.ports(),
        ),
        Owner::Here if steered => (
            lookup::LookupType::Connect,
            Label::new(None, handle.owner(&topic)).host(),
            logical_ports(handle.identity().ports()),
        ),
        Owner::Here => {
            let own = handle
                .identity()
                .advertise
                .clone()
                .zip(handle.shard_ports(&topic));
            let (host, ports) = own.ok_or(BrokerError::NotReady("The broker is starting"))?;
            (lookup::LookupType::Connect, host, ports)
        }
    };
    Ok(CommandLookupTopicResponse {
        response: Some(kind.into()),
        broker_service_url: ports.pulsar_url(Scheme::Plain, &host),
        broker_service_url_tls: ports.pulsar_url(Scheme::Tls, &host),
        authoritative: Some(true),
        proxy_through_service_url: Some(steered),
        ..Default::default()
    })
}

pub(super) async fn partitions(
    session: &Session,
    request: &CommandPartitionedTopicMetadata,
) -> CommandPartitionedTopicMetadataResponse {
    let partitions = async {
        let topic = TopicName::parse(&request.topic)?;
        (session.authorize(|| Need::Topic(topic.clone(), Action::LookUp))).await?;
        // It would drop the reason for a refusal here, and gives that of a coordinator's.
        if session.outbox.client.is_go() && topic == coordinators_topic() {
            return Ok(COORDINATORS);
        }
        (session.broker.topics.catalog)
            .partitions(&topic, request.metadata_auto_creation_enabled())
            .await
    };
    let response = CommandPartitionedTopicMetadataResponse {
        request_id: request.request_id,
        ..Default::default()
    };
    match partitions.await {
        Ok(partitions) => CommandPartitionedTopicMetadataResponse {
            response: Some(metadata::LookupType::Success.into()),
            partitions: Some(partitions),
            ..response
        },
        Err(error) => CommandPartitionedTopicMetadataResponse {
            response: Some(metadata::LookupType::Failed.into()),
            error: Some(error.code().into()),
            message: Some(error.to_string()),
            ..response
        },
    }
}
