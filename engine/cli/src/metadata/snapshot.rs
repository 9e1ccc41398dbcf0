//! Copying a store as it was at one moment, although its pages are read one after another.
//!
//! A store at rest is read twice, and the same revisions both times prove the copy. A busy one is
//! watched while it is read. The keys that changed are read again between two **marks**, which are
//! writes of this process's own that the watch reports in order. Once none of those keys changes
//! between the marks, the copy is the store as of the first. A watch is only a hint, so a second
//! reading then checks that whatever differs has changed after that mark.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::channel::mpsc::{self, UnboundedReceiver};
use futures::future::{Either, select};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use geminga_coord::{LeaseId, Metadata, MetadataError, Revision, Txn, Versioned, record};
use geminga_ledger_client::restore::{MEMBERS_PREFIX, Origin};
use geminga_shard::{planted, random, time};

use super::file::{Backup, Draft, Row};

/// Of all of Geminga's keys.
const ROOT: &str = "/";
const MARKS_PREFIX: &str = "/backups/";

const PAGE_ROWS: usize = 256;
const READS_AT_ONCE: usize = 64;

const ATTEMPTS_MAX: usize = 8;
/// Of reading between two marks. Each takes a few round trips.
const ROUNDS_MAX: usize = 1000;
/// For the watch to report a mark.
const MARK_TIME_MAX: Duration = Duration::from_secs(10);
const MARKS_LEASE: Duration = Duration::from_secs(60);

pub(super) struct Snapshot {
    pub draft: Draft,
    pub keys: u64,
    /// Whether the store changed meanwhile.
    pub was_busy: bool,
}

/// Writes the keys that have no lease to a draft beside `target`.
pub(super) async fn take(metadata: &Metadata, target: &Path) -> Result<Snapshot> {
    let mut last = None;
    for attempt in 0..ATTEMPTS_MAX {
        let taken = match attempt {
            0 => at_rest(metadata, target).await,
            _ => watched(metadata, target).await,
        };
        match taken {
            Ok(Some(snapshot)) => return Ok(snapshot),
            Ok(None) => last = None,
            Err(error) if matches!(error.downcast_ref(), Some(MetadataError::Unavailable(_))) => {
                last = Some(error)
            }
            Err(error) => return Err(error),
        }
    }
    match last {
        Some(error) => Err(error),
        None => bail!("the store changed too fast to be copied as of one moment; try again"),
    }
}

async fn at_rest(metadata: &Metadata, target: &Path) -> Result<Option<Snapshot>> {
    let (mut draft, keys) = copy(metadata, target).await?;
    let is_same = compare(metadata, draft.end()?, |_, _| false).await?;
    Ok(is_same.then_some(Snapshot {
        draft,
        keys,
        was_busy: false,
    }))
}

async fn watched(metadata: &Metadata, target: &Path) -> Result<Option<Snapshot>> {
    // A watch that falls behind is ended, so its hints wait here.
    let (sender, hints) = mpsc::unbounded();
    let relay = metadata.watch(ROOT).await?.map(Ok).forward(sender);
    let marks = Marks { metadata, hints };
    match select(pin!(relay), pin!(copy_and_catch_up(marks, target))).await {
        Either::Left(_) => Ok(None),
        Either::Right((taken, _)) => taken,
    }
}

async fn copy_and_catch_up(mut marks: Marks<'_>, target: &Path) -> Result<Option<Snapshot>> {
    let metadata = marks.metadata;
    let (mut rough, _) = copy(metadata, target).await?;
    let Some(moment) = marks.find_moment().await? else {
        return Ok(None);
    };
    let (mut draft, keys) = amend(rough.end()?, moment.amendments, target)?;
    let mut differing = Vec::new();
    let may_differ = |key: &str, now: Option<Revision>| {
        differing.push(key.to_owned());
        now.is_none_or(|revision| revision > moment.revision)
    };
    if !compare(metadata, draft.end()?, may_differ).await? {
        return Ok(None);
    }
    let (lease, mut later) = (metadata.grant(MARKS_LEASE).await?.id, moment.later);
    marks.mark(lease, &mut later).await?;
    metadata.revoke(lease).await?;
    let is_explained = differing.iter().all(|key| later.contains(key));
    Ok(is_explained.then_some(Snapshot {
        draft,
        keys,
        was_busy: true,
    }))
}

/// A moment at which the whole store is known.
struct Moment {
    revision: Revision,
    /// What the keys that changed during the copying then were.
    amendments: BTreeMap<String, Option<Row>>,
    /// Some of the keys that have changed since.
    later: BTreeSet<String>,
}

struct Marks<'a> {
    metadata: &'a Metadata,
    hints: UnboundedReceiver<String>,
}

impl Marks<'_> {
    async fn find_moment(&mut self) -> Result<Option<Moment>> {
        let metadata = self.metadata;
        let (lease, began) = (metadata.grant(MARKS_LEASE).await?.id, time::now());
        let (mut amendments, mut changed) = (BTreeMap::new(), BTreeSet::new());
        let (mut revision, mut moment) = (self.mark(lease, &mut changed).await?, None);
        for _ in (0..ROUNDS_MAX).take_while(|_| began.elapsed() < MARKS_LEASE / 2) {
            let reads = stream::iter(&changed).map(|key| metadata.get(key));
            let read: Vec<_> = reads.buffered(READS_AT_ONCE).try_collect().await?;
            let mut later = BTreeSet::new();
            let next = self.mark(lease, &mut later).await?;
            let mut is_still = true;
            for (key, stored) in changed.into_iter().zip(read) {
                let is_leased = stored.as_ref().is_some_and(|it| it.lease.is_some());
                is_still &= is_leased || !later.contains(&key);
                amendments.insert(key.clone(), stored.and_then(|it| unleased((key, it))));
            }
            if is_still || planted("a_backup_takes_keys_that_changed_again") {
                moment = Some(Moment {
                    revision,
                    amendments,
                    later,
                });
                break;
            }
            (revision, changed) = (next, later);
        }
        metadata.revoke(lease).await?;
        Ok(moment)
    }

    /// Makes a mark, and adds to `changed` the keys that have changed between it and the last.
    async fn mark(&mut self, lease: LeaseId, changed: &mut BTreeSet<String>) -> Result<Revision> {
        let key = format!("{MARKS_PREFIX}{:016x}", random::u64());
        let txn = Txn::new().if_absent(&key);
        let txn = txn.put_leased(&key, record::seal(1, &[]), lease);
        let lost = |what: &str| MetadataError::Unavailable(what.to_owned());
        let revision = (self.metadata.settle(txn).await)
            .context("a backup of a store that is in use must write to it")?
            .ok_or_else(|| lost("the backup's lease ran out"))?;
        let until_mark = async {
            while let Some(hint) = self.hints.next().await {
                if hint == key {
                    return true;
                } else if !hint.starts_with(MARKS_PREFIX) {
                    changed.insert(hint);
                }
            }
            false
        };
        match time::timeout(MARK_TIME_MAX, until_mark).await {
            Ok(true) => Ok(revision),
            _ => Err(lost("its watch has fallen silent").into()),
        }
    }
}

fn unleased((key, stored): (String, Versioned)) -> Option<Row> {
    stored.lease.is_none().then_some(Row {
        key,
        revision: stored.revision,
        value: stored.value,
    })
}

/// The store's rows that have no lease, in order.
struct Listing {
    pages: BoxStream<'static, Result<Vec<(String, Versioned)>, MetadataError>>,
    rows: VecDeque<Row>,
}

impl Listing {
    fn of(metadata: &Metadata) -> Self {
        Self {
            pages: metadata.pages(ROOT, PAGE_ROWS).fuse().boxed(),
            rows: VecDeque::new(),
        }
    }

    async fn next_row(&mut self) -> Result<Option<Row>, MetadataError> {
        while self.rows.is_empty()
            && let Some(page) = self.pages.try_next().await?
        {
            self.rows.extend(page.into_iter().filter_map(unleased));
        }
        Ok(self.rows.pop_front())
    }
}

fn new_draft(target: &Path, was_running: bool) -> Result<Draft> {
    let (id, taken_ms) = (random::u64(), time::wall_ms());
    Draft::beside(
        target,
        Origin {
            id,
            taken_ms,
            was_running,
        },
    )
}

async fn copy(metadata: &Metadata, target: &Path) -> Result<(Draft, u64)> {
    let was_running = !metadata.list(MEMBERS_PREFIX, None, 1).await?.is_empty();
    let mut draft = new_draft(target, was_running)?;
    let (mut listing, mut keys) = (Listing::of(metadata), 0);
    while let Some(row) = listing.next_row().await? {
        draft.push(&row)?;
        keys += 1;
    }
    Ok((draft, keys))
}

fn amend(
    mut rough: Backup,
    amendments: BTreeMap<String, Option<Row>>,
    target: &Path,
) -> Result<(Draft, u64)> {
    let (mut draft, mut keys) = (new_draft(target, true)?, 0);
    let mut push = |row: &Row| draft.push(row).map(|()| keys += 1);
    let mut newer = amendments.values().flatten().peekable();
    while let Some(row) = rough.next_row()? {
        while let Some(earlier) = newer.next_if(|it| it.key < row.key) {
            push(earlier)?;
        }
        if !amendments.contains_key(&row.key) {
            push(&row)?;
        }
    }
    newer.try_for_each(push)?;
    Ok((draft, keys))
}

/// Whether the store is still as in `copy`, but for the keys that `may_differ` with the revision
/// that they have now, if any.
async fn compare(
    metadata: &Metadata,
    mut copy: Backup,
    mut may_differ: impl FnMut(&str, Option<Revision>) -> bool,
) -> Result<bool> {
    let mut listing = Listing::of(metadata);
    let (mut copied, mut stored) = (copy.next_row()?, listing.next_row().await?);
    while let Some(key) = (copied.iter().chain(&stored).map(|it| it.key.clone())).min() {
        let [then, now] = [&mut copied, &mut stored].map(|row| row.take_if(|it| it.key == key));
        if then != now && !may_differ(&key, now.as_ref().map(|it| it.revision)) {
            return Ok(false);
        }
        if then.is_some() {
            copied = copy.next_row()?;
        }
        if now.is_some() {
            stored = listing.next_row().await?;
        }
    }
    Ok(true)
}
