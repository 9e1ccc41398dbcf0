//! The one place where the executor sleeps: until a socket is ready, a timer is due, or another
//! thread wakes it.
//!
//! Everything is edge-triggered, so a socket is registered once, and neither the timer nor the bell
//! is ever read.

use std::cell::{Cell, RefCell, RefMut};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Wake, Waker};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use slab::Slab;

use crate::time::{self, Instant};

/// Further events wait for the next look, where they come first.
const EVENTS_MAX: usize = 1024;

/// The key of the bell and the timer, which only end a sleep.
const NO_SOCKET: u64 = u64::MAX;

/// A deadline may be centuries away.
const SLEEP_MAX: Duration = Duration::from_secs(3600);

const NO_TIME: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 0,
};

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const RUNG: u8 = 2;

/// The executor's waker. It costs a system call only while the executor sleeps.
struct Bell {
    state: AtomicU8,
    counter: OwnedFd,
}

impl Bell {
    fn change(&self, from: u8, to: u8) -> bool {
        (self.state.compare_exchange(from, to, SeqCst, SeqCst)).is_ok()
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(RUNG, SeqCst) == ASLEEP {
            rustix::io::write(&self.counter, &1u64.to_ne_bytes()).expect("the counter has 64 bits");
        }
    }
}

/// Who waits for one socket.
#[derive(Default)]
pub struct Waiters {
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
    /// There has been an event since a read last found nothing.
    pub is_readable: bool,
}

pub struct Reactor {
    epoll: OwnedFd,
    bell: Arc<Bell>,
    /// epoll's own time-out counts whole milliseconds before Linux 5.11.
    timer: OwnedFd,
    timer_due: Cell<Instant>,
    sockets: RefCell<Slab<Waiters>>,
    events: RefCell<Vec<Event>>,
}

impl Reactor {
    pub fn new() -> io::Result<Reactor> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let counter = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        for source in [&counter, &timer] {
            let key = EventData::new_u64(NO_SOCKET);
            epoll::add(&epoll, source, key, EventFlags::IN | EventFlags::ET)?;
        }
        let state = AtomicU8::new(AWAKE);
        Ok(Reactor {
            epoll,
            bell: Arc::new(Bell { state, counter }),
            timer,
            timer_due: Cell::new(Instant::START),
            sockets: RefCell::default(),
            events: RefCell::new(Vec::with_capacity(EVENTS_MAX)),
        })
    }

    pub fn waker(&self) -> Waker {
        self.bell.clone().into()
    }

    /// Whether its waker has been woken since this was last called.
    pub fn take_wake(&self) -> bool {
        self.bell.change(RUNG, AWAKE)
    }

    /// Returns the socket's key. What it is ready for already is the next look's event.
    pub fn register(&self, socket: BorrowedFd<'_>) -> io::Result<usize> {
        let mut sockets = self.sockets.borrow_mut();
        let key = EventData::new_u64(sockets.vacant_key() as u64);
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll::add(&self.epoll, socket, key, flags).map_err(|errno| match errno {
            // Its own text speaks of a full disk.
            Errno::NOSPC => io::Error::new(
                io::ErrorKind::QuotaExceeded,
                "too many sockets for fs.epoll.max_user_watches",
            ),
            other => other.into(),
        })?;
        Ok(sockets.insert(Waiters::default()))
    }

    /// Closing the descriptor would not do it, if the socket has another.
    pub fn deregister(&self, socket: BorrowedFd<'_>, key: usize) {
        epoll::delete(&self.epoll, socket).expect("the socket is registered");
        self.sockets.borrow_mut().remove(key);
    }

    pub fn waiters(&self, key: usize) -> RefMut<'_, Waiters> {
        RefMut::map(self.sockets.borrow_mut(), |sockets| &mut sockets[key])
    }

    /// Wakes the tasks whose sockets are ready. If there are none, and it has not been woken
    /// itself, it sleeps, until `deadline` at the latest.
    pub fn wait(&self, deadline: Option<Instant>) {
        let now = time::now();
        let sleeps = deadline.is_none_or(|it| it > now) && self.bell.change(AWAKE, ASLEEP);
        if let Some(deadline) = deadline.filter(|_| sleeps) {
            self.ring_by(deadline, now);
        }
        let mut events = self.events.borrow_mut();
        let limit = (!sleeps).then_some(&NO_TIME);
        match epoll::wait(self.epoll.as_fd(), spare_capacity(&mut events), limit) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => panic!("cannot wait on epoll: {errno}"),
        }
        self.bell.change(ASLEEP, AWAKE);
        for Event { flags, data, .. } in events.drain(..) {
            if data.u64() != NO_SOCKET {
                self.notify(data.u64() as usize, flags);
            }
        }
    }

    /// A timer that is set for earlier is left alone: most deadlines are time-outs that keep moving
    /// on, and a needless wake costs less than a system call before every sleep.
    fn ring_by(&self, deadline: Instant, now: Instant) {
        let due = self.timer_due.get();
        if now < due && due <= deadline {
            return;
        }
        let wait = (deadline - now).min(SLEEP_MAX);
        let setting = Itimerspec {
            it_interval: NO_TIME,
            it_value: wait.try_into().expect("the wait is bounded"),
        };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)
            .expect("the setting is valid");
        // It rings no sooner than this, so before this its event is still to come.
        self.timer_due.set(now + wait);
    }

    fn notify(&self, key: usize, flags: EventFlags) {
        let ended = EventFlags::ERR | EventFlags::HUP;
        let (mut waiters, mut woken) = (self.waiters(key), [None, None]);
        if flags.intersects(EventFlags::IN | ended) {
            waiters.is_readable = true;
            woken[0] = waiters.reader.take();
        }
        if flags.intersects(EventFlags::OUT | ended) {
            woken[1] = waiters.writer.take();
        }
        drop(waiters);
        woken.into_iter().flatten().for_each(Waker::wake);
    }
}
