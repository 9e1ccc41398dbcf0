//! The limits on CPUs, memory and open files, where a start accepts them and they still cost something.

use bytesize::ByteSize;

use super::report::{Check, Report};
use crate::config::{Keys, Resources};
use crate::machine::Machine;

/// The kernel's buffers for the server's sockets count against the same limit.
const MEMORY_PERCENT_MAX: u64 = 90;

pub(super) fn check_plan(keys: &Keys, machine: &Machine, plan: &Resources, report: &mut Report) {
    // What a limit costs shows in the plan for a machine without it.
    let plan_for = |machine| Resources::plan(keys, &machine).ok();
    let shards = plan.shard_cpus.len();
    let has_more_shards = |other: &&Resources| other.shard_cpus.len() > shards;

    let cpus = plan.cpus.len().min(machine.parallelism);
    let quota = match machine.parallelism < machine.cpus.len() {
        true => " under its CPU quota",
        false => "",
    };
    let state = format!("shards = {shards}, and the process can keep {cpus} CPUs busy{quota}");
    let crowded = (shards > cpus).then(|| {
        format!("they would wait for each other, so give it more CPUs, or set --shards {cpus}")
    });
    report.judge(Check::Cpus, state, crowded);

    let (budget, limit) = (plan.memory_bytes as u64, machine.memory_bytes);
    let state = format!(
        "the budget is {}, of {} that the process may use",
        ByteSize(budget),
        ByteSize(limit)
    );
    let ample = plan_for(Machine {
        memory_bytes: u64::MAX,
        ..machine.clone()
    });
    let problem = if budget > limit / 100 * MEMORY_PERCENT_MAX {
        Some(format!(
            "the kernel may kill it under load, so keep --memory within {MEMORY_PERCENT_MAX}% of that, \
             or raise the limit"
        ))
    } else {
        let fewer = ample.as_ref().filter(has_more_shards);
        fewer.map(|_| {
            format!(
                "that leaves CPUs without a shard, so raise {}",
                memory_source(keys)
            )
        })
    };
    report.judge(Check::Memory, state, problem);

    let (limit, clients) = (machine.descriptors, plan.pulsar_connections_max);
    let has_clients = keys.roles.is_none_or(|roles| roles.broker || roles.proxy);
    let state = match has_clients {
        true => format!("the limit of {limit} allows {clients} client connections"),
        false => format!("the limit is {limit}"),
    };
    let ample = plan_for(Machine {
        descriptors: usize::MAX,
        ..machine.clone()
    });
    let loss = match &ample {
        _ if ample.as_ref().filter(has_more_shards).is_some() => {
            Some("it leaves CPUs without a shard".to_owned())
        }
        Some(ample) if has_clients && ample.pulsar_connections_max > clients => Some(format!(
            "the settings allow {}",
            ample.pulsar_connections_max
        )),
        _ => None,
    };
    let problem = loss.map(|loss| {
        format!(
            "{loss}, so raise it with `ulimit -Hn`, `LimitNOFILE=` in systemd or `--ulimit nofile=` in Docker"
        )
    });
    report.judge(Check::OpenFiles, state, problem);
}

fn memory_source(keys: &Keys) -> &'static str {
    match keys.memory {
        Some(_) => "--memory",
        None => "the limit, or set --memory",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lines that warn, on 8 CPUs with a quota of 4.
    fn warnings(variable: (&str, &str), memory_mib: u64, descriptors: usize) -> Vec<String> {
        let variables = [(variable.0.into(), variable.1.into())];
        let keys = Keys::for_server(&Default::default(), variables).unwrap();
        let machine = Machine {
            cpus: (0..8).collect(),
            parallelism: 4,
            memory_bytes: memory_mib << 20,
            descriptors,
        };
        let (plan, mut report) = (Resources::plan(&keys, &machine).unwrap(), Report::default());
        check_plan(&keys, &machine, &plan, &mut report);
        let text = report.to_string();
        let warned = text
            .lines()
            .filter_map(|line| line.strip_prefix("warning  "));
        warned.map(str::to_owned).collect()
    }

    #[test]
    fn each_limit_is_blamed_only_for_what_it_costs() {
        let only = |warnings: Vec<String>, check: &str, words: &str| {
            let [line] = &warnings[..] else {
                panic!("{warnings:?}")
            };
            assert!(line.starts_with(check) && line.contains(words), "{line}");
        };
        let none = ("", "");
        assert_eq!(warnings(none, 4096, 1 << 20), [""; 0]);
        let eight = ("GEMINGA_SHARDS", "8");
        only(
            warnings(eight, 4096, 1 << 20),
            "cpus",
            "4 CPUs busy under its CPU quota",
        );
        only(warnings(none, 128, 1 << 20), "memory", "without a shard");
        let all = ("GEMINGA_MEMORY", "4000MiB");
        only(warnings(all, 4096, 1 << 20), "memory", "may kill it");
        only(warnings(none, 4096, 512), "open_files", "without a shard");
        only(warnings(none, 4096, 4096), "open_files", "allow 100000");
    }
}
