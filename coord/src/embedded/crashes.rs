//! The store's file under power cuts, kills, failed syncs and a full disk.

use std::collections::BTreeMap;

use bytes::Bytes;
use geminga_shard::{random, sim};

use super::database::{Change, Database};
use super::file::Kind;
use crate::{SimulatedFile, Txn};

const FAULTS_PER_SEED: usize = 10;

type Keys = BTreeMap<String, Bytes>;

/// A random transaction, and the keys as it leaves them.
fn change(keys: &Keys) -> (Txn, Keys) {
    let (mut txn, mut after) = (Txn::new(), keys.clone());
    let first = random::below(60);
    for number in first..=first + random::below(5) {
        let key = format!("/{number}");
        if random::below(4) == 0 {
            after.remove(&key);
            txn = txn.delete(key);
        } else {
            let repeats = 1 << random::below(11);
            let value = Bytes::from(random::u64().to_le_bytes().repeat(repeats));
            after.insert(key.clone(), value.clone());
            txn = txn.put(key, value);
        }
    }
    (txn, after)
}

/// Every opening must show the last commit that was confirmed or seen, or the one that failed.
fn run(ignores_syncs: bool) -> Result<(), String> {
    let file = SimulatedFile::default();
    let created = redb::Builder::new().create_with_backend(file.open());
    let filled = Kind::Standalone.initialise(&created.unwrap(), &|_| Ok(()));
    filled.unwrap();
    if ignores_syncs {
        file.ignore_syncs();
    }

    let (mut known, mut attempted) = (Keys::new(), None);
    for round in 0..=FAULTS_PER_SEED {
        let fault = (round < FAULTS_PER_SEED).then(|| file.plan_fault());
        let open = |builder: &redb::Builder| builder.create_with_backend(file.open());
        match Kind::Standalone.load(file.bytes(), open) {
            Err(error) if !file.has_failed() => return Err(format!("it does not open: {error}")),
            Err(_) => {}
            Ok(opened) => {
                let mut database = Database::new(opened).map_err(|error| error.to_string())?;
                let rows = database
                    .list("/", "/", usize::MAX)
                    .map_err(|error| error.to_string())?;
                let found: Keys = rows
                    .into_iter()
                    .map(|(key, row)| (key, row.value))
                    .collect();
                if found != known && Some(&found) != attempted.as_ref() {
                    return Err(format!("a commit was lost before opening {round}"));
                }
                (known, attempted) = (found, None);
                while round < FAULTS_PER_SEED && attempted.is_none() {
                    let (txn, after) = change(&known);
                    match database.commit([&Change::Txn(txn)], &mut |_| {}) {
                        Ok(_) => known = after,
                        Err(error) if !file.has_failed() => return Err(error.to_string()),
                        Err(_) => attempted = Some(after),
                    }
                }
            }
        }
        if let Some(fault) = fault {
            file.recover(fault);
        }
    }
    Ok(())
}

#[test]
fn a_confirmed_commit_survives_every_fault() {
    for seed in sim::seeds(50) {
        sim::run(seed, async { run(false).unwrap() });
    }
}

#[test]
fn a_disk_that_ignores_syncs_is_caught() {
    assert!((0..10).any(|seed| sim::run(seed, async { run(true).is_err() })));
}
