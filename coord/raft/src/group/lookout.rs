//! Who is at which address.
//!
//! A task for each address keeps a connection open and asks on it again and again. So a node that
//! dies is noticed at once, and one that was emptied or has moved is known for what it is.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures::future::select;
use geminga_coord::served::MemberId;
use geminga_shard::spawn;
use geminga_shard::sync::Stop;
use geminga_shard::time::{self, Instant};

use super::timing::{GLANCE, HEARTBEAT};
use super::{MEMBERS_MAX, News};
use crate::network::{Caller, Link, Standing};

/// A dying process may close its connections a moment before its port, so after a first failure the
/// pause starts here, and doubles.
const PAUSE_MIN: Duration = Duration::from_millis(5);

/// Longer than a caller can spend on a dial and an answer that both fail.
const CALLER_MEMORY: Duration = Duration::from_secs(15);

#[derive(Clone, Debug)]
pub(super) struct Sighting {
    pub(super) found: Result<Standing, Miss>,
    pub(super) asked_at: Instant,
    /// Since when the same member, or nobody, has been found.
    pub(super) since: Instant,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Miss {
    pub(super) is_port_closed: bool,
    pub(super) reason: String,
}

impl Sighting {
    pub(super) fn member(&self) -> Option<MemberId> {
        self.found.as_ref().ok().map(|standing| standing.member)
    }
}

struct Post {
    address: String,
    expected: Option<MemberId>,
    sighting: Option<Sighting>,
    stop: Stop,
}

pub(super) struct Lookout {
    caller: Rc<Caller>,
    news: Rc<News>,
    /// In order of preference.
    posts: RefCell<Vec<Post>>,
    /// The addresses that callers gave as their own, and when.
    callers: RefCell<BTreeMap<String, Instant>>,
    pub(super) is_brisk: Cell<bool>,
}

impl Lookout {
    pub(super) fn new(caller: Rc<Caller>, news: Rc<News>) -> Rc<Lookout> {
        Rc::new(Lookout {
            caller,
            news,
            posts: RefCell::default(),
            callers: RefCell::default(),
            is_brisk: Cell::new(true),
        })
    }

    /// Each address comes with the member that the log has there. Of repeats the first counts.
    pub(super) fn watch_only(self: &Rc<Self>, addresses: Vec<(String, Option<MemberId>)>) {
        let (mut old, mut posts) = (self.posts.take(), Vec::<Post>::new());
        for (address, expected) in addresses {
            if posts.iter().any(|post| post.address == address) {
                continue;
            }
            let post = match old.iter().position(|post| post.address == address) {
                Some(index) => old.swap_remove(index),
                None => self.open(address),
            };
            posts.push(Post { expected, ..post });
        }
        old.iter().for_each(|post| post.stop.stop());
        self.posts.replace(posts);
    }

    pub(super) fn sighting(&self, address: &str) -> Option<Sighting> {
        let posts = self.posts.borrow();
        let post = posts.iter().find(|post| post.address == address)?;
        post.sighting.clone()
    }

    pub(super) fn member_at(&self, address: &str) -> Option<MemberId> {
        let posts = self.posts.borrow();
        let post = posts.iter().find(|post| post.address == address)?;
        post.sighting.as_ref()?.member()
    }

    /// Where `member` answers, which is `recorded` unless it is found elsewhere and not there.
    pub(super) fn locate(&self, member: MemberId, recorded: &str) -> String {
        let posts = self.posts.borrow();
        let has_it =
            |post: &&Post| post.sighting.as_ref().and_then(Sighting::member) == Some(member);
        let found = posts
            .iter()
            .filter(has_it)
            .map(|post| post.address.as_str());
        let best = found.min_by_key(|&address| address != recorded);
        best.unwrap_or(recorded).to_owned()
    }

    /// The newest committed membership that a node of this group has told of, and its index.
    pub(super) fn newest_seats(&self) -> Option<(u64, BTreeMap<MemberId, String>)> {
        let (posts, group) = (self.posts.borrow(), self.caller.group()?);
        let sightings = posts.iter().filter_map(|post| post.sighting.as_ref());
        let newest = sightings
            .filter_map(|sighting| sighting.found.as_ref().ok())
            .filter(|standing| standing.group == Some(group) && !standing.seats.is_empty())
            .max_by_key(|standing| standing.seats_index)?;
        Some((newest.seats_index, newest.seats.clone()))
    }

    pub(super) fn note_caller(&self, address: &str) {
        let mut callers = self.callers.borrow_mut();
        if let Some(at) = callers.get_mut(address) {
            *at = time::now();
        } else if callers.len() < 2 * MEMBERS_MAX {
            callers.insert(address.to_owned(), time::now());
            self.news.announce();
        }
    }

    /// A node in no group forgets none, as its group may only be down for a while.
    pub(super) fn callers(&self) -> Vec<String> {
        let mut callers = self.callers.borrow_mut();
        if self.caller.group().is_some() {
            callers.retain(|_, at| at.elapsed() < CALLER_MEMORY);
        }
        callers.keys().cloned().collect()
    }

    fn open(self: &Rc<Self>, address: String) -> Post {
        let post = Post {
            address: address.clone(),
            expected: None,
            sighting: None,
            stop: Stop::new(),
        };
        let (lookout, stop) = (self.clone(), post.stop.clone());
        spawn(async move {
            select(stop.wait(), pin!(lookout.keep_asking(&address))).await;
        });
        post
    }

    async fn keep_asking(&self, address: &str) {
        let (mut link, mut pause) = (Link::new(self.caller.clone()), PAUSE_MIN);
        loop {
            let asked_at = time::now();
            let found = link.ask_who(address, self.expected_at(address)).await;
            let found = found.map_err(|broken| Miss {
                is_port_closed: broken.is_port_closed(),
                reason: broken.to_string(),
            });
            let period = match self.is_brisk.get() {
                true => HEARTBEAT,
                false => GLANCE,
            };
            let wait = match found {
                Ok(_) => period,
                Err(_) => pause.min(period),
            };
            pause = match found {
                Ok(_) => PAUSE_MIN,
                Err(_) => 2 * wait,
            };
            self.record(address, asked_at, found);
            let _ = time::timeout(wait, link.closed()).await;
        }
    }

    fn expected_at(&self, address: &str) -> Option<MemberId> {
        let posts = self.posts.borrow();
        posts.iter().find(|post| post.address == address)?.expected
    }

    fn record(&self, address: &str, asked_at: Instant, found: Result<Standing, Miss>) {
        let mut posts = self.posts.borrow_mut();
        let Some(post) = posts.iter_mut().find(|post| post.address == address) else {
            return;
        };
        let mut sighting = Sighting {
            found,
            asked_at,
            since: asked_at,
        };
        let last = post.sighting.take();
        if let Some(last) = last.as_ref().filter(|it| it.member() == sighting.member()) {
            sighting.since = last.since;
        }
        // That something is still amiss is news too: some steps wait for a fresh sighting.
        let is_amiss = post.expected.is_some() && sighting.member() != post.expected;
        if is_amiss || last.is_none_or(|last| last.found != sighting.found) {
            self.news.announce();
        }
        post.sighting = Some(sighting);
    }
}
