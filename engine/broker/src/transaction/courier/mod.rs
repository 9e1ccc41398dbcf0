//! Carries calls between coordinators and topics, wherever each of them is served.
//!
//! A call goes to the shard that would serve its addressee on this broker. That shard performs it,
//! or sends it to the owner's over the peer protocol. Any call may be repeated, and one that has
//! failed may still take effect.

#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod link;
mod messages;
#[allow(unsafe_code, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod messages_generated;
mod queues;
mod receive;
mod route;
mod server;

use std::sync::Arc;
use std::time::Duration;

use geminga_netproto::peer::Dialer;
use geminga_shard::time;

use self::link::Links;
use self::queues::Queues;
use self::receive::AtWork;
use super::{Outcome, TxnId, coordinator_topic};
use crate::{BrokerError, BrokerHandle, TopicName};

/// It covers the takeover from an owner that has fallen silent.
const CALL_TIME_MAX: Duration = Duration::from_secs(10);

/// What a topic must know of a transaction before it takes its messages and acks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Enlistment {
    pub id: TxnId,
    /// The role that began it, or `None` without authentication.
    pub owner: Option<Arc<str>>,
    /// By the coordinator's wall clock.
    pub deadline_ms: u64,
}

/// What a coordinator tells a topic that asks about a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Open,
    Decided(Outcome),
    /// It has ended at every participant, or never existed. Whatever a topic holds of it came late.
    Over,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Call {
    Enlist(TopicName, Enlistment),
    End(TopicName, TxnId, Outcome),
    Ask(TxnId),
}

impl Call {
    /// The topic whose owner is to perform it.
    fn addressee(&self) -> TopicName {
        match self {
            Self::Enlist(topic, _) | Self::End(topic, ..) => topic.clone(),
            Self::Ask(id) => coordinator_topic(id.coordinator),
        }
    }

    fn txn(&self) -> TxnId {
        match self {
            Self::Enlist(_, Enlistment { id, .. }) | Self::End(_, id, _) | Self::Ask(id) => *id,
        }
    }
}

/// Only [`Call::Ask`] is answered with a verdict.
type Answer = Result<Option<Verdict>, BrokerError>;

/// One shard's part. It has no task and no connection until a call needs one.
pub(crate) struct Courier {
    /// `None` for a lone broker.
    links: Option<Links>,
    queues: Queues,
    at_work: AtWork,
}

impl Courier {
    pub fn new(dialer: Option<Dialer>) -> Self {
        Self {
            links: dialer.map(Links::new),
            queues: Queues::default(),
            at_work: AtWork::default(),
        }
    }
}

/// Call these on a shard. Each is one attempt, which the caller repeats if its error may pass.
impl BrokerHandle {
    /// Returns once the topic has durably taken the transaction on.
    pub(crate) async fn enlist(
        &self,
        topic: TopicName,
        enlistment: Enlistment,
    ) -> Result<(), BrokerError> {
        self.carry(Call::Enlist(topic, enlistment)).await.map(drop)
    }

    /// Returns once the outcome is durable at the topic, or the topic is known to be gone.
    pub(crate) async fn end_at(
        &self,
        topic: TopicName,
        id: TxnId,
        outcome: Outcome,
    ) -> Result<(), BrokerError> {
        self.carry(Call::End(topic, id, outcome)).await.map(drop)
    }

    pub(crate) async fn ask_coordinator(&self, id: TxnId) -> Result<Verdict, BrokerError> {
        let verdict = self.carry(Call::Ask(id)).await?;
        verdict.ok_or(BrokerError::NotReady("The coordinator gave no verdict"))
    }

    /// The time limit is kept here, since the loading of a topic must not be cut short.
    async fn carry(&self, call: Call) -> Answer {
        let (to, give_up) = (call.addressee(), time::now() + CALL_TIME_MAX);
        let carried = self.call(self.owner(&to), async move |broker| {
            route::deliver(&broker, &to, &call, give_up).await
        });
        (time::timeout(CALL_TIME_MAX, carried).await).unwrap_or(Err(LATE))
    }
}

const LATE: BrokerError = BrokerError::NotReady("The topic's broker did not answer in time");
