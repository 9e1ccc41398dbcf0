//! Whether the cluster has got over this node's last absence, so that the next node may go.
//!
//! Under load some ledger that has just closed nearly always lacks its slowest copy, so to wait for
//! none would be to wait for ever. This waits for those that lacked one when it was first asked. Once
//! it has said yes it never says no again, or one node's failure would make all the others unready.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use geminga_coord::MetadataError;
use geminga_ledger_client::Roster;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::Coordination;
use crate::access::{Routes, Who};
use crate::error::ApiError;

/// An open ledger's gaps are recorded when it rolls over, which it does once its writer has stopped
/// shunning the bookie that came back. This counts from the first request, since a writer may have
/// had an old address for the bookie until then: whoever knows of such a delay asks after it.
const ROLLOVER_TIME: Duration = Duration::from_secs(15);

const LOOK_EVERY: Duration = Duration::from_millis(500);

/// Long enough that a node with nothing to wait for says so to the first who asks.
const FIRST_ANSWER_TIME_MAX: Duration = Duration::from_millis(500);

/// What is still awaited, in words for anyone. `None` once nothing is.
type Awaited = Option<String>;

/// The work begins with the first request, and is done once, however many ask.
#[derive(Clone)]
pub(crate) struct CatchingUp {
    coordination: Option<Coordination>,
    /// If this node is a bookie.
    roster: Option<Roster>,
    awaited: Arc<OnceLock<watch::Receiver<Awaited>>>,
}

pub(crate) const PATH: &str = "/geminga/v1/caught-up";

pub(crate) fn routes() -> Routes<CatchingUp> {
    Routes::new().route(PATH, get(answer), Who::Anyone)
}

async fn answer(State(node): State<CatchingUp>) -> Result<&'static str, ApiError> {
    let begin = || {
        let (progress, awaited) = watch::channel(Some("a first look at the cluster".to_owned()));
        tokio::spawn(node.clone().follow(progress));
        awaited
    };
    let mut awaited = node.awaited.get_or_init(begin).clone();
    drop(timeout(FIRST_ANSWER_TIME_MAX, awaited.wait_for(Option::is_none)).await);
    let awaited = awaited.borrow().clone();
    awaited.map_or(Ok("OK"), |what| {
        let reason = format!("This node is waiting for {what}");
        Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason))
    })
}

impl CatchingUp {
    pub fn new(coordination: Option<Coordination>, roster: Option<Roster>) -> Self {
        Self {
            coordination,
            roster,
            awaited: Arc::default(),
        }
    }

    async fn follow(self, progress: watch::Sender<Awaited>) {
        let awaiting = |what: &str| drop(progress.send_replace(Some(what.to_owned())));
        if let Some(group) = self.coordination.as_ref().filter(|it| it.member.is_some()) {
            while !group.is_whole().await {
                awaiting("every member of the coord role to vote and follow one leader");
                sleep(LOOK_EVERY).await;
            }
        }
        if let Some(roster) = &self.roster {
            while self.await_repair(roster, &awaiting).await.is_err() {
                awaiting("the metadata store");
                sleep(LOOK_EVERY).await;
            }
        }
        progress.send_replace(None);
    }

    async fn await_repair(
        &self,
        roster: &Roster,
        awaiting: &impl Fn(&str),
    ) -> Result<(), MetadataError> {
        let mut found = roster.shortfall().await?;
        if found.has_open_ledgers {
            awaiting("open ledgers to roll over");
            sleep(ROLLOVER_TIME).await;
            found = roster.shortfall().await?;
        }
        for (done, &ledger) in found.ledgers.iter().enumerate() {
            while roster.awaits_repair(ledger).await? {
                let left = found.ledgers.len() - done;
                awaiting(&format!(
                    "the repair of up to {left} ledgers, first of {ledger}"
                ));
                sleep(LOOK_EVERY).await;
            }
        }
        Ok(())
    }
}
