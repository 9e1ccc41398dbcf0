//! Lookups, and steering. A cluster redirects to the owner, which names its shard's own port. On a
//! lone broker each shard has a logical address that clients reach through the one
//! real port, and then name in CONNECT.

use geminga_netproto::pulsar::proto::{
    CommandLookupTopic, CommandLookupTopicResponse, CommandPartitionedTopicMetadata,
    CommandPartitionedTopicMetadataResponse, command_lookup_topic_response as lookup,
    command_partitioned_topic_metadata_response as metadata,
};
use geminga_shard::ShardId;

use super::session::Session;
use crate::permission::{Action, Need};
use crate::{BrokerError, Owner, TopicName};

/// `.invalid` never resolves, so a client that tried to dial it would reach nobody.
const LOGICAL_PREFIX: &str = "shard-";
const LOGICAL_SUFFIX: &str = ".geminga.invalid:6650";

pub(super) fn steered_shard(logical_address: &str) -> Option<ShardId> {
    let host = logical_address
        .strip_prefix("pulsar://")
        .unwrap_or(logical_address);
    host.strip_prefix(LOGICAL_PREFIX)?
        .strip_suffix(LOGICAL_SUFFIX)?
        .parse()
        .ok()
        .map(ShardId)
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
    let steered = broker.topics.ownership.is_none();
    let (kind, address) = match broker
        .topics
        .find_owner(&topic, request.authoritative())
        .await?
    {
        Owner::Elsewhere(member) => (lookup::LookupType::Redirect, member.address.to_string()),
        Owner::Here if steered => (
            lookup::LookupType::Connect,
            format!(
                "{LOGICAL_PREFIX}{}{LOGICAL_SUFFIX}",
                broker.handle.owner(&topic)
            ),
        ),
        Owner::Here => {
            let address = broker.handle.shard_address(&topic).await?;
            (
                lookup::LookupType::Connect,
                address.ok_or(BrokerError::NotReady("The broker is starting"))?,
            )
        }
    };
    Ok(CommandLookupTopicResponse {
        response: Some(kind.into()),
        broker_service_url: Some(format!("pulsar://{address}")),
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
