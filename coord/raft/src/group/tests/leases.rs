//! Leases across stalls and changes of leader.

use geminga_coord::{Lease, LeaseId};

use super::super::terms::{Renewal, Terms};
use super::*;

const TTL: Duration = Duration::from_secs(3);

async fn grant(leader: &Node, id: u64, ttl: Duration) -> LeaseId {
    let id = LeaseId(id);
    leader.write(Write::Grant(Lease { id, ttl })).await;
    id
}

async fn renew(leader: &Node, id: LeaseId) -> bool {
    leader.ask(move |core| core.renew(id)).await.unwrap()
}

fn spent(node: &Node, id: LeaseId) -> Option<Duration> {
    node.group().0.storage.lease(id).map(|(_, spent)| spent)
}

#[test]
fn a_lease_ends_when_its_time_is_up_and_renewals_cost_no_write() {
    simulate(async || {
        let a = &Node::new("a");
        a.start([a]).await;
        let id = grant(leader([a]).await, 1, TTL).await;
        let applied = a.report().applied;
        for _ in 0..5 {
            time::sleep(TTL / 3).await;
            assert!(renew(a, id).await);
        }
        assert_eq!(a.report().applied, applied);
        let renewed_at = time::now();
        eventually(&[a], || spent(a, id).is_none().then_some(())).await;
        let lasted = renewed_at.elapsed();
        assert!(
            TTL - SECOND / 100 <= lasted && lasted < TTL + SECOND / 4,
            "{lasted:?}"
        );
        assert!(!renew(a, id).await);
    });
}

#[test]
fn time_without_a_quorum_or_with_a_paused_leader_counts_against_no_lease() {
    simulate(async || {
        let nodes = &three().await;
        let first = leader(nodes).await;
        let id = grant(first, 1, TTL).await;
        for stalled in [&others(nodes, first)[..], &nodes.each_ref()[..]] {
            stalled.iter().for_each(|it| it.process().pause());
            time::sleep(2 * TTL).await;
            stalled.iter().for_each(|it| it.process().resume());
            time::sleep(2 * SECOND).await;
            assert!(renew(leader(nodes).await, id).await);
        }
    });
}

#[test]
fn leaders_that_keep_changing_keep_the_living_leases_only() {
    simulate(async || {
        let nodes = &three().await;
        let first = leader(nodes).await;
        let (living, dead) = (
            grant(first, 1, 2 * TTL).await,
            grant(first, 2, 2 * TTL).await,
        );
        for _ in 0..7 {
            let reigning = whole(nodes).await;
            time::sleep(2 * SECOND + SECOND / 4).await;
            assert!(renew(reigning, living).await);
            assert_eq!(spent(reigning, living), Some(Duration::ZERO));
            let group = reigning.group();
            reigning
                .process()
                .spawn(async move { group.0.hand_over().await })
                .await;
        }
        assert_eq!(spent(leader(nodes).await, dead), None);
    });
}

#[test]
fn a_deposed_leader_ends_no_lease_that_was_renewed_since() {
    simulate(async || {
        let nodes = &three().await;
        let old = leader(nodes).await;
        let id = grant(old, 1, TTL).await;
        for other in others(nodes, old) {
            other.host.partition(old.host);
        }
        assert!(old.ask(move |core| core.renew(id)).await.is_err());
        let new = leader(others(nodes, old)).await;
        for second in 0..8 {
            assert!(renew(new, id).await);
            if second == 4 {
                sim::heal_network();
            }
            time::sleep(SECOND).await;
        }
    });
}

#[test]
fn a_slow_disk_keeps_no_dead_lease_and_ends_no_living_one() {
    simulate(async || {
        let a = &Node::new("a");
        a.start([a]).await;
        leader([a]).await;
        // A lease that is there when a leader first looks gets extra time.
        time::sleep(SECOND).await;
        let living = grant(a, 1, SECOND).await;
        let dead = grant(a, 2, TTL).await;
        for _ in 0..6 {
            // The state machine stands still, with a write behind it that every read waits for.
            let group = a.group();
            let stall = async move {
                let raft = &group.0.raft;
                raft.external_state_machine_request(|_| time::sleep(3 * SECOND / 2).boxed_local())
                    .await
            };
            a.process().spawn(stall).await.unwrap();
            let renewing = async {
                time::sleep(SECOND / 20).await;
                renew(a, living).await
            };
            let ((), is_alive) = futures::future::join(a.put("/key", "value"), renewing).await;
            assert!(is_alive);
        }
        assert_eq!(spent(a, dead), None);
    });
}

#[test]
fn a_lease_whose_end_was_proposed_is_past_renewing() {
    let (id, start) = (LeaseId(1), time::now());
    let lease = Lease { id, ttl: TTL };
    let mut terms = Terms::inherit(1, &[(lease, SECOND)], Some(SECOND), start);
    // Two seconds were left, and its holder gets one more to find the leader.
    assert_eq!(terms.take_overdue(start + TTL - SECOND / 100, 9), []);
    assert_eq!(terms.take_overdue(start + TTL, 9), [id]);
    assert_eq!(terms.renew(lease, start + TTL), Renewal::End);
}

#[test]
fn a_renewal_cancels_the_spent_time_in_the_log_before_it_is_answered() {
    let (id, start) = (LeaseId(1), time::now());
    let lease = Lease { id, ttl: TTL };
    let mut terms = Terms::inherit(1, &[], None, start);
    assert_eq!(terms.renew(lease, start), Renewal::Nothing);
    assert_eq!(terms.take_notes(start + SECOND, 9), []);
    let later = start + 2 * SECOND;
    assert_eq!(terms.take_notes(later, 9), [(id, 2 * SECOND)]);
    // Until that is committed, a repeat must wait for it too.
    assert_eq!(terms.renew(lease, later), Renewal::Cancel(1));
    assert_eq!(terms.renew(lease, later), Renewal::Cancel(1));
    terms.cancelled(id, 1);
    assert_eq!(terms.renew(lease, later), Renewal::Nothing);
}

#[test]
fn planted_bugs_are_caught() {
    assert_catches(
        "every_leader_gives_a_lease_its_whole_time",
        leaders_that_keep_changing_keep_the_living_leases_only,
    );
    assert_catches(
        "an_outage_counts_against_leases",
        time_without_a_quorum_or_with_a_paused_leader_counts_against_no_lease,
    );
}
