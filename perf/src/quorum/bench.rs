//! Measuring one quorum, as producers meet it: through a broker, in a namespace with that policy.
//!
//! All of it happens in a tenant of its own, which no policy of the user's reaches.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use geminga_bookie::EntryHeader;
use geminga_ledger_client::Quorum;
use geminga_shard::Shards;
use geminga_shard::sync::Stop;
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::http::Method;

use super::Args;
use super::admin::Admin;
use crate::latency::Percentiles;
use crate::{load, stored_bytes};

pub const TENANT_PREFIX: &str = "geminga-perf-";

/// A measurement ends early once it could have filled this part of the fullest bookie's free space.
const FREE_SPACE_DIVISOR: u64 = 10;

/// Of a paced measurement's length. It covers the opening of the ledgers.
const WARM_UP_DIVISOR: u32 = 5;

pub struct Bench<'a> {
    pub args: &'a Args,
    pub admin: &'a Admin,
    pub shards: &'a Shards,
    pub interrupt: Stop,
    pub tenant: String,
    /// Those that were writable at the start.
    pub bookies: BTreeSet<String>,
}

pub struct Measurement {
    pub messages_per_second: f64,
    pub latency: Percentiles,
    /// An entry's size, with all its headers, over that of its payload.
    pub overhead: f64,
    /// Those whose records were found to have the quorum.
    pub ledgers: usize,
    /// Whether a writer replaced a bookie, which had failed or fallen behind.
    pub replaced: bool,
    /// Whether it ended early, to spare the bookies' disks.
    pub cut_short: bool,
}

/// The flags of `perf run`, which says what it means by each.
#[derive(Parser)]
pub struct Load {
    #[command(flatten)]
    args: load::Args,
}

impl Load {
    pub fn plan(args: &Args, more: Vec<String>) -> Result<load::Args> {
        let mut words = vec!["run".to_owned(), "--mode=publish".to_owned()];
        words.push(format!("--size={}", args.size.0));
        words.extend(args.batch_bytes.map(|it| format!("--batch-bytes={}", it.0)));
        words.push(format!("--duration={}ns", args.duration.as_nanos()));
        let load = Self::try_parse_from(words.into_iter().chain(more))?.args;
        load.validate()?;
        Ok(load)
    }
}

#[derive(Deserialize)]
struct TopicLedgers {
    partitions: BTreeMap<String, PartitionLedgers>,
}

#[derive(Deserialize)]
struct PartitionLedgers {
    ledgers: Vec<LedgerSize>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LedgerSize {
    ledger_id: u64,
    entries: u64,
    size: u64,
}

#[derive(Deserialize)]
struct LedgerRecord {
    quorum: Quorum,
    fragments: Vec<Value>,
}

/// The body of Pulsar's `persistence` policy.
pub fn persistence(quorum: Quorum) -> Value {
    let (ensemble, write, ack) = quorum.sizes();
    json!({
        "bookkeeperEnsemble": ensemble,
        "bookkeeperWriteQuorum": write,
        "bookkeeperAckQuorum": ack,
    })
}

impl Bench<'_> {
    pub fn set_up(&self) -> Result<()> {
        self.admin.ask(Method::PUT, &self.tenant_path(), None)?;
        self.admin.ask(Method::PUT, &self.namespace_path(), None)?;
        // Then brokers drop the messages by themselves, should this process be killed.
        let nothing = json!({ "retentionTimeInMinutes": 0, "retentionSizeInMB": 0 });
        self.set_policy("retention", nothing)
    }

    pub fn tear_down(&self) -> Result<()> {
        let tenants: Vec<String> = self.admin.get("/admin/v2/tenants")?;
        if tenants.contains(&self.tenant) {
            let path = format!("{}?force=true", self.tenant_path());
            self.admin.ask(Method::DELETE, &path, None)?;
        }
        Ok(())
    }

    /// Flat out, or at `rate`. The topic is new each time, but its name keeps it on the same brokers.
    pub fn measure(&self, quorum: Quorum, rate: Option<u64>) -> Result<Measurement> {
        self.rest()?;
        let bytes_max = self.free_bytes()? / FREE_SPACE_DIVISOR;
        let messages_max = bytes_max / stored_bytes(self.args.size.0);
        ensure!(messages_max > 0, "the bookies have too little free space");
        self.set_policy("persistence", persistence(quorum))?;
        let topic = format!("persistent/{}/quorum/load", self.tenant);
        let (path, count) = (format!("/admin/v2/{topic}"), json!(self.args.partitions));
        self.admin
            .ask(Method::PUT, &format!("{path}/partitions"), Some(count))?;
        let owner: Value = self
            .admin
            .get(&format!("/lookup/v2/topic/{topic}-partition-0"))?;
        let url = owner[self.admin.broker_field()]
            .as_str()
            .context("a lookup names no broker")?;

        let mut words = vec![
            format!("--url={url}"),
            format!("--topic={}", topic.replacen('/', "://", 1)),
            format!("--messages={messages_max}"),
        ];
        if let Some(rate) = rate {
            let full_length =
                Duration::from_secs(messages_max) / rate.try_into().unwrap_or(u32::MAX);
            let warm_up = self.args.duration.min(full_length) / WARM_UP_DIVISOR;
            words.push(format!("--warm-up={}ns", warm_up.as_nanos()));
            words.push(format!("--rate={rate}"));
        }
        let mut load = Load::plan(self.args, words)?;
        load.remote = self.admin.remote.clone();
        let entry_payload = load.entry_messages() * self.args.size.0;
        let report = load::run(load, self.shards)?;
        if let Some(failure) = report.failure {
            bail!(failure);
        }
        let figures = report.publish.context("nothing was published")?;

        let listed: TopicLedgers = self
            .admin
            .get(&format!("{path}/partitioned-internalStats"))?;
        let ledgers: Vec<_> = listed
            .partitions
            .into_values()
            .flat_map(|it| it.ledgers)
            .collect();
        let replaced = self.check_records(&ledgers, quorum)?;
        let entries: u64 = ledgers.iter().map(|it| it.entries).sum();
        ensure!(entries > 0, "the topic lists no ledger to check");
        let bytes: u64 = ledgers.iter().map(|it| it.size).sum();
        let entry_bytes = bytes as f64 / entries as f64 + EntryHeader::BYTES as f64;
        self.admin.ask(
            Method::DELETE,
            &format!("{path}/partitions?force=true"),
            None,
        )?;
        self.free_bytes()?;
        Ok(Measurement {
            messages_per_second: figures.messages_per_second,
            latency: (figures.latency)
                .context("no message fell due; raise --rate or --duration")?,
            overhead: entry_bytes / entry_payload as f64,
            ledgers: ledgers.len(),
            replaced,
            cut_short: figures.messages >= messages_max,
        })
    }

    /// Returns whether any ledger has had a member replaced.
    fn check_records(&self, ledgers: &[LedgerSize], quorum: Quorum) -> Result<bool> {
        let mut replaced = false;
        for LedgerSize { ledger_id, .. } in ledgers {
            let record: LedgerRecord = self
                .admin
                .get(&format!("/geminga/v1/ledgers/{ledger_id}"))?;
            let found = record.quorum;
            ensure!(found == quorum, "ledger {ledger_id} was written at {found}");
            replaced |= record.fragments.len() > 1;
        }
        Ok(replaced)
    }

    /// That of the fullest bookie. Figures from before and after a bookie came or went do not compare.
    fn free_bytes(&self) -> Result<u64> {
        let roll = self.admin.roll()?;
        ensure!(
            roll.writable()
                .map(|it| it.id.clone())
                .collect::<BTreeSet<_>>()
                == self.bookies,
            "the writable bookies have changed; see `geminga admin bookies list`"
        );
        Ok(roll
            .writable()
            .filter_map(|it| it.free_bytes)
            .min()
            .unwrap_or(0))
    }

    fn rest(&self) -> Result<()> {
        let interrupt = self.interrupt.clone();
        let pause = self.args.pause;
        let wait = move || geminga_shard::time::timeout(pause, interrupt.wait());
        _ = crate::on_first_shard(self.shards, wait);
        ensure!(!self.interrupt.is_stopped(), "interrupted before the end");
        Ok(())
    }

    fn set_policy(&self, name: &str, value: Value) -> Result<()> {
        let path = format!("{}/{name}", self.namespace_path());
        self.admin.ask(Method::POST, &path, Some(value)).map(drop)
    }

    fn tenant_path(&self) -> String {
        format!("/admin/v2/tenants/{}", self.tenant)
    }

    fn namespace_path(&self) -> String {
        format!("/admin/v2/namespaces/{}/quorum", self.tenant)
    }
}
