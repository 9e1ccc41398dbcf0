//! Opening a member's file, and what is read from it at the start.

use std::path::{Path, PathBuf};

use geminga_coord::SimulatedFile;
use geminga_coord::embedded::OpenError;
use geminga_coord::embedded::file::Kind;
use geminga_coord::embedded::tables::{LEASED, LEASES};
use geminga_coord::served::MemberId;
use geminga_shard::random;
use openraft::LogIdOptionExt;
use redb::{Builder, Database, WriteTransaction};

use super::entries::Entries;
use super::pieces;
use super::records::{Held, Standing};
use super::state::State;
use super::tables::{self, LOG, OUTCOMES, RECORDS, SPENT};
use super::writer;

/// Only tests have a reason to depart from the defaults.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// A write is decided, and its outcome remembered, for this many entries after its `after`.
    /// It is part of what the log means: members that differ in it would drift apart.
    pub outcome_entries: u64,
    /// How much of the log is kept for members that lag. One that needs more is sent a snapshot.
    pub log_entries: u64,
    pub log_bytes: u64,
    /// The memory for recently changed keys, from which watches resume.
    pub ring_bytes: usize,
    /// About how large a piece of a snapshot is.
    pub piece_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            // Ten seconds at 10,000 writes a second, which is twice as long as a client waits.
            outcome_entries: 100_000,
            log_entries: 10_000,
            log_bytes: 64 << 20,
            ring_bytes: 4 << 20,
            piece_bytes: 512 << 10,
        }
    }
}

#[derive(Clone)]
pub(super) enum Place {
    Path(PathBuf),
    Simulated(SimulatedFile),
}

impl Place {
    pub(super) fn name(&self) -> &Path {
        match self {
            Self::Path(path) => path,
            Self::Simulated(_) => Path::new("simulated.redb"),
        }
    }

    /// Zero if it cannot be told.
    pub(super) fn bytes(&self) -> u64 {
        match self {
            Self::Path(path) => path.metadata().map_or(0, |file| file.len()),
            Self::Simulated(file) => file.bytes(),
        }
    }
}

/// A member's file, opened, locked and checked. Any thread may open it and hand it to the group's.
pub struct StoreFile {
    pub(super) database: Database,
    pub(super) place: Place,
    pub(super) limits: Limits,
    pub(super) standing: Standing,
    pub(super) entries: Entries,
    pub(super) state: State,
    pub(super) leases: Vec<Held>,
}

impl StoreFile {
    /// Blocks, and reads the whole file. If there is none, it makes one for a new member.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, OpenError> {
        let path = path.as_ref();
        let opened = Kind::Replicated.open(path, &fill);
        Self::load(Place::Path(path.to_owned()), opened)
    }

    /// The same inside a simulation, where the file gets no threads.
    pub fn simulated(file: &SimulatedFile) -> Result<Self, OpenError> {
        let open = |builder: &Builder| builder.create_with_backend(file.open());
        let create = || Kind::Replicated.initialise(&open(&Builder::new())?, &fill);
        let created = if file.bytes() == 0 { create() } else { Ok(()) };
        let opened = created
            .map_err(|error| Kind::Replicated.explain(error))
            .and_then(|()| Kind::Replicated.load(file.bytes(), open));
        Self::load(Place::Simulated(file.clone()), opened)
    }

    pub fn with_limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Lets a new file pass for an old member, which a simulation must show to be unsafe.
    pub fn with_member(mut self, member: MemberId) -> Self {
        self.standing.member = member;
        self
    }

    fn load(place: Place, opened: Result<Database, String>) -> Result<Self, OpenError> {
        let read = |database| Self::read(database, place.clone());
        opened
            .and_then(|database| read(database).map_err(|error| Kind::Replicated.explain(error)))
            .map_err(|reason| OpenError::new(place.name(), reason))
    }

    pub(super) fn read(database: Database, place: Place) -> Result<Self, redb::Error> {
        let write = writer::begin(&database)?;
        let standing = tables::read_standing(&write.open_table(RECORDS)?)?;
        let mut entries = Entries::default();
        let first = standing.purged.next_index();
        tables::read_log(
            &write.open_table(LOG)?,
            first,
            u64::MAX,
            &mut |entry, bytes| {
                entries.found(entry.log_id, bytes);
            },
        )?;
        let (state, leases) = (State::load(&write)?, writer::all_leases(&write)?);
        pieces::discard(&write)?;
        // After a kill, what was read may be only in the page cache. Nothing is promised on it
        // before this sync.
        write.commit()?;
        Ok(Self {
            database,
            place,
            limits: Limits::default(),
            standing,
            entries,
            state,
            leases,
        })
    }
}

pub(super) fn fill(write: &WriteTransaction) -> Result<(), redb::Error> {
    write.open_table(LOG)?;
    write.open_table(LEASES)?;
    write.open_table(LEASED)?;
    write.open_table(SPENT)?;
    write.open_table(OUTCOMES)?;
    let standing = Standing {
        member: MemberId(random::u64().max(1)),
        ..Standing::default()
    };
    writer::store_standing(write, &standing)
}
