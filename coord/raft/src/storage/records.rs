//! The records of `records.fbs` as values, and their encoding.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use flatbuffers::{FlatBufferBuilder, Follow, Verifiable, VerifierOptions, WIPOffset};
use geminga_coord::served::{GroupId, MemberId, Write, WriteId};
use geminga_coord::{Lease, LeaseId, RecordError, Revision, Txn, Versioned, record};
use openraft::impls::leader_id_adv::LeaderId;
use openraft::{BasicNode, EntryPayload, StoredMembership};

use super::records_generated::{self as wire, Kind};
use crate::types::{Command, Entry, LogId, Membership, SnapshotMeta, Vote};

pub(super) const VERSION: u16 = 1;

type Builder = FlatBufferBuilder<'static>;

/// A lease, and how much of its time it was last said to have used up.
pub(crate) type Held = (Lease, Duration);

/// Who this member is, and what it has promised.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Standing {
    pub(super) member: MemberId,
    pub(super) group: Option<GroupId>,
    pub(super) vote: Option<Vote>,
    pub(super) purged: Option<LogId>,
}

/// Part of a snapshot.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Piece {
    pub(super) transfer: u64,
    pub(super) number: u64,
    pub(super) is_last: bool,
    /// Only the first has it.
    pub(super) applied: Option<SnapshotMeta>,
    pub(super) leases: Vec<Held>,
    /// Each write's revision, or zero if it was rejected.
    pub(super) outcomes: Vec<(WriteId, u64)>,
    pub(super) rows: Vec<(String, Versioned)>,
}

pub(crate) fn encode_entry(entry: &Entry) -> Bytes {
    let mut builder = Builder::new();
    let id = encode_log_id(&entry.log_id);
    let write_id = match &entry.payload {
        EntryPayload::Normal(Command::Write { id, .. }) => Some(encode_write_id(id)),
        _ => None,
    };
    let mut args = wire::EntryArgs {
        id: Some(&id),
        write: write_id.as_ref(),
        ..Default::default()
    };
    let spent = |id: LeaseId, spent: Duration| wire::Lease::new(id.0, 0, spent.as_millis() as u64);
    let mut leases = Vec::new();
    args.kind = match &entry.payload {
        EntryPayload::Blank => Kind::Blank,
        EntryPayload::Membership(membership) => {
            args.membership = Some(encode_membership(&mut builder, membership));
            Kind::Members
        }
        EntryPayload::Normal(Command::Write { write, .. }) => match write {
            Write::Commit(txn) => {
                let (conditions, writes) = txn.parts();
                let conditions: Vec<_> = conditions
                    .iter()
                    .map(|(key, revision)| encode_row(&mut builder, key, None, *revision, None))
                    .collect();
                let writes: Vec<_> = writes
                    .iter()
                    .map(|it| {
                        encode_row(&mut builder, &it.key, it.value.as_deref(), None, it.lease)
                    })
                    .collect();
                args.conditions = Some(builder.create_vector(&conditions));
                args.writes = Some(builder.create_vector(&writes));
                Kind::Commit
            }
            Write::Grant(lease) => {
                leases.push(encode_lease(&(*lease, Duration::ZERO)));
                Kind::Grant
            }
            Write::Revoke(id) => {
                leases.push(spent(*id, Duration::ZERO));
                Kind::Revoke
            }
        },
        EntryPayload::Normal(Command::Expire { term, leases: ids }) => {
            args.term = *term;
            leases.extend(ids.iter().map(|id| spent(*id, Duration::ZERO)));
            Kind::Expire
        }
        EntryPayload::Normal(Command::Spend(times)) => {
            leases.extend(times.iter().map(|(id, time)| spent(*id, *time)));
            Kind::Spend
        }
    };
    args.leases = (!leases.is_empty()).then(|| builder.create_vector(&leases));
    let root = wire::Entry::create(&mut builder, &args);
    record::seal_table(VERSION, builder, root)
}

pub(crate) fn decode_entry(sealed: &[u8]) -> Result<Entry, RecordError> {
    const NAME: &str = "log entry";
    let table = open::<wire::Entry>(NAME, sealed)?;
    let lacks = |what: &str| RecordError::damaged(NAME, format!("it has no {what}"));
    let write = |write: Write| {
        let id = decode_write_id(table.write().ok_or_else(|| lacks("write id"))?);
        Ok::<_, RecordError>(EntryPayload::Normal(Command::Write { id, write }))
    };
    let mut leases = table.leases().into_iter().flatten().map(decode_lease);
    let payload = match table.kind() {
        Kind::Blank => EntryPayload::Blank,
        Kind::Members => {
            let membership = table.membership().ok_or_else(|| lacks("members"))?;
            EntryPayload::Membership(decode_membership(NAME, membership)?)
        }
        Kind::Commit => write(Write::Commit(decode_txn(table)))?,
        Kind::Grant | Kind::Revoke => {
            let (lease, _) = leases.next().ok_or_else(|| lacks("lease"))?;
            write(match table.kind() {
                Kind::Grant => Write::Grant(lease),
                _ => Write::Revoke(lease.id),
            })?
        }
        Kind::Expire => EntryPayload::Normal(Command::Expire {
            term: table.term(),
            leases: leases.map(|(lease, _)| lease.id).collect(),
        }),
        Kind::Spend => {
            let times = leases.map(|(lease, spent)| (lease.id, spent));
            EntryPayload::Normal(Command::Spend(times.collect()))
        }
        _ => return Err(lacks("kind that this build knows")),
    };
    let log_id = decode_log_id(table.id());
    Ok(Entry { log_id, payload })
}

fn decode_txn(table: wire::Entry<'_>) -> Txn {
    let mut txn = Txn::new();
    for row in table.conditions().into_iter().flatten() {
        txn = txn.if_unchanged(row.key(), row.revision().map(Revision));
    }
    for row in table.writes().into_iter().flatten() {
        let (key, Versioned { value, lease, .. }) = decode_row(row);
        txn = match (row.value(), lease) {
            (None, _) => txn.delete(key),
            (Some(_), None) => txn.put(key, value),
            (Some(_), Some(lease)) => txn.put_leased(key, value, lease),
        };
    }
    txn
}

impl Standing {
    pub(super) fn encode(&self) -> Bytes {
        let mut builder = Builder::new();
        let vote = self.vote.as_ref().map(|vote| {
            let LeaderId { term, node_id } = vote.leader_id;
            wire::Vote::new(term, node_id.0, vote.committed)
        });
        let purged = self.purged.as_ref().map(encode_log_id);
        let args = wire::StandingArgs {
            member: self.member.0,
            group: self.group.map_or(0, |group| group.0),
            vote: vote.as_ref(),
            purged: purged.as_ref(),
        };
        let root = wire::Standing::create(&mut builder, &args);
        record::seal_table(VERSION, builder, root)
    }

    pub(super) fn decode(sealed: &[u8]) -> Result<Self, RecordError> {
        let table = open::<wire::Standing>("standing", sealed)?;
        Ok(Self {
            member: MemberId(table.member()),
            group: (table.group() != 0).then_some(GroupId(table.group())),
            vote: table.vote().map(|vote| Vote {
                leader_id: leader_id(vote.term(), vote.leader()),
                committed: vote.committed(),
            }),
            purged: table.purged().map(decode_log_id),
        })
    }
}

pub(super) fn encode_applied(applied: &SnapshotMeta) -> Bytes {
    let mut builder = Builder::new();
    let root = applied_table(&mut builder, applied);
    record::seal_table(VERSION, builder, root)
}

pub(super) fn decode_applied(sealed: &[u8]) -> Result<SnapshotMeta, RecordError> {
    applied_of("applied", open::<wire::Applied>("applied", sealed)?)
}

fn applied_table(
    builder: &mut Builder,
    applied: &SnapshotMeta,
) -> WIPOffset<wire::Applied<'static>> {
    let members = &applied.last_membership;
    let last = applied.last_log_id.as_ref().map(encode_log_id);
    let membership_id = members.log_id().as_ref().map(encode_log_id);
    let args = wire::AppliedArgs {
        last: last.as_ref(),
        membership_id: membership_id.as_ref(),
        membership: Some(encode_membership(builder, members.membership())),
    };
    wire::Applied::create(builder, &args)
}

fn applied_of(name: &str, table: wire::Applied<'_>) -> Result<SnapshotMeta, RecordError> {
    let membership = decode_membership(name, table.membership())?;
    Ok(SnapshotMeta {
        last_log_id: table.last().map(decode_log_id),
        last_membership: StoredMembership::new(
            table.membership_id().map(decode_log_id),
            membership,
        ),
    })
}

impl Piece {
    pub(super) fn encode(&self) -> Bytes {
        let mut builder = Builder::new();
        let leases: Vec<_> = self.leases.iter().map(encode_lease).collect();
        let outcomes = self.outcomes.iter();
        let outcomes: Vec<_> = outcomes
            .map(|(id, revision)| wire::Outcome::new(&encode_write_id(id), *revision))
            .collect();
        let rows = self.rows.iter().map(|(key, row)| {
            encode_row(
                &mut builder,
                key,
                Some(&row.value),
                Some(row.revision),
                row.lease,
            )
        });
        let rows: Vec<_> = rows.collect();
        let args = wire::PieceArgs {
            transfer: self.transfer,
            number: self.number,
            is_last: self.is_last,
            applied: self
                .applied
                .as_ref()
                .map(|applied| applied_table(&mut builder, applied)),
            leases: Some(builder.create_vector(&leases)),
            outcomes: Some(builder.create_vector(&outcomes)),
            rows: Some(builder.create_vector(&rows)),
        };
        let root = wire::Piece::create(&mut builder, &args);
        record::seal_table(VERSION, builder, root)
    }

    pub(super) fn decode(sealed: &[u8]) -> Result<Self, RecordError> {
        const NAME: &str = "piece of a snapshot";
        let table = open::<wire::Piece>(NAME, sealed)?;
        let outcomes = table.outcomes().into_iter().flatten();
        Ok(Self {
            transfer: table.transfer(),
            number: table.number(),
            is_last: table.is_last(),
            applied: table
                .applied()
                .map(|applied| applied_of(NAME, applied))
                .transpose()?,
            leases: table
                .leases()
                .into_iter()
                .flatten()
                .map(decode_lease)
                .collect(),
            outcomes: outcomes
                .map(|it| (decode_write_id(it.id()), it.revision()))
                .collect(),
            rows: table.rows().into_iter().flatten().map(decode_row).collect(),
        })
    }
}

/// Many rows may point at the same bytes, so a record's size alone does not bound the copies. Ours
/// share only their tables' layouts, which the verifier counts for each row.
fn open<'a, T: Follow<'a> + Verifiable + 'a>(
    name: &str,
    sealed: &'a [u8],
) -> Result<T::Inner, RecordError> {
    let (_, body) = record::open(name, sealed, VERSION)?;
    let limits = VerifierOptions {
        max_apparent_size: 8 * sealed.len(),
        ..VerifierOptions::default()
    };
    flatbuffers::root_with_opts::<T>(&limits, body)
        .map_err(|error| RecordError::damaged(name, error))
}

fn encode_membership(
    builder: &mut Builder,
    membership: &Membership,
) -> WIPOffset<wire::Membership<'static>> {
    let voters = membership.get_joint_config().iter().map(|set| {
        let ids: Vec<_> = set.iter().map(|id| id.0).collect();
        let ids = Some(builder.create_vector(&ids));
        wire::Voters::create(builder, &wire::VotersArgs { ids })
    });
    let voters: Vec<_> = voters.collect();
    let members = membership.nodes().map(|(&MemberId(id), node)| {
        let address = Some(builder.create_string(&node.addr));
        wire::Member::create(builder, &wire::MemberArgs { id, address })
    });
    let members: Vec<_> = members.collect();
    let args = wire::MembershipArgs {
        voters: Some(builder.create_vector(&voters)),
        members: Some(builder.create_vector(&members)),
    };
    wire::Membership::create(builder, &args)
}

fn decode_membership(name: &str, table: wire::Membership<'_>) -> Result<Membership, RecordError> {
    let voters = table.voters().iter();
    let voters: Vec<BTreeSet<_>> = voters
        .map(|set| set.ids().iter().map(MemberId).collect())
        .collect();
    let members = table.members().iter();
    let members: BTreeMap<_, _> = members
        .map(|member| (MemberId(member.id()), BasicNode::new(member.address())))
        .collect();
    Membership::new(voters, members).map_err(|error| RecordError::damaged(name, error))
}

fn encode_row(
    builder: &mut Builder,
    key: &str,
    value: Option<&[u8]>,
    revision: Option<Revision>,
    lease: Option<LeaseId>,
) -> WIPOffset<wire::Row<'static>> {
    // One copy, where `create_vector` goes byte by byte unless it is optimised.
    let value = value.map(|value| WIPOffset::new(builder.create_byte_string(value).value()));
    let args = wire::RowArgs {
        key: Some(builder.create_string(key)),
        value,
        revision: revision.map(|revision| revision.0),
        lease: lease.map(|lease| lease.0),
    };
    wire::Row::create(builder, &args)
}

fn decode_row(row: wire::Row<'_>) -> (String, Versioned) {
    let stored = Versioned {
        value: Bytes::copy_from_slice(row.value().map_or(&[], |value| value.bytes())),
        revision: Revision(row.revision().unwrap_or(0)),
        lease: row.lease().map(LeaseId),
    };
    (row.key().to_owned(), stored)
}

fn leader_id(term: u64, leader: u64) -> LeaderId<u64, MemberId> {
    let node_id = MemberId(leader);
    LeaderId { term, node_id }
}

fn encode_log_id(id: &LogId) -> wire::LogId {
    wire::LogId::new(id.leader_id.term, id.leader_id.node_id.0, id.index)
}

fn decode_log_id(id: &wire::LogId) -> LogId {
    LogId::new(leader_id(id.term(), id.leader()), id.index())
}

fn encode_write_id(id: &WriteId) -> wire::WriteId {
    let (high, low) = ((id.client >> 64) as u64, id.client as u64);
    wire::WriteId::new(high, low, id.sequence, id.after)
}

fn decode_write_id(id: &wire::WriteId) -> WriteId {
    WriteId {
        client: (u128::from(id.client_high()) << 64) | u128::from(id.client_low()),
        sequence: id.sequence(),
        after: id.after(),
    }
}

fn encode_lease((lease, spent): &Held) -> wire::Lease {
    wire::Lease::new(lease.id.0, lease.ttl.as_secs(), spent.as_millis() as u64)
}

fn decode_lease(lease: &wire::Lease) -> Held {
    super::tables::held(lease.id(), lease.ttl_seconds(), lease.spent_ms())
}
