//! Proves that the samples hold every kind of record that the code or the manual knows of.
//!
//! Files are read here as `docs/formats.md` describes them, and not by the product's decoders.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use geminga_broker::policy::POLICIES;
use geminga_coord::embedded::tables::KEYS;
use geminga_ledger_client::LedgerRecord;
use redb::{ReadableDatabase, ReadableTable, TableDefinition, TableHandle};

use super::frozen::{declarations, sources};
use super::{files_in, repository, stored, unpack};

/// What the samples hold.
#[derive(Default)]
pub struct Inventory {
    /// The keys that exist.
    pub keys: BTreeSet<String>,
    /// Those that a coord member's log has a write of.
    logged_keys: BTreeSet<String>,
    /// Such as `block 3`, `table HeadRecord` and `policy retention`.
    pub kinds: BTreeSet<String>,
}

fn number(bytes: &[u8]) -> usize {
    (bytes.iter().rev()).fold(0, |sum, &byte| sum << 8 | usize::from(byte))
}

/// A FlatBuffers table: a buffer and a place in it.
#[derive(Clone, Copy)]
struct Table<'a>(&'a [u8], usize);

impl<'a> Table<'a> {
    fn open(sealed: &'a [u8]) -> Self {
        Self(&sealed[8..], 0).follow()
    }

    fn word(self) -> usize {
        number(&self.0[self.1..][..4])
    }

    fn follow(self) -> Self {
        Self(self.0, self.1 + self.word())
    }

    fn field(self, index: usize) -> Option<Self> {
        let layout = &self.0[(self.1 as i32 - self.word() as i32) as usize..];
        let slot = layout[..number(&layout[..2])].chunks(2).nth(2 + index)?;
        Some(Self(self.0, self.1 + number(slot))).filter(|it| it.1 != self.1)
    }

    fn byte(self, index: usize) -> u8 {
        self.field(index).map_or(0, |at| at.0[at.1])
    }

    /// Of a list of tables that each start with a string.
    fn names(self, index: usize) -> Vec<String> {
        let Some(list) = self.field(index).map(Self::follow) else {
            return Vec::new();
        };
        let name = |place| {
            let item = Self(self.0, list.1 + 4 + 4 * place).follow();
            let text = item.field(0).unwrap().follow();
            String::from_utf8_lossy(&self.0[text.1 + 4..][..text.word()]).into()
        };
        (0..list.word()).map(name).collect()
    }
}

impl Inventory {
    /// Opens the metadata stores, which changes them.
    pub fn add_directory(&mut self, root: &Path) {
        for data in root.read_dir().unwrap().map(|it| it.unwrap().path()) {
            let files = match data.is_dir() {
                true => files_in(&data),
                false => vec![data],
            };
            let store = files.iter().find(|it| it.ends_with("metadata.redb"));
            let owners = store.map(|path| self.add_store(path)).unwrap_or_default();
            files.iter().for_each(|path| self.add_file(path, &owners));
        }
    }

    fn note(&mut self, what: &str, which: impl std::fmt::Display) {
        self.kinds.insert(format!("{what} {which}"));
    }

    /// Returns each ledger's owner.
    pub fn add_store(&mut self, path: &Path) -> BTreeMap<usize, String> {
        let database = redb::Database::open(path).unwrap();
        let (read, mut owners) = (database.begin_read().unwrap(), BTreeMap::new());
        for table in read.list_tables().unwrap() {
            self.note("redb", table.name());
        }
        for row in read.open_table(KEYS).unwrap().iter().unwrap() {
            let (key, value) = row.unwrap();
            let (key, (_, value)) = (key.value(), value.value());
            if let Some(id) = key.strip_prefix("/ledgers/") {
                let owner = LedgerRecord::decode(key, value).unwrap().owner;
                owners.insert(usize::from_str_radix(id, 16).unwrap(), owner.to_string());
            } else if let Some(level) = key.strip_prefix("/policies/") {
                let level = level.split('/').next().unwrap();
                for name in Table::open(value).names(0) {
                    self.note(&format!("{level} policy"), name);
                }
            }
            self.keys.insert(key.to_owned());
        }
        if let Ok(log) = read.open_table(TableDefinition::<u64, &[u8]>::new("log")) {
            for row in log.iter().unwrap() {
                let (_, entry) = row.unwrap();
                let entry = Table::open(entry.value());
                self.note("Entry of kind", entry.byte(1));
                self.logged_keys.extend(entry.names(5));
            }
        }
        owners
    }

    pub fn add_file(&mut self, path: &Path, owners: &BTreeMap<usize, String>) {
        let kind = path.extension().or(path.file_name()).unwrap();
        let kind = kind.to_str().unwrap();
        self.note("file", kind);
        if !["identity", "manifest", "segment", "index", "directory"].contains(&kind) {
            return;
        }
        // A running server may have removed it.
        let contents = fs::read(path).unwrap_or_default();
        let (mut records, mut pages) = (Vec::<u8>::new(), Vec::<u8>::new());
        for block in contents.chunks_exact(4096) {
            // Otherwise it is blank, or left from a recycled file.
            if block[4] != 0 && block[16..24] == contents[16..24] {
                self.note("block", block[5]);
                let payload = &block[40..][..number(&block[6..8])];
                match block[5] {
                    1 => self.note("origin", payload[8]),
                    2 => records.extend(payload),
                    _ => pages.extend(payload),
                }
            }
        }
        let mut rest: &[u8] = &records;
        while let Some(record) = rest.get(..4).and_then(|it| rest.get(4..4 + number(it))) {
            rest = &rest[4 + record.len()..];
            match kind {
                "manifest" => pages.extend(record),
                _ => self.add_record(record, owners),
            }
        }
        match kind {
            "identity" => self.note("role", format!("{} in {} bytes", pages[32], pages.len())),
            "manifest" | "directory" => pages.chunks(64).for_each(|it| self.note("row", it[0])),
            _ => {}
        }
    }

    fn add_record(&mut self, record: &[u8], owners: &BTreeMap<usize, String>) {
        self.note("record", record[0]);
        let Some(owner) = (record.get(9..17)).and_then(|id| owners.get(&number(id))) else {
            return;
        };
        let Some(payload) = record.get(65..).filter(|_| record[0] == 1) else {
            return;
        };
        let is_sealed = payload.get(4..8) == Some(&[1, 0, 0, 0]);
        if owner.ends_with("#transactions") {
            self.note("TransactionRecord of kind", Table::open(payload).byte(0));
        } else if owner.contains("#compacted-") {
            self.note("annex", "compacted");
        } else if owner.contains("#delays/") {
            self.note_fields("RunPart", payload);
        } else if owner.contains("transaction_coordinator_assign") {
            self.note_fields("CoordinatorRecord", payload);
        } else if is_sealed {
            self.note_fields("CursorChanges", payload);
        }
    }

    fn note_fields(&mut self, table: &str, sealed: &[u8]) {
        for index in (0..16).filter(|&it| Table::open(sealed).field(it).is_some()) {
            self.note(&format!("{table} with field"), index);
        }
    }
}

/// In a pattern, a part in capitals stands for anything, and at the end for several parts.
fn fits(key: &str, pattern: &str) -> bool {
    let is_open = |part: &str| part.chars().all(|c| !c.is_lowercase()) && !part.is_empty();
    let parts = Vec::from_iter(pattern.split('/'));
    let found = Vec::from_iter(key.splitn(parts.len(), '/'));
    found.len() == parts.len() && (parts.iter().zip(found)).all(|(a, b)| is_open(a) || *a == b)
}

/// A row of the manual's tables of keys and of notes.
struct Documented {
    patterns: Vec<String>,
    body: String,
}

fn documented(manual: &str) -> Vec<Documented> {
    let mut rows = Vec::new();
    for (head, prefix) in [
        ("| Key | Body |", ""),
        ("| Note | Body |", "/logs/notes/LOG/"),
    ] {
        let table = manual.split_once(head).unwrap().1.lines().skip(2);
        for row in table.take_while(|line| line.starts_with('|')) {
            let cells = Vec::from_iter(row.split(" | "));
            let patterns = cells[0].split('`').skip(1).step_by(2);
            rows.push(Documented {
                patterns: patterns.map(|it| format!("{prefix}{it}")).collect(),
                body: cells[1].to_owned(),
            });
        }
    }
    rows
}

/// The starts of metadata keys that are spelt out in the code.
fn keys_in_code() -> BTreeSet<String> {
    let mut starts = BTreeSet::new();
    for path in sources("rs") {
        let code = fs::read_to_string(&path).unwrap();
        let code = code.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let path = path.strip_prefix(repository()).unwrap();
        let stores = ["Txn", "Metadata", "Session", "impl Catalog", "record::"];
        if path.starts_with("coord") || !stores.iter().any(|word| code.contains(word)) {
            continue;
        }
        let literals = ["&str = \"/", "format!(\"/"].map(|start| code.split(start).skip(1));
        for rest in literals.into_iter().flatten() {
            let start = rest.split(['"', '{']).next().unwrap();
            let no_keys = ["admin/", "geminga/", "lookup/", "ws/", "proc/", "sys/"];
            if !no_keys.iter().any(|it| start.starts_with(it)) {
                starts.insert(format!("/{start}"));
            }
        }
    }
    starts
}

/// The values of the constants or variants that follow `start` in a source file.
fn numbered_in(file: &str, start: &str, end: &str) -> Vec<u32> {
    let code = fs::read_to_string(repository().join(file)).unwrap();
    let part = code.split_once(start).unwrap().1.split(end).next().unwrap();
    let values = part.split(" = ").skip(1);
    let values = values.filter_map(|it| it.split([',', ';']).next()?.parse().ok());
    let values = Vec::from_iter(values);
    assert!(values.len() > 1, "{file} has no list after {start}");
    values
}

/// The kinds that are not metadata keys.
fn other_kinds() -> Vec<String> {
    let mut kinds = Vec::new();
    let mut add = |what: &str, values: Vec<u32>| {
        kinds.extend(values.iter().map(|it| format!("{what} {it}")));
    };
    let bookie = |file, start| numbered_in(&format!("ledger/bookie/src/{file}"), start, "\n\n");
    let journal = |file, start| numbered_in(&format!("journal/src/{file}"), start, "}");
    add("block", journal("block.rs", "enum Kind"));
    add("origin", journal("segment.rs", "enum Origin"));
    add("record", bookie("format/record.rs", "const ENTRY:"));
    add("row", bookie("format/row.rs", "const MARKS:"));
    add("row", bookie("catalog/state.rs", "const COUNTERS:"));

    let members = |file: &str, head: &str| {
        let schema = fs::read_to_string(repository().join(file)).unwrap();
        let mut found = declarations(&schema).into_iter();
        let found = found.find(|it| it.starts_with(head)).unwrap();
        found.matches(';').count() as u32
    };
    let broker = |module, head| members(&format!("engine/broker/src/{module}/records.fbs"), head);
    let count = broker("topic/transactions", "enum Kind");
    add("TransactionRecord of kind", (1..=count).collect());
    let count = broker("transaction/coordinator", "table CoordinatorRecord");
    add("CoordinatorRecord with field", (0..count).collect());
    let count = broker("dispatch/delay", "table RunPart");
    add("RunPart with field", (0..count).collect());
    let count = members("ledger/log/src/records.fbs", "table CursorChanges");
    add("CursorChanges with field", (0..count).collect());
    let count = members("coord/raft/src/storage/records.fbs", "enum Kind");
    add("Entry of kind", (1..count).collect());

    for policy in POLICIES.iter().filter(|it| !it.about.is_empty()) {
        let levels = ["tenant", "namespace"].into_iter();
        let levels = levels.chain(policy.topic_route.map(|_| "topic"));
        kinds.extend(levels.map(|level| format!("{level} policy {}", policy.name)));
    }
    let files = "redb identity reserve manifest segment index directory ledger backup \
                 offload-directory";
    kinds.extend(files.split(' ').map(|it| format!("file {it}")));
    let tables = "keys leases leased facts records log spent outcomes";
    kinds.extend(tables.split(' ').map(|it| format!("redb {it}")));
    let roles = ["1 in 41 bytes", "2 in 41 bytes", "3 in 33 bytes"];
    kinds.extend(roles.map(|it| format!("role {it}")));
    kinds.extend(["annex compacted", "namespace policy setByTenantAdmins"].map(Into::into));
    kinds
}

/// FlatBuffers tables that are neither a key's value nor part of another table, each with the kind
/// that stands for it.
const OTHER_ROOTS: &[(&str, &str)] = &[
    ("AcksRecord", "TransactionRecord of kind 4"),
    ("CoordinatorRecord", "CoordinatorRecord with field 1"),
    ("CursorChanges", "CursorChanges with field 0"),
    ("Entry", "redb log"),
    ("FieldsRecord", "namespace policy retention"),
    ("FooterRecord", "file ledger"),
    // It is only sent, and `coord/raft/samples` has one.
    ("Piece", "redb log"),
    ("RunPart", "RunPart with field 1"),
    ("Standing", "redb records"),
    ("TransactionRecord", "TransactionRecord of kind 1"),
];

impl Inventory {
    /// Each is a sentence.
    pub fn gaps(&self) -> Vec<String> {
        let manual = fs::read_to_string(repository().join("docs/formats.md")).unwrap();
        let (rows, mut gaps) = (documented(&manual), Vec::new());
        let patterns = Vec::from_iter(rows.iter().flat_map(|row| &row.patterns));
        for row in &rows {
            // A key without a body lasts a moment, and says no more than that it was written.
            let logged = self.logged_keys.iter().filter(|_| row.body == "None");
            let keys = Vec::from_iter(self.keys.iter().chain(logged));
            let absent = |pattern: &&String| !keys.iter().any(|key| fits(key, pattern));
            let absent = row.patterns.iter().filter(absent);
            gaps.extend(absent.map(|it| format!("no sample has a key {it}")));
        }
        for key in self.keys.iter().chain(&self.logged_keys) {
            let mut specific = patterns.iter().filter(|it| !it.ends_with("notes/LOG/KEY"));
            if !specific.any(|pattern| fits(key, pattern)) {
                gaps.push(format!("docs/formats.md lacks the key {key}"));
            }
        }
        for start in keys_in_code() {
            if !patterns.iter().any(|it| it.starts_with(&start)) {
                gaps.push(format!("docs/formats.md lacks the keys that start {start}"));
            }
        }

        let mut kinds = other_kinds();
        let mut schemas = sources("fbs");
        schemas.retain(|path| path.ends_with("records.fbs"));
        for path in schemas {
            let schema = declarations(&fs::read_to_string(path).unwrap());
            let tables = schema.iter().filter_map(|it| it.strip_prefix("table "));
            for name in tables.map(|it| it.split(';').next().unwrap()) {
                let uses = [
                    format!(": {name};"),
                    format!(": {name} "),
                    format!("[{name}]"),
                ];
                let is_part = |it: &String| uses.iter().any(|used| format!("{it};").contains(used));
                let is_value = |row: &Documented| row.body.contains(&format!("`{name}`"));
                match OTHER_ROOTS.iter().find(|(root, _)| *root == name) {
                    Some(&(_, kind)) => kinds.push(kind.to_owned()),
                    None if schema.iter().any(is_part) || rows.iter().any(is_value) => {}
                    None => gaps.push(format!("nothing says where a {name} is stored")),
                }
            }
        }
        kinds.retain(|kind| !self.kinds.contains(kind));
        gaps.extend(kinds.iter().map(|kind| format!("no sample has: {kind}")));
        gaps
    }
}

#[test]
fn the_samples_hold_every_kind_of_key_file_block_record_row_and_policy() {
    let mut inventory = Inventory::default();
    for archive in stored(".tar.zst") {
        inventory.add_directory(unpack(&archive).path());
    }
    let gaps = inventory.gaps();
    let fix = "docs/upgrading.md says how to add a sample";
    assert!(gaps.is_empty(), "{gaps:#?}\n{fix}");
}
