//! Resource groups: rates that hold for all the topics of many namespaces together.
//!
//! A broker has one bucket for a group's publishing and one for its dispatch. The first shard keeps
//! them, and sets their rates; the others ask it once for each group.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use futures::lock::Mutex;
use geminga_shard::ShardId;
use serde::{Deserialize, Serialize};

use super::limiter::Supply;
use super::sharing::Account;
use super::{Limiter, Rate};
use crate::broker::Broker;
use crate::catalog::Catalog;
use crate::{BrokerError, BrokerHandle, name};

/// The policy that puts a tenant or a namespace in a group.
pub const RESOURCE_GROUP: &str = "resourcegroup";

pub(super) const KEEPER: ShardId = ShardId(0);

/// As Pulsar's admin API has it. Rates are per second, and 0 or less is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ResourceGroup {
    pub publish_rate_in_msgs: Option<i32>,
    pub publish_rate_in_bytes: Option<i64>,
    pub dispatch_rate_in_msgs: Option<i32>,
    pub dispatch_rate_in_bytes: Option<i64>,
}

impl ResourceGroup {
    /// What it leaves out stays as it was.
    pub(crate) fn over(self, old: Self) -> Self {
        fn first<T: From<i8>>(new: Option<T>, old: Option<T>) -> Option<T> {
            new.or(old).or(Some(T::from(-1)))
        }
        Self {
            publish_rate_in_msgs: first(self.publish_rate_in_msgs, old.publish_rate_in_msgs),
            publish_rate_in_bytes: first(self.publish_rate_in_bytes, old.publish_rate_in_bytes),
            dispatch_rate_in_msgs: first(self.dispatch_rate_in_msgs, old.dispatch_rate_in_msgs),
            dispatch_rate_in_bytes: first(self.dispatch_rate_in_bytes, old.dispatch_rate_in_bytes),
        }
    }

    /// For publishing, then for dispatch.
    fn rates(self) -> [Rate; 2] {
        let limits = [
            (self.publish_rate_in_msgs, self.publish_rate_in_bytes),
            (self.dispatch_rate_in_msgs, self.dispatch_rate_in_bytes),
        ];
        limits.map(|(messages, bytes)| {
            Rate::new(messages.unwrap_or(0).into(), bytes.unwrap_or(0), 1)
                .unwrap_or(Rate::UNLIMITED)
        })
    }
}

#[derive(Clone)]
pub(crate) struct GroupLimiters {
    pub publish: Rc<Limiter>,
    pub dispatch: Rc<Limiter>,
}

/// The groups that a shard has met. None is forgotten, so that unloading topics cancels no debt.
pub(crate) struct Groups {
    handle: BrokerHandle,
    limiters: RefCell<BTreeMap<String, GroupLimiters>>,
    /// Empty except on the keeper. For publishing, then for dispatch.
    pub(super) accounts: RefCell<BTreeMap<String, [Account; 2]>>,
    /// Held from reading a group until that is applied, or an older reading could come last.
    reading: Mutex<()>,
}

impl Groups {
    pub fn new(handle: BrokerHandle) -> Self {
        Self {
            handle,
            limiters: RefCell::default(),
            accounts: RefCell::default(),
            reading: Mutex::new(()),
        }
    }

    /// After this, [`Groups::limiters`] knows the group.
    pub async fn meet(&self, name: &str) -> Result<(), BrokerError> {
        if self.limiters(name).is_none() {
            let asked = name.to_owned();
            let open = async move |keeper: Rc<Broker>| {
                let topics = &keeper.topics;
                topics.shared.groups.open(&topics.catalog, asked).await
            };
            let [publish, dispatch] = self.handle.call(KEEPER, open).await?.map(Limiter::sharing);
            let mut known = self.limiters.borrow_mut();
            (known.entry(name.into())).or_insert(GroupLimiters { publish, dispatch });
        }
        Ok(())
    }

    pub fn limiters(&self, name: &str) -> Option<GroupLimiters> {
        self.limiters.borrow().get(name).cloned()
    }

    async fn open(&self, catalog: &Catalog, name: String) -> Result<[Arc<Supply>; 2], BrokerError> {
        let _reading = self.reading.lock().await;
        let rates = catalog.group(&name).await?.unwrap_or_default().rates();
        let mut accounts = self.accounts.borrow_mut();
        let accounts = accounts.entry(name).or_insert(rates.map(Account::new));
        Ok(accounts.each_ref().map(|account| account.supply.clone()))
    }

    /// Has the buckets follow what is stored now.
    pub(super) async fn reread(&self, catalog: &Catalog) -> Result<(), BrokerError> {
        let _reading = self.reading.lock().await;
        let stored = catalog.groups().await?;
        for (name, accounts) in self.accounts.borrow_mut().iter_mut() {
            let rates = stored.get(name).copied().unwrap_or_default().rates();
            for (account, rate) in accounts.iter_mut().zip(rates) {
                account.set_limit(rate);
            }
        }
        Ok(())
    }
}

impl BrokerHandle {
    pub async fn resource_groups(&self) -> Result<Vec<String>, BrokerError> {
        self.in_catalog(async |catalog| Ok(catalog.groups().await?.into_keys().collect()))
            .await
    }

    pub async fn resource_group(&self, name: String) -> Result<ResourceGroup, BrokerError> {
        self.in_catalog(async move |catalog| {
            (catalog.group(&name).await?).ok_or_else(BrokerError::no_group)
        })
        .await
    }

    /// Creates the group, or changes the rates that are given. This broker follows at once.
    pub async fn put_resource_group(
        &self,
        name: String,
        group: ResourceGroup,
    ) -> Result<(), BrokerError> {
        name::check_part("resource group", &name)?;
        self.call(KEEPER, async move |keeper| {
            let topics = &keeper.topics;
            let stored = topics.catalog.put_group(&name, group).await;
            // Even after an error, since the change may have been stored.
            stored.and(topics.shared.groups.reread(&topics.catalog).await)
        })
        .await
    }

    /// No tenant or namespace may be in it.
    pub async fn delete_resource_group(&self, name: String) -> Result<(), BrokerError> {
        self.in_catalog(async move |catalog| catalog.delete_group(&name).await)
            .await
    }
}
