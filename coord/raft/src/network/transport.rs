//! openraft's network, over links. It ignores openraft's time limits, which for entries are one
//! heartbeat: a busy disk would then break every connection and make no progress at all.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures::future::{Either, select};
use geminga_coord::served::MemberId;
use geminga_netproto::peer::Broken;
use geminga_shard::time;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, ConflictHint, SnapshotResponse,
    TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};

use super::{Caller, Link, Request, Response};
use crate::storage::SnapshotData;
use crate::types::{Snapshot, Types, Vote};

/// For an answer that takes a sync at most.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(5);

/// The last piece is answered when the whole snapshot has been installed.
const PIECE_TIME_MAX: Duration = Duration::from_secs(60);

/// Gives a member's present address, from its id and the address in the log.
type Locate = Rc<dyn Fn(MemberId, &str) -> String>;

#[derive(Clone)]
pub(crate) struct Network {
    pub(crate) caller: Rc<Caller>,
    pub(crate) locate: Locate,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, member: MemberId, node: &BasicNode) -> Peer {
        Peer {
            link: Link::new(self.caller.clone()),
            network: self.clone(),
            member,
            recorded: node.addr.clone(),
        }
    }
}

pub(crate) struct Peer {
    link: Link,
    network: Network,
    member: MemberId,
    recorded: String,
}

impl Peer {
    async fn call(&mut self, request: Request, limit: Duration) -> Result<Response, Broken> {
        // A founder stands for election before it has stored the group's id.
        let entered = time::timeout(limit, self.network.caller.entered.wait()).await;
        entered.map_err(|_| Broken::Silent)?;
        let address = (self.network.locate)(self.member, &self.recorded);
        let call = self.link.call(&address, Some(self.member), request, limit);
        call.await
    }

    async fn canvass(&mut self, request: Request) -> Result<VoteResponse<Types>, Broken> {
        match self.call(request, ANSWER_TIME_MAX).await? {
            Response::Ballot(ballot) => Ok(ballot),
            _ => Err(Broken::Unexpected),
        }
    }

    /// Returns the member's vote.
    async fn send_pieces(&mut self, vote: Vote, mut data: SnapshotData) -> Result<Vote, Broken> {
        loop {
            let piece = data.next_piece().await;
            let piece = piece.map_err(Broken::other)?;
            let request = Request::Piece(vote, piece.ok_or(Broken::Unexpected)?);
            match self.call(request, PIECE_TIME_MAX).await? {
                Response::Done => {}
                Response::Installed(theirs) if theirs >= vote => return Ok(theirs),
                Response::Outvoted(theirs) if theirs > vote => return Ok(theirs),
                _ => return Err(Broken::Unexpected),
            }
        }
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = SnapshotData;

    async fn append_entries(
        &mut self,
        append: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let (vote, before, last) = (append.vote, append.prev_log_id, append.last_log_id());
        let confirmed = self.network.caller.receipts.last(self.member, vote);
        let response = self.call(Request::Append(append), ANSWER_TIME_MAX).await;
        let response = response.map_err(out_of_reach)?;
        let receipts = &self.network.caller.receipts;
        Ok(match (response, before) {
            (Response::Done, _) => {
                receipts.confirm(self.member, vote, last);
                Ok(last)
            }
            (Response::Conflict(_), Some(_)) if before <= confirmed => {
                receipts.deny(self.member);
                return Err(out_of_reach(Broken::Unexpected));
            }
            (Response::Conflict(samples), Some(log_id)) => {
                let hint = Some(ConflictHint::new(samples));
                Err(AppendError::Conflict { log_id, hint })
            }
            (Response::Outvoted(theirs), _) if theirs > vote => {
                Err(AppendError::HigherVote(theirs))
            }
            _ => return Err(out_of_reach(Broken::Unexpected)),
        })
    }

    async fn pre_vote(
        &mut self,
        bid: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.canvass(Request::PreVote(bid))
            .await
            .map_err(out_of_reach)
    }

    async fn vote(
        &mut self,
        bid: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.canvass(Request::Vote(bid)).await.map_err(out_of_reach)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let member = self.member;
        let sending = pin!(self.send_pieces(vote, snapshot.snapshot));
        match select(pin!(cancel), sending).await {
            Either::Left((closed, _)) => Err(StreamingError::Closed(closed)),
            Either::Right((Ok(theirs), _)) => {
                if theirs == vote {
                    tracing::info!(%member, "sent a member a copy of the metadata store");
                }
                Ok(SnapshotResponse::new(theirs))
            }
            Either::Right((Err(broken), _)) => {
                Err(StreamingError::Unreachable(Unreachable::new(&broken)))
            }
        }
    }

    async fn transfer_leader(
        &mut self,
        offer: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let answer = self.call(Request::HandOver(offer), ANSWER_TIME_MAX).await;
        answer.map(|_| Ok(())).map_err(out_of_reach)
    }
}

/// The only kind after which openraft pauses before it tries again.
fn out_of_reach(broken: Broken) -> RPCError<Types> {
    RPCError::Unreachable(Unreachable::new(&broken))
}
