use std::future::poll_fn;
use std::time::Duration;

use bytes::Bytes;
use geminga_netproto::link::{FrameReader, LinkError, SendQueue};
use geminga_shard::net::Stream;
use geminga_shard::{Budget, random, sim, spawn, time};

use crate::{accept, any_bytes, any_size, listen, pool};

const MIB: usize = 1 << 20;

async fn socket_pair() -> (Stream, Stream) {
    let listener = listen();
    let near = Stream::connect(listener.local_addr()).await.unwrap();
    (near, accept(&listener).await)
}

fn prefix(len: usize) -> [u8; 4] {
    (len as u32).to_be_bytes()
}

/// Writes in the background, and leaves the socket open.
fn send(stream: &Stream, bytes: &[u8]) {
    let (stream, mut queue) = (stream.clone(), SendQueue::new(pool()));
    queue.push_slice(bytes);
    spawn(poll_fn(move |cx| queue.poll_flush(cx, &stream)));
}

/// The next frame, or `None` if the reader makes no progress for a minute.
async fn read(reader: &mut FrameReader, stream: &Stream) -> Result<Option<Bytes>, LinkError> {
    loop {
        if let Some(frame) = reader.next_frame()? {
            return Ok(Some(frame));
        }
        let fill = poll_fn(|cx| reader.poll_fill(cx, stream));
        match time::timeout(Duration::from_secs(60), fill).await {
            Ok(filled) => filled?,
            Err(_) => return Ok(None),
        }
    }
}

async fn write_in_random_pieces(stream: Stream, mut bytes: Bytes) {
    let (total, mut queue) = (bytes.len() as u64, SendQueue::new(pool()));
    while !bytes.is_empty() {
        queue.push_bytes(&bytes.split_to(any_size(18).min(bytes.len())));
        match random::below(6) {
            0 => queue.unpin(),
            1 => queue.release_idle(),
            2 => drop(futures::poll!(poll_fn(|cx| queue.poll_flush(cx, &stream)))),
            3 => time::sleep(Duration::from_millis(1)).await,
            _ => poll_fn(|cx| queue.poll_flush(cx, &stream)).await.unwrap(),
        }
    }
    poll_fn(|cx| queue.poll_flush(cx, &stream)).await.unwrap();
    assert_eq!((queue.len(), queue.flushed()), (0, total));
}

#[test]
fn any_split_of_a_stream_gives_the_same_frames() {
    for seed in sim::seeds(100) {
        sim::run(seed, async {
            let bits = 1 + random::below(21);
            let frames: Vec<_> = (0..40).map(|_| any_bytes(any_size(bits))).collect();
            let wire: Vec<_> = frames
                .iter()
                .map(|frame| [&prefix(frame.len())[..], frame].concat())
                .collect();
            let (near, far) = socket_pair().await;
            let writer = spawn(write_in_random_pieces(near, wire.concat().into()));

            let (pool, large) = (pool(), Budget::new(MIB));
            let new_reader = || FrameReader::new(pool.clone(), large.clone(), 2 * MIB);
            let mut reader = new_reader();
            for frame in &frames {
                assert!(read(&mut reader, &far).await.unwrap().unwrap() == frame);
                match random::below(8) {
                    0 => reader.release_idle(),
                    1 => {
                        let leftover = std::mem::replace(&mut reader, new_reader()).into_leftover();
                        reader.push_leftover(&leftover);
                    }
                    _ => {}
                }
            }
            writer.await;
            assert!(matches!(
                read(&mut reader, &far).await,
                Err(LinkError::Closed)
            ));
            reader.release_idle();
            assert_eq!((pool.budget().used(), large.used()), (0, 0));
        });
    }
}

#[test]
fn an_oversize_frame_is_refused_at_its_prefix_after_the_frames_before_it() {
    let mut reader = FrameReader::new(pool(), Budget::new(MIB), 3);
    reader.push_leftover(&[&prefix(3)[..], b"abc", &prefix(4)].concat());
    assert_eq!(reader.next_frame().unwrap().unwrap(), "abc");
    let refusal = reader.next_frame();
    assert!(matches!(
        refusal,
        Err(LinkError::Oversize {
            bytes: 4,
            bytes_max: 3
        })
    ));
}

#[test]
fn memory_follows_the_bytes_received_and_not_the_length_claimed() {
    for seed in sim::seeds(50) {
        sim::run(seed, async {
            let (near, far) = socket_pair().await;
            let (pool, large) = (pool(), Budget::new(64 * MIB));
            let mut reader = FrameReader::new(pool.clone(), large.clone(), 5 * MIB);
            let sent = any_size(16);
            send(&near, &[&prefix(5 * MIB)[..], &vec![0; sent]].concat());
            assert!(read(&mut reader, &far).await.unwrap().is_none());
            assert!(pool.budget().used() <= 4096 + 8 * sent);
            assert_eq!(large.used(), 0);
        });
    }
}

#[test]
fn large_frames_take_turns_at_their_budget() {
    sim::run(1, async {
        let large = Budget::new(3 * MIB);
        let frame = [&prefix(2 * MIB)[..], &vec![7; 2 * MIB]].concat();
        let ((slow, slow_end), (quick, quick_end)) = (socket_pair().await, socket_pair().await);
        let mut first = FrameReader::new(pool(), large.clone(), 5 * MIB);
        let mut second = FrameReader::new(pool(), large.clone(), 5 * MIB);

        send(&slow, &frame[..MIB]);
        assert!(read(&mut first, &slow_end).await.unwrap().is_none());
        send(&quick, &frame);
        assert!(read(&mut second, &quick_end).await.unwrap().is_none());
        assert!(first.in_large_frame() && !second.in_large_frame());

        send(&slow, &frame[MIB..]);
        assert!(read(&mut first, &slow_end).await.unwrap().is_some());
        assert!(read(&mut second, &quick_end).await.unwrap().is_some());
        assert_eq!(large.used(), 0);
    });
}

#[test]
fn a_link_that_goes_quiet_shrinks_its_buffer() {
    sim::run(1, async {
        let (near, far) = socket_pair().await;
        let pool = pool();
        let mut reader = FrameReader::new(pool.clone(), Budget::new(MIB), MIB);
        let mut exchange = async |len: usize| {
            reader.release_idle();
            send(&near, &[&prefix(len)[..], &vec![0; len]].concat());
            let _frame = read(&mut reader, &far).await.unwrap().unwrap();
            pool.budget().used()
        };
        assert!(exchange(400_000).await > 400_000);
        for _ in 0..13 {
            exchange(10).await;
        }
        assert_eq!(exchange(10).await, 512);
    });
}

#[test]
fn an_idle_link_waits_without_a_buffer() {
    sim::run(1, async {
        let (near, far) = socket_pair().await;
        let pool = pool();
        let mut reader = FrameReader::new(pool.clone(), Budget::new(MIB), MIB);
        for len in [400_000, 10] {
            send(&near, &[&prefix(len)[..], &vec![0; len]].concat());
            assert_eq!(read(&mut reader, &far).await.unwrap().unwrap().len(), len);
            assert!(reader.next_frame().unwrap().is_none());
            reader.release_idle();
            let waiting = time::timeout(Duration::from_secs(1), read(&mut reader, &far));
            assert!(waiting.await.is_err());
            assert_eq!(pool.budget().used(), 0);
        }
    });
}

#[test]
fn unpinning_lets_go_of_the_buffers_that_slices_came_from() {
    let (cache, own) = (pool(), pool());
    let mut queue = SendQueue::new(own.clone());
    let mut expected = Vec::new();
    for round in 0..3 {
        let mut buffer = cache.take(MIB);
        buffer.extend_from_slice(&[round; 10_000]);
        queue.push_slice(b"head");
        queue.push_bytes(&buffer.split_to(10_000));
        expected.extend([&b"head"[..], &[round; 10_000]].concat());
        drop(buffer);
        assert_eq!(cache.budget().used(), MIB);
        queue.unpin();
        assert_eq!(cache.budget().used(), 0);
        assert!(own.budget().used() <= queue.len() * 5 / 4);
    }
    assert!(queue.take().concat() == expected);
    assert_eq!((queue.len(), own.budget().used()), (0, 0));
}
