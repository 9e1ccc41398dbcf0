//! `geminga admin schemas`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use geminga_broker::TopicName;
use serde_json::{Value, json};
use ureq::http::Method;

use super::Node;
use super::input::{read_json, read_text};
use super::names::{Topic, property, without_domain};
use crate::answer::{Answer, date, items, pairs, size};
use crate::table::cell;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the versions of a topic's schema
    List(Topic),
    /// Show a schema
    Get {
        #[command(flatten)]
        named: Topic,
        /// [default: the latest]
        #[arg(long, value_name = "N")]
        version: Option<u64>,
    },
    /// Add a schema, if it is new and compatible
    Upload(Upload),
    /// Fail unless a schema could be added
    Check(Upload),
    /// Delete all the versions
    Delete(Topic),
}

#[derive(clap::Args)]
pub(super) struct Upload {
    #[command(flatten)]
    named: Topic,
    /// Such as avro, json, protobuf-native, string or int64
    #[arg(short = 't', long = "type", value_name = "TYPE")]
    kind: Option<String>,
    /// With --type, the definition alone, such as an .avsc file. Without, a JSON object with
    /// "type", "schema" and "properties". - is standard input
    #[arg(short, long, required_unless_present = "kind")]
    file: Option<PathBuf>,
    /// A label to keep with it; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = property)]
    property: Vec<(String, String)>,
}

impl Upload {
    fn body(&self) -> Result<Value> {
        let (kind, text, mut properties) = match (&self.kind, &self.file) {
            (None, Some(path)) => {
                let whole = read_json(path)?;
                // `schemas get --json` calls it "data".
                let (Some(kind), Some(schema)) = (
                    whole["type"].as_str(),
                    whole.get("schema").or(whole.get("data")),
                ) else {
                    bail!(
                        "{path:?} has no \"type\" and \"schema\"; for a definition alone, add --type"
                    );
                };
                let text = schema
                    .as_str()
                    .map_or_else(|| schema.to_string(), str::to_owned);
                (kind.to_owned(), text, whole["properties"].clone())
            }
            (kind, path) => {
                let text = path
                    .as_deref()
                    .map(read_text)
                    .transpose()?
                    .unwrap_or_default();
                (
                    kind.clone().unwrap_or_default(),
                    text.trim().to_owned(),
                    Value::Null,
                )
            }
        };
        ensure!(
            properties.is_null() || properties.is_object(),
            "\"properties\" must be an object"
        );
        for (key, value) in &self.property {
            properties[key] = json!(value);
        }
        let kind = kind.trim().to_ascii_uppercase().replace('-', "_");
        Ok(json!({ "type": kind, "schema": text, "properties": properties }))
    }

    fn post(&self, node: &Node, route: &str) -> Result<Value> {
        node.send(Method::POST, &path(&self.named.topic, route), &self.body()?)
    }
}

fn path(topic: &TopicName, route: &str) -> String {
    format!("/admin/v2/schemas/{}/{route}", without_domain(topic))
}

pub(super) fn run(node: &Node, command: Command) -> Result<Answer> {
    Ok(match command {
        Command::List(Topic { topic }) => {
            let all = &node.get(&path(&topic, "schemas"))?["getSchemaResponses"];
            let row = |it: &Value| {
                let bytes = json!(it["data"].as_str().map(str::len));
                [
                    it["version"].clone(),
                    it["type"].clone(),
                    date(&it["timestamp"]),
                    size(&bytes),
                ]
            };
            Answer::new(all).table(
                ["version", "type", "registered", "size"],
                items(all).map(row),
            )
        }
        Command::Get {
            named: Topic { topic },
            version,
        } => {
            let route = version.map_or("schema".to_owned(), |it| format!("schema/{it}"));
            show(&node.get(&path(&topic, &route))?)
        }
        Command::Upload(upload) => {
            let stored = &upload.post(node, "schema")?["version"];
            let (topic, version) = (upload.named.topic, cell(&stored["version"]));
            Answer::new(stored).line(&format!("The schema is version {version} of {topic}."))
        }
        Command::Check(upload) => {
            let verdict = upload.post(node, "compatibility")?;
            let strategy = cell(&verdict["schemaCompatibilityStrategy"]);
            ensure!(
                verdict["compatibility"] != false,
                "the schema is not compatible under {strategy}"
            );
            Answer::new(&verdict).line(&format!("The schema is compatible under {strategy}."))
        }
        Command::Delete(Topic { topic }) => {
            node.ask(Method::DELETE, &path(&topic, "schema"))?;
            Answer::done(format!("Deleted the schemas of {topic}."))
        }
    })
}

fn show(schema: &Value) -> Answer {
    let answer = Answer::new(schema)
        .fields([
            ("Version", schema["version"].clone()),
            ("Type", schema["type"].clone()),
            ("Registered", date(&schema["timestamp"])),
        ])
        .table_if_any(["property", "value"], pairs(&schema["properties"]));
    match schema["data"].as_str().unwrap_or_default() {
        "" => answer,
        data => answer.lines(data.replace('\t', "    ").lines()),
    }
}
