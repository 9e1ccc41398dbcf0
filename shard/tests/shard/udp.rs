//! UDP sockets, which only the real back ends have.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::time::Duration;

use geminga_shard::net::UdpSocket;
use geminga_shard::time::{sleep, timeout};
use geminga_shard::{sim, spawn};
use rustix::net::{RecvFlags, recv};

use crate::support::{any_port, each_io};

const MS: Duration = Duration::from_millis(1);

async fn receive(socket: &UdpSocket) -> Vec<u8> {
    let mut datagram = [0; 2048];
    let mut try_once = || Ok(recv(socket, &mut datagram, RecvFlags::empty())?.0);
    let len = poll_fn(|cx| socket.poll_receive(cx, &mut try_once)).await;
    datagram[..len.unwrap()].to_vec()
}

#[test]
fn a_waiting_reader_gets_each_datagram_whole_and_a_closed_port_comes_free() {
    for io in each_io() {
        let socket = UdpSocket::bind(any_port()).unwrap();
        let address = socket.local_addr();
        let second = UdpSocket::bind(address).err().unwrap();
        assert_eq!(second.kind(), ErrorKind::AddrInUse);
        io.block_on(async {
            for len in [1, 0, 1400, 0, 2] {
                assert!(timeout(MS, receive(&socket)).await.is_err());
                spawn(async move {
                    sleep(MS).await;
                    let sender = std::net::UdpSocket::bind(any_port()).unwrap();
                    sender.send_to(&vec![7; len], address).unwrap();
                });
                assert_eq!(receive(&socket).await, vec![7; len]);
            }
            assert!(timeout(MS, receive(&socket)).await.is_err());
            drop(socket);
            while UdpSocket::bind(address).is_err() {
                sleep(MS).await;
            }
        })
        .unwrap();
    }
}

#[test]
fn a_simulation_gets_no_real_socket() {
    let refusal = sim::run(0, async { UdpSocket::bind(any_port()).err() });
    assert_eq!(refusal.unwrap().kind(), ErrorKind::Unsupported);
}
