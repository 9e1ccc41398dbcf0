//! The coord service's messages as values, and their encoding.

use std::time::Duration;

use bytes::Bytes;
use flatbuffers::{FlatBufferBuilder, VerifierOptions, WIPOffset};
use geminga_netproto::peer::Broken;

use super::FRAME_BYTES_MAX;
use super::messages_generated::{self as wire, Ask, Say, Standing};
use super::replica::{Declined, GroupId, Member, MemberId, Report, State, Write, WriteId, Written};
use crate::{Lease, LeaseId, Revision, Txn, Versioned};

#[derive(Debug)]
pub(super) enum Request {
    Get(String),
    List {
        prefix: String,
        from: String,
        limit: usize,
    },
    Write(WriteId, Write),
    Renew(LeaseId),
    Watch {
        prefix: String,
        after: Option<Revision>,
    },
    Unwatch,
    Report,
    Add(String),
    Remove(MemberId),
}

#[derive(Debug)]
pub(super) enum Response {
    Rows {
        rows: Vec<(String, Versioned)>,
        more: bool,
    },
    Applied(Revision),
    Forgotten,
    Yes,
    No,
    Watching(Revision),
    Changed {
        keys: Vec<String>,
        through: Revision,
    },
    Ended,
    Report(Report),
    Declined(Declined),
}

/// What comes with every response.
#[derive(Clone, Copy, Debug)]
pub(super) struct Envelope {
    pub id: u64,
    pub applied: u64,
    pub watched: Revision,
}

impl From<Written> for Response {
    fn from(written: Written) -> Self {
        match written {
            Written::Applied(revision) => Self::Applied(revision),
            Written::Rejected => Self::No,
            Written::Forgotten => Self::Forgotten,
        }
    }
}

impl Request {
    pub(super) fn encode<'a>(
        &self,
        id: u64,
        builder: &'a mut FlatBufferBuilder<'static>,
    ) -> &'a [u8] {
        builder.reset();
        let write = match self {
            Self::Write(id, _) => {
                let (low, high) = (id.client as u64, (id.client >> 64) as u64);
                Some(wire::WriteId::new(low, high, id.sequence, id.after))
            }
            _ => None,
        };
        let mut args = wire::RequestArgs {
            id,
            write: write.as_ref(),
            ..Default::default()
        };
        args.ask = match self {
            Self::Get(key) => {
                args.key = Some(builder.create_string(key));
                Ask::Get
            }
            Self::List {
                prefix,
                from,
                limit,
            } => {
                args.key = Some(builder.create_string(prefix));
                args.from = Some(builder.create_string(from));
                args.limit = *limit as u64;
                Ask::List
            }
            Self::Write(_, Write::Commit(txn)) => {
                let conditions = txn.conditions.iter().map(|(key, revision)| {
                    let key = Some(builder.create_string(key));
                    let revision = revision.map(|revision| revision.0);
                    wire::Condition::create(builder, &wire::ConditionArgs { key, revision })
                });
                let conditions: Vec<_> = conditions.collect();
                let writes = txn.writes.iter().map(|write| {
                    let value = write.value.as_deref();
                    encode_row(builder, &write.key, value, Revision::NONE, write.lease)
                });
                let writes: Vec<_> = writes.collect();
                args.conditions = Some(builder.create_vector(&conditions));
                args.writes = Some(builder.create_vector(&writes));
                Ask::Commit
            }
            Self::Write(_, Write::Grant(lease)) => {
                (args.lease, args.ttl_seconds) = (lease.id.0, lease.ttl.as_secs());
                Ask::Grant
            }
            Self::Write(_, Write::Revoke(lease)) => {
                args.lease = lease.0;
                Ask::Revoke
            }
            Self::Renew(lease) => {
                args.lease = lease.0;
                Ask::Renew
            }
            Self::Watch { prefix, after } => {
                args.key = Some(builder.create_string(prefix));
                args.after = after.map(|revision| revision.0);
                Ask::Watch
            }
            Self::Unwatch => Ask::Unwatch,
            Self::Report => Ask::Report,
            Self::Add(address) => {
                args.key = Some(builder.create_string(address));
                Ask::Add
            }
            Self::Remove(member) => {
                args.member = member.0;
                Ask::Remove
            }
        };
        let root = wire::Request::create(builder, &args);
        builder.finish_minimal(root);
        builder.finished_data()
    }

    pub(super) fn decode(frame: &[u8]) -> Result<(u64, Self), Broken> {
        let table = flatbuffers::root_with_opts::<wire::Request>(&limits(), frame)?;
        let key = table.key().unwrap_or_default().to_owned();
        let lease = LeaseId(table.lease());
        let named = |write| {
            let id = table.write().ok_or(Broken::Unexpected)?;
            let id = WriteId {
                client: u128::from(id.client_high()) << 64 | u128::from(id.client_low()),
                sequence: id.sequence(),
                after: id.after(),
            };
            Ok::<_, Broken>(Self::Write(id, write))
        };
        let request = match table.ask() {
            Ask::Get => Self::Get(key),
            Ask::List => Self::List {
                prefix: key,
                from: table.from().unwrap_or_default().to_owned(),
                limit: table.limit().try_into().unwrap_or(usize::MAX),
            },
            Ask::Commit => {
                let mut txn = Txn::new();
                for condition in table.conditions().into_iter().flatten() {
                    let revision = condition.revision().map(Revision);
                    txn.conditions.push((condition.key().to_owned(), revision));
                }
                for row in table.writes().into_iter().flatten() {
                    let value = value_of(row);
                    let lease = lease_of(row).filter(|_| value.is_some());
                    txn = txn.write(row.key().to_owned(), value, lease);
                }
                named(Write::Commit(txn))?
            }
            Ask::Grant => named(Write::Grant(Lease {
                id: lease,
                ttl: Duration::from_secs(table.ttl_seconds()),
            }))?,
            Ask::Revoke => named(Write::Revoke(lease))?,
            Ask::Renew => Self::Renew(lease),
            Ask::Watch => Self::Watch {
                prefix: key,
                after: table.after().map(Revision),
            },
            Ask::Unwatch => Self::Unwatch,
            Ask::Report => Self::Report,
            Ask::Add => Self::Add(key),
            Ask::Remove => Self::Remove(MemberId(table.member())),
            _ => return Err(Broken::Unexpected),
        };
        Ok((table.id(), request))
    }
}

impl Response {
    pub(super) fn encode<'a>(
        &self,
        envelope: Envelope,
        builder: &'a mut FlatBufferBuilder<'static>,
    ) -> &'a [u8] {
        builder.reset();
        let mut args = wire::ResponseArgs {
            id: envelope.id,
            applied: envelope.applied,
            watched: envelope.watched.0,
            ..Default::default()
        };
        if let Self::Declined(Declined::Refused(text) | Declined::Unavailable(text)) = self {
            args.text = Some(builder.create_string(text));
        }
        args.say = match self {
            Self::Rows { rows, more } => {
                let rows = rows.iter().map(|(key, stored)| {
                    encode_row(
                        builder,
                        key,
                        Some(&stored.value),
                        stored.revision,
                        stored.lease,
                    )
                });
                let rows: Vec<_> = rows.collect();
                (args.rows, args.more) = (Some(builder.create_vector(&rows)), *more);
                Say::Rows
            }
            Self::Applied(revision) => {
                args.revision = revision.0;
                Say::Applied
            }
            Self::Watching(revision) => {
                args.revision = revision.0;
                Say::Watching
            }
            Self::Changed { keys, through } => {
                let keys: Vec<_> = keys.iter().map(|key| builder.create_string(key)).collect();
                (args.keys, args.revision) = (Some(builder.create_vector(&keys)), through.0);
                Say::Changed
            }
            Self::Report(report) => {
                args.report = Some(encode_report(builder, report));
                Say::Report
            }
            Self::Forgotten => Say::Forgotten,
            Self::Yes => Say::Yes,
            Self::No => Say::No,
            Self::Ended => Say::Ended,
            Self::Declined(Declined::NotLeader) => Say::NotLeader,
            Self::Declined(Declined::Refused(_)) => Say::Refused,
            Self::Declined(Declined::Unavailable(_)) => Say::Unavailable,
        };
        let root = wire::Response::create(builder, &args);
        builder.finish_minimal(root);
        builder.finished_data()
    }

    pub(super) fn decode(frame: &[u8]) -> Result<(Envelope, Self), Broken> {
        let table = flatbuffers::root_with_opts::<wire::Response>(&limits(), frame)?;
        let text = table.text().unwrap_or_default().to_owned();
        let revision = Revision(table.revision());
        let response = match table.say() {
            Say::Rows => Self::Rows {
                rows: table.rows().into_iter().flatten().map(decode_row).collect(),
                more: table.more(),
            },
            Say::Applied => Self::Applied(revision),
            Say::Watching => Self::Watching(revision),
            Say::Changed => Self::Changed {
                keys: table
                    .keys()
                    .into_iter()
                    .flatten()
                    .map(str::to_owned)
                    .collect(),
                through: revision,
            },
            Say::Report => Self::Report(
                table
                    .report()
                    .and_then(decode_report)
                    .ok_or(Broken::Unexpected)?,
            ),
            Say::Forgotten => Self::Forgotten,
            Say::Yes => Self::Yes,
            Say::No => Self::No,
            Say::Ended => Self::Ended,
            Say::NotLeader => Self::Declined(Declined::NotLeader),
            Say::Refused => Self::Declined(Declined::Refused(text)),
            Say::Unavailable => Self::Declined(Declined::Unavailable(text)),
            _ => return Err(Broken::Unexpected),
        };
        let envelope = Envelope {
            id: table.id(),
            applied: table.applied(),
            watched: Revision(table.watched()),
        };
        Ok((envelope, response))
    }
}

const STANDINGS: [(State, Standing); 6] = [
    (State::Waiting, Standing::Waiting),
    (State::Learner, Standing::Learner),
    (State::Follower, Standing::Follower),
    (State::Candidate, Standing::Candidate),
    (State::Leader, Standing::Leader),
    (State::Removed, Standing::Removed),
];

fn encode_report(
    builder: &mut FlatBufferBuilder<'static>,
    report: &Report,
) -> WIPOffset<wire::Report<'static>> {
    let members = report.members.iter().map(|member| {
        let args = wire::MemberArgs {
            id: member.id.0,
            address: Some(builder.create_string(&member.address)),
            is_voter: member.is_voter,
            matched: member.matched,
        };
        wire::Member::create(builder, &args)
    });
    let members: Vec<_> = members.collect();
    let standing = STANDINGS.iter().find(|(state, _)| *state == report.state);
    let args = wire::ReportArgs {
        id: report.id.0,
        group: report.group.map(|group| group.0),
        standing: standing.expect("every state is listed").1,
        term: report.term,
        leader: report.leader.map(|leader| leader.0),
        committed: report.committed,
        applied: report.applied,
        size_bytes: report.size_bytes,
        members: Some(builder.create_vector(&members)),
        note: Some(builder.create_string(&report.note)),
    };
    wire::Report::create(builder, &args)
}

fn decode_report(table: wire::Report<'_>) -> Option<Report> {
    let members = table.members().into_iter().flatten().map(|member| Member {
        id: MemberId(member.id()),
        address: member.address().to_owned(),
        is_voter: member.is_voter(),
        matched: member.matched(),
    });
    Some(Report {
        id: MemberId(table.id()),
        group: table.group().map(GroupId),
        state: STANDINGS.iter().find(|(_, it)| *it == table.standing())?.0,
        term: table.term(),
        leader: table.leader().map(MemberId),
        committed: table.committed(),
        applied: table.applied(),
        size_bytes: table.size_bytes(),
        members: members.collect(),
        note: table.note().unwrap_or_default().to_owned(),
    })
}

/// Many rows may point at the same bytes, so the frame's size alone does not bound the copies.
fn limits() -> VerifierOptions {
    VerifierOptions {
        max_apparent_size: 2 * FRAME_BYTES_MAX,
        ..VerifierOptions::default()
    }
}

fn encode_row(
    builder: &mut FlatBufferBuilder<'static>,
    key: &str,
    value: Option<&[u8]>,
    Revision(revision): Revision,
    lease: Option<LeaseId>,
) -> WIPOffset<wire::Row<'static>> {
    // `create_vector` copies a byte at a time.
    let value = value.map(|value| WIPOffset::new(builder.create_byte_string(value).value()));
    let args = wire::RowArgs {
        key: Some(builder.create_string(key)),
        value,
        revision,
        lease: lease.map_or(0, |id| id.0),
    };
    wire::Row::create(builder, &args)
}

fn decode_row(row: wire::Row<'_>) -> (String, Versioned) {
    let stored = Versioned {
        value: value_of(row).unwrap_or_default(),
        revision: Revision(row.revision()),
        lease: lease_of(row),
    };
    (row.key().to_owned(), stored)
}

/// A copy, since a value that is kept would otherwise pin the connection's buffer.
fn value_of(row: wire::Row<'_>) -> Option<Bytes> {
    row.value()
        .map(|value| Bytes::copy_from_slice(value.bytes()))
}

fn lease_of(row: wire::Row<'_>) -> Option<LeaseId> {
    (row.lease() != 0).then_some(LeaseId(row.lease()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_request_is_an_error_or_another_request_and_never_a_panic() {
        let txn = Txn::new().if_absent("/a").if_revision("/b", Revision::NONE);
        let txn = txn.put_leased("/a", Bytes::new(), LeaseId(9)).delete("/b");
        let id = WriteId {
            client: 1 << 70 | 2,
            sequence: 3,
            after: 4,
        };
        let request = Request::Write(id, Write::Commit(txn));
        let frame = request.encode(7, &mut FlatBufferBuilder::new()).to_vec();
        let decoded = Request::decode(&frame).unwrap();
        assert_eq!(format!("{decoded:?}"), format!("{:?}", (7, request)));
        let refused = (0..frame.len() * 8).filter(|bit| {
            let mut flipped = frame.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            Request::decode(&flipped).is_err()
        });
        assert!(refused.count() > frame.len());
    }
}
