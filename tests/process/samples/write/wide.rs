//! A bookie with so many extents that they have overflowed its manifest into directory files, which
//! have been merged.

use geminga_netproto::client::{Outgoing, ProducerOptions};

use super::{FOREVER, Story, start};
use crate::samples::steps::{Step, numbered};

/// A message to each fills a segment, and so makes an extent in each.
const PARTITIONS: u32 = 96;

const ROW_REMOVED: &str = "row 3";
const FILE_FREED: &str = "row 19";

const SERVER: &str = "standalone --data-dir wide --port 0 --http-port 0";

pub fn tale(story: &mut Story) {
    let small = "--shards 1 --memory 32MiB --set storage.segment_bytes=64KiB \
                 --set storage.reserve_bytes=32MiB --set storage.move_below_live_percent=0 \
                 --set storage.reorder_below_run_bytes=0";
    story.start("wide", &format!("{SERVER} {small}"));
    story.ask(&format!(
        "POST namespaces/public/default/retention {FOREVER}"
    ));
    story.ask(&format!(
        "PUT persistent/public/default/wide/partitions {PARTITIONS}"
    ));
    story.publish("brief", ["deleted once a directory file lists it"]);
    let rounds = story.stage.with_client(async |client| {
        let mut producers = Vec::new();
        for partition in 0..PARTITIONS {
            let topic = format!("wide-partition-{partition}");
            let producer = client.producer(&topic, ProducerOptions::default());
            producers.push(producer.await.unwrap());
        }
        // With the least memory a manifest holds 1,024 rows, so this takes two or three dozen rounds.
        let mut round = 0;
        while !story.holds("wide/storage", FILE_FREED) {
            for (partition, producer) in (0..).zip(&producers) {
                let message = Outgoing::new(numbered(partition, round));
                producer.send(&message).unwrap();
            }
            for producer in &producers {
                producer.receipt().await.unwrap();
            }
            round += 1;
        }
        round
    });
    story.ask("DELETE persistent/public/default/brief");
    story.await_kind("wide/storage", ROW_REMOVED);
    story.stop("wide");
    // It is large, holds nothing, and is made anew.
    std::fs::remove_file(story.stage.root.join("wide/storage/reserve")).unwrap();

    story.expect_sound("--data-dir wide");
    story.expect(start("wide", &format!("{SERVER} --shards 2")));
    story.expect(Step::Numbered {
        topic: "wide".into(),
        partitions: PARTITIONS,
        count: rounds,
    });
    story.expect(Step::Stop("wide".into()));
    story.expect_sound("--data-dir wide");
}
