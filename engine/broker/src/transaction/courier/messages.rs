//! The encoding of calls and their answers.

use flatbuffers::FlatBufferBuilder;
use geminga_netproto::peer::Broken;
use geminga_netproto::pulsar::proto::ServerError;

use super::messages_generated::{self as wire, Ask, Say};
use super::{Answer, Call, Enlistment, Verdict};
use crate::transaction::{Outcome, TxnId};
use crate::{BrokerError, TopicName};

/// Several times the longest topic name with the longest role, or the longest reason.
pub(super) const FRAME_BYTES_MAX: usize = 16 << 10;
const REASON_BYTES_MAX: usize = 4 << 10;

/// On one connection. Calls that are open together share their topics' writes.
pub(super) const REQUESTS_MAX: usize = 4096;

pub(super) fn encode_call<'a>(
    id: u64,
    call: &Call,
    builder: &'a mut FlatBufferBuilder<'static>,
) -> &'a [u8] {
    builder.reset();
    let mut args = wire::RequestArgs {
        id,
        coordinator: call.txn().coordinator,
        sequence: call.txn().sequence,
        ..Default::default()
    };
    args.ask = match call {
        Call::Enlist(topic, enlistment) => {
            args.topic = Some(builder.create_string(topic.path()));
            args.owner = (enlistment.owner.as_deref()).map(|role| builder.create_string(role));
            args.deadline_ms = enlistment.deadline_ms;
            Ask::Enlist
        }
        Call::End(topic, _, outcome) => {
            args.topic = Some(builder.create_string(topic.path()));
            match outcome {
                Outcome::Committed => Ask::Commit,
                Outcome::Aborted => Ask::Abort,
            }
        }
        Call::Ask(_) => Ask::Verdict,
    };
    let root = wire::Request::create(builder, &args);
    builder.finish_minimal(root);
    builder.finished_data()
}

pub(super) fn decode_call(frame: &[u8]) -> Result<(u64, Call), Broken> {
    let request = flatbuffers::root::<wire::Request>(frame)?;
    let id = TxnId {
        coordinator: request.coordinator(),
        sequence: request.sequence(),
    };
    let topic =
        || TopicName::parse(request.topic().unwrap_or_default()).map_err(|_| Broken::Unexpected);
    let call = match request.ask() {
        Ask::Enlist if request.owner().is_none_or(geminga_auth::is_role) => {
            let enlistment = Enlistment {
                id,
                owner: request.owner().map(Into::into),
                deadline_ms: request.deadline_ms(),
            };
            Call::Enlist(topic()?, enlistment)
        }
        Ask::Commit => Call::End(topic()?, id, Outcome::Committed),
        Ask::Abort => Call::End(topic()?, id, Outcome::Aborted),
        Ask::Verdict => Call::Ask(id),
        _ => return Err(Broken::Unexpected),
    };
    Ok((request.id(), call))
}

pub(super) fn encode_answer<'a>(
    id: u64,
    answer: &Answer,
    builder: &'a mut FlatBufferBuilder<'static>,
) -> &'a [u8] {
    builder.reset();
    let mut args = wire::ResponseArgs {
        id,
        ..Default::default()
    };
    args.say = match answer {
        Ok(None) => Say::Done,
        Ok(Some(Verdict::Open)) => Say::Open,
        Ok(Some(Verdict::Decided(Outcome::Committed))) => Say::Committed,
        Ok(Some(Verdict::Decided(Outcome::Aborted))) => Say::Aborted,
        Ok(Some(Verdict::Over)) => Say::Over,
        Err(error) => {
            args.reason = Some(builder.create_string(shortened(&error.to_string())));
            (args.code, args.is_passing) = (error.code().into(), error.is_passing());
            Say::Refused
        }
    };
    let root = wire::Response::create(builder, &args);
    builder.finish_minimal(root);
    builder.finished_data()
}

pub(super) fn decode_answer(frame: &[u8]) -> Result<(u64, Answer), Broken> {
    let response = flatbuffers::root::<wire::Response>(frame)?;
    let answer = match response.say() {
        Say::Done => Ok(None),
        Say::Open => Ok(Some(Verdict::Open)),
        Say::Committed => Ok(Some(Verdict::Decided(Outcome::Committed))),
        Say::Aborted => Ok(Some(Verdict::Decided(Outcome::Aborted))),
        Say::Over => Ok(Some(Verdict::Over)),
        Say::Refused => Err(BrokerError::Relayed {
            code: ServerError::try_from(response.code()).unwrap_or(ServerError::UnknownError),
            is_passing: response.is_passing(),
            // It ends up in logs, where it must stay one line.
            reason: shortened(response.reason().unwrap_or_default()).replace(char::is_control, " "),
        }),
        _ => return Err(Broken::Unexpected),
    };
    Ok((response.id(), answer))
}

fn shortened(reason: &str) -> &str {
    &reason[..reason.floor_char_boundary(REASON_BYTES_MAX)]
}

#[cfg(test)]
mod tests {
    use super::super::fuzzing::{answers, calls};
    use super::*;
    use crate::name::NAME_BYTES_MAX;

    #[test]
    fn calls_and_answers_arrive_as_they_were_sent() {
        let builder = &mut FlatBufferBuilder::new();
        for call in calls() {
            let decoded = decode_call(encode_call(9, &call, builder)).unwrap();
            assert_eq!(decoded, (9, call));
        }
        let gist = |it: Answer| it.map_err(|it| (it.code(), it.is_passing(), it.to_string()));
        for answer in answers() {
            let (id, decoded) = decode_answer(encode_answer(9, &answer, builder)).unwrap();
            assert_eq!((id, gist(decoded)), (9, gist(answer)));
        }
    }

    #[test]
    fn the_messages_of_version_1_are_understood() {
        let call = decode_call(include_bytes!("samples/enlist-1.bin")).unwrap();
        assert_eq!(call, (9, calls().remove(0)));
        let (id, answer) = decode_answer(include_bytes!("samples/aborted-1.bin")).unwrap();
        let aborted = Verdict::Decided(Outcome::Aborted);
        assert_eq!((id, answer.unwrap()), (9, Some(aborted)));
    }

    #[test]
    fn the_longest_names_and_reasons_fit_a_frame() {
        let (builder, part) = (&mut FlatBufferBuilder::new(), "x".repeat(NAME_BYTES_MAX));
        let topic = TopicName::parse(&format!("non-persistent://{part}/{part}/{part}")).unwrap();
        let enlistment = Enlistment {
            id: calls()[0].txn(),
            owner: Some("r".repeat(geminga_auth::ROLE_BYTES_MAX).into()),
            deadline_ms: u64::MAX,
        };
        let call = Call::Enlist(topic.partition(u32::MAX), enlistment);
        let frame = encode_call(1, &call, builder);
        assert!(frame.len() < FRAME_BYTES_MAX);
        assert_eq!(decode_call(frame).unwrap().1, call);

        let refusal = Err(BrokerError::Storage("é\n".repeat(FRAME_BYTES_MAX)));
        let frame = encode_answer(1, &refusal, builder);
        assert!(frame.len() < FRAME_BYTES_MAX);
        let reason = decode_answer(frame).unwrap().1.unwrap_err().to_string();
        assert!(reason.starts_with("Storage: é é ") && !reason.contains('\n'));
    }
}
