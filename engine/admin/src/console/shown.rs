//! One message as JSON, in a bounded size. What cannot be read is shown as bytes, with the reason.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use geminga_broker::browse::{Browsed, STRETCH_BYTES_MAX};
use geminga_broker::schema::{Decoded, Decoder, Schema};
use geminga_broker::subscription::{self, StoredMessage};
use geminga_netproto::client::{Assembled, Assembler, Delivery, Message, MessageId};
use geminga_netproto::pulsar::proto::MessageMetadata;
use serde_json::{Value, json};

/// For the values of a page together, and as much again for their keys and properties.
const PAGE_BYTES_MAX: usize = 1 << 20;

/// Decoding a record takes dozens of times its size, so none is decoded of which only a small
/// part would be shown.
const DECODED_PER_SHOWN_MAX: usize = 2;

/// Splitting a batch takes memory for each member. Stock clients put 1,000 in one.
const BATCH_MESSAGES_MAX: i32 = 100_000;

/// For a name or a reason.
const NOTE_BYTES_MAX: usize = 1024;

/// So that empty ones count too.
const PROPERTY_OVERHEAD_BYTES: usize = 16;

pub(super) fn schema_version(metadata: &MessageMetadata) -> Option<u64> {
    let bytes = metadata.schema_version().try_into();
    bytes.ok().map(u64::from_be_bytes)
}

pub(super) struct Entry {
    id: MessageId,
    metadata: MessageMetadata,
    chunks: i32,
    /// Or why it has none to show, and its body.
    messages: Result<Vec<Message>, (String, Bytes)>,
}

fn delivery(it: StoredMessage) -> Delivery {
    Delivery {
        id: MessageId {
            ledger: it.ledger.cast_signed(),
            entry: it.entry.cast_signed(),
        },
        redelivery_count: 0,
        ack_set: Vec::new(),
        stored: it.stored,
    }
}

impl Entry {
    pub fn unpack(browsed: Browsed) -> Self {
        let last = delivery(browsed.entry);
        let opened = last.open();
        let (metadata, body) = opened.unwrap_or_else(|_| (Default::default(), last.stored.clone()));
        let (id, chunks) = (last.id, metadata.num_chunks_from_msg());
        let mut assembler = Assembler::new(STRETCH_BYTES_MAX);
        for chunk in browsed.earlier_chunks {
            // The last one fails too if this does.
            let _ = assembler.take(0, delivery(chunk));
        }
        let number = metadata.chunk_id().saturating_add(1);
        let messages = match assembler.take(0, last) {
            _ if metadata.num_messages_in_batch() > BATCH_MESSAGES_MAX => {
                Err(format!("a batch of over {BATCH_MESSAGES_MAX} messages"))
            }
            Ok(Assembled::Whole { delivery, .. }) => (delivery.unpack(STRETCH_BYTES_MAX))
                .map(|(_, messages)| messages)
                .map_err(|error| error.to_string()),
            Ok(_) if number < chunks => Err(format!(
                "chunk {number} of {chunks}; the whole message is shown at its last chunk"
            )),
            Ok(_) => Err("the chunks before this last one are gone, or lie too far back".into()),
            Err(error) => Err(error.to_string()),
        };
        Self {
            id,
            metadata,
            chunks,
            messages: messages.map_err(|why| (why, body)),
        }
    }

    /// What unpacking it has cost, at most. A codec stops at the size that the entry claims.
    pub fn unpacked_bytes(&self) -> usize {
        let members = self
            .metadata
            .num_messages_in_batch()
            .clamp(1, BATCH_MESSAGES_MAX);
        let claimed = self.metadata.uncompressed_size() as usize;
        let decompressed = Some(claimed).filter(|&bytes| bytes <= STRETCH_BYTES_MAX);
        decompressed.unwrap_or(0) + members as usize * size_of::<Message>()
    }

    pub fn has_id(&self, id: &subscription::MessageId) -> bool {
        (id.ledger, id.entry) == (self.id.ledger, self.id.entry)
    }

    pub fn message_count(&self) -> usize {
        self.messages.as_ref().map_or(1, Vec::len)
    }

    /// It has the place among those that are shown, which a page can begin at.
    pub fn id_of(&self, index: usize) -> String {
        match self.messages.as_ref().map(|all| all[index].batch) {
            Ok(Some(_)) => format!("{}:{index}", self.id),
            _ => self.id.to_string(),
        }
    }
}

pub(super) struct Presenter {
    /// `None` shows bytes. By version, with the latest under `None`.
    schemas: Option<BTreeMap<Option<u64>, Option<Schema>>>,
    /// That of the last message, which the next one most likely shares.
    decoder: Option<(Option<u64>, Result<Decoder, String>)>,
    little_endian: bool,
    bytes_max: usize,
}

impl Presenter {
    pub fn new(
        schemas: Option<BTreeMap<Option<u64>, Option<Schema>>>,
        little_endian: bool,
        messages: usize,
    ) -> Self {
        Self {
            schemas,
            decoder: None,
            little_endian,
            bytes_max: PAGE_BYTES_MAX / messages,
        }
    }

    pub fn show(&mut self, entry: &Entry, index: usize) -> Value {
        let Entry { metadata, .. } = entry;
        let version = schema_version(metadata);
        let mut shown = json!({
            "id": entry.id_of(index),
            "publishTime": metadata.publish_time,
            "deliverAtTime": metadata.deliver_at_time,
            "producer": cut(&metadata.producer_name, NOTE_BYTES_MAX),
            "replicatedFrom": metadata.replicated_from.as_deref().map(|it| cut(it, NOTE_BYTES_MAX)),
            "schemaVersion": version,
            "chunks": Some(entry.chunks).filter(|&count| count > 1),
            "encrypted": !metadata.encryption_keys.is_empty(),
            "truncated": false,
        });
        let message = match &entry.messages {
            Ok(messages) => &messages[index],
            Err((why, body)) => {
                shown["size"] = json!(body.len());
                shown["problem"] = json!(cut(why, NOTE_BYTES_MAX));
                self.put_bytes(&mut shown, body);
                return shown;
            }
        };
        shown["size"] = json!(message.payload.len());
        shown["eventTime"] = json!(message.event_time);
        self.put_labels(&mut shown, message);
        if self.schemas.is_none() || !metadata.encryption_keys.is_empty() {
            self.put_bytes(&mut shown, &message.payload);
            return shown;
        }
        let decoded = self.decode(version, message).unwrap_or_else(|why| {
            // Without a version its producer promised no schema.
            if version.is_some() {
                let why = cut(&why, NOTE_BYTES_MAX);
                shown["problem"] = json!(format!("its schema was not applied: {why}"));
            }
            Decoded::Bytes(&message.payload)
        });
        match decoded {
            Decoded::Json(text) => self.put_text(&mut shown, "json", &text),
            Decoded::Text(text) => self.put_text(&mut shown, "text", &text),
            Decoded::Bytes(_) if message.is_null => self.put_text(&mut shown, "json", "null"),
            Decoded::Bytes(bytes) => match str::from_utf8(bytes) {
                Ok(text) => self.put_text(&mut shown, "text", text),
                Err(_) => self.put_bytes(&mut shown, bytes),
            },
        }
        shown
    }

    fn decode<'a>(
        &mut self,
        version: Option<u64>,
        message: &'a Message,
    ) -> Result<Decoded<'a>, String> {
        self.decoder.take_if(|(made_for, _)| *made_for != version);
        let (_, decoder) = self.decoder.get_or_insert_with(|| {
            let schema = self
                .schemas
                .as_ref()
                .and_then(|it| it.get(&version)?.as_ref());
            let made = schema.map(|schema| Decoder::for_schema(schema, self.little_endian));
            let missing = || Err("the topic has no such version".to_owned());
            (version, made.unwrap_or_else(missing))
        });
        match decoder.as_ref().map_err(String::clone)? {
            Decoder::Avro(_) | Decoder::Protobuf(_) | Decoder::KeyValue { .. }
                if message.payload.len() + message.key.as_ref().map_or(0, String::len)
                    > DECODED_PER_SHOWN_MAX * self.bytes_max =>
            {
                Err("it is too large for a page of this many messages".into())
            }
            decoder => decoder.decode_message(message),
        }
    }

    fn put_labels(&self, shown: &mut Value, message: &Message) {
        let mut left = self.bytes_max;
        let mut is_whole = true;
        let mut take = |text: &str, overhead: usize| {
            let kept = cut(text, left).to_owned();
            is_whole &= kept.len() == text.len();
            left = left.saturating_sub(kept.len() + overhead);
            kept
        };
        if let Some(key) = &message.key {
            let field = ["key", "keyBase64"][usize::from(message.key_is_base64)];
            shown[field] = json!(take(key, 0));
        }
        let most = self.bytes_max / PROPERTY_OVERHEAD_BYTES;
        let properties = (message.properties.iter().take(most))
            .map(|it| [take(&it.key, 0), take(&it.value, PROPERTY_OVERHEAD_BYTES)]);
        shown["properties"] = json!(Vec::from_iter(properties));
        shown["truncated"] = json!(!is_whole || message.properties.len() > most);
    }

    fn put_text(&self, shown: &mut Value, format: &str, text: &str) {
        let kept = cut(text, self.bytes_max);
        put_value(shown, format, kept, kept.len() < text.len());
    }

    fn put_bytes(&self, shown: &mut Value, bytes: &[u8]) {
        let kept = &bytes[..bytes.len().min(self.bytes_max)];
        let text = BASE64_STANDARD.encode(kept);
        put_value(shown, "base64", &text, kept.len() < bytes.len());
    }
}

/// JSON too goes as text, since it may be cut short, and browsers would round its large integers.
fn put_value(shown: &mut Value, format: &str, value: &str, is_cut: bool) {
    shown["format"] = json!(format);
    shown["value"] = json!(value);
    if is_cut {
        shown["truncated"] = json!(true);
    }
}

fn cut(text: &str, bytes_max: usize) -> &str {
    &text[..text.floor_char_boundary(bytes_max)]
}
