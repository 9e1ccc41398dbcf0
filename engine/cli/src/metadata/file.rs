//! The backup file: a mark, and then frames that each hold a sealed record.
//!
//! Every frame names the backup and its own place in it, and the last one says that it is the last.
//! So a file that is cut short, reordered or pieced together from two shows, as any flipped bit does.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{Buf, BufMut, Bytes};
use geminga_coord::{RecordError, Revision, record};
use geminga_ledger_client::restore::Origin;

const MARK: &[u8; 8] = b"GEMINGAB";
const VERSION: u16 = 1;

/// A frame ends with the row that takes it past this.
const FRAME_BYTES: usize = 256 << 10;
/// Room for that and the largest row of any store.
const FRAME_BYTES_MAX: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Row {
    pub key: String,
    /// In the store that it came from.
    pub revision: Revision,
    pub value: Bytes,
}

/// A file under a name of its own, which is removed unless it is [published](Draft::publish).
pub(super) struct Draft {
    path: PathBuf,
    file: File,
    origin: Origin,
    frames: u64,
    rows: Vec<u8>,
}

impl Draft {
    /// In the directory of `target`.
    pub fn beside(target: &Path, origin: Origin) -> Result<Self> {
        let path = target.with_added_extension(format!("{:016x}.new", origin.id));
        // It holds the credentials of other clusters and of object stores.
        let created = (File::options().write(true).create_new(true).mode(0o600)).open(&path);
        let mut draft = Self {
            file: created.with_context(|| format!("cannot create a file beside {target:?}"))?,
            path,
            origin,
            frames: 0,
            rows: Vec::new(),
        };
        draft.write(MARK)?;
        Ok(draft)
    }

    /// Keys must rise.
    pub fn push(&mut self, row: &Row) -> Result<()> {
        self.rows.put_u32_le(row.key.len() as u32);
        self.rows.put_u32_le(row.value.len() as u32);
        self.rows.put_u64_le(row.revision.0);
        self.rows.put_slice(row.key.as_bytes());
        self.rows.put_slice(&row.value);
        match self.rows.len() > FRAME_BYTES {
            true => self.end_frame(false),
            false => Ok(()),
        }
    }

    /// Ends the file, and opens it for reading.
    pub fn end(&mut self) -> Result<Backup> {
        self.end_frame(true)?;
        Backup::open(&self.path)
    }

    /// Puts the ended file in the place of `target`, durably. Returns its size.
    pub fn publish(self, target: &Path) -> Result<u64> {
        let publish = || {
            self.file.sync_all()?;
            fs::rename(&self.path, target)?;
            let target = std::path::absolute(target)?;
            File::open(target.parent().unwrap_or(&target))?.sync_all()?;
            io::Result::Ok(self.file.metadata()?.len())
        };
        publish().with_context(|| format!("cannot write {target:?}"))
    }

    fn end_frame(&mut self, is_last: bool) -> Result<()> {
        let mut body = Vec::new();
        for word in [self.origin.id, self.origin.taken_ms, self.frames] {
            body.put_u64_le(word);
        }
        body.put_u8(u8::from(is_last) | u8::from(self.origin.was_running) << 1);
        body.append(&mut self.rows);
        self.frames += 1;
        let sealed = record::seal(VERSION, &body);
        self.write(&(sealed.len() as u32).to_le_bytes())?;
        self.write(&sealed)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        (self.file.write_all(bytes)).with_context(|| format!("cannot write {:?}", self.path))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// A mistyped name must not cost some other file, such as the store's own.
pub(super) fn check_replaceable(path: &Path) -> Result<()> {
    let is_backup = || {
        let mut start = Vec::new();
        (File::open(path)?.take(MARK.len() as u64)).read_to_end(&mut start)?;
        io::Result::Ok(start.is_empty() || start == MARK)
    };
    let may = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(true),
        found => found.and_then(|it| Ok(it.is_file() && is_backup()?)),
    };
    ensure!(
        may.with_context(|| format!("cannot look at {path:?}"))?,
        "{path:?} exists and is not a backup; choose another name"
    );
    Ok(())
}

/// A file that is being read. It is known to be whole only once its rows have run out.
pub(super) struct Backup {
    path: PathBuf,
    file: BufReader<File>,
    pub origin: Origin,
    frames: u64,
    rows: VecDeque<Row>,
    is_at_end: bool,
}

impl Backup {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot open {path:?}"))?;
        let mut backup = Self {
            path: path.to_owned(),
            file: BufReader::new(file),
            origin: Origin {
                id: 0,
                taken_ms: 0,
                was_running: false,
            },
            frames: 0,
            rows: VecDeque::new(),
            is_at_end: false,
        };
        backup.rewind()?;
        Ok(backup)
    }

    pub fn rewind(&mut self) -> Result<()> {
        (self.frames, self.rows) = (0, VecDeque::new());
        let rewound = self.read_mark().and_then(|()| self.read_frame());
        rewound.with_context(|| format!("cannot use {:?}", self.path))
    }

    pub fn next_row(&mut self) -> Result<Option<Row>> {
        while self.rows.is_empty() && !self.is_at_end {
            (self.read_frame()).with_context(|| format!("cannot use {:?}", self.path))?;
        }
        Ok(self.rows.pop_front())
    }

    fn read_mark(&mut self) -> Result<()> {
        (self.file.rewind()).context("it is read twice, and so cannot be a pipe")?;
        ensure!(
            self.read_up_to(MARK.len())? == MARK,
            "it is not a backup of Geminga's metadata"
        );
        Ok(())
    }

    fn read_frame(&mut self) -> Result<()> {
        let frame = self.frames;
        let damaged = |reason: &str| anyhow!("it is damaged in frame {frame}: {reason}");
        let length = (&self.read_exactly(4)?[..]).get_u32_le() as usize;
        if length > FRAME_BYTES_MAX {
            return Err(damaged("its length is impossible"));
        }
        let sealed = Bytes::from(self.read_exactly(length)?);
        let mut body = match record::open("", &sealed, VERSION) {
            Ok((_, body)) => sealed.slice_ref(body),
            Err(RecordError::Damaged { reason, .. }) => return Err(damaged(&reason)),
            Err(RecordError::TooNew { version, .. }) => bail!(
                "it has format version {version}, but this build reads only up to {VERSION}: run \
                 a newer Geminga"
            ),
        };
        let (origin, place, is_last) =
            take_heading(&mut body).ok_or_else(|| damaged("it is too short"))?;
        if place != frame || frame > 0 && origin != self.origin {
            return Err(damaged("it belongs somewhere else"));
        }
        while !body.is_empty() {
            let row = take_row(&mut body).ok_or_else(|| damaged("a row is malformed"))?;
            self.rows.push_back(row);
        }
        if is_last && !self.read_up_to(1)?.is_empty() {
            return Err(damaged("more follows the last frame"));
        }
        (self.origin, self.frames, self.is_at_end) = (origin, frame + 1, is_last);
        Ok(())
    }

    fn read_exactly(&mut self, length: usize) -> Result<Vec<u8>> {
        let bytes = self.read_up_to(length)?;
        ensure!(bytes.len() == length, "it is cut short");
        Ok(bytes)
    }

    fn read_up_to(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        (self.file.by_ref().take(length as u64)).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

fn take_heading(body: &mut Bytes) -> Option<(Origin, u64, bool)> {
    let (id, taken_ms) = (body.try_get_u64_le().ok()?, body.try_get_u64_le().ok()?);
    let (place, flags) = (body.try_get_u64_le().ok()?, body.try_get_u8().ok()?);
    let (is_last, was_running) = (flags & 1 != 0, flags & 2 != 0);
    Some((
        Origin {
            id,
            taken_ms,
            was_running,
        },
        place,
        is_last,
    ))
}

fn take_row(body: &mut Bytes) -> Option<Row> {
    let key_bytes = body.try_get_u32_le().ok()? as usize;
    let value_bytes = body.try_get_u32_le().ok()? as usize;
    let revision = Revision(body.try_get_u64_le().ok()?);
    let key = (key_bytes + value_bytes <= body.len()).then(|| body.split_to(key_bytes))?;
    Some(Row {
        key: String::from_utf8(key.to_vec()).ok()?,
        revision,
        value: body.split_to(value_bytes),
    })
}
