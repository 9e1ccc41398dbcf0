//! A run of confirmed entries within one ledger, and reading it from the bookies.

use std::ops::Range;
use std::rc::Rc;

use futures::FutureExt;
use geminga_bookie::{Entry, EntryHeader, LedgerId};

use crate::LogError;
use crate::chain::bytes_between;
use crate::log::Shared;

/// Has closing the log wait for a `read`, which must then be run to its end.
pub(crate) fn count_read<F: Future>(
    log: &Rc<Shared>,
    read: F,
) -> impl Future<Output = F::Output> + use<F> {
    let log = log.clone();
    log.reads.update(|count| count + 1);
    read.inspect(move |_| {
        log.reads.update(|count| count - 1);
        if log.closing.get() {
            log.stirred.notify_all();
        }
    })
}

pub(crate) struct Span {
    ledger: LedgerId,
    /// The offset of the ledger's entry 0.
    base: u64,
    pub offsets: Range<u64>,
    /// The ledger's mean stored size of an entry, rounded up.
    pub entry_bytes: usize,
}

impl Span {
    /// From `offset` to the end of its ledger. `None` if it is trimmed or not confirmed.
    pub fn at(log: &Shared, offset: u64) -> Option<Self> {
        let chain = log.chain.borrow();
        let index = chain.index_of(offset)?;
        let (start, end) = (chain.start_of(index), chain.start_of(index + 1));
        let bytes = bytes_between(start, end);
        Some(Self {
            ledger: chain.links[index].ledger,
            base: start.offset,
            offsets: offset..end.offset,
            entry_bytes: bytes.div_ceil(end.offset - start.offset) as usize + EntryHeader::BYTES,
        })
    }

    pub fn entries(&self) -> usize {
        (self.offsets.end - self.offsets.start) as usize
    }

    /// The first entry, and those after it that fit in `bytes_max`.
    pub async fn read(&self, log: &Shared, bytes_max: usize) -> Result<Vec<Entry>, LogError> {
        let index = || log.chain.borrow().index_of(self.offsets.start);
        let known = index().and_then(|at| log.chain.borrow().links[at].reader.clone());
        let reader = match known {
            Some(reader) => reader,
            None => Rc::new(log.shard.ledgers.reader(self.ledger).await?),
        };
        if let Some(at) = index() {
            log.chain.borrow_mut().links[at].reader = Some(reader.clone());
        }
        let first = self.offsets.start - self.base;
        let count = self.entries().min(bytes_max / EntryHeader::BYTES).max(1);
        let entries = first..first + count as u64;
        Ok(reader.read(entries, bytes_max, &log.shard.pool).await?)
    }
}
