//! The result of a sweep, for people and for scripts.

use std::fmt;

use bytesize::ByteSize;
use geminga_ledger_client::Quorum;
use indicatif::HumanCount;
use serde::Serialize;

use super::bench::persistence;
use super::choice::{Miss, Percentile, Standing, Target, median};
use super::cost::Cost;
use super::faults::{Domain, Tolerance};
use super::{Args, Survey, Trial};
use crate::latency::Percentiles;

/// With fewer receipts than this beyond a percentile, it is mostly chance.
const TAIL_SAMPLES_MIN: f64 = 10.0;

#[derive(Serialize)]
pub struct Report {
    writable_bookies: usize,
    racks: usize,
    default_quorum: Quorum,
    message_bytes: u64,
    batch_bytes: Option<u64>,
    partitions: u32,
    rounds: u8,
    target: Target,
    quorums: Vec<Row>,
    pub recommended: Option<Quorum>,
    /// The command that applies it to a namespace.
    apply: Option<String>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Row {
    quorum: Quorum,
    measured: Measured,
    derived: Derived,
    /// The parts of the target that it does not meet.
    misses: Vec<Miss>,
}

#[derive(Serialize)]
struct Measured {
    /// Flat out.
    messages_per_second: Spread,
    /// To the receipt, at the target's rate: p50, p90, p99 and p99.9. `None` if it is not carried.
    #[serde(serialize_with = "by_percentile")]
    latency_us: Option<[Spread; 4]>,
    /// Ledgers whose records were read, and had this quorum.
    ledgers_checked: usize,
}

#[derive(Serialize)]
struct Derived {
    bytes_per_payload_byte: Cost,
    survives_bookies: Tolerance,
    survives_racks: Tolerance,
}

/// Over the rounds.
#[derive(Clone, Copy, Serialize)]
struct Spread {
    median: f64,
    min: f64,
    max: f64,
}

impl Spread {
    fn of(values: impl Iterator<Item = f64> + Clone, worse: fn(f64, f64) -> f64) -> Option<Self> {
        Some(Self {
            median: median(values.clone(), worse)?,
            min: values.clone().reduce(f64::min)?,
            max: values.reduce(f64::max)?,
        })
    }
}

fn by_percentile<S: serde::Serializer>(
    all: &Option<[Spread; 4]>,
    to: S,
) -> Result<S::Ok, S::Error> {
    match all {
        Some(all) => to.collect_map(["p50", "p90", "p99", "p99_9"].into_iter().zip(all)),
        None => to.serialize_none(),
    }
}

impl Row {
    fn new(trial: &Trial, survey: &Survey) -> Self {
        let latency = |pick: fn(&Percentiles) -> f64| {
            Spread::of(trial.paced.iter().map(|it| pick(&it.latency)), f64::max)
        };
        let latencies = || {
            Some([
                latency(|it| it.p50_us)?,
                latency(|it| it.p90_us)?,
                latency(|it| it.p99_us)?,
                latency(|it| it.p99_9_us)?,
            ])
        };
        let rates = trial.flat_out.iter().map(|it| it.messages_per_second);
        let (quorum, overhead) = (trial.quorum, trial.flat_out[0].overhead);
        let rounds = trial.flat_out.iter().chain(&trial.paced);
        Self {
            quorum,
            measured: Measured {
                messages_per_second: Spread::of(rates, f64::min).expect("there is a round"),
                latency_us: latencies(),
                ledgers_checked: rounds.map(|it| it.ledgers).sum(),
            },
            derived: Derived {
                bytes_per_payload_byte: Cost::new(quorum, overhead, survey.remote_share),
                survives_bookies: survey.bookies.tolerance(quorum),
                survives_racks: survey.racks.tolerance(quorum),
            },
            misses: Vec::new(),
        }
    }

    fn latency(&self, at: Percentile) -> Option<Spread> {
        Some(self.measured.latency_us?[at as usize])
    }

    fn tolerance(&self, of: Domain) -> Tolerance {
        match of {
            Domain::Bookies => self.derived.survives_bookies,
            Domain::Racks => self.derived.survives_racks,
        }
    }

    fn standing(&self, target: &Target) -> Standing {
        Standing {
            quorum: self.quorum,
            tolerance: self.tolerance(target.of),
            messages_per_second: self.measured.messages_per_second.median,
            latency_us: self.latency(target.at).map(|it| it.median),
        }
    }
}

impl Report {
    pub(super) fn new(
        args: &Args,
        url: &str,
        survey: Survey,
        target: Target,
        trials: &[Trial],
    ) -> Self {
        let mut rows: Vec<_> = trials.iter().map(|it| Row::new(it, &survey)).collect();
        let standings: Vec<_> = rows.iter().map(|it| it.standing(&target)).collect();
        for (row, standing) in rows.iter_mut().zip(&standings) {
            row.misses = target.misses(standing);
        }
        let recommended = target.recommend(&standings);
        let mut warnings = survey.warnings;
        warnings.extend(doubts(
            &target,
            trials,
            rows.iter().find(|it| Some(it.quorum) == recommended),
        ));
        Self {
            writable_bookies: survey.bookies.bookies(),
            racks: survey.racks.domains(),
            default_quorum: survey.default_quorum,
            message_bytes: args.size.0,
            batch_bytes: args.batch_bytes.map(|it| it.0),
            partitions: args.partitions,
            rounds: args.rounds,
            target,
            quorums: rows,
            recommended,
            apply: recommended.map(|it| {
                let policy = persistence(it);
                format!(
                    "geminga admin policies set persistence '{policy}' \
                     --namespace TENANT/NAMESPACE --admin-url '{url}'"
                )
            }),
            warnings,
        }
    }
}

/// Reasons not to lean on the measurements.
fn doubts(target: &Target, trials: &[Trial], chosen: Option<&Row>) -> Vec<String> {
    let (mut doubts, at) = (Vec::new(), target.at.name());
    for Trial {
        quorum,
        flat_out,
        paced,
    } in trials
    {
        if flat_out.iter().chain(paced).any(|it| it.replaced) {
            doubts.push(format!(
                "At {quorum} a bookie failed or fell behind, and was replaced."
            ));
        }
    }
    let mut all = trials
        .iter()
        .flat_map(|it| it.flat_out.iter().chain(&it.paced));
    if all.any(|it| it.cut_short) {
        doubts.push("Some measurements were cut short, to spare the bookies' disks.".to_owned());
    }
    let samples = trials
        .iter()
        .flat_map(|it| &it.paced)
        .map(|it| it.latency.samples);
    if let Some(samples) = samples.min()
        && (samples as f64) * target.at.tail() < TAIL_SAMPLES_MIN
    {
        doubts.push(format!(
            "{samples} receipts are too few for a {at}; raise --duration."
        ));
    }
    if let Some(row) = chosen {
        let worst = row.latency(target.at).map(|it| it.max);
        if let Some((worst, _)) = worst.zip(target.latency_us).filter(|(it, max)| it > max) {
            let (quorum, worst) = (row.quorum, worst / 1e3);
            doubts.push(format!(
                "In its worst round, {quorum} missed: its {at} was {worst:.2} ms."
            ));
        }
    }
    doubts
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { target, rounds, .. } = self;
        let rate = HumanCount(target.messages_per_second);
        let batches = self
            .batch_bytes
            .map(|it| format!("in batches of {}", ByteSize(it)));
        writeln!(
            f,
            "Writable bookies: {}. Racks: {}. Default quorum: {}.\n\
             Messages of {}, {}. Partitions: {}.\n",
            self.writable_bookies,
            self.racks,
            self.default_quorum,
            ByteSize(self.message_bytes),
            batches.as_deref().unwrap_or("unbatched"),
            self.partitions,
        )?;
        writeln!(
            f,
            "Measured, as the median of {rounds}. Receipts are in ms, at {rate} a second."
        )?;
        self.write_speeds(f)?;
        let of_all = [Domain::Bookies, Domain::Racks].into_iter();
        for of in of_all.filter(|&it| it == Domain::Bookies || it == target.of || self.racks > 1) {
            writeln!(
                f,
                "\nDerived: how many {of} may fail, while the metadata store and a broker live."
            )?;
            self.write_tolerances(f, of)?;
        }
        writeln!(
            f,
            "\nDerived from the measured size of an entry: bytes for each byte of payload."
        )?;
        let head = ["DISK", "NETWORK", "DISK OF ONE BOOKIE"];
        self.write_table(f, &head, |row| {
            let cost = &row.derived.bytes_per_payload_byte;
            let cells = [cost.disk, cost.network, cost.disk_of_one_bookie];
            cells.map(|it| format!("{it:.2}")).into()
        })?;

        write!(f, "\nTarget: {rate} a second")?;
        if let Some(latency) = target.latency_us {
            write!(
                f,
                " with {} within {} ms",
                target.at.name(),
                latency.round() / 1e3
            )?;
        }
        let Target {
            destroyed,
            down,
            slow,
            of,
            ..
        } = target;
        writeln!(
            f,
            "; of the {of}, {destroyed} destroyed, {down} down or {slow} slow."
        )?;
        for row in &self.quorums {
            let misses: Vec<_> = row.misses.iter().map(|it| format!("{it:?}")).collect();
            match misses.join(", ").to_lowercase().as_str() {
                "" => writeln!(f, "  {} meets it", row.quorum)?,
                misses => writeln!(f, "  {} misses: {misses}", row.quorum)?,
            }
        }
        match self.recommended.zip(self.apply.as_ref()) {
            Some((quorum, apply)) => writeln!(
                f,
                "\nRecommended: {quorum}, which meets it with the fewest copies. For one namespace:\n  \
                 {apply}\nAs the cluster's default, start every node with --set cluster.quorum={quorum}"
            )?,
            None => writeln!(f, "\nNone of these meets it.")?,
        }
        self.warnings
            .iter()
            .try_for_each(|it| writeln!(f, "Warning: {it}"))
    }
}

impl Report {
    fn write_speeds(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let at = self.target.at;
        let range = format!("RANGE OF {}", at.name().to_uppercase());
        let head = [
            "FLAT OUT/S",
            "MB/S",
            "RANGE",
            "P50",
            "P90",
            "P99",
            "P99.9",
            &range,
        ];
        self.write_table(f, &head, |row| {
            let Spread { median, min, max } = row.measured.messages_per_second;
            let megabytes = |rate: f64| rate * self.message_bytes as f64 / 1e6;
            let mut cells = vec![
                HumanCount(median as u64).to_string(),
                format!("{:.1}", megabytes(median)),
                format!("{:.1}-{:.1}", megabytes(min), megabytes(max)),
            ];
            let latencies = row.measured.latency_us.iter().flatten();
            cells.extend(latencies.map(|it| format!("{:.2}", it.median / 1e3)));
            cells.extend(
                row.latency(at)
                    .map(|it| format!("{:.2}-{:.2}", it.min / 1e3, it.max / 1e3)),
            );
            cells.resize(head.len(), "-".to_owned());
            cells
        })
    }

    fn write_tolerances(&self, f: &mut fmt::Formatter<'_>, of: Domain) -> fmt::Result {
        let head = [
            "DESTROYED",
            "DOWN",
            "DOWN IF THE TOPIC'S BROKER LIVES",
            "SLOW",
        ];
        self.write_table(f, &head, |row| {
            let it = row.tolerance(of);
            let cells = [it.destroyed, it.down, it.down_if_broker_lives, it.slow];
            cells.map(|it| it.to_string()).into()
        })
    }

    fn write_table(
        &self,
        f: &mut fmt::Formatter<'_>,
        head: &[&str],
        cells: impl Fn(&Row) -> Vec<String>,
    ) -> fmt::Result {
        let head = head.iter().map(|&it| it.to_owned()).collect();
        let mut lines = vec![("E/QW/QA".to_owned(), head)];
        lines.extend(
            self.quorums
                .iter()
                .map(|it| (it.quorum.to_string(), cells(it))),
        );
        for (name, cells) in &lines {
            write!(f, "  {name:8}")?;
            for (column, cell) in cells.iter().enumerate() {
                let width = lines
                    .iter()
                    .map(|(_, it)| it[column].len())
                    .max()
                    .unwrap_or(0);
                write!(f, "  {cell:>width$}")?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
