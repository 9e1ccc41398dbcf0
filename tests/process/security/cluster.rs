//! What changes when there are several nodes, each of which decides for itself.

use super::*;
use crate::cluster::nodes::{Cluster, Node};
use crate::support::certificates::Authority;
use crate::support::{Process, eventually, geminga};

fn plan() -> Cluster {
    let settings = "peer.transport=tls peer.ca_file=nodes.pem peer.cert_file=node.pem \
        peer.key_file=node.key auth.token_secret_file=secret auth.superuser_roles=root";
    let flags = Vec::from_iter(settings.split(' ').flat_map(|it| ["--set", it]));
    let cluster = Cluster::plan(&["coord,bookie", "broker,bookie", "broker,bookie"], &flags);
    let authority = Authority::new("nodes");
    for node in &cluster.nodes {
        node.certify(&authority);
        std::fs::write(node.dir.join("secret"), SECRET).unwrap();
    }
    cluster
}

fn start() -> Cluster {
    let mut cluster = plan();
    cluster.nodes.iter_mut().for_each(Node::spawn);
    cluster.nodes.iter_mut().for_each(Node::wait_ready);
    cluster
}

fn admin(node: &Node, role: &str, words: &str) -> Result<String, String> {
    let (address, token) = (node.server().http_address, sign_hs256(SECRET, role, None));
    node.run(&format!(
        "admin {words} --admin-url http://{address} --token {token}"
    ))
}

#[test]
fn only_superusers_see_and_change_bookies_ledgers_and_members_on_any_node() {
    let cluster = start();
    let bookie = cluster[0].peer_address();
    for node in [&cluster[0], &cluster[1]] {
        admin(node, "root", "bookies list").unwrap();
        admin(node, "root", "coord status").unwrap();
        for words in [
            "bookies list".into(),
            format!("bookies read-only {bookie}"),
            format!("bookies decommission {bookie}"),
            "ledgers force-close 7".into(),
            "coord status".into(),
            format!("coord add {bookie}"),
            format!("coord remove {bookie}"),
        ] {
            let refusal = admin(node, "owner", &words).unwrap_err();
            assert!(refusal.contains("not a superuser"), "{words}: {refusal}");
        }
        assert_eq!(
            node.server().http("GET", "/geminga/v1/ledgers/7", "").0,
            401
        );
    }
}

#[test]
fn a_node_that_waits_for_its_store_tells_only_superusers_why() {
    let mut cluster = plan();
    cluster[1].spawn();
    eventually(|| match admin(&cluster[1], "root", "coord status") {
        Err(reason) if reason.contains("No node with the coord role answers") => Ok(()),
        other => Err(format!("{other:?}")),
    });
    let refusal = admin(&cluster[1], "owner", "coord status").unwrap_err();
    assert!(refusal.contains("not a superuser"), "{refusal}");
    let status = |path| cluster[1].server().http("GET", path, "").0;
    assert_eq!(["/geminga/v1/coord", "/metrics"].map(status), [401, 503]);
}

#[test]
fn a_grant_and_its_revocation_reach_the_other_broker() {
    let cluster = start();
    let here = |role, words: &str| admin(&cluster[1], role, words);
    here("root", "tenants create acme --admin-roles owner").unwrap();
    here("owner", "namespaces create acme/shop").unwrap();
    here("owner", "topics create acme/shop/wide --partitions 16").unwrap();
    here(
        "owner",
        "permissions grant reader consume --namespace acme/shop",
    )
    .unwrap();
    let there = eventually(|| {
        let partitions = (0..16).map(|index| format!("acme/shop/wide-partition-{index}"));
        let host = cluster[2].host.to_string();
        let mut owned = partitions.filter(|topic| {
            here("reader", &format!("topics lookup {topic}")).is_ok_and(|it| it.contains(&host))
        });
        owned.next().ok_or("one broker has them all".into())
    });

    for (role, remover, removal) in [
        (
            "reader",
            "owner",
            "permissions revoke reader --namespace acme/shop",
        ),
        ("owner", "root", "tenants update acme --admin-roles nobody"),
    ] {
        let (token, name) = (sign_hs256(SECRET, role, None), format!("{role}-program"));
        let mut consume = geminga();
        consume.args(["consume", &there, "-s", &name, "--token", &token]);
        let mut consumer = Process::spawn(consume.args(["--url", &cluster[1].url()]));
        // The first broker asks the second for this, in its own name.
        eventually(|| {
            let stats = here(role, "topics stats acme/shop/wide --json")?;
            let stats: Value = serde_json::from_str(&stats).unwrap();
            let is_attached = stats["subscriptions"][&name]["consumers"][0].is_object();
            is_attached.then_some(()).ok_or(stats.to_string())
        });
        here(remover, removal).unwrap();
        // The broker closes it, and it is refused when it comes back.
        assert_eq!(consumer.wait().code(), Some(6));
        assert!(consumer.log().concat().contains("is not authorized"));
        assert_eq!(Process::spawn(&mut consume).wait().code(), Some(6));
    }
}
