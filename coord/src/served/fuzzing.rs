//! What must hold of the service's decoders on any input, for the seeded test and the fuzzer.

use std::time::Duration;

use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;

use super::messages::{Envelope, Request, Response};
use super::{Declined, GroupId, Member, MemberId, Report, State, Write, WriteId};
use crate::{Lease, LeaseId, Revision, Txn, Versioned};

pub fn samples() -> Vec<Vec<u8>> {
    let (id, ttl, key) = (LeaseId(9), Duration::from_secs(5), || "/a".to_owned());
    let (lease, value) = (Lease { id, ttl }, Bytes::from_static(b"value"));
    let txn = Txn::new().if_absent("/a").if_revision("/b", Revision(4));
    let write = |write| {
        Request::Write(
            WriteId {
                client: 1,
                sequence: 2,
                after: 3,
            },
            write,
        )
    };
    let requests = [
        Request::Get(key()),
        Request::List {
            prefix: key(),
            from: key(),
            limit: 10,
        },
        write(Write::Commit(
            txn.put_leased("/a", value.clone(), id).delete("/b"),
        )),
        write(Write::Grant(lease)),
        write(Write::Revoke(id)),
        Request::Renew(id),
        Request::Watch {
            prefix: key(),
            after: Some(Revision(4)),
        },
        Request::Report,
        Request::Add("a:1".into()),
        Request::Remove(MemberId(6)),
        Request::Unwatch,
    ];
    let row = Versioned {
        value,
        revision: Revision(4),
        lease: Some(id),
    };
    let responses = [
        Response::Rows {
            rows: vec![(key(), row); 2],
            more: true,
        },
        Response::Applied(Revision(5)),
        Response::Changed {
            keys: vec![key(); 2],
            through: Revision(5),
        },
        Response::Report(Report {
            group: Some(GroupId(8)),
            state: State::Leader,
            leader: Some(MemberId(6)),
            members: vec![Member {
                id: MemberId(6),
                address: "a:1".into(),
                is_voter: true,
                matched: Some(3),
            }],
            ..Report::default()
        }),
        Response::Declined(Declined::Unavailable("why".into())),
    ];
    let envelope = Envelope {
        id: 7,
        applied: 3,
        watched: Revision(4),
    };
    let builder = &mut FlatBufferBuilder::new();
    let mut frames = Vec::from(requests.map(|request| request.encode(7, builder).to_vec()));
    frames.extend(responses.map(|response| response.encode(envelope, builder).to_vec()));
    frames
}

/// What is decoded must encode to a frame that means the same. Returns whether it was accepted.
pub fn check(frame: &[u8]) -> bool {
    let builder = &mut FlatBufferBuilder::new();
    let request = Request::decode(frame).inspect(|decoded @ (id, request)| {
        let again = Request::decode(request.encode(*id, builder)).expect("it was encoded here");
        assert_eq!(format!("{again:?}"), format!("{decoded:?}"));
    });
    let response = Response::decode(frame).inspect(|decoded @ (id, response)| {
        let again = Response::decode(response.encode(*id, builder)).expect("it was encoded here");
        assert_eq!(format!("{again:?}"), format!("{decoded:?}"));
    });
    request.is_ok() || response.is_ok()
}

#[test]
fn a_damaged_message_is_refused_or_sound() {
    geminga_shard::sim::try_damaged(&samples(), 500, check);
}
