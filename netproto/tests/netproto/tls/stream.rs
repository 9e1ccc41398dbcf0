//! Bytes through an established connection.

use std::time::Duration;

use geminga_netproto::tls::{Channel, Failure};
use geminga_shard::{sim, spawn, time};
use rustls::version::{TLS12, TLS13};

use super::*;
use crate::{any_bytes, any_size};

fn connected(test: impl AsyncFn(TlsStream, TlsStream, BufferPool)) {
    let files = Authority::new("east").issue();
    let acceptor = acceptor(&files, false).unwrap();
    for connector in [&TLS12, &TLS13].map(|version| showing(&files, version)) {
        for seed in sim::seeds(3) {
            sim::run(seed, async {
                let pool = pool();
                let (client, server) = shake_hands(&connector, &acceptor, &pool).await;
                test(client.unwrap(), server.unwrap(), pool).await
            });
        }
    }
}

fn any_frames() -> Vec<Bytes> {
    let sizes = (0..100).map(|_| any_size(16)).chain([0, 1 << 20, 1]);
    sizes.map(|size| any_bytes(size).into()).collect()
}

/// Each writer's task ends with its flush, so ciphertext left behind would never arrive.
#[test]
fn frames_cross_both_ways_at_once_with_a_task_for_each_direction() {
    connected(async |client, server, pool| {
        let transfer = async |from: TlsStream, to: TlsStream| {
            let frames = any_frames();
            let sent = frames.clone();
            spawn(async move { send(&from, &sent).await.unwrap() });
            let count = frames.len();
            assert!(spawn(async move { receive(&to, count).await.unwrap() }).await == frames);
        };
        join(
            transfer(client.clone(), server.clone()),
            transfer(server.clone(), client),
        )
        .await;
        assert_eq!(
            pool.budget().used(),
            0,
            "a quiet connection holds no buffer"
        );
    });
}

#[test]
fn a_reader_that_stalls_costs_a_bounded_amount_and_later_gets_everything() {
    connected(async |client, server, server_pool| {
        let (frame, mut queue) = (Bytes::from(any_bytes(12 << 20)), SendQueue::new(pool()));
        queue.push_slice(&(frame.len() as u32).to_be_bytes());
        queue.push_bytes(&frame);
        let flush = poll_fn(|cx| queue.poll_flush(cx, &server));
        assert!(time::timeout(Duration::from_secs(5), flush).await.is_err());
        assert!((1..=128 << 10).contains(&server_pool.budget().used()));
        queue.unpin();
        let flush = poll_fn(|cx| queue.poll_flush(cx, &server));
        let (flushed, received) = join(flush, receive(&client, 1)).await;
        flushed.unwrap();
        assert!(received.unwrap() == [frame]);
        assert_eq!(server_pool.budget().used(), 0);
    });
}

#[test]
fn a_connection_moves_with_what_it_has_read_and_not_yet_given_out() {
    connected(async |client, server, pool| {
        let frames = [5, 40_000, 7].map(|size| Bytes::from(any_bytes(size)));
        let sent = frames.clone();
        spawn(async move { send(&client, &sent).await.map(|()| client) });
        time::sleep(Duration::from_secs(1)).await;
        let mut start = pool.take(256);
        start.mark_filled(start.spare() - 9);
        while start.spare() > 0 {
            assert_ne!(
                poll_fn(|cx| server.poll_read(cx, &mut start))
                    .await
                    .unwrap(),
                0
            );
        }
        assert!(start.ends_with(&frames[0]));
        let moved = Channel::from(server).into_portable().bind(&crate::pool());
        assert!(receive(&moved, 2).await.unwrap() == frames[1..]);
    });
}

#[test]
fn the_end_comes_after_the_last_frame_with_or_without_a_goodbye() {
    for is_polite in [true, false] {
        connected(async |client, server, _| {
            send(&server, &["last".into()]).await.unwrap();
            if is_polite {
                server.shutdown();
            }
            drop(server);
            assert_eq!(receive(&client, 1).await.unwrap(), ["last"]);
            assert!(matches!(receive(&client, 1).await, Err(LinkError::Closed)));
        });
    }
}

#[test]
fn what_is_no_handshake_is_refused_at_once() {
    let acceptor = acceptor(&Authority::new("east").issue(), false).unwrap();
    sim::run(1, async {
        let endless = [&b"\x16\x03\x01\x40\x00\x01\xff\xff\xff"[..], &[0; 0x3ffc]].concat();
        let openings: [(&[u8], bool); 5] = [
            (b"GET / HTTP/1.1\r\n\r\n", false),
            (b"\0\0\0\x04\0\0\0\0", false),
            (b"\x16\x03\x01\xff\xff", true),
            (b"\x16\x03\x01\0\x04\x01\0\0\0", true),
            (&endless, true),
        ];
        for (opening, looks_like_tls) in openings {
            let listener = listen();
            let near = Stream::connect(listener.local_addr()).await.unwrap();
            let (mut queue, pool) = (SendQueue::new(pool()), pool());
            queue.push_slice(opening);
            let accepted = tls::accept(acceptor.config(), accept(&listener).await, &pool);
            let (accepted, _) = join(accepted, poll_fn(|cx| queue.poll_flush(cx, &near))).await;
            let error = accepted.err().unwrap();
            let is_tls = !matches!(Failure::within(&error).unwrap(), Failure::NotTls);
            assert_eq!(is_tls, looks_like_tls, "{error}");
        }
    });
}
