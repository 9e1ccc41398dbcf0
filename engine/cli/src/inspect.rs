//! `geminga inspect`: shows and checks a stopped node's storage.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::bail;
use geminga_bookie::LedgerId;
use geminga_bookie::inspect::Inspector;
use serde_json::{Value, json};

use crate::dates;
use crate::storage_dirs::StorageDirs;
use crate::table::{Table, cell, json_name};

#[derive(clap::Args)]
pub struct InspectArgs {
    #[command(subcommand)]
    subject: Subject,
    #[command(flatten)]
    dirs: StorageDirs,
    /// Print JSON in place of a table
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Subject {
    #[command(flatten)]
    Storage(View),
    /// Check and describe one object of an offloaded ledger
    Object {
        /// The object, or a download of it
        file: PathBuf,
    },
}

#[derive(Clone, PartialEq, clap::Subcommand)]
enum View {
    /// Show which bookie and cluster the files belong to
    Identity,
    /// List the segments, and how much of each is live
    Segments,
    /// List the ledgers, with their entry ranges and fences
    Ledgers,
    /// List one ledger's entries
    Entries {
        /// The ledger's id, which is the first part of a message id
        ledger: u64,
    },
    /// Print the messages in ledgers, as a JSON object each
    Messages {
        /// The ledgers' ids, oldest first
        #[arg(required = true)]
        ledgers: Vec<u64>,
        /// Print every value in Base64, even if it is encrypted
        #[arg(long)]
        raw: bool,
    },
    /// Check every checksum, and name each damaged file
    Verify,
}

/// Prints what can be read. Any damage met on the way is then an error.
pub fn inspect(args: InspectArgs) -> anyhow::Result<()> {
    let view = match args.subject {
        Subject::Storage(view) => view,
        Subject::Object { file } => {
            let fields = crate::inspect_object::fields(&file)?;
            return Ok(print_fields(&mut io::stdout(), args.json, fields)?);
        }
    };
    let dirs = args.dirs.resolve();
    let inspector = Inspector::open(&dirs[0], &dirs[1])?;
    let mut printer = Printer {
        inspector: &inspector,
        out: BufWriter::new(io::stdout().lock()),
        json: args.json,
    };
    let printed = match view {
        View::Identity => printer.identity(&dirs[0], &dirs[1]),
        View::Segments => printer.segments(),
        View::Ledgers => printer.ledgers(),
        View::Entries { ledger } => printer.entries(LedgerId(ledger)),
        View::Messages { ref ledgers, raw } => {
            crate::consume::print_stored(&inspector, ledgers, raw, &mut printer.out)
        }
        View::Verify => printer.verify(),
    };
    match printed.and_then(|()| printer.out.flush()) {
        // A reader such as `head` has seen enough.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
        outcome => outcome?,
    }
    let damage = inspector.damage();
    if view != View::Verify {
        for error in damage.values() {
            eprintln!("{}", cell(&json!(error.to_string())));
        }
    }
    match damage.len() {
        0 => Ok(()),
        1 => bail!("1 file is damaged or unreadable"),
        count => bail!("{count} files are damaged or unreadable"),
    }
}

struct Printer<'a, W> {
    inspector: &'a Inspector,
    out: W,
    json: bool,
}

impl<W: Write> Printer<'_, W> {
    fn identity(&mut self, journal_dir: &Path, ledger_dir: &Path) -> io::Result<()> {
        let inspector = self.inspector;
        let cluster = inspector.cluster().map(|id| format!("{id:032x}"));
        let fields = [
            ("bookie", json!(inspector.bookie().map(|id| id.to_string()))),
            ("cluster", json!(cluster)),
            ("journal_dir", path(journal_dir)),
            ("ledger_dir", path(ledger_dir)),
            ("stopped_cleanly", json!(inspector.stopped_cleanly())),
            ("in_limbo", json!(inspector.in_limbo())),
        ];
        print_fields(&mut self.out, self.json, fields.into())
    }

    fn segments(&mut self) -> io::Result<()> {
        let names = ["file", "sealed", "bytes", "live_bytes"];
        let mut table = Table::new(&mut self.out, self.json, names);
        for segment in self.inspector.segments() {
            table.push([
                path(&segment.path),
                json!(segment.sealed),
                json!(segment.bytes),
                json!(segment.live_bytes),
            ])?;
        }
        table.finish()
    }

    fn ledgers(&mut self) -> io::Result<()> {
        let names = [
            "ledger",
            "fenced",
            "suspect",
            "bytes",
            "segments",
            "last_confirmed",
            "entries",
        ];
        let mut table = Table::new(&mut self.out, self.json, names);
        for ledger in self.inspector.ledgers() {
            let ranges = ledger.entries.iter();
            table.push([
                json!(ledger.ledger.0),
                json!(ledger.fenced),
                json!(ledger.suspect),
                json!(ledger.bytes),
                json!(ledger.segments),
                json!(ledger.last_confirmed.map(|entry| entry.0)),
                ranges.map(|it| json!([it.start().0, it.end().0])).collect(),
            ])?;
        }
        table.finish()
    }

    fn entries(&mut self, ledger: LedgerId) -> io::Result<()> {
        let names = [
            "entry",
            "last_confirmed",
            "time",
            "messages",
            "bytes",
            "offset",
            "file",
        ];
        let mut table = Table::new(&mut self.out, self.json, names);
        let mut printed = Ok(());
        let known = self.inspector.entries(ledger, |stored| {
            let header = stored.header;
            printed = table.push([
                json!(header.entry.0),
                json!(header.last_confirmed.map(|entry| entry.0)),
                json!(dates::in_millis(header.time_ms)),
                json!(header.messages),
                json!(header.length),
                json!(stored.offset),
                path(stored.segment),
            ]);
            match printed {
                Ok(()) => ControlFlow::Continue(()),
                Err(_) => ControlFlow::Break(()),
            }
        });
        printed?;
        require_known(self.inspector, ledger, known)?;
        table.finish()
    }

    fn verify(&mut self) -> io::Result<()> {
        let verified = self.inspector.verify();
        let (files, entries, damage) = (verified.files, verified.entries, self.inspector.damage());
        if self.json {
            let damaged = damage
                .iter()
                .map(|(file, error)| json!({"file": path(file), "problem": error.to_string()}));
            let damaged: Value = damaged.collect();
            let report = json!({"files": files, "entries": entries, "damaged": damaged});
            return writeln!(self.out, "{report}");
        }
        for error in damage.values() {
            writeln!(self.out, "{}", cell(&json!(error.to_string())))?;
        }
        let verdict = if damage.is_empty() { ": no damage" } else { "" };
        writeln!(
            self.out,
            "Checked {files} files and {entries} entries{verdict}."
        )
    }
}

/// Damage may hide a ledger, and is reported as such.
pub(crate) fn require_known(
    inspector: &Inspector,
    ledger: LedgerId,
    known: bool,
) -> io::Result<()> {
    if !known && inspector.damage().is_empty() {
        return Err(io::Error::other(format!(
            "this node holds no ledger {ledger}; `geminga inspect ledgers` lists those it does"
        )));
    }
    Ok(())
}

fn print_fields(out: &mut impl Write, json: bool, fields: Vec<(&str, Value)>) -> io::Result<()> {
    if json {
        let fields = fields.into_iter().map(|(name, it)| (json_name(name), it));
        return writeln!(out, "{}", Value::from_iter(fields));
    }
    for (name, value) in fields {
        writeln!(out, "{:17}{}", name.replace('_', " "), cell(&value))?;
    }
    Ok(())
}

fn path(path: &Path) -> Value {
    json!(path.to_string_lossy())
}
