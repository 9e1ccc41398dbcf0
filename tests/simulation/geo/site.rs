//! One of the three clusters: its nodes, its own metadata, and what its operator sets up.

use std::rc::Rc;
use std::time::Duration;

use bytesize::ByteSize;
use geminga::config::Roles;
use geminga::node::Options;
use geminga_broker::{
    BrokerError, BrokerHandle, Level, NamespaceName, Owner, Tenant, TenantName, TopicName,
};
use geminga_coord::simulated::Simulated;
use geminga_ledger_client::{Config, Quorum};
use geminga_netproto::client::{Client, ClientConfig};
use geminga_netproto::peer::Transport;
use geminga_shard::planted;
use geminga_shard::sim::Host;
use serde_json::{Map, Value, json};

use crate::cluster::node::Node;
use crate::features::LiveBroker;
use crate::plan::{draw_options, pick};

pub const NAMES: [&str; 3] = ["east", "west", "north"];

/// Each namespace, and how many of the first clusters it is replicated among. All have it.
pub const NAMESPACES: [(&str, usize); 2] = [("everywhere", 3), ("pair", 2)];

pub struct Site {
    pub name: &'static str,
    pub nodes: Vec<Rc<Node>>,
    pub store: Simulated,
    pub client: Client,
    url: String,
}

impl Site {
    /// A lone node, or three bookies of which two are brokers too.
    pub fn start(name: &'static str) -> Site {
        let (count, ack) = pick(&[(1, 1), (1, 1), (1, 1), (3, 2)]);
        let (store, mut base) = (Simulated::new(), draw_options(Host::current(), 0));
        base.cluster_name = name.into();
        base.storage.capacity_bytes = ByteSize(0);
        base.log.rollover_entries = pick(&[5, 30, 1000]);
        base.memory_bytes = pick(&[8 << 20, 64 << 20]);
        let start = |index: u8| {
            let address = format!("{name}{index}");
            let (host, mut base) = (Host::new(&address), base.clone());
            base.bind.set_ip(host.ip());
            let options = Options {
                base,
                roles: Roles {
                    broker: index < 2,
                    bookie: true,
                    coord: false,
                    proxy: false,
                },
                host: address,
                peer_port: 3181,
                http_port: 8080,
                shard_port_base: None,
                rack: "rack".into(),
                transport: Transport::Tcp,
                lease: Duration::from_secs(3),
                ledgers: Config::new(Quorum::new(count, count, ack).unwrap()),
                repair: Default::default(),
            };
            Node::start(host, options, &store, Rc::default())
        };
        let nodes: Vec<_> = (0..count).map(start).collect();
        let brokers = nodes.iter().filter(|node| node.options.roles.broker);
        let addresses: Vec<_> = brokers.map(|it| it.options.base.bind.to_string()).collect();
        let url = format!("pulsar://{}", addresses.join(","));
        Site {
            name,
            nodes,
            store,
            client: Client::new(&url, ClientConfig::default()).unwrap(),
            url,
        }
    }

    pub fn serves(&self) -> bool {
        self.nodes.iter().all(|node| node.is_serving.get())
    }

    pub fn brokers(&self) -> impl Iterator<Item = LiveBroker> {
        self.nodes.iter().filter_map(|node| node.broker())
    }

    /// Before any fault.
    pub async fn join(&self, sites: &[Site], deduplicates: bool) {
        let others = sites.iter().filter(|other| other.name != self.name);
        let records: Vec<_> = others.map(|it| (it.name, it.url.clone())).collect();
        let own = self.name;
        let set_up = async move |broker: BrokerHandle| {
            for (name, url) in records {
                let record = Map::from_iter([("brokerServiceUrl".to_owned(), url.into())]);
                broker.create_cluster(name.into(), record).await?;
            }
            let tenant = Tenant {
                admin_roles: Vec::new(),
                allowed_clusters: NAMES.map(String::from).into(),
            };
            (broker.update_tenant(TenantName::new("public")?, tenant)).await?;
            for (namespace, count) in NAMESPACES {
                let clusters = match &NAMES[..count] {
                    _ if planted("the_third_cluster_is_in_the_policy") => json!(NAMES),
                    named if named.contains(&own) => json!(named),
                    _ => json!([own]),
                };
                let name = NamespaceName::new("public", namespace)?;
                (broker.create_namespace(name.clone(), Map::new(), None)).await?;
                for (policy, value) in [
                    ("replication", clusters),
                    ("deduplication", json!(deduplicates)),
                ] {
                    let level = Level::Namespace(name.clone());
                    broker.set_policy(level, policy, value).await?;
                }
            }
            Ok(())
        };
        self.brokers().next().unwrap().call(set_up).await.unwrap();
    }

    /// `None` if the topic lacks the subscription, or no broker answers for it.
    pub async fn backlog(&self, topic: &str, subscription: &str) -> Option<u64> {
        for broker in self.brokers() {
            let name = TopicName::parse(topic).unwrap();
            let at_owner = async move |broker: BrokerHandle| -> Result<Value, BrokerError> {
                Ok(match broker.find_owner(name.clone(), false).await? {
                    Owner::Here => json!(broker.topic_stats(name).await?),
                    Owner::Elsewhere(_) => Value::Null,
                })
            };
            let stats = broker.call(at_owner).await.unwrap_or_default();
            if let Some(backlog) = stats["subscriptions"][subscription]["msgBacklog"].as_u64() {
                return Some(backlog);
            }
        }
        None
    }

    /// A file or a metadata key that has this text.
    pub async fn trace_of(&self, text: &str) -> Option<String> {
        let has_it = |bytes: &[u8]| String::from_utf8_lossy(bytes).contains(text);
        for disk in self.nodes.iter().map(|node| node.host.disk()) {
            for (path, _) in disk.files() {
                if disk.contents(&path).is_some_and(|bytes| has_it(&bytes)) {
                    return Some(path.display().to_string());
                }
            }
        }
        let rows = self.store.metadata().list_all("/").await.unwrap();
        let mut named =
            (rows.into_iter()).filter(|(key, row)| key.contains(text) || has_it(&row.value));
        named.next().map(|(key, _)| key)
    }
}
