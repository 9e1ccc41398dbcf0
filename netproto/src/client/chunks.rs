//! Puts the chunks of large messages together again.

use std::collections::BTreeMap;

use super::{ClientError, Delivery, MessageId};
use crate::pulsar::message;
use crate::pulsar::proto::MessageMetadata;

/// Each producer has one message under way, and stock clients keep 10 to 100.
const PARTIALS_MAX: usize = 1000;

/// What an [`Assembler`] makes of an entry.
#[derive(Debug)]
pub enum Assembled {
    /// An entry that is no chunk, or a whole message under the id of its last chunk. To
    /// acknowledge it, acknowledge the `earlier` chunks too.
    Whole {
        delivery: Delivery,
        earlier: Vec<MessageId>,
    },
    /// More chunks are to come.
    Partial,
    /// A chunk whose predecessors have not come here, or were given up.
    Stray,
}

/// When it holds too much, it gives up the oldest messages.
pub struct Assembler {
    bytes_max: usize,
    bytes: usize,
    partials: BTreeMap<Key, Partial>,
    has_given_up: bool,
}

/// The source and the uuid.
type Key = (usize, String);

struct Partial {
    /// With any chunks that were stored twice, because their producer sent them again.
    ids: Vec<MessageId>,
    next_index: i32,
    body: Vec<u8>,
    /// Counts the ids and the uuid too, since chunks may be empty.
    bytes: usize,
}

impl Assembler {
    pub fn new(bytes_max: usize) -> Self {
        Self {
            bytes_max,
            bytes: 0,
            partials: BTreeMap::new(),
            has_given_up: false,
        }
    }

    /// Consumers that share an assembler each give a `source` of their own.
    pub fn take(&mut self, source: usize, delivery: Delivery) -> Result<Assembled, ClientError> {
        let Some(count @ 2..) = delivery.summary()?.num_chunks_from_msg else {
            let earlier = Vec::new();
            return Ok(Assembled::Whole { delivery, earlier });
        };
        let (metadata, body) = delivery.open()?;
        let (key, index) = ((source, metadata.uuid().to_owned()), metadata.chunk_id());
        let size = usize::try_from(metadata.total_chunk_msg_size()).unwrap_or(usize::MAX);
        if size > self.bytes_max {
            return Err(delivery.unsupported("a chunk of a message over the limit of size"));
        }
        let mut partial = match self.remove(&key) {
            Some(partial) if index <= partial.next_index => partial,
            None if index == 0 => Partial {
                ids: Vec::new(),
                next_index: 0,
                body: Vec::new(),
                bytes: metadata.uuid().len(),
            },
            begun => {
                self.has_given_up |= begun.is_some();
                return Ok(Assembled::Stray);
            }
        };
        if index == partial.next_index {
            partial.next_index += 1;
            partial.body.extend_from_slice(&body);
            partial.bytes += body.len();
        }
        let is_complete = partial.next_index >= count;
        if partial.body.len() > size || (is_complete && partial.body.len() < size) {
            return Err(delivery.unsupported("a chunk that does not fit its message's size"));
        }
        if is_complete {
            let metadata = MessageMetadata {
                num_chunks_from_msg: None,
                chunk_id: None,
                ..metadata
            };
            let stored = message::build(&metadata, &partial.body);
            return Ok(Assembled::Whole {
                delivery: Delivery { stored, ..delivery },
                earlier: partial.ids,
            });
        }
        partial.ids.push(delivery.id);
        partial.bytes += size_of::<MessageId>();
        self.insert(key, partial);
        Ok(Assembled::Partial)
    }

    /// Whether it has ever dropped chunks by itself. If not, those before a stray never came here.
    pub fn has_given_up(&self) -> bool {
        self.has_given_up
    }

    /// What the unfinished messages take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Gives up a source's unfinished messages, whose chunks will come again or go elsewhere.
    pub fn forget(&mut self, source: usize) {
        self.partials.retain(|key, _| key.0 != source);
        self.bytes = self.partials.values().map(|it| it.bytes).sum();
    }

    fn insert(&mut self, key: Key, partial: Partial) {
        self.bytes += partial.bytes;
        self.partials.insert(key, partial);
        while (self.bytes > self.bytes_max || self.partials.len() > PARTIALS_MAX)
            && let Some((oldest, _)) = self.partials.iter().min_by_key(|(_, it)| it.ids[0])
        {
            self.remove(&oldest.clone());
            self.has_given_up = true;
        }
    }

    fn remove(&mut self, key: &Key) -> Option<Partial> {
        let partial = self.partials.remove(key)?;
        self.bytes -= partial.bytes;
        Some(partial)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds the chunks `(uuid, index)` of messages "ab" + "cd" + "ef", and describes the outcomes.
    fn feed(assembler: &mut Assembler, chunks: &[(&str, usize)]) -> Vec<String> {
        let take = |(entry, &(uuid, index)): (i64, &(&str, usize))| {
            let metadata = MessageMetadata {
                uuid: Some(uuid.to_owned()),
                chunk_id: Some(index as i32),
                num_chunks_from_msg: Some(3),
                total_chunk_msg_size: Some(6),
                ..MessageMetadata::default()
            };
            let delivery = Delivery {
                id: MessageId { ledger: 1, entry },
                redelivery_count: 0,
                ack_set: Vec::new(),
                stored: message::build(&metadata, &b"abcdef"[2 * index..][..2]),
            };
            match assembler.take(0, delivery) {
                Ok(Assembled::Whole { delivery, earlier }) => {
                    assert_eq!(delivery.messages().unwrap()[0].payload, "abcdef");
                    let earlier: Vec<_> = earlier.iter().map(|id| id.entry).collect();
                    Some(format!("{} after {earlier:?}", delivery.id.entry))
                }
                Ok(Assembled::Partial) => None,
                Ok(Assembled::Stray) => Some(format!("{entry} strays")),
                Err(_) => Some(format!("{entry} is refused")),
            }
        };
        (0..).zip(chunks).filter_map(take).collect()
    }

    #[test]
    fn interleaved_and_repeated_chunks_make_each_message_once() {
        let (x, y) = (|index| ("x", index), |index| ("y", index));
        let chunks = [x(0), y(0), x(1), x(0), x(1), y(1), x(2), y(2), y(2)];
        let mut assembler = Assembler::new(1000);
        assert_eq!(
            feed(&mut assembler, &chunks),
            ["6 after [0, 2, 3, 4]", "7 after [1, 5]", "8 strays"]
        );
        assert!(!assembler.has_given_up());
    }

    #[test]
    fn the_oldest_message_is_given_up_for_want_of_room() {
        let chunks = [("y", 0), ("x", 0), ("x", 1), ("y", 1), ("x", 2)];
        let mut assembler = Assembler::new(40);
        assert_eq!(
            feed(&mut assembler, &chunks),
            ["3 strays", "4 after [1, 2]"]
        );
        assert!(assembler.has_given_up());
        assert_eq!(feed(&mut Assembler::new(5), &chunks[..1]), ["0 is refused"]);
    }
}
