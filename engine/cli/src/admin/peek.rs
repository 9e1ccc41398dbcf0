//! `geminga admin subscriptions peek`.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use geminga_netproto::pulsar::message::pop_from_batch;
use serde_json::{Value, json};
use ureq::http::{Method, Response};

use super::Node;
use super::subscriptions::Named;
use crate::Trouble;
use crate::answer::Answer;

/// Of a payload in the table. JSON has all of it.
const SHOWN_BYTES_MAX: usize = 200;

/// Of one batch, which may hold a million.
const MESSAGES_MAX: usize = 10_000;

struct Peeked {
    id: String,
    published: Option<String>,
    key: Option<String>,
    payload: Bytes,
    /// Why the payload is not the message's, if it is not.
    form: Option<&'static str>,
}

pub(super) fn run(node: &Node, named: &Named, count: u64) -> Result<Answer> {
    // The route for peeking takes a subscription that does not exist for a new one.
    node.get(&named.path("/properties"))?;
    let mut messages = Vec::new();
    for position in 1..=count {
        match node.exchange(
            Method::GET,
            &named.path(&format!("/position/{position}")),
            "",
        ) {
            Ok(entry) => messages.extend(unpack(entry)),
            Err(error) if Trouble::of(&error) == Some(Trouble::Missing) => break,
            Err(error) => return Err(error),
        }
    }
    let columns = ["id", "published", "key", "payload"];
    Ok(Answer::new(&messages.iter().map(Peeked::to_json).collect())
        .table(columns, messages.iter().map(Peeked::to_row)))
}

fn unpack(entry: Response<Vec<u8>>) -> Vec<Peeked> {
    let (head, body) = entry.into_parts();
    let header = |name: &str| {
        let value = head.headers.get(format!("x-pulsar-{name}"))?;
        Some(String::from_utf8_lossy(value.as_bytes()).into_owned())
    };
    let form = match header("is-encrypted").as_deref() {
        Some("true") => Some("encrypted"),
        _ => header("chunk-id").map(|_| "chunk"),
    };
    let (id, mut body) = (header("message-id").unwrap_or_default(), Bytes::from(body));
    let peeked = |id, key, payload| Peeked {
        id,
        published: header("publish-time"),
        key,
        payload,
        form,
    };
    if form.is_some() || header("num-batch-message").is_none() {
        return vec![peeked(id, header("partition-key"), body)];
    }
    std::iter::from_fn(|| pop_from_batch(&mut body).ok())
        .take(MESSAGES_MAX)
        .enumerate()
        .map(|(index, (single, payload))| {
            peeked(format!("{id}:{index}"), single.partition_key, payload)
        })
        .collect()
}

impl Peeked {
    fn to_json(&self) -> Value {
        json!({
            "id": self.id,
            "published": self.published,
            "key": self.key,
            "form": self.form,
            "valueBase64": BASE64_STANDARD.encode(&self.payload),
        })
    }

    fn to_row(&self) -> [Value; 4] {
        let bytes = self.payload.len();
        let start = String::from_utf8_lossy(&self.payload[..bytes.min(SHOWN_BYTES_MAX)]);
        let payload = match self.form {
            Some(form) => format!("({form}, {bytes} bytes)"),
            None if bytes > SHOWN_BYTES_MAX => format!("{start}... ({bytes} bytes)"),
            None => start.into_owned(),
        };
        [
            json!(self.id),
            json!(self.published),
            json!(self.key),
            json!(payload),
        ]
    }
}
