//! Commands for people: `produce` and `consume`, which work with any Pulsar broker, `admin`,
//! `token`, `metadata`, and those that work on a stopped node's files.

mod admin;
mod answer;
mod consume;
mod dates;
mod inspect;
mod inspect_object;
mod lines;
mod metadata;
mod move_journal;
mod produce;
mod storage_dirs;
mod table;
mod token;
mod trouble;

use std::time::Duration;

use geminga_netproto::client::{Client, ClientConfig, ClientError, ServerError};
use geminga_remote::Access;

pub use admin::{AdminArgs, admin};
pub use consume::{ConsumeArgs, consume};
pub use geminga_remote::VARIABLES;
pub use inspect::{InspectArgs, inspect};
pub use metadata::{MetadataCommand, StoreUse};
pub use move_journal::{MoveJournalArgs, move_journal};
pub use produce::{ProduceArgs, produce};
pub use token::{TokenArgs, token};
pub use trouble::exit_code;

use trouble::Trouble;

/// Someone is waiting at a prompt, and a broker that is there answers in milliseconds.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The topic that a command works on.
#[derive(clap::Args)]
struct Target {
    /// The topic, such as orders or persistent://tenant/namespace/orders
    topic: String,
    /// The broker's service URL: pulsar://HOST:PORT, or pulsar+ssl://HOST:PORT for TLS
    #[arg(long, default_value = "pulsar://127.0.0.1:6650")]
    url: String,
    #[command(flatten)]
    access: Access,
}

impl Target {
    /// A client, and the topic's partitions. A plain topic is its own only partition.
    async fn open(&self) -> anyhow::Result<(Client, Vec<String>)> {
        let remote = self.access.open([&self.url])?;
        let config = ClientConfig {
            connect_timeout: CONNECT_TIMEOUT,
            ..remote.client_config()
        };
        let client = Client::new(&self.url, config)?;
        match client.partition_topics(&self.topic).await {
            Ok(partitions) => Ok((client, partitions)),
            Err(error @ ClientError::Connect { .. }) => {
                anyhow::bail!("{error}; start a server, or name one with --url")
            }
            Err(error) if error.code() == Some(ServerError::AuthenticationError) => {
                Err(Trouble::Denied.because(format!("{error}{}", remote.advice())))
            }
            Err(error) => Err(error.into()),
        }
    }
}
