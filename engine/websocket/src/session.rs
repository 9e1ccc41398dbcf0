//! The task behind one WebSocket: it passes frames to a role, and watches the client and the memory.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use geminga_shard::Charge;
use geminga_shard::sync::Stop;
use geminga_shard::time::{self, Instant, Sleep};
use tracing::{debug, info};
use tungstenite::protocol::frame::coding::CloseCode;

use crate::Io;
use crate::ending::Ending;
use crate::service::STOPPING;
use crate::site::{Commons, Site};
use crate::socket::Socket;

/// Frames in each direction, before other sessions have their turn.
pub(crate) const FRAMES_PER_TURN: usize = 256;

/// For the receipts that are due when a session ends, and then for the client to take the last.
pub(crate) const DRAIN_TIME_MAX: Duration = Duration::from_secs(3);
const CLOSE_TIME_MAX: Duration = Duration::from_secs(2);

const TICK: Duration = Duration::from_secs(1);

/// While memory is short, a session that holds more than its share must move this much in this time.
const HOARDING_BYTES_MIN: u64 = 32 << 10;
const HOARDING_TIME_MAX: Duration = Duration::from_secs(3);

/// A share is this much less than an even one, since small entries keep larger buffers alive.
const SHARE_DIVISOR: usize = 4;

/// What a role has in memory.
#[derive(Default)]
pub(crate) struct Held {
    /// What the session is to charge to the budget.
    pub uncharged_bytes: usize,
    /// What only its client can release, whether charged or not.
    pub hoarded_bytes: usize,
}

/// A producer, a consumer or a reader.
pub(crate) trait Role {
    fn wants_frame(&mut self, cx: &mut Context<'_>) -> bool;

    fn handle(&mut self, frame: &str, socket: &mut Socket) -> Result<(), Ending>;

    /// Does what it can, and has the task woken when there is more.
    fn poll(&mut self, cx: &mut Context<'_>, socket: &mut Socket) -> Result<(), Ending>;

    fn held(&self) -> Held;

    /// Completes what the client has asked for and leaves its topics, within [`DRAIN_TIME_MAX`].
    async fn finish(self, socket: &mut Socket, ending: Ending) -> Ending;
}

pub(crate) async fn run(role: impl Role, io: Box<dyn Io>, site: &Site, stop: &Stop) {
    let commons = &*site.commons;
    let mut session = Session {
        role,
        socket: Socket::new(io, commons.memory().clone(), commons.frame_bytes_max),
        commons,
        charge: commons.memory().charge(0),
        tick: time::sleep(TICK),
        is_paused: false,
        heard: Progress::default(),
        pinged: time::now(),
        written: Progress::default(),
        hoarding: Progress::default(),
    };
    let mut stopped = stop.wait();
    let ending = poll_fn(|cx| match stopped.poll_unpin(cx) {
        Poll::Ready(()) => Poll::Ready(Ending::by_server(CloseCode::Away, STOPPING)),
        Poll::Pending => session.turn(cx).err().map_or(Poll::Pending, Poll::Ready),
    });
    let ending = ending.await;
    let Session {
        role, mut socket, ..
    } = session;
    socket.stop_waiting();
    let ending = role.finish(&mut socket, ending).await;
    let _ = time::timeout(CLOSE_TIME_MAX, socket.close(&ending)).await;
    let (client, reason) = (site.caller.address, ending.to_string());
    match ending {
        Ending::ByServer(code, _) if !matches!(code, CloseCode::Normal | CloseCode::Away) => {
            let reason = &reason[..reason.floor_char_boundary(500)];
            info!(%client, %code, ?reason, "closed a WebSocket session");
        }
        _ => debug!(%client, ?reason, "a WebSocket session ended"),
    }
}

struct Session<'a, R> {
    role: R,
    socket: Socket,
    commons: &'a Commons,
    charge: Charge,
    tick: Sleep,
    /// We are not reading, so the client's silence means nothing.
    is_paused: bool,
    heard: Progress,
    pinged: Instant,
    written: Progress,
    hoarding: Progress,
}

impl<R: Role> Session<'_, R> {
    fn turn(&mut self, cx: &mut Context<'_>) -> Result<(), Ending> {
        self.read(cx)?;
        self.role.poll(cx, &mut self.socket)?;
        let written_bytes = self.socket.written_bytes;
        let _ = self.socket.poll_flush(cx)?;
        let held = self.role.held();
        (self.charge).resize(held.uncharged_bytes + self.socket.uncharged_bytes());
        let has_ticked = self.tick.poll_unpin(cx).is_ready();
        if has_ticked {
            self.tick = time::sleep(TICK);
            self.check_client()?;
            self.check_memory(held.hoarded_bytes)?;
        }
        let has_made_room = self.socket.written_bytes > written_bytes;
        if has_ticked || has_made_room || self.is_paused && self.role.wants_frame(cx) {
            cx.waker().wake_by_ref();
        }
        Ok(())
    }

    fn read(&mut self, cx: &mut Context<'_>) -> Result<(), Ending> {
        for _ in 0..FRAMES_PER_TURN {
            self.is_paused = !self.role.wants_frame(cx);
            if self.is_paused {
                self.socket.stop_waiting();
                return Ok(());
            }
            match self.socket.poll_text(cx)? {
                Poll::Ready(text) => self.role.handle(&text, &mut self.socket)?,
                Poll::Pending => return Ok(()),
            }
        }
        cx.waker().wake_by_ref();
        Ok(())
    }

    fn check_client(&mut self) -> Result<(), Ending> {
        let (socket, keep_alive) = (&mut self.socket, self.commons.keep_alive);
        let has_unsent = socket.unsent_bytes() > 0;
        if self.written.stalled(has_unsent, socket.written_bytes, 1) >= 2 * keep_alive {
            let reason = "The client stopped reading";
            return Err(Ending::by_server(CloseCode::Policy, reason));
        }
        // A ping that waits behind other frames cannot be answered yet.
        let is_listening = !self.is_paused && !socket.is_waiting_for_memory() && !has_unsent;
        let silence = self.heard.stalled(is_listening, socket.read_bytes, 1);
        if silence >= 2 * keep_alive + TICK {
            let reason = "The client did not answer a ping";
            return Err(Ending::by_server(CloseCode::Policy, reason));
        }
        if self.pinged.elapsed() >= keep_alive && !has_unsent {
            self.pinged = time::now();
            socket.ping();
        }
        Ok(())
    }

    fn check_memory(&mut self, hoarded_bytes: usize) -> Result<(), Ending> {
        let (socket, memory) = (&self.socket, self.commons.memory());
        let is_short = memory.used() >= memory.limit() || memory.anyone_acquiring();
        let share = memory.limit() / SHARE_DIVISOR / self.commons.sessions.used().max(1);
        let bytes = hoarded_bytes + socket.uncharged_bytes() + socket.granted_bytes();
        let moved = socket.read_bytes + socket.written_bytes;
        let stalled = (self.hoarding).stalled(is_short && bytes > share, moved, HOARDING_BYTES_MIN);
        match stalled >= HOARDING_TIME_MAX {
            false => Ok(()),
            true => Err(Ending::by_server(
                CloseCode::Again,
                "The server is short of memory, and this session holds much of it idle",
            )),
        }
    }
}

/// Since when a count has stood still, and where.
#[derive(Default)]
struct Progress(Option<(Instant, u64)>);

impl Progress {
    /// For how long `count` has been expected to rise by `step`, and has not.
    fn stalled(&mut self, is_expected: bool, count: u64, step: u64) -> Duration {
        self.0.take_if(|(_, mark)| count >= *mark + step);
        let (since, _) = *self.0.get_or_insert((time::now(), count));
        self.0.take_if(|_| !is_expected);
        self.0.map_or(Duration::ZERO, |_| since.elapsed())
    }
}
