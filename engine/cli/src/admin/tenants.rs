//! `geminga admin tenants`.

use anyhow::Result;
use serde_json::json;
use ureq::http::Method;

use super::answer::{Answer, joined};
use super::names::{Tenant, role, tenant_path};
use super::{Node, brokers};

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
    },
    /// Replace a tenant's admin roles
    Update {
        #[command(flatten)]
        named: Tenant,
        /// The roles that administer it; with no value, none does
        #[arg(long, value_name = "ROLE,...", value_delimiter = ',', value_parser = role, required = true, num_args = 0..=1)]
        admin_roles: Vec<String>,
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
        } => {
            let cluster = &brokers::settings(node)?["clusterName"];
            let body = json!({ "adminRoles": admin_roles, "allowedClusters": [cluster] });
            node.send(Method::PUT, &tenant_path(&tenant), &body)?;
            Answer::done(format!("Created the tenant {tenant}."))
        }
        Command::Update {
            named: Tenant { tenant },
            admin_roles,
        } => {
            let clusters = &node.get(&tenant_path(&tenant))?["allowedClusters"];
            let body = json!({ "adminRoles": admin_roles, "allowedClusters": clusters });
            node.send(Method::POST, &tenant_path(&tenant), &body)?;
            Answer::done(format!("Set the admin roles of the tenant {tenant}."))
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
