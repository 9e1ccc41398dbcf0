//! `geminga metadata`: opening whichever store a node's settings name, for a command of its own.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, ensure};
use geminga_cli::{MetadataCommand, StoreUse};
use geminga_coord::Opened;
use geminga_coord::embedded::{self, Embedded};

use crate::config::{Keys, StoreFlags};
use crate::server::METADATA_FILE;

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
            let opened = match keys.metadata.as_ref().filter(|_| !names_directory) {
                Some(url) => url.connect(
                    &keys.cluster_name.0,
                    || keys.transport(),
                    &keys.etcd,
                    &keys.zookeeper,
                )?,
                None => open_directory(&keys.data_dir, store_use)?,
            };
            Ok(kept.insert(opened).metadata.clone())
        };
        args.command.run(&mut open, args.json).await
    })?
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
        return Ok(Opened::new(geminga_raft::read_stopped(&path)?, ()));
    }
    let embedded = Embedded::open(&path)?;
    Ok(Opened::new(embedded.metadata(), embedded))
}
