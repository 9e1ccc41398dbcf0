//! Reading a stretch of a topic's entries in either direction. No cursor is made or moved.

use geminga_log::{Log, Offset};
use geminga_netproto::pulsar::message::{self, Summary};
use geminga_shard::Pacer;

use super::Topic;
use crate::subscription::{MessageId, StoredMessage, Target};
use crate::{BrokerError, BrokerHandle, TopicName};

/// A stretch ends with the entry that brings it to this size, and a larger message is not pieced
/// together.
pub const STRETCH_BYTES_MAX: usize = 16 << 20;

/// How far back the chunks of a stretch's messages are looked for, in all.
const CHUNK_SEARCH_ENTRIES_MAX: usize = 2000;
const CHUNK_SEARCH_BYTES_MAX: usize = 4 * STRETCH_BYTES_MAX;

pub struct Browse {
    /// It need not exist. The place within a batch is not looked at.
    pub from: Target,
    pub backwards: bool,
    /// How many are wanted. The first entry counts as one, since it may be wanted only in part.
    pub messages: u64,
}

pub struct Browsed {
    pub entry: StoredMessage,
    /// If it is a message's last chunk, those before it that were found, in their order.
    pub earlier_chunks: Vec<StoredMessage>,
}

pub struct Stretch {
    pub entries: Vec<Browsed>,
    /// The entry that would have come next.
    pub next: Option<MessageId>,
}

impl BrokerHandle {
    /// It has what a reader would get: nothing of a transaction that is open or aborted.
    pub async fn browse(&self, topic: TopicName, browse: Browse) -> Result<Stretch, BrokerError> {
        self.on_existing(topic, async |topic| {
            let Some(topic) = topic else {
                let (entries, next) = (Vec::new(), None);
                return Ok(Stretch { entries, next });
            };
            topic.check_persistent()?;
            topic.browse(browse).await
        })
        .await
    }
}

impl Topic {
    async fn browse(&self, browse: Browse) -> Result<Stretch, BrokerError> {
        let (log, mut pacer) = (&self.log, Pacer::new());
        let Offset(found) = browse.from.locate(self).await?.offset;
        let is_exact = matches!(&browse.from, Target::Id(id)
            if id.position().is_some_and(|it| log.offset(it).is_some()));
        let (start, end) = (log.start().0, log.readable_end().0);
        let mut offsets = match browse.backwards {
            true => start..end.min(found + u64::from(is_exact)),
            false => start.max(found)..end,
        };
        let mut search = ChunkSearch::default();
        let (mut entries, mut messages, mut bytes) = (Vec::new(), 0, 0);
        while let Some(offset) = match browse.backwards {
            true => offsets.next_back().map(Offset),
            false => offsets.next().map(Offset),
        } {
            pacer.pace().await;
            if log.is_void(offset) {
                continue;
            }
            if messages >= browse.messages || bytes >= STRETCH_BYTES_MAX || search.is_spent() {
                let next = MessageId::at(self, offset);
                return Ok(Stretch { entries, next });
            }
            // It may have been trimmed meanwhile.
            let Some(entry) = log.entry(offset).await? else {
                continue;
            };
            messages += match entries.is_empty() {
                true => 1,
                false => u64::from(entry.header.messages.max(1)),
            };
            let entry = StoredMessage::from(entry);
            let earlier_chunks = search.before(log, offset, &entry, &mut pacer).await?;
            let kept = earlier_chunks.iter().chain([&entry]);
            bytes += kept.map(|it| it.stored.len()).sum::<usize>();
            entries.push(Browsed {
                entry,
                earlier_chunks,
            });
        }
        let next = None;
        Ok(Stretch { entries, next })
    }
}

/// What has been read in looking for chunks.
#[derive(Default)]
struct ChunkSearch {
    entries: usize,
    bytes: usize,
}

impl ChunkSearch {
    /// Half is left for the last message of a stretch, so that none fares worse for its place.
    fn is_spent(&self) -> bool {
        self.entries >= CHUNK_SEARCH_ENTRIES_MAX / 2 || self.bytes >= CHUNK_SEARCH_BYTES_MAX / 2
    }

    async fn before(
        &mut self,
        log: &Log,
        offset: Offset,
        last: &StoredMessage,
        pacer: &mut Pacer,
    ) -> Result<Vec<StoredMessage>, BrokerError> {
        let is_chunk =
            Summary::parse(&last.stored).is_ok_and(|it| it.num_chunks_from_msg > Some(1));
        let Some(Ok((whole, _))) = is_chunk.then(|| message::open(&last.stored)) else {
            return Ok(Vec::new());
        };
        let size = usize::try_from(whole.total_chunk_msg_size());
        if whole.chunk_id() != whole.num_chunks_from_msg() - 1
            || !size.is_ok_and(|size| size <= STRETCH_BYTES_MAX)
        {
            return Ok(Vec::new());
        }
        let (mut chunks, mut wanted) = (Vec::new(), whole.chunk_id() - 1);
        for offset in (log.start().0..offset.0).rev().map(Offset) {
            if wanted < 0
                || self.entries >= CHUNK_SEARCH_ENTRIES_MAX
                || self.bytes >= CHUNK_SEARCH_BYTES_MAX
            {
                break;
            }
            let Some(entry) = log.entry(offset).await? else {
                break;
            };
            self.entries += 1;
            self.bytes += entry.payload.len();
            let is_wanted = message::open(&entry.payload)
                .is_ok_and(|(it, _)| it.uuid == whole.uuid && it.chunk_id == Some(wanted));
            if is_wanted && !log.is_void(offset) {
                chunks.push(entry.into());
                wanted -= 1;
            }
            pacer.pace().await;
        }
        chunks.reverse();
        Ok(chunks)
    }
}
