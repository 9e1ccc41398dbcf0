//! Message ids as the stock clients serialize them, in Base64.

use geminga_netproto::client::{AckTarget, BatchPosition, MessageId};
use geminga_netproto::pulsar::proto::MessageIdData;
use prost::Message;

use crate::encoding::{from_base64, to_base64};

/// The most that a broker stores in one entry. An ack takes a bit for each.
const BATCH_MESSAGES_MAX: u32 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Id {
    pub target: AckTarget,
    pub partition: Option<u32>,
    /// Of a chunked message, whose `target` is its last chunk.
    pub first_chunk: Option<MessageId>,
}

impl Id {
    pub fn encode(self) -> String {
        let AckTarget { id, batch } = self.target;
        let data = MessageIdData {
            partition: self.partition.map(u32::cast_signed),
            batch_index: batch.map(|it| it.index.cast_signed()),
            batch_size: batch.map(|it| it.size.cast_signed()),
            first_chunk_message_id: self.first_chunk.map(|id| Box::new(id.into())),
            ..id.into()
        };
        to_base64(&data.encode_to_vec())
    }

    pub fn decode(text: &str) -> Result<Self, String> {
        let invalid = || "messageId is not the id of a message".to_owned();
        let bytes = from_base64("messageId", text)?;
        // prost would take missing fields for zeros.
        let data = MessageIdData::decode(&bytes[..]).ok();
        let data = data.filter(|_| !bytes.is_empty()).ok_or_else(invalid)?;
        let batch = match u32::try_from(data.batch_index()) {
            Err(_) => None,
            Ok(index) => {
                let size = data.batch_size().cast_unsigned();
                let fits = index < size && size <= BATCH_MESSAGES_MAX;
                Some(
                    fits.then_some(BatchPosition { index, size })
                        .ok_or_else(invalid)?,
                )
            }
        };
        let id = MessageId::from(&data);
        Ok(Self {
            target: AckTarget { id, batch },
            partition: data.partition().try_into().ok(),
            first_chunk: data.first_chunk_message_id.as_deref().map(MessageId::from),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(batch: Option<(u32, u32)>, partition: Option<u32>) -> Id {
        let id = MessageId {
            ledger: 0,
            entry: 3,
        };
        let batch = batch.map(|(index, size)| BatchPosition { index, size });
        let target = AckTarget { id, batch };
        Id {
            target,
            partition,
            first_chunk: None,
        }
    }

    #[test]
    fn ids_are_those_of_the_java_client() {
        assert_eq!(id(None, None).encode(), "CAAQAw==");
        for id in [id(None, None), id(Some((0, 1)), Some(0))] {
            assert_eq!(Id::decode(&id.encode()), Ok(id));
        }
    }

    #[test]
    fn a_place_outside_any_batch_is_no_id() {
        for batch in [(2, 2), (0, BATCH_MESSAGES_MAX + 1), (0, u32::MAX)] {
            assert!(Id::decode(&id(Some(batch), None).encode()).is_err());
        }
        assert!(Id::decode("").is_err());
    }
}
