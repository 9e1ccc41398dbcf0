//! The leader's part in leases: it answers renewals, and ends the leases that get none.

use std::time::Duration;

use futures::future::join;
use geminga_coord::LeaseId;
use geminga_coord::served::{Declined, Written};
use geminga_shard::time;
use openraft::ServerState;

use super::Core;
use super::terms::{Renewal, Terms};
use super::timing::{GLANCE, HEARTBEAT};
use crate::types::Command;

/// In one entry of the log.
const LEASES_MAX: usize = 1024;

impl Core {
    pub(super) async fn renew_lease(&self, id: LeaseId) -> Result<bool, Declined> {
        // It counts from its arrival, however long the quorum or the disk takes.
        let _waiting = self.storage.lease(id).and_then(|(lease, _)| {
            let mut terms = self.terms.borrow_mut();
            Some(terms.as_mut()?.await_renewal(lease, time::now()))
        });
        let reign = self.confirm_lead().await?;
        let Some((lease, _)) = self.storage.lease(id) else {
            return Ok(false);
        };
        match self.terms_of(reign, |terms| terms.renew(lease, time::now()))? {
            Renewal::Nothing => Ok(true),
            Renewal::Cancel(notes) => {
                let cancel = Command::Spend(vec![(id, Duration::ZERO)]);
                self.propose(cancel).await?;
                self.terms_of(reign, |terms| terms.cancelled(id, notes))?;
                Ok(self.storage.lease(id).is_some())
            }
            Renewal::End => self.expire(reign, vec![id]).await.map(|()| false),
        }
    }

    /// The clock is kept apart from the writes, or waiting for a slow disk would pass for an outage.
    pub(super) async fn keep_leases(&self) {
        let observing = async {
            loop {
                self.tick_as_leader().await;
                self.observe_leases();
            }
        };
        let settling = async {
            loop {
                self.tick_as_leader().await;
                if self.leases_need_work() {
                    // What fails is due again, or the next leader's.
                    let _ = self.settle_leases().await;
                }
            }
        };
        join(observing, settling).await;
    }

    async fn tick_as_leader(&self) {
        time::sleep(HEARTBEAT).await;
        while self.look(|metrics| metrics.state != ServerState::Leader) {
            self.news.next(GLANCE).await;
        }
    }

    /// A leader without a quorum answers no renewal, so that time is not observed, and is excused.
    fn observe_leases(&self) {
        let (reign, confirmed_at) = self.look(|it| (it.current_term, self.confirmed_at(it)));
        if let Some(terms) = &mut *self.terms.borrow_mut()
            && terms.reign == reign
            && confirmed_at.elapsed() <= 4 * HEARTBEAT
        {
            terms.observe(&self.storage.leases(), time::now());
        }
    }

    fn leases_need_work(&self) -> bool {
        let (reign, terms) = (self.look(|it| it.current_term), self.terms.borrow());
        let terms = terms.as_ref().filter(|terms| terms.reign == reign);
        terms.is_none_or(|terms| terms.has_work(time::now()))
    }

    async fn settle_leases(&self) -> Result<(), Declined> {
        let reign = self.confirm_lead().await?;
        let overdue = self.terms_of(reign, |terms| {
            terms.observe(&self.storage.leases(), time::now());
            terms.take_overdue(time::now(), LEASES_MAX)
        })?;
        if !overdue.is_empty() {
            let leases = overdue.len();
            self.expire(reign, overdue).await?;
            tracing::info!(leases, "ended the leases of nodes that have fallen silent");
            return Ok(());
        }
        // Nothing waits between taking these and proposing them, so a renewal's entry comes later.
        let notes = self.terms_of(reign, |terms| terms.take_notes(time::now(), LEASES_MAX))?;
        if !notes.is_empty() {
            self.propose(Command::Spend(notes)).await?;
        }
        Ok(())
    }

    async fn expire(&self, term: u64, leases: Vec<LeaseId>) -> Result<(), Declined> {
        match self.propose(Command::Expire { term, leases }).await? {
            Written::Applied(_) => Ok(()),
            Written::Rejected | Written::Forgotten => Err(Declined::NotLeader),
        }
    }

    /// Call it only once `reign` has been confirmed, when all earlier entries have been applied.
    fn terms_of<T>(&self, reign: u64, act: impl FnOnce(&mut Terms) -> T) -> Result<T, Declined> {
        let mut terms = self.terms.borrow_mut();
        terms.take_if(|terms| terms.reign < reign);
        let terms = terms.get_or_insert_with(|| {
            let outage = self.followed_at.get().map(|at| at.elapsed());
            Terms::inherit(reign, &self.storage.leases(), outage, time::now())
        });
        match terms.reign == reign {
            true => Ok(act(terms)),
            false => Err(Declined::NotLeader),
        }
    }
}
