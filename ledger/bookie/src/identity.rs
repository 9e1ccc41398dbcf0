//! The identity that ties a bookie's directories to each other and to their metadata store.
//!
//! Formatting writes the cluster record, the directories' identity files and the first manifest,
//! and registers the bookie last. So a registered bookie must have all of them, and one that is
//! not registered holds no data and may finish what a crash interrupted. Only a bookie with peers
//! may have data and no registration: they gave it up for lost.

use std::path::Path;

use geminga_coord::{Metadata, MetadataError, RecordError, Txn, record};
use geminga_journal::{IoContext, Manifest, Reads, StorageError};
use geminga_shard::{fs, random};

use crate::format::identity::{CHECK_FLAGS, Identity, Role};
use crate::site::FileKind;
use crate::{BookieId, OpenError, Options, Redundancy, Registration};

pub const CLUSTER_KEY: &str = "/cluster";
/// A restore writes this first, and the cluster's record last.
pub const RESTORE_KEY: &str = "/restore";
const RECORD_VERSION: u16 = 1;

struct Directory<'a> {
    path: &'a Path,
    role: Role,
    found: Option<Identity>,
    has_data: bool,
}

/// Checks the identity, or makes one if the directories are all new. A bookie without peers needs
/// a new metadata store too. Returns the bookie's id and the cluster's.
pub(crate) async fn establish(
    options: &Options,
    metadata: &Metadata,
) -> Result<(BookieId, u128), OpenError> {
    let mut dirs = Vec::new();
    for (path, role) in Role::of(&options.journal_dir, &options.ledger_dir) {
        let dir = Directory::inspect(path, role).await;
        dirs.push(dir.map_err(|error| options.unreadable(error))?);
    }
    let known = dirs.iter().find_map(|dir| Some((dir.path, dir.found?)));
    let formatted = known.map(|known| known.0);
    let cluster = join_cluster(metadata, &options.cluster_name, formatted).await?;
    let bookie = known.map_or_else(|| BookieId(random_id()), |(_, found)| found.bookie);
    // A lone bookie has no peer to copy from, so it cannot come back empty under a new id. This is
    // read first, so that a registration which a crashed start sent cannot pass for another's.
    let is_alone = options.redundancy == Redundancy::Alone;
    let any_registered = is_alone
        && !metadata
            .list(Registration::PREFIX, None, 1)
            .await?
            .is_empty();
    let is_registered = Registration::fetch(metadata, bookie).await?.is_some();
    let is_forgotten = !is_alone && !is_registered && dirs.iter().any(|dir| dir.has_data);
    let was_registered = is_registered || is_forgotten;
    let in_use = any_registered || was_registered;
    let wanted = |dir: &Directory<'_>| Identity {
        bookie,
        cluster,
        role: dir.role,
        journal: known.map_or(0, |(_, found)| found.journal),
    };
    for dir in &dirs {
        if let Some(problem) = dir.problem(&wanted(dir), was_registered, in_use) {
            let path = dir.path.display();
            let refusal = OpenError::Identity(format!("{path} {problem}: {CHECK_FLAGS}"));
            return Err(match dir.found {
                Some(_) => refusal,
                None => options.lost(refusal),
            });
        }
    }
    if is_forgotten {
        register_again(metadata, bookie, cluster).await?;
    } else if !is_registered {
        for dir in &dirs {
            wanted(dir).write(dir.path).await?;
        }
        Manifest::replace(&options.ledger_dir, bookie.stamp(), &[], 0).await?;
        register(metadata, bookie, cluster).await?;
    }
    Ok((bookie, cluster))
}

async fn register(
    metadata: &Metadata,
    bookie: BookieId,
    cluster: u128,
) -> Result<(), MetadataError> {
    let (key, value) = (
        Registration::key(bookie),
        Registration::new(cluster).encode(),
    );
    let register = Txn::new().if_absent(&key).put(&key, value);
    metadata.settle(register).await.map(drop)
}

/// Safe, since the bookie still has all that it ever confirmed. It has only missed deletions.
pub(crate) async fn register_again(
    metadata: &Metadata,
    bookie: BookieId,
    cluster: u128,
) -> Result<(), MetadataError> {
    register(metadata, bookie, cluster).await?;
    tracing::warn!(
        %bookie,
        "this bookie had been given up for lost, and has joined again. It keeps the ledgers that \
         were deleted meanwhile: to get their space back, run `geminga admin bookies decommission \
         {bookie}`, then stop the node and empty its journal and ledger directories"
    );
    Ok(())
}

/// The id of the cluster called `name`, which the first caller creates. A node with a bookie opens
/// its storage first, so that old directories do not found a new cluster in an empty store.
pub async fn cluster_id(metadata: &Metadata, name: &str) -> Result<u128, OpenError> {
    join_cluster(metadata, name, None).await
}

/// Reads the cluster record, creating it unless `formatted` names a directory that needs one.
async fn join_cluster(
    metadata: &Metadata,
    name: &str,
    formatted: Option<&Path>,
) -> Result<u128, OpenError> {
    let mut has_tried = false;
    let stored = loop {
        if let Some(stored) = metadata.get(CLUSTER_KEY).await? {
            break stored.value;
        }
        if (has_tried || formatted.is_some()) && metadata.get(RESTORE_KEY).await?.is_some() {
            return Err(OpenError::Identity(
                "the metadata store is only partly restored: let `geminga metadata restore` end, \
                 or run it again, before starting a broker or a bookie"
                    .to_owned(),
            ));
        }
        if let Some(dir) = formatted {
            return Err(OpenError::Identity(format!(
                "{} belongs to a cluster, but the metadata store is empty: restore the metadata, \
                 or remove the directory to start afresh",
                dir.display()
            )));
        }
        let body = [&random_id().to_le_bytes(), name.as_bytes()].concat();
        let value = record::seal(RECORD_VERSION, &body);
        let is_empty = Txn::new().if_absent(CLUSTER_KEY).if_absent(RESTORE_KEY);
        metadata.settle(is_empty.put(CLUSTER_KEY, value)).await?;
        has_tried = true;
    };
    let (id, stored_name) = cluster_in(&stored).map_err(MetadataError::from)?;
    if stored_name != name {
        return Err(OpenError::Identity(format!(
            "the metadata belongs to cluster {stored_name:?}, not {name:?}: start with that \
             --cluster-name, or with another --data-dir or --metadata"
        )));
    }
    Ok(id)
}

/// The id and the name in a cluster's record.
pub fn cluster_in(sealed: &[u8]) -> Result<(u128, String), RecordError> {
    let (_, body) = record::open(CLUSTER_KEY, sealed, RECORD_VERSION)?;
    let too_short = || RecordError::damaged(CLUSTER_KEY, "it is too short");
    let (id, name) = body.split_first_chunk().ok_or_else(too_short)?;
    let name = String::from_utf8_lossy(name).into_owned();
    Ok((u128::from_le_bytes(*id), name))
}

fn random_id() -> u128 {
    u128::from(random::u64()) << 64 | u128::from(random::u64())
}

impl<'a> Directory<'a> {
    async fn inspect(path: &'a Path, role: Role) -> Result<Self, StorageError> {
        let names = fs::list(path).await.doing("list", path)?;
        Ok(Self {
            path,
            role,
            found: Identity::read(path, Reads::Direct).await?,
            has_data: names.iter().any(|name| FileKind::parse(name).is_some()),
        })
    }

    fn problem(&self, wanted: &Identity, registered: bool, in_use: bool) -> Option<&'static str> {
        let has_run = in_use || self.has_data;
        let Some(found) = self.found else {
            return has_run.then_some("has no identity file, yet this server has run before");
        };
        let unknown = "belongs to a bookie that the metadata store does not know";
        found
            .mismatch(wanted)
            .or((has_run && !registered).then_some(unknown))
    }
}
