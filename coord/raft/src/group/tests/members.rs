//! Adding, removing, replacing and moving members.

use super::*;

fn recorded(node: &Node) -> Vec<String> {
    let members = node
        .group()
        .0
        .look(|it| it.committed_membership_config.clone());
    members.nodes().map(|(_, node)| node.addr.clone()).collect()
}

async fn await_recorded(nodes: &[&Node]) {
    let mut by_id = nodes.to_vec();
    by_id.sort_by_key(|it| it.id());
    let expected = Vec::from_iter(by_id.iter().map(|it| it.address()));
    let agree = || nodes.iter().all(|it| recorded(it) == expected);
    eventually(nodes, || agree().then_some(())).await;
}

#[test]
fn a_lone_member_grows_to_three_and_leaves() {
    simulate(async || {
        let nodes @ [a, b, c] = &["a", "b", "c"].map(Node::new);
        a.start([a]).await;
        leader([a]).await.fill().await;
        for node in [b, c] {
            node.start(nodes).await;
            time::sleep(SECOND).await;
            assert_waits(node, &format!("coord add {}", node.address()));
            a.add(node).await.unwrap();
        }
        a.add(c).await.unwrap();
        whole(nodes).await;
        assert!(a.report().note.contains("names this node alone"));

        let founder = a.id();
        assert_eq!(a.remove(founder).await, Err(Declined::NotLeader));
        let next = leader([b, c]).await;
        for _ in 0..2 {
            next.remove(founder).await.unwrap();
        }
        whole([b, c]).await.assert_filled().await;

        // It learns that it is out, also after a restart, and troubles nobody.
        let term = next.report().term;
        let is_out = || (a.report().state == State::Removed).then_some(());
        eventually(&[a], is_out).await;
        a.kill();
        a.start([a]).await;
        time::sleep(5 * SECOND).await;
        assert!(is_out().is_some(), "{:?}", a.report());
        assert_eq!((a.report().members.len(), next.report().term), (2, term));

        next.add(a).await.unwrap();
        whole(nodes).await;
    });
}

#[test]
fn each_member_in_turn_is_emptied_and_replaced() {
    simulate(async || {
        let nodes = &three().await;
        leader(nodes).await.fill().await;
        for node in nodes {
            node.wipe();
            node.start(nodes).await;
            whole(nodes).await.assert_filled().await;
        }
    });
}

#[test]
fn a_replacement_survives_the_loss_of_its_leader_or_its_learner_at_any_moment() {
    simulate(async || {
        let nodes = &three().await;
        leader(nodes).await.fill().await;
        for round in 0..6 {
            let first = whole(nodes).await;
            let [emptied, _] = others(nodes, first);
            emptied.wipe();
            emptied.start(nodes).await;
            let has_begun = || (first.report().members.len() == 4).then_some(());
            eventually(&[first], has_begun).await;
            time::sleep(Duration::from_millis(random::below(150))).await;
            let struck = [first, emptied][round % 2];
            match round % 2 {
                0 => struck.kill(),
                _ => struck.wipe(),
            }
            struck.start(nodes).await;
        }
        whole(nodes).await.assert_filled().await;
    });
}

#[test]
fn members_are_followed_when_they_move_or_swap_disks() {
    simulate(async || {
        let nodes @ [a, b, c] = &three().await;
        leader(nodes).await.fill().await;
        // The others know nothing of the new address.
        a.kill();
        a.port.set(4000);
        a.start(nodes).await;
        await_recorded(&[a, b, c]).await;

        a.kill();
        b.kill();
        a.file.swap(&b.file);
        a.start(nodes).await;
        b.start(nodes).await;
        await_recorded(&[a, b, c]).await;

        for node in nodes {
            node.kill();
            node.port.set(5000);
        }
        for node in nodes {
            node.start(nodes).await;
        }
        await_recorded(&[a, b, c]).await;
        whole(nodes).await.assert_filled().await;
    });
}

#[test]
fn a_lone_member_may_restart_on_another_port() {
    simulate(async || {
        let a = &Node::new("a");
        a.start([a]).await;
        leader([a]).await.fill().await;
        a.kill();
        a.port.set(4000);
        let restarted_at = time::now();
        a.start([a]).await;
        leader([a]).await.assert_filled().await;
        assert!(restarted_at.elapsed() < SECOND / 2);
        await_recorded(&[a]).await;
    });
}

#[test]
fn changes_that_would_lose_the_quorum_or_mix_two_groups_are_refused() {
    simulate(async || {
        let (nodes, d) = (&three().await, &Node::new("d"));
        let first = leader(nodes).await;
        assert_refused(first.add(d).await, "no coord node answers at d:3181");
        d.start([d]).await;
        assert_refused(leader([d]).await.remove(d.id()).await, "the only member");
        assert_refused(first.add(d).await, "is in another group");

        let [up, down] = others(nodes, first);
        let gone = down.id();
        assert_eq!(up.remove(gone).await, Err(Declined::NotLeader));
        down.process().pause();
        for needed in [up, first] {
            assert_refused(first.remove(needed.id()).await, &down.address());
        }
        first.remove(gone).await.unwrap();
        whole([first, up]).await;
    });
}

#[test]
fn a_node_of_another_group_replaces_no_member_and_both_sides_say_so() {
    simulate(async || {
        let nodes @ [a, b, c] = &three().await;
        let old = a.id();
        a.wipe();
        a.host.partition(b.host);
        a.host.partition(c.host);
        a.start([a]).await;
        leader([a]).await;
        sim::heal_network();
        let first = leader([b, c]).await;
        let says = |node: &Node| node.report().note.contains("is in another group");
        eventually(&nodes.each_ref(), || (says(a) && says(first)).then_some(())).await;
        time::sleep(2 * SECOND).await;
        let members = first.report().members;
        assert!(members.len() == 3 && members.iter().any(|it| it.id == old));

        // The lone one serves nobody for as long as the other group counts on its address.
        assert!(matches!(a.get("/").await, Err(Declined::Unavailable(_))));
        first.remove(old).await.unwrap();
        time::sleep(super::super::timing::RIVAL_MEMORY + SECOND).await;
        assert_eq!(a.get("/").await, Ok(None));
    });
}

#[test]
fn a_copy_of_a_members_directory_is_not_added_and_an_old_one_is_reported() {
    simulate(async || {
        let (nodes, d) = (&three().await, &Node::new("d"));
        let first = leader(nodes).await;
        let [original, sound] = others(nodes, first);
        let id = original.id();
        d.pose_as(id).await;
        d.start(nodes).await;
        assert_refused(first.add(d).await, "d:3181 is a copy");
        d.kill();

        first.fill().await;
        original.kill();
        original.file.swap(&d.file);
        original.start(nodes).await;
        let says = || {
            first
                .report()
                .note
                .contains("has lost entries")
                .then_some(())
        };
        eventually(&[first], says).await;
        assert_refused(first.remove(sound.id()).await, &original.address());
        original.wipe();
        original.start(nodes).await;
        assert_eq!(whole(nodes).await.report().note, "");
    });
}

#[test]
fn a_learner_that_falls_silent_keeps_its_place_and_gets_its_vote_when_it_returns() {
    simulate(async || {
        let [a, b] = &["a", "b"].map(Node::new);
        a.start([a]).await;
        leader([a]).await.fill().await;
        b.start([a]).await;
        b.host.delay(a.host, SECOND / 10);
        let pausing = async {
            eventually(&[a], || (a.report().members.len() == 2).then_some(())).await;
            b.process().pause();
        };
        let (added, ()) = futures::future::join(a.add(b), pausing).await;
        assert_refused(added, "it stays a learner");
        a.put("/meanwhile", "alone").await;
        b.process().resume();
        whole([a, b]).await.assert_filled().await;
    });
}
