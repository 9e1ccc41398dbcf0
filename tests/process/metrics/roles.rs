//! What each role of a cluster reports, when all is well and when it is not.

use super::{ORDERS, Scrape};
use crate::cluster::nodes::Cluster;
use crate::support::publish;

#[test]
fn each_role_reports_its_own_work_and_all_see_the_clusters_faults() {
    let roles = ["coord", "broker", "bookie", "bookie", "bookie"];
    let mut cluster = Cluster::start(&roles, &[]);
    publish(cluster.broker(), "orders", 0..20);
    let manual = include_str!("../../../docs/monitoring.md");
    for (node, role) in cluster.nodes.iter().zip(roles) {
        let scrape = Scrape::once(
            node.server(),
            "geminga_bookies",
            &[("state", "writable")],
            3.0,
        );
        assert_eq!(scrape.sum("geminga_node_info", &[("roles", role)]), 1.0);
        assert_eq!(
            scrape.sum("geminga_metadata_up", &[("cluster", "test")]),
            1.0
        );
        assert!(scrape.has("geminga_shard_stalls_total") && scrape.has("process_open_fds"));
        assert_eq!(scrape.has("pulsar_rate_in"), role == "broker");
        assert_eq!(scrape.has("bookie_SERVER_STATUS"), role == "bookie");
        for (name, kind) in scrape
            .families
            .iter()
            .filter(|it| it.0.starts_with("geminga_"))
        {
            assert_ne!(kind, "untyped", "{name}");
            assert!(
                manual.contains(&format!("`{name}`")),
                "the manual lacks {name}"
            );
        }
    }
    let broker = Scrape::of(cluster.broker());
    let size = |name| broker.sum(name, &[ORDERS]);
    assert_eq!(broker.sum("geminga_quorum_wait_seconds_count", &[]), 20.0);
    assert_eq!(
        size("pulsar_storage_size"),
        3.0 * size("pulsar_storage_logical_size")
    );
    let bytes = size("pulsar_storage_logical_size");
    Scrape::once(cluster[2].server(), "bookie_WRITE_BYTES", &[], bytes);
    Scrape::once(
        cluster[0].server(),
        "geminga_under_replicated_ledgers",
        &[],
        0.0,
    );

    let route = format!(
        "/geminga/v1/bookies/{}/read-only",
        cluster[2].peer_address()
    );
    assert_eq!(cluster.broker().http("PUT", &route, "").0, 200);
    Scrape::once(cluster[2].server(), "bookie_SERVER_STATUS", &[], 0.0);

    cluster[4].kill();
    let scrape = Scrape::once(
        cluster[0].server(),
        "geminga_under_replicated_ledgers",
        &[],
        1.0,
    );
    assert_eq!(scrape.sum("geminga_bookies", &[("state", "down")]), 1.0);

    cluster[0].kill();
    let scrape = Scrape::once(cluster[3].server(), "geminga_metadata_up", &[], 0.0);
    assert_eq!(scrape.sum("bookie_WRITE_BYTES", &[]), bytes);
}
