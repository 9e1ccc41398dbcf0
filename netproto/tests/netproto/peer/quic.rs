//! What only QUIC has: datagrams, and a port for each shard.

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::thread::JoinHandle;

use super::authority::Authority;
use super::contract::{Node, on_real_shards};
use super::*;

#[test]
fn shard_0_has_the_peer_port_and_the_others_have_their_own() {
    let files = Authority::new("east").issue();
    on_real_shards(files.transport(), async |node| {
        let dialer = node.dialer(east());
        let mut addresses = Vec::new();
        for slot in 0..4 {
            addresses.push(greeted(&dialer, &node.address, slot).await.peer_addr());
        }
        let [first, second, third, first_again] = addresses[..] else {
            unreachable!()
        };
        assert!(first.to_string() == node.address && first == first_again);
        assert!(first != second && second != third && first != third);

        let listen_from = async |port| {
            let transport = files.transport_from_port(Some(port));
            let any_port = ([127, 0, 0, 1], 0).into();
            let listening = start_echo(any_port, &transport, &node.shards, &Stop::new()).await;
            listening.err().unwrap()
        };
        let error = listen_from(second.port()).await;
        assert_eq!(error.kind(), ErrorKind::AddrInUse);
        assert!(error.to_string().contains(&second.to_string()), "{error}");
        assert_eq!(listen_from(0).await.kind(), ErrorKind::InvalidInput);
    });
}

#[test]
fn datagrams_that_are_not_quic_disturb_nothing() {
    on_real_shards(Authority::new("east").issue().transport(), async |node| {
        let dialer = node.dialer(east());
        let mut connection = greeted(&dialer, &node.address, 0).await;
        let stray = UdpSocket::bind("127.0.0.1:0").unwrap();
        for len in [0, 1, 50, 1200, 9000] {
            for first in [0x00, 0x40, 0xc0] {
                stray.send_to(&vec![first; len], &node.address).unwrap();
                assert_echoes(&mut connection).await;
            }
        }
        assert_echoes(&mut greeted(&dialer, &node.address, 0).await).await;
    });
}

/// Carries datagrams between one dialer and a node, but for every seventh.
struct LossyRelay {
    address: String,
    stop: Stop,
    thread: JoinHandle<usize>,
}

impl LossyRelay {
    fn start(node: &Node) -> LossyRelay {
        let (socket, stop) = (UdpSocket::bind("127.0.0.1:0").unwrap(), Stop::new());
        let (node, stopped) = (node.address.parse().unwrap(), stop.clone());
        LossyRelay {
            address: socket.local_addr().unwrap().to_string(),
            stop,
            thread: std::thread::spawn(move || relay(&socket, node, &stopped)),
        }
    }

    /// Carries no more, and tells how many it lost.
    fn cut(self) -> usize {
        self.stop.stop();
        let nudge = UdpSocket::bind("127.0.0.1:0").unwrap();
        nudge.send_to(&[], &self.address).unwrap();
        self.thread.join().unwrap()
    }
}

fn relay(socket: &UdpSocket, node: SocketAddr, stop: &Stop) -> usize {
    let (mut datagram, mut dialer, mut seen) = ([0; 2048], None, 0usize);
    loop {
        let (len, from) = socket.recv_from(&mut datagram).unwrap();
        if stop.is_stopped() {
            return seen.div_ceil(7);
        }
        let to = if from == node {
            dialer.unwrap()
        } else {
            dialer = Some(from);
            node
        };
        if seen % 7 != 0 {
            socket.send_to(&datagram[..len], to).unwrap();
        }
        seen += 1;
    }
}

#[test]
fn lost_datagrams_are_sent_again_even_after_the_sender_has_hung_up() {
    on_real_shards(Authority::new("east").issue().transport(), async |node| {
        let relay = LossyRelay::start(&node);
        let mut connection = greeted(&node.dialer(east()), &relay.address, 0).await;
        let frame = crate::any_bytes(100_000);
        connection.send(&frame, &[]);
        connection.send(&[], &[]);
        assert!(exchange(&mut connection).await.unwrap() == frame);
        assert!(matches!(connection.receive().await, Err(LinkError::Closed)));
        assert!(relay.cut() > 10);
    });
}

#[test]
fn a_connection_that_is_cut_off_ends_and_one_that_is_only_idle_does_not() {
    on_real_shards(Authority::new("east").issue().transport(), async |node| {
        let (dialer, relay) = (node.dialer(east()), LossyRelay::start(&node));
        let mut idle = greeted(&dialer, &node.address, 0).await;
        let mut cut_off = greeted(&dialer, &relay.address, 0).await;
        relay.cut();
        let error = cut_off.receive().await.unwrap_err();
        assert!(
            matches!(&error, LinkError::Io(error) if error.kind() == ErrorKind::TimedOut),
            "{error}"
        );
        assert_echoes(&mut idle).await;
    });
}
