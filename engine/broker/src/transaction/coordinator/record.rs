//! The entries of a coordinator's log. `records.fbs` explains the fields.

use std::sync::Arc;

use bytes::Bytes;
use flatbuffers::{FlatBufferBuilder, WIPOffset};
use geminga_coord::{RecordError, record};

use super::records_generated as stored;
use super::state::{Addition, Change, Opening, State, Summary};
use crate::bitmap;
use crate::transaction::Outcome;

const FORMAT_VERSION: u16 = 1;

#[derive(Debug, Default, PartialEq)]
pub(super) struct Record {
    pub finished: Vec<u64>,
    pub change: Option<Change>,
    pub summary: Option<Summary>,
}

impl Record {
    pub fn apply_to(self, state: &mut State) {
        self.finished.into_iter().for_each(|it| state.finish(it));
        if let Some(change) = self.change {
            state.apply(change);
        }
        if let Some(summary) = self.summary {
            state.summary = summary;
        }
    }

    /// `name` only names the log in errors.
    pub fn decode(name: &str, sealed: &[u8]) -> Result<Self, RecordError> {
        let fields = record::open_table::<stored::CoordinatorRecord>(name, sealed, FORMAT_VERSION)?;
        let change = fields.change().map(|it| decode_change(name, it));
        let summary = fields.summary().map(|it| decode_summary(name, it));
        Ok(Self {
            finished: fields.finished().into_iter().flatten().collect(),
            change: change.transpose()?,
            summary: summary.transpose()?,
        })
    }
}

pub(super) fn encode(
    finished: &[u64],
    change: Option<&Change>,
    summary: Option<&Summary>,
) -> Bytes {
    let mut builder = FlatBufferBuilder::with_capacity(256);
    let fields = stored::CoordinatorRecordArgs {
        finished: (!finished.is_empty()).then(|| builder.create_vector(finished)),
        change: change.map(|change| encode_change(&mut builder, change)),
        summary: summary.map(|summary| encode_summary(&mut builder, summary)),
    };
    let root = stored::CoordinatorRecord::create(&mut builder, &fields);
    record::seal_table(FORMAT_VERSION, builder, root)
}

fn encode_change<'a>(
    builder: &mut FlatBufferBuilder<'a>,
    change: &Change,
) -> WIPOffset<stored::Change<'a>> {
    let opening = change.opening.as_ref().map(|opening| {
        let fields = stored::OpeningArgs {
            owner: opening.owner.as_ref().map(|it| builder.create_string(it)),
            opened_ms: opening.opened_ms,
            deadline_ms: opening.deadline_ms,
        };
        stored::Opening::create(builder, &fields)
    });
    let mut additions = Vec::new();
    for addition in &change.additions {
        let fields = stored::AdditionArgs {
            topic: Some(builder.create_string(&addition.given_name)),
            subscription: (addition.subscription.as_ref()).map(|it| builder.create_string(it)),
        };
        additions.push(stored::Addition::create(builder, &fields));
    }
    let fields = stored::ChangeArgs {
        sequence: change.sequence,
        opening,
        additions: (!additions.is_empty()).then(|| builder.create_vector(&additions)),
        decision: match change.outcome {
            None => stored::Decision::Undecided,
            Some(Outcome::Committed) => stored::Decision::Commit,
            Some(Outcome::Aborted) => stored::Decision::Abort,
        },
    };
    stored::Change::create(builder, &fields)
}

fn decode_change(name: &str, fields: stored::Change<'_>) -> Result<Change, RecordError> {
    let mut additions = Vec::new();
    for addition in fields.additions().into_iter().flatten() {
        let subscription = addition.subscription().map(String::from);
        let addition = Addition::new(addition.topic().into(), subscription);
        additions.push(addition.map_err(|error| RecordError::damaged(name, error))?);
    }
    Ok(Change {
        sequence: fields.sequence(),
        opening: fields.opening().map(|opening| Opening {
            owner: opening.owner().map(Arc::from),
            opened_ms: opening.opened_ms(),
            deadline_ms: opening.deadline_ms(),
        }),
        additions,
        outcome: match fields.decision() {
            stored::Decision::Undecided => None,
            stored::Decision::Commit => Some(Outcome::Committed),
            stored::Decision::Abort => Some(Outcome::Aborted),
            _ => return Err(RecordError::damaged(name, "it has an unknown decision")),
        },
    })
}

fn encode_summary<'a>(
    builder: &mut FlatBufferBuilder<'a>,
    summary: &Summary,
) -> WIPOffset<stored::Summary<'a>> {
    let fields = stored::SummaryArgs {
        next_sequence: summary.next_sequence,
        remembered_from: summary.remembered_from,
        aborted: Some(builder.create_vector(&bitmap::encode(&summary.aborted))),
    };
    stored::Summary::create(builder, &fields)
}

fn decode_summary(name: &str, fields: stored::Summary<'_>) -> Result<Summary, RecordError> {
    Ok(Summary {
        next_sequence: fields.next_sequence(),
        remembered_from: fields.remembered_from(),
        aborted: bitmap::decode(name, fields.aborted().bytes())?,
    })
}
