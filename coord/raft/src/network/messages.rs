//! The Raft service's messages as values, and their encoding. openraft trusts its peers and asserts
//! what they must keep to, so decoding refuses whatever no member would send.

use std::collections::BTreeMap;

use bytes::Bytes;
use flatbuffers::{FlatBufferBuilder, VerifierOptions, WIPOffset};
use geminga_coord::served::{GroupId, MemberId};
use geminga_netproto::peer::Broken;
use openraft::impls::leader_id_adv::LeaderId;
use openraft::raft::{AppendEntriesRequest, TransferLeaderRequest, VoteRequest, VoteResponse};

use super::FRAME_BYTES_MAX;
use super::messages_generated::{self as wire, Ask, Say};
use crate::storage::{decode_entry, encode_entry};
use crate::types::{LogId, Types, Vote};

/// Of a term or an index. Far enough from the end of its type that counting on cannot overflow.
const COUNT_MAX: u64 = 1 << 62;

/// Of a host name and a port.
const ADDRESS_BYTES_MAX: usize = 300;

/// More than a group has, even while every member is being replaced.
const SEATS_MAX: usize = 64;

#[derive(Debug)]
pub(crate) struct Envelope {
    pub(crate) group: Option<GroupId>,
    pub(crate) sender: MemberId,
    pub(crate) sender_address: String,
    pub(crate) addressee: Option<MemberId>,
}

#[derive(Debug)]
pub(crate) enum Request {
    Who,
    Append(AppendEntriesRequest<Types>),
    PreVote(VoteRequest<Types>),
    Vote(VoteRequest<Types>),
    Piece(Vote, Bytes),
    HandOver(TransferLeaderRequest<Types>),
}

#[derive(Debug)]
pub(crate) enum Response {
    Standing(Standing),
    Done,
    Conflict(Vec<LogId>),
    Outvoted(Vote),
    Ballot(VoteResponse<Types>),
    Installed(Vote),
    Refused(String),
}

/// What a node says of itself to anyone who asks. The schema explains the fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Standing {
    pub(crate) member: MemberId,
    pub(crate) run: u64,
    pub(crate) group: Option<GroupId>,
    pub(crate) claims_lead: bool,
    pub(crate) is_retiring: bool,
    pub(crate) founders: Vec<MemberId>,
    pub(crate) seats: BTreeMap<MemberId, String>,
    pub(crate) seats_index: u64,
}

impl Request {
    pub(crate) fn encode<'a>(
        &self,
        envelope: &Envelope,
        builder: &'a mut FlatBufferBuilder<'static>,
    ) -> &'a [u8] {
        builder.reset();
        let (mut committed, mut predecessor, mut successor) = (None, None, 0);
        let mut blobs = Vec::new();
        let (ask, vote, log_id) = match self {
            Self::Who => (Ask::Who, None, None),
            Self::Append(append) => {
                committed = append.leader_commit.as_ref().map(encode_log_id);
                for entry in &append.entries {
                    blobs.push(encode_blob(builder, &encode_entry(entry)));
                }
                (Ask::Append, Some(&append.vote), append.prev_log_id.as_ref())
            }
            Self::PreVote(bid) => (Ask::PreVote, Some(&bid.vote), bid.last_log_id.as_ref()),
            Self::Vote(bid) => {
                predecessor = bid.leadership_transfer_from.as_ref().map(encode_vote);
                (Ask::Vote, Some(&bid.vote), bid.last_log_id.as_ref())
            }
            Self::Piece(vote, piece) => {
                blobs.push(encode_blob(builder, piece));
                (Ask::Piece, Some(vote), None)
            }
            Self::HandOver(offer) => {
                successor = offer.to_node_id().0;
                let vote = offer.from_leader();
                (Ask::HandOver, Some(vote), offer.last_log_id())
            }
        };
        let (vote, log_id) = (vote.map(encode_vote), log_id.map(encode_log_id));
        let args = wire::RequestArgs {
            ask,
            group: envelope.group.map_or(0, |group| group.0),
            sender: envelope.sender.0,
            sender_address: Some(builder.create_string(&envelope.sender_address)),
            addressee: envelope.addressee.map_or(0, |member| member.0),
            vote: vote.as_ref(),
            log_id: log_id.as_ref(),
            committed: committed.as_ref(),
            predecessor: predecessor.as_ref(),
            successor,
            blobs: Some(builder.create_vector(&blobs)),
        };
        let root = wire::Request::create(builder, &args);
        builder.finish_minimal(root);
        builder.finished_data()
    }

    pub(crate) fn decode(frame: &[u8]) -> Result<(Envelope, Self), Broken> {
        let table = flatbuffers::root_with_opts::<wire::Request>(&limits(), frame)?;
        let envelope = Envelope {
            group: unless_zero(table.group()).map(GroupId),
            sender: MemberId(table.sender()),
            sender_address: decode_address(table.sender_address())?,
            addressee: unless_zero(table.addressee()).map(MemberId),
        };
        if table.ask() == Ask::Who {
            return Ok((envelope, Self::Who));
        }
        let vote = decode_vote(table.vote())?;
        let is_bid = matches!(table.ask(), Ask::PreVote | Ask::Vote);
        require(vote.committed != is_bid && vote.leader_id.node_id == envelope.sender)?;
        require(envelope.addressee != Some(envelope.sender))?;
        let log_id = table.log_id().map(decode_log_id).transpose()?;
        let mut blobs = table.blobs().into_iter().flatten();
        let request = match table.ask() {
            Ask::Append => {
                let entries = blobs.map(|blob| decode_entry(blob.bytes().bytes()));
                let append = AppendEntriesRequest {
                    vote,
                    prev_log_id: log_id,
                    entries: entries.collect::<Result<_, _>>().map_err(Broken::other)?,
                    leader_commit: table.committed().map(decode_log_id).transpose()?,
                };
                require(is_in_order(&append))?;
                Self::Append(append)
            }
            Ask::PreVote => Self::PreVote(VoteRequest::new(vote, log_id)),
            Ask::Vote => {
                let predecessor = table.predecessor().map(|vote| decode_vote(Some(vote)));
                Self::Vote(VoteRequest {
                    leadership_transfer_from: predecessor.transpose()?,
                    ..VoteRequest::new(vote, log_id)
                })
            }
            Ask::Piece => {
                let piece = blobs.next().ok_or(Broken::Unexpected)?;
                Self::Piece(vote, Bytes::copy_from_slice(piece.bytes().bytes()))
            }
            Ask::HandOver => {
                let successor = MemberId(table.successor());
                Self::HandOver(TransferLeaderRequest::new(vote, successor, log_id))
            }
            _ => return Err(Broken::Unexpected),
        };
        Ok((envelope, request))
    }
}

impl Response {
    pub(crate) fn encode<'a>(&self, builder: &'a mut FlatBufferBuilder<'static>) -> &'a [u8] {
        builder.reset();
        let mut args = wire::ResponseArgs::default();
        let (say, vote, log_ids): (_, _, &[LogId]) = match self {
            Self::Standing(standing) => {
                args.standing = Some(standing.encode(builder));
                (Say::Standing, None, &[])
            }
            Self::Done => (Say::Done, None, &[]),
            Self::Conflict(samples) => (Say::Conflict, None, samples),
            Self::Outvoted(vote) => (Say::Outvoted, Some(vote), &[]),
            Self::Ballot(ballot) => {
                args.granted = ballot.vote_granted;
                let last = ballot.last_log_id.as_slice();
                (Say::Ballot, Some(&ballot.vote), last)
            }
            Self::Installed(vote) => (Say::Installed, Some(vote), &[]),
            Self::Refused(reason) => {
                args.reason = Some(builder.create_string(reason));
                (Say::Refused, None, &[])
            }
        };
        let vote = vote.map(encode_vote);
        let log_ids: Vec<_> = log_ids.iter().map(encode_log_id).collect();
        let args = wire::ResponseArgs {
            say,
            vote: vote.as_ref(),
            log_ids: Some(builder.create_vector(&log_ids)),
            ..args
        };
        let root = wire::Response::create(builder, &args);
        builder.finish_minimal(root);
        builder.finished_data()
    }

    pub(crate) fn decode(frame: &[u8]) -> Result<Self, Broken> {
        let table = flatbuffers::root_with_opts::<wire::Response>(&limits(), frame)?;
        let log_ids = table.log_ids().into_iter().flatten().map(decode_log_id);
        let log_ids: Vec<_> = log_ids.collect::<Result<_, _>>()?;
        require(log_ids.is_sorted())?;
        Ok(match table.say() {
            Say::Standing => {
                let standing = table.standing().ok_or(Broken::Unexpected)?;
                Self::Standing(Standing::decode(standing)?)
            }
            Say::Done => Self::Done,
            Say::Conflict => Self::Conflict(log_ids),
            Say::Outvoted => Self::Outvoted(decode_vote(table.vote())?),
            Say::Ballot => {
                let (vote, last) = (decode_vote(table.vote())?, log_ids.last().copied());
                Self::Ballot(VoteResponse::new(vote, last, table.granted()))
            }
            Say::Installed => Self::Installed(decode_vote(table.vote())?),
            Say::Refused => Self::Refused(table.reason().unwrap_or_default().to_owned()),
            _ => return Err(Broken::Unexpected),
        })
    }
}

impl Standing {
    fn encode(
        &self,
        builder: &mut FlatBufferBuilder<'static>,
    ) -> WIPOffset<wire::Standing<'static>> {
        let seats = self.seats.iter().map(|(member, address)| {
            let (member, address) = (member.0, Some(builder.create_string(address)));
            wire::Seat::create(builder, &wire::SeatArgs { member, address })
        });
        let seats: Vec<_> = seats.collect();
        let founders: Vec<_> = self.founders.iter().map(|member| member.0).collect();
        let args = wire::StandingArgs {
            member: self.member.0,
            run: self.run,
            group: self.group.map_or(0, |group| group.0),
            claims_lead: self.claims_lead,
            is_retiring: self.is_retiring,
            founders: Some(builder.create_vector(&founders)),
            seats: Some(builder.create_vector(&seats)),
            seats_index: self.seats_index,
        };
        wire::Standing::create(builder, &args)
    }

    fn decode(table: wire::Standing<'_>) -> Result<Self, Broken> {
        let founders = table.founders().into_iter().flatten().map(MemberId);
        let seats = table.seats().into_iter().flatten();
        let seats =
            seats.map(|seat| Ok((MemberId(seat.member()), decode_address(seat.address())?)));
        let standing = Self {
            member: MemberId(table.member()),
            run: table.run(),
            group: unless_zero(table.group()).map(GroupId),
            claims_lead: table.claims_lead(),
            is_retiring: table.is_retiring(),
            founders: founders.collect(),
            seats: seats.collect::<Result<_, Broken>>()?,
            seats_index: table.seats_index(),
        };
        require(standing.member.0 != 0)?;
        require(standing.founders.len().max(standing.seats.len()) <= SEATS_MAX)?;
        Ok(standing)
    }
}

/// Whether the entries follow each other, and none is from a leader after the sender.
fn is_in_order(append: &AppendEntriesRequest<Types>) -> bool {
    let mut last = append.prev_log_id;
    for entry in &append.entries {
        let index = last.map_or(0, |last| last.index + 1);
        if entry.log_id.index != index || Some(entry.log_id) < last {
            return false;
        }
        last = Some(entry.log_id);
    }
    let latest = last.max(append.leader_commit);
    latest.is_none_or(|latest| latest.leader_id <= append.vote.leader_id)
}

fn require(condition: bool) -> Result<(), Broken> {
    condition.then_some(()).ok_or(Broken::Unexpected)
}

fn unless_zero(id: u64) -> Option<u64> {
    (id != 0).then_some(id)
}

fn decode_address(address: &str) -> Result<String, Broken> {
    require(address.len() <= ADDRESS_BYTES_MAX)?;
    Ok(address.to_owned())
}

fn encode_blob(
    builder: &mut FlatBufferBuilder<'static>,
    bytes: &[u8],
) -> WIPOffset<wire::Blob<'static>> {
    // `create_vector` copies a byte at a time.
    let bytes = Some(WIPOffset::new(builder.create_byte_string(bytes).value()));
    wire::Blob::create(builder, &wire::BlobArgs { bytes })
}

fn encode_vote(vote: &Vote) -> wire::Vote {
    let leader = vote.leader_id;
    wire::Vote::new(leader.term, leader.node_id.0, vote.committed.into())
}

fn decode_vote(vote: Option<&wire::Vote>) -> Result<Vote, Broken> {
    let vote = vote.ok_or(Broken::Unexpected)?;
    Ok(Vote {
        leader_id: decode_leader(vote.term(), vote.member())?,
        committed: vote.committed() != 0,
    })
}

fn encode_log_id(log_id: &LogId) -> wire::LogId {
    let leader = log_id.leader_id;
    wire::LogId::new(leader.term, leader.node_id.0, log_id.index)
}

fn decode_log_id(log_id: &wire::LogId) -> Result<LogId, Broken> {
    require(log_id.index() <= COUNT_MAX)?;
    let leader = decode_leader(log_id.term(), log_id.member())?;
    Ok(LogId::new(leader, log_id.index()))
}

fn decode_leader(term: u64, member: u64) -> Result<LeaderId<u64, MemberId>, Broken> {
    require(term <= COUNT_MAX)?;
    let node_id = MemberId(member);
    Ok(LeaderId { term, node_id })
}

fn limits() -> VerifierOptions {
    VerifierOptions {
        max_apparent_size: 2 * FRAME_BYTES_MAX,
        ..VerifierOptions::default()
    }
}
