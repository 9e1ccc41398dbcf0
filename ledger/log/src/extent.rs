//! Questions about what a log holds: its ends, the positions of its entries, and their bytes.

use crate::chain::bytes_between;
use crate::log::Kind;
use crate::{Entry, Log, LogError, Offset, Position, volatile};

impl Log {
    /// The first entry that is not trimmed.
    pub fn start(&self) -> Offset {
        Offset(self.0.start())
    }

    /// After the last confirmed entry.
    pub fn end(&self) -> Offset {
        Offset(self.0.end())
    }

    /// `None` outside `start()..end()`, except that a volatile log knows those before its start.
    pub fn position(&self, offset: Offset) -> Option<Position> {
        self.0.chain.borrow().position(offset.0)
    }

    /// `None` unless a confirmed, untrimmed entry has exactly this position.
    pub fn offset(&self, position: Position) -> Option<Offset> {
        let offset = self.offset_at_or_after(position.ledger.0, position.entry.0);
        (self.position(offset) == Some(position)).then_some(offset)
    }

    /// The first entry at or after a position that need not exist; `end()` if there is none.
    pub fn offset_at_or_after(&self, ledger: u64, entry: u64) -> Offset {
        Offset(self.0.chain.borrow().offset_at_or_after(ledger, entry)).max(self.start())
    }

    /// The time of the last confirmed entry, even if it is trimmed. 0 if there has been none.
    pub fn last_time_ms(&self) -> u64 {
        self.0.chain.borrow().end.totals.time_ms
    }

    /// The payload bytes in `start()..end()`.
    pub fn stored_bytes(&self) -> u64 {
        let chain = self.0.chain.borrow();
        match self.0.kind {
            Kind::Volatile => volatile::kept_bytes(&self.0),
            _ => bytes_between(chain.start(), chain.end),
        }
    }

    /// The payload bytes from `offset` to the end. Reads at most that one entry, and is an estimate
    /// if an object store does not give it [soon](Log::rough).
    pub async fn bytes_from(&self, offset: Offset) -> Result<u64, LogError> {
        if offset >= self.end() {
            return Ok(0);
        }
        if offset > self.start()
            && let Some(Entry { header, .. }) = self.rough().entry(offset).await?
        {
            let end = self.0.chain.borrow().end.totals.bytes;
            return Ok(end.saturating_sub(header.bytes_total) + u64::from(header.length));
        }
        Ok(self.estimated_bytes_from(offset))
    }

    /// The same with no read. Unless the entry is cached, its ledger's are taken to be of one size.
    pub fn estimated_bytes_from(&self, offset: Offset) -> u64 {
        let chain = self.0.chain.borrow();
        let end = chain.end.totals.bytes;
        let index = match chain.index_of(offset.0) {
            _ if offset >= self.end() => return 0,
            Some(index) if offset > self.start() => index,
            _ => return self.stored_bytes(),
        };
        if let Some(Entry { header, .. }) = self.0.tail.get(offset.0) {
            return end.saturating_sub(header.bytes_total) + u64::from(header.length);
        }
        let (first, next) = (chain.start_of(index), chain.start_of(index + 1));
        let part = u128::from(bytes_between(first, next)) * u128::from(next.offset - offset.0);
        (part / u128::from(next.offset - first.offset)) as u64 + bytes_between(next, chain.end)
    }
}
