//! Merges the sources of settings into [`Keys`].
//!
//! Flags and `--set` beat `GEMINGA_*` variables, which beat the file, which beats the profile.
//! Each setting is checked alone before it is merged, so an error names its key and its source.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::sources::{self, Given, Setting};
use super::{Flags, Keys, StoreFlags, secrets, values};

macro_rules! profiles {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../../hw-profiles/", $name, ".toml")))),*]
    };
}

/// The first lies under every other profile, so that those need list only what differs.
pub(super) const PROFILES: &[(&str, &str)] = profiles![
    "default",
    "nvme",
    "separate-devices",
    "sata-ssd",
    "cloud-block",
    "dev"
];

/// Keys that choose sources, and so are settled before the rest.
const CONFIG_KEY: &str = "config";
pub(super) const PROFILE_KEY: &str = "profile";

impl Keys {
    /// A server's, whether or not this machine could run it.
    pub fn for_server(
        flags: &Flags,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<Self> {
        Ok(Self::load(flags, variables)?.0)
    }

    /// For a command that runs no server, and so need not be on a machine that could.
    pub fn for_command(
        flags: StoreFlags,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<Self> {
        Self::for_server(&flags.into(), variables)
    }

    pub(super) fn load(
        flags: &Flags,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<(Self, Vec<Setting>)> {
        let built_in = built_in_profile(PROFILES[0])?;
        let schema = Schema::new(&built_in)?;
        let mut given = sources::from_variables(variables, &schema.keys)?;
        given.extend(sources::from_flags(flags)?);
        if let Some(path) = schema.last_text(CONFIG_KEY, &given)? {
            let file = sources::from_file("configuration file", &path)?;
            underlay(&mut given, file, &[CONFIG_KEY])?;
        }
        if let Some(name) = schema.last_text(PROFILE_KEY, &given)? {
            underlay(&mut given, profile(&name)?, &[CONFIG_KEY, PROFILE_KEY])?;
        }

        let mut tree = schema.base.clone();
        for setting in &given {
            insert(&mut tree, &setting.key, schema.value_of(setting)?);
        }
        let keys = Self::deserialize(&tree)?;
        (keys.check()).map_err(|error| with_sources(&error.to_string(), &given))?;
        Ok((keys, given))
    }
}

/// Puts a file's settings below those already `given`.
fn underlay(given: &mut Vec<Setting>, file: Vec<Setting>, settled: &[&str]) -> Result<()> {
    if let Some(Setting { key, source, .. }) = file.iter().find(|s| settled.contains(&&*s.key)) {
        bail!("{key} cannot be set from {source}; pass --{key} instead");
    }
    given.splice(..0, file);
    Ok(())
}

pub(super) fn profile(name: &str) -> Result<Vec<Setting>> {
    if let Some(&found) = PROFILES.iter().find(|(known, _)| *known == name) {
        return built_in_profile(found);
    }
    let names: Vec<&str> = PROFILES.iter().map(|&(name, _)| name).collect();
    ensure!(
        Path::new(name).exists(),
        "the profile {name} is neither a file nor one of the built-in profiles: {}",
        names.join(", ")
    );
    sources::from_file("profile", name)
}

pub(super) fn built_in_profile((name, text): (&str, &str)) -> Result<Vec<Setting>> {
    sources::from_toml(text, &format!("the built-in profile {name}"))
}

/// Adds to a message where each key that it names was set.
pub(super) fn with_sources(message: &str, given: &[Setting]) -> anyhow::Error {
    let is_in_key = |c: char| c.is_ascii_alphanumeric() || "_.".contains(c);
    let mut origins = Vec::new();
    for word in message.split(|c| !is_in_key(c)) {
        if let Some(Setting { key, source, .. }) = given.iter().rfind(|s| s.key == word) {
            origins.push(format!("{key} is from {source}"));
        }
    }
    origins.dedup();
    match origins.is_empty() {
        true => anyhow!("{message}"),
        false => anyhow!("{message} ({})", origins.join(", ")),
    }
}

fn insert(tree: &mut Value, key: &str, value: Value) {
    *key.split('.').fold(tree, |table, name| &mut table[name]) = value;
}

/// Which keys exist and what each accepts, both learned from [`Keys`].
pub(super) struct Schema {
    pub keys: Vec<String>,
    /// The default profile.
    base: Value,
}

impl Schema {
    pub(super) fn new(default_profile: &[Setting]) -> Result<Self> {
        let defaults = sources::leaves(serde_json::to_value(Keys::default())?);
        let mut schema = Self {
            keys: defaults.into_iter().map(|(key, _)| key).collect(),
            base: json!({}),
        };
        for setting in default_profile {
            let value = schema.value_of(setting)?;
            insert(&mut schema.base, &setting.key, value);
        }
        Ok(schema)
    }

    fn last_text(&self, key: &str, given: &[Setting]) -> Result<Option<String>> {
        let last = given.iter().rfind(|setting| setting.key == key);
        let value = last.map(|setting| self.value_of(setting)).transpose()?;
        Ok(value.and_then(|value| Some(value.as_str()?.to_owned())))
    }

    fn value_of(&self, Setting { key, value, source }: &Setting) -> Result<Value> {
        if !self.keys.contains(key) {
            let nearest = sources::nearest(key, &self.keys);
            bail!("unknown key {key} from {source}; did you mean {nearest}?");
        }
        let accept = |value: Value| {
            let (mut tree, text) = (self.base.clone(), value.to_string());
            insert(&mut tree, key, value.clone());
            let cause = match Keys::deserialize(&tree) {
                Ok(_) if secrets::is_inline(&text) => {
                    "save it in a file, and give that file's path".to_owned()
                }
                Ok(_) if value != "" => return Ok(value),
                Ok(_) => "it cannot be empty; leave it out to get the default".to_owned(),
                Err(error) => values::advice(&error.to_string()),
            };
            Err(anyhow!(
                "bad value {} for {key} from {source}: {cause}",
                secrets::quotable(&text)
            ))
        };
        match value {
            Given::Typed(value) => accept(value.clone()),
            Given::Text(text) => accept(json!(text)).or_else(|as_text| {
                let literal = toml::de::ValueDeserializer::parse(text).and_then(Value::deserialize);
                literal.map_or(Err(as_text), accept)
            }),
        }
    }
}
