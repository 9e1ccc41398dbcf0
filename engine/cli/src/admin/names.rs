//! The names that people type, and the paths that stand for them.

use geminga_auth::{ROLE_BYTES_MAX, is_role};
use geminga_broker::{NamespaceName, TenantName, TopicName};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

pub fn encoded(name: &str) -> String {
    utf8_percent_encode(name, NON_ALPHANUMERIC).to_string()
}

#[derive(clap::Args)]
pub struct Topic {
    /// Such as orders, tenant/namespace/orders or non-persistent://tenant/namespace/orders
    #[arg(value_name = "TOPIC", value_parser = TopicName::parse)]
    pub topic: TopicName,
}

#[derive(clap::Args)]
pub struct Namespace {
    /// As TENANT/NAMESPACE
    #[arg(value_name = "NAMESPACE", value_parser = NamespaceName::parse)]
    pub namespace: NamespaceName,
}

#[derive(clap::Args)]
pub struct Tenant {
    #[arg(value_name = "TENANT", value_parser = TenantName::new)]
    pub tenant: TenantName,
}

pub fn tenant_path(tenant: &TenantName) -> String {
    format!("/admin/v2/tenants/{}", encoded(&tenant.to_string()))
}

pub fn namespace_path(namespace: &NamespaceName) -> String {
    format!("/admin/v2/namespaces/{}", in_path(namespace))
}

pub fn topic_path(topic: &TopicName) -> String {
    format!("/admin/v2/{}/{}", topic.domain(), without_domain(topic))
}

pub fn in_path(namespace: &NamespaceName) -> String {
    let parts: Vec<_> = namespace.to_string().split('/').map(encoded).collect();
    parts.join("/")
}

pub fn without_domain(topic: &TopicName) -> String {
    let (namespace, local) = (in_path(&topic.namespace()), encoded(topic.local_name()));
    format!("{namespace}/{local}")
}

/// `KEY=VALUE`.
pub fn property(text: &str) -> Result<(String, String), &'static str> {
    let pair = text
        .split_once('=')
        .map(|(key, value)| (key.into(), value.into()));
    pair.ok_or("expected KEY=VALUE")
}

pub fn role(text: &str) -> Result<String, String> {
    let role = Some(text.trim()).filter(|role| is_role(role));
    let flaw = || format!("a role has 1 to {ROLE_BYTES_MAX} bytes, and no control character");
    role.map(Into::into).ok_or_else(flaw)
}
