//! `geminga admin namespaces`.

use anyhow::Result;
use geminga_broker::TenantName;
use serde_json::{Value, json};
use ureq::http::Method;

use super::Node;
use super::names::{Namespace, encoded, namespace_path};
use crate::answer::{Answer, items};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List namespaces
    List {
        /// Only this tenant's
        #[arg(value_parser = TenantName::new)]
        tenant: Option<TenantName>,
    },
    /// Create a namespace
    Create(Namespace),
    /// Close its topics, so that their clients look them up again
    Unload(Namespace),
    /// Delete a namespace that has no topics
    Delete {
        #[command(flatten)]
        named: Namespace,
        /// Delete its topics too
        #[arg(long)]
        force: bool,
    },
}

pub(super) fn run(node: &Node, command: Command) -> Result<Answer> {
    Ok(match command {
        Command::List { tenant } => {
            let tenants = match tenant {
                Some(tenant) => json!([tenant.to_string()]),
                None => node.get("/admin/v2/tenants")?,
            };
            let mut all = Vec::new();
            for tenant in items(&tenants).filter_map(Value::as_str) {
                let own = node.get(&format!("/admin/v2/namespaces/{}", encoded(tenant)))?;
                all.extend(items(&own).cloned());
            }
            Answer::names(&all.into())
        }
        Command::Create(Namespace { namespace }) => {
            node.ask(Method::PUT, &namespace_path(&namespace))?;
            Answer::done(format!("Created the namespace {namespace}."))
        }
        Command::Unload(Namespace { namespace }) => {
            node.ask(
                Method::PUT,
                &format!("{}/unload", namespace_path(&namespace)),
            )?;
            Answer::done(format!("Unloaded the namespace {namespace}."))
        }
        Command::Delete {
            named: Namespace { namespace },
            force,
        } => {
            node.ask(
                Method::DELETE,
                &format!("{}?force={force}", namespace_path(&namespace)),
            )?;
            Answer::done(format!("Deleted the namespace {namespace}."))
        }
    })
}
