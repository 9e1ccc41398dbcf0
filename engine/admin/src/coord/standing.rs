//! One account of the group, from what each member says of itself. Those may be silent, out of
//! date, emptied or of another group.

use std::fmt::Display;

use axum::http::StatusCode;
use geminga_coord::served::{GroupId, Member, MemberId, Report, State};
use serde::{Serialize, Serializer};

use crate::error::ApiError;

/// An address, and its report or why there was none.
type Answer = (String, Result<Report, String>);

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Standing {
    #[serde(serialize_with = "as_text")]
    group: Option<GroupId>,
    /// Only one that a majority follows.
    #[serde(serialize_with = "as_text")]
    leader: Option<MemberId>,
    leader_address: Option<String>,
    term: u64,
    has_quorum: bool,
    /// Every member votes, and follows the leader.
    pub healthy: bool,
    /// How many more voters may fail.
    can_lose: usize,
    /// Why there is no quorum.
    pub trouble: Option<String>,
    members: Vec<Row>,
}

/// A member, or a node at an address that was asked.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    #[serde(serialize_with = "as_text")]
    id: Option<MemberId>,
    address: String,
    member: bool,
    voter: bool,
    state: &'static str,
    term: Option<u64>,
    applied: Option<u64>,
    /// Entries that the leader has committed, and this member lacks or has yet to apply.
    lag: Option<u64>,
    size_bytes: Option<u64>,
    note: String,
}

/// An id is too long for a number in JSON.
fn as_text<S: Serializer>(id: &Option<impl Display>, out: S) -> Result<S::Ok, S::Error> {
    id.as_ref().map(ToString::to_string).serialize(out)
}

impl Standing {
    pub fn of(answers: &[Answer]) -> Self {
        let reports = || answers.iter().filter_map(|(_, it)| it.as_ref().ok());
        let count = |group: &GroupId| reports().filter(|it| it.group == Some(*group)).count();
        let group = reports().filter_map(|it| it.group).rev().max_by_key(count);
        let ours = || reports().filter(move |it| group.is_some() && it.group == group);
        let followers = |leader: &Report| {
            let follows = |it: &&Report| it.leader == Some(leader.id) && it.term == leader.term;
            let voters = leader.members.iter().filter(|it| it.is_voter);
            let following =
                voters.filter(|voter| ours().filter(follows).any(|it| it.id == voter.id));
            following.count()
        };
        let leader = ours()
            .filter(|it| it.state == State::Leader && followers(it) >= majority(&it.members))
            .max_by_key(|it| it.term);
        // A member that was left behind may have a high term, but not the longest log.
        let newest = leader.or_else(|| ours().max_by_key(|it| (it.committed, it.term)));
        let members = newest.map_or(&[][..], |it| &it.members);

        let row = |member| Row::of_member(member, answers, ours(), leader);
        let mut rows: Vec<_> = members.iter().map(row).collect();
        for (address, answer) in answers {
            let id = answer.as_ref().ok().map(|it| it.id);
            // `--metadata` may go on naming a former member for ever.
            let is_wanted = match id {
                Some(_) => rows.iter().all(|row| row.id != id),
                None => members.is_empty(),
            };
            rows.extend(is_wanted.then(|| Row::of_other(address, answer, group, leader)));
        }
        rows.sort_by(|a, b| a.address.cmp(&b.address));

        let own_row = |leader: &Report| members.iter().find(|it| it.id == leader.id);
        Self {
            group,
            leader: leader.map(|it| it.id),
            leader_address: leader.and_then(own_row).map(|it| it.address.clone()),
            term: newest.map_or(0, |it| it.term),
            has_quorum: leader.is_some(),
            healthy: leader.is_some_and(|it| followers(it) == members.len()),
            can_lose: leader.map_or(0, |it| followers(it) - majority(members)),
            trouble: leader.is_none().then(|| trouble(&rows, members)),
            members: rows,
        }
    }

    /// Whether most voters answer, with or without a leader.
    pub fn could_elect(&self) -> bool {
        let (answering, all) = count_voters(&self.members);
        2 * answering > all
    }

    /// The member that has this id or address, and its address.
    pub fn find(&self, name: &str) -> Result<(MemberId, &str), ApiError> {
        let members = self.members.iter().filter(|row| row.member);
        let named: Vec<_> = members
            .filter_map(|row| Some((row.id?, row.address.as_str())))
            .filter(|(id, address)| {
                id.to_string().eq_ignore_ascii_case(name) || address.eq_ignore_ascii_case(name)
            })
            .collect();
        match named[..] {
            [only] => Ok(only),
            [] => Err(ApiError::new(
                StatusCode::NOT_FOUND,
                format!(
                    "No member has the id or address {name:?}; `geminga admin coord status` lists them"
                ),
            )),
            [(one, _), (other, _), ..] => Err(ApiError::new(
                StatusCode::CONFLICT,
                format!("Both {one} and {other} have the address {name}; name one by its id"),
            )),
        }
    }
}

fn majority(members: &[Member]) -> usize {
    members.iter().filter(|it| it.is_voter).count() / 2 + 1
}

/// Those that answer, and all.
fn count_voters(rows: &[Row]) -> (usize, usize) {
    let voters = rows.iter().filter(|row| row.voter);
    let answering = voters.clone().filter(|row| row.term.is_some());
    (answering.count(), voters.count())
}

fn trouble(rows: &[Row], members: &[Member]) -> String {
    if rows.iter().all(|row| row.term.is_none()) {
        return "No node with the coord role answers.".to_owned();
    }
    if members.is_empty() {
        return "No node that answers is in a group. A new one forms once every address in \
                --metadata answers."
            .to_owned();
    }
    let ((answering, all), needed) = (count_voters(rows), majority(members));
    let advice = match answering < needed {
        true => "Start the others. If their disks are lost, restore a backup of the metadata.",
        false => "They have no leader yet. If that lasts, check that they can reach each other.",
    };
    format!("{answering} of {all} voters answer, and it takes {needed}. {advice}")
}

impl Row {
    /// `ours` are the reports from its group.
    fn of_member<'a>(
        member: &Member,
        answers: &[Answer],
        mut ours: impl Iterator<Item = &'a Report>,
        leader: Option<&Report>,
    ) -> Self {
        let behind = |index: Option<u64>| Some(leader?.committed.saturating_sub(index?));
        let listed = |row| Self {
            id: Some(member.id),
            address: member.address.clone(),
            member: true,
            voter: member.is_voter,
            ..row
        };
        let there = answers.iter().find(|(it, _)| *it == member.address);
        let there = there.map(|(_, answer)| answer.as_ref());
        // A new member is listed a moment before it knows its group.
        let own = (ours.find(|it| it.id == member.id))
            .or(there.and_then(Result::ok).filter(|it| it.id == member.id));
        if let Some(report) = own {
            return listed(Self {
                lag: behind(Some(report.applied)),
                ..Self::of_report(report)
            });
        }
        let (state, note) = match there {
            Some(Ok(other)) => ("replaced", format!("{} now has its address", other.id)),
            Some(Err(reason)) => ("down", reason.clone()),
            None => ("down", String::new()),
        };
        listed(Self {
            state,
            note,
            lag: behind(member.matched),
            ..Self::default()
        })
    }

    fn of_other(
        address: &str,
        answer: &Result<Report, String>,
        group: Option<GroupId>,
        leader: Option<&Report>,
    ) -> Self {
        let mut row = match answer {
            Ok(report) => Self::of_report(report),
            Err(reason) => Self {
                state: "down",
                note: reason.clone(),
                ..Self::default()
            },
        };
        address.clone_into(&mut row.address);
        match answer.as_ref().ok().and_then(|it| it.group) {
            Some(its) if Some(its) != group => {
                (row.state, row.note) = ("foreign", format!("it is in the group {its}"));
            }
            // It may never have heard of that.
            Some(_) if leader.is_some() => row.state = "removed",
            _ => {}
        }
        row
    }

    fn of_report(report: &Report) -> Self {
        Self {
            id: Some(report.id),
            state: match report.state {
                State::Waiting => "waiting",
                State::Learner => "learner",
                State::Follower => "follower",
                State::Candidate => "candidate",
                State::Leader => "leader",
                State::Removed => "removed",
            },
            term: Some(report.term),
            applied: Some(report.applied),
            size_bytes: Some(report.size_bytes),
            note: report.note.clone(),
            ..Self::default()
        }
    }
}
