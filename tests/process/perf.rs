//! `geminga perf` against a cluster of real processes.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::RangeBounds;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cluster::nodes::Cluster;
use crate::support::{
    Process, Server, assert_refused, eventually, geminga, publish, read_all, scratch, standalone,
};

const BOOKIES: [&str; 3] = ["coord,bookie", "bookie", "bookie"];

fn perf(words: &str) -> Command {
    let mut command = geminga();
    command.arg("perf").args(words.split_whitespace());
    command.stdout(Stdio::null());
    command
}

/// The exit code, and what it printed.
fn outcome(mut command: Command) -> (i32, Value) {
    let directory = scratch();
    let path = directory.path().join("output");
    let mut process = Process::spawn(command.arg("--json").stdout(File::create(&path).unwrap()));
    let code = process.wait().code().unwrap();
    let printed = std::fs::read(path).unwrap();
    (code, serde_json::from_slice(&printed).unwrap())
}

fn ledger_count(cluster: &Cluster) -> u64 {
    cluster[0].bookies()["ledgers"].as_u64().unwrap()
}

#[track_caller]
fn wait_for_ledgers(cluster: &Cluster, wanted: impl RangeBounds<u64>) {
    eventually(|| match ledger_count(cluster) {
        count if wanted.contains(&count) => Ok(()),
        count => Err(format!("there are {count} ledgers")),
    });
}

fn ledger(cluster: &Cluster, words: &str) -> Command {
    let address = cluster[0].peer_address();
    perf(&format!(
        "ledger --metadata coord://{address} --cluster-name test {words}"
    ))
}

#[test]
fn perf_ledger_reads_back_what_it_wrote_and_leaves_no_copy() {
    let mut cluster = Cluster::start(&BOOKIES, &[]);
    let shapes = [
        "--ledgers 3 --in-flight 7",
        "--write-quorum 2 --size 100B --rate 20000",
    ];
    for shape in shapes {
        let (code, report) = outcome(ledger(&cluster, &format!("--entries 1000 {shape}")));
        assert_eq!(code, 0, "{report}");
        assert_eq!(report["publish"]["latency"]["samples"], 1000, "{report}");
        assert_eq!(report["read_back"]["messages"], 1000, "{report}");
    }
    let paced = "--ledgers 2 --rate 1000 --warm-up 50ms --duration 100ms";
    let (_, report) = outcome(ledger(&cluster, paced));
    assert_eq!(report["publish"]["messages"], 100, "{report}");
    assert_eq!(report["read_back"]["messages"], 150, "{report}");

    for (words, reason) in [
        ("--ensemble 4", "writable bookies is 3"),
        ("--write-quorum 1", "3/1/2"),
    ] {
        assert_refused(Process::spawn(&mut ledger(&cluster, words)), &[reason]);
    }
    assert_eq!(ledger_count(&cluster), 0);
    cluster.stop_all();
    assert!(cluster.nodes.iter().all(|it| it.holdings().is_empty()));
}

#[test]
fn perf_ledger_cleans_up_after_ctrl_c_and_after_a_killed_run_but_not_a_live_one() {
    let cluster = Cluster::start(&BOOKIES, &[]);
    let endless = |count| format!("--ledgers {count} --rate 100 --duration 1h");
    let mut live = Process::spawn(&mut ledger(&cluster, &endless(1)));
    let mut killed = Process::spawn(&mut ledger(&cluster, &endless(2)));
    wait_for_ledgers(&cluster, 3..);
    killed.end_with(Signal::KILL);
    let deleted = eventually(|| {
        let (_, report) = outcome(ledger(&cluster, "--clean-up"));
        let deleted = report["deleted_ledgers"].as_u64().filter(|&it| it > 0);
        deleted.ok_or("the killed run still has its lease".to_owned())
    });
    assert_eq!((deleted, ledger_count(&cluster)), (2, 1));

    assert_eq!(live.end_with(Signal::INT).code(), Some(1));
    assert_eq!(live.log(), ["error: interrupted before the end"]);
    assert_eq!(ledger_count(&cluster), 0);
}

fn metadata(cluster: &Cluster, words: &str) -> Command {
    let address = cluster[0].peer_address();
    perf(&format!(
        "metadata --metadata coord://{address} --cluster-name test {words}"
    ))
}

fn lines_of(history: &Path) -> Vec<Value> {
    let text = std::fs::read_to_string(history).unwrap_or_default();
    let whole = text.split_inclusive('\n').filter(|it| it.ends_with('\n'));
    whole.map(|it| serde_json::from_str(it).unwrap()).collect()
}

#[test]
fn perf_metadata_records_all_that_it_counts_and_leaves_only_shared_keys() {
    let (cluster, directory) = (Cluster::start(&["coord"], &[]), scratch());
    let path = |name: &str| directory.path().join(name);
    let recording = |name: &str, words: &str| {
        let mut command = metadata(&cluster, words);
        command.arg("--history").arg(path(name));
        command
    };
    // A run's history begins with how it found each of the 128 shared keys.
    let found_by = |name: &str| {
        let (code, _) = outcome(recording(name, "--shared --duration 1ns"));
        let lines = lines_of(&path(name));
        assert_eq!((code, lines.len()), (0, 128));
        Vec::from_iter(lines.into_iter().filter(|it| !it["value"].is_null()))
    };

    let mut rivals = recording("rivals", "--shared --clients 6 --duration 1h --json");
    let mut rivals = Process::spawn(rivals.stdout(File::create(path("report")).unwrap()));
    let ended = |how: &str| {
        let lines = lines_of(&path("rivals")).into_iter();
        Vec::from_iter(lines.filter(|it| it["outcome"] == how))
    };
    eventually(|| {
        let is_enough = ended("applied").len() >= 30 && !ended("rejected").is_empty();
        is_enough.then_some(()).ok_or("too few commits".to_owned())
    });
    assert_eq!(rivals.end_with(Signal::INT).code(), Some(0));
    let report: Value = serde_json::from_slice(&std::fs::read(path("report")).unwrap()).unwrap();
    let count = |name: &str| report[name]["samples"].as_u64().unwrap_or(0) as usize;
    let mut applied = ended("applied");
    assert_eq!(count("write") + count("comparison"), applied.len());
    assert_eq!(count("rejection"), ended("rejected").len());

    let mut written = BTreeMap::new();
    applied.sort_by_key(|it| it["revision"].as_u64());
    for commit in &applied {
        for write in commit["writes"].as_array().unwrap() {
            let key = (commit["pair"].as_u64(), write["key"].as_u64());
            written.insert(key, [&write["value"], &commit["revision"]]);
        }
    }
    written.retain(|_, [value, _]| !value.is_null());
    let found = found_by("after");
    let found = found.iter().map(|read| {
        let key = (read["pair"].as_u64(), read["key"].as_u64());
        (key, [&read["value"], &read["revision"]])
    });
    assert_eq!(BTreeMap::from_iter(found), written);

    let (code, report) = outcome(metadata(&cluster, "--clients 3 --duration 100ms"));
    assert_eq!((code, &report["rejection"]), (0, &Value::Null), "{report}");
    assert_eq!(found_by("at last"), Vec::<Value>::new());

    for (mut command, reason) in [
        (recording("rivals", ""), "File exists"),
        (metadata(&cluster, "--size 7B"), "from 8B to 64KiB"),
    ] {
        assert_refused(Process::spawn(&mut command), &[reason]);
    }
    let mut no_url = Process::spawn(&mut perf("metadata --metadata 127.0.0.1:1"));
    assert_eq!(no_url.wait().code(), Some(2));
    assert!(no_url.log()[0].contains("expected coord://"));
}

fn quorum(cluster: &Cluster, words: &str) -> Command {
    let address = cluster.broker().http_address;
    perf(&format!(
        "quorum --admin-url http://{address} --partitions 2 --rounds 1 --pause 0s {words}"
    ))
}

#[test]
fn perf_quorum_recommends_what_can_be_applied_and_leaves_nothing_behind() {
    let mut cluster = Cluster::plan(&["coord,broker,bookie", "broker,bookie", "bookie"], &[]);
    for (node, rack) in cluster.nodes.iter_mut().zip(["a", "a", "b"]) {
        node.with(&["--rack", rack, "--set", "log.rollover_entries=1000"]);
    }
    cluster.start_all();
    let tenants = || cluster.broker().get_json("/admin/v2/tenants");
    let before = tenants();
    let brief = "--duration 100ms --size 16KiB --rate 20";

    let words = format!("{brief} --quorums 3/3/1,2/2/2,3/3/2 --latency 1m");
    let (code, report) = outcome(quorum(&cluster, &words));
    assert_eq!((code, &report["recommended"]), (0, &json!("2/2/2")));
    let [careless, chosen, _] = &report["quorums"].as_array().unwrap()[..] else {
        panic!("{report}")
    };
    assert_eq!(careless["misses"], json!(["destroyed", "down"]));
    assert!(chosen["measured"]["ledgers_checked"].as_u64().unwrap() >= 4);
    assert!(chosen["measured"]["latency_us"]["p99"]["median"].as_f64() > Some(0.0));
    let disk = chosen["derived"]["bytes_per_payload_byte"]["disk"].as_f64();
    assert!((2.005..2.05).contains(&disk.unwrap()), "{report}");
    assert_eq!(chosen["derived"]["survives_racks"]["destroyed"], 1);

    let apply = report["apply"].as_str().unwrap().replace('\'', "");
    let apply = apply.replace("TENANT/NAMESPACE", "public/default");
    cluster[0].run(&apply["geminga ".len()..]).unwrap();
    let policy = "/admin/v2/namespaces/public/default/persistence";
    assert_eq!(cluster.broker().get_json(policy)["bookkeeperEnsemble"], 2);

    let words = format!("{brief} --quorums 2/2/2 --latency 1ns");
    let (code, report) = outcome(quorum(&cluster, &words));
    assert_eq!((code, &report["recommended"]), (1, &Value::Null));
    assert_eq!(report["quorums"][0]["misses"], json!(["latency"]));
    for (words, reason) in [
        ("--of racks", "none survives"),
        ("--quorums 4/3/2", "writable bookies is 3"),
    ] {
        assert_refused(Process::spawn(&mut quorum(&cluster, words)), &[reason]);
    }
    assert_eq!(tenants(), before);
    wait_for_ledgers(&cluster, 0..=0);
}

#[test]
fn perf_quorum_cleans_up_after_any_signal_and_touches_nothing_of_the_users() {
    let cluster = Cluster::start(&["coord,broker,bookie", "bookie", "bookie"], &[]);
    let broker = cluster.broker();
    let stored = publish(broker, "orders", 0..20);
    let state = || {
        let paths = ["tenants", "namespaces/public/default"];
        paths.map(|it| broker.get_json(&format!("/admin/v2/{it}")))
    };
    let (before, ledgers) = (state(), ledger_count(&cluster));
    let endless = || quorum(&cluster, "--duration 1h --size 1B");
    // Under nohup the sweep would inherit an ignored SIGHUP. A handled one is reset for it.
    signal_hook::flag::register(Signal::HUP.as_raw(), Default::default()).unwrap();
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let mut sweep = Process::spawn(&mut endless());
        wait_for_ledgers(&cluster, ledgers + 1..);
        assert_eq!(sweep.end_with(signal).code(), Some(1), "{signal:?}");
        assert_eq!(state(), before);
        wait_for_ledgers(&cluster, ledgers..=ledgers);
    }

    // Nobody reads its progress, as after `2>&1 | head`.
    let brief = "--duration 50ms --size 16KiB --rate 20 --quorums 3/3/2";
    let (_, unread) = std::io::pipe().unwrap();
    let status = quorum(&cluster, brief).stderr(unread).status().unwrap();
    assert_eq!((status.code(), state()), (Some(0), before.clone()));
    wait_for_ledgers(&cluster, ledgers..=ledgers);

    let mut killed = Process::spawn(&mut endless());
    wait_for_ledgers(&cluster, ledgers + 1..);
    killed.end_with(Signal::KILL);
    let (_, report) = outcome(quorum(&cluster, brief));
    let warnings = report["warnings"].to_string();
    let advice = warnings
        .split('`')
        .nth(1)
        .expect(&warnings)
        .replace('\'', "");
    cluster[0].run(&advice["geminga ".len()..]).unwrap();
    assert_eq!(state(), before);
    wait_for_ledgers(&cluster, ledgers..=ledgers);
    assert_eq!(read_all(broker, "orders"), stored);
}

#[test]
fn neither_tool_fills_a_small_disk() {
    let flags = ["--set", "storage.capacity_bytes=64MiB"];
    let cluster = Cluster::start(&["coord,broker,bookie", "bookie", "bookie"], &flags);
    let endless = "--duration 1h --size 64KiB";
    let (code, report) = outcome(ledger(&cluster, &format!("{endless} --warm-up 1h")));
    assert_eq!((code, &report["cut_short"]), (0, &json!(true)), "{report}");
    let written = report["read_back"]["payload_bytes"].as_u64().unwrap();
    assert!((1 << 20..16 << 20).contains(&written), "{report}");

    let (code, report) = outcome(quorum(&cluster, &format!("{endless} --quorums 3/3/2")));
    assert_eq!(code, 0, "{report}");
    assert!(report["warnings"].to_string().contains("cut short"));
    for node in &cluster.nodes {
        let log = node.server().process.log().concat();
        assert!(!log.contains("is full"), "{log}");
    }
}

#[test]
fn perf_run_deletes_its_subscription_on_any_signal_to_stop() {
    let data = scratch();
    let server = Server::start(&mut standalone(&data));
    publish(&server, "perf", ["so that it exists"]);
    let subscriptions =
        || server.get_json("/admin/v2/persistent/public/default/perf/subscriptions");
    // Under nohup the run would inherit an ignored SIGHUP. A handled one is reset for it.
    signal_hook::flag::register(Signal::HUP.as_raw(), Default::default()).unwrap();
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let words = format!("run --url {} --rate 10 --duration 1h", server.url());
        let mut run = Process::spawn(&mut perf(&words));
        eventually(|| match run.log().concat().contains("received") {
            true => Ok(()),
            false => Err("it has shown no progress".to_owned()),
        });
        assert_ne!(subscriptions(), json!([]));
        assert_eq!(run.end_with(signal).code(), Some(1), "{signal:?}");
        eventually(|| match subscriptions() {
            left if left == json!([]) => Ok(()),
            left => Err(format!("{signal:?} left {left}")),
        });
    }
}

fn transactions(server: &Server, words: &str) -> Command {
    perf(&format!("transactions --url {} {words}", server.url()))
}

#[test]
fn perf_transactions_counts_what_it_has_committed_and_leaves_no_subscription() {
    let data = scratch();
    let server = Server::start(&mut standalone(&data));
    let route = |topic: &str| format!("/admin/v2/persistent/public/default/t-{topic}");
    let keeps_all = format!("{}/subscription/keeps-all", route("2"));
    assert_eq!(server.http("PUT", &keeps_all, "").0, 204);

    let words = "--topic t --topics 3 --at-once 4 --duration 200ms";
    let (code, report) = outcome(transactions(&server, words));
    assert_eq!(code, 0, "{report}");
    let committed = read_all(&server, "t-2").len();
    assert!(committed >= 4);
    assert_eq!(report["transactions"], committed);
    assert_eq!(report["commit"]["samples"], committed);
    assert_eq!(report["delivery"]["samples"], 3 * committed);
    for topic in ["in", "0", "1"] {
        let left = server.get_json(&format!("{}/subscriptions", route(topic)));
        assert_eq!(left, json!([]));
    }
}

#[test]
fn perf_transactions_says_so_when_the_broker_has_none() {
    let data = scratch();
    let server = Server::start(standalone(&data).args(["--set", "transactions.enabled=false"]));
    let process = Process::spawn(&mut transactions(&server, ""));
    assert_refused(process, &["ransactions"]);
}
