//! SEND, SEND_RECEIPT and MESSAGE, coded in one pass. Every message takes all three, and the general
//! codec's passes over them were a fifth of the cost of a small one.
//!
//! Only their usual forms are handled here. For any other the answer is `None`, and never an error.

use super::Command;
use super::fields::{Fields, Value};
use super::proto::base_command::Type;
use super::proto::{CommandMessage, CommandSend, CommandSendReceipt, MessageIdData};

/// Holds the longest usual form, so that every length within it is one byte.
pub(super) const BYTES_MAX: usize = 128;

const SEND: u8 = Type::Send as u8;
const RECEIPT: u8 = Type::SendReceipt as u8;
const MESSAGE: u8 = Type::Message as u8;

const fn varint_key(field: u8) -> u8 {
    field << 3
}

const fn nested_key(field: u8) -> u8 {
    field << 3 | 2
}

/// Decodes a whole `BaseCommand`.
#[inline]
pub(super) fn decode(envelope: &[u8]) -> Option<Command> {
    let (&[type_key, kind, body_key, length], body) = envelope.split_first_chunk()?;
    let is_usual = matches!(kind, SEND | RECEIPT | MESSAGE)
        && [type_key, body_key] == [varint_key(1), nested_key(kind)]
        && length < 0x80
        && usize::from(length) == body.len();
    match kind {
        _ if !is_usual => None,
        SEND => send(body).map(Command::from),
        RECEIPT => receipt(body).map(Command::from),
        _ => message(body).map(Command::from),
    }
}

#[inline]
fn send(body: &[u8]) -> Option<CommandSend> {
    let (mut fields, mut send) = (Fields(body), CommandSend::default());
    send.producer_id = required(&mut fields, 1)?;
    send.sequence_id = required(&mut fields, 2)?;
    while let Some(field) = fields.next().ok()? {
        match field {
            (3, Value::Varint(count)) => send.num_messages = Some(count as i32),
            (6, Value::Varint(id)) => send.highest_sequence_id = Some(id),
            _ => return None,
        }
    }
    Some(send)
}

#[inline]
fn receipt(body: &[u8]) -> Option<CommandSendReceipt> {
    let mut fields = Fields(body);
    let receipt = CommandSendReceipt {
        producer_id: required(&mut fields, 1)?,
        sequence_id: required(&mut fields, 2)?,
        message_id: Some(message_id(&mut fields, 3)?),
        highest_sequence_id: last(&mut fields, 4)?,
    };
    Some(receipt)
}

#[inline]
fn message(body: &[u8]) -> Option<CommandMessage> {
    let mut fields = Fields(body);
    Some(CommandMessage {
        consumer_id: required(&mut fields, 1)?,
        message_id: message_id(&mut fields, 2)?,
        consumer_epoch: last(&mut fields, 5)?,
        ..CommandMessage::default()
    })
}

#[inline]
fn message_id(fields: &mut Fields<'_>, number: u32) -> Option<MessageIdData> {
    let mut fields = match fields.next().ok()?? {
        (found, Value::Delimited(inner)) if found == number => Fields(inner),
        _ => return None,
    };
    Some(MessageIdData {
        ledger_id: required(&mut fields, 1)?,
        entry_id: required(&mut fields, 2)?,
        partition: last(&mut fields, 3)?.map(|index| index as i32),
        ..MessageIdData::default()
    })
}

#[inline]
fn required(fields: &mut Fields<'_>, number: u32) -> Option<u64> {
    match fields.next().ok()?? {
        (found, Value::Varint(value)) if found == number => Some(value),
        _ => None,
    }
}

/// An optional field, after which there is no other.
#[inline]
fn last(fields: &mut Fields<'_>, number: u32) -> Option<Option<u64>> {
    if fields.0.is_empty() {
        return Some(None);
    }
    let value = required(fields, number)?;
    fields.0.is_empty().then_some(Some(value))
}

/// Writes a whole `BaseCommand` at `start`, and returns where it ends.
#[inline]
pub(super) fn encode(command: &Command, out: &mut [u8; BYTES_MAX], start: usize) -> Option<usize> {
    let mut out = Writer { out, end: start };
    match command {
        Command::Send(CommandSend {
            producer_id,
            sequence_id,
            num_messages,
            txnid_least_bits: None,
            txnid_most_bits: None,
            highest_sequence_id,
            is_chunk: None,
            marker: None,
            message_id: None,
        }) => out.command(SEND, |out| {
            out.field(1, Some(*producer_id));
            out.field(2, Some(*sequence_id));
            out.field(3, num_messages.map(|count| count as u64));
            out.field(6, *highest_sequence_id);
            Some(())
        }),
        Command::SendReceipt(receipt) => out.command(RECEIPT, |out| {
            out.field(1, Some(receipt.producer_id));
            out.field(2, Some(receipt.sequence_id));
            out.message_id(3, receipt.message_id.as_ref()?)?;
            out.field(4, receipt.highest_sequence_id);
            Some(())
        }),
        Command::Message(message) if message.ack_set.is_empty() => out.command(MESSAGE, |out| {
            out.field(1, Some(message.consumer_id));
            out.message_id(2, &message.message_id)?;
            out.field(3, message.redelivery_count.map(u64::from));
            out.field(5, message.consumer_epoch);
            Some(())
        }),
        _ => None,
    }?;
    Some(out.end)
}

struct Writer<'a> {
    out: &'a mut [u8; BYTES_MAX],
    end: usize,
}

impl Writer<'_> {
    #[inline]
    fn byte(&mut self, byte: u8) {
        self.out[self.end] = byte;
        self.end += 1;
    }

    #[inline]
    fn field(&mut self, number: u8, value: Option<u64>) {
        let Some(mut value) = value else { return };
        self.byte(varint_key(number));
        while value >= 0x80 {
            self.byte(value as u8 | 0x80);
            value >>= 7;
        }
        self.byte(value as u8);
    }

    #[inline]
    fn nested(&mut self, number: u8, body: impl FnOnce(&mut Self) -> Option<()>) -> Option<()> {
        self.byte(nested_key(number));
        self.byte(0);
        let start = self.end;
        body(self)?;
        self.out[start - 1] = (self.end - start) as u8;
        Some(())
    }

    #[inline]
    fn command(&mut self, kind: u8, body: impl FnOnce(&mut Self) -> Option<()>) -> Option<()> {
        self.field(1, Some(kind.into()));
        self.nested(kind, body)
    }

    #[inline]
    fn message_id(&mut self, number: u8, id: &MessageIdData) -> Option<()> {
        let is_usual = id.batch_index.is_none()
            && id.ack_set.is_empty()
            && id.batch_size.is_none()
            && id.first_chunk_message_id.is_none();
        self.nested(number, |out| {
            out.field(1, Some(id.ledger_id));
            out.field(2, Some(id.entry_id));
            out.field(3, id.partition.map(|index| index as u64));
            is_usual.then_some(())
        })
    }
}
