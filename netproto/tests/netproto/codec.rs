use bytes::Bytes;
use geminga_netproto::link::{FrameReader, SendQueue};
use geminga_netproto::pulsar::message::{self, Summary};
use geminga_netproto::pulsar::proto::base_command::Type;
use geminga_netproto::pulsar::proto::*;
use geminga_netproto::pulsar::{self, Command, DecodeError, Frame};
use geminga_shard::sim::{self, damage};
use geminga_shard::{Budget, random};
use prost::Message;

use crate::fuzzing::{commands, wire};
use crate::{any_bytes, any_size, pool};

fn decode_envelope(envelope: &[u8]) -> Result<Command, DecodeError> {
    let frame = [&(envelope.len() as u32).to_be_bytes(), envelope].concat();
    pulsar::decode(&frame.into()).map(|frame| frame.command)
}

fn ack(message_id: Vec<MessageIdData>) -> CommandAck {
    CommandAck {
        consumer_id: 3,
        message_id,
        ..Default::default()
    }
}

#[test]
fn a_send_has_the_documented_layout_with_required_zeros_written() {
    let send = CommandSend {
        sequence_id: 300,
        ..Default::default()
    };
    let expected = b"\0\0\0\x0f\0\0\0\x09\x08\x06\x32\x05\x08\x00\x10\xac\x02hi";
    assert_eq!(wire(send, &"hi".into()), expected[..]);
}

#[test]
fn commands_and_payloads_survive_a_round_trip() {
    for command in commands() {
        for payload in [Bytes::new(), vec![9; 10_000].into()] {
            let frame = pulsar::decode(&wire(command.clone(), &payload).slice(4..));
            let command = command.clone();
            assert_eq!(frame, Ok(Frame { command, payload }));
        }
    }
}

#[test]
fn every_type_of_pulsar_4_is_a_command_and_others_are_unknown() {
    for number in 0..100u8 {
        let mut envelope = vec![0x08, number];
        prost::encoding::bytes::encode(u32::from(number.max(2)), &Vec::new(), &mut envelope);
        if matches!(number, 2..=40 | 50..=68) {
            let command = BaseCommand::decode(&envelope[..]).unwrap().command.unwrap();
            let name = Type::try_from(i32::from(number)).unwrap().as_str_name();
            assert_eq!(command.name(), name);
            let frame = pulsar::decode(&wire(command.clone(), &Bytes::new()).slice(4..));
            assert_eq!(frame.unwrap().command, command);
        } else {
            let unknown = DecodeError::UnknownCommand(number.into());
            assert_eq!(decode_envelope(&envelope), Err(unknown));
        }
    }
}

#[test]
fn a_missing_required_field_is_not_read_as_zero() {
    let missing = |message, number| Err(DecodeError::MissingField { message, number });
    let send_without_producer = b"\x08\x06\x32\x02\x10\x01";
    assert_eq!(
        decode_envelope(send_without_producer),
        missing("CommandSend", 1)
    );
    let ack_without_entry = b"\x08\x0a\x52\x08\x08\x01\x10\x00\x1a\x02\x08\x07";
    assert_eq!(
        decode_envelope(ack_without_entry),
        missing("MessageIdData", 2)
    );
}

#[test]
fn the_body_must_be_that_of_the_type() {
    assert_eq!(
        decode_envelope(b"\x08\x06\x92\x01\x00"),
        Err(DecodeError::Malformed)
    );
    assert_eq!(decode_envelope(b"\x08\x06"), Err(DecodeError::Malformed));
    assert_eq!(decode_envelope(b"\x08\x12"), Ok(CommandPing {}.into()));
}

#[test]
fn fields_from_a_newer_protocol_are_skipped() {
    let flow = b"\x08\x0b\x5a\x08\x08\x01\x10\x02\xa2\x06\x01x\xa8\x06\x01";
    let expected = CommandFlow {
        consumer_id: 1,
        message_permits: 2,
    };
    assert_eq!(decode_envelope(flow), Ok(expected.into()));
}

#[test]
fn a_small_frame_cannot_decode_to_a_huge_command() {
    let decode = |ids| pulsar::decode(&wire(ack(ids), &Bytes::new()).slice(4..)).map(drop);
    assert_eq!(decode(vec![MessageIdData::default(); 50_000]), Ok(()));
    assert_eq!(
        decode(vec![MessageIdData::default(); 100_000]),
        Err(DecodeError::TooComplex)
    );
    let nested = (0..50).fold(MessageIdData::default(), |inner, _| MessageIdData {
        first_chunk_message_id: Some(Box::new(inner)),
        ..Default::default()
    });
    assert_eq!(decode(vec![nested]), Err(DecodeError::TooComplex));
}

#[test]
fn a_damaged_frame_is_refused_or_decodes_to_a_sound_command() {
    for seed in sim::seeds(20) {
        sim::run(seed, async {
            let frames: Vec<_> = commands()
                .into_iter()
                .map(|c| wire(c, &"body".into()))
                .collect();
            let mut accepted = 0;
            for frame in frames.iter().cycle().take(2000) {
                for bytes in [damage(&frame[4..]), any_bytes(any_size(6))] {
                    if let Ok(frame) = pulsar::decode(&bytes.into()) {
                        let again = wire(frame.command.clone(), &frame.payload).slice(4..);
                        assert_eq!(pulsar::decode(&again), Ok(frame));
                        accepted += 1;
                    }
                }
            }
            assert!((1..2000).contains(&accepted));
        });
    }
}

/// One of the commands that go with each message, mostly in its usual form.
fn any_brief_command() -> Command {
    let number = || random::u64() >> random::below(64);
    let one_in = |chances| (random::below(chances) == 0).then(number);
    let (often, seldom) = (|| one_in(2), || one_in(10));
    let id = || MessageIdData {
        ledger_id: number(),
        entry_id: number(),
        partition: often().map(|it| it as i32),
        batch_index: seldom().map(|it| it as i32),
        ack_set: Vec::from_iter(seldom().map(u64::cast_signed)),
        batch_size: seldom().map(|it| it as i32),
        first_chunk_message_id: seldom().map(|_| Box::default()),
    };
    match random::below(3) {
        0 => Command::from(CommandSend {
            producer_id: number(),
            sequence_id: number(),
            num_messages: often().map(|it| it as i32),
            txnid_least_bits: seldom(),
            txnid_most_bits: seldom(),
            highest_sequence_id: often(),
            is_chunk: seldom().map(|_| true),
            marker: seldom().map(|_| false),
            message_id: seldom().map(|_| id()),
        }),
        1 => Command::from(CommandSendReceipt {
            producer_id: number(),
            sequence_id: number(),
            message_id: seldom().is_none().then(id),
            highest_sequence_id: often(),
        }),
        _ => Command::from(CommandMessage {
            consumer_id: number(),
            message_id: id(),
            redelivery_count: seldom().map(|it| it as u32),
            ack_set: Vec::from_iter(seldom().map(u64::cast_signed)),
            consumer_epoch: often(),
        }),
    }
}

#[test]
fn the_commands_of_each_message_are_coded_as_prost_codes_them() {
    for seed in sim::seeds(5) {
        sim::run(seed, async {
            for command in std::iter::repeat_with(any_brief_command).take(2000) {
                let envelope = wire(command.clone(), &Bytes::new()).slice(8..);
                let by_prost = BaseCommand::decode(&envelope[..]).unwrap();
                assert_eq!(by_prost.command.as_ref(), Some(&command));
                assert_eq!(by_prost.encode_to_vec(), envelope);
                assert_eq!(decode_envelope(&envelope), Ok(command));

                let damaged = damage(&envelope);
                if let Ok(command) = decode_envelope(&damaged) {
                    let by_prost = BaseCommand::decode(&damaged[..]).unwrap();
                    assert!(by_prost.command.is_none_or(|it| it == command));
                }
            }
        });
    }
}

#[test]
fn taking_in_a_send_and_answering_it_allocates_nothing() {
    const SENDS: usize = 1000;
    let stored = message::build(&MessageMetadata::default(), &[0; 1024]);
    let mut reader = FrameReader::new(pool(), Budget::new(0), 1 << 20);
    reader.push_leftover(&wire(CommandSend::default(), &stored).repeat(SENDS));
    let mut queue = SendQueue::new(pool());
    let mut answered = 0;
    let allocations = allocation_counter::measure(|| {
        while let Some(frame) = reader.next_frame().unwrap() {
            let stored = message::verify(pulsar::decode(&frame).unwrap().payload).unwrap();
            let receipt = CommandSendReceipt {
                sequence_id: Summary::parse(&stored).unwrap().sequence_id,
                message_id: Some(MessageIdData::default()),
                ..Default::default()
            };
            pulsar::encode(&mut queue, receipt);
            answered += 1;
        }
    });
    assert_eq!(answered, SENDS);
    assert!(
        allocations.count_total < 20,
        "only buffers: {allocations:?}"
    );
}
