//! What a command has to say, to a person and to a program.

use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use serde_json::{Value, json};

use crate::dates;
use crate::table::{Table, cell, harmless};

pub struct Answer {
    json: Value,
    /// For people, with a blank line between each and the next.
    sections: Vec<String>,
    /// Why it is not the whole answer.
    failure: Option<anyhow::Error>,
}

impl Answer {
    pub fn new(json: &Value) -> Self {
        Self {
            json: json.clone(),
            sections: Vec::new(),
            failure: None,
        }
    }

    /// For a change that has nothing to report but itself.
    pub fn done(sentence: String) -> Self {
        Self::new(&json!({})).line(&sentence)
    }

    /// An array of names, one a line.
    pub fn names(names: &Value) -> Self {
        Self::new(names).lines(items(names).map(cell))
    }

    pub fn line(self, line: &str) -> Self {
        self.lines([line])
    }

    pub fn lines(mut self, lines: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let lines = lines.into_iter().map(|it| harmless(it.as_ref()) + "\n");
        self.sections.push(lines.collect());
        self
    }

    /// Values beside their labels.
    pub fn fields<'a>(self, fields: impl IntoIterator<Item = (&'a str, Value)>) -> Self {
        let fields: Vec<_> = fields.into_iter().collect();
        let width = fields
            .iter()
            .map(|(label, _)| label.len())
            .max()
            .unwrap_or(0);
        self.lines(
            fields
                .iter()
                .map(|(label, value)| format!("{label:width$}  {}", cell(value))),
        )
    }

    pub fn table<const COLUMNS: usize>(
        mut self,
        names: [&'static str; COLUMNS],
        rows: impl IntoIterator<Item = [Value; COLUMNS]>,
    ) -> Self {
        let mut text = Vec::new();
        let mut table = Table::new(&mut text, false, names);
        let pushed = rows.into_iter().try_for_each(|row| table.push(row));
        pushed
            .and(table.finish())
            .expect("a vector takes any write");
        self.sections.push(String::from_utf8_lossy(&text).into());
        self
    }

    /// Left out if it has no rows.
    pub fn table_if_any<const COLUMNS: usize>(
        self,
        names: [&'static str; COLUMNS],
        rows: impl IntoIterator<Item = [Value; COLUMNS]>,
    ) -> Self {
        let mut rows = rows.into_iter().peekable();
        match rows.peek() {
            Some(_) => self.table(names, rows),
            None => self,
        }
    }

    /// It is printed all the same, and the command then fails.
    pub fn cut_short_by(self, failure: Option<anyhow::Error>) -> Self {
        Self { failure, ..self }
    }

    pub fn print(self, as_json: bool) -> Result<()> {
        let text = match as_json {
            true => format!("{:#}\n", self.json),
            false => self.sections.join("\n"),
        };
        match io::stdout().write_all(text.as_bytes()) {
            // The reader, such as `head`, has all that it wants.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            printed => printed.context("cannot print")?,
        }
        self.failure.map_or(Ok(()), Err)
    }
}

pub fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

pub fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

/// An object's members as rows.
pub fn pairs(object: &Value) -> impl Iterator<Item = [Value; 2]> {
    members(object).map(|(name, value)| [json!(name), value.clone()])
}

pub fn size(bytes: &Value) -> Value {
    json!(bytes.as_f64().map(|it| ByteSize(it as u64).to_string()))
}

pub fn rate(per_second: &Value) -> Value {
    json!(per_second.as_f64().map(|it| format!("{it:.1}/s")))
}

/// Pulsar writes 0 for no time.
pub fn date(time_ms: &Value) -> Value {
    json!((time_ms.as_u64().filter(|&it| it > 0)).and_then(dates::in_seconds))
}

pub fn joined(names: &Value) -> Value {
    let names: Vec<_> = items(names).map(cell).collect();
    json!((!names.is_empty()).then(|| names.join(", ")))
}

pub fn message_id(id: &Value) -> String {
    match id["entryId"].as_i64() {
        Some(entry @ 0..) => format!("{}:{entry}", cell(&id["ledgerId"])),
        _ => "-".to_owned(),
    }
}
