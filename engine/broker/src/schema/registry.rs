//! Giving schemas their versions, and judging them against a topic's history by its strategy.

use std::cell::RefCell;
use std::collections::BTreeSet;

use geminga_coord::{Metadata, Txn};
use geminga_log::Floor;
use geminga_shard::{Budget, Charge, Pacer};

use super::history::{History, Subject};
use super::{
    Definition, Fingerprint, Schema, SchemaVersion, StoredSchema, check_readable, validate,
};
use crate::BrokerError;
use crate::policy::{Compatibility, Rules};

/// Each failed attempt is a rival's success, so this many different schemas can arrive together.
const ATTEMPTS_MAX: usize = 64;

/// Two fingerprints each: both directions of the longest history, several times over.
const VERDICTS_MAX: usize = 8192;

/// Clients' requests that a shard works on at once. The smallest can have it fetch the largest schema.
const TURNS_MAX: usize = 16;

/// A valid schema that a client has offered.
pub(crate) struct Candidate {
    schema: Schema,
    definition: Definition,
    fingerprint: Fingerprint,
}

impl Candidate {
    pub fn new(schema: Schema) -> Result<Self, BrokerError> {
        let definition = validate(&schema)?;
        Ok(Self {
            schema,
            fingerprint: definition.fingerprint(),
            definition,
        })
    }
}

/// What a strategy asks of a candidate and the versions before it.
#[derive(Clone, Copy)]
struct Demands {
    reads_them: bool,
    is_read_by_them: bool,
    /// All of them, and not only the latest.
    transitive: bool,
}

impl Demands {
    fn of(strategy: Compatibility) -> Self {
        use Compatibility::*;
        Self {
            reads_them: matches!(
                strategy,
                Backward | Full | BackwardTransitive | FullTransitive
            ),
            is_read_by_them: matches!(
                strategy,
                Forward | Full | ForwardTransitive | FullTransitive
            ),
            transitive: matches!(
                strategy,
                BackwardTransitive | ForwardTransitive | FullTransitive
            ),
        }
    }

    /// A consumer writes nothing. Pulsar holds it to the whole strategy only where that reaches back
    /// over all versions, and otherwise asks that it can read the latest.
    fn on_consumer(strategy: Compatibility) -> Self {
        use Compatibility::*;
        match strategy {
            Forward | Full | ForwardTransitive => Self::of(Backward),
            other => Self::of(other),
        }
    }
}

/// One shard's way to the stored schemas.
pub(crate) struct Registry {
    pub(super) metadata: Metadata,
    floor: Floor,
    turns: Budget,
    /// Readers with the writers that they were found to read, so that each consumer of each partition
    /// does not fetch and parse the history again. Keyed by content, and so never stale.
    verdicts: RefCell<BTreeSet<(Fingerprint, Fingerprint)>>,
}

impl Registry {
    pub fn new(metadata: Metadata, floor: Floor) -> Self {
        Self {
            metadata,
            floor,
            turns: Budget::new(TURNS_MAX),
            verdicts: RefCell::default(),
        }
    }

    /// To be held while serving a client's request.
    pub async fn turn(&self) -> Charge {
        self.turns.acquire(1).await
    }

    pub async fn has_schema(&self, subject: &Subject) -> Result<bool, BrokerError> {
        Ok(self.history(subject).await?.latest().is_some())
    }

    /// `None` asks for the latest version.
    pub async fn get(
        &self,
        subject: &Subject,
        version: Option<SchemaVersion>,
    ) -> Result<StoredSchema, BrokerError> {
        let history = self.history(subject).await?;
        let Some(version) = version.or(history.latest()) else {
            return Err(BrokerError::Missing(format!(
                "Schema not found: {subject} has none"
            )));
        };
        if !history.versions().any(|(live, _)| live == version) {
            let reason = format!("Schema not found: {subject} has no version {}", version.0);
            return Err(BrokerError::Missing(reason));
        }
        history.load(version).await
    }

    pub(super) async fn find(
        &self,
        subject: &Subject,
        candidate: &Candidate,
    ) -> Result<Option<SchemaVersion>, BrokerError> {
        Ok(self.history(subject).await?.find(candidate.fingerprint))
    }

    /// The candidate's version, which is added if it is new and the rules allow. `conditions` gives
    /// what else must hold then.
    pub async fn register(
        &self,
        subject: &Subject,
        candidate: &Candidate,
        rules: &Rules,
        conditions: impl AsyncFn() -> Result<Txn, BrokerError>,
    ) -> Result<SchemaVersion, BrokerError> {
        for _ in 0..ATTEMPTS_MAX {
            let history = self.history(subject).await?;
            if let Some(version) = history.find(candidate.fingerprint) {
                return Ok(version);
            }
            if let Some(version) = self.add(history, candidate, rules, &conditions).await? {
                return Ok(version);
            }
        }
        Err(BrokerError::NotReady("The topic's schemas keep changing"))
    }

    /// Whether `register` would find the candidate compatible.
    pub(super) async fn test(
        &self,
        subject: &Subject,
        candidate: &Candidate,
        strategy: Compatibility,
    ) -> Result<(), BrokerError> {
        let history = self.history(subject).await?;
        match history.find(candidate.fingerprint) {
            Some(_) => Ok(()),
            None => {
                self.check(&history, candidate, strategy, Demands::of(strategy))
                    .await
            }
        }
    }

    /// Checks a consumer's schema. It becomes the first version of a topic that `is_blank`.
    pub async fn admit_consumer(
        &self,
        subject: &Subject,
        candidate: &Candidate,
        rules: &Rules,
        is_blank: bool,
        conditions: impl AsyncFn() -> Result<Txn, BrokerError>,
    ) -> Result<(), BrokerError> {
        let strategy = rules.schema_compatibility;
        let mut history = self.history(subject).await?;
        if is_blank && history.latest().is_none() {
            if self
                .add(history, candidate, rules, &conditions)
                .await?
                .is_some()
            {
                return Ok(());
            }
            history = self.history(subject).await?;
            if history.latest().is_none() {
                return Err(BrokerError::NotReady("The topic is being changed"));
            }
        }
        if history.latest().is_none() && strategy != Compatibility::AlwaysCompatible {
            return Err(BrokerError::IncompatibleSchema(
                "The topic is in use without a schema, so a consumer cannot give it one".into(),
            ));
        }
        self.check(
            &history,
            candidate,
            strategy,
            Demands::on_consumer(strategy),
        )
        .await
    }

    /// Deletes every version. Returns the clear history, or `None` if `conditions` do not hold.
    pub(super) async fn clear<'a>(
        &'a self,
        subject: &'a Subject,
        conditions: &Txn,
    ) -> Result<Option<History<'a>>, BrokerError> {
        let mut tried_at = None;
        loop {
            let history = self.history(subject).await?;
            if history.is_clear() {
                return Ok(Some(history));
            }
            if std::mem::replace(&mut tried_at, history.revision) == history.revision {
                return Ok(None);
            }
            history.clear_some(conditions).await?;
        }
    }

    pub(super) async fn history<'a>(
        &'a self,
        subject: &'a Subject,
    ) -> Result<History<'a>, BrokerError> {
        History::read(&self.metadata, subject, self.floor).await
    }

    async fn add(
        &self,
        history: History<'_>,
        candidate: &Candidate,
        rules: &Rules,
        conditions: &impl AsyncFn() -> Result<Txn, BrokerError>,
    ) -> Result<Option<SchemaVersion>, BrokerError> {
        if !rules.schema_auto_update {
            return Err(BrokerError::IncompatibleSchema(
                "The topic does not have this schema, and automatic updates are off; upload it first".into(),
            ));
        }
        let strategy = rules.schema_compatibility;
        self.check(&history, candidate, strategy, Demands::of(strategy))
            .await?;
        let conditions = conditions().await?;
        history
            .append(&candidate.schema, candidate.fingerprint, conditions)
            .await
    }

    async fn check(
        &self,
        history: &History<'_>,
        candidate: &Candidate,
        strategy: Compatibility,
        demands: Demands,
    ) -> Result<(), BrokerError> {
        let refuse = |why: String| {
            let strategy = serde_json::json!(strategy);
            BrokerError::IncompatibleSchema(format!(
                "The schema is incompatible under {strategy}: {why}"
            ))
        };
        let new = candidate.fingerprint;
        if strategy == Compatibility::AlwaysIncompatible
            && history.latest().is_some()
            && history.find(new).is_none()
        {
            return Err(refuse("it is not one of the topic's versions".into()));
        }
        let mut pacer = Pacer::new();
        let reach = if demands.transitive { usize::MAX } else { 1 };
        for (version, old) in history.versions().rev().take(reach) {
            let must_read = demands.reads_them && !self.is_known_to_read(new, old);
            let must_be_read = demands.is_read_by_them && !self.is_known_to_read(old, new);
            if !must_read && !must_be_read {
                continue;
            }
            let earlier = validate(&history.load(version).await?.schema)?;
            let SchemaVersion(number) = version;
            if must_read {
                pacer.pace().await;
                self.compare(&candidate.definition, &earlier)
                    .map_err(|why| refuse(format!("it cannot read version {number}: {why}")))?;
            }
            if must_be_read {
                pacer.pace().await;
                self.compare(&earlier, &candidate.definition)
                    .map_err(|why| refuse(format!("version {number} cannot read it: {why}")))?;
            }
        }
        Ok(())
    }

    fn is_known_to_read(&self, reader: Fingerprint, writer: Fingerprint) -> bool {
        reader == writer || self.verdicts.borrow().contains(&(reader, writer))
    }

    fn compare(&self, reader: &Definition, writer: &Definition) -> Result<(), String> {
        check_readable(reader, writer)?;
        let mut verdicts = self.verdicts.borrow_mut();
        if verdicts.len() == VERDICTS_MAX {
            verdicts.clear();
        }
        verdicts.insert((reader.fingerprint(), writer.fingerprint()));
        Ok(())
    }
}
