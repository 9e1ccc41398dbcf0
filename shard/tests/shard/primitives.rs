//! Mailboxes, budgets, buffers and signals, on real threads where they cross them.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Wake, Waker};

use bytes::BufMut;
use futures::FutureExt;
use futures::executor::block_on as wait;
use futures::future::join_all;
use geminga_shard::mailbox::{self, Closed, TrySendError};
use geminga_shard::sync::{Notify, Stop};
use geminga_shard::{Budget, BufferPool, ShardId, block_on, spawn, yield_now};

use crate::support::{each_io, start_shards};

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

fn counting_waker() -> (Arc<Wakes>, Waker) {
    let wakes = Arc::new(Wakes::default());
    (wakes.clone(), wakes.into())
}

#[test]
fn a_small_mailbox_carries_everything_between_shards_and_threads_in_order() {
    for io in each_io() {
        const EACH: u32 = 5000;
        let shards = start_shards(io, 3);
        let (sender, mut receiver) = mailbox::channel::<(usize, u32)>(16);
        let send_all = |who, sender: mailbox::Sender<_>| async move {
            for n in 0..EACH {
                sender.send((who, n)).await.unwrap();
            }
        };
        for who in 0..2 {
            let sender = sender.clone();
            shards.spawn_on(ShardId(who as u16), move || send_all(who, sender));
        }
        let received = shards.spawn_on(ShardId(2), || async move {
            let mut next = [0; 3];
            while let Some((who, n)) = receiver.recv().await {
                assert_eq!(n, next[who]);
                next[who] += 1;
            }
            next
        });
        wait(send_all(2, sender));
        assert_eq!(wait(received), [EACH; 3]);
        shards.join();
    }
}

#[test]
fn dropping_the_receiver_drops_the_queue_and_frees_blocked_senders() {
    let (sender, receiver) = mailbox::channel(1);
    let queued = Arc::new(1);
    sender.try_send(queued.clone()).unwrap();
    assert_eq!(
        sender.try_send(Arc::new(2)),
        Err(TrySendError::Full(Arc::new(2)))
    );
    let (wakes, waker) = counting_waker();
    assert!(
        sender
            .poll_ready(&mut Context::from_waker(&waker))
            .is_pending()
    );

    drop(receiver);
    assert_eq!(
        (Arc::strong_count(&queued), wakes.0.load(Ordering::Relaxed)),
        (1, 1)
    );
    assert_eq!(wait(sender.send(Arc::new(3))), Err(Closed(Arc::new(3))));
}

#[test]
fn a_budget_serves_waiters_in_order_and_skips_those_that_left() {
    let budget = Budget::new(100);
    let mut held = budget.charge(90);
    let (mut large, mut leaver, mut small) =
        (budget.acquire(60), budget.acquire(50), budget.acquire(5));
    for waiter in [&mut large, &mut leaver, &mut small] {
        assert!(waiter.now_or_never().is_none());
    }
    assert!(budget.try_charge(1).is_none(), "no overtaking");

    held.resize(30);
    let large = large.now_or_never().unwrap();
    let (wakes, waker) = counting_waker();
    assert!(
        small
            .poll_unpin(&mut Context::from_waker(&waker))
            .is_pending()
    );
    drop(leaver);
    assert_eq!(wakes.0.load(Ordering::Relaxed), 1);
    let small = small.now_or_never().unwrap();
    assert_eq!(budget.used(), 95);

    let mut oversized = budget.acquire(500);
    drop((held, large));
    assert!((&mut oversized).now_or_never().is_none());
    drop(small);
    assert_eq!(oversized.now_or_never().unwrap().bytes(), 500);
    assert_eq!(budget.used(), 0);
}

#[test]
fn a_budget_shared_by_shards_is_never_overdrawn_and_loses_no_wake() {
    for io in each_io() {
        let (shards, budget) = (start_shards(io, 3), Budget::new(100));
        let contend = |shard| {
            let budget = budget.clone();
            shards.spawn_on(ShardId(shard), move || async move {
                for round in 0..2000 {
                    poll_fn(|cx| budget.poll_room(cx)).await;
                    let _charge = budget.acquire(40 + round % 61).await;
                    assert!(budget.used() <= 100);
                }
            })
        };
        wait(join_all((0..3).map(contend)));
        assert_eq!(budget.used(), 0);
        shards.join();
    }
}

#[test]
fn a_buffer_is_charged_until_its_last_piece_is_gone_and_is_then_reused() {
    let pool = BufferPool::new(Budget::new(1 << 20));
    let mut buffer = pool.take(5000);
    let capacity = buffer.capacity();
    assert!((5000..=6250).contains(&capacity));
    buffer.extend_from_slice(b"first second");
    let first = buffer.split_to(6);
    buffer.put_u16(0x2121);
    buffer[0] = b'S';
    assert_eq!(
        (&first[..], &buffer[..]),
        (&b"first "[..], &b"Second!!"[..])
    );
    assert_eq!(buffer.spare(), capacity - 14);

    let address = first.as_ptr();
    drop(buffer);
    assert_eq!(pool.budget().used(), capacity);
    assert_ne!(pool.take(5000).as_ptr(), address);
    std::thread::spawn(move || drop(first)).join().unwrap();
    assert_eq!(pool.budget().used(), 0);
    assert_eq!(pool.take(5000).as_ptr(), address);
}

#[test]
fn notify_wakes_each_waiter_once() {
    let notify = Notify::new();
    let waiters: Vec<_> = (0..100).map(|_| counting_waker()).collect();
    for (_, waker) in waiters.iter().chain(&waiters) {
        notify.register(waker);
    }
    notify.notify_all();
    notify.notify_all();
    assert!(
        waiters
            .iter()
            .all(|(wakes, _)| wakes.0.load(Ordering::Relaxed) == 1)
    );
}

#[test]
fn a_stop_wakes_those_that_still_wait() {
    let stop = Stop::new();
    let (wakes, waker) = counting_waker();
    let (mut staying, mut leaving) = (stop.wait(), stop.wait());
    assert!(
        staying
            .poll_unpin(&mut Context::from_waker(&waker))
            .is_pending()
    );
    assert!(
        leaving
            .poll_unpin(&mut Context::from_waker(&waker))
            .is_pending()
    );
    drop(leaving);
    stop.stop();
    assert_eq!(wakes.0.load(Ordering::Relaxed), 1);
    assert!(staying.now_or_never().is_some());
}

#[test]
fn waiters_that_are_handed_over_to_run_next_however_long_the_queue() {
    const PAIRS: usize = 20;
    let test = async {
        let (start, order) = (Stop::new(), Rc::new(RefCell::new(Vec::new())));
        let mut tasks = Vec::new();
        for pair in 0..PAIRS {
            let turn = Rc::new(Notify::new());
            let (start, ran, next) = (start.clone(), order.clone(), turn.clone());
            tasks.push(spawn(async move {
                start.wait().await;
                ran.borrow_mut().push(2 * pair);
                next.hand_over();
            }));
            let ran = order.clone();
            tasks.push(spawn(async move {
                turn.wait_until(|| ran.borrow().contains(&(2 * pair))).await;
                ran.borrow_mut().push(2 * pair + 1);
            }));
        }
        yield_now().await;
        start.stop();
        join_all(tasks).await;
        order.take()
    };
    let order = block_on(test).unwrap();
    assert_eq!(order.len(), 2 * PAIRS);
    assert!(order.chunks(2).all(|it| it[1] == it[0] + 1), "{order:?}");
}
