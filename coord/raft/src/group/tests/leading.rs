//! Changes of leader: those that must be quick, and those that must not happen.

use super::*;

fn elections(nodes: &[Node]) -> u64 {
    nodes
        .iter()
        .map(|it| it.group().monitor().elections())
        .sum()
}

#[test]
fn a_killed_leader_is_replaced_at_once_and_does_not_disturb_when_it_returns() {
    simulate(async || {
        let nodes = &three().await;
        for _ in 0..3 {
            let old = whole(nodes).await;
            old.put("/key", "before").await;
            let (term, killed_at) = (old.report().term, time::now());
            old.kill();
            let new = leader(others(nodes, old)).await;
            assert!(
                killed_at.elapsed() < SECOND / 2,
                "{:?}",
                killed_at.elapsed()
            );
            assert_eq!(new.get("/key").await, Ok(Some("before".into())));
            old.start(nodes).await;
            time::sleep(3 * SECOND).await;
            assert_eq!(
                (new.report().state, new.report().term),
                (State::Leader, term + 1)
            );
        }
    });
}

#[test]
fn a_leader_that_restarts_before_anyone_notices_is_not_waited_for() {
    simulate(async || {
        let nodes = &three().await;
        let (old, killed_at) = (leader(nodes).await, time::now());
        old.kill();
        old.start(nodes).await;
        leader(nodes).await;
        assert!(killed_at.elapsed() < SECOND, "{:?}", killed_at.elapsed());
    });
}

#[test]
fn stalls_of_two_seconds_and_a_cut_off_follower_cause_no_election() {
    simulate(async || {
        let nodes = &three().await;
        let (first, before) = (leader(nodes).await, elections(nodes));
        for node in nodes {
            node.process().pause();
            time::sleep(2 * SECOND).await;
            node.process().resume();
            time::sleep(SECOND).await;
        }
        let [cut_off, _] = others(nodes, first);
        cut_off.host.partition(first.host);
        time::sleep(8 * SECOND).await;
        assert_eq!(cut_off.report().leader, None);
        sim::heal_network();
        assert_eq!(whole(nodes).await.name, first.name);
        assert_eq!(elections(nodes), before);
    });
}

#[test]
fn a_paused_leader_is_replaced_and_serves_no_stale_read() {
    simulate(async || {
        let nodes = &three().await;
        let (old, before) = (leader(nodes).await, elections(nodes));
        old.put("/key", "old").await;
        let paused_at = time::now();
        old.process().pause();
        let new = leader(others(nodes, old)).await;
        assert!(paused_at.elapsed() < 3 * SECOND + SECOND / 4);
        new.put("/key", "new").await;
        for it in others(nodes, old) {
            it.host.partition(old.host);
        }
        let read = old.get("/key");
        old.process().resume();
        assert_eq!(read.await, Err(Declined::NotLeader));
        assert_eq!(
            (old.report().state, old.report().leader),
            (State::Candidate, None)
        );
        assert!(elections(nodes) > before);
    });
}

#[test]
fn a_leader_that_stops_hands_over_and_leaves_no_task() {
    simulate(async || {
        let nodes = &three().await;
        let (old, began) = (leader(nodes).await, time::now());
        let group = old.group();
        old.process().spawn(async move { group.stop().await }).await;
        // Its port is still open, so only a hand-over is this quick.
        let is_led = |it: &&Node| it.report().state == State::Leader;
        assert!(others(nodes, old).iter().any(is_led));
        assert!(began.elapsed() < SECOND / 2, "{:?}", began.elapsed());
        time::sleep(SECOND / 2).await;
        assert_eq!(old.process().tasks(), 1, "only the port's should be left");
        assert!(old.group().failed().now_or_never().is_none());
    });
}

#[test]
fn a_group_that_stops_as_a_whole_keeps_a_leader_to_the_end() {
    simulate(async || {
        let nodes = &three().await;
        let began = time::now();
        let handing = nodes.each_ref().map(|node| {
            let group = node.group();
            node.process().spawn(async move { group.hand_over().await })
        });
        futures::future::join_all(handing).await;
        leader(nodes).await.put("/last", "words").await;
        assert!(began.elapsed() < SECOND / 2, "{:?}", began.elapsed());

        nodes.iter().for_each(Node::kill);
        for node in nodes {
            node.start(nodes).await;
        }
        assert_eq!(
            leader(nodes).await.get("/last").await,
            Ok(Some("words".into()))
        );
    });
}

#[test]
fn a_follower_that_wrongly_gave_its_leader_up_is_loyal_again_when_it_hears_from_it() {
    simulate(async || {
        let nodes = &three().await;
        let (first, before) = (leader(nodes).await, elections(nodes));
        let [mistaken, cut_off] = others(nodes, first);
        let (group, leader) = (mistaken.group(), first.id());
        let vote = group.0.look(|metrics| metrics.vote);
        let release = openraft::raft::TransferLeaderRequest::new(vote, leader, None);
        let releasing = async move { group.0.raft.handle_transfer_leader(release).await };
        mistaken.process().spawn(releasing).await.unwrap().unwrap();
        cut_off.host.partition(first.host);
        time::sleep(6 * SECOND).await;
        assert_eq!(elections(nodes), before);
    });
}

#[test]
fn reads_share_their_rounds() {
    simulate(async || {
        let nodes = &three().await;
        let leader = leader(nodes).await;
        for it in others(nodes, leader) {
            it.host.delay(leader.host, SECOND / 10);
        }
        let began = time::now();
        let reads = futures::future::join_all((0..50).map(|_| leader.get("/key"))).await;
        assert!(reads.iter().all(Result::is_ok));
        let took = began.elapsed();
        assert!(SECOND / 10 <= took && took < SECOND / 2, "{took:?}");
    });
}

#[test]
fn planted_bugs_are_caught() {
    assert_catches(
        "a_closed_port_is_waited_out",
        a_killed_leader_is_replaced_at_once_and_does_not_disturb_when_it_returns,
    );
    assert_catches(
        "reads_skip_their_round",
        a_paused_leader_is_replaced_and_serves_no_stale_read,
    );
}
