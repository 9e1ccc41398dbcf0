//! What a node sees of its cluster: the metadata store, the bookies, and ledgers that lack copies.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use geminga_bookie::{BookieId, Duty};
use geminga_ledger_client::{Roster, Standing};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::text::Kind::Gauge;
use super::text::{Family, Labels, Text, flag};
use crate::bookies::{STATES, state_of};

const STORE_PATIENCE: Duration = Duration::from_secs(2);

/// A census reads every ledger's record. A scrape waits this long for one, and then uses the last.
const CENSUS_PATIENCE: Duration = Duration::from_millis(250);

/// Each node then rests this many times as long for each bookie, so that a whole cluster keeps its
/// metadata store busy for about a twentieth of the time.
const REST_FACTOR: u32 = 20;
const REST_MIN: Duration = Duration::from_secs(1);
const REST_MAX: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
struct Census {
    began: Instant,
    ended: Instant,
    ledgers: u64,
    under_replicated: u64,
}

pub(super) struct Onlooker {
    roster: Roster,
    last: Option<Census>,
    running: Option<JoinHandle<Option<Census>>>,
}

pub(super) struct View {
    bookies: BTreeMap<BookieId, Standing>,
    /// `None` if the store did not answer.
    read_time: Option<Duration>,
    census: Option<Census>,
}

impl Onlooker {
    pub fn new(roster: Roster) -> Self {
        Self {
            roster,
            last: None,
            running: None,
        }
    }

    pub async fn look(&mut self) -> View {
        let (bookies, began) = (self.roster.standings(), Instant::now());
        // No key has this name, and the answer is as linearizable as any.
        let read = timeout(STORE_PATIENCE, self.roster.metadata.get("/probe")).await;
        let read_time = matches!(read, Ok(Ok(_))).then(|| began.elapsed());
        if read_time.is_some() {
            self.follow_census(bookies.len() as u32).await;
        }
        View {
            bookies,
            read_time,
            census: self.last,
        }
    }

    async fn follow_census(&mut self, bookies: u32) {
        let is_due = self.last.is_none_or(|last| {
            let rest = (last.ended - last.began) * REST_FACTOR * bookies;
            last.ended.elapsed() >= rest.clamp(REST_MIN, REST_MAX)
        });
        if is_due && self.running.is_none() {
            self.running = Some(tokio::spawn(take_census(self.roster.clone())));
        }
        if let Some(running) = &mut self.running
            && let Ok(ended) = timeout(CENSUS_PATIENCE, running).await
        {
            (self.last, self.running) = (ended.ok().flatten().or(self.last), None);
        }
    }
}

async fn take_census(roster: Roster) -> Option<Census> {
    let began = Instant::now();
    let census = roster.census().await.ok()?;
    Some(Census {
        began,
        ended: Instant::now(),
        ledgers: census.ledgers,
        under_replicated: census.under_replicated,
    })
}

#[rustfmt::skip]
const CENSUS: &[Family<Census>] = &[
    ("geminga_ledgers", Gauge, "Ledgers in the whole cluster.", |it| it.ledgers as f64),
    ("geminga_under_replicated_ledgers", Gauge, "Ledgers with a bookie that is down, lost or in limbo, or may lack entries.", |it| it.under_replicated as f64),
    ("geminga_ledger_census_age_seconds", Gauge, "Since this node began to count the ledgers.", |it| it.began.elapsed().as_secs_f64()),
];

impl View {
    /// Whether an operator has made the bookie read-only, or is removing it.
    pub fn has_withdrawn(&self, bookie: BookieId) -> bool {
        (self.bookies.get(&bookie)).is_some_and(|it| it.duty != Duty::Serving)
    }

    pub fn write(&self, text: &mut Text, cluster: &Labels) {
        let help = "Whether the metadata store answered a read during this scrape.";
        text.family("geminga_metadata_up", Gauge, help);
        text.sample(cluster, flag(self.read_time.is_some()));
        if let Some(time) = self.read_time {
            let help = "How long that read took.";
            text.family("geminga_metadata_read_seconds", Gauge, help);
            text.sample(cluster, time.as_secs_f64());
        }
        text.family("geminga_bookies", Gauge, "The cluster's bookies, by state.");
        for state in STATES {
            let bookies = self.bookies.values().filter(|it| state_of(it) == state);
            text.sample(&cluster.with("state", state), bookies.count() as f64);
        }
        if let Some(census) = &self.census {
            text.singles(CENSUS, cluster, census);
        }
    }
}
