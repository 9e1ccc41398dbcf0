//! What an operator asks about bookies and ledgers, and orders of them.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use geminga_bookie::{BookieId, Duty, LedgerId};
use geminga_coord::MetadataError;

use super::{Advert, Roster, Standing};
use crate::{LedgerRecord, Quorum, State, Status, waiver};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holding {
    /// The ledgers that name the bookie.
    pub ledgers: u64,
    /// Those of which it may lack entries.
    pub incomplete: u64,
}

#[derive(Debug, Default)]
pub struct Census {
    pub bookies: BTreeMap<BookieId, (Standing, Holding)>,
    pub ledgers: u64,
    /// The ledgers with a member that is down, lost or in limbo, or may lack entries, and those
    /// whose record cannot be read.
    pub under_replicated: u64,
}

#[derive(Debug, Default)]
pub struct Shortfall {
    /// The under-replicated ledgers whose records can be read, and that have a member left.
    pub ledgers: Vec<LedgerId>,
    /// These may have gaps that their records do not show yet.
    pub has_open_ledgers: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum OrderError {
    #[error("No bookie has the id or address {0:?}")]
    Unknown(String),
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Metadata(#[from] MetadataError),
}

fn lacks_a_copy(record: &LedgerRecord, standings: &BTreeMap<BookieId, Standing>) -> bool {
    let serves = |it: &Standing| it.status() != Status::Down && it.duty != Duty::Lost;
    let is_there = |bookie| standings.get(&bookie).is_some_and(serves);
    !record.doubtful().is_empty() || !record.bookies().into_iter().all(is_there)
}

/// With every member lost there is nothing to copy from, and nothing that a restart could take away.
fn awaits_repair(record: &LedgerRecord, standings: &BTreeMap<BookieId, Standing>) -> bool {
    let is_left = |bookie| {
        standings
            .get(&bookie)
            .is_some_and(|it| it.duty != Duty::Lost)
    };
    lacks_a_copy(record, standings) && record.bookies().into_iter().any(is_left)
}

impl Roster {
    /// Reads every ledger's record.
    pub async fn census(&self) -> Result<Census, MetadataError> {
        let standings = self.standings();
        let mut census = Census {
            bookies: (standings.iter())
                .map(|(&id, it)| (id, (it.clone(), Holding::default())))
                .collect(),
            ..Census::default()
        };
        let mut pages = LedgerRecord::pages(&self.metadata);
        while let Some(page) = pages.try_next().await? {
            for row in page {
                census.ledgers += 1;
                let Some((_, record)) = row else {
                    census.under_replicated += 1;
                    continue;
                };
                let doubtful = record.doubtful();
                for bookie in record.bookies() {
                    if let Some((_, holding)) = census.bookies.get_mut(&bookie) {
                        holding.ledgers += 1;
                        holding.incomplete += u64::from(doubtful.contains(&bookie));
                    }
                }
                census.under_replicated += u64::from(lacks_a_copy(&record, &standings));
            }
        }
        Ok(census)
    }

    /// Reads every ledger's record.
    pub async fn shortfall(&self) -> Result<Shortfall, MetadataError> {
        let (standings, mut found) = (self.standings(), Shortfall::default());
        let mut pages = LedgerRecord::pages(&self.metadata);
        while let Some(page) = pages.try_next().await? {
            for (ledger, record) in page.into_iter().flatten() {
                found.has_open_ledgers |= !matches!(record.state, State::Closed(_));
                (found.ledgers).extend(awaits_repair(&record, &standings).then_some(ledger));
            }
        }
        Ok(found)
    }

    /// Whether it still belongs in a [`Shortfall`].
    pub async fn awaits_repair(&self, ledger: LedgerId) -> Result<bool, MetadataError> {
        let found = LedgerRecord::fetch(&self.metadata, ledger).await?;
        Ok(found.is_some_and(|(record, _)| awaits_repair(&record, &self.standings())))
    }

    /// By its id, or by its address. There a lost bookie gives way to its successor.
    pub fn find(&self, name: &str) -> Result<BookieId, OrderError> {
        let mut named = self.standings();
        named.retain(|id, it| id.to_string() == name || !name.is_empty() && it.address == name);
        let best = named
            .into_iter()
            .min_by_key(|(_, it)| (it.duty == Duty::Lost, it.advert.is_none()));
        best.map(|(id, _)| id)
            .ok_or_else(|| OrderError::Unknown(name.to_owned()))
    }

    /// Either way it calls a decommissioning off.
    pub async fn set_read_only(&self, bookie: BookieId, read_only: bool) -> Result<(), OrderError> {
        let duty = if read_only {
            Duty::ReadOnly
        } else {
            Duty::Serving
        };
        self.order(bookie, duty).await
    }

    /// Has the other bookies take its ledgers over. If it is down, this declares its data lost.
    /// `quorum` is the cluster's default.
    pub async fn decommission(&self, bookie: BookieId, quorum: Quorum) -> Result<(), OrderError> {
        let is_up = self.adverts.refresh(&Advert::key(bookie)).await?.is_some();
        let mut others = self.standings();
        if others
            .remove(&bookie)
            .is_some_and(|it| it.duty == Duty::Lost)
        {
            return Ok(());
        }
        others.retain(|_, it| it.status() == Status::Writable);
        let refuse = |need: String| {
            let left = others.len();
            Err(OrderError::Refused(format!(
                "There is no spare for bookie {bookie}: {need}, and only {left} others are \
                 writable. Start another bookie first"
            )))
        };
        if others.len() < quorum.members() {
            return refuse(format!("new ledgers need {} bookies", quorum.members()));
        }
        let mut pages = LedgerRecord::pages(&self.metadata);
        while let Some(page) = pages.try_next().await? {
            for row in page {
                let Some((ledger, record)) = row else {
                    let why =
                        "A ledger's record cannot be read, and may name this bookie; see the log";
                    return Err(OrderError::Refused(why.to_owned()));
                };
                let has_no_spare = |ensemble: &[BookieId]| {
                    ensemble.contains(&bookie) && others.keys().all(|it| ensemble.contains(it))
                };
                if record.fragments.iter().any(|it| has_no_spare(&it.ensemble)) {
                    let (owner, size) = (&record.owner, record.quorum.members());
                    return refuse(format!("ledger {ledger} of {owner} needs {size} bookies"));
                }
            }
        }
        self.order(bookie, if is_up { Duty::Leaving } else { Duty::Lost })
            .await
    }

    /// Lets the next recovery of a ledger close it on whatever answers it gets.
    pub async fn force_close(&self, ledger: LedgerId) -> Result<(), OrderError> {
        loop {
            let found = LedgerRecord::fetch(&self.metadata, ledger).await?;
            let Some((_, revision)) = found.filter(|(it, _)| it.state == State::InRecovery) else {
                return Err(OrderError::Refused(format!(
                    "Ledger {ledger} is not waiting to be recovered"
                )));
            };
            if self
                .metadata
                .settle(waiver::grant(ledger, revision))
                .await?
                .is_some()
            {
                tracing::warn!(%ledger, "an operator has allowed a ledger to close with entries missing");
                return Ok(());
            }
        }
    }

    async fn order(&self, bookie: BookieId, duty: Duty) -> Result<(), OrderError> {
        let before = self.amend(bookie, |it| {
            if it.duty != Duty::Lost {
                it.duty = duty;
            }
        });
        match before.await?.map(|it| it.duty) {
            None => Err(OrderError::Unknown(bookie.to_string())),
            Some(Duty::Lost) if duty != Duty::Lost => Err(OrderError::Refused(format!(
                "Bookie {bookie} has been declared lost. If it still has its data, start it first"
            ))),
            Some(_) => {
                tracing::info!(%bookie, ?duty, "an operator has changed a bookie's duty");
                Ok(())
            }
        }
    }
}
