//! The leader's part in leases: it answers renewals, and ends the leases that get none.

use std::time::Duration;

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
        // It counts from its arrival, however long the quorum takes.
        if let Some((lease, _)) = self.storage.lease(id)
            && let Some(terms) = &mut *self.terms.borrow_mut()
        {
            terms.renew(lease, time::now());
        }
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

    pub(super) async fn keep_leases(&self) {
        loop {
            if self.look(|metrics| metrics.state != ServerState::Leader) {
                self.news.next(GLANCE).await;
                continue;
            }
            if self.leases_need_work() {
                // What fails is due again, or the next leader's.
                let _ = self.settle_leases().await;
            }
            time::sleep(HEARTBEAT).await;
        }
    }

    /// A leader without a quorum answers no renewal, so that time is not observed, and is excused.
    fn leases_need_work(&self) -> bool {
        let (reign, confirmed_at) = self.look(|it| (it.current_term, self.confirmed_at(it)));
        let mut terms = self.terms.borrow_mut();
        let Some(terms) = terms.as_mut().filter(|terms| terms.reign == reign) else {
            return true;
        };
        if confirmed_at.elapsed() > 4 * HEARTBEAT {
            return false;
        }
        terms.observe(&self.storage.leases(), time::now());
        terms.has_work(time::now())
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
