//! Scrapes of many topics, and clients that do not read them.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use futures::StreamExt;
use geminga_netproto::client::ConsumerOptions;

use super::Scrape;
use crate::support::{Server, eventually, run, scratch, standalone};

/// They are non-persistent, which is quick.
fn load_topics(server: &Server, stem: &str, count: usize) {
    run(async {
        let client = server.client();
        let load = async |number| {
            let topic = format!("non-persistent://public/default/{stem}{number}");
            let consumer = client.subscribe(&topic, ConsumerOptions::new("s")).await;
            consumer.unwrap().close().await.unwrap();
        };
        let loads = futures::stream::iter(0..count);
        loads.for_each_concurrent(64, &load).await;
        client.close().await;
    });
}

#[test]
fn every_topic_comes_once_however_many_pages_it_takes() {
    let directory = scratch();
    let server = Server::start(&mut standalone(&directory));
    load_topics(&server, "", 1200);
    let scrape = Scrape::of(&server);
    assert_eq!(scrape.values_of("topic").len(), 1200);
    assert_eq!(scrape.sum("pulsar_topics_count", &[]), 1200.0);
}

#[test]
fn scrapes_that_nobody_reads_are_few_and_small_and_hold_up_nothing_else() {
    let directory = scratch();
    let server = Server::start(&mut standalone(&directory));
    // Each answer has about 40 MB, far more than sockets hold.
    load_topics(&server, &"x".repeat(1000), 800);
    let before = server.process.memory_bytes("RssAnon");
    let stalled = [(); 4].map(|()| {
        let mut socket = TcpStream::connect(server.http_address).unwrap();
        write!(socket, "GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
        let mut lines = BufReader::new(socket).lines();
        assert!(lines.any(|line| line.unwrap().contains("xxxx")));
        lines
    });
    assert_eq!(server.http("GET", "/status.html", "").0, 200);
    let (status, reason) = server.http("HEAD", "/metrics", "");
    assert_eq!(status, 503, "{reason}");
    let growth = server
        .process
        .memory_bytes("RssAnon")
        .saturating_sub(before);
    assert!(growth < 40 << 20, "{growth} bytes");

    eventually(|| match server.http("HEAD", "/metrics", "").0 {
        200 => Ok(()),
        status => Err(format!("the status is {status}")),
    });
    // The last chunk of a whole answer is empty.
    let [first, ..] = stalled;
    assert!(!first.map_while(Result::ok).any(|line| line == "0"));
}
