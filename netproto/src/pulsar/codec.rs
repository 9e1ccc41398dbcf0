//! Turns frames into commands and commands into frames. Neither allocates for the commands that
//! carry and confirm messages.

use bytes::{BufMut, Bytes};
use prost::Message;

use super::fields::{Fields, Garbled, Value, split_sized};
use super::proto::base_command::Type;
use super::proto::{BaseCommand, CommandPing, CommandPong};
use super::{Command, brief, shape};
use crate::link::SendQueue;

/// A command and what follows it in its frame.
#[derive(Debug, Clone, PartialEq)]
pub struct Frame {
    pub command: Command,
    /// A message after SEND and MESSAGE, and otherwise empty.
    pub payload: Bytes,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    /// Well formed, but from a newer protocol than this one.
    #[error("unknown command type {0}")]
    UnknownCommand(i32),
    #[error("the frame does not hold a Pulsar command")]
    Malformed,
    #[error("{message} lacks its required field {number}")]
    MissingField { message: &'static str, number: u32 },
    #[error("the command has too many fields, or nests them too deeply")]
    TooComplex,
}

impl From<Garbled> for DecodeError {
    fn from(_: Garbled) -> Self {
        Self::Malformed
    }
}

/// The field of `BaseCommand` that holds the type.
const TYPE_FIELD: u32 = 1;

/// Decodes a frame that has lost its length prefix, as a `FrameReader` returns it.
#[inline]
pub fn decode(frame: &Bytes) -> Result<Frame, DecodeError> {
    let (envelope, payload) = split_sized(frame).ok_or(DecodeError::Malformed)?;
    Ok(Frame {
        command: brief::decode(envelope).map_or_else(|| decode_any(envelope), Ok)?,
        payload: frame.slice(frame.len() - payload.len()..),
    })
}

fn decode_any(envelope: &[u8]) -> Result<Command, DecodeError> {
    let kind = read_type(envelope)?;
    shape::of::BaseCommand.check(envelope)?;
    let decoded = BaseCommand::decode(envelope).map_err(|_| DecodeError::Malformed)?;
    match (decoded.command, kind) {
        (Some(command), _) if i32::from(command.number()) == kind as i32 => Ok(command),
        // These two say nothing, so a sender may leave the body out.
        (None, Type::Ping) => Ok(CommandPing {}.into()),
        (None, Type::Pong) => Ok(CommandPong {}.into()),
        _ => Err(DecodeError::Malformed),
    }
}

fn read_type(envelope: &[u8]) -> Result<Type, DecodeError> {
    let mut fields = Fields(envelope);
    while let Some(field) = fields.next()? {
        if let (TYPE_FIELD, Value::Varint(number)) = field {
            let number = number as i32;
            return Type::try_from(number).map_err(|_| DecodeError::UnknownCommand(number));
        }
    }
    Err(DecodeError::Malformed)
}

/// Queues a frame that holds only a command.
#[inline]
pub fn encode(queue: &mut SendQueue, command: impl Into<Command>) {
    encode_head(queue, &command.into(), 0);
}

/// Queues a SEND or a MESSAGE. A large payload is referenced and not copied.
#[inline]
pub fn encode_with_payload(queue: &mut SendQueue, command: impl Into<Command>, payload: &Bytes) {
    encode_head(queue, &command.into(), payload.len());
    queue.push_bytes(payload);
}

/// Those of the frame and of its command.
const SIZES_BYTES: usize = 4 + 4;

/// Queues a frame up to its payload, which the caller must queue next.
#[inline]
pub(crate) fn encode_head(queue: &mut SendQueue, command: &Command, payload_bytes: usize) {
    let mut head = [0; brief::BYTES_MAX];
    match brief::encode(command, &mut head, SIZES_BYTES) {
        Some(end) => push_head(queue, &mut head[..end], payload_bytes),
        None => encode_any(queue, command, payload_bytes),
    }
}

fn encode_any(queue: &mut SendQueue, command: &Command, payload_bytes: usize) {
    let kind = [(TYPE_FIELD << 3) as u8, command.number()];
    let head_bytes = SIZES_BYTES + kind.len() + command.encoded_len();
    let (mut small, mut large);
    let head = if head_bytes <= brief::BYTES_MAX {
        small = [0; brief::BYTES_MAX];
        &mut small[..head_bytes]
    } else {
        large = vec![0; head_bytes];
        &mut large[..]
    };
    let mut rest = &mut head[SIZES_BYTES..];
    rest.put_slice(&kind);
    command.encode(&mut rest);
    push_head(queue, head, payload_bytes);
}

/// Fills in the sizes.
#[inline]
fn push_head(queue: &mut SendQueue, head: &mut [u8], payload_bytes: usize) {
    let frame_bytes = u32::try_from(head.len() - 4 + payload_bytes);
    let command_bytes = (head.len() - SIZES_BYTES) as u32;
    head[..4].copy_from_slice(&frame_bytes.expect("a frame is under 4 GiB").to_be_bytes());
    head[4..SIZES_BYTES].copy_from_slice(&command_bytes.to_be_bytes());
    queue.push_slice(head);
}
