//! The keys that changed most recently, from which a watch resumes on any member.

use std::collections::VecDeque;

use geminga_coord::Revision;
use geminga_coord::served::Changes;

/// What a key costs besides its text.
const KEY_BYTES: usize = 48;

/// An answer ends with the revision that takes it past this.
const ANSWER_BYTES: usize = 64 << 10;

pub(super) struct Ring {
    /// Every change above the first revision and up to the second is here.
    known: (Revision, Revision),
    keys: VecDeque<(Revision, String)>,
    bytes: usize,
    bytes_max: usize,
}

impl Ring {
    pub(super) fn new(revision: Revision, bytes_max: usize) -> Self {
        Self {
            known: (revision, revision),
            keys: VecDeque::new(),
            bytes: 0,
            bytes_max,
        }
    }

    pub(super) fn revision(&self) -> Revision {
        self.known.1
    }

    pub(super) fn advance(&mut self, revision: Revision, keys: Vec<(Revision, String)>) {
        self.known.1 = revision;
        self.bytes += keys.iter().map(|(_, key)| cost(key)).sum::<usize>();
        self.keys.extend(keys);
        while self.bytes > self.bytes_max
            && let Some((revision, key)) = self.keys.pop_front()
        {
            self.known.0 = revision;
            self.bytes -= cost(&key);
        }
    }

    pub(super) fn changes(&self, after: Revision) -> Option<Changes> {
        if after < self.known.0 {
            return None;
        }
        let first = self
            .keys
            .partition_point(|(revision, _)| *revision <= after);
        let (mut keys, mut bytes, mut through) = (Vec::new(), 0, after);
        for (revision, key) in self.keys.range(first..) {
            if bytes > ANSWER_BYTES && *revision > through {
                return Some(Changes { keys, through });
            }
            (bytes, through) = (bytes + cost(key), *revision);
            keys.push((*revision, key.clone()));
        }
        let through = after.max(self.revision());
        Some(Changes { keys, through })
    }
}

fn cost(key: &str) -> usize {
    KEY_BYTES + key.len()
}
