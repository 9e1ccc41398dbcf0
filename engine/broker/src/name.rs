//! Tenant, namespace and topic names: their accepted forms, and the slot that each topic lives in.

use std::fmt;
use std::sync::Arc;

use geminga_shard::Slot;

use crate::BrokerError;
use crate::hash::murmur;

/// The longest name of a topic, subscription, producer or consumer. Names end up in metadata keys.
pub(crate) const NAME_BYTES_MAX: usize = 1024;

const SCHEME: &str = "persistent://";
const VOLATILE_SCHEME: &str = "non-persistent://";
const PARTITION_INFIX: &str = "-partition-";

/// Checks a name that a client chose. Control characters are refused so that names are safe to log.
pub(crate) fn check(what: &str, name: &str) -> Result<(), String> {
    if name.is_empty() || name.len() > NAME_BYTES_MAX {
        Err(format!(
            "A {what} name must have 1 to {NAME_BYTES_MAX} bytes"
        ))
    } else if name.contains(char::is_control) {
        Err(format!("The {what} name {name:?} has a control character"))
    } else {
        Ok(())
    }
}

/// A cluster's, a tenant's or a namespace's own name.
pub(crate) fn check_part(what: &str, part: &str) -> Result<(), BrokerError> {
    check(what, part).map_err(BrokerError::InvalidName)?;
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_=:.".contains(c);
    if !part.chars().all(allowed) || matches!(part, "." | "..") {
        return Err(BrokerError::InvalidName(format!(
            "The {what} name {part:?} may have only letters, digits and -_=:. and not only dots"
        )));
    }
    Ok(())
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TenantName(String);

impl TenantName {
    pub fn new(name: &str) -> Result<Self, BrokerError> {
        check_part("tenant", name).map(|()| Self(name.into()))
    }
}

impl fmt::Display for TenantName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// `tenant/namespace`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NamespaceName(String);

impl NamespaceName {
    pub fn new(tenant: &str, namespace: &str) -> Result<Self, BrokerError> {
        check_part("tenant", tenant)?;
        check_part("namespace", namespace)?;
        Ok(Self(format!("{tenant}/{namespace}")))
    }

    /// Accepts `tenant/namespace`.
    pub fn parse(text: &str) -> Result<Self, BrokerError> {
        let (tenant, namespace) = text.split_once('/').unwrap_or((text, ""));
        Self::new(tenant, namespace)
    }

    pub fn tenant(&self) -> TenantName {
        let (tenant, _) = self.0.split_once('/').expect("a namespace has a slash");
        TenantName(tenant.into())
    }

    /// Where short topic names live.
    pub(crate) fn public_default() -> Self {
        Self("public/default".into())
    }
}

impl fmt::Display for NamespaceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Whether a topic's messages are stored. Each domain is a name space of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Domain {
    Persistent,
    NonPersistent,
}

impl Domain {
    pub const BOTH: [Self; 2] = [Self::Persistent, Self::NonPersistent];

    /// What the paths of the namespace's topics begin with.
    pub(crate) fn path_prefix(self, namespace: &NamespaceName) -> String {
        match self {
            Self::Persistent => format!("{namespace}/"),
            Self::NonPersistent => format!("{VOLATILE_SCHEME}{namespace}/"),
        }
    }
}

/// As in URLs.
impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Persistent => "persistent",
            Self::NonPersistent => "non-persistent",
        })
    }
}

/// A topic, or one partition of one. It displays in full, with the scheme.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TopicName {
    /// `tenant/namespace/local`, behind its scheme if the topic is non-persistent.
    path: Arc<str>,
}

impl TopicName {
    /// Accepts `local`, `tenant/namespace/local`, and the latter behind either scheme.
    pub fn parse(text: &str) -> Result<Self, BrokerError> {
        let (domain, path) = match text.strip_prefix(VOLATILE_SCHEME) {
            Some(path) => (Domain::NonPersistent, Some(path)),
            None => (Domain::Persistent, text.strip_prefix(SCHEME)),
        };
        match *path.unwrap_or(text).splitn(4, '/').collect::<Vec<_>>() {
            [local] if path.is_none() => Self::new(&NamespaceName::public_default(), local),
            [tenant, namespace, local] if !namespace.is_empty() => {
                Self::in_domain(domain, &NamespaceName::new(tenant, namespace)?, local)
            }
            _ => Err(BrokerError::InvalidName(format!(
                "A topic is named TOPIC or {SCHEME}TENANT/NAMESPACE/TOPIC, with no further slash"
            ))),
        }
    }

    /// A persistent topic.
    pub fn new(namespace: &NamespaceName, local: &str) -> Result<Self, BrokerError> {
        Self::in_domain(Domain::Persistent, namespace, local)
    }

    pub fn in_domain(
        domain: Domain,
        namespace: &NamespaceName,
        local: &str,
    ) -> Result<Self, BrokerError> {
        // A partition's suffix is ours, so it does not count against the limit.
        let base = split_partition(local).map_or(local, |(base, _)| base);
        check("topic", base).map_err(BrokerError::InvalidName)?;
        // No URL could name such a topic.
        if base.contains('/') || matches!(base, "." | "..") {
            return Err(BrokerError::InvalidName(format!(
                "The topic name {local:?} has a slash or is only dots"
            )));
        }
        Ok(Self {
            path: (domain.path_prefix(namespace) + local).into(),
        })
    }

    /// No topic's name, but a bound: it sorts just before those in `domain` whose
    /// `tenant/namespace/local` goes on from `stem`, and its path begins theirs.
    pub(crate) fn floor(domain: Domain, stem: &str) -> Self {
        let path = match domain {
            Domain::Persistent => stem.into(),
            Domain::NonPersistent => format!("{VOLATILE_SCHEME}{stem}").into(),
        };
        Self { path }
    }

    pub(crate) fn stem_of_partitions(&self) -> String {
        format!("{}{PARTITION_INFIX}", self.without_scheme())
    }

    /// The name as it stands in metadata keys. [`TopicName::parse`] reads it back.
    pub(crate) fn path(&self) -> &str {
        &self.path
    }

    pub fn is_persistent(&self) -> bool {
        !self.path.starts_with(VOLATILE_SCHEME)
    }

    /// `deed` follows "it cannot".
    pub(crate) fn check_persistent(&self, deed: &str) -> Result<(), BrokerError> {
        match self.is_persistent() {
            true => Ok(()),
            false => Err(BrokerError::Inapplicable(format!(
                "A non-persistent topic stores nothing, so it cannot {deed}"
            ))),
        }
    }

    pub fn domain(&self) -> Domain {
        match self.is_persistent() {
            true => Domain::Persistent,
            false => Domain::NonPersistent,
        }
    }

    /// `tenant/namespace/local`, in either domain.
    pub(crate) fn without_scheme(&self) -> &str {
        (self.path.strip_prefix(VOLATILE_SCHEME)).unwrap_or(&self.path)
    }

    pub fn namespace(&self) -> NamespaceName {
        let (namespace, _) = self
            .without_scheme()
            .rsplit_once('/')
            .expect("a path has two slashes");
        NamespaceName(namespace.into())
    }

    /// The name within its namespace.
    pub fn local_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    pub(crate) fn is_in(&self, namespace: &NamespaceName) -> bool {
        self.is_under(&namespace.0)
    }

    pub(crate) fn is_of(&self, tenant: &TenantName) -> bool {
        self.is_under(&tenant.0)
    }

    fn is_under(&self, parent: &str) -> bool {
        (self.without_scheme().strip_prefix(parent)).is_some_and(|rest| rest.starts_with('/'))
    }

    pub fn partition(&self, index: u32) -> Self {
        Self {
            path: format!("{}{PARTITION_INFIX}{index}", self.path).into(),
        }
    }

    /// The partitioned topic and the index, if this is the name of a partition.
    pub fn as_partition(&self) -> Option<(Self, u32)> {
        split_partition(&self.path).map(|(base, index)| (Self { path: base.into() }, index))
    }

    /// The partitioned topic if this is a partition, and otherwise the topic itself.
    pub fn whole(&self) -> Self {
        self.as_partition()
            .map_or_else(|| self.clone(), |(topic, _)| topic)
    }

    /// The names that hold the messages of this topic, if it has `partitions`.
    pub fn parts(&self, partitions: u32) -> impl Iterator<Item = Self> + use<> {
        let topic = self.clone();
        (0..partitions.max(1)).map(move |index| match partitions {
            0 => topic.clone(),
            _ => topic.partition(index),
        })
    }

    /// Stored ledger ids embed the slot, so this function can never change.
    pub fn slot(&self) -> Slot {
        let (base, index) = split_partition(&self.path).unwrap_or((&self.path, 0));
        Slot(murmur(base.as_bytes()).wrapping_add(index) as u8)
    }
}

impl fmt::Display for TopicName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.domain(), self.without_scheme())
    }
}

/// Only the spelling that clients generate counts: `t-partition-01` is a plain topic.
fn split_partition(name: &str) -> Option<(&str, u32)> {
    let (base, digits) = name.rsplit_once(PARTITION_INFIX)?;
    let index: u32 = digits.parse().ok()?;
    (index.to_string() == digits).then_some((base, index))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> TopicName {
        TopicName::parse(text).unwrap()
    }

    #[test]
    fn every_form_names_the_same_topic() {
        for text in [
            "é t:1",
            "public/default/é t:1",
            "persistent://public/default/é t:1",
        ] {
            assert_eq!(name(text).to_string(), "persistent://public/default/é t:1");
        }
    }

    #[test]
    fn the_domains_are_separate_name_spaces() {
        let (stored, volatile) = (name("a/b/t"), name("non-persistent://a/b/t"));
        assert!(stored.is_persistent() && !volatile.partition(1).is_persistent());
        assert_ne!(stored.path(), volatile.path());
        assert_eq!(name(volatile.path()), volatile);
        assert_eq!(volatile.to_string(), "non-persistent://a/b/t");
        assert!(volatile.is_in(&stored.namespace()) && volatile.namespace() == stored.namespace());
        assert!(name("non-persistent:/b/t").is_persistent());
    }

    #[test]
    fn bad_names_are_refused() {
        let long = "x".repeat(NAME_BYTES_MAX + 1);
        for text in [
            "",
            "a/b",
            "persistent://t",
            "persistent://a/cluster/b/t",
            "http://a/b/t",
            "a b/c/t",
            "a/b/",
            "..",
            "line\nbreak",
            "-partition-0",
            &long,
        ] {
            let refusal = TopicName::parse(text);
            assert!(
                matches!(refusal, Err(BrokerError::InvalidName(_))),
                "{text:?}: {refusal:?}"
            );
        }
    }

    #[test]
    fn partitions_are_recognised_by_their_exact_spelling() {
        assert_eq!(name("t-partition-12").as_partition(), Some((name("t"), 12)));
        for text in [
            "t",
            "t-partition-01",
            "t-partition-+1",
            "t-partition-",
            "t-partition-1x",
        ] {
            assert_eq!(name(text).as_partition(), None, "{text}");
        }
        let longest = name(&"x".repeat(NAME_BYTES_MAX)).partition(99_999);
        assert_eq!(name(&longest.to_string()), longest);
    }

    #[test]
    fn slots_are_fixed_and_partitions_take_consecutive_ones() {
        assert_eq!(name("orders").slot(), Slot(10));
        let first = name("orders").slot().0;
        for index in [0, 1, 255, 300] {
            let slot = name("orders").partition(index).slot();
            assert_eq!(slot, Slot(first.wrapping_add(index as u8)));
        }
    }
}
