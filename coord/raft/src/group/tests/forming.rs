//! When a group forms, and when it must not.

use geminga_coord::served::GroupId;
use openraft::BasicNode;
use openraft::raft::VoteRequest;
use openraft::{RaftNetworkFactory, RaftNetworkV2};

use super::*;
use crate::network::{Caller, Network};

#[test]
fn a_group_forms_only_when_all_its_nodes_are_up() {
    simulate(async || {
        let nodes @ [a, b, c] = &["a", "b", "c"].map(Node::new);
        a.start(nodes).await;
        b.start(nodes).await;
        time::sleep(5 * SECOND).await;
        assert_waits(a, "waiting for c:3181");
        assert_waits(b, "waiting for c:3181");
        c.start(nodes).await;
        whole(nodes).await;
        assert!(nodes.iter().all(|it| it.report().group == a.report().group));
        assert!(nodes.iter().all(|it| it.report().note.is_empty()));
    });
}

#[test]
fn two_emptied_members_form_no_second_group() {
    simulate(async || {
        let nodes @ [a, b, c] = &three().await;
        a.wipe();
        b.wipe();
        c.kill();
        a.start(nodes).await;
        b.start(nodes).await;
        time::sleep(5 * SECOND).await;
        assert_waits(a, "waiting for c:3181");
        c.start(nodes).await;
        time::sleep(5 * SECOND).await;
        assert_waits(a, "takes a majority");
        let Report { leader, note, .. } = c.report();
        assert!(
            leader.is_none() && note.contains("a:3181 was emptied"),
            "{note}"
        );

        // The way to a restore: with the last one emptied too, they start afresh.
        c.wipe();
        c.start(nodes).await;
        whole(nodes).await;
    });
}

#[test]
fn nodes_that_were_given_different_members_form_nothing() {
    simulate(async || {
        let nodes @ [a, b, c] = &["a", "b", "c"].map(Node::new);
        a.start([a, b]).await;
        b.start(nodes).await;
        c.start([b, c]).await;
        time::sleep(3 * SECOND).await;
        for node in nodes {
            assert_waits(node, "the same --metadata");
        }
    });
}

#[test]
fn a_node_that_is_named_twice_counts_once() {
    simulate(async || {
        let [a, b] = &["a", "b"].map(Node::new);
        let by_number = format!("{}:3181", a.host.ip());
        a.start_with(vec![a.address(), by_number.clone(), b.address()])
            .await;
        b.start_with(vec![b.address(), by_number]).await;
        assert_eq!(leader([a, b]).await.report().members.len(), 2);
    });
}

#[test]
fn copies_of_one_empty_directory_form_nothing() {
    simulate(async || {
        let nodes @ [a, b] = &["a", "b"].map(Node::new);
        a.start(nodes).await;
        b.pose_as(a.id()).await;
        b.start(nodes).await;
        time::sleep(3 * SECOND).await;
        assert_waits(a, "b:3181 is a copy");
        assert_waits(b, "a:3181 is a copy");
    });
}

#[test]
fn a_founder_that_crashed_before_it_named_its_group_carries_on() {
    simulate(async || {
        let nodes @ [a, b] = &["a", "b"].map(Node::new);
        // Neither can found anything by itself, as a third node is missing.
        let seeds = vec![a.address(), b.address(), "nowhere:1".to_owned()];
        a.start_with(seeds.clone()).await;
        b.start_with(seeds.clone()).await;
        let founders = nodes
            .iter()
            .map(|it| (it.id(), BasicNode::new(it.address())));
        let (founders, group) = (std::collections::BTreeMap::from_iter(founders), a.group());
        let initializing = async move { group.0.raft.initialize(founders).await };
        a.process().spawn(initializing).await.unwrap();
        a.kill();
        assert_eq!(b.report().group, None);
        a.start_with(seeds).await;
        whole(nodes).await;
    });
}

#[test]
fn an_emptied_founder_that_names_only_itself_rejoins() {
    simulate(async || {
        let nodes @ [a, b, c] = &["a", "b", "c"].map(Node::new);
        a.start([a]).await;
        leader([a]).await.fill().await;
        for node in [b, c] {
            node.start([a]).await;
            a.add(node).await.unwrap();
        }
        // Even with no leader to call it.
        c.kill();
        a.wipe();
        time::sleep(5 * SECOND).await;
        a.start([a]).await;
        time::sleep(5 * SECOND).await;
        assert_waits(a, "has a member at its address");
        c.start([a]).await;
        whole(nodes).await.assert_filled().await;
    });
}

#[test]
fn only_the_member_that_a_request_names_answers_it() {
    simulate(async || {
        let [a, b] = &["a", "b"].map(Node::new);
        a.start([a, b]).await;
        let candidate = MemberId(1);
        let bid = async |group, member| {
            let dialer = Dialer::new(identity(), Transport::Tcp, pool());
            let caller = Caller::new(candidate, b.address(), dialer);
            caller.enter(GroupId(group));
            let locate = Rc::new(|_: MemberId, recorded: &str| recorded.to_owned());
            let mut network = Network { caller, locate };
            let mut peer = network
                .new_client(member, &BasicNode::new(a.address()))
                .await;
            let bid = VoteRequest::new(Vote::new(1, candidate), None);
            let ballot = peer
                .vote(bid, openraft::network::RPCOption::new(SECOND))
                .await;
            ballot
                .map(|it| it.vote_granted)
                .map_err(|it| it.to_string())
        };
        let old = a.id();
        assert_eq!(bid(5, old).await, Ok(true));
        assert!(bid(6, old).await.unwrap_err().contains("is in group"));
        a.wipe();
        a.start([a, b]).await;
        assert!(bid(5, old).await.unwrap_err().contains("this is member"));
        assert_eq!(a.report().group, None);

        // A founder that called once and was emptied.
        assert_eq!(bid(5, a.id()).await, Ok(true));
        b.start([a, b]).await;
        time::sleep(SECOND).await;
        assert_waits(b, "empty its other nodes too");
    });
}

#[test]
fn planted_bugs_are_caught() {
    assert_catches(
        "a_majority_forms_a_group",
        two_emptied_members_form_no_second_group,
    );
}
