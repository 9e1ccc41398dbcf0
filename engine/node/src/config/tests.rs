use std::collections::BTreeSet;
use std::path::Path;

use bytesize::{GIB, MIB};
use clap::{CommandFactory, Parser};
use tempfile::NamedTempFile;

use super::layers::{PROFILE_KEY, Schema, built_in_profile, profile};
use super::*;

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    flags: Flags,
}

fn four_cores() -> Machine {
    Machine {
        cpus: vec![0, 1, 2, 5],
        parallelism: 4,
        memory_bytes: 16 * GIB,
        descriptors: 1 << 20,
    }
}

fn load_on(machine: &Machine, flags: &str, variables: &[(&str, &str)]) -> Result<Config> {
    let words = ["geminga"].into_iter().chain(flags.split_whitespace());
    let variables = variables.iter().map(|&(k, v)| (k.into(), v.into()));
    Config::load_for(machine, &CommandLine::parse_from(words).flags, variables)
}

fn load(flags: &str, variables: &[(&str, &str)]) -> Keys {
    load_on(&four_cores(), flags, variables).unwrap().keys
}

fn refusal(flags: &str, variables: &[(&str, &str)]) -> String {
    let error = load_on(&four_cores(), flags, variables).err();
    error.expect("it was accepted").to_string()
}

fn file(contents: impl AsRef<[u8]>) -> (NamedTempFile, String) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    let path = file.path().display().to_string();
    (file, path)
}

fn schema() -> Schema {
    Schema::new(&built_in_profile(PROFILES[0]).unwrap()).unwrap()
}

#[test]
fn each_source_beats_those_below_it() {
    let (_keep, profile) = file("port = 1\nhttp_port = 1\nshards = 1\ndata_dir = 'profile'");
    let (_keep, config) = file(format!(
        "profile = '{profile}'\nport = 2\nhttp_port = 2\nshards = 2"
    ));
    let variables = [
        ("GEMINGA_CONFIG", &*config),
        ("GEMINGA_PORT", "3"),
        ("GEMINGA_HTTP_PORT", "3"),
    ];
    for flags in ["--port 4", "--set port=4", "--set port=4 --port 5"] {
        let keys = load(flags, &variables);
        assert_eq!((keys.port, keys.http_port, keys.shards), (4, 3, Some(2)));
        assert_eq!(keys.storage_dirs()[0], Path::new("profile/storage"));
    }
}

#[test]
fn the_key_decides_whether_text_is_a_number() {
    let keys = load(
        "--cluster-name 1.50 --data-dir true --set broker.auto_create_topics=false",
        &[("GEMINGA_BROKER_MAX_MESSAGE_BYTES", "4096\r")],
    );
    assert_eq!(keys.cluster_name.0, "1.50");
    assert_eq!(keys.data_dir, Path::new("true"));
    assert!(!keys.broker.auto_create_topics);
    assert_eq!(keys.broker.max_message_bytes, ByteSize::kib(4));
}

#[test]
fn excluded_namespaces_are_a_list_like_any_other() {
    for list in ["a/b,c/d", r#"["a/b","c/d"]"#] {
        let flags = format!("--set broker.balance_excluded_namespaces={list}");
        let excluded = load(&flags, &[]).broker.balance_excluded_namespaces;
        assert_eq!(excluded.as_deref(), Some("a/b,c/d"));
    }
}

#[test]
fn an_unknown_key_names_its_source_and_the_nearest() {
    assert_eq!(
        refusal("--set http-port=1", &[]),
        "unknown key http-port from --set; did you mean http_port?"
    );
    assert_eq!(
        refusal("", &[("GEMINGA_SHARD", "1")]),
        "unknown variable GEMINGA_SHARD in the environment; did you mean GEMINGA_SHARDS?"
    );
    for (text, key, nearest) in [
        ("[broker]\nport = 1", "broker.port", "port"),
        ("[ssl]\nport = 1", "ssl.port", "tls.port"),
        (
            "auto_create_topics = true",
            "auto_create_topics",
            "broker.auto_create_topics",
        ),
        (
            "brokr.max_conections = 1",
            "brokr.max_conections",
            "broker.max_connections",
        ),
    ] {
        let (_keep, path) = file(text);
        assert_eq!(
            refusal(&format!("--profile {path}"), &[]),
            format!("unknown key {key} from the profile {path}; did you mean {nearest}?")
        );
    }
}

#[test]
fn variables_of_tests_and_of_kubernetes_are_not_ours() {
    let keys = load(
        "",
        &[
            ("GEMINGA_SEED", "7"),
            ("GEMINGA_SEEDS", "100"),
            ("GEMINGA_TEST_ANYTHING", "1"),
            ("GEMINGA_PORT", "tcp://10.0.0.1:1"),
            ("GEMINGA_HTTP_PORT", "tcp://10.0.0.2:2"),
            ("GEMINGA_PORT_1_TCP_ADDR", "10.0.0.1"),
            ("GEMINGA_PORT_1_TCP_PROTO", "tcp"),
            ("GEMINGA_SERVICE_HOST", "10.0.0.1"),
            ("GEMINGA_BROKER_SERVICE_PORT_PULSAR", "1"),
            ("GEMINGA_SHARDS", ""),
        ],
    );
    assert_eq!((keys.port, keys.http_port, keys.shards), (6650, 8080, None));
}

#[test]
fn a_bad_value_names_the_key_the_source_and_the_fix() {
    assert_eq!(
        refusal("", &[("GEMINGA_PORT", "70000")]),
        "bad value 70000 for port from the variable GEMINGA_PORT: \
         expected a whole number from 0 to 65535"
    );
    for (flags, expected) in [
        (
            "--memory lots",
            "memory from --memory: expected a size such",
        ),
        (
            "--memory 512",
            "at least 32.0 MiB with shards = 1, but is 512 B (memory is from --memory)",
        ),
        (
            "--bind 0.0.0.0:6650",
            "bind from --bind: expected an IP address without a port",
        ),
        ("--advertise host:6650", "without a scheme or a port"),
        ("--cluster-name a/b", "expected a name made of"),
        ("--log-level loud", "expected one of `error`"),
        ("--cpus 2-1", "such as 0-3,8"),
        ("--cpus 0-2,1", "no CPU twice"),
        (
            "--cpus 3",
            "may use only [0, 1, 2, 5] (cpus is from --cpus)",
        ),
        ("--shards 0", "between 1 and 256 (shards is from --shards)"),
        (
            "--port 8080",
            "must differ, but both are 8080 (port is from --port)",
        ),
        ("--set data_dir=", "data_dir from --set: it cannot be empty"),
        (
            "--set broker.auto_create_topics=yes",
            "expected true or false",
        ),
        (
            "--set broker.max_connections=0",
            "(broker.max_connections is from --set)",
        ),
        ("--set port", "write it as --set KEY=VALUE"),
        (
            "--profile nvme2",
            "nor one of the built-in profiles: default",
        ),
        (
            "--config /nowhere.toml",
            "cannot read the configuration file /nowhere.toml",
        ),
    ] {
        let message = refusal(flags, &[]);
        assert!(message.contains(expected), "{flags}: {message}");
    }
}

#[test]
fn a_file_from_windows_reads_like_a_clean_one() {
    let (_keep, path) =
        file("\u{feff}port = 1\r\n\r\n# Note\r\n[broker]\r\nmax_connections = 2\r\n");
    for flag in ["--config", "--profile"] {
        let keys = load(&format!("{flag} {path}"), &[]);
        assert_eq!((keys.port, keys.broker.max_connections), (1, 2));
    }
}

#[test]
fn a_file_that_cannot_be_used_names_the_cause() {
    for (contents, expected) in [
        (&b"\xff\xfep\0"[..], "save it as UTF-8"),
        (
            b"port = 1\nmemory = 512MiB\n",
            "at line 2, \"memory = 512MiB\"",
        ),
        (b"port =\xc2\xa01", "no-break space"),
        (b"\xc2\xa0port = 1", "no-break space"),
        (b"port = 1\rshards = 1\r", "carriage return"),
        (b"port = '1'", "without quotes"),
        (b"config = 'other.toml'", "pass --config instead"),
    ] {
        let (_keep, path) = file(contents);
        let message = refusal(&format!("--config {path}"), &[]);
        assert!(message.contains(expected), "{message}");
        assert!(message.contains(&path), "{message}");
    }
}

#[test]
fn shards_and_memory_fit_the_machine() {
    let plan = |machine: &Machine, flags| {
        let resources = load_on(machine, flags, &[]).unwrap().resources;
        (resources.shard_cpus, resources.memory_bytes as u64 / MIB)
    };
    let roomy = four_cores();
    assert_eq!(plan(&roomy, ""), (vec![0, 1, 2, 5], 1024));
    assert_eq!(plan(&roomy, "--cpus 5,1-2"), (vec![5, 1, 2], 768));
    assert_eq!(
        plan(&roomy, "--cpus [1,2] --shards 3"),
        (vec![1, 2, 1], 768)
    );
    assert_eq!(plan(&roomy, "--memory 64MiB"), (vec![0, 1], 64));

    let container = Machine {
        parallelism: 2,
        memory_bytes: 512 * MIB,
        ..four_cores()
    };
    assert_eq!(plan(&container, ""), (vec![0, 1], 256));
}

#[test]
fn clients_get_only_the_descriptors_that_storage_does_not_need() {
    let plan = |descriptors, flags| {
        let machine = Machine {
            descriptors,
            ..four_cores()
        };
        load_on(&machine, flags, &[]).map(|Config { resources: it, .. }| {
            let shards = it.shard_cpus.len();
            (shards, it.pulsar_connections_max, it.http_connections_max)
        })
    };
    assert_eq!(plan(1 << 20, "").unwrap(), (4, 100_000, 4096));
    assert_eq!(plan(1024, "").unwrap(), (4, 192, 64));
    assert_eq!(plan(512, "").unwrap(), (2, 48, 16));
    let refusal = plan(511, "--shards 2").unwrap_err().to_string();
    assert!(refusal.contains("at least 512") && refusal.contains("ulimit -n"));
}

#[test]
fn every_flag_is_a_key_and_every_key_has_its_own_variable() {
    let keys = schema().keys;
    let command = CommandLine::command();
    let flags = command.get_arguments().map(|flag| flag.get_id().as_str());
    let mut flags: Vec<_> = flags.filter(|&flag| flag != "set").collect();
    flags.sort_unstable();
    let top_level: Vec<_> = keys.iter().filter(|key| !key.contains('.')).collect();
    assert_eq!(flags, top_level);

    let variables: BTreeSet<_> = keys.iter().map(|key| sources::variable_name(key)).collect();
    assert_eq!(variables.len(), keys.len());
}

#[test]
fn every_key_of_a_profile_changes_a_default_and_says_where_its_value_came_from() {
    let tree = |flags: &str| serde_json::to_value(load(flags, &[])).unwrap();
    let defaults = sources::leaves(tree(""));
    let files = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../hw-profiles");
    assert_eq!(files.read_dir().unwrap().count(), PROFILES.len());
    for &(name, text) in &PROFILES[1..] {
        let flags = format!("--profile {name}");
        load(&flags, &[]).check_standalone().unwrap();
        let mut changed = sources::leaves(tree(&flags));
        changed.retain(|it| !defaults.contains(it) && it.0 != PROFILE_KEY);
        let changed: BTreeSet<_> = changed.into_iter().map(|(key, _)| key).collect();
        let listed = profile(name).unwrap().into_iter().map(|it| it.key);
        assert_eq!(changed, listed.collect(), "{name}");

        let begins = |it: &&str| it.starts_with("# Measured: ") || it.starts_with("# Derived: ");
        assert_eq!(text.lines().filter(begins).count(), changed.len(), "{name}");
        assert!(include_str!("../../../../docs/tuning.md").contains(&format!("/{name}.toml)")));
    }
}

#[test]
fn the_manual_holds_the_reference() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/settings.md");
    let manual = std::fs::read_to_string(path).unwrap();
    let fix = "run `geminga settings > docs/settings.md`";
    assert!(manual == reference().unwrap(), "{fix}");
}

#[test]
fn the_reference_explains_every_key_and_states_its_default() {
    let (reference, command) = (reference().unwrap(), CommandLine::command());
    let defaults = serde_json::to_value(load("", &[])).unwrap();
    let mut listed = Vec::new();
    for row in reference.lines().filter(|line| line.starts_with("| `")) {
        let cells: Vec<&str> = row.split(" | ").collect();
        let key = cells[0].trim_matches(['|', ' ', '`']);
        listed.push(key);
        assert!(cells[2].ends_with('.'), "it needs a sentence: {row}");
        if cells[1] == "unset" {
            continue;
        }
        let default = cells[1].trim_matches('`');
        assert!(!default.ends_with('B') || !default.contains('.'), "{row}");
        let stated = load(&format!("--set {key}={default}"), &[]);
        assert_eq!(stated.broker.max_message_bytes, ByteSize::kib(5122));
        assert_eq!(serde_json::to_value(stated).unwrap(), defaults, "{row}");
        if let Some(flag) = command.get_arguments().find(|flag| flag.get_id() == key) {
            let help = flag.get_help().unwrap().to_string();
            assert!(help.contains(&format!("[default: {default}]")), "{help}");
        }
    }
    listed.sort_unstable();
    let mut keys = schema().keys;
    keys.sort_unstable();
    assert_eq!(listed, keys);
    for name in geminga_broker::policy::dynamic::names() {
        assert!(reference.contains(&format!("HTTP `{name}`")), "{name}");
    }
}

#[test]
fn a_tls_key_that_would_do_nothing_is_refused() {
    const ON: &str = "--set tls.cert_file=a --set tls.key_file=b";
    for (flags, expected) in [
        ("--set tls.only=true".into(), "tls.only needs tls.cert_file"),
        ("--set tls.port=6651".into(), "tls.port needs tls.cert_file"),
        (
            format!("{ON} --set auth.certificates=true"),
            "auth.certificates needs tls.client_ca_file",
        ),
        ("--set tls.cert_file=a".into(), "needs tls.key_file"),
        (
            format!("{ON} --set tls.require_client_certificate=true"),
            "needs tls.client_ca_file",
        ),
        (format!("{ON} --port 6651"), "port and tls.port must differ"),
        (
            format!("{ON} --set tls.port=8443"),
            "tls.port and tls.http_port must differ",
        ),
    ] {
        let error = refusal(&flags, &[]);
        assert!(error.contains(expected), "{error}");
    }
    load("--port 6651", &[]);
    load(
        &format!("{ON} --set tls.only=true --set tls.port=6650"),
        &[],
    );
}

#[test]
fn a_zookeeper_url_may_end_with_a_path() {
    let servers = || vec!["zk1:2181".to_owned(), "zk2:2182".to_owned()];
    for (typed, path) in [("", ""), ("/", ""), ("/apps/one/", "/apps/one")] {
        let keys = load(&format!("--metadata zk://zk1:2181,zk2:2182{typed}"), &[]);
        let url = MetadataUrl::ZooKeeper(servers(), path.into());
        assert_eq!(keys.metadata.as_ref(), Some(&url));
        assert_eq!(String::from(url), format!("zk://zk1:2181,zk2:2182{path}"));
    }
    let password = "--set zookeeper.password_file=file";
    for (flags, expected) in [
        ("zk://zk1/geminga".into(), "zk://HOST:PORT"),
        ("zk://zk1:2181/a,zk2:2181/a".into(), "such as /apps/geminga"),
        ("etcd://etcd1:2379/geminga".into(), "etcd://HOST:PORT"),
        (format!("zk://zk1:2181 {password}"), "go together"),
        (
            format!("zk://zk1:2181 {password} --set zookeeper.user=a:b"),
            "without a colon",
        ),
        (
            format!("etcd://etcd1:2379 {password} --set zookeeper.user=a"),
            "need --metadata zk://",
        ),
    ] {
        let error = refusal(&format!("--metadata {flags}"), &[]);
        assert!(error.contains(expected), "{flags}: {error}");
    }
}

#[test]
fn a_secret_in_the_wrong_place_is_not_repeated() {
    let (_keep, unquoted) = file("[etcd]\npassword = hunter2");
    let pem = "-----BEGIN PRIVATE KEY-----\nhunter2\n-----END PRIVATE KEY-----";
    for (error, expected) in [
        (
            refusal("", &[("GEMINGA_TLS_KEY_FILE", pem)]),
            "save it in a file",
        ),
        (
            refusal("--set auth.token_secret_file=data:;base64,hunter2", &[]),
            "save it in a file",
        ),
        (
            refusal("--metadata etcd://root:hunter2@etcd1:2379", &[]),
            "for metadata",
        ),
        (refusal(&format!("--config {unquoted}"), &[]), "line 2"),
    ] {
        assert!(
            error.contains(expected) && !error.contains("hunter2"),
            "{error}"
        );
    }
}
