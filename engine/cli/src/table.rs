//! Prints rows as they come, aligned for people or as a JSON array of objects.

use std::io::{self, Write};

use serde_json::Value;

/// The columns' widths are set by this many rows, so that a long table takes no more memory.
const MEASURED_ROWS: usize = 1000;

/// A longer cell pushes the rest of its own row along, and no other.
const WIDTH_MAX: usize = 100;

pub struct Table<W, const COLUMNS: usize> {
    out: W,
    names: [&'static str; COLUMNS],
    json: bool,
    rows: usize,
    waiting: Vec<[String; COLUMNS]>,
    widths: [usize; COLUMNS],
}

impl<W: Write, const COLUMNS: usize> Table<W, COLUMNS> {
    pub fn new(out: W, json: bool, names: [&'static str; COLUMNS]) -> Self {
        Self {
            out,
            names,
            json,
            rows: 0,
            waiting: vec![names.map(|name| name.replace('_', " ").to_uppercase())],
            widths: [0; COLUMNS],
        }
    }

    pub fn push(&mut self, row: [Value; COLUMNS]) -> io::Result<()> {
        self.rows += 1;
        if self.json {
            let fields = self.names.iter().zip(row);
            let fields: Vec<_> = fields
                .map(|(name, it)| format!("\"{}\":{it}", json_name(name)))
                .collect();
            let before = if self.rows == 1 { '[' } else { ',' };
            return write!(self.out, "{before}\n{{{}}}", fields.join(","));
        }
        self.waiting.push(row.each_ref().map(cell));
        match self.waiting.len() > MEASURED_ROWS {
            true => self.print_waiting(),
            false => Ok(()),
        }
    }

    pub fn finish(mut self) -> io::Result<()> {
        match (self.json, self.rows) {
            (true, 0) => writeln!(self.out, "[]"),
            (true, _) => writeln!(self.out, "\n]"),
            (false, _) => self.print_waiting(),
        }
    }

    fn print_waiting(&mut self) -> io::Result<()> {
        for row in &self.waiting {
            for (width, text) in self.widths.iter_mut().zip(row) {
                *width = text.chars().count().min(WIDTH_MAX).max(*width);
            }
        }
        for row in self.waiting.drain(..) {
            let cells = row.iter().zip(self.widths);
            let cells: Vec<_> = cells
                .map(|(text, width)| format!("{text:width$}"))
                .collect();
            writeln!(self.out, "{}", cells.join("  ").trim_end())?;
        }
        Ok(())
    }
}

/// `live_bytes` becomes `liveBytes`, like the names in the admin API.
pub fn json_name(name: &str) -> String {
    let mut words = name.split('_');
    let first = words.next().unwrap_or_default().to_owned();
    words.fold(first, |sum, it| sum + &it[..1].to_uppercase() + &it[1..])
}

/// A value as people read it. A list of pairs is a list of ranges.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Bool(true) => "yes".to_owned(),
        Value::Bool(false) => "no".to_owned(),
        Value::Null => "-".to_owned(),
        Value::Array(items) if items.is_empty() => "-".to_owned(),
        Value::Array(items) => {
            let separator = if items[0].is_array() { "," } else { "-" };
            items.iter().map(cell).collect::<Vec<_>>().join(separator)
        }
        Value::String(text) => harmless(text),
        other => harmless(&other.to_string()),
    }
}

/// Escapes what could drive a terminal, break a row, or turn the rest of a line around.
pub fn harmless(text: &str) -> String {
    let is_layout = |it| matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() || is_layout(character) {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn print(json: bool, rows: &[[Value; 2]]) -> String {
        let mut out = Vec::new();
        let mut table = Table::new(&mut out, json, ["file_name", "ids"]);
        rows.iter().for_each(|row| table.push(row.clone()).unwrap());
        table.finish().unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn rows_are_aligned_and_harmless_or_exact_json() {
        let rows = [
            [json!("a\n\"long\" näme"), json!([[0, 4], [7, 9]])],
            [json!(true), json!([])],
        ];
        let expected = "FILE NAME       IDS\na\\n\"long\" näme  0-4,7-9\nyes             -\n";
        assert_eq!(print(false, &rows), expected);
        let parsed: Value = serde_json::from_str(&print(true, &rows)).unwrap();
        let objects = rows.map(|[name, ids]| json!({"fileName": name, "ids": ids}));
        assert_eq!(parsed, json!(objects));
        assert_eq!(print(true, &[]), "[]\n");
    }
}
