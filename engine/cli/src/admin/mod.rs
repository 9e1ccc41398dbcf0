//! `geminga admin`: requests to the HTTP port of a running node.

mod bookies;
mod brokers;
mod clusters;
mod coord;
mod input;
mod ledgers;
mod level;
mod names;
mod namespaces;
mod node;
mod offload;
mod peek;
mod permissions;
mod policies;
mod resource_groups;
mod schemas;
mod stats;
mod subscriptions;
mod tenants;
mod topics;
mod transactions;

use anyhow::Result;
use geminga_remote::Access;

pub(crate) use self::names::role;
use self::node::Node;

const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed, 2 bad usage, 3 not found, \
                          4 exists or in conflict, 5 unreachable or not ready, \
                          6 not authenticated or not authorized";

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES)]
pub struct AdminArgs {
    #[command(subcommand)]
    subject: Subject,
    /// The HTTP port of any node: http://HOST:PORT, or https://HOST:PORT for TLS
    #[arg(
        long,
        global = true,
        value_name = "URL",
        default_value = "http://127.0.0.1:8080"
    )]
    admin_url: String,
    /// Print JSON in place of text
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    access: Access,
}

#[derive(clap::Subcommand)]
enum Subject {
    /// List, describe and forget the clusters that topics can be replicated to
    #[command(subcommand)]
    Clusters(clusters::Command),
    /// List brokers, check their health, and change their settings
    #[command(subcommand)]
    Brokers(brokers::Command),
    /// List, create and delete tenants, and name their admins
    #[command(subcommand)]
    Tenants(tenants::Command),
    /// List, create, unload and delete namespaces
    #[command(subcommand)]
    Namespaces(namespaces::Command),
    /// List, create, inspect, compact and delete topics
    #[command(subcommand)]
    Topics(topics::Command),
    /// List, create, move and delete a topic's subscriptions
    #[command(subcommand)]
    Subscriptions(subscriptions::Command),
    /// List, inspect and abort transactions
    #[command(subcommand)]
    Transactions(transactions::Command),
    /// Show, upload and delete a topic's schemas
    #[command(subcommand)]
    Schemas(schemas::Command),
    /// Show and change the policies of a tenant, a namespace or a topic
    #[command(subcommand)]
    Policies(policies::Command),
    /// Show, grant and revoke what roles may do
    #[command(subcommand)]
    Permissions(permissions::Command),
    /// Manage the rates that tenants and namespaces share across brokers
    #[command(subcommand)]
    ResourceGroups(resource_groups::Command),
    /// List bookies, stop writing to one, or take one out of the cluster
    #[command(subcommand)]
    Bookies(bookies::Command),
    /// Decide about a ledger whose bookies are gone
    #[command(subcommand)]
    Ledgers(ledgers::Command),
    /// Show, add and remove the members that replicate the metadata store
    #[command(subcommand)]
    Coord(coord::Command),
}

pub fn admin(args: AdminArgs) -> Result<()> {
    let node = &Node::new(&args.admin_url, &args.access.open([&args.admin_url])?)?;
    let answer = match args.subject {
        Subject::Clusters(command) => clusters::run(node, command),
        Subject::Brokers(command) => brokers::run(node, command),
        Subject::Tenants(command) => tenants::run(node, command),
        Subject::Namespaces(command) => namespaces::run(node, command),
        Subject::Topics(command) => topics::run(node, command),
        Subject::Subscriptions(command) => subscriptions::run(node, command),
        Subject::Transactions(command) => transactions::run(node, command),
        Subject::Schemas(command) => schemas::run(node, command),
        Subject::Policies(command) => policies::run(node, command),
        Subject::Permissions(command) => permissions::run(node, command),
        Subject::ResourceGroups(command) => resource_groups::run(node, command),
        Subject::Bookies(command) => bookies::run(node, command),
        Subject::Ledgers(command) => ledgers::run(node, command),
        Subject::Coord(command) => coord::run(node, command),
    };
    answer?.print(args.json)
}
