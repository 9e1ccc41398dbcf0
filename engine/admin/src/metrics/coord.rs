//! The member of the `coord` role's group in this process, as it sees itself.

use geminga_coord::served::State;

use super::text::Kind::{Counter, Gauge, Histogram};
use super::text::{Family, Labels, Text, flag};
use crate::coord::Vitals;

#[rustfmt::skip]
const FAMILIES: &[Family<Vitals>] = &[
    ("geminga_coord_is_leader", Gauge, "Whether this member leads the group.", |it| flag(it.report.state == State::Leader)),
    ("geminga_coord_has_leader", Gauge, "Whether this member knows of a leader.", |it| flag(it.report.leader.is_some())),
    ("geminga_coord_is_voter", Gauge, "Whether this member votes.", |it| flag(it.is_voter())),
    ("geminga_coord_voters", Gauge, "The members that vote, whether or not they run.", |it| it.report.members.iter().filter(|it| it.is_voter).count() as f64),
    ("geminga_coord_term", Gauge, "Raft's term.", |it| it.report.term as f64),
    ("geminga_coord_elections_total", Counter, "Elections in which this member was a candidate.", |it| it.elections as f64),
    ("geminga_coord_leader_changes_total", Counter, "New leaders that this member has seen.", |it| it.leader_changes as f64),
    ("geminga_coord_applied_index", Gauge, "The last entry of the log that this member has applied.", |it| it.report.applied as f64),
    ("geminga_coord_size_bytes", Gauge, "This member's copy of the store, with its log.", |it| it.report.size_bytes as f64),
];

pub(super) fn write(text: &mut Text, cluster: &Labels, vitals: &Vitals) {
    text.singles(FAMILIES, cluster, vitals);
    let help = "From the leader's taking a write until a majority has synced it and it is applied.";
    text.family("geminga_coord_commit_seconds", Histogram, help);
    text.durations(cluster, &vitals.commit_times);

    let report = &vitals.report;
    if report.state == State::Leader {
        let help = "Committed entries that a member is not known to have.";
        text.family("geminga_coord_member_lag_entries", Gauge, help);
        for member in &report.members {
            let labels = cluster.with("member", &member.id.to_string());
            let lag = report.committed.saturating_sub(member.matched.unwrap_or(0));
            text.sample(&labels.with("address", &member.address), lag as f64);
        }
    }
}
