//! The serving end of the Raft service.
//!
//! Anyone may ask who this node is. All else is answered only if it names this member and its
//! group, so an emptied node never votes or confirms an entry as its old self.

use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;
use geminga_netproto::peer::{Broken, Connection};
use geminga_shard::time;
use openraft::ServerState;
use openraft::raft::{AppendError, VoteResponse};

use super::Core;
use crate::network::{Envelope, FRAME_BYTES_MAX, IDLE_MAX, Request, Response, Standing};
use crate::types::Vote;

impl Core {
    pub(super) async fn serve(&self, mut connection: Connection) {
        connection.set_frame_bytes_max(FRAME_BYTES_MAX);
        let broken = loop {
            if let Err(broken) = self.serve_one(&mut connection).await {
                break broken;
            }
        };
        if !broken.is_hang_up() && !matches!(broken, Broken::Silent) {
            let peer = connection.peer_addr();
            tracing::warn!(%peer, error = %broken, "dropped a connection from a coord node");
        }
    }

    async fn serve_one(&self, connection: &mut Connection) -> Result<(), Broken> {
        let next = async {
            connection.flush().await?;
            connection.release_idle();
            Request::decode(&connection.receive().await?)
        };
        let next = time::timeout(IDLE_MAX, next).await;
        let (envelope, request) = next.unwrap_or(Err(Broken::Silent))?;
        let response = self.answer(&envelope, request).await;
        let response = response.unwrap_or_else(Response::Refused);
        connection.send(response.encode(&mut FlatBufferBuilder::new()), &[]);
        Ok(())
    }

    async fn answer(&self, envelope: &Envelope, request: Request) -> Result<Response, String> {
        self.note_caller(envelope, &request);
        if !matches!(request, Request::Who) {
            self.admit(envelope).await?;
        }
        let raft = &self.raft;
        Ok(match request {
            Request::Who => Response::Standing(self.standing()),
            Request::Append(append) => match raft.append_entries(append).await.map_err(text)? {
                Ok(_) => Response::Done,
                Err(AppendError::HigherVote(vote)) => Response::Outvoted(vote),
                Err(AppendError::Conflict { hint, .. }) => {
                    Response::Conflict(hint.map(|hint| hint.log_ids).unwrap_or_default())
                }
            },
            Request::PreVote(bid) | Request::Vote(bid) if self.is_loyal_against(&bid) => {
                Response::Ballot(VoteResponse::new(self.look(|it| it.vote), None, false))
            }
            Request::PreVote(bid) => Response::Ballot(raft.pre_vote(bid).await.map_err(text)?),
            Request::Vote(bid) => Response::Ballot(raft.vote(bid).await.map_err(text)?),
            Request::Piece(vote, piece) => self.receive(vote, piece).await?,
            Request::HandOver(offer) => {
                let taken = raft.handle_transfer_leader(offer).await.map_err(text)?;
                taken.map(|()| Response::Done).map_err(text)?
            }
        })
    }

    /// A group that knows this member's id has been told it by this node, and so has taken it in.
    async fn admit(&self, envelope: &Envelope) -> Result<(), String> {
        let (Some(group), Some(addressee)) = (envelope.group, envelope.addressee) else {
            return Err("the request names no group or no member".to_owned());
        };
        if addressee != self.id() {
            return Err(format!("this is member {}, not {addressee}", self.id()));
        }
        match self.join(group).await? {
            own if own == group => Ok(()),
            own => Err(format!("this member is in group {own}, not {group}")),
        }
    }

    fn note_caller(&self, envelope: &Envelope, request: &Request) {
        let (Some(group), address) = (envelope.group, &envelope.sender_address) else {
            return;
        };
        match (self.caller.group(), envelope.addressee) {
            (Some(own), addressee) if own == group => {
                self.lookout.note_caller(address);
                // The other requests may have come by an address that the sender found for itself.
                let is_by_log = matches!(request, Request::Who) && addressee == Some(self.id());
                if is_by_log && envelope.sender != self.id() {
                    self.reached_at.set(time::now());
                }
            }
            (None, Some(_)) => self.lookout.note_caller(address),
            (Some(_), Some(_)) => {
                let rival = (group, address.clone(), time::now());
                self.rival.replace(Some(rival));
                if matches!(request, Request::Append(_)) {
                    self.rival_led_at.set(Some(time::now()));
                }
            }
            (_, None) => {}
        }
    }

    async fn receive(&self, vote: Vote, piece: Bytes) -> Result<Response, String> {
        // A deposed leader must not spoil what the present one is sending.
        let own = self.look(|metrics| metrics.vote);
        if own > vote {
            return Ok(Response::Outvoted(own));
        }
        let Some(snapshot) = self.storage.receive(piece).await.map_err(text)? else {
            return Ok(Response::Done);
        };
        let last = snapshot.meta.last_log_id;
        if last.is_none_or(|last| last.leader_id > vote.leader_id) {
            return Err("the snapshot is empty, or later than its sender".to_owned());
        }
        let installed = self.raft.install_full_snapshot(vote, snapshot).await;
        Ok(Response::Installed(installed.map_err(text)?.vote))
    }

    fn standing(&self) -> Standing {
        let (state, committed) = self.look(|it| (it.state, it.committed_membership_config.clone()));
        // After a restart it may not know what was committed, and must not pass for one with no log.
        let known = match committed.log_id() {
            Some(_) => committed.clone(),
            None => self.look(|metrics| metrics.membership_config.clone()),
        };
        let seats = known.nodes().map(|(&id, node)| (id, node.addr.clone()));
        Standing {
            member: self.id(),
            run: self.run,
            group: self.caller.group(),
            claims_lead: matches!(state, ServerState::Leader | ServerState::Candidate),
            is_retiring: self.is_retiring.get() || self.is_stalled(),
            founders: self.founders.borrow().clone(),
            seats: seats.collect(),
            seats_index: committed.log_id().map_or(0, |log_id| log_id.index),
        }
    }
}

fn text(error: impl ToString) -> String {
    error.to_string()
}
