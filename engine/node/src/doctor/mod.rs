//! `geminga doctor`: whether this machine suits a server with these settings, and what to change.
//!
//! Each failure comes from the check that a start makes, so it has the start's words. Nothing is
//! locked, bound or left behind, so a server may be running meanwhile.

mod devices;
mod disks;
mod limits;
mod mounts;
mod report;

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, ensure};
use geminga_auth::Authenticator;
use geminga_shard::{Io, ShardId, Shards, ShardsConfig, StartError};

use self::disks::Layout;
use self::report::{Check, Report, Status};
use crate::config::{Flags, Keys, Resources, Roles};
use crate::machine::{self, Machine};

#[derive(clap::Args)]
#[command(
    after_help = "Give it the server's own flags, file and GEMINGA_* variables, and run it as the \
                  server's user.\ndocs/doctor.md explains each check."
)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Fail on a warning too
    #[arg(long)]
    strict: bool,
    /// Warn if a synced write usually takes longer than this
    #[arg(long, value_name = "TIME", default_value = "2ms", value_parser = geminga_perf::span)]
    max_sync_latency: Duration,
    #[command(flatten)]
    server: Flags,
}

/// Hands the findings to `print`. Any that is bad enough is then an error too.
pub fn run(
    args: &Args,
    variables: impl IntoIterator<Item = (OsString, OsString)>,
    print: impl FnOnce(&str) -> Result<()>,
) -> Result<()> {
    let mut report = Report::default();
    match Keys::for_server(&args.server, variables) {
        Ok(keys) => examine(keys, args.max_sync_latency, &mut report)?,
        Err(error) => report.fail(Check::Settings, error),
    }
    print(&match args.json {
        true => serde_json::to_string_pretty(&report)? + "\n",
        false => report.to_string(),
    })?;
    let [failures, warnings] = [Status::Failure, Status::Warning].map(|it| report.count(it));
    ensure!(failures == 0, "{failures} of the checks failed");
    ensure!(
        warnings == 0 || !args.strict,
        "{warnings} of the checks warned, and --strict is set"
    );
    Ok(())
}

fn examine(keys: Keys, slow_sync: Duration, report: &mut Report) -> Result<()> {
    machine::raise_descriptor_limit()?;
    let machine = Machine::probe();
    let planned = Resources::plan(&keys, &machine);
    // The other checks go on without a plan, as if for one shard.
    let cpus = (planned.as_ref()).map_or(vec![machine.cpus[0]], |it| it.shard_cpus.clone());
    let (roles, shard_count) = (keys.roles.unwrap_or(Roles::ALL), cpus.len());
    match check_settings(&keys, shard_count) {
        Ok(what) => report.pass(Check::Settings, format!("they are valid for {what}")),
        Err(error) => report.fail(Check::Settings, error),
    }
    match planned {
        Ok(resources) => limits::check_plan(&keys, &machine, &resources, report),
        Err(error) => report.fail(Check::Resources, error),
    }

    let config = ShardsConfig {
        cpus,
        io_memory_bytes: keys.io_memory_bytes(roles),
    };
    let io = Io::from(keys.io);
    let started = Shards::start_on(io, config.clone());
    report_start(io, started.as_ref().err(), report);
    let shards = started.or_else(|_| {
        let cpus = vec![config.cpus[0]];
        Shards::start_on(Io::Epoll, ShardsConfig { cpus, ..config })
    })?;
    let layout = Layout::of(&keys, roles, shard_count, slow_sync);
    let examined = shards.spawn_on(ShardId(0), async move || layout.examine().await);
    report.append(futures::executor::block_on(examined));
    shards.join();
    Ok(())
}

/// Reads every key and certificate too, and dials nothing. Returns the command that the settings are for.
fn check_settings(keys: &Keys, shards: usize) -> Result<&'static str> {
    let is_node = keys.roles.is_some() || keys.metadata.is_some();
    match is_node {
        true => drop(keys.membership(shards)?),
        false => keys.check_standalone()?,
    }
    Authenticator::load(&keys.auth)?;
    keys.tls.acceptor()?;
    keys.etcd.check()?;
    keys.zookeeper.credentials()?;
    if keys.roles.is_none_or(|roles| roles.broker) {
        // Without a note it creates no directory.
        geminga_store::start(&keys.offload, std::env::vars_os(), None)?;
    }
    Ok(match is_node {
        true => "`geminga node`",
        false => "`geminga standalone`",
    })
}

fn report_start(io: Io, refusal: Option<&StartError>, report: &mut Report) {
    match (io, refusal) {
        (_, Some(error @ StartError::Memlock { .. })) => report.fail(Check::Memlock, error),
        (_, Some(error @ StartError::IoUringDenied(_))) => {
            report.fail(Check::Io, format!("{}, so {error}", cause_of_denial()));
        }
        (_, Some(error)) => report.fail(Check::Io, error),
        (Io::Uring, None) => {
            report.pass(Check::Io, "the shards start on io_uring");
            report.pass(Check::Memlock, "the limit leaves room for their rings");
        }
        // A filter may kill the process for asking.
        (Io::Epoll, None) if !is_filtered() && Io::Uring.check().is_ok() => report.pass(
            Check::Io,
            "the shards start on epoll; `--io uring` is faster, and is allowed here",
        ),
        (Io::Epoll, None) => report.pass(Check::Io, "the shards start on epoll"),
    }
}

fn cause_of_denial() -> String {
    match text_of("/proc/sys/kernel/io_uring_disabled") {
        // At 1 it is still allowed to one group, and to root.
        Some(setting) if setting == "2" || setting == "1" && !is_filtered() => {
            format!("kernel.io_uring_disabled is {setting}")
        }
        _ if is_filtered() => "a seccomp filter is in force".to_owned(),
        _ => "the kernel lacks it or a security module forbids it".to_owned(),
    }
}

fn is_filtered() -> bool {
    field_of("/proc/self/status", "Seccomp:").is_some_and(|mode| mode != "0")
}

/// One of the kernel's small files. What cannot be read counts as unknown.
fn text_of(path: impl AsRef<std::path::Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned())
}

fn field_of(path: &str, name: &str) -> Option<String> {
    let text = text_of(path)?;
    let value = text.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim().to_owned())
}
