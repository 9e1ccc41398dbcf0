//! The parameters in a session's URL. Each is taken by whoever acts on it, and any left is refused.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use url::form_urlencoded;

use crate::Refusal;

/// Java's `int`, which is what Pulsar takes.
pub(crate) const INT_MAX: u32 = i32::MAX.cast_unsigned();

pub(crate) struct Query {
    given: BTreeMap<String, String>,
    known: Vec<&'static str>,
}

impl Query {
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        let mut given = BTreeMap::new();
        for (name, value) in form_urlencoded::parse(text.as_bytes()) {
            if given.insert(name.to_string(), value.into()).is_some() {
                return Err(Refusal::invalid(format!("{name} is given twice")));
            }
        }
        let known = Vec::new();
        let mut query = Self { given, known };
        // It is among the caller's credentials.
        query.text("token");
        Ok(query)
    }

    pub fn text(&mut self, name: &'static str) -> Option<String> {
        self.known.push(name);
        self.given.remove(name)
    }

    /// A plus that was not escaped has become a space.
    pub fn base64(&mut self, name: &'static str) -> Option<String> {
        self.text(name).map(|text| text.replace(' ', "+"))
    }

    pub fn number<T: FromStr + PartialOrd + Display>(
        &mut self,
        name: &'static str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, Refusal> {
        let (least, most) = (range.start(), range.end());
        let refusal = || Refusal::invalid(format!("{name} must be from {least} to {most}"));
        let parse = |text: String| text.parse().ok().filter(|it| range.contains(it));
        (self.text(name).map(|text| parse(text).ok_or_else(refusal))).transpose()
    }

    pub fn millis(&mut self, name: &'static str) -> Result<Option<Duration>, Refusal> {
        let ms = self.number(name, 0..=INT_MAX)?;
        Ok(ms.map(|ms| Duration::from_millis(ms.into())))
    }

    pub fn flag(&mut self, name: &'static str) -> Result<bool, Refusal> {
        self.choice(name, &[("false", false), ("true", true)])
    }

    /// The first is the default.
    pub fn choice<T: Copy>(
        &mut self,
        name: &'static str,
        choices: &[(&str, T)],
    ) -> Result<T, Refusal> {
        match self.text(name) {
            Some(text) => choose(name, &text, choices).map_err(Refusal::invalid),
            None => Ok(choices[0].1),
        }
    }

    pub fn finish(self) -> Result<(), Refusal> {
        match self.given.keys().next() {
            None => Ok(()),
            Some(name) => Err(Refusal::invalid(format!(
                "There is no parameter {name:?} here, only {}",
                self.known.join(", ")
            ))),
        }
    }
}

pub(crate) fn choose<T: Copy>(name: &str, text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|it| it.0.eq_ignore_ascii_case(text));
    chosen.map(|it| it.1).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|it| it.0).collect();
        format!("{name} must be one of {}", names.join(", "))
    })
}
