//! `geminga admin tenants`.

use anyhow::Result;
use serde_json::json;
use ureq::http::Method;

use super::names::{Tenant, role, tenant_path};
use super::{Node, brokers};
use crate::answer::{Answer, joined};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the tenants
    List,
    /// Show a tenant's clusters and admin roles
    Get(Tenant),
    /// Create a tenant on this cluster
    Create {
        #[command(flatten)]
        named: Tenant,
        /// The roles that administer it
        #[arg(long, value_name = "ROLE,...", value_delimiter = ',', value_parser = role)]
        admin_roles: Vec<String>,
        /// The clusters that its topics may be replicated among [default: this one]
        #[arg(long, value_name = "CLUSTER,...", value_delimiter = ',')]
        allowed_clusters: Option<Vec<String>>,
    },
    /// Replace a tenant's admin roles, its clusters, or both
    Update {
        #[command(flatten)]
        named: Tenant,
        /// The roles that administer it; with no value, none does
        #[arg(long, value_name = "ROLE,...", value_delimiter = ',', value_parser = role, required_unless_present = "allowed_clusters", num_args = 0..=1)]
        admin_roles: Option<Vec<String>>,
        /// The clusters that its topics may be replicated among
        #[arg(long, value_name = "CLUSTER,...", value_delimiter = ',')]
        allowed_clusters: Option<Vec<String>>,
    },
    /// Delete a tenant that has no namespaces
    Delete {
        #[command(flatten)]
        named: Tenant,
        /// Delete its namespaces and their topics too
        #[arg(long)]
        force: bool,
    },
}

pub(super) fn run(node: &Node, command: Command) -> Result<Answer> {
    Ok(match command {
        Command::List => Answer::names(&node.get("/admin/v2/tenants")?),
        Command::Get(Tenant { tenant }) => {
            let tenant = node.get(&tenant_path(&tenant))?;
            Answer::new(&tenant).fields([
                ("Clusters", joined(&tenant["allowedClusters"])),
                ("Admin roles", joined(&tenant["adminRoles"])),
            ])
        }
        Command::Create {
            named: Tenant { tenant },
            admin_roles,
            allowed_clusters,
        } => {
            let clusters = match allowed_clusters {
                Some(clusters) => json!(clusters),
                None => json!([brokers::settings(node)?["clusterName"]]),
            };
            let body = json!({ "adminRoles": admin_roles, "allowedClusters": clusters });
            node.send(Method::PUT, &tenant_path(&tenant), &body)?;
            Answer::done(format!("Created the tenant {tenant}."))
        }
        Command::Update {
            named: Tenant { tenant },
            admin_roles,
            allowed_clusters,
        } => {
            let before = node.get(&tenant_path(&tenant))?;
            let or_before = |names: Option<Vec<String>>, field: &str| {
                names.map_or_else(|| before[field].clone(), Into::into)
            };
            let body = json!({
                "adminRoles": or_before(admin_roles, "adminRoles"),
                "allowedClusters": or_before(allowed_clusters, "allowedClusters"),
            });
            node.send(Method::POST, &tenant_path(&tenant), &body)?;
            Answer::done(format!("Updated the tenant {tenant}."))
        }
        Command::Delete {
            named: Tenant { tenant },
            force,
        } => {
            node.ask(
                Method::DELETE,
                &format!("{}?force={force}", tenant_path(&tenant)),
            )?;
            Answer::done(format!("Deleted the tenant {tenant}."))
        }
    })
}
