//! The file of users: a line of `NAME:HASH` for each. No message quotes a line.

use anyhow::{Context, Result, bail, ensure};
use geminga_remote::file;

use super::hash::Hash;
use crate::{ROLE_BYTES_MAX, is_role};

/// In the order of their names.
pub(super) struct Users(Vec<User>);

struct User {
    name: String,
    hash: Hash,
    line: usize,
}

impl Users {
    pub fn parse(content: &[u8]) -> Result<Self> {
        let mut users = Vec::new();
        for (line, text) in (1..).zip(file::as_text(content)?.lines().map(str::trim)) {
            if !text.is_empty() && !text.starts_with('#') {
                users.push(User::parse(text, line).with_context(|| format!("line {line}"))?);
            }
        }
        users.sort_by(|a, b| a.name.cmp(&b.name));
        // Apache would take the first, and Pulsar the last.
        if let Some([a, b]) = users.array_windows().find(|[a, b]| a.name == b.name) {
            bail!("lines {} and {} are for the same user", a.line, b.line);
        }
        Ok(Self(users))
    }

    pub fn hash_of(&self, name: &str) -> Option<&Hash> {
        let index = self.0.binary_search_by(|user| (*user.name).cmp(name));
        Some(&self.0[index.ok()?].hash)
    }

    /// The same one for the same `lot`.
    pub fn any_hash(&self, lot: usize) -> Option<&Hash> {
        Some(&self.0[lot.checked_rem(self.0.len())?].hash)
    }
}

impl User {
    /// A third field is a comment.
    fn parse(text: &str, line: usize) -> Result<Self> {
        let mut fields = text.split(':').map(str::trim);
        let (name, hash) = (fields.next().zip(fields.next())).context("expected NAME:HASH")?;
        ensure!(
            is_role(name),
            "a name has 1 to {ROLE_BYTES_MAX} bytes, and no control character"
        );
        Ok(Self {
            name: name.to_owned(),
            hash: Hash::parse(hash)?,
            line,
        })
    }
}
