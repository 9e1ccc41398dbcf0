//! `geminga move-journal`: gives a stopped node's journal another directory.

use std::io::{self, Write};
use std::path::PathBuf;

use bytesize::ByteSize;
use geminga_bookie::Moved;

use crate::storage_dirs::{StorageDirs, canonical};

#[derive(clap::Args)]
#[command(after_help = "If it is interrupted, run the same command again.")]
pub struct MoveJournalArgs {
    /// The journal's new directory, which is created if need be
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    #[command(flatten)]
    dirs: StorageDirs,
}

pub fn move_journal(args: MoveJournalArgs) -> anyhow::Result<()> {
    let ([from, ledger_dir], to) = (args.dirs.resolve(), canonical(&args.to));
    let moving = geminga_bookie::move_journal(&ledger_dir, &from, &to);
    let Moved { files, bytes } = geminga_shard::block_on(moving)??;
    // It has moved, whether or not anyone is left to hear it.
    let _ = writeln!(
        io::stdout(),
        "Copied {files} files, {}. From now on, start this node with --journal-dir {}",
        ByteSize(bytes),
        to.display()
    );
    Ok(())
}
