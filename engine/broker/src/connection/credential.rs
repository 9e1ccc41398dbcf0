//! Who a connection's client is, from its CONNECT for as long as its credentials hold.

use std::net::IpAddr;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use geminga_auth::{Authenticator, Principal, Proof};
use geminga_netproto::pulsar::proto::{
    AuthData, CommandAuthChallenge, CommandAuthResponse, CommandConnect,
};
use geminga_shard::time::{self, Instant};

use super::Hangup;
use super::seats::RoleSeat;
use crate::BrokerHandle;
use crate::outbox::Outbox;

/// The challenge that Pulsar's clients answer with fresh credentials.
const REFRESH: &[u8] = b"PulsarAuthRefresh";

/// For the answer to come and be checked. The connection is served meanwhile.
const REFRESH_TIME: Duration = Duration::from_secs(5);

/// While we hold off reading the socket, the answer may be waiting in it.
const PAUSED_REFRESH_TIME: Duration = Duration::from_secs(60);

/// A proof that has been accepted.
struct Accepted {
    proof: Proof,
    principal: Principal,
    /// Of the server's keys and users, before the check.
    generation: u64,
}

pub(super) struct Credential {
    authenticator: Authenticator,
    method: String,
    certificate: Option<Bytes>,
    address: IpAddr,
    can_refresh: bool,
    accepted: Accepted,
    _seat: RoleSeat,
    challenged: Option<Instant>,
    refresh_time: Duration,
    checking: Option<LocalBoxFuture<'static, Result<Accepted, Hangup>>>,
}

async fn check(authenticator: Authenticator, proof: Proof) -> Result<Accepted, Hangup> {
    let generation = authenticator.generation();
    let principal = authenticator.authenticate(&proof, time::wall_ms()).await;
    Ok(Accepted {
        principal: principal.map_err(|refusal| match refusal.is_temporary() {
            true => Hangup::NotNow(refusal.to_string()),
            false => Hangup::Unauthenticated(refusal.to_string()),
        })?,
        proof,
        generation,
    })
}

fn refuse<T>(reason: &str) -> Result<T, Hangup> {
    Err(Hangup::Unauthenticated(reason.into()))
}

impl Credential {
    /// `certificate` is one that TLS has verified.
    pub async fn establish(
        broker: &BrokerHandle,
        authenticator: &Authenticator,
        connect: &CommandConnect,
        certificate: Option<Bytes>,
        address: IpAddr,
    ) -> Result<Box<Self>, Hangup> {
        // Ignoring these would give a proxy's clients the proxy's own rights.
        if !connect.original_principal().is_empty() || !connect.original_auth_data().is_empty() {
            return refuse("Geminga does not support acting for another principal");
        }
        let method = connect.auth_method_name();
        let proof = Proof::from_connect(method, connect.auth_data(), certificate.as_deref());
        let flags = connect.feature_flags.as_ref();
        let accepted = check(authenticator.clone(), proof.sent_from(address)).await?;
        let seat = (broker.role_seats()).take(&accepted.principal, broker.connections());
        let crowded = "The broker is nearly full, and this role has its share of connections";
        Ok(Box::new(Self {
            accepted,
            _seat: seat.ok_or_else(|| Hangup::NotNow(crowded.into()))?,
            authenticator: authenticator.clone(),
            method: method.into(),
            certificate,
            address,
            can_refresh: flags.is_some_and(|flags| flags.supports_auth_refresh()),
            challenged: None,
            refresh_time: REFRESH_TIME,
            checking: None,
        }))
    }

    pub fn principal(&self) -> &Principal {
        &self.accepted.principal
    }

    /// To be called about every second, and followed by a [`poll`](Self::poll).
    pub fn tick(&mut self, outbox: &Outbox, is_paused: bool) -> Result<(), Hangup> {
        match self.challenged {
            None => self.refresh_time = REFRESH_TIME,
            Some(_) if is_paused => self.refresh_time = PAUSED_REFRESH_TIME,
            Some(_) => {}
        }
        let has_expired = (self.principal().expires_ms).is_some_and(|at| at <= time::wall_ms());
        match self.challenged {
            Some(at) if at.elapsed() >= self.refresh_time => {
                refuse("The credentials were not renewed")
            }
            Some(_) => Ok(()),
            None if has_expired => self.challenge(outbox, refuse("The credentials have expired")),
            None => {
                let is_stale = self.accepted.generation != self.authenticator.generation();
                if is_stale && self.checking.is_none() {
                    self.begin_check(self.accepted.proof.clone());
                }
                Ok(())
            }
        }
    }

    /// Gives `otherwise` if the client would not understand.
    fn challenge(&mut self, outbox: &Outbox, otherwise: Result<(), Hangup>) -> Result<(), Hangup> {
        if !self.can_refresh {
            return otherwise;
        }
        (self.challenged, self.checking) = (Some(time::now()), None);
        outbox.send(CommandAuthChallenge {
            challenge: Some(AuthData {
                auth_method_name: Some(self.method.clone()),
                auth_data: Some(REFRESH.into()),
            }),
            ..Default::default()
        });
        Ok(())
    }

    /// Only one answer to each challenge is taken, since a check can be costly.
    pub fn respond(&mut self, answer: &CommandAuthResponse) -> Result<(), Hangup> {
        if self.challenged.is_none() || self.checking.is_some() {
            return Err(Hangup::Unexpected("AUTH_RESPONSE"));
        }
        let data = answer.response.as_ref().map(AuthData::auth_data);
        let certificate = self.certificate.as_deref();
        let proof = Proof::from_connect(&self.method, data.unwrap_or_default(), certificate);
        self.begin_check(proof.sent_from(self.address));
        Ok(())
    }

    fn begin_check(&mut self, proof: Proof) {
        self.checking = Some(check(self.authenticator.clone(), proof).boxed_local());
    }

    pub fn poll(&mut self, cx: &mut Context<'_>, outbox: &Outbox) -> Result<(), Hangup> {
        let Some(Poll::Ready(checked)) = self.checking.as_mut().map(|it| it.poll_unpin(cx)) else {
            return Ok(());
        };
        self.checking = None;
        match checked {
            // Its producers and consumers were admitted under the first.
            Ok(new) if new.principal.role != self.principal().role => {
                refuse("A connection cannot change its role")
            }
            Ok(new) => {
                (self.accepted, self.challenged) = (new, None);
                Ok(())
            }
            // After a change of keys the client may already have a token that fits.
            Err(refusal) if self.challenged.is_none() => self.challenge(outbox, Err(refusal)),
            Err(refusal) => Err(refusal),
        }
    }
}
