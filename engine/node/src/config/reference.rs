//! The reference of every key, which `geminga settings` prints and `docs/settings.md` holds.
//!
//! A key's text is the doc comment of its field, and a table's is that of its field in [`Keys`].

use anyhow::Result;
use documented::DocumentedFields;
use geminga_broker::policy::dynamic;
use serde_json::Value;

use super::{Keys, sources};

const HEAD: &str = "\
# Settings

Every key of `geminga standalone` and `geminga node`, as `geminga settings` prints them. Any key can be given in a file or
by `--set KEY=VALUE`; [Configuration](configuration.md) says how, and which source wins. The last column has its flag, its
variable, and the name under which it can be [changed over HTTP](admin.md#changing-settings) while brokers run.
";

/// Field names with their doc comments, in the order of the source.
type Fields = Vec<(&'static str, &'static str)>;

fn fields<T: DocumentedFields>(_: &T) -> Fields {
    let names = T::FIELD_NAMES.iter().copied();
    names.zip(T::FIELD_DOCS.iter().copied()).collect()
}

fn tables(keys: &Keys) -> Vec<(&'static str, Fields)> {
    macro_rules! tables {
        ($($name:ident)*) => { vec![$((stringify!($name), fields(&keys.$name))),*] };
    }
    tables!(
        cluster peer repair proxy tls etcd zookeeper auth metrics broker transactions websocket log offload storage
    )
}

/// As Markdown, with one line for each key.
pub fn reference() -> Result<String> {
    let keys = Keys::default();
    let defaults = serde_json::to_value(&keys)?;
    let mut page = format!("{HEAD}\n## Outside the tables\n");
    page += &rows("", &fields(&keys), &defaults);
    for (name, fields) in tables(&keys) {
        let about = Keys::get_field_docs(name)?;
        page += &format!("\n## `[{name}]`\n\n{about}\n");
        page += &rows(&format!("{name}."), &fields, &defaults[name]);
    }
    Ok(page)
}

fn rows(prefix: &str, fields: &Fields, defaults: &Value) -> String {
    let mut rows = String::from("\n| Key | Default | Meaning | Also set by |\n|---|---|---|---|\n");
    for (name, text) in fields {
        let default = match defaults.get(name) {
            // A field that is no key, or a table.
            None | Some(Value::Object(_)) => continue,
            Some(Value::Null) => "unset".to_owned(),
            // A size is serialized as "64.0 MiB".
            Some(Value::String(text)) => format!("`{}`", text.replace(".0 ", "").replace(' ', "")),
            Some(other) => format!("`{other}`"),
        };
        let key = format!("{prefix}{name}");
        let text = text.replace('\n', " ").replace('|', "\\|");
        let names = other_names(&key).join(", ");
        rows += &format!("| `{key}` | {default} | {text} | {names} |\n");
    }
    rows
}

fn other_names(key: &str) -> Vec<String> {
    let flag = (!key.contains('.')).then(|| sources::flag_name(key));
    let at_start = flag.into_iter().chain([sources::variable_name(key)]);
    let over_http = key.strip_prefix("broker.").into_iter();
    let over_http = over_http.flat_map(dynamic::names_for);
    (at_start.map(|name| format!("`{name}`")))
        .chain(over_http.map(|name| format!("HTTP `{name}`")))
        .collect()
}
