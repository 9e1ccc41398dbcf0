//! openraft's own tests of a store.

use openraft::StorageError;
use openraft::testing::log::{ApplicationStoreBuilder, ApplicationSuite, StoreBuilder, Suite};
use tempfile::TempDir;

use super::*;
use crate::types::Types;

enum Builder {
    Files,
    Simulated,
}

impl StoreBuilder<Types, Log, Machine, Option<TempDir>> for Builder {
    async fn build(&self) -> Result<(Option<TempDir>, Log, Machine), StorageError<Types>> {
        let (dir, storage) = match self {
            Self::Simulated => (None, fresh(SMALL)),
            Self::Files => {
                let dir = tempfile::tempdir().unwrap();
                let file = StoreFile::open(dir.path().join("store")).unwrap();
                (Some(dir), Storage::start(file).unwrap())
            }
        };
        Ok((dir, storage.log(), storage.machine()))
    }
}

impl ApplicationStoreBuilder<Types, Log, Machine, Option<TempDir>> for Builder {
    type State = Vec<(String, u64)>;

    fn entries(&self) -> Vec<Entry> {
        let create = || Write::Commit(Txn::new().if_absent("/a").put("/a", Bytes::new()));
        let leased = Txn::new().put_leased("/b", Bytes::new(), LeaseId(3));
        let swap = Txn::new().if_revision("/a", Revision(1));
        vec![
            founding(),
            once(1, create()),
            once(2, create()),
            entry(1, 3, write(1, 0, create())),
            once(4, Write::Grant(lease(3))),
            once(5, Write::Commit(leased.clone())),
            once(6, Write::Revoke(LeaseId(3))),
            once(7, Write::Commit(leased)),
            once(8, Write::Commit(swap.put("/c", Bytes::new()))),
        ]
    }

    fn expected_responses(&self) -> Vec<Written> {
        let (at, no) = (|at| Written::Applied(Revision(at)), Written::Rejected);
        vec![at(0), at(1), no, at(1), at(4), at(5), at(6), no, at(8)]
    }

    fn expected_state(&self) -> Self::State {
        vec![("/a".to_owned(), 1), ("/c".to_owned(), 8)]
    }

    async fn read_state(&self, machine: &mut Machine) -> io::Result<Self::State> {
        let keys = contents(&machine.0).await.keys.into_iter();
        Ok(keys.map(|(key, row)| (key, row.revision.0)).collect())
    }
}

async fn run(builder: Builder) {
    ApplicationSuite::test_all(&builder).await.unwrap();
    Suite::test_all(builder).await.unwrap();
}

#[test]
fn openrafts_storage_suite_passes_on_real_files() {
    geminga_shard::block_on(Box::pin(run(Builder::Files))).unwrap();
}

#[test]
fn openrafts_storage_suite_passes_in_the_simulator() {
    geminga_shard::sim::run(1, Box::pin(run(Builder::Simulated)));
}
