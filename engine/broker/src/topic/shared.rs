//! What all the topics of a shard have in common.

use std::cell::Cell;

use futures::lock::Mutex;
use geminga_coord::Metadata;
use geminga_log::Logs;
use geminga_shard::{Budget, BufferPool};

use super::Intake;
use super::replication::Replicating;
use crate::quota::{Groups, Tenants};
use crate::remote::Remotes;
use crate::stats::Counters;
use crate::{BrokerError, BrokerHandle, Config, schema};

pub(crate) struct Shared {
    pub config: Config,
    pub handle: BrokerHandle,
    pub authorizes: bool,
    pub logs: Logs,
    pub metadata: Metadata,
    pub intake: Intake,
    pub pool: BufferPool,
    pub tenants: Tenants,
    pub groups: Groups,
    pub remotes: Remotes,
    pub counters: Counters,
    pub replicating: Replicating,
    pub created_while_full: Cell<u32>,
    /// For the indexes of delayed messages.
    pub delay_memory: Budget,
    /// For telling what producers send again in transactions.
    pub repeat_memory: Budget,
    /// One compaction at a time bounds their memory.
    pub compaction_turn: Mutex<()>,
}

/// The metadata store lives off the reserve while the disk is full. But a backlog must not be kept
/// from the consumer that would drain it, so a few small records may still be created.
const CREATED_WHILE_FULL_MAX: u32 = 1000;

impl Shared {
    pub(super) fn schemas(&self) -> schema::Registry {
        schema::Registry::new(self.metadata.clone(), self.logs.floor())
    }

    /// Call it before creating a subscription or a partition's log.
    pub(super) fn claim_record(&self) -> Result<(), BrokerError> {
        let created = match self.logs.is_full() {
            true => self.created_while_full.get() + 1,
            false => 0,
        };
        if created > CREATED_WHILE_FULL_MAX {
            return Err(BrokerError::DiskFull);
        }
        self.created_while_full.set(created);
        Ok(())
    }
}
