//! What must hold of the service's decoders on any input, for the seeded test and the fuzzer.

use std::time::Duration;

use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;
use geminga_coord::LeaseId;
use geminga_coord::served::{GroupId, MemberId};
use openraft::EntryPayload;
use openraft::raft::{AppendEntriesRequest, TransferLeaderRequest, VoteRequest, VoteResponse};

use super::{Envelope, Request, Response, Standing};
use crate::types::{Command, Entry, LogId, Types, Vote};

const SENDER: MemberId = MemberId(7);

fn envelope() -> Envelope {
    Envelope {
        group: Some(GroupId(3)),
        sender: SENDER,
        sender_address: "a:3181".to_owned(),
        addressee: Some(MemberId(8)),
    }
}

fn log_id(term: u64, index: u64) -> LogId {
    LogId::new(Vote::new(term, SENDER).leader_id, index)
}

/// From the leader of term 5, after entry 9 of term 4.
fn append(log_ids: &[LogId]) -> AppendEntriesRequest<Types> {
    let command = Command::Spend(vec![(LeaseId(9), Duration::from_secs(2))]);
    let entry = |&log_id| Entry {
        log_id,
        payload: EntryPayload::Normal(command.clone()),
    };
    AppendEntriesRequest {
        vote: Vote::new_committed(5, SENDER),
        prev_log_id: Some(log_id(4, 9)),
        entries: log_ids.iter().map(entry).collect(),
        leader_commit: Some(log_id(4, 8)),
    }
}

fn requests() -> [Request; 6] {
    let (leader, last) = (Vote::new_committed(5, SENDER), Some(log_id(4, 9)));
    let bid = VoteRequest::new(Vote::new(6, SENDER), last);
    [
        Request::Who,
        Request::Append(append(&[log_id(4, 10), log_id(5, 11)])),
        Request::PreVote(bid.clone()),
        Request::Vote(VoteRequest {
            leadership_transfer_from: Some(Vote::new_committed(5, MemberId(2))),
            ..bid
        }),
        Request::Piece(leader, Bytes::from_static(b"piece")),
        Request::HandOver(TransferLeaderRequest::new(leader, MemberId(8), last)),
    ]
}

fn responses() -> [Response; 7] {
    let vote = Vote::new_committed(5, SENDER);
    [
        Response::Standing(Standing {
            member: SENDER,
            run: 11,
            group: Some(GroupId(3)),
            claims_lead: true,
            is_retiring: true,
            founders: vec![SENDER, MemberId(8)],
            seats: [(SENDER, "a:3181".to_owned())].into(),
            seats_index: 4,
        }),
        Response::Done,
        Response::Conflict(vec![log_id(2, 3), log_id(4, 9)]),
        Response::Outvoted(vote),
        Response::Ballot(VoteResponse::new(vote, Some(log_id(4, 9)), true)),
        Response::Installed(vote),
        Response::Refused("why".to_owned()),
    ]
}

pub fn samples() -> Vec<Vec<u8>> {
    let builder = &mut FlatBufferBuilder::new();
    let requests = requests().map(|request| request.encode(&envelope(), builder).to_vec());
    let responses = responses().map(|response| response.encode(builder).to_vec());
    requests.into_iter().chain(responses).collect()
}

/// What is decoded must encode to a frame that means the same. Returns whether it was accepted.
pub fn check(frame: &[u8]) -> bool {
    let builder = &mut FlatBufferBuilder::new();
    let request = Request::decode(frame).inspect(|decoded @ (envelope, request)| {
        let again = Request::decode(request.encode(envelope, builder));
        let again = again.expect("it was encoded here");
        assert_eq!(format!("{again:?}"), format!("{decoded:?}"));
    });
    let response = Response::decode(frame).inspect(|decoded| {
        let again = Response::decode(decoded.encode(builder)).expect("it was encoded here");
        assert_eq!(format!("{again:?}"), format!("{decoded:?}"));
    });
    request.is_ok() || response.is_ok()
}

#[test]
fn every_message_arrives_as_it_was_sent() {
    let builder = &mut FlatBufferBuilder::new();
    for request in requests() {
        let decoded = Request::decode(request.encode(&envelope(), builder)).unwrap();
        let sent = (envelope(), request);
        assert_eq!(format!("{decoded:?}"), format!("{sent:?}"));
    }
    for response in responses() {
        let decoded = Response::decode(response.encode(builder)).unwrap();
        assert_eq!(format!("{decoded:?}"), format!("{response:?}"));
    }
}

#[test]
fn entries_that_no_leader_would_send_are_refused() {
    let with_vote = |vote| AppendEntriesRequest {
        vote,
        ..append(&[])
    };
    let cases = [
        ("a gap", append(&[log_id(4, 11)])),
        ("a repeat", append(&[log_id(4, 10), log_id(5, 10)])),
        ("an earlier term", append(&[log_id(3, 10)])),
        ("a later leader's", append(&[log_id(6, 10)])),
        ("a candidate's", with_vote(Vote::new(5, SENDER))),
        ("another's", with_vote(Vote::new_committed(5, MemberId(8)))),
        ("the last term", with_vote(Vote::new_committed(!0, SENDER))),
    ];
    let builder = &mut FlatBufferBuilder::new();
    for (name, append) in cases {
        let frame = Request::Append(append).encode(&envelope(), builder);
        assert!(Request::decode(frame).is_err(), "{name}");
    }
}

#[test]
fn a_damaged_message_is_refused_or_sound() {
    geminga_shard::sim::try_damaged(&samples(), 200, check);
}
