//! The serving end of one connection from another broker.

use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use flatbuffers::FlatBufferBuilder;
use futures::future::{Either, LocalBoxFuture, select};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use geminga_netproto::peer::{self, Broken, Connection};
use geminga_shard::time::{self, Sleep};
use tracing::info;

use super::messages::{self, FRAME_BYTES_MAX, REQUESTS_MAX};
use super::{Answer, Call, LATE, receive};
use crate::{BrokerError, BrokerHandle};

/// A call that takes longer is refused for now, and goes on. So calls to a topic that is stuck do not
/// keep the connection from others, and a longer silence means that this broker is gone.
pub(super) const ANSWER_TIME_MAX: Duration = Duration::from_secs(3);

const UNSENT_BYTES_MAX: usize = 1 << 20;

/// Twice the time after which the other side closes a connection that it does not use.
const SILENCE_MAX: Duration = Duration::from_secs(120);

impl BrokerHandle {
    /// Answers another broker until it leaves or this one stops. It runs on a shard.
    pub async fn serve_peer(self, mut connection: Connection) {
        connection.set_frame_bytes_max(FRAME_BYTES_MAX);
        let (peer, stopped) = (connection.peer_addr(), self.disconnecting().wait());
        let server = Server {
            handle: self,
            connection,
            builder: FlatBufferBuilder::new(),
            working: FuturesUnordered::new(),
            silence: time::sleep(SILENCE_MAX),
        };
        match select(stopped, pin!(server.run())).await {
            Either::Left(_) => {}
            Either::Right((error, _)) if error.is_hang_up() => {}
            Either::Right((error, _)) => {
                info!(%peer, %error, "dropped another broker's connection")
            }
        }
    }
}

struct Server {
    handle: BrokerHandle,
    connection: Connection,
    builder: FlatBufferBuilder<'static>,
    working: FuturesUnordered<LocalBoxFuture<'static, (u64, Answer)>>,
    silence: Sleep,
}

impl Server {
    async fn run(mut self) -> Broken {
        peer::drive(|cx| self.poll_step(cx)).await
    }

    /// Answers that are ready together share a write.
    fn poll_step(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Broken>> {
        while let Poll::Ready(Some((id, answer))) = self.working.poll_next_unpin(cx) {
            let frame = messages::encode_answer(id, &answer, &mut self.builder);
            self.connection.send(frame, &[]);
        }
        let _ = self.connection.poll_flush(cx)?;
        if !self.has_room() || self.connection.poll_fill(cx)?.is_pending() {
            return self.silence.poll_unpin(cx).map(|()| Err(Broken::Silent));
        }
        self.silence = time::sleep(SILENCE_MAX);
        while self.has_room()
            && let Some(frame) = self.connection.next_frame()?
        {
            let (id, call) = messages::decode_call(&frame)?;
            let answer = perform(self.handle.clone(), call);
            self.working
                .push(answer.map(move |it| (id, it)).boxed_local());
        }
        Poll::Ready(Ok(()))
    }

    fn has_room(&mut self) -> bool {
        self.working.len() < REQUESTS_MAX && self.connection.queue().len() < UNSENT_BYTES_MAX
    }
}

/// A call is never sent on from here, so brokers that disagree about an owner cannot pass it round.
async fn perform(handle: BrokerHandle, call: Call) -> Answer {
    let to = call.addressee();
    let performed = handle.call(handle.owner(&to), async move |broker| {
        if let Some(ownership) = &broker.topics.ownership
            && !ownership.owns(&to).await?
        {
            return Err(BrokerError::NOT_OWNED);
        }
        receive::perform(&broker, &to, &call).await
    });
    (time::timeout(ANSWER_TIME_MAX, performed).await).unwrap_or(Err(LATE))
}
