//! The names and the FlatBuffers schemas that each release had, to which later ones may only add.
//! This covers the fields that no sample happens to hold, and the messages between nodes.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use super::{files_in, repository, stored};
use crate::offload::site::output_of;
use crate::support::geminga;

/// The product's source files with this extension, apart from tests.
pub fn sources(extension: &str) -> Vec<PathBuf> {
    let (root, folders) = (repository(), ["coord", "engine", "ledger", "netproto"]);
    let files = folders.iter().flat_map(|it| files_in(&root.join(it)));
    let files = files.filter(|path| path.extension().is_some_and(|it| it == extension));
    let is_test = |path: &PathBuf| {
        let within = path.strip_prefix(&root).unwrap();
        within.to_str().unwrap().contains("tests")
    };
    files.filter(|path| !is_test(path)).collect()
}

/// One for each table, struct or enum: its head and then its members, with `;` between.
pub fn declarations(schema: &str) -> Vec<String> {
    let code = schema.lines().map(|line| line.split("//").next().unwrap());
    let code = Vec::from_iter(code.flat_map(str::split_whitespace)).join(" ");
    let declarations = code.split('}').filter_map(|it| it.split_once('{'));
    let normal = declarations.map(|(before, body)| {
        let head = before.rsplit(';').next();
        let parts = head.into_iter().chain(body.split([';', ',']));
        Vec::from_iter(parts.map(str::trim).filter(|it| !it.is_empty())).join("; ")
    });
    normal.collect()
}

pub fn schemas() -> Vec<String> {
    let of = |path: &PathBuf| declarations(&fs::read_to_string(path).unwrap());
    sources("fbs").iter().flat_map(of).collect()
}

/// Whether what one writes, the other reads.
fn extends(now: &str, then: &str) -> bool {
    now.strip_prefix(then).is_some_and(|added| {
        let may_grow = !then.starts_with("struct ") && !added.contains("(required)");
        added.is_empty() || added.starts_with(';') && may_grow
    })
}

/// The dotted keys of the Helm chart's values.
fn chart_values() -> Vec<String> {
    let values = fs::read_to_string(repository().join("deploy/helm/geminga/values.yaml")).unwrap();
    let (mut path, mut keys) = (Vec::new(), Vec::new());
    for (start, _) in values.lines().filter_map(|line| line.split_once(':')) {
        let name = start.trim_start();
        if name.starts_with(char::is_alphabetic) {
            path.truncate((start.len() - name.len()) / 2);
            path.push(name);
            keys.push(path.join("."));
        }
    }
    keys
}

/// Settings, variables, routes, chart values, our own metrics, commands and flags.
pub fn names() -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let settings = output_of(geminga().arg("settings")).unwrap();
    let keys = settings.lines().filter_map(|it| it.strip_prefix("| `"));
    names.extend(keys.map(|row| format!("setting {}", row.split('`').next().unwrap())));
    names.extend(geminga_cli::VARIABLES.map(|name| format!("variable {name}")));
    names.extend(chart_values().iter().map(|key| format!("value {key}")));
    for route in geminga_admin::paths() {
        let parts = route.split('/');
        let parts = parts.map(|it| if it.starts_with('{') { "{}" } else { it });
        names.insert(format!("route {}", Vec::from_iter(parts).join("/")));
    }
    for path in sources("rs") {
        let code = fs::read_to_string(path).unwrap();
        let code = code.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let is_ours = |text: &&str| text.starts_with("geminga_") && text.chars().all(is_in_name);
        let metrics = code.split('"').filter(is_ours);
        names.extend(metrics.map(|name| format!("metric {name}")));
    }
    // The completions have a line for each command and each of its flags.
    let completions = output_of(geminga().args(["completions", "elvish"])).unwrap();
    let mut command = String::new();
    for line in completions.lines().map(str::trim) {
        if let Some(path) = line.strip_prefix("&'") {
            command = path.split('\'').next().unwrap().replace(';', " ");
        } else if let Some(candidate) = line.strip_prefix("cand ") {
            let word = candidate.split(' ').next().unwrap();
            names.insert(format!("{command} {word}"));
        }
    }
    let is_help = |word: &str| matches!(word, "help" | "-h" | "--help");
    names.retain(|name| !name.split(' ').any(is_help));
    names
}

/// The lines of every release's file with this name that fail the test.
fn lost(file: &str, is_kept: impl Fn(&str) -> bool) -> Vec<String> {
    let files = stored(file).into_iter();
    let text = String::from_iter(files.map(|path| fs::read_to_string(path).unwrap()));
    let lost = text.lines().filter(|line| !is_kept(line));
    lost.map(str::to_owned).collect()
}

#[test]
fn schemas_have_only_gained_optional_fields_and_values_at_their_ends() {
    let now = schemas();
    let changed = lost("/schemas.txt", |then| {
        now.iter().any(|now| extends(now, then))
    });
    assert!(changed.is_empty(), "these have changed: {changed:#?}");

    let then = "table T; a: uint; b: uint";
    for (schema, fits) in [
        ("table T {\n  a: uint; // A\n  b: uint;\n  c: [T];\n}", true),
        ("table T { b: uint; a: uint; }", false),
        ("table T { a: uint; b: uint64; }", false),
        ("table T { a: uint; b: uint; c: string (required); }", false),
    ] {
        assert_eq!(extends(&declarations(schema)[0], then), fits, "{schema}");
    }
    assert!(!extends("struct S; a: uint; b: uint", "struct S; a: uint"));
}

#[test]
fn no_name_that_a_release_had_is_gone() {
    let now = names();
    let gone = lost("/names.txt", |name| now.contains(name));
    assert!(gone.is_empty(), "these are gone: {gone:#?}");
}
