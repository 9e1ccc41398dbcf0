//! The messages of `messages.fbs`, as values and as frames.

use bytes::{Buf, Bytes};
use flatbuffers::FlatBufferBuilder;
use geminga_bookie::{AddClass, AddError, Answer, Entry, EntryId, LedgerId, Unknown};
use geminga_netproto::link::SendQueue;
use geminga_netproto::peer::Broken;

use super::messages_generated::{Class, Kind, Message, MessageArgs};
use crate::link::ReadRequest;

#[derive(Debug, PartialEq)]
pub(super) enum Request {
    Open(LedgerId, AddClass),
    /// The entries, which are yet to be verified.
    Add(Bytes),
    Close,
    Fence(LedgerId),
    Read(ReadRequest),
    Delete(Vec<LedgerId>),
    Ping,
}

#[derive(Debug, PartialEq)]
pub(super) enum Reply {
    Done(Option<EntryId>),
    Confirmed(EntryId),
    Answer(Answer),
    Refused(AddError),
}

/// Builds frames, with one allocation for the life of a connection.
pub(super) struct Encoder(FlatBufferBuilder<'static>);

impl Encoder {
    pub fn new() -> Self {
        Self(FlatBufferBuilder::new())
    }

    /// `entries` belong to an [`Request::Add`], whose own bytes are not sent.
    pub fn request(
        &mut self,
        queue: &mut SendQueue,
        id: u64,
        request: &Request,
        entries: &[Entry],
    ) {
        self.0.reset();
        let mut fields = MessageArgs::default();
        let (kind, ledgers) = match request {
            Request::Open(ledger, class) => {
                fields.class = match class {
                    AddClass::Data => Class::Data,
                    AddClass::Reserved => Class::Reserved,
                    AddClass::Recovery => Class::Recovery,
                };
                (Kind::Open, std::slice::from_ref(ledger))
            }
            Request::Add(_) => (Kind::Add, &[][..]),
            Request::Close => (Kind::Close, &[][..]),
            Request::Fence(ledger) => (Kind::Fence, std::slice::from_ref(ledger)),
            Request::Read(run) => {
                (fields.entry, fields.last_entry) = (Some(run.first.0), run.last.0);
                (fields.bytes_max, fields.fence) = (run.bytes_max as u64, run.fence);
                (Kind::Read, std::slice::from_ref(&run.ledger))
            }
            Request::Delete(ledgers) => (Kind::Delete, &ledgers[..]),
            Request::Ping => (Kind::Ping, &[][..]),
        };
        let ids = ledgers.iter().map(|ledger| ledger.0);
        fields.ledgers = (!ledgers.is_empty()).then(|| self.0.create_vector_from_iter(ids));
        self.finish(queue, MessageArgs { id, kind, ..fields }, entries);
    }

    pub fn reply(&mut self, queue: &mut SendQueue, id: u64, reply: &Reply) {
        self.0.reset();
        let (mut fields, mut entries) = (MessageArgs::default(), &[][..]);
        let mut failed = |reason: &dyn ToString| {
            fields.text = Some(self.0.create_string(&reason.to_string()));
            (Kind::Failed, None)
        };
        let (kind, entry) = match reply {
            Reply::Done(entry) => (Kind::Done, *entry),
            Reply::Confirmed(entry) => (Kind::Confirmed, Some(*entry)),
            Reply::Answer(Answer::Found(run)) => {
                entries = run;
                (Kind::Found, None)
            }
            Reply::Answer(Answer::Absent) => (Kind::Absent, None),
            Reply::Answer(Answer::Suspect) => (Kind::Suspect, None),
            Reply::Answer(Answer::InLimbo) => (Kind::InLimbo, None),
            Reply::Answer(Answer::Unknown(reason)) => failed(reason),
            Reply::Refused(AddError::Fenced | AddError::NotAdmitted | AddError::Deleted) => {
                (Kind::Fenced, None)
            }
            Reply::Refused(AddError::NoSpace) => (Kind::NoSpace, None),
            Reply::Refused(reason) => failed(reason),
        };
        fields.entry = entry.map(|entry| entry.0);
        self.finish(queue, MessageArgs { id, kind, ..fields }, entries);
    }

    fn finish(&mut self, queue: &mut SendQueue, fields: MessageArgs<'static>, entries: &[Entry]) {
        let root = Message::create(&mut self.0, &fields);
        self.0.finish_size_prefixed(root, None);
        let head = self.0.finished_data();
        let bytes = head.len() + entries.iter().map(Entry::stored_bytes).sum::<usize>();
        let bytes = u32::try_from(bytes).expect("entries and reads are far smaller than 4 GiB");
        queue.push_slice(&bytes.to_be_bytes());
        queue.push_slice(head);
        for entry in entries {
            queue.push_slice(&entry.header.encode());
            queue.push_bytes(&entry.payload);
        }
    }
}

/// A frame's message, and the entries behind it.
fn open(frame: &Bytes) -> Result<(Message<'_>, Bytes), Broken> {
    let end = 4 + frame.get(..4).ok_or(Broken::Unexpected)?.get_u32_le() as usize;
    let head = frame.get(..end).ok_or(Broken::Unexpected)?;
    Ok((
        flatbuffers::size_prefixed_root::<Message>(head)?,
        frame.slice(end..),
    ))
}

impl Request {
    pub fn decode(frame: &Bytes) -> Result<(u64, Self), Broken> {
        let (message, entries) = open(frame)?;
        let mut ledgers = message.ledgers().into_iter().flatten().map(LedgerId);
        let mut ledger = || ledgers.next().ok_or(Broken::Unexpected);
        let request = match (message.kind(), message.class()) {
            (Kind::Open, Class::Data) => Self::Open(ledger()?, AddClass::Data),
            (Kind::Open, Class::Reserved) => Self::Open(ledger()?, AddClass::Reserved),
            (Kind::Open, Class::Recovery) => Self::Open(ledger()?, AddClass::Recovery),
            (Kind::Add, _) => Self::Add(entries),
            (Kind::Close, _) => Self::Close,
            (Kind::Fence, _) => Self::Fence(ledger()?),
            (Kind::Read, _) => Self::Read(ReadRequest {
                ledger: ledger()?,
                first: EntryId(message.entry().ok_or(Broken::Unexpected)?),
                last: EntryId(message.last_entry()),
                bytes_max: message.bytes_max() as usize,
                fence: message.fence(),
            }),
            (Kind::Delete, _) => Self::Delete(ledgers.collect()),
            (Kind::Ping, _) => Self::Ping,
            _ => return Err(Broken::Unexpected),
        };
        Ok((message.id(), request))
    }
}

impl Reply {
    pub fn decode(frame: &Bytes) -> Result<(u64, Self), Broken> {
        let (message, mut entries) = open(frame)?;
        let entry = message.entry().map(EntryId);
        let reply = match message.kind() {
            Kind::Done => Self::Done(entry),
            Kind::Confirmed => Self::Confirmed(entry.ok_or(Broken::Unexpected)?),
            Kind::Found => {
                let mut run = Vec::new();
                while !entries.is_empty() {
                    run.push(Entry::split_from(&mut entries).map_err(Broken::other)?);
                }
                Self::Answer(Answer::Found(run))
            }
            Kind::Absent => Self::Answer(Answer::Absent),
            Kind::Suspect => Self::Answer(Answer::Suspect),
            Kind::InLimbo => Self::Answer(Answer::InLimbo),
            Kind::Fenced => Self::Refused(AddError::Fenced),
            Kind::NoSpace => Self::Refused(AddError::NoSpace),
            Kind::Failed => {
                Self::Refused(Unknown(message.text().unwrap_or_default().to_owned()).into())
            }
            _ => return Err(Broken::Unexpected),
        };
        Ok((message.id(), reply))
    }
}

#[cfg(test)]
mod tests {
    use geminga_bookie::EntryFields;
    use geminga_shard::{Budget, BufferPool};

    use super::*;

    fn frame(encode: impl FnOnce(&mut Encoder, &mut SendQueue)) -> Bytes {
        let mut queue = SendQueue::new(BufferPool::new(Budget::new(1 << 20)));
        encode(&mut Encoder::new(), &mut queue);
        Bytes::from(queue.take().concat()).slice(4..)
    }

    fn found() -> Reply {
        let entry = |id| {
            let fields = EntryFields {
                ledger: LedgerId(7),
                entry: EntryId(id),
                last_confirmed: None,
                time_ms: 1,
                messages: 1,
                messages_total: id,
                bytes_total: 9,
            };
            Entry::new(fields, Bytes::from_static(b"payload"))
        };
        Reply::Answer(Answer::Found(vec![entry(3), entry(4)]))
    }

    #[test]
    fn every_message_arrives_as_it_was_sent() {
        let (ledger, first, last) = (LedgerId(7), EntryId(0), EntryId(9));
        for request in [
            Request::Open(ledger, AddClass::Recovery),
            Request::Close,
            Request::Fence(ledger),
            Request::Read(ReadRequest {
                ledger,
                first,
                last,
                bytes_max: 5,
                fence: true,
            }),
            Request::Delete(vec![ledger, LedgerId(8)]),
            Request::Ping,
        ] {
            let sent = frame(|encoder, queue| encoder.request(queue, 2, &request, &[]));
            assert_eq!(Request::decode(&sent).unwrap(), (2, request));
            assert!(Reply::decode(&sent).is_err());
        }
        for reply in [
            Reply::Done(None),
            Reply::Done(Some(first)),
            Reply::Confirmed(first),
            found(),
            Reply::Answer(Answer::Suspect),
            Reply::Refused(AddError::NoSpace),
            Reply::Refused(Unknown("why".to_owned()).into()),
        ] {
            let sent = frame(|encoder, queue| encoder.reply(queue, 2, &reply));
            assert_eq!(Reply::decode(&sent).unwrap(), (2, reply));
        }
    }

    #[test]
    fn a_cut_or_changed_frame_never_yields_an_altered_entry() {
        let (sent, Reply::Answer(Answer::Found(run))) =
            (frame(|it, queue| it.reply(queue, 2, &found())), found())
        else {
            unreachable!()
        };
        for bit in 0..8 * sent.len() {
            let mut changed = sent.to_vec();
            changed[bit / 8] ^= 1 << (bit % 8);
            for frame in [changed.into(), sent.slice(..bit / 8)] {
                if let Ok((_, Reply::Answer(Answer::Found(got)))) = Reply::decode(&frame) {
                    assert!(got.iter().all(|entry| run.contains(entry)));
                }
            }
        }
    }
}
