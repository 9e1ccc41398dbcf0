//! The bookies of a cluster. Each has a registration, which outlives its process and says what an
//! operator wants of it, and while it runs an advert, under its lease.

mod advert;
mod operator;
mod peers;

use std::collections::BTreeMap;
use std::pin::pin;

use futures::future::{join, select};
use geminga_bookie::{BookieId, Duty, Registration};
use geminga_coord::{Metadata, MetadataError, Mirror, RecordError, Txn, Versioned};
use geminga_shard::sync::Stop;

pub use self::advert::{Advert, Announcer};
pub use self::operator::{Census, Holding, OrderError, Shortfall};
use crate::{BookieInfo, Status};

/// One process's view of them, for any thread. It may be stale: safety never rests on it.
#[derive(Clone)]
pub struct Roster {
    pub metadata: Metadata,
    registrations: Mirror<(BookieId, Registration)>,
    adverts: Mirror<Advert>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Standing {
    pub duty: Duty,
    /// Where it last ran. Empty if it never has.
    pub address: String,
    /// `None` while it is down.
    pub advert: Option<Advert>,
}

impl Standing {
    pub fn status(&self) -> Status {
        match &self.advert {
            None | Some(Advert { in_limbo: true, .. }) => Status::Down,
            Some(advert) if advert.is_full || self.duty != Duty::Serving => Status::ReadOnly,
            Some(_) => Status::Writable,
        }
    }
}

/// Those that an ensemble may name.
pub(crate) fn placeable(standings: &BTreeMap<BookieId, Standing>) -> Vec<BookieInfo> {
    let info = |(&id, standing): (&BookieId, &Standing)| {
        let advert = standing.advert.clone().unwrap_or_default();
        BookieInfo {
            id,
            status: standing.status(),
            rack: advert.rack,
            free_bytes: advert.free_bytes,
            is_full: advert.is_full,
        }
    };
    standings
        .iter()
        .filter(|(_, it)| it.duty != Duty::Lost)
        .map(info)
        .collect()
}

fn decode_registration(
    key: &str,
    row: &Versioned,
) -> Result<(BookieId, Registration), RecordError> {
    let bookie = Registration::bookie_in(key)
        .ok_or_else(|| RecordError::damaged(key, "it names no bookie"))?;
    Ok((bookie, Registration::decode(key, &row.value)?))
}

impl Roster {
    pub fn new(metadata: Metadata) -> Self {
        Self {
            registrations: Mirror::new(metadata.clone(), Registration::PREFIX, decode_registration),
            adverts: Mirror::new(metadata.clone(), advert::PREFIX, Advert::decode),
            metadata,
        }
    }

    /// Keeps the view current until `stop`. It runs beside the session, apart from the data path.
    pub async fn follow(self, stop: Stop) {
        join(self.registrations.run(stop.clone()), self.adverts.run(stop)).await;
    }

    pub async fn loaded(&self) {
        join(self.registrations.changed(0), self.adverts.changed(0)).await;
    }

    pub fn standings(&self) -> BTreeMap<BookieId, Standing> {
        let adverts = self.adverts.snapshot();
        let standing = |(bookie, Registration { duty, address, .. }): (BookieId, Registration)| {
            let advert = adverts.get(&Advert::key(bookie)).cloned();
            (
                bookie,
                Standing {
                    duty,
                    address,
                    advert,
                },
            )
        };
        self.registrations
            .snapshot()
            .values()
            .cloned()
            .map(standing)
            .collect()
    }

    /// Resolves at the first change after this call.
    fn next_change(&self) -> impl Future<Output = ()> {
        let seen = (self.registrations.version(), self.adverts.version());
        async move {
            select(
                pin!(self.registrations.changed(seen.0)),
                pin!(self.adverts.changed(seen.1)),
            )
            .await;
        }
    }

    /// Changes a bookie's registration, and returns what it was. `None` if there is none.
    async fn amend(
        &self,
        bookie: BookieId,
        change: impl Fn(&mut Registration),
    ) -> Result<Option<Registration>, MetadataError> {
        let key = Registration::key(bookie);
        // Every lost race is another change's win, so this ends.
        while let Some((before, revision)) = Registration::fetch(&self.metadata, bookie).await? {
            let mut after = before.clone();
            change(&mut after);
            let txn = Txn::new()
                .if_revision(&key, revision)
                .put(&key, after.encode());
            if after == before || self.metadata.settle(txn).await?.is_some() {
                self.registrations.refresh(&key).await?;
                return Ok(Some(before));
            }
        }
        Ok(None)
    }

    /// Removes the registration of a bookie that no ledger names, unless it is running.
    pub(crate) async fn forget(&self, bookie: BookieId) -> Result<(), MetadataError> {
        let key = Registration::key(bookie);
        if let Some(stored) = self.metadata.get(&key).await? {
            let unchanged = Txn::new()
                .if_revision(&key, stored.revision)
                .if_absent(Advert::key(bookie));
            if self.metadata.settle(unchanged.delete(key)).await?.is_some() {
                tracing::info!(%bookie, "a bookie has left the cluster, and no ledger names it");
            }
        }
        Ok(())
    }
}
