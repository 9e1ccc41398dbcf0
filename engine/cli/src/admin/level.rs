//! The tenant, namespace or topic that a policy is set on.

use anyhow::{Result, bail};
use geminga_broker::{NamespaceName, Policy, TenantName, TopicName};
use serde_json::Value;

use super::Node;
use super::names::{encoded, in_path, namespace_path, tenant_path, topic_path};

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Place {
    /// For all of this tenant's namespaces
    #[arg(long, value_parser = TenantName::new)]
    tenant: Option<TenantName>,
    /// For all the topics of TENANT/NAMESPACE
    #[arg(long, value_parser = NamespaceName::parse)]
    namespace: Option<NamespaceName>,
    /// For this topic
    #[arg(long, value_parser = TopicName::parse)]
    topic: Option<TopicName>,
}

pub enum Level {
    Tenant(TenantName),
    Namespace(NamespaceName),
    Topic(TopicName),
}

impl Place {
    pub fn level(self) -> Level {
        (self.topic.map(Level::Topic))
            .or(self.namespace.map(Level::Namespace))
            .or(self.tenant.map(Level::Tenant))
            .expect("clap requires one")
    }
}

impl Level {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Tenant(_) => "tenant",
            Self::Namespace(_) => "namespace",
            Self::Topic(_) => "topic",
        }
    }

    pub fn above(&self) -> Option<Self> {
        match self {
            Self::Tenant(_) => None,
            Self::Namespace(namespace) => Some(Self::Tenant(namespace.tenant())),
            Self::Topic(topic) => Some(Self::Namespace(topic.namespace())),
        }
    }

    /// An object, by the policies' names.
    pub fn policies(&self, node: &Node, applied: bool) -> Result<Value> {
        let place = match self {
            Self::Tenant(tenant) => encoded(&tenant.to_string()),
            Self::Namespace(namespace) => in_path(namespace),
            Self::Topic(topic) => {
                let (namespace, local) = (in_path(&topic.namespace()), encoded(topic.local_name()));
                format!("{namespace}/{}/{local}", topic.domain())
            }
        };
        node.get(&format!("/geminga/v1/policies/{place}?applied={applied}"))
    }

    pub fn path(&self, policy: &Policy) -> Result<String> {
        Ok(match (self, policy.topic_route) {
            (Self::Tenant(tenant), _) => format!("{}/{}", tenant_path(tenant), policy.name),
            (Self::Namespace(namespace), _) => {
                format!("{}/{}", namespace_path(namespace), policy.name)
            }
            (Self::Topic(topic), Some(route)) => format!("{}/{route}", topic_path(topic)),
            (Self::Topic(_), None) => bail!(
                "{} is set on a namespace or a tenant, not on a topic",
                policy.name
            ),
        })
    }
}
