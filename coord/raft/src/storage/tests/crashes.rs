//! A member's file under power cuts, kills, failed syncs and a full disk.

use geminga_shard::random::below;
use geminga_shard::sim;
use openraft::LogIdOptionExt;

use super::model::Model;
use super::*;

const FAULTS_PER_SEED: usize = 8;

/// All that a member stores.
#[derive(Clone, Debug, Default, PartialEq)]
struct Image {
    standing: Standing,
    log: Vec<Bytes>,
    contents: Contents,
}

async fn image(storage: &Storage) -> Image {
    let entries = storage.log().try_get_log_entries(..).await.unwrap();
    let contents = contents(storage).await;
    Image {
        standing: storage.standing.borrow().clone(),
        log: entries.iter().map(encode_entry).collect(),
        contents,
    }
}

/// Does to a store what openraft would, and notes what it should hold after each job.
struct Driver {
    /// The log that commits, and the state after each of its entries.
    history: Vec<(Entry, Contents)>,
    model: Model,
    /// A member that has applied all of it.
    leader: Storage,
    /// From the last job that was confirmed as durable.
    images: Vec<Image>,
}

impl Driver {
    fn expect(&mut self, change: impl FnOnce(&mut Image)) {
        let mut next = self.images.last().unwrap().clone();
        change(&mut next);
        self.images.push(next);
    }

    fn confirmed(&mut self) {
        self.images.drain(..self.images.len() - 1);
    }

    async fn grow_to(&mut self, end: u64) {
        while (self.history.len() as u64) < end {
            let (entry, _) = self.model.step(1);
            self.leader.apply(vec![entry.clone()]).await.unwrap();
            self.history.push((entry, self.model.contents.clone()));
        }
    }

    async fn step(&mut self, storage: &Storage) -> Result<(), Box<dyn std::error::Error>> {
        let (now, mut log) = (self.images.last().unwrap().clone(), storage.log());
        let first = now.standing.purged.next_index();
        let end = first + now.log.len() as u64;
        let applied = now.contents.applied.last_log_id.next_index();
        let is_stray = |entry: &Bytes| decode_entry(entry).unwrap().log_id.leader_id.term == 9;
        let entries = |history: &[(Entry, Contents)], from: u64, to: u64| -> Vec<Entry> {
            let entries = history[from as usize..to as usize].iter();
            entries.map(|(entry, _)| entry.clone()).collect()
        };
        if now.log.last().is_some_and(is_stray) {
            self.expect(|image| drop(image.log.pop()));
            log.truncate_after(end.checked_sub(2).map(|last| log_id(1, last)))
                .await?;
            return Ok(());
        }
        match if applied > end { 0 } else { below(10) } {
            0 if applied > first => {
                let last = match applied > end {
                    true => applied - 1,
                    false => first + below(applied - first),
                };
                let last = self.history[last as usize].0.log_id;
                self.expect(|image| {
                    image
                        .log
                        .drain(..now.log.len().min((last.index + 1 - first) as usize));
                    image.standing.purged = Some(last);
                });
                log.purge(last).await?;
            }
            1 => {
                let term = now.standing.vote.map_or(1, |vote| vote.leader_id.term + 1);
                let vote = Vote::new(term, MemberId(below(3)));
                self.expect(|image| image.standing.vote = Some(vote));
                log.save_vote(&vote).await?;
                self.confirmed();
            }
            2 => {
                self.grow_to(end + 3).await;
                let contents = self.model.contents.clone();
                let snapshot = receive_all(storage, &pieces_of(&self.leader).await).await?;
                self.expect(|image| image.contents = contents);
                storage
                    .machine()
                    .install_snapshot(&snapshot.meta, snapshot.snapshot)
                    .await?;
                self.confirmed();
            }
            3..6 if applied < end => {
                let to = applied + 1 + below(end - applied);
                let contents = self.history[to as usize - 1].1.clone();
                self.expect(|image| image.contents = contents);
                storage.apply(entries(&self.history, applied, to)).await?;
            }
            choice => {
                let to = end + 1 + below(4);
                self.grow_to(to).await;
                let mut new = entries(&self.history, end, to);
                if choice == 9 {
                    new.push(entry(9, to, Command::Spend(Vec::new())));
                }
                self.expect(|image| image.log.extend(new.iter().map(encode_entry)));
                log.blocking_append(new).await?;
                self.confirmed();
            }
        }
        Ok(())
    }
}

/// Every opening must show the store as some job left it, and no earlier one than was confirmed or
/// seen by the opening before.
async fn run(ignores_syncs: bool) -> Result<(), String> {
    let file = SimulatedFile::default();
    let limits = Limits {
        piece_bytes: 4096,
        ..SMALL
    };
    let first = start(&file, limits);
    let mut driver = Driver {
        history: Vec::new(),
        model: Model::default(),
        leader: fresh(limits),
        images: vec![image(&first).await],
    };
    first.close().await;
    if ignores_syncs {
        file.ignore_syncs();
    }
    for round in 0..=FAULTS_PER_SEED {
        // A fault that is planned later strikes at a later job, and not while the file is opened.
        let early = (round < FAULTS_PER_SEED && below(4) == 0).then(|| file.plan_fault());
        let opened = match (StoreFile::simulated(&file), early) {
            (_, Some(fault)) => {
                file.recover(fault);
                continue;
            }
            (Err(error), None) => return Err(error.to_string()),
            (Ok(opened), None) => opened,
        };
        let storage = Storage::start(opened.with_limits(limits)).unwrap();
        let found = image(&storage).await;
        if !driver.images.contains(&found) {
            return Err(format!("something was lost before opening {round}"));
        }
        driver.images = vec![found];
        if round == FAULTS_PER_SEED {
            break;
        }
        for _ in 0..below(4) {
            driver.step(&storage).await.unwrap();
        }
        let fault = file.plan_fault();
        while driver.step(&storage).await.is_ok() {}
        assert!(file.has_failed(), "{}", storage.failed().await);
        storage.close().await;
        file.recover(fault);
    }
    Ok(())
}

#[test]
fn votes_entries_and_snapshots_that_were_confirmed_survive_every_fault() {
    for seed in sim::seeds(20) {
        sim::run(seed, async { run(false).await.unwrap() });
    }
}

#[test]
fn a_disk_that_ignores_syncs_is_caught() {
    assert!((0..10).any(|seed| sim::run(seed, async { run(true).await.is_err() })));
}
