//! Listings for people: a page at a time, and filtered by a part of the name. They read only
//! metadata, so no topic is loaded.

use std::sync::Arc;

use geminga_coord::Metadata;
use geminga_shard::{Pacer, ShardId, spawn_background};
use serde_json::Value;

use super::namespaces::NAMESPACES;
use super::record::TopicRecord;
use super::tenants::TENANTS;
use super::topics::{self, TOPICS};
use super::{Catalog, Fields, POLICIES_PREFIX, Tenant};
use crate::permission::PERMISSIONS;
use crate::{BrokerError, BrokerHandle, Domain, Level, NamespaceName, TenantName, TopicName};

const ROWS_AT_ONCE: usize = 512;

/// A search that has read this many returns what it has, so that none takes long.
const ROWS_MAX: usize = 20_000;

pub struct Search {
    /// What a name must contain, in either case.
    pub text: String,
    /// The `next` of the page before.
    pub after: Option<String>,
    /// At least 1.
    pub limit: usize,
}

pub struct Page<T> {
    pub items: Vec<T>,
    /// `None` on the last page. Any other may be short, or even empty.
    pub next: Option<String>,
}

/// Keys that a listing runs through. A cursor is the label, and then the key without its prefix.
struct Stretch {
    prefix: String,
    label: &'static str,
}

impl Stretch {
    fn only(prefix: impl Into<String>) -> [Self; 1] {
        let prefix = prefix.into();
        [Self { prefix, label: "" }]
    }
}

#[derive(PartialEq)]
enum Sight {
    /// The caller may know every name, so a page may end at any.
    All,
    /// A cursor must not give away the name of what was passed over.
    Picked,
}

async fn scan<T>(
    metadata: &Metadata,
    stretches: &[Stretch],
    search: &Search,
    sight: Sight,
    pick: impl Fn(&str, &[u8]) -> Result<Option<T>, BrokerError>,
) -> Result<Page<T>, BrokerError> {
    let (text, mut cursor) = (search.text.to_lowercase(), search.after.as_deref());
    let holds_cursor = |it: &Stretch| cursor.is_some_and(|at| at.starts_with(it.label));
    let first = stretches.iter().rposition(holds_cursor).unwrap_or(0);
    let rows_at_once = match text.is_empty() && sight == Sight::All {
        true => ROWS_AT_ONCE.min(search.limit + 1),
        false => ROWS_AT_ONCE,
    };
    let (mut items, mut next, mut read, mut pacer) = (Vec::new(), None, 0, Pacer::new());
    for Stretch { prefix, label } in &stretches[first..] {
        let name = cursor.take().and_then(|it| it.strip_prefix(label));
        let mut after = name.map(|name| format!("{prefix}{name}"));
        loop {
            let rows = metadata.list(prefix, after.as_deref(), rows_at_once);
            let mut rows = rows.await?;
            for (key, stored) in &rows {
                let name = &key[prefix.len()..];
                if name.to_lowercase().contains(&text)
                    && let Some(item) = pick(key, &stored.value)?
                {
                    if items.len() == search.limit {
                        return Ok(Page { items, next });
                    }
                    items.push(item);
                    next = Some(format!("{label}{name}"));
                }
                pacer.pace().await;
            }
            read += rows.len();
            let is_full = rows.len() == rows_at_once;
            let Some((last, _)) = rows.pop().filter(|_| is_full) else {
                break;
            };
            if read >= ROWS_MAX && sight == Sight::All {
                let next = Some(format!("{label}{}", &last[prefix.len()..]));
                return Ok(Page { items, next });
            }
            after = Some(last);
        }
    }
    Ok(Page { items, next: None })
}

impl BrokerHandle {
    /// With an `admin`, only those of which that role is one.
    pub async fn search_tenants(
        &self,
        admin: Option<Arc<str>>,
        search: Search,
    ) -> Result<Page<(String, Tenant)>, BrokerError> {
        self.searching(async move |catalog| {
            let sight = admin.as_ref().map_or(Sight::All, |_| Sight::Picked);
            let pick = |key: &str, value: &[u8]| {
                let tenant = Tenant::decode(key, value)?;
                let is_shown = admin.as_ref().is_none_or(|role| tenant.has_admin(role));
                Ok(is_shown.then(|| (key[TENANTS.len()..].to_owned(), tenant)))
            };
            let stretches = Stretch::only(TENANTS);
            scan(&catalog.metadata, &stretches, &search, sight, pick).await
        })
        .await
    }

    /// Each as `tenant/namespace`.
    pub async fn search_namespaces(
        &self,
        tenant: TenantName,
        search: Search,
    ) -> Result<Page<String>, BrokerError> {
        self.searching(async move |catalog| {
            catalog.read_tenant(&tenant).await?;
            let pick = |key: &str, _: &[u8]| Ok(Some(key[NAMESPACES.len()..].to_owned()));
            let stretches = Stretch::only(format!("{NAMESPACES}{tenant}/"));
            scan(&catalog.metadata, &stretches, &search, Sight::All, pick).await
        })
        .await
    }

    /// Each with its partition count, and the persistent ones first.
    pub async fn search_topics(
        &self,
        namespace: NamespaceName,
        search: Search,
    ) -> Result<Page<(TopicName, u32)>, BrokerError> {
        self.searching(async move |catalog| {
            catalog.check_namespace(&namespace).await?;
            let pick = |key: &str, value: &[u8]| {
                let record = TopicRecord::decode(key, value)?;
                let name = TopicName::parse(&key[TOPICS.len()..])?;
                Ok((!record.deleting).then_some((name, record.definition.partitions)))
            };
            // No topic's own name has a slash, so none is taken for a label.
            let stretches = [(Domain::Persistent, ""), (Domain::NonPersistent, "/")];
            let stretches = stretches.map(|(domain, label)| Stretch {
                prefix: topics::prefix(domain, &namespace),
                label,
            });
            scan(&catalog.metadata, &stretches, &search, Sight::All, pick).await
        })
        .await
    }

    /// Where the role has been granted anything, and what.
    pub async fn search_grants(
        &self,
        role: Arc<str>,
        search: Search,
    ) -> Result<Page<(Level, Value)>, BrokerError> {
        self.searching(async move |catalog| {
            let pick = |key: &str, value: &[u8]| {
                let set = Fields::decode(key, value)?;
                let actions = set.values.get(PERMISSIONS).and_then(|it| it.get(&*role));
                Ok(Level::parse(&key[POLICIES_PREFIX.len()..]).zip(actions.cloned()))
            };
            let stretches = ["tenant/", "namespace/", "topic/"].map(|label| Stretch {
                prefix: format!("{POLICIES_PREFIX}{label}"),
                label,
            });
            scan(&catalog.metadata, &stretches, &search, Sight::Picked, pick).await
        })
        .await
    }

    async fn searching<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(&Catalog) -> Result<T, BrokerError> + Send + 'static,
    ) -> Result<T, BrokerError> {
        self.call(ShardId(0), async |broker| {
            spawn_background(async move { work(&broker.topics.catalog).await }).await
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use geminga_coord::simulated::Simulated;
    use geminga_coord::{TXN_OPERATIONS_MAX, Txn};
    use geminga_shard::sim;

    use super::*;

    #[test]
    fn a_long_search_pauses_only_at_a_name_that_its_caller_may_see() {
        sim::run(1, async {
            let metadata = Simulated::new().metadata();
            let names = Vec::from_iter((0..ROWS_MAX + 1000).map(|it| format!("/k/{it:05}")));
            for some in names.chunks(TXN_OPERATIONS_MAX) {
                let txn = some
                    .iter()
                    .fold(Txn::new(), |txn, key| txn.put(key, "v".into()));
                metadata.settle(txn).await.unwrap();
            }
            let find = async |sight, after| {
                let (text, limit) = ("20999".into(), 5);
                let (search, all) = (Search { text, after, limit }, Stretch::only("/k/"));
                let pick = |key: &str, _: &[u8]| Ok(Some(key.to_owned()));
                let page = scan(&metadata, &all, &search, sight, pick).await.unwrap();
                (page.items, page.next)
            };
            let (last, pause) = (vec!["/k/20999".to_owned()], Some("20479".to_owned()));
            assert_eq!(find(Sight::All, None).await, (Vec::new(), pause.clone()));
            assert_eq!(find(Sight::All, pause).await, (last.clone(), None));
            assert_eq!(find(Sight::Picked, None).await, (last, None));
        });
    }
}
