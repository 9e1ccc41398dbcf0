//! What every transport must do alike. Each test runs on TCP, TLS and QUIC over real loopback, and
//! most then on TCP and TLS in the simulator.

use std::io::ErrorKind;
use std::rc::Rc;

use bytes::Bytes;
use geminga_netproto::peer::{Listening, VERSIONS};
use geminga_shard::{BufferPool, ShardsConfig, allowed_cpus, block_on, sim};

use super::authority::Authority;
use super::*;
use crate::{any_bytes, any_size};

pub struct Node {
    pub address: String,
    transport: Transport,
    pub shards: Shards,
    stop: Stop,
    listening: Listening,
}

impl Node {
    async fn start(transport: Transport, shards: Shards) -> Node {
        let (any_port, stop) = (([127, 0, 0, 1], 0).into(), Stop::new());
        let listening = start_echo(any_port, &transport, &shards, &stop).await;
        let listening = listening.unwrap();
        Node {
            address: listening.local_addr().to_string(),
            transport,
            shards,
            stop,
            listening,
        }
    }

    pub fn dialer(&self, identity: Identity) -> Dialer {
        Dialer::new(identity, self.transport.clone(), pool())
    }
}

pub fn on_real_shards(transport: Transport, test: impl AsyncFnOnce(Node)) {
    let config = ShardsConfig {
        cpus: vec![allowed_cpus()[0]; SHARDS],
        io_memory_bytes: 1 << 20,
    };
    let shards = Shards::start(config).unwrap();
    block_on(async { test(Node::start(transport, shards.clone()).await).await }).unwrap();
    shards.join();
}

fn on_loopback(test: impl AsyncFn(Node)) {
    println!("over TCP");
    on_real_shards(Transport::Tcp, &test);
    println!("over TLS");
    on_real_shards(Authority::new("east").issue().over_tcp(), &test);
    println!("over QUIC");
    on_real_shards(Authority::new("east").issue().transport(), &test);
}

fn everywhere(test: impl AsyncFn(Node)) {
    on_loopback(&test);
    let tls = Authority::new("east").issue().over_tcp();
    for (transport, seeds) in [(Transport::Tcp, 5), (tls, 1)] {
        for seed in sim::seeds(seeds) {
            sim::run(seed, async {
                test(Node::start(transport.clone(), Shards::simulated(SHARDS)).await).await
            });
        }
    }
}

#[test]
fn each_slot_is_served_on_its_shard() {
    on_loopback(async |node| {
        let dialer = node.dialer(east());
        for (slot, shard) in [(0, 0), (1, 1), (2, 2), (3, 0), (254, 2)] {
            let mut connection = dialer.dial(&node.address, bookie(slot)).await.unwrap();
            let greeting = format!("{:?} in version 1 on shard-{shard}", bookie(slot));
            assert_eq!(connection.receive().await.unwrap(), greeting);
            assert_echoes(&mut connection).await;
        }
    });
}

/// Serves the metadata store's services as the echo would.
struct Reception(BufferPool);

impl peer::Desk for Reception {
    fn pool(&self) -> &BufferPool {
        &self.0
    }

    fn serves(&self, service: &Service) -> bool {
        matches!(service, Service::Coord | Service::Raft)
    }

    fn serve(&self, service: Service, connection: Connection) -> LocalBoxFuture<'static, ()> {
        Echo.serve(service, connection)
    }
}

#[test]
fn a_desk_keeps_its_own_services_and_passes_on_the_others() {
    on_loopback(async |node| {
        let server = echo(&node.transport, &node.shards);
        let (any_port, desk) = (([127, 0, 0, 1], 0).into(), Rc::new(Reception(pool())));
        let listening = peer::listen_apart(any_port, server, desk, node.stop.clone()).unwrap();
        let (address, here) = (listening.local_addr().to_string(), std::thread::current());
        for (service, thread) in [
            (Service::Coord, here.name().unwrap()),
            (Service::Raft, here.name().unwrap()),
            (bookie(0), "shard-0"),
            (bookie(2), "shard-2"),
        ] {
            let mut connection = node.dialer(east()).dial(&address, service).await.unwrap();
            let greeting = format!("{service:?} in version 1 on {thread}");
            assert_eq!(connection.receive().await.unwrap(), greeting);
            assert_echoes(&mut connection).await;
        }
    });
}

#[test]
fn pipelined_frames_of_any_size_arrive_whole_and_in_order_before_the_close() {
    everywhere(async |node| {
        let mut connection = greeted(&node.dialer(east()), &node.address, 1).await;
        let sizes = (0..200).map(|_| any_size(17)).chain([0, 6 << 20]);
        let payloads: Vec<_> = sizes.map(|size| Bytes::from(any_bytes(size))).collect();
        for (index, payload) in payloads.iter().enumerate() {
            let halves = [
                payload.slice(..payload.len() / 2),
                payload.slice(payload.len() / 2..),
            ];
            connection.send(&[index as u8], &halves);
        }
        connection.send(&[], &[]);
        for (index, payload) in payloads.iter().enumerate() {
            let frame = exchange(&mut connection).await.unwrap();
            assert!(frame[0] == index as u8 && frame[1..] == payload[..]);
        }
        assert!(matches!(connection.receive().await, Err(LinkError::Closed)));
    });
}

#[test]
fn a_frame_over_the_limit_is_an_error() {
    everywhere(async |node| {
        let mut connection = greeted(&node.dialer(east()), &node.address, 0).await;
        connection.set_frame_bytes_max(100);
        connection.send(&[0; 100], &[]);
        assert_eq!(exchange(&mut connection).await.unwrap().len(), 100);
        connection.send(&[0; 101], &[]);
        let error = exchange(&mut connection).await.unwrap_err();
        assert!(matches!(error, LinkError::Oversize { bytes: 101, .. }));
    });
}

#[test]
fn another_cluster_is_refused_by_name_or_by_id() {
    everywhere(async |node| {
        let dial = async |name: &str, id| {
            let dialer = node.dialer(identity(name, id));
            dialer.dial(&node.address, bookie(1)).await
        };
        let (kind, reason) = refusal(dial("west", None).await);
        assert_eq!(kind, Refusal::OtherCluster);
        assert!(reason.contains("\"east\"") && reason.contains("\"west\""));
        let (kind, reason) = refusal(dial("east", Some(0xabc)).await);
        assert_eq!(kind, Refusal::OtherCluster);
        assert!(reason.contains(&format!("{CLUSTER_ID:x}")) && reason.contains("0abc"));

        let (_, reason) = refusal(dial(&"é\n".repeat(341), None).await);
        assert!(reason.len() <= 1024 && !reason.contains('\n'));
        let error = dial(&"x".repeat(1025), None).await.err().unwrap();
        assert!(error.to_string().contains("name is longer than 1024"));
        assert!(dial("east", None).await.is_ok());
    });
}

#[test]
fn another_incarnation_and_a_missing_role_are_refused() {
    everywhere(async |node| {
        let dialer = node.dialer(east());
        let wiped = Service::Bookie {
            incarnation: 0xdead,
            slot: Slot(1),
        };
        let (kind, reason) = refusal(dialer.dial(&node.address, wiped).await);
        assert_eq!(kind, Refusal::NotServed);
        assert!(reason.contains(&format!("{INCARNATION:x}")) && reason.contains("0dead"));
        let (kind, reason) = refusal(dialer.dial(&node.address, Service::Coord).await);
        assert!(kind == Refusal::NotServed && reason.contains("coord role"));
    });
}

#[test]
fn the_next_release_connects_and_one_too_far_ahead_is_told_why_not() {
    everywhere(async |node| {
        let newest = *VERSIONS.end();
        let next = node.dialer(east()).offering(newest..=newest + 1);
        assert_eq!(greeted(&next, &node.address, 2).await.version(), newest);
        let far_ahead = next.offering(newest + 1..=newest + 2);
        let (kind, reason) = refusal(far_ahead.dial(&node.address, bookie(2)).await);
        assert!(kind == Refusal::NoCommonVersion && reason.contains("upgrade the older"));
    });
}

#[test]
fn a_host_name_can_be_dialled() {
    everywhere(async |node| {
        let address = node.address.replace("127.0.0.1", "localhost");
        assert_echoes(&mut greeted(&node.dialer(east()), &address, 1).await).await;
    });
}

#[test]
fn a_busy_port_is_named() {
    everywhere(async |node| {
        let address = node.listening.local_addr();
        let second = start_echo(address, &node.transport, &node.shards, &node.stop).await;
        let error = second.err().unwrap();
        assert_eq!(error.kind(), ErrorKind::AddrInUse);
        assert!(error.to_string().contains(&node.address), "{error}");
    });
}

#[test]
fn a_stop_ends_new_connections_but_not_open_ones() {
    everywhere(async |node| {
        let dialer = node.dialer(east());
        let mut connection = greeted(&dialer, &node.address, 0).await;
        node.stop.stop();
        node.listening.stopped().await;
        let error = dialer.dial(&node.address, bookie(0)).await.err().unwrap();
        assert!(
            matches!(&error, PeerError::Io(error) if error.kind() == ErrorKind::ConnectionRefused),
            "{error}"
        );
        assert_echoes(&mut connection).await;
    });
}
