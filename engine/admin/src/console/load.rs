//! How busy each core is.

use axum::Json;
use axum::extract::State;
use axum::http::Method;
use futures::future::{OptionFuture, join_all};
use geminga_shard::{ShardId, time};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{BROKER_PATIENCE, Gathered, Node, Poll, Reach, own_id};
use crate::extract::Query;
use crate::owner::Call;

#[derive(Deserialize, Serialize)]
pub(super) struct Nodes {
    nodes: Vec<NodeLoad>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct NodeLoad {
    /// `None` unless it is a cluster's broker.
    broker: Option<String>,
    /// By its own clock.
    time_ms: u64,
    shards: Vec<ShardLoad>,
}

/// What a shard must say itself is `None` if it does not answer.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct ShardLoad {
    busy_seconds: Option<f64>,
    stalls: u64,
    loaded_topics: Option<usize>,
    entries_in: Option<u64>,
    entries_out: Option<u64>,
}

pub(super) async fn of_nodes(
    State(node): State<Node>,
    Query(Reach { local }): Query<Reach>,
) -> Json<Gathered<Nodes>> {
    let call = Call::new(Method::GET, "/geminga/v1/load?local=true");
    let others = Poll::<Nodes>::of_others(node.api.as_ref().filter(|_| !local), call);
    let (own, others) = tokio::join!(own_load(&node), others);
    let theirs = others.answers.into_iter().flat_map(|(_, it)| it.nodes);
    let mut nodes = Vec::from_iter(theirs.chain([own]));
    nodes.sort_by(|one, other| one.broker.cmp(&other.broker));
    Json(Gathered {
        value: Nodes { nodes },
        silent_brokers: others.silent,
    })
}

async fn own_load(node: &Node) -> NodeLoad {
    // So that a broker with one hung shard is not itself taken for silent.
    let patience = BROKER_PATIENCE / 2;
    let shards = node.probes.shards();
    let ids = || (0..node.probes.shard_count() as u16).map(ShardId);
    let busy = ids().map(|id| {
        let look = async || geminga_shard::load().runs.sum_seconds();
        timeout(patience, shards.spawn_on(id, look))
    });
    let stats = (node.api.as_ref()).map(|api| timeout(patience, api.broker.shard_stats()));
    let (busy, stats) = tokio::join!(join_all(busy), OptionFuture::from(stats));
    let stats = stats.and_then(|it| it.ok()?.ok()).unwrap_or_default();
    let shards = ids().zip(busy).map(|(id, busy)| {
        let stats = stats.get(usize::from(id.0));
        ShardLoad {
            busy_seconds: busy.ok(),
            stalls: shards.stalls(id).count,
            loaded_topics: stats.map(|it| it.loaded_topics),
            entries_in: stats.map(|it| it.entries_in),
            entries_out: stats.map(|it| it.entries_out),
        }
    });
    NodeLoad {
        broker: node.api.as_ref().and_then(own_id),
        time_ms: time::wall_ms(),
        shards: shards.collect(),
    }
}
