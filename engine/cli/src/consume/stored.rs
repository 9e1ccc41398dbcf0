//! `geminga inspect messages`: prints the messages in a stopped bookie's ledgers, as `consume --json`
//! does, which is the way to those that no topic lists.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::ops::ControlFlow;

use anyhow::{Result, bail};
use bytes::Bytes;
use geminga_bookie::LedgerId;
use geminga_bookie::inspect::{Inspector, StoredEntry};
use geminga_netproto::client::{Assembled, Assembler, Delivery, MessageId};

use super::Style;
use super::line::Line;
use super::printer::{BODY_BYTES_MAX, unpack};

/// A chunked message may run on from one of the `ledgers` into the next.
pub(crate) fn print_stored(
    inspector: &Inspector,
    ledgers: &[u64],
    raw: bool,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (mut assembler, mut unreadable) = (Assembler::new(BODY_BYTES_MAX), 0u64);
    for &ledger in ledgers {
        let (mut printed, mut seen) = (Ok(()), BTreeSet::new());
        let is_known = inspector.entries(LedgerId(ledger), |stored| {
            // Repair may have stored an entry twice.
            if seen.insert(stored.header.entry) {
                match lines(&mut assembler, &stored, raw) {
                    Ok(lines) => printed = out.write_all(&lines),
                    Err(error) => {
                        unreadable += 1;
                        writeln!(io::stderr(), "passed over: {error:#}").ok();
                    }
                }
            }
            match printed {
                Ok(()) => ControlFlow::Continue(()),
                Err(_) => ControlFlow::Break(()),
            }
        });
        printed?;
        crate::inspect::require_known(inspector, LedgerId(ledger), is_known)?;
    }
    out.flush()?;
    match unreadable {
        0 => Ok(()),
        count => Err(io::Error::other(format!(
            "could not read {count} entries as messages; a ledger may also hold a subscription's \
             acks or a broker's own records"
        ))),
    }
}

fn lines(assembler: &mut Assembler, stored: &StoredEntry<'_>, raw: bool) -> Result<Vec<u8>> {
    let id = MessageId {
        ledger: stored.header.ledger.0 as i64,
        entry: stored.header.entry.0 as i64,
    };
    let delivery = Delivery {
        id,
        redelivery_count: 0,
        ack_set: Vec::new(),
        stored: Bytes::copy_from_slice(stored.payload),
    };
    let delivery = match assembler.take(0, delivery)? {
        Assembled::Whole { delivery, .. } => delivery,
        Assembled::Partial => return Ok(Vec::new()),
        Assembled::Stray => bail!("entry {id} is a chunk without those before it"),
    };
    let style = Style {
        raw,
        json: true,
        keep_going: true,
        little_endian: false,
    };
    let ((metadata, messages), mut lines) = (unpack(&delivery, style)?, Vec::new());
    for message in &messages {
        let line = Line {
            topic: None,
            metadata: &metadata,
            message,
        };
        lines.extend_from_slice(&line.render(None, style)?);
        lines.push(b'\n');
    }
    Ok(lines)
}
