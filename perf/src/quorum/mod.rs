//! The quorum tuner. It measures each quorum on a live cluster, flat out and then at one common
//! rate, and recommends the cheapest that meets a target.

mod admin;
mod args;
mod bench;
mod choice;
mod cost;
mod faults;
mod report;

use anyhow::{Context, Result, bail, ensure};
use geminga_ledger_client::Quorum;
use geminga_shard::{Shards, random};

use self::admin::Admin;
pub use self::args::Args;
use self::bench::{Bench, Load, Measurement, TENANT_PREFIX};
use self::choice::{Target, median};
use self::faults::{Domain, Layout};
use self::report::Report;
use crate::interrupt::{self, note};
use crate::print;

/// What the sweep takes the cluster to be.
struct Survey {
    bookies: Layout,
    racks: Layout,
    default_quorum: Quorum,
    remote_share: f64,
    /// What makes the figures less than typical.
    warnings: Vec<String>,
}

/// One quorum's rounds.
struct Trial {
    quorum: Quorum,
    flat_out: Vec<Measurement>,
    paced: Vec<Measurement>,
}

impl Survey {
    fn layout(&self, domain: Domain) -> &Layout {
        match domain {
            Domain::Bookies => &self.bookies,
            Domain::Racks => &self.racks,
        }
    }
}

impl Trial {
    fn messages_per_second(&self) -> f64 {
        let rates = self.flat_out.iter().map(|it| it.messages_per_second);
        median(rates, f64::min).unwrap_or(0.0)
    }
}

pub fn run(args: Args, shards: &Shards, json: bool) -> Result<()> {
    ensure!(args.size.0 > 0, "--size must be above zero");
    Load::plan(&args, Vec::new())?;
    let admin = Admin::new(&args.admin_url, args.access.open([&args.admin_url])?)?;
    let roll = admin.roll()?;
    let survey = survey(&admin, &roll)?;
    let mut target = Target {
        messages_per_second: 0,
        latency_us: args.latency.map(|it| it.as_secs_f64() * 1e6),
        at: args.at,
        destroyed: args.destroyed,
        down: args.down,
        slow: args.slow,
        of: args.of,
    };
    let quorums = choose_quorums(&args, &target, &survey)?;

    let bench = Bench {
        args: &args,
        admin: &admin,
        shards,
        interrupt: interrupt::watch()?,
        tenant: format!("{TENANT_PREFIX}{:016x}", random::u64()),
        bookies: roll.writable().map(|it| it.id.clone()).collect(),
    };
    let runs = 2 * u32::from(args.rounds) * quorums.len() as u32;
    note(format_args!(
        "Making up to {runs} measurements, of about {:.0} s in all, in the tenant {}.",
        ((args.duration + args.pause) * runs).as_secs_f64(),
        bench.tenant
    ));
    let swept = bench.set_up().and_then(|()| sweep(&bench, &quorums));
    let torn_down = (bench.tear_down()).with_context(|| left_behind(&admin, &bench.tenant));
    if let (Err(_), Err(error)) = (&swept, &torn_down) {
        note(format_args!("error: {error:#}"));
    }

    let (trials, rate) = swept?;
    target.messages_per_second = rate;
    let report = Report::new(&args, &admin.url, survey, target, &trials);
    print(&report, json)?;
    torn_down?;
    ensure!(report.recommended.is_some(), "no quorum meets the target");
    Ok(())
}

fn survey(admin: &Admin, roll: &admin::Roll) -> Result<Survey> {
    let addresses: Vec<_> = roll.writable().map(|it| it.address.as_str()).collect();
    ensure!(!addresses.is_empty(), "the cluster has no writable bookie");
    let brokers: Vec<String> = admin.get("/admin/v2/brokers")?;
    let mut warnings = Vec::new();
    if addresses.len() < roll.bookies.len() {
        let count = roll.bookies.len() - addresses.len();
        warnings.push(format!(
            "Bookies that are not writable are left out: {count}."
        ));
    }
    if roll.under_replicated_ledgers > 0 {
        warnings.push("Some ledgers were under-replicated, so repair may have competed.".into());
    }
    let tenants: Vec<String> = admin.get("/admin/v2/tenants")?;
    let is_scratch = |name: &&String| {
        let suffix = name.strip_prefix(TENANT_PREFIX);
        suffix.is_some_and(|it| it.len() == 16 && it.bytes().all(|it| it.is_ascii_hexdigit()))
    };
    warnings.extend(tenants.iter().filter(is_scratch).map(|tenant| {
        format!(
            "Another sweep runs, or was killed. If so, {}",
            left_behind(admin, tenant)
        )
    }));
    let racks = roll.writable().map(|it| it.rack.as_deref());
    Ok(Survey {
        bookies: Layout::new(Domain::Bookies, racks.clone()),
        racks: Layout::new(Domain::Racks, racks),
        default_quorum: roll.default_quorum,
        remote_share: cost::remote_share(&brokers, &addresses),
        warnings,
    })
}

fn left_behind(admin: &Admin, tenant: &str) -> String {
    let url = &admin.url;
    format!(
        "remove its tenant with `geminga admin tenants delete {tenant} --force --admin-url '{url}'`"
    )
}

/// Refuses what no measurement could make good, before the cluster is loaded.
fn choose_quorums(args: &Args, target: &Target, survey: &Survey) -> Result<Vec<Quorum>> {
    let (layout, bookies) = (survey.layout(target.of), survey.bookies.bookies());
    if target.cheapest_safe(layout).is_none() {
        bail!(
            "no quorum meets the target: none survives --destroyed {} --down {} --slow {} --of {} \
             on this cluster (writable bookies: {bookies}, racks: {})",
            target.destroyed,
            target.down,
            target.slow,
            target.of,
            survey.racks.domains()
        );
    }
    let mut quorums = Vec::new();
    for &quorum in &args.quorums {
        ensure!(
            usize::from(quorum.sizes().0) <= bookies,
            "--quorums has {quorum}, but the number of writable bookies is {bookies}"
        );
        ensure!(!quorums.contains(&quorum), "--quorums has {quorum} twice");
        quorums.push(quorum);
    }
    Ok(match quorums.is_empty() {
        true => target.candidates(layout, survey.default_quorum),
        false => quorums,
    })
}

/// Returns the common rate too. The quorums take turns, so that a drift in the machines' speed
/// falls on all alike.
fn sweep(bench: &Bench<'_>, quorums: &[Quorum]) -> Result<(Vec<Trial>, u64)> {
    let trial = |&quorum| Trial {
        quorum,
        flat_out: Vec::new(),
        paced: Vec::new(),
    };
    let mut trials: Vec<_> = quorums.iter().map(trial).collect();
    let rounds = bench.args.rounds;
    let measure = |round, quorum, rate: Option<u64>| {
        let pace = rate.map_or("flat out".to_owned(), |it| format!("at {it} a second"));
        note(format_args!("{quorum} {pace}, round {round} of {rounds}"));
        let measured = bench.measure(quorum, rate);
        measured.with_context(|| format!("cannot measure {quorum} {pace}"))
    };
    for round in 1..=rounds {
        for trial in &mut trials {
            trial.flat_out.push(measure(round, trial.quorum, None)?);
        }
    }
    let slowest = trials
        .iter()
        .map(Trial::messages_per_second)
        .fold(f64::MAX, f64::min);
    let rate = (bench.args.rate).map_or((slowest as u64 / 2).max(1), Into::into);
    for round in 1..=rounds {
        for trial in &mut trials {
            if trial.messages_per_second() >= rate as f64 {
                trial.paced.push(measure(round, trial.quorum, Some(rate))?);
            }
        }
    }
    Ok((trials, rate))
}
