//! Tenants, and the first contents of a new cluster.

use geminga_coord::Txn;

use super::namespaces::{self, NAMESPACES};
use super::record::{self, NamespaceRecord};
use super::{Catalog, Read, Tenant, bounded, policies, stamp_key};
use crate::policy::Level;
use crate::{BrokerError, NamespaceName, TenantName};

pub(super) const TENANTS: &str = "/tenants/";

/// Keeps a restart from bringing back a `public/default` that was deleted.
const INITIALISED: &str = "/initialised";

impl Catalog {
    /// Gives a new cluster its `public/default`.
    pub async fn initialise(&self, cluster_name: &str) -> Result<(), BrokerError> {
        if !self.is_initialised().await? {
            let namespace = NamespaceName::public_default();
            let public = Tenant {
                admin_roles: Vec::new(),
                allowed_clusters: vec![cluster_name.into()],
            };
            let first = Txn::new()
                .if_absent(INITIALISED)
                .put(INITIALISED, record::mark())
                .put(key(&namespace.tenant()), public.encode())
                .put(
                    namespaces::key(&namespace),
                    NamespaceRecord { deleting: false }.encode(),
                );
            self.commit(first).await?;
        }
        Ok(())
    }

    pub async fn is_initialised(&self) -> Result<bool, BrokerError> {
        Ok(self.metadata.get(INITIALISED).await?.is_some())
    }

    pub async fn tenants(&self) -> Result<Vec<String>, BrokerError> {
        self.names(TENANTS, "").await
    }

    pub async fn tenant(&self, name: &TenantName) -> Result<Tenant, BrokerError> {
        Ok(self.read_tenant(name).await?.record)
    }

    pub async fn create_tenant(
        &self,
        name: &TenantName,
        tenant: &Tenant,
    ) -> Result<(), BrokerError> {
        let creating = || self.creating(key(name), tenant.encode(), format!("Tenant {name}"));
        while !self.commit(creating().await?).await? {}
        Ok(())
    }

    pub async fn update_tenant(
        &self,
        name: &TenantName,
        tenant: &Tenant,
    ) -> Result<(), BrokerError> {
        let value = bounded(tenant.encode(), "A tenant")?;
        loop {
            // Brokers follow only policies, and must hear when an admin role is taken away.
            let announcement = self
                .rewriting_policies(&Level::Tenant(name.clone()))
                .await?;
            let before = self.read_tenant(name).await?;
            let unlinking = self.unlinking(name, &before.record, tenant).await?;
            let update = before.replace(value.clone()).and(unlinking);
            if self.commit(update.and(announcement)).await? {
                return Ok(());
            }
        }
    }

    /// It must have no namespaces.
    pub async fn delete_tenant(&self, name: &TenantName) -> Result<(), BrokerError> {
        loop {
            let tenant = self.read_tenant(name).await?;
            let still_empty = self.same_children(name).await?;
            if self.has_any(&format!("{NAMESPACES}{name}/")).await? {
                return Err(BrokerError::Conflict(format!(
                    "Tenant {name} still has namespaces"
                )));
            }
            let removal = (tenant.unchanged().and(still_empty))
                .delete(&tenant.key)
                .delete(stamp_key(name))
                .delete(policies::key(&Level::Tenant(name.clone())));
            if self.commit(removal).await? {
                return Ok(());
            }
        }
    }

    pub(super) async fn read_tenant(&self, name: &TenantName) -> Result<Read<Tenant>, BrokerError> {
        (self.read(key(name), Tenant::decode).await?)
            .ok_or_else(|| BrokerError::NoTenant(name.to_string()))
    }
}

fn key(name: &TenantName) -> String {
    format!("{TENANTS}{name}")
}
