use geminga_coord::served::{GroupId, Member, MemberId, State};

use super::*;

type Answer = (String, Result<Report, String>);

fn member(id: u64) -> Member {
    Member {
        id: MemberId(id),
        address: format!("n{id}:1"),
        is_voter: true,
        matched: Some(90),
    }
}

/// Of member `id` of three, in `term`, which takes `leader` for that.
fn report(id: u64, term: u64, leader: u64) -> Report {
    Report {
        id: MemberId(id),
        group: Some(GroupId(7)),
        state: match id == leader {
            true => State::Leader,
            false => State::Follower,
        },
        term,
        leader: Some(MemberId(leader)),
        committed: 100,
        applied: 100,
        members: (1..=3).map(member).collect(),
        ..Report::default()
    }
}

fn empty(id: u64) -> Report {
    Report {
        id: MemberId(id),
        ..Report::default()
    }
}

/// The answers of `n1:1`, `n2:1` and so on.
fn standing<const N: usize>(reports: [Option<Report>; N]) -> Standing {
    let answer = |(index, report): (u64, Option<Report>)| -> Answer {
        (format!("n{index}:1"), report.ok_or("refused".to_owned()))
    };
    Standing::of(&Vec::from_iter((1..).zip(reports).map(answer)))
}

fn shown<const N: usize>(reports: [Option<Report>; N]) -> Value {
    serde_json::to_value(standing(reports)).unwrap()
}

fn column(shown: &Value, name: &str) -> Value {
    let rows = shown["members"].as_array().unwrap().iter();
    rows.map(|row| row[name].clone()).collect()
}

fn verdict(shown: &Value) -> Value {
    json!(["leaderAddress", "hasQuorum", "healthy", "canLose"].map(|it| &shown[it]))
}

#[test]
fn a_whole_group_can_lose_one_and_then_no_more() {
    let behind = Report {
        applied: 97,
        ..report(3, 4, 2)
    };
    let whole = shown([Some(report(1, 4, 2)), Some(report(2, 4, 2)), Some(behind)]);
    assert_eq!(verdict(&whole), json!(["n2:1", true, true, 1]));
    assert_eq!(whole["leader"], "0000000000000002");
    assert_eq!(column(&whole, "lag"), json!([0, 0, 3]));

    // The fourth address is that of a former member.
    let short = shown([Some(report(1, 4, 2)), Some(report(2, 4, 2)), None, None]);
    assert_eq!(verdict(&short), json!(["n2:1", true, false, 0]));
    assert_eq!(
        column(&short, "state"),
        json!(["follower", "leader", "down"])
    );
    assert_eq!(column(&short, "lag"), json!([0, 0, 10]));
    assert_eq!(column(&short, "note"), json!(["", "", "refused"]));
}

#[test]
fn only_a_leader_that_a_majority_follows_is_named() {
    let alone = shown([Some(report(1, 4, 1)), None, None]);
    assert_eq!(verdict(&alone), json!([null, false, false, 0]));
    let trouble = alone["trouble"].as_str().unwrap();
    assert!(trouble.starts_with("1 of 3 voters answer, and it takes 2. Start the others"));

    let orphans = shown([None, Some(report(2, 4, 1)), Some(report(3, 4, 1))]);
    assert_eq!(verdict(&orphans), json!([null, false, false, 0]));
    assert!(orphans["trouble"].as_str().unwrap().contains("no leader"));

    assert!(standing([None, Some(report(2, 4, 1)), Some(report(3, 4, 1))]).could_elect());
    assert!(!standing([Some(report(1, 4, 1)), Some(empty(8)), None]).could_elect());
    assert!(!standing([None]).could_elect());

    let deposed = shown([report(1, 4, 1), report(2, 5, 3), report(3, 5, 3)].map(Some));
    assert_eq!(verdict(&deposed), json!(["n3:1", true, false, 0]));
    assert_eq!(deposed["term"], 5);
}

#[test]
fn an_emptied_node_does_not_pass_for_the_member_that_it_was() {
    let one = shown([report(1, 4, 1), report(2, 4, 1), empty(9)].map(Some));
    assert_eq!(verdict(&one), json!(["n1:1", true, false, 0]));
    assert_eq!(
        column(&one, "state"),
        json!(["leader", "follower", "replaced", "waiting"])
    );
    let two = shown([report(1, 4, 1), empty(8), empty(9)].map(Some));
    assert!(two["trouble"].as_str().unwrap().starts_with("1 of 3"));
}

#[test]
fn a_group_with_a_learner_is_not_healthy_and_its_address_names_no_one_member() {
    let mut reports = [report(1, 4, 1), report(2, 4, 1), report(9, 4, 1)];
    reports[0].members.push(Member {
        id: MemberId(9),
        is_voter: false,
        ..member(3)
    });
    let standing = standing(reports.map(Some));
    let shown = serde_json::to_value(&standing).unwrap();
    assert_eq!(verdict(&shown), json!(["n1:1", true, false, 0]));
    let find = |name| standing.find(name).map_err(|error| error.status.as_u16());
    assert_eq!(find("N2:1"), Ok((MemberId(2), "n2:1")));
    assert_eq!(find("0000000000000009"), Ok((MemberId(9), "n3:1")));
    assert_eq!((find("n3:1"), find("n4:1")), (Err(409), Err(404)));
}

#[test]
fn strangers_and_former_members_are_listed_and_not_counted() {
    let foreign = Report {
        group: Some(GroupId(8)),
        ..report(5, 9, 5)
    };
    let [a, b, c] = [1, 2, 3].map(|id| report(id, 4, 1));
    let twice = a.clone();
    let shown = shown([a, b, c, report(4, 2, 4), foreign, twice].map(Some));
    assert_eq!(verdict(&shown), json!(["n1:1", true, true, 1]));
    assert_eq!(
        column(&shown, "state"),
        json!(["leader", "follower", "follower", "removed", "foreign"])
    );
}

#[test]
fn before_a_group_has_formed_every_address_is_listed() {
    let forming = shown([Some(empty(1)), None]);
    assert_eq!(column(&forming, "state"), json!(["waiting", "down"]));
    assert!(forming["trouble"].as_str().unwrap().contains("--metadata"));
    let silent = shown([None, None]);
    assert_eq!(silent["trouble"], "No node with the coord role answers.");
}

#[test]
fn an_address_is_one_host_and_its_port() {
    for good in [
        "a:1",
        "node4.example.com:3181",
        "127.0.0.1:65535",
        "[::1]:1",
    ] {
        assert!(check_address(good).is_ok(), "{good}");
    }
    let long = format!("{}:3181", "a".repeat(300));
    let bad = "a a: :1 a:0 a:65536 a:x ::1:1 coord://a:1 a:1/ u@a:1 a,b:1 a:1,b:1 a\n:1";
    for bad in bad.split(' ').chain(["", "a b:1", &long]) {
        assert!(check_address(bad).is_err(), "{bad:?}");
    }
}
