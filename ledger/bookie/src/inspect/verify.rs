//! Checking every checksum, and that the ledger directory, indexes and segments agree.

use std::collections::BTreeMap;
use std::path::Path;

use geminga_journal::block::{self, Stamp};
use geminga_journal::{Manifest, Reads, Source, StorageError};

use super::{Inspector, now, numbered};
use crate::catalog::state::{SegmentInfo, State};
use crate::format::identity::Role;
use crate::format::index::{Span, spans_in};
use crate::format::row::Extent;
use crate::site::{FileId, FileKind, Place};

const READ_BLOCKS: u32 = 256;

/// How much was checked. [`Inspector::damage`] has what was found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Verified {
    pub files: u64,
    /// Sound ones, with those of deleted ledgers whose space has not come back yet.
    pub entries: u64,
}

impl Inspector {
    pub fn verify(&self) -> Verified {
        let identities = Role::of(&self.journal_dir, &self.ledger_dir).len() as u64;
        let mut verified = Verified {
            files: identities + 1,
            entries: 0,
        };
        match &self.state {
            Some(state) => self.verify_listed(state, &mut verified),
            None => self.verify_blocks_alone(&mut verified),
        }
        verified
    }

    fn verify_listed(&self, state: &State, verified: &mut Verified) {
        let mut live: BTreeMap<FileId, Vec<Extent>> = BTreeMap::new();
        for row in self.sealed_rows(state, |_| true).into_values() {
            if let Some(extent) = row.extent() {
                live.entry(extent.segment).or_default().push(extent);
            }
        }
        verified.files += state.runs.len() as u64;
        for (&id, info) in &state.segments {
            let (summary, entries) = self.summarise(id, info);
            verified.entries += entries;
            verified.files += 1 + u64::from(info.sealed);
            if info.sealed {
                let extents = live.get(&id).map_or(&[][..], Vec::as_slice);
                self.cross_check(state, id, info, &summary.spans, extents);
            }
        }
    }

    /// Blames a file for a disagreement only if those it is compared with are sound.
    fn cross_check(
        &self,
        state: &State,
        id: FileId,
        info: &SegmentInfo,
        scanned: &[Span],
        extents: &[Extent],
    ) {
        let mut indexed = Vec::new();
        self.scan_table(FileKind::Index, id, |words| {
            indexed.push(Span::decode(words));
            Ok(())
        });
        let segment = self.path(FileKind::Segment, id);
        let is_lost = |&run: &FileId| self.is_damaged(&self.path(FileKind::Run, run));
        if self.is_damaged(&segment) || state.runs.keys().any(is_lost) {
            return;
        }
        for extent in extents {
            let (spans, ledger) = (spans_in(scanned, extent), extent.ledger);
            if spans.iter().map(|span| u64::from(span.bytes)).sum::<u64>() != extent.bytes.into() {
                self.note_damage(&segment, format!("it lacks entries of ledger {ledger}"));
            } else if spans_in(&indexed, extent) != spans {
                let why = format!("it disagrees with its segment on ledger {ledger}");
                self.note_damage(&self.path(FileKind::Index, id), why);
            }
        }
        if extents.iter().map(|it| u64::from(it.bytes)).sum::<u64>() != info.live_bytes.into() {
            let why = format!("it miscounts the live bytes of {}", segment.display());
            self.note_damage(&self.ledger_dir.join(Manifest::NAME), why);
        }
    }

    /// With no manifest there is no telling what each file should hold, but checksums still speak.
    fn verify_blocks_alone(&self, verified: &mut Verified) {
        self.noting(now(check_blocks(&self.ledger_dir.join(Manifest::NAME))));
        for place in [Place::Journal, Place::Ledgers] {
            let files = self.noting(numbered(self.dir(place))).unwrap_or_default();
            for (kind, id) in files.into_iter().filter(|(_, id)| id.place() == place) {
                self.noting(now(check_blocks(&self.path(kind, id))));
                verified.files += 1;
            }
        }
    }
}

async fn check_blocks(path: &Path) -> Result<(), StorageError> {
    let source = Source::open(path, Reads::Plain).await?;
    for first in (0..source.blocks().await?).step_by(READ_BLOCKS as usize) {
        let blocks = source.read(first, READ_BLOCKS).await?;
        for (index, bytes) in (u64::from(first)..).zip(blocks.chunks(block::BYTES)) {
            if bytes != [0; block::BYTES] && Stamp::read(bytes).is_err() {
                let why = format!("block {index} is unreadable");
                return Err(StorageError::damaged(path, why));
            }
        }
    }
    Ok(())
}
