//! Finding the members of a group, and which of them leads.
//!
//! All are asked at once and again and again, so one that is dead, frozen or out of date delays
//! nothing, and a new leader is found within one pause of its election.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::task::{Context, Poll};
use std::time::Duration;

use flatbuffers::FlatBufferBuilder;
use futures::channel::oneshot;
use futures::future::{LocalBoxFuture, join_all};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use geminga_netproto::peer::{Broken, Connection, Dialer, PeerError, Service};
use geminga_shard::mailbox::Receiver;
use geminga_shard::planted;
use geminga_shard::time::{self, Instant};

use super::client::Survey;
use super::messages::{Request, Response};
use super::replica::{GroupId, Report, State};
use super::{FRAME_BYTES_MAX, blame};
use crate::metadata::{FAILURE_PAUSE, REMOTE_TIME_OUT};

/// Between two questions to one member, until the search has outlasted any election.
const PAUSE: Duration = Duration::from_millis(40);

const SURVEY_TIME_MAX: Duration = Duration::from_secs(2);

/// Far more than a group has members, even with their former addresses.
const LEARNT_MAX: usize = 64;

/// Where the group may be found.
pub(super) struct Directory {
    given: Vec<String>,
    learnt: BTreeSet<String>,
    /// Set by the first leader that is followed.
    group: Option<GroupId>,
}

/// Why a node is of no use at present.
#[derive(Clone)]
struct Miss {
    reason: String,
    /// It will say the same until one side is changed.
    is_final: bool,
}

impl Miss {
    fn passing(reason: impl ToString) -> Self {
        Self {
            reason: reason.to_string(),
            is_final: false,
        }
    }
}

impl Directory {
    pub fn new(given: Vec<String>) -> Self {
        Self {
            given,
            learnt: BTreeSet::new(),
            group: None,
        }
    }

    /// Takes the leader's word for who the members are.
    pub fn follow(&mut self, leader: &Report) {
        self.group = self.group.or(leader.group);
        self.learnt.clear();
        self.learn(leader);
    }

    fn addresses(&self) -> BTreeSet<String> {
        self.given.iter().chain(&self.learnt).cloned().collect()
    }

    fn learn(&mut self, report: &Report) {
        let addresses = report.members.iter().map(|member| member.address.clone());
        self.learnt
            .extend(addresses.take(LEARNT_MAX - self.learnt.len()));
    }

    /// Learns from a member's report, unless it is of another group.
    fn hear(&mut self, report: &Report) -> Result<(), Miss> {
        if let (Some(own), Some(other)) = (self.group, report.group)
            && own != other
            && !planted("any_group_passes_for_ours")
        {
            return Err(Miss {
                reason: format!(
                    "it serves another store (group {other}) than this node has used (group {own}); \
                     if the cluster's store was replaced on purpose, restart this node"
                ),
                is_final: true,
            });
        }
        self.learn(report);
        Ok(())
    }
}

/// A node that has answered.
pub(super) struct Found {
    pub address: String,
    pub connection: Connection,
    pub report: Report,
}

type Asked = Result<(Connection, Report), Miss>;

async fn ask(dialer: &Dialer, address: &str, connection: Option<Connection>) -> Asked {
    let mut connection = match connection {
        Some(connection) => connection,
        None => (dialer.dial(address, Service::Coord).await).map_err(|error| Miss {
            is_final: matches!(error, PeerError::Refused { .. } | PeerError::Protocol(_)),
            reason: error.to_string(),
        })?,
    };
    connection.set_frame_bytes_max(FRAME_BYTES_MAX);
    connection.send(
        Request::Report.encode(0, &mut FlatBufferBuilder::new()),
        &[],
    );
    let exchange = async {
        connection.flush().await?;
        match Response::decode(&connection.receive().await?)? {
            (_, Response::Report(report)) => Ok(report),
            _ => Err(Broken::Unexpected),
        }
    };
    let report = time::timeout(REMOTE_TIME_OUT, exchange).await;
    let report = report
        .unwrap_or(Err(Broken::Silent))
        .map_err(Miss::passing)?;
    Ok((connection, report))
}

pub(super) struct Search<'a> {
    dialer: &'a Dialer,
    directory: &'a RefCell<Directory>,
    began: Instant,
    asking: FuturesUnordered<LocalBoxFuture<'a, (String, Asked)>>,
    /// The latest from every address that is being asked.
    misses: BTreeMap<String, Miss>,
}

impl<'a> Search<'a> {
    /// The member that was just `left`, for the reason given, is asked last: it may still think
    /// that it leads.
    pub fn new(
        dialer: &'a Dialer,
        directory: &'a RefCell<Directory>,
        left: Option<(String, String)>,
    ) -> Self {
        let mut search = Self {
            dialer,
            directory,
            began: time::now(),
            asking: FuturesUnordered::new(),
            misses: BTreeMap::new(),
        };
        if let Some((address, reason)) = left {
            search.ask_after(PAUSE, address, None, Miss::passing(reason));
        }
        search.ask_newcomers();
        search
    }

    /// Ready after each answer or failure, with the node if it leads in a term that `is_wanted`.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        is_wanted: impl Fn(u64) -> bool,
    ) -> Poll<Option<Found>> {
        let Poll::Ready(Some((address, asked))) = self.asking.poll_next_unpin(cx) else {
            return Poll::Pending;
        };
        let heard = asked.and_then(|(connection, report)| {
            self.directory.borrow_mut().hear(&report)?;
            Ok((connection, report))
        });
        let (connection, miss) = match heard {
            Ok((connection, report)) if report.state == State::Leader && is_wanted(report.term) => {
                return Poll::Ready(Some(Found {
                    address,
                    connection,
                    report,
                }));
            }
            Ok((connection, report)) => (Some(connection), Miss::passing(describe(&report))),
            Err(miss) => (None, miss),
        };
        let pause = match miss.is_final || self.began.elapsed() > REMOTE_TIME_OUT {
            true => FAILURE_PAUSE,
            false => PAUSE,
        };
        self.ask_after(pause, address, connection, miss);
        self.ask_newcomers();
        Poll::Ready(None)
    }

    /// Whether every node refuses this client.
    pub fn is_hopeless(&self) -> bool {
        self.misses.values().all(|miss| miss.is_final)
    }

    pub fn explain(&self) -> String {
        let misses = self.misses.iter();
        let reasons: Vec<_> = misses.map(|(at, miss)| blame(at, &miss.reason)).collect();
        reasons.join("; ")
    }

    fn ask_newcomers(&mut self) {
        let addresses = self.directory.borrow().addresses();
        for address in addresses {
            if !self.misses.contains_key(&address) {
                self.ask_after(Duration::ZERO, address, None, Miss::passing(Broken::Silent));
            }
        }
    }

    fn ask_after(
        &mut self,
        pause: Duration,
        address: String,
        connection: Option<Connection>,
        miss: Miss,
    ) {
        self.misses.insert(address.clone(), miss);
        let dialer = self.dialer;
        let asking = async move {
            time::sleep(pause).await;
            let asked = ask(dialer, &address, connection).await;
            (address, asked)
        };
        self.asking.push(asking.boxed_local());
    }
}

fn describe(report: &Report) -> String {
    let state = match (report.state, report.leader) {
        (State::Waiting, _) => "it is in no group yet",
        (State::Removed, _) => "it was removed from its group",
        (State::Leader, _) => "it says that it leads, but may have lost its quorum",
        (_, Some(_)) => "it is not the leader",
        (_, None) => "it knows of no leader",
    };
    match report.note.as_str() {
        "" => state.to_owned(),
        note => format!("{state} ({note})"),
    }
}

/// One survey at a time, for all who asked before it began.
pub(super) async fn answer_surveys(
    dialer: &Dialer,
    directory: &RefCell<Directory>,
    mut surveyors: Receiver<oneshot::Sender<Survey>>,
) {
    while let Some(first) = surveyors.recv().await {
        let others: Vec<_> = std::iter::from_fn(|| surveyors.try_recv()).collect();
        let mut survey = BTreeMap::<String, _>::new();
        // The second round is for the members of which the first has told.
        for _ in 0..2 {
            let mut addresses = directory.borrow().addresses();
            addresses.retain(|address| !survey.contains_key(address));
            let reports = addresses.into_iter().map(|address| async move {
                let asked = time::timeout(SURVEY_TIME_MAX, ask(dialer, &address, None)).await;
                let asked = asked.unwrap_or_else(|_| Err(Miss::passing(Broken::Silent)));
                let report =
                    asked.and_then(|(_, it)| directory.borrow_mut().hear(&it).map(|()| it));
                (address, report.map_err(|miss| miss.reason))
            });
            survey.extend(join_all(reports).await);
        }
        for surveyor in others.into_iter().chain([first]) {
            // It may no longer wait.
            let _ = surveyor.send(survey.clone().into_iter().collect());
        }
    }
}
