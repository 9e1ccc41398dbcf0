//! A proxy in front of two brokers. `tls/proxy.rs` has its encryption and authentication.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpListener;
use std::time::Duration;

use geminga_netproto::client::{
    Client, ClientConfig, ConsumerOptions, Outgoing, ProducerOptions, ServerError,
};
use geminga_netproto::pulsar::Command;
use geminga_netproto::pulsar::proto::command_subscribe::InitialPosition;
use geminga_netproto::pulsar::proto::{
    CommandConnect, CommandFlow, CommandPing, CommandPong, CommandProducer, CommandSubscribe,
};
use rustix::process::{Signal, kill_process};

use super::nodes::{Cluster, unhurriedly};
use super::traffic::Traffic;
use crate::metrics::exposition::Scrape;
use crate::support::{
    PATIENCE, Process, Server, Socket, assert_refused, encode, eventually, patiently, publish,
    request, run,
};
use crate::websocket::session::{Session, path};

const ROLES: [&str; 4] = ["coord,bookie", "broker", "broker", "proxy"];
const PROXY: usize = 3;
const ONE_COPY: [&str; 2] = ["--set", "cluster.quorum=1/1/1"];
const TOPICS: &str = "/admin/v2/persistent/public/default";

fn start() -> Cluster {
    let cluster = Cluster::start(&ROLES, &ONE_COPY);
    Scrape::once(cluster[PROXY].server(), "geminga_proxy_brokers", &[], 2.0);
    cluster
}

/// One that is not `steered` names no broker in CONNECT, as after an HTTP lookup.
fn client(proxy: &Server, steered: bool) -> Client {
    let config = ClientConfig {
        connect_timeout: PATIENCE,
        operation_timeout: PATIENCE,
        follow_steering: steered,
        ..ClientConfig::default()
    };
    Client::new(&proxy.url(), config).unwrap()
}

/// One of each broker.
fn two_topics(cluster: &Cluster) -> [String; 2] {
    [1, 2].map(|owner| {
        let mut topics = (0..1000).map(|number| format!("t{number}"));
        topics.find(|it| cluster.owner(it) == owner).unwrap()
    })
}

fn label_of(proxy: &Server, topic: &str) -> String {
    let route = run(async { client(proxy, true).lookup(topic).await }).unwrap();
    assert_eq!(route.dial, proxy.address.to_string());
    route.logical.unwrap()
}

fn greet(proxy: &Server, label: Option<&str>) -> (Socket, Command) {
    let mut socket = Socket::dial(proxy.address);
    socket.write(&encode(CommandConnect {
        protocol_version: Some(21),
        proxy_to_broker_url: label.map(Into::into),
        ..CommandConnect::default()
    }));
    let answer = socket.receive();
    (socket, answer)
}

#[track_caller]
fn code_of(answer: Command) -> ServerError {
    match answer {
        Command::Error(error) => error.error(),
        other => panic!("{other:?}"),
    }
}

fn exchange(proxy: &Server, request: &str) -> String {
    let (mut stream, mut answer) = (Socket::dial(proxy.http_address).0, String::new());
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn a_client_with_one_address_reaches_each_topic_and_coordinator_on_its_own_shard() {
    let cluster = start();
    let proxy = cluster[PROXY].server();
    let topics = Vec::from_iter((0..12).map(|number| format!("t{number}")));
    let labels = BTreeSet::from_iter(topics.iter().map(|it| label_of(proxy, it)));
    assert_eq!(labels.len(), 3, "the brokers have three shards: {labels:?}");

    for steered in [true, false] {
        run(async {
            let client = client(proxy, steered);
            for (index, topic) in topics.iter().enumerate() {
                let consumer = client.subscribe(topic, ConsumerOptions::new(format!("{steered}")));
                let consumer = consumer.await.unwrap();
                let producer = client.producer(topic, ProducerOptions::default());
                let producer = producer.await.unwrap();
                let payload = vec![index as u8; if index < 3 { 3 << 20 } else { 10 }];
                let id = producer.publish(&Outgoing::new(payload.clone())).await;
                let id = id.unwrap().id;
                loop {
                    let message = patiently("a message", consumer.receive()).await.unwrap();
                    assert!(message.payload == payload);
                    consumer
                        .ack_cumulative_with_receipt(&message)
                        .await
                        .unwrap();
                    if message.id == id {
                        break;
                    }
                }
                let txn = client.begin(index as u64, PATIENCE).await.unwrap();
                client.add_topics(txn, &[topic.as_str()]).await.unwrap();
                client.commit(txn).await.unwrap();
            }
            client.close().await;
        });
    }
    for broker in cluster.brokers() {
        for shard in broker
            .server()
            .get_json("/geminga/v1/shards")
            .as_array()
            .unwrap()
        {
            assert_eq!(shard["relayedCommands"], 0);
        }
    }

    let scrape = Scrape::once(proxy, "geminga_proxy_connections", &[], 0.0);
    for name in [
        "geminga_proxy_received_bytes_total",
        "geminga_proxy_sent_bytes_total",
    ] {
        assert!(
            scrape.sum(name, &[]) > f64::from(2 * 3 * (3 << 20)),
            "{name}"
        );
    }
    let manual = include_str!("../../../docs/monitoring.md");
    for name in scrape
        .families
        .keys()
        .filter(|it| it.starts_with("geminga_"))
    {
        assert!(
            manual.contains(&format!("`{name}`")),
            "the manual lacks {name}"
        );
    }
}

#[test]
fn http_is_answered_by_the_owner_and_leads_only_to_the_proxy() {
    let cluster = start();
    let proxy = cluster[PROXY].server();
    let ask = |method, path: &str, body: &str| {
        let answer = request(
            method,
            &format!("http://{}{path}", proxy.http_address),
            body,
        );
        let answer = answer.unwrap();
        (answer.status().as_u16(), answer.into_body())
    };
    for topic in two_topics(&cluster) {
        let second = publish(proxy, &topic, 0..3)[1].0;
        let at = format!(
            r#"{{"ledgerId": {}, "entryId": {}}}"#,
            second.ledger, second.entry
        );
        let subscription = format!("{TOPICS}/{topic}/subscription/s");
        assert_eq!(ask("PUT", &subscription, &at).0, 204);
        assert_eq!(
            ask("GET", &format!("{subscription}/position/1"), ""),
            (200, "1".into())
        );

        let peek = format!("GET {subscription}/position/1 HTTP/1.0\r\n\r\n");
        assert!(exchange(proxy, &peek).contains("\r\nX-Pulsar-PROPERTY: "));

        let (mut socket, _) = greet(proxy, None);
        socket.open_producer(&topic);
        let stats = proxy.get_json(&format!("{TOPICS}/{topic}/stats"));
        let own = socket.0.local_addr().unwrap().to_string();
        assert!(stats["publishers"].to_string().contains(&own), "{stats}");

        let found = proxy.get_json(&format!(
            "/lookup/v2/topic/persistent/public/default/{topic}"
        ));
        assert_eq!(found["brokerUrl"], proxy.url());
        assert_eq!(found["httpUrl"], format!("http://{}", proxy.http_address));

        let lookup = format!("GET /lookup/v2/topic/persistent/public/default/{topic} HTTP/1.0");
        for header in ["", "X-Geminga-Forward: true\r\n"] {
            let named = format!("{lookup}\r\nHost: front.test:80\r\n{header}\r\n");
            assert!(exchange(proxy, &named).contains("pulsar://front.test:16650"));
        }
    }
    let own = proxy.get_json("/admin/v2/clusters/test");
    assert_eq!(own["brokerServiceUrl"], proxy.url());

    assert!(ask("GET", "/", "").1.contains("<html"));
    assert_eq!(ask("GET", &format!("{TOPICS}/missing/stats"), "").0, 404);
    assert_eq!(ask("GET", "/geminga/v1/caught-up", "").0, 405);
    assert_eq!(ask("DELETE", "/metrics", "").0, 405);
    let huge = " ".repeat((2 << 20) + 1);
    assert_eq!(ask("PUT", "/admin/v2/tenants/huge", &huge).0, 413);
}

#[test]
fn websocket_sessions_fill_every_broker_and_hear_of_a_brokers_stop() {
    let flags = [&ONE_COPY[..], &["--set", "websocket.max_sessions=1"]].concat();
    let mut cluster = Cluster::start(&ROLES, &flags);
    let (proxy, route) = (cluster[PROXY].server(), path("producer", "t"));
    Scrape::once(proxy, "geminga_proxy_brokers", &[], 2.0);
    let mut sessions = [(); 2].map(|()| Session::open(proxy, &route));
    assert_eq!(Session::status(proxy, &route, &[]), 503);
    for session in &mut sessions {
        session.send_text(1);
        session.expect_ok();
    }
    for broker in cluster.brokers() {
        kill_process(broker.server().process.pid(), Signal::TERM).unwrap();
    }
    for mut session in sessions {
        assert_eq!(session.closing().0, 1001);
    }
    cluster[1].await_exit();
}

#[test]
fn a_page_that_points_its_name_at_loopback_is_judged_by_the_proxys_name() {
    let mut cluster = Cluster::plan(&["coord,bookie,broker", "proxy"], &ONE_COPY);
    cluster[1].with(&["--advertise", "front.test"]);
    cluster.start_all();
    for (name, status) in [("front.test", "204"), ("other.test", "403")] {
        let change = format!(
            "PUT /admin/v2/namespaces/public/{name} HTTP/1.0\r\nHost: {name}\r\nOrigin: http://{name}\r\n\r\n"
        );
        assert_eq!(&exchange(cluster[1].server(), &change)[9..12], status);
    }
}

#[test]
fn nothing_is_dialled_that_a_client_names() {
    let mut cluster = start();
    let [topic, _] = two_topics(&cluster);
    let bystander = TcpListener::bind("127.0.0.1:0").unwrap();
    bystander.set_nonblocking(true).unwrap();
    let elsewhere = bystander.local_addr().unwrap().to_string();

    let proxy = cluster[PROXY].server();
    for named in [&elsewhere, &cluster[1].server().address.to_string()] {
        assert_eq!(
            code_of(greet(proxy, Some(named)).1),
            ServerError::NotAllowedError
        );
    }
    let aimed =
        format!("GET http://{elsewhere}/admin/v2/clusters HTTP/1.0\r\nHost: {elsewhere}\r\n\r\n");
    assert!(exchange(proxy, &aimed).ends_with(r#"["test"]"#));
    let tunnel = format!("CONNECT {elsewhere} HTTP/1.0\r\n\r\n");
    assert!(exchange(proxy, &tunnel).starts_with("HTTP/1.0 4"));
    assert_eq!(
        bystander.accept().unwrap_err().kind(),
        ErrorKind::WouldBlock
    );

    for nonsense in [vec![0xff; 8], vec![0; 8], encode(CommandPing {})] {
        for is_admitted in [false, true] {
            let mut socket = match is_admitted {
                true => greet(proxy, None).0,
                false => Socket::dial(proxy.address),
            };
            socket.write(&[&nonsense[..], &[0; 8]].concat());
            socket.await_close();
        }
    }
    let (mut socket, _) = greet(proxy, None);
    socket.write(&encode(CommandProducer {
        topic: "persistent://nobody/nothing/t".into(),
        ..CommandProducer::default()
    }));
    assert!(matches!(socket.receive(), Command::Error(error) if error.message.contains("nobody")));

    let label = label_of(proxy, &topic);
    assert!(matches!(
        greet(proxy, Some(&label)).1,
        Command::Connected(_)
    ));
    cluster[1].stop();
    let proxy = cluster[PROXY].server();
    assert_eq!(
        code_of(greet(proxy, Some(&label)).1),
        ServerError::ServiceNotReady
    );
    assert_ne!(label_of(proxy, &topic), label);
}

#[test]
fn nothing_is_lost_as_brokers_and_proxies_stop_and_die() {
    let roles = [&ROLES[..], &["proxy"]].concat();
    let mut cluster = Cluster::start(&roles, &ONE_COPY);
    let topics = two_topics(&cluster);
    let urls = vec![cluster[PROXY].url(), cluster[PROXY + 1].url()];
    let mut traffic = Traffic::through(urls, &cluster, &[&topics[0], &topics[1]]);
    for (node, is_killed) in [(1, true), (2, false), (PROXY, false), (PROXY + 1, true)] {
        match is_killed {
            true => cluster[node].kill(),
            false => cluster[node].stop(),
        }
        traffic.rolls_over();
        if node < PROXY {
            cluster[PROXY]
                .server()
                .get_json(&format!("{TOPICS}/{}/stats", topics[0]));
        }
        cluster[node].start();
    }
    traffic.check(cluster[PROXY].server());
}

#[test]
fn a_consumer_that_does_not_read_holds_its_broker_back_and_nobody_else() {
    // About three times what the sockets on the way can hold.
    const COUNT: u64 = 40;
    let cluster = start();
    let proxy = cluster[PROXY].server();
    let (label, text) = (label_of(proxy, "t"), "x".repeat(1 << 20));
    publish(cluster.broker(), "t", (0..COUNT).map(|_| &text));
    for (name, label) in [("spliced", Some(&*label)), ("switched", None)] {
        let (mut socket, _) = greet(proxy, label);
        socket.subscribe(CommandSubscribe {
            topic: "t".into(),
            subscription: name.into(),
            initial_position: Some(InitialPosition::Earliest.into()),
            ..CommandSubscribe::default()
        });
        socket.write(&encode(CommandFlow {
            consumer_id: 0,
            message_permits: 1000,
        }));
        let mut samples = Vec::new();
        let taken = unhurriedly(|| {
            let stats = proxy.get_json(&format!("{TOPICS}/t/stats"));
            samples.push(
                stats["subscriptions"][name]["msgOutCounter"]
                    .as_u64()
                    .unwrap(),
            );
            match samples[..] {
                [.., a, _, _, b] if a == b && a > 0 => Ok(a),
                _ => Err(format!("{name} still flows: {samples:?}")),
            }
        });
        assert!(taken < COUNT * 3 / 4, "{name} took {taken}");
        publish(proxy, "other", ["passes"]);
        for _ in 0..COUNT {
            assert!(matches!(socket.receive(), Command::Message(_)));
        }
    }
}

#[test]
fn clients_that_stall_in_a_frame_are_closed_when_memory_is_short() {
    let mut cluster = Cluster::plan(&["coord,bookie,broker", "proxy"], &ONE_COPY);
    cluster[1].with(&["--shards", "1", "--memory", "32MiB"]);
    cluster.start_all();
    let proxy = cluster[1].server();
    let unfinished = [&500_000u32.to_be_bytes()[..], &[0; 200_000]].concat();
    let stall = |_| {
        let mut socket = Socket::connect(proxy.address);
        socket.write(&unfinished);
        socket
    };
    let _stalled = Vec::from_iter((0..30).map(stall));
    publish(proxy, "t", ["x".repeat(1 << 20)]);
    eventually(|| match proxy.process.log().concat() {
        log if log.contains("stalled while the proxy was short of memory") => Ok(()),
        log => Err(log),
    });
}

/// A broker pings a producer's connection when another wants its name, and evicts it unless it answers.
#[test]
fn a_brokers_ping_reaches_a_client_that_named_no_broker_and_is_answered_only_by_it() {
    let cluster = start();
    let proxy = cluster[PROXY].server();
    let open = || {
        let (mut socket, _) = greet(proxy, None);
        socket.write(&encode(CommandProducer {
            topic: "t".into(),
            producer_name: Some("only".into()),
            ..CommandProducer::default()
        }));
        socket
    };
    let mut holder = open();
    assert!(matches!(holder.receive(), Command::ProducerSuccess(_)));
    let (mut rival, ping) = (open(), encode(CommandPing {}));
    let mut heard = vec![0; ping.len()];
    holder.0.read_exact(&mut heard).unwrap();
    assert_eq!(heard, ping);
    holder.write(&encode(CommandPong {}));
    assert_eq!(code_of(rival.receive()), ServerError::ProducerBusy);

    // Each of its lines is pinged, and it hears one answer.
    holder.write(&ping);
    assert!(matches!(holder.receive(), Command::Pong(_)));
    holder
        .0
        .set_read_timeout(Some(Duration::from_millis(200)))
        .unwrap();
    assert!(holder.try_receive().is_err());
}

#[test]
fn a_proxy_is_ready_with_a_broker_keeps_to_its_limit_and_finishes_requests_as_it_stops() {
    let mut cluster = Cluster::plan(&["coord,bookie", "broker", "proxy"], &ONE_COPY);
    cluster[2]
        .with(&["--set", "proxy.max_connections=2"])
        .spawn();
    cluster[0].start();
    let status = format!("http://{}/status.html", cluster[2].server().http_address);
    eventually(|| match request("GET", &status, "") {
        Ok(answer) if answer.status() == 503 && answer.body().contains("No broker") => Ok(()),
        other => Err(format!("{other:?}")),
    });
    let proxy = cluster[2].server();
    assert_eq!(code_of(greet(proxy, None).1), ServerError::ServiceNotReady);
    assert_eq!(proxy.http("GET", "/admin/v2/clusters", "").0, 503);
    assert_eq!(
        cluster[2].dir.read_dir().unwrap().count(),
        0,
        "it keeps no files"
    );

    cluster[1].start();
    cluster[2].wait_ready();
    let proxy = cluster[2].server();
    let [first, second] = [(); 2].map(|()| Socket::connect(proxy.address));
    Socket::dial(proxy.address).await_close();
    drop(second);
    let scrape = Scrape::once(proxy, "geminga_proxy_connections", &[], 1.0);
    assert_eq!(
        scrape.sum("geminga_proxy_refused_connections_total", &[]),
        2.0
    );

    let (mut slow, body) = (
        Socket::dial(proxy.http_address),
        r#"{"allowedClusters": ["test"]}"#,
    );
    let head = format!(
        "PUT /admin/v2/tenants/late HTTP/1.0\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    slow.write(head.as_bytes());
    let mut kept = Socket::dial(proxy.http_address);
    kept.write(b"GET /status.html HTTP/1.1\r\n\r\n");
    kept.0.read_exact(&mut [0; 12]).unwrap();
    Scrape::once(proxy, "geminga_proxy_http_requests_total", &[], 2.0);
    kill_process(proxy.process.pid(), Signal::TERM).unwrap();
    first.await_close();
    // Brokers close theirs in the same way, which sends a proxy on to the next.
    kept.await_close();
    slow.write(body.as_bytes());
    let mut answer = String::new();
    slow.0.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.0 204"), "{answer}");
    cluster[2].await_exit();
}

#[test]
fn what_a_proxy_cannot_be_is_refused() {
    let cluster = Cluster::plan(&["coord", "proxy"], &[]);
    for (flags, reason) in [
        ("--roles proxy,broker", "proxy alone"),
        ("--peer-port 3181", "peer_port is not for the proxy role"),
        (
            "--shard-port-base 7000",
            "shard_port_base is not for the proxy role",
        ),
        ("--set proxy.max_connections=0", "proxy.max_connections"),
    ] {
        let process = Process::spawn(cluster[1].command().args(flags.split(' ')));
        assert_refused(process, &[reason]);
    }
}
