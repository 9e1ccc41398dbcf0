//! The one task behind a connection: it dials, writes what is queued, hands out what it reads,
//! and keeps the time.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use geminga_shard::BufferPool;
use geminga_shard::time::{self, Instant, Sleep};

use super::connection::Shared;
use super::{ClientError, RawConnection};
use crate::link::LinkError;
use crate::pulsar::proto::CommandPing;
use crate::quic::Dialer;

/// Deadlines are checked this often in the shortest time-out, so that no message needs a timer.
const TICKS_PER_TIMEOUT: u32 = 10;

/// One untaken entry keeps the whole buffer of its read alive.
const READS_PER_LIMIT: usize = 8;

pub(super) async fn run(shared: Rc<Shared>, quic: Option<Rc<Dialer>>, buffers: BufferPool) {
    let error = match connect(&shared, quic.as_deref(), buffers).await {
        Ok(raw) => {
            let mut driver = Driver {
                shared: &shared,
                raw,
                tick: next_tick(&shared),
                heard: false,
                quiet_since: time::now(),
                pinged: false,
                writable: true,
            };
            poll_fn(|cx| driver.poll(cx)).await
        }
        Err(error) => error,
    };
    shared.fail(error);
}

async fn connect(
    shared: &Shared,
    quic: Option<&Dialer>,
    buffers: BufferPool,
) -> Result<RawConnection, ClientError> {
    let route = &shared.route;
    let failed = |reason| ClientError::Connect {
        address: route.dial.clone(),
        reason,
    };
    let (config, limit) = (&shared.config, shared.config.connect_timeout);
    let attempt = time::timeout(limit, async {
        let mut raw = match (&config.tunnel, quic) {
            (Some(tunnel), _) => RawConnection::dig(route, tunnel, buffers).await?,
            (None, Some(dialer)) => {
                RawConnection::open_stream(&route.dial, dialer, buffers).await?
            }
            (None, None) => {
                RawConnection::dial_with(&route.dial, config.tls.as_ref(), buffers).await?
            }
        };
        // Only the link to another cluster claims this.
        if config.features.supports_repl_dedup_by_lid_and_eid() {
            raw.stream.expect_loss();
        }
        let (logical, login) = (route.logical.as_deref(), config.login.as_ref());
        let connected = raw.greet(logical, login, config.features).await?;
        (shared.broker_features).set(connected.feature_flags.unwrap_or_default());
        if let Some(bytes_max @ 1..) = connected.max_message_size {
            shared.message_bytes_max.set(bytes_max as usize);
        }
        Ok(raw)
    });
    match attempt.await {
        Ok(Err(ClientError::Protocol(_))) => {
            Err(failed("it does not speak Pulsar's protocol".into()))
        }
        Ok(Err(ClientError::Disconnected { reason, .. })) => {
            Err(failed(format!("no answer to Pulsar's handshake: {reason}")))
        }
        Ok(result) => result,
        Err(_) => Err(failed(format!(
            "no answer to Pulsar's handshake within {limit:?}"
        ))),
    }
}

fn next_tick(shared: &Shared) -> Sleep {
    let config = &shared.config;
    time::sleep(config.keep_alive.min(config.operation_timeout) / TICKS_PER_TIMEOUT)
}

struct Driver<'a> {
    shared: &'a Shared,
    raw: RawConnection,
    tick: Sleep,
    /// Whether any bytes have come since the last tick.
    heard: bool,
    quiet_since: Instant,
    pinged: bool,
    writable: bool,
}

impl Driver<'_> {
    /// Ready with the reason once the connection is over.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<ClientError> {
        match ready!(self.poll_turn(cx)) {
            Ok(()) => {
                // Let those who were just woken run, so that the next write carries their answers.
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            Err(error) => Poll::Ready(error),
        }
    }

    /// Writes, then makes one read or one tick.
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), ClientError>> {
        self.shared.work.register(cx.waker());
        if self.writable {
            let flushed = self
                .shared
                .queue
                .borrow_mut()
                .poll_flush(cx, &self.raw.stream);
            // Read on after a failed write: receipts may be waiting, and then the same failure.
            self.writable = !matches!(flushed, Poll::Ready(Err(_)));
        }
        self.shared.check()?;

        let filled = match self.shared.config.untaken_bytes_max {
            None => self.raw.reader.poll_fill(cx, &self.raw.stream),
            Some(bytes_max) => self.poll_fill_within(cx, bytes_max),
        };
        let filled = filled.map_err(|error| self.raw.disconnected(error))?;
        self.heard |= filled.is_ready();
        while let Some(frame) = self.raw.buffered_frame()? {
            self.shared.handle(frame)?;
        }
        if Pin::new(&mut self.tick).poll(cx).is_ready() {
            self.tick = next_tick(self.shared);
            return Poll::Ready(self.keep_time(time::now()));
        }
        filled.map(Ok)
    }

    fn poll_fill_within(
        &mut self,
        cx: &mut Context<'_>,
        untaken_bytes_max: usize,
    ) -> Poll<Result<(), LinkError>> {
        let (shared, reader) = (self.shared, &mut self.raw.reader);
        shared.queue.borrow_mut().release_idle();
        let is_paused = self.writable && shared.untaken_bytes() >= untaken_bytes_max;
        shared.is_paused.set(is_paused);
        let filled = if is_paused {
            // Our pings show that we live, and their answers cannot be seen.
            self.pinged = false;
            Poll::Pending
        } else {
            reader.keep_reads_within(untaken_bytes_max / READS_PER_LIMIT);
            reader.poll_fill(cx, &self.raw.stream)
        };
        if filled.is_pending() {
            reader.release_idle();
        }
        filled
    }

    fn keep_time(&mut self, now: Instant) -> Result<(), ClientError> {
        self.shared.expire(now);
        let keep_alive = self.shared.config.keep_alive;
        if std::mem::take(&mut self.heard) {
            (self.quiet_since, self.pinged) = (now, false);
        } else if now.duration_since(self.quiet_since) >= keep_alive {
            if self.pinged {
                let reason = format!("no answer to a ping within {keep_alive:?}");
                return Err(self.raw.disconnected(reason));
            }
            (self.quiet_since, self.pinged) = (now, true);
            self.shared.send(CommandPing {})?;
        }
        Ok(())
    }
}
