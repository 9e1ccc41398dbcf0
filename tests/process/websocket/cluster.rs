//! Sessions on one broker, for topics that others serve.

use super::*;
use crate::cluster::nodes::Cluster;

#[test]
fn sessions_outlast_the_stop_and_the_death_of_their_topic_s_broker() {
    let roles = ["broker,bookie,coord", "broker", "broker"];
    let flags = [
        "--set=cluster.quorum=1/1/1",
        "--set=broker.deduplication=true",
    ];
    let mut cluster = Cluster::start(&roles, &flags);
    let mut names = (0..).map(|number| format!("t{number}"));
    let topics = [1, 2].map(|node| {
        eventually(|| {
            let name = names.next().unwrap();
            (cluster.owner(&name) == node)
                .then_some(name)
                .ok_or("it is elsewhere".into())
        })
    });
    for (topic, is_killed) in topics.iter().zip([false, true]) {
        let open =
            |kind, rest| Session::open(cluster[0].server(), &path(kind, &format!("{topic}{rest}")));
        let mut takers = [open("consumer", "/s"), open("reader", "")];
        let mut producer = open("producer", "");
        let owner = cluster.owner(topic);
        for round in 0..3 {
            let numbers = 100 * round..100 * (round + 1);
            numbers
                .clone()
                .for_each(|number| producer.send_text(number));
            match round {
                1 if is_killed => cluster[owner].kill(),
                1 => cluster[owner].stop(),
                _ => {}
            }
            numbers.clone().for_each(|_| producer.expect_ok());
            for taker in &mut takers {
                let taken = numbers.clone().map(|_| taker.consume().parse().unwrap());
                assert_eq!(
                    Vec::<u32>::from_iter(taken),
                    Vec::from_iter(numbers.clone())
                );
            }
        }
    }
}
