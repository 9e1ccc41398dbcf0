//! `geminga metadata status`: how far a restore has come, and what it has found.

use std::collections::BTreeMap;

use anyhow::Result;
use futures::TryStreamExt;
use geminga_bookie::LedgerId;
use geminga_coord::Metadata;
use geminga_ledger_client::restore::{Difference, Fate, Finding, Restore, Roll, Stage, Verdict};
use serde_json::{Value, json};

use crate::answer::{Answer, date, joined, size};

/// Each state of a ledger, with what it means for the operator.
type State = (&'static str, &'static str);

const UNKNOWN: State = (
    "unknown",
    "was made after the backup, and is in no topic. It is kept until `geminga metadata discard`, \
     and `geminga inspect messages` prints it",
);
const LONGER: State = (
    "longer",
    "has entries on these bookies that its topic may lack. Restore again with them running, or \
     print them with `geminga inspect messages`. Those copies are kept until you discard them",
);
const ABORTS_LOST: State = (
    "aborts lost",
    "said which of its topic's messages were aborted, and had been replaced. Those may be delivered",
);

fn state_of(Verdict { fate, owner, .. }: &Verdict) -> State {
    match fate {
        Fate::Dropped | Fate::Emptied if owner.ends_with("#transactions") => ABORTS_LOST,
        Fate::Emptied => (
            "emptied",
            "was open, and no bookie has any of it. It had been trimmed, replaced or offloaded, or \
             was never written. Its log goes on without it",
        ),
        Fate::Refilled => ("refilled", "was missing on some bookies; repair copies it"),
        Fate::Gathered => (
            "gathered",
            "had moved, or has lost bookies. It is read from all that have any of it",
        ),
        Fate::Unreachable => (
            "unreachable",
            "is only on bookies that have not reported, and cannot be read without one",
        ),
        Fate::Gone => ("gone", "had been deleted, and no topic needs its copy"),
        Fate::Dropped => (
            "dropped",
            "had been deleted, and its log goes on without it",
        ),
        Fate::Hole => (
            "hole",
            "had been deleted or offloaded, while earlier ones remain. Consumers stop there until \
             their subscription is reset to a later message",
        ),
    }
}

fn stage_of(stage: Stage) -> State {
    match stage {
        Stage::Loading => (
            "loading",
            "The backup is not wholly loaded. Let `geminga metadata restore` end, or run it again.",
        ),
        Stage::Reporting => (
            "reporting",
            "Nothing is served until every bookie has reported. Start them, or if some are gone \
             for good, run `geminga metadata proceed`.",
        ),
        Stage::Mending => (
            "mending",
            "A node is bringing the metadata into line with the bookies.",
        ),
        Stage::Suspended => (
            "suspended",
            "The cluster serves, but may have gone on after the backup, so nothing is deleted. \
             Check its policies and subscriptions, and then run `geminga metadata finish`.",
        ),
        Stage::Finished => ("finished", "Nothing more needs to be done."),
    }
}

pub(super) async fn describe(metadata: &Metadata) -> Result<Answer> {
    let Some((restore, _)) = Restore::fetch(metadata).await? else {
        let line = "This store has not been restored from a backup.";
        return Ok(Answer::new(&json!({ "stage": null })).line(line));
    };
    let (stage, advice) = stage_of(restore.stage);
    let bookies = match restore.stage {
        Stage::Loading | Stage::Finished => Vec::new(),
        _ => bookies(Roll::call(metadata).await?),
    };
    let ledgers = ledgers(metadata).await?;
    let meanings = BTreeMap::from_iter(ledgers.iter().map(|(state, _)| *state));
    let ledgers = Vec::from_iter(ledgers.into_iter().map(|(_, row)| row));
    let json = json!({
        "stage": stage,
        "takenMs": restore.origin.taken_ms,
        "restoredMs": restore.restored_ms,
        "unclosedLedgers": restore.unclosed,
        "bookies": bookies,
        "ledgers": ledgers,
    });
    let bookie_row = |it: &Value| ["id", "state", "address"].map(|name| it[name].clone());
    let ledger_row = |it: &Value| {
        let [ledger, state, log, entries] =
            ["ledger", "state", "log", "entries"].map(|name| it[name].clone());
        let (bytes, bookies) = (size(&it["bytes"]), joined(&it["bookies"]));
        [ledger, state, log, entries, bytes, bookies]
    };
    let columns = ["ledger", "state", "log", "entries", "size", "bookies"];
    let mut answer = Answer::new(&json)
        .fields([
            ("Stage", json!(stage)),
            ("Backup taken", date(&json["takenMs"])),
            ("Restored", date(&json["restoredMs"])),
            ("Unclosed ledgers", json!(restore.unclosed)),
        ])
        .table_if_any(
            ["bookie", "state", "address"],
            bookies.iter().map(bookie_row),
        )
        .table_if_any(columns, ledgers.iter().map(ledger_row));
    if !meanings.is_empty() {
        let explain = |(state, meaning): (&&str, &&str)| format!("{state}: {meaning}.");
        answer = answer.lines(meanings.iter().map(explain));
    }
    Ok(answer.line(advice))
}

fn bookies(roll: Roll) -> Vec<Value> {
    let awaited = (roll.awaited.into_iter()).map(|(id, address)| (id, "absent", Some(address)));
    let reported = roll.reported.into_iter().map(|id| (id, "reported", None));
    let late = roll.late.into_iter().map(|id| (id, "reported late", None));
    (awaited.chain(reported).chain(late))
        .map(|(id, state, address)| json!({"id": id.to_string(), "state": state, "address": address}))
        .collect()
}

/// First those whose messages are in no topic, and then those whose records were mended.
async fn ledgers(metadata: &Metadata) -> Result<Vec<(State, Value)>> {
    let mut strays = BTreeMap::<(LedgerId, State), Vec<Finding>>::new();
    let mut findings = Finding::all(metadata);
    while let Some(finding) = findings.try_next().await? {
        let state = match finding.difference {
            Difference::Unknown => UNKNOWN,
            Difference::Beyond => LONGER,
            _ => continue,
        };
        let copies = strays.entry((finding.ledger, state)).or_default();
        copies.push(finding);
    }
    let mut rows = Vec::new();
    for ((ledger, state), copies) in strays {
        let row = json!({
            "ledger": ledger.0,
            "state": state.0,
            "entries": copies.iter().map(|it| it.entries.end).max(),
            "bytes": copies.iter().map(|it| it.bytes).max(),
            "bookies": Vec::from_iter(copies.iter().map(|it| it.bookie.to_string())),
        });
        rows.push((state, row));
    }
    let mut verdicts = Verdict::all(metadata);
    while let Some(verdict) = verdicts.try_next().await? {
        let state = state_of(&verdict);
        let row = json!({"ledger": verdict.ledger.0, "state": state.0, "log": verdict.owner});
        rows.push((state, row));
    }
    Ok(rows)
}
