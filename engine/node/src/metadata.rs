//! `geminga metadata`: opening whichever store a node's settings name, for a command of its own.

use std::any::Any;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, ensure};
use geminga_cli::{MetadataCommand, StoreUse};
use geminga_coord::embedded::{self, Embedded};
use geminga_coord::etcd::Etcd;
use geminga_coord::zookeeper::ZooKeeper;
use geminga_coord::{Metadata, served};
use geminga_netproto::peer::{Dialer, Identity};
use geminga_shard::sync::Stop;
use geminga_shard::{Budget, BufferPool, spawn};

use crate::config::{Keys, MetadataUrl, StoreFlags};
use crate::server::METADATA_FILE;

/// For a connection to the coord role, which paces itself.
const BUFFER_BYTES: usize = 8 << 20;

#[derive(clap::Args)]
#[command(
    after_help = "The store is found, and logged in to, by a node's own settings: give it the same \
                  --config, --set and GEMINGA_* variables.\ndocs/backup.md has the procedures."
)]
pub struct Args {
    #[command(subcommand)]
    command: MetadataCommand,
    #[command(flatten)]
    store: StoreFlags,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

pub fn run(args: Args, variables: impl IntoIterator<Item = (OsString, OsString)>) -> Result<()> {
    let names_directory = args.store.names_directory();
    let keys = Keys::for_command(args.store, variables)?;
    geminga_shard::block_on(async {
        let (store_use, mut kept) = (args.command.store_use(), None);
        let mut open = || {
            let (metadata, owner) = match keys.metadata.as_ref().filter(|_| !names_directory) {
                Some(url) => connect(url, &keys)?,
                None => open_directory(&keys.data_dir, store_use)?,
            };
            kept = Some(owner);
            Ok(metadata)
        };
        args.command.run(&mut open, args.json).await
    })?
}

/// A store, and what must live for as long as it is used.
type Opened = (Metadata, Box<dyn Any>);

fn connect(url: &MetadataUrl, keys: &Keys) -> Result<Opened> {
    Ok(match url {
        MetadataUrl::Coord(addresses) => {
            let identity = Identity {
                cluster_name: keys.cluster_name.0.clone(),
                cluster_id: None,
            };
            let pool = BufferPool::new(Budget::new(BUFFER_BYTES));
            let dialer = Dialer::new(identity, keys.transport()?, pool);
            let (client, driver) = served::connect(dialer, addresses.clone(), Stop::new());
            spawn(driver);
            (client.metadata(), Box::new(client))
        }
        MetadataUrl::Etcd(members) => {
            let etcd = Etcd::start(members, &keys.etcd)?;
            (etcd.metadata(), Box::new(etcd))
        }
        MetadataUrl::ZooKeeper(servers, path) => {
            let client = ZooKeeper::start(servers, path, &keys.zookeeper)?;
            (client.metadata(), Box::new(client))
        }
    })
}

fn open_directory(data_dir: &Path, store_use: StoreUse) -> Result<Opened> {
    let path = data_dir.join(METADATA_FILE);
    let exists = path.try_exists()?;
    ensure!(
        exists || store_use == StoreUse::Fill,
        "there is no {}; name a stopped server's directory with --data-dir, or a cluster's store \
         with --metadata",
        path.display()
    );
    if exists && embedded::is_replicated(&path)? {
        ensure!(
            store_use == StoreUse::Read,
            "{} is a coord member's, and changes only through its group; start the group, and \
             name it with --metadata",
            path.display()
        );
        return Ok((geminga_raft::read_stopped(&path)?, Box::new(())));
    }
    let embedded = Embedded::open(&path)?;
    Ok((embedded.metadata(), Box::new(embedded)))
}
