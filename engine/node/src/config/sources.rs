//! Turns flags, variables and TOML files into settings that remember where they came from.

use std::ffi::OsString;
use std::io::ErrorKind;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;

use super::Flags;
use super::secrets::quotable;

const VARIABLE_PREFIX: &str = "GEMINGA_";

pub(super) struct Setting {
    /// Dotted, such as `broker.max_message_bytes`.
    pub key: String,
    pub value: Given,
    /// Completes "from ...".
    pub source: String,
}

pub(super) enum Given {
    Typed(Value),
    /// From a flag or a variable, where the key decides whether `1` is a number or a name.
    Text(String),
}

pub(super) fn from_flags(flags: &Flags) -> Result<Vec<Setting>> {
    let mut settings = Vec::new();
    for (key, value) in leaves(serde_json::to_value(flags)?) {
        if let Value::String(text) = value {
            let source = flag_name(&key);
            let value = Given::Text(text);
            settings.push(Setting { key, value, source });
        }
    }
    for assignment in &flags.set {
        let (key, text) = assignment.split_once('=').with_context(|| {
            format!("--set {assignment} has no value; write it as --set KEY=VALUE")
        })?;
        settings.push(Setting {
            key: key.trim().to_owned(),
            value: Given::Text(text.trim().to_owned()),
            source: "--set".to_owned(),
        });
    }
    Ok(settings)
}

pub(super) fn from_variables(
    variables: impl IntoIterator<Item = (OsString, OsString)>,
    keys: &[String],
) -> Result<Vec<Setting>> {
    let names: Vec<String> = keys.iter().map(|key| variable_name(key)).collect();
    let mut settings = Vec::new();
    for (name, value) in variables {
        let name = name.to_string_lossy();
        if !name.starts_with(VARIABLE_PREFIX) {
            continue;
        }
        // An environment file saved on Windows leaves a carriage return on each value.
        let text = value.to_str().map(str::trim);
        let text = text.with_context(|| format!("the variable {name} is not UTF-8"))?;
        if text.is_empty() || is_for_tests(&name) || is_from_kubernetes(&name, text) {
            continue;
        }
        let Some(index) = names.iter().position(|known| *known == name) else {
            let nearest = nearest(&name, &names);
            bail!("unknown variable {name} in the environment; did you mean {nearest}?");
        };
        settings.push(Setting {
            key: keys[index].clone(),
            value: Given::Text(text.to_owned()),
            source: format!("the variable {name}"),
        });
    }
    Ok(settings)
}

pub(super) fn flag_name(key: &str) -> String {
    format!("--{}", key.replace('_', "-"))
}

pub(super) fn variable_name(key: &str) -> String {
    format!("{VARIABLE_PREFIX}{}", key.replace('.', "_").to_uppercase())
}

fn is_for_tests(name: &str) -> bool {
    matches!(name, "GEMINGA_SEED" | "GEMINGA_SEEDS") || name.starts_with("GEMINGA_TEST_")
}

/// Kubernetes describes each service to every pod in variables that start with the service's name.
/// One of them, `GEMINGA_PORT=tcp://10.0.0.1:6650`, differs from ours only by its value.
fn is_from_kubernetes(name: &str, value: &str) -> bool {
    let is_protocol = |word: &str| matches!(&*word.to_lowercase(), "tcp" | "udp" | "sctp");
    let is_link = value
        .split_once("://")
        .is_some_and(|(scheme, _)| is_protocol(scheme));
    let words: Vec<&str> = name.split('_').collect();
    is_link
        || words
            .windows(2)
            .any(|pair| matches!(pair, ["SERVICE", "HOST" | "PORT"]))
        || words
            .windows(3)
            .any(|three| three[0] == "PORT" && is_protocol(three[2]))
}

/// `kind` says what the file is for, such as "profile".
pub(super) fn from_file(kind: &str, path: &str) -> Result<Vec<Setting>> {
    let source = format!("the {kind} {path}");
    let text = std::fs::read_to_string(path).map_err(|error| match error.kind() {
        ErrorKind::InvalidData => anyhow!("{source} is not UTF-8 text; save it as UTF-8"),
        _ => anyhow!("cannot read {source}: {error}"),
    })?;
    from_toml(&text, &source)
}

pub(super) fn from_toml(text: &str, source: &str) -> Result<Vec<Setting>> {
    let table = toml::from_str(text).map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        let index = before.iter().filter(|&&byte| byte == b'\n').count();
        let line = text.lines().nth(index).unwrap_or_default().trim_ascii();
        // Pasted from a web page, it looks like a space, and the parser blames what follows it.
        let cause = match line.contains('\u{a0}') {
            true => "it has a no-break space; type an ordinary one instead",
            false => error.message(),
        };
        let (number, line) = (index + 1, quotable(line));
        anyhow!("{source} is not valid TOML at line {number}, {line:?}: {cause}")
    })?;
    let settings = leaves(table).into_iter().map(|(key, value)| Setting {
        key,
        value: Given::Typed(value),
        source: source.to_owned(),
    });
    Ok(settings.collect())
}

/// Every value in a tree of tables, under its dotted key.
pub(super) fn leaves(tree: Value) -> Vec<(String, Value)> {
    let Value::Object(table) = tree else {
        return vec![(String::new(), tree)];
    };
    let mut found = Vec::new();
    for (name, branch) in table {
        found.extend(leaves(branch).into_iter().map(|(key, value)| match &*key {
            "" => (name.clone(), value),
            _ => (format!("{name}.{key}"), value),
        }));
    }
    found
}

/// The known name that is closest in spelling. A key in the wrong table counts as close.
pub(super) fn nearest<'a>(name: &str, known: &'a [String]) -> &'a str {
    fn without_table(key: &str) -> &str {
        key.rsplit('.').next().unwrap_or(key)
    }
    // A table that is itself misspelt is the likelier mistake.
    let table = name.trim_end_matches(|it| it != '.');
    if known.iter().any(|key| key.starts_with(table))
        && let Some(outside_tables) = known.iter().find(|key| *key == without_table(name))
    {
        return outside_tables;
    }
    let likeness = |candidate: &str| {
        let alike = strsim::normalized_damerau_levenshtein;
        alike(name, candidate) + alike(without_table(name), without_table(candidate))
    };
    let best = known
        .iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    best.map_or("", String::as_str)
}
