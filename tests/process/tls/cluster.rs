//! Nodes with TLS for their clients and for each other, from two CAs.

use geminga_auth::sign_hs256;

use super::*;
use crate::cluster::nodes::{Cluster, Node};
use crate::support::certificates::Authority;
use crate::support::{assert_refused, request};

pub(super) const SECRET: &str = "a secret that only these tests know of";
const ROLES: [&str; 3] = ["coord,bookie", "broker,bookie", "broker,bookie"];

pub(super) const PEER: &str =
    "peer.transport=tls peer.ca_file=nodes.pem peer.cert_file=node.pem peer.key_file=node.key";
pub(super) const TLS: &str =
    "tls.cert_file=server.pem tls.key_file=server.key tls.port=16651 tls.http_port=18443";
pub(super) const AUTH: &str = "auth.token_secret_file=secret auth.superuser_roles=root";

pub(super) struct Planned {
    pub cluster: Cluster,
    pub nodes: Authority,
    pub public: Authority,
}

pub(super) fn plan(roles: &[&str], settings: &[&str]) -> Planned {
    let flags = settings
        .iter()
        .flat_map(|it| it.split(' '))
        .flat_map(|it| ["--set", it]);
    let cluster = Cluster::plan(roles, &Vec::from_iter(flags));
    let (nodes, public) = (Authority::new("nodes"), Authority::new("public"));
    for node in &cluster.nodes {
        node.certify(&nodes);
        public
            .issue("server", &[&node.host.to_string()])
            .save(&node.dir, "server");
        std::fs::write(node.dir.join("public.pem"), public.pem()).unwrap();
        std::fs::write(node.dir.join("secret"), SECRET).unwrap();
    }
    Planned {
        cluster,
        nodes,
        public,
    }
}

pub(super) fn https(node: &Node, path: &str) -> String {
    format!("https://{}:18443{path}", node.host)
}

pub(super) fn start_all(cluster: &mut Cluster) {
    cluster.nodes.iter_mut().for_each(Node::spawn);
    for node in &cluster.nodes {
        await_line(&node.server().process, " ready ");
    }
}

/// A topic of the second broker's, the first of some to be looked up there.
fn topic_of_last_node(cluster: &Cluster, root: &Https) -> String {
    let mut numbers = 0..;
    eventually(|| {
        let topic = format!("persistent/public/default/t{}", numbers.next().unwrap());
        let found = root.json(&https(&cluster[1], &format!("/lookup/v2/topic/{topic}")));
        let owner = cluster.node_at(found["brokerUrlTls"].as_str().unwrap());
        (owner == 2)
            .then_some(topic)
            .ok_or("one broker has them all".into())
    })
}

#[test]
fn over_quic_a_lookup_leads_to_the_owner_and_to_its_shard() {
    let Planned {
        mut cluster,
        public,
        ..
    } = plan(&ROLES, &[TLS, "tls.quic=true"]);
    cluster[2].with(&["--shards", "2"]);
    cluster.start_all();
    let root = Https {
        connector: public.connector(None),
        token: None,
    };
    let topic = topic_of_last_node(&cluster, &root);
    let (name, url) = (
        topic.replacen('/', "://", 1),
        format!("pulsar+quic://{}:16651", cluster[1].host),
    );
    round_trip_at(&url, &root.connector, Login::certificate(), &name).unwrap();

    let route = run(async {
        secure_client(&url, &root.connector, None)
            .lookup(&name)
            .await
    });
    let found = root.json(&https(&cluster[2], &format!("/lookup/v2/topic/{topic}")));
    assert_eq!(
        found["brokerUrlTls"],
        format!("pulsar+ssl://{}", route.unwrap().dial)
    );
}

#[test]
fn redirects_keep_their_scheme_and_each_shard_has_a_port_for_tls() {
    let Planned {
        mut cluster,
        public,
        ..
    } = plan(&ROLES, &[TLS, "shard_port_base=17000"]);
    cluster[2].with(&["--shards", "2"]);
    cluster.start_all();
    let root = Https {
        connector: public.connector(None),
        token: None,
    };
    let (topic, owner) = (topic_of_last_node(&cluster, &root), cluster[2].host);
    let lookup = format!("/lookup/v2/topic/{topic}");

    let secure = root.send("GET", &https(&cluster[1], &lookup), "").unwrap();
    assert_eq!(secure.status, 307);
    assert!(
        secure
            .location
            .unwrap()
            .starts_with(&https(&cluster[2], &lookup))
    );
    let plain = request(
        "GET",
        &format!("http://{}{lookup}", cluster[1].server().http_address),
        "",
    )
    .unwrap();
    assert!(
        plain.headers()["location"]
            .to_str()
            .unwrap()
            .starts_with(&format!("http://{owner}:18080/"))
    );

    let name = topic.replacen('/', "://", 1);
    let ask = |address| {
        look_up(
            &mut greet(&root.connector, address, Default::default()).unwrap(),
            &name,
        )
    };
    let redirect = ask((cluster[1].host, 16651).into());
    assert_eq!(redirect.broker_service_url(), cluster[2].url());
    assert_eq!(
        redirect.broker_service_url_tls(),
        format!("pulsar+ssl://{owner}:16651")
    );
    let found = ask(address(redirect.broker_service_url_tls()));
    let [plain, secure] = [found.broker_service_url(), found.broker_service_url_tls()].map(address);
    assert!(
        matches!(
            (plain.port(), secure.port()),
            (17000, 17002) | (17001, 17003)
        ),
        "{found:?}"
    );
    assert_eq!(
        root.json(&https(&cluster[1], &lookup))["brokerUrlTls"],
        found.broker_service_url_tls()
    );
    greet(&root.connector, secure, Default::default())
        .unwrap()
        .open_producer(&name);
    assert_eq!(
        root.send("GET", &https(&cluster[0], "/status.html"), "")
            .unwrap()
            .status,
        200
    );
}

#[test]
fn brokers_with_no_plain_port_and_no_client_certificate_ask_each_other_and_fail_over() {
    let strict = "tls.only=true tls.client_ca_file=public.pem tls.require_client_certificate=true";
    let Planned {
        mut cluster,
        nodes,
        public,
    } = plan(
        &ROLES,
        &[PEER, TLS, AUTH, strict, "cluster.lease_seconds=600"],
    );
    start_all(&mut cluster);
    for server in cluster.nodes.iter().map(Node::server) {
        assert!(
            [server.address, server.http_address]
                .iter()
                .all(|it| std::net::TcpStream::connect(it).is_err())
        );
    }
    let root = Https {
        connector: public.connector(Some(&public.issue("alice", &[]))),
        token: Some(sign_hs256(SECRET.as_bytes(), "root", None)),
    };
    let topic = topic_of_last_node(&cluster, &root);

    let (name, token) = (
        topic.replacen('/', "://", 1),
        Login::token(root.token.clone().unwrap()),
    );
    round_trip(
        (cluster[1].host, 16651).into(),
        &root.connector,
        token,
        &name,
    )
    .unwrap();

    let wide = https(&cluster[1], "/admin/v2/persistent/public/default/wide");
    assert_eq!(
        root.send("PUT", &format!("{wide}/partitions"), "16")
            .unwrap()
            .status,
        204
    );
    let created = root
        .send("PUT", &format!("{wide}/subscription/s"), "")
        .unwrap();
    assert_eq!(created.status, 204, "{}", created.body);
    let stats = root.json(&format!("{wide}/partitioned-stats"));
    assert_eq!(stats["partitions"].as_object().unwrap().len(), 16);
    let owner_of = |topic: &str| {
        let found = root.json(&https(&cluster[1], &format!("/lookup/v2/topic/{topic}")));
        cluster.node_at(found["brokerUrlTls"].as_str().unwrap())
    };
    assert!(
        (0..16).any(
            |index| owner_of(&format!("persistent/public/default/wide-partition-{index}")) == 2
        )
    );

    // A node's certificate is no client's, and a client's is no node's.
    let status = |trusts: &Authority, issuer: &Authority, alpn: &[&[u8]]| {
        let mut config = (*trusts.connector(Some(&issuer.issue("root", &[]))).config()).clone();
        config.alpn_protocols = alpn.iter().map(|name| name.to_vec()).collect();
        let connector = std::sync::Arc::new(config).into();
        let answer = Https {
            connector,
            token: None,
        }
        .send("GET", &https(&cluster[1], "/admin/v2/tenants"), "");
        answer.ok().map(|it| it.status)
    };
    assert_eq!(status(&public, &nodes, &[]), None);
    assert_eq!(status(&nodes, &public, &[b"geminga-peer"]), None);
    assert_eq!(status(&nodes, &nodes, &[b"geminga-peer"]), Some(200));

    // Its lease has long to run, so only a knock at its port can tell that it has gone.
    cluster[2].kill();
    let lookup = https(&cluster[1], &format!("/lookup/v2/topic/{topic}"));
    eventually(|| match root.send("GET", &lookup, "").unwrap() {
        Answer { status: 200, .. } => Ok(()),
        other => Err(other.body),
    });
}

#[test]
fn a_node_is_refused_a_start_that_would_leave_its_peer_port_open_to_clients() {
    let under_nodes_ca = "tls.client_ca_file=nodes.pem";
    let cases: [(&[&str], &[&str]); 4] = [
        (
            &[AUTH],
            &["authenticates clients needs mutual TLS", "peer.transport"],
        ),
        (&[TLS, "tls.only=true"], &["tls.only", "peer.transport"]),
        (
            &[PEER, TLS, under_nodes_ca],
            &["could pass for a node's", "a CA of their own"],
        ),
        (
            &[PEER, "peer.transport=tcp"],
            &["only for peer.transport = tls or quic"],
        ),
    ];
    for (settings, expected) in cases {
        let cluster = plan(&["coord,bookie"], settings).cluster;
        assert_refused(Process::spawn(&mut cluster[0].command()), expected);
    }
}

#[test]
fn both_sides_of_a_mismatch_name_the_setting() {
    let mut cluster = plan(&["coord", "bookie"], &[]).cluster;
    cluster[0]
        .with(&Vec::from_iter(
            PEER.split(' ').flat_map(|it| ["--set", it]),
        ))
        .start();
    cluster[1].spawn();
    for node in &cluster.nodes {
        await_line(
            &node.server().process,
            "peer.transport = tls and the other tcp",
        );
    }
}

#[test]
fn a_node_from_a_new_ca_joins_once_the_others_files_list_it() {
    let Planned {
        mut cluster, nodes, ..
    } = plan(&["coord", "bookie"], &[PEER]);
    let next = Authority::new("next");
    let trust_both = |node: &Node| {
        std::fs::write(node.dir.join("nodes.pem"), nodes.pem() + &next.pem()).unwrap()
    };
    cluster[0].start();
    cluster[1].certify(&next);
    trust_both(&cluster[1]);
    cluster[1].spawn();
    await_line(
        &cluster[1].server().process,
        "the peer does not trust this node",
    );
    assert!(!cluster[1].is_ready());
    trust_both(&cluster[0]);
    cluster[1].wait_ready();
}
