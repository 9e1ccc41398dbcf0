//! Topics of `east`, one for each thing that is stored about messages.

use std::time::Duration;

use geminga_netproto::client::{Client, Consumer, Message, Outgoing, ProducerOptions};
use serde_json::json;

use super::{CENTURY_SECONDS, Story, THEN_SECONDS, get};
use crate::offload::site::await_ledgers;
use crate::samples::steps::{Reading, Step, exclusive};

const TOPICS: &str = "persistent/public/default";

/// The messages, apart from those at these places.
fn without(messages: &[String], places: &[usize]) -> Vec<String> {
    let kept = (0..messages.len()).filter(|it| !places.contains(it));
    kept.map(|place| messages[place].clone()).collect()
}

pub async fn take(
    client: &Client,
    topic: &str,
    from: Reading,
    count: usize,
) -> (Consumer, Vec<Message>) {
    let consumer = client.subscribe(topic, from.options()).await.unwrap();
    let mut messages = Vec::new();
    while messages.len() < count {
        messages.push(consumer.receive().await.unwrap());
    }
    (consumer, messages)
}

/// One producer's ids go into a note now. The function that is returned leaves another's in the log.
pub fn deduplicate(story: &mut Story) -> impl FnOnce(&mut Story) + use<> {
    let producer = |name: &str, next_sequence_id, epoch| Step::Producer {
        topic: "once".into(),
        name: name.into(),
        next_sequence_id,
        epoch,
    };
    story.ask(&format!("PUT {TOPICS}/once"));
    story.ask(&format!("POST {TOPICS}/once/deduplicationEnabled true"));
    let mut all = story.publish_as("once", exclusive("noted"), None, ["0", "1|2", "3"]);
    move |story| {
        all.extend(story.publish_as("once", exclusive("replayed"), None, ["0", "1"]));
        story.expect(producer("noted", 4, 2));
        story.expect(producer("replayed", 2, 3));
        story.expect_messages("once", all);
    }
}

pub fn of_every_shape(story: &mut Story) {
    let mut plain = story.publish("plain", ["text", "key=value", "a=1|b=2|3", "", "ünïcödé"]);
    plain.extend(story.publish("plain", 0..20));
    let last = story.stage.with_client(async |client| {
        let producer = client.producer("plain", ProducerOptions::default());
        let (producer, mut last) = (producer.await.unwrap(), None);
        for chunk in Outgoing::new("in three chunks").into_chunks(5) {
            last = Some(producer.publish(&chunk).await.unwrap().id);
        }
        last.unwrap()
    });
    plain.push("* in three chunks".into());
    let last = json!({"ledgerId": last.ledger, "entryId": last.entry});
    story.expect(get(&format!("{TOPICS}/plain/lastMessageId"), last));
    story.expect_messages("plain", plain);

    story.ask(&format!("PUT {TOPICS}/split/partitions 2"));
    story.ask(&format!("POST {TOPICS}/split/partitions 3"));
    let (path, properties) = (format!("{TOPICS}/split"), json!({"owner": "sales"}));
    story.ask(&format!("PUT {path}/properties {properties}"));
    story.expect(get(&format!("{path}/properties"), properties));
    story.expect(get(&format!("{path}/partitions"), json!({"partitions": 3})));
    for partition in [0, 2] {
        let topic = format!("split-partition-{partition}");
        let messages = story.publish(&topic, [partition]);
        story.expect_messages(&topic, messages);
    }

    let fleeting = "non-persistent/public/default/fleeting/partitions";
    story.ask(&format!("PUT {fleeting} 2"));
    story.expect(get(fleeting, json!({"partitions": 2})));

    let ended = story.publish("ended", ["last"]);
    story.ask(&format!("POST {TOPICS}/ended/terminate"));
    let last = format!("{TOPICS}/ended/lastMessageId");
    story.expect(get(&last, json!({"entryId": 0})));
    story.expect(Step::Receive("ended".into(), Reading::Reader, ended));
    story.expect(Step::Refuses("ended".into(), "terminated".into()));
}

/// Half of the acks are in the cursors' records, and half in the cursor ledger.
pub fn acknowledge(story: &mut Story) {
    let mut all = story.publish("acked", ["0|1|2", "3|4|5"]);
    all.extend(story.publish("acked", 6..30));
    let holes = || Reading::Shared("holes".into());
    let through = || Reading::Exclusive("through".into());
    let rounds: [&[usize]; 2] = [&[1, 7, 8, 9, 21], &[3, 5, 15, 29]];
    for (round, places) in rounds.into_iter().enumerate() {
        story.stage.with_client(async |client| {
            let left = all.len() - round * rounds[0].len();
            let (consumer, messages) = take(client, "acked", holes(), left).await;
            let is_wanted = |it: &&Message| places.iter().any(|n| it.payload == n.to_string());
            let acks = consumer.ack_with_receipt(messages.iter().filter(is_wanted));
            acks.await.unwrap();
            let (consumer, messages) = take(client, "acked", through(), 8).await;
            let acks = consumer.ack_cumulative_with_receipt(&messages[7]);
            acks.await.unwrap();
        });
        if round == 0 {
            story.ask(&format!("PUT {TOPICS}/acked/unload"));
        }
    }
    let path = format!("{TOPICS}/acked/subscription/holes/properties");
    story.ask(&format!(r#"PUT {path} {{"team":"billing"}}"#));
    story.expect(get(&path, json!({"team": "billing"})));
    let left = without(&all, &rounds.concat());
    // A batch counts as one.
    let backlogs = json!({"holes": {"msgBacklog": 20}, "through": {"msgBacklog": 14}});
    let stats = format!("{TOPICS}/acked/stats");
    story.expect(get(&stats, json!({ "subscriptions": backlogs })));
    let readings = vec![(holes(), left), (through(), all[16..].to_vec())];
    story.expect_all("acked", readings);
}

pub fn compact(story: &mut Story) {
    let mut all = story.publish(
        "table",
        ["a=1", "b=1|c=1|d=1", "keyless", "a=2", "c=2", "d="],
    );
    story.ask(&format!("PUT {TOPICS}/table/compaction"));
    let status = format!("{TOPICS}/table/compaction");
    story.await_json(&status, json!({"status": "SUCCESS"}));
    all.extend(story.publish("table", ["a=3"]));
    let view = without(&all, &[0, 2, 3, 4, 7]);
    let readings = vec![(Reading::Compacted, view), (Reading::Reader, all)];
    story.expect_all("table", readings);
}

/// Every other one is due a day after the sample's date, and the rest a century after.
pub fn delay(story: &mut Story) {
    let later = || Reading::Shared("later".into());
    let due = story.stage.with_client(async |client| {
        let (consumer, _) = take(client, "delayed", later(), 0).await;
        let producer = client.producer("delayed", ProducerOptions::default());
        let (producer, mut due) = (producer.await.unwrap(), Vec::new());
        for number in 0..18 {
            let seconds = THEN_SECONDS + [24 * 3600, CENTURY_SECONDS][number % 2];
            let mut message = Outgoing::new(number.to_string());
            message.deliver_at_ms = Some(seconds as u64 * 1000);
            let id = producer.publish(&message).await.unwrap().id;
            due.extend((number % 2 == 0).then(|| format!("{id} {number}")));
        }
        // Once this has come, the others are in the index.
        producer.publish(&Outgoing::new("now")).await.unwrap();
        let now = consumer.receive().await.unwrap();
        consumer.ack_with_receipt([&now]).await.unwrap();
        due
    });
    story.expect_all("delayed", vec![(later(), due)]);
}

pub fn offload(story: &mut Story) {
    let texts = || (0..12).map(|number| format!("{number:>500}"));
    for (topic, lag_ms, places) in [("cold", 0, "ss"), ("both", -1, "22"), ("thawed", 0, "ss")] {
        let messages = story.publish(topic, texts());
        let policy = json!({
            "managedLedgerOffloadDeletionLagInMillis": lag_ms,
            "managedLedgerOffloadedReadPriority": "tiered-storage-first",
        });
        story.ask(&format!("POST {TOPICS}/{topic}/offloadPolicies {policy}"));
        story.ask(&format!("PUT {TOPICS}/{topic}/unload"));
        story.ask(&format!("PUT {TOPICS}/{topic}/offload"));
        await_ledgers(story.stage.server(), topic, places);
        match topic {
            // The tombstones of its objects stay for an hour.
            "thawed" => story.ask(&format!("DELETE {TOPICS}/{topic}")),
            _ => story.expect_messages(topic, messages),
        }
    }
}

/// One is committed, one is aborted and two stay open. Each has published, and acked on `input`.
pub fn transact(story: &mut Story, name: &str, coordinator: u64) {
    let [input, output] = ["in", "out"].map(|it| format!("{name}-{it}"));
    let work = || Reading::Shared("work".into());
    let inputs = story.publish(&input, ["0", "1", "2", "3", "4|5", "6"]);
    let timeout = Duration::from_secs(CENTURY_SECONDS as u64);
    let txns = story.stage.with_client(async |client| {
        let (consumer, messages) = take(client, &input, work(), inputs.len()).await;
        let mut txns = Vec::new();
        for places in [&[0][..], &[1], &[2, 4], &[3]] {
            let txn = client.begin(coordinator, timeout).await.unwrap();
            client.add_subscription(txn, &input, "work").await.unwrap();
            let acks = consumer.ack_in(txn, places.iter().map(|&it| &messages[it]));
            acks.await.unwrap();
            txns.push(txn);
        }
        txns
    });
    let mut outputs = Vec::new();
    for (&txn, text) in txns.iter().zip(["committed", "aborted", "kept", "dropped"]) {
        let options = ProducerOptions::default();
        outputs.extend(story.publish_as(&output, options, Some(txn), [text]));
    }
    let sequences = Vec::from_iter(txns.iter().map(|it| it.sequence));
    story
        .stage
        .perform(&Step::Commit(coordinator, sequences[0]));
    story.stage.perform(&Step::Abort(coordinator, sequences[1]));

    let routes = "/admin/v3/transactions";
    for (sequence, status) in sequences
        .iter()
        .zip(["COMMITTED", "ABORTED", "OPEN", "OPEN"])
    {
        let path = format!("{routes}/transactionMetadata/{coordinator}/{sequence}");
        story.await_json(&path, json!({ "status": status }));
        story.expect(get(&path, json!({ "status": status })));
    }
    let path = format!("{routes}/transactionBufferStats/public/default/{output}");
    story.expect(get(
        &path,
        json!({"ongoingTxnSize": 2, "withheldEntries": 2}),
    ));
    story.expect(Step::Commit(coordinator, sequences[2]));
    story.expect(Step::Abort(coordinator, sequences[3]));
    story.expect_messages(&output, without(&outputs, &[1, 3]));
    story.expect_all(&input, vec![(work(), without(&inputs, &[0, 2, 4]))]);
}
