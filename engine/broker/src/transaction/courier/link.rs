//! The calling end of the broker service: a connection to each shard of another broker that is in use.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use flatbuffers::FlatBufferBuilder;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{Either, select};
use geminga_netproto::peer::{self, Broken, Connection, Dialer, Service};
use geminga_netproto::pulsar::proto::ServerError;
use geminga_shard::sync::Notify;
use geminga_shard::time::{self, Instant, Sleep};
use geminga_shard::{ShardId, Slot};
use tracing::warn;

use super::messages::{self, FRAME_BYTES_MAX, REQUESTS_MAX};
use super::{Answer, Call};
use crate::broker::Broker;
use crate::{BrokerError, Member};

/// Silence is counted in ticks and not in time, so a pause of this process is not blamed on the
/// other. That answers each request within [`super::server::ANSWER_TIME_MAX`], so no ping is needed.
const TICK: Duration = Duration::from_millis(500);
const SILENT_TICKS_MAX: u32 = 10;
const IDLE_TICKS_MAX: u32 = 120;

const _: () = assert!(
    super::server::ANSWER_TIME_MAX.as_millis() < TICK.as_millis() * (SILENT_TICKS_MAX - 1) as u128
);

/// For this long, calls share a failure instead of dialling again.
const FAILURE_SHARED: Duration = Duration::from_millis(50);

const WARNING_GAP: Duration = Duration::from_secs(10);

/// A peer port's address, and the shard behind it.
type Destination = (String, ShardId);

type Reply = oneshot::Sender<Answer>;

pub(super) struct Links {
    dialer: Dialer,
    open: Rc<RefCell<BTreeMap<Destination, Rc<Link>>>>,
    warned: Rc<Cell<Option<Instant>>>,
}

#[derive(Default)]
struct Link {
    /// Calls that have not been sent. Each has a task waiting, so their callers bound them.
    waiting: RefCell<VecDeque<(Call, Reply)>>,
    called: Notify,
    failure: OnceCell<BrokerError>,
}

impl Links {
    pub fn new(dialer: Dialer) -> Self {
        Self {
            dialer,
            open: Rc::default(),
            warned: Rc::default(),
        }
    }

    /// Sends the call once. Dropping the future withdraws it, unless it has left.
    pub async fn call(&self, broker: &Broker, to: &Member, slot: Slot, call: &Call) -> Answer {
        let link = self.link(broker, (to.peer_address(), to.shard_of(slot)), slot);
        if link.failure.get().is_none() {
            let (reply, answer) = oneshot::channel();
            link.waiting.borrow_mut().push_back((call.clone(), reply));
            link.called.notify_all();
            if let Ok(answer) = answer.await {
                return answer;
            }
        }
        Err(link.failure.get().cloned().unwrap_or(BrokerError::STOPPING))
    }

    fn link(&self, broker: &Broker, destination: Destination, slot: Slot) -> Rc<Link> {
        if let Some(link) = self.open.borrow().get(&destination) {
            return link.clone();
        }
        let link = Rc::<Link>::default();
        (self.open.borrow_mut()).insert(destination.clone(), link.clone());
        let (dialer, open, warned) = (self.dialer.clone(), self.open.clone(), self.warned.clone());
        let (driven, stopped) = (link.clone(), broker.handle.draining().wait());
        broker.tasks.spawn(async move {
            let address = &destination.0;
            let drive = async {
                match dialer.dial(address, Service::Broker { slot }).await {
                    Ok(connection) => Driver::new(&driven, connection).run().await,
                    Err(error) => error.into(),
                }
            };
            let reason = match select(stopped, pin!(drive)).await {
                Either::Left(_) => Broken::Idle,
                Either::Right((broken, _)) => broken,
            };
            let warned_lately = warned.get().is_some_and(|at| at.elapsed() < WARNING_GAP);
            if matches!(reason, Broken::Dial(_) | Broken::Silent) && !warned_lately {
                warned.set(Some(time::now()));
                warn!(peer = %address, "transactions cannot reach a broker: {reason}");
            }
            driven.failure.get_or_init(|| BrokerError::Relayed {
                code: ServerError::ServiceNotReady,
                is_passing: true,
                reason: format!("The broker at {address} did not answer: {reason}; try again"),
            });
            driven.waiting.take();
            if !matches!(reason, Broken::Idle) {
                time::sleep(FAILURE_SHARED).await;
            }
            open.borrow_mut().remove(&destination);
        });
        link
    }
}

struct Driver<'a> {
    link: &'a Link,
    connection: Connection,
    builder: FlatBufferBuilder<'static>,
    last_id: u64,
    owed: BTreeMap<u64, Reply>,
    clock: Sleep,
    /// Since anything was read, or an answer came to be owed.
    silent_ticks: u32,
}

impl<'a> Driver<'a> {
    fn new(link: &'a Link, mut connection: Connection) -> Self {
        connection.set_frame_bytes_max(FRAME_BYTES_MAX);
        Self {
            link,
            connection,
            builder: FlatBufferBuilder::new(),
            last_id: 0,
            owed: BTreeMap::new(),
            clock: time::sleep(TICK),
            silent_ticks: 0,
        }
    }

    async fn run(mut self) -> Broken {
        peer::drive(|cx| self.poll_step(cx)).await
    }

    /// The clock comes last, so that a process which was paused first reads what arrived meanwhile.
    fn poll_step(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Broken>> {
        self.link.called.register(cx.waker());
        self.send_waiting();
        let _ = self.connection.poll_flush(cx)?;
        if self.connection.poll_fill(cx)?.is_pending() {
            return self.clock.poll_unpin(cx).map(|()| self.tick());
        }
        self.silent_ticks = 0;
        while let Some(frame) = self.connection.next_frame()? {
            let (id, answer) = messages::decode_answer(&frame)?;
            let reply = self.owed.remove(&id).ok_or(Broken::Unexpected)?;
            // The caller may no longer wait.
            let _ = reply.send(answer);
        }
        Poll::Ready(Ok(()))
    }

    fn send_waiting(&mut self) {
        let mut waiting = self.link.waiting.borrow_mut();
        while self.owed.len() < REQUESTS_MAX
            && let Some((call, reply)) = waiting.pop_front()
        {
            if reply.is_canceled() {
                continue;
            }
            if self.owed.is_empty() {
                self.silent_ticks = 0;
            }
            self.last_id += 1;
            let frame = messages::encode_call(self.last_id, &call, &mut self.builder);
            self.connection.send(frame, &[]);
            self.owed.insert(self.last_id, reply);
        }
    }

    fn tick(&mut self) -> Result<(), Broken> {
        self.clock = time::sleep(TICK);
        self.silent_ticks += 1;
        match self.owed.is_empty() {
            true if self.silent_ticks > IDLE_TICKS_MAX => return Err(Broken::Idle),
            true => self.connection.release_idle(),
            false if self.silent_ticks > SILENT_TICKS_MAX => return Err(Broken::Silent),
            false => {}
        }
        Ok(())
    }
}
