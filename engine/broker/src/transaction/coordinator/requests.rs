//! What clients, operators and topics ask of a coordinator.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use geminga_auth::Principal;
use geminga_shard::{planted, time};

use super::duties::{CALLS_AT_ONCE, PAUSE_MAX, PAUSE_MIN};
use super::state::{Addition, Change, Opening};
use super::{Coordinator, registry};
use crate::BrokerError;
use crate::broker::Broker;
use crate::transaction::courier::{Enlistment, Verdict};
use crate::transaction::{COORDINATORS, Outcome, TxnId, coordinator_topic};

/// A request is tried again for this long, since clients repeat next to nothing. The Java and Go
/// clients give up after 30 s.
const HOLD_MAX: Duration = Duration::from_secs(15);

/// How long the answer to an end waits for the participants. The decision is durable by then.
const PARTICIPANTS_TIME_MAX: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(crate) struct Caller {
    /// `None` without authentication.
    role: Option<Arc<str>>,
    may_end_any: bool,
}

impl Caller {
    /// One whose right has been checked already.
    pub const OPERATOR: Self = Self {
        role: None,
        may_end_any: true,
    };

    pub fn client(principal: Option<&Principal>) -> Self {
        Self {
            role: principal.map(|it| it.role.clone()),
            may_end_any: principal.is_some_and(|it| it.is_superuser),
        }
    }

    fn owns(&self, opening: &Opening) -> bool {
        self.role.is_none() || opening.owner.is_none() || opening.owner == self.role
    }
}

pub(crate) enum Request {
    Begin {
        timeout_ms: u64,
    },
    /// The caller has been found to have the right to each.
    Add(u64, BTreeSet<Addition>),
    End(u64, Outcome),
}

/// Has the coordinator of this index perform a request, from any shard, and gives the transaction's
/// sequence. After an error that may pass, the request may or may not have taken effect.
pub(crate) async fn serve(
    broker: &Rc<Broker>,
    index: u64,
    caller: Caller,
    request: Request,
) -> Result<u64, BrokerError> {
    let (handle, shard) = (
        &broker.handle,
        broker.handle.owner(&coordinator_topic(index)),
    );
    let work = async move |broker: Rc<Broker>| persist(&broker, index, &caller, &request).await;
    match shard == broker.shard {
        true => work(broker.clone()).await,
        false => handle.call(shard, work).await,
    }
}

async fn persist(
    broker: &Rc<Broker>,
    index: u64,
    caller: &Caller,
    request: &Request,
) -> Result<u64, BrokerError> {
    let (give_up, mut pause) = (time::now() + HOLD_MAX, PAUSE_MIN);
    let bytes = match request {
        Request::Begin { .. } => Some(0),
        Request::Add(_, additions) => Some(additions.iter().map(Addition::weight).sum()),
        Request::End(..) => None,
    };
    if let Some(bytes) = bytes.filter(|_| broker.topics.shared.logs.is_full()) {
        let now = time::now();
        let turn = (broker.coordinators.ration).take(caller.role.clone(), bytes, now)?;
        broker.handle.rest(turn - now).await;
    }
    loop {
        match attempt(broker, index, caller, request).await {
            Err(error) if error.is_passing() && time::now() < give_up => {}
            outcome => return outcome,
        }
        if !broker.handle.rest(pause).await {
            return Err(BrokerError::NoCoordinator(index));
        }
        pause = PAUSE_MAX.min(pause * 2);
    }
}

async fn attempt(
    broker: &Rc<Broker>,
    index: u64,
    caller: &Caller,
    request: &Request,
) -> Result<u64, BrokerError> {
    let (sequence, may_create) = match *request {
        Request::Begin { timeout_ms } => {
            broker.config().transactions.timeout_ms(timeout_ms)?;
            (0, true)
        }
        Request::Add(sequence, _) | Request::End(sequence, _) => (sequence, false),
    };
    let Some(coordinator) = registry::load(broker, index, may_create).await? else {
        return Err(BrokerError::NoTransaction(TxnId {
            coordinator: index,
            sequence,
        }));
    };
    match request {
        Request::Begin { timeout_ms } => return coordinator.begin(caller, *timeout_ms).await,
        Request::Add(_, additions) => coordinator.add(caller, sequence, additions).await?,
        Request::End(_, outcome) => coordinator.end(caller, sequence, *outcome).await?,
    }
    Ok(sequence)
}

/// For a topic that holds part of the transaction. Call it on the coordinator's shard.
pub(crate) async fn verdict(broker: &Rc<Broker>, id: TxnId) -> Result<Verdict, BrokerError> {
    if id.coordinator >= COORDINATORS.into() {
        return Ok(Verdict::Over);
    }
    let coordinator = match registry::load(broker, id.coordinator, false).await {
        Ok(Some(coordinator)) => coordinator,
        Ok(None) => return Ok(Verdict::Over),
        Err(BrokerError::NoCoordinator(_)) => return Err(BrokerError::NOT_OWNED),
        Err(error) => return Err(error),
    };
    let verdict = match coordinator.store.state().unfinished.get(&id.sequence) {
        Some(transaction) => transaction.outcome.map_or(Verdict::Open, Verdict::Decided),
        None => Verdict::Over,
    };
    match verdict {
        // At worst it makes the topic wait.
        Verdict::Open => {}
        Verdict::Decided(_) => coordinator.settled().await?,
        Verdict::Over => coordinator.check_owner().await?,
    }
    Ok(verdict)
}

/// A transaction as one caller may see it.
enum Standing {
    Open,
    Decided(Outcome),
    Unknown,
}

impl Coordinator {
    async fn begin(&self, caller: &Caller, asked_ms: u64) -> Result<u64, BrokerError> {
        let (opened_ms, timeout_ms) = (time::wall_ms(), self.config().timeout_ms(asked_ms)?);
        let opening = Opening {
            owner: caller.role.clone(),
            opened_ms,
            deadline_ms: opened_ms + timeout_ms,
        };
        let change = self.store.state().beginning(opening, self.config())?;
        let sequence = change.sequence;
        self.store.write(change).map_err(|error| self.fail(error))?;
        self.counts.created.update(|count| count + 1);
        self.note_timeout(timeout_ms);
        self.settled().await?;
        Ok(sequence)
    }

    /// Times the transaction out if that is due, so that no request depends on the timer's turn.
    fn standing(
        self: &Rc<Self>,
        sequence: u64,
        may_see: impl Fn(&Opening) -> bool,
    ) -> Result<Standing, BrokerError> {
        let state = self.store.state();
        match state.unfinished.get(&sequence) {
            Some(transaction) if !may_see(&transaction.opening) => Ok(Standing::Unknown),
            Some(open) if open.outcome.is_none() && time::wall_ms() < open.opening.deadline_ms => {
                Ok(Standing::Open)
            }
            Some(late) if late.outcome.is_none() => {
                drop(state);
                self.time_out(sequence)?;
                Ok(Standing::Decided(Outcome::Aborted))
            }
            _ => Ok((state.outcome(sequence)).map_or(Standing::Unknown, Standing::Decided)),
        }
    }

    /// Why a request cannot be granted, once that is sure. `decided` is `None` for an unknown one.
    async fn refusal(&self, sequence: u64, decided: Option<Outcome>) -> BrokerError {
        let id = self.id(sequence);
        let (is_sure, refusal) = match decided {
            Some(outcome) => {
                let cause = match outcome {
                    Outcome::Committed => "",
                    Outcome::Aborted => ", by request or by its time-out",
                };
                let reason = format!("Transaction {id} has been {outcome}{cause}");
                (self.settled().await, BrokerError::TxnStatus(reason))
            }
            None => (self.check_owner().await, BrokerError::NoTransaction(id)),
        };
        is_sure.err().unwrap_or(refusal)
    }

    async fn check_open(
        self: &Rc<Self>,
        caller: &Caller,
        sequence: u64,
    ) -> Result<(), BrokerError> {
        match self.standing(sequence, |opening| caller.owns(opening))? {
            Standing::Open => Ok(()),
            Standing::Decided(outcome) => Err(self.refusal(sequence, Some(outcome)).await),
            Standing::Unknown => Err(self.refusal(sequence, None).await),
        }
    }

    /// A topic is logged before it is enlisted, so none holds a part that it will not be told to end.
    async fn add(
        self: &Rc<Self>,
        caller: &Caller,
        sequence: u64,
        additions: &BTreeSet<Addition>,
    ) -> Result<(), BrokerError> {
        self.check_open(caller, sequence).await?;
        let (enlistment, new) = {
            let state = self.store.state();
            let transaction = &state.unfinished[&sequence];
            let enlistment = Enlistment {
                id: self.id(sequence),
                owner: transaction.opening.owner.clone(),
                deadline_ms: transaction.opening.deadline_ms,
            };
            (
                enlistment,
                state.news(transaction, additions, self.config())?,
            )
        };
        if new.is_empty() {
            self.check_owner().await?;
        } else {
            let change = Change {
                sequence,
                additions: new,
                ..Change::default()
            };
            self.store.write(change).map_err(|error| self.fail(error))?;
        }
        self.settled().await?;
        let topics = BTreeSet::from_iter(additions.iter().map(|it| it.topic.clone()));
        let enlist = |topic| self.broker.handle.enlist(topic, enlistment.clone());
        let calls = futures::stream::iter(topics).map(enlist);
        (calls.buffer_unordered(CALLS_AT_ONCE).try_collect::<()>()).await?;
        // The end may have overtaken an enlistment. That topic finds out by asking.
        self.check_open(caller, sequence).await
    }

    async fn end(
        self: &Rc<Self>,
        caller: &Caller,
        sequence: u64,
        wanted: Outcome,
    ) -> Result<(), BrokerError> {
        match self.standing(sequence, |opening| {
            caller.may_end_any || caller.owns(opening)
        })? {
            Standing::Open => self.decide(sequence, wanted)?,
            Standing::Decided(outcome) if outcome == wanted => {}
            Standing::Decided(other) => return Err(self.refusal(sequence, Some(other)).await),
            Standing::Unknown => return Err(self.refusal(sequence, None).await),
        }
        if planted("end_is_answered_before_it_is_logged") {
            return Ok(());
        }
        self.settled().await?;
        // So that what the client does next usually finds the outcome everywhere.
        let is_over =
            || self.closing.get() || !self.store.state().unfinished.contains_key(&sequence);
        let _ = time::timeout(PARTICIPANTS_TIME_MAX, self.finished.wait_until(is_over)).await;
        Ok(())
    }
}
