//! A WebSocket session: once the broker has agreed to it, bytes are copied both ways.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::header;
use axum::response::Response;
use futures::future::{Either, select};
use geminga_admin::ApiError;
use geminga_shard::Charge;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::Shared;

const BUFFER_BYTES: usize = 16 << 10;

/// For the other side to finish once one has. A socket that is closed with bytes unread is reset,
/// which can take the last answers along.
const LINGER: Duration = Duration::from_secs(5);

pub(super) struct Tunnel {
    client: OnUpgrade,
    _seat: Charge,
}

impl Tunnel {
    /// An upgrade to any other protocol is left out of the request, as HTTP allows.
    pub fn wanted_by(request: &mut Request, shared: &Shared) -> Result<Option<Self>, ApiError> {
        let upgrade = request.headers().get(header::UPGRADE);
        if !upgrade.is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket")) {
            return Ok(None);
        }
        let Some(seat) = shared.seats.try_charge(1) else {
            shared.count_refusal();
            return Err(super::unavailable("The proxy is full; try again"));
        };
        Ok(Some(Self {
            client: hyper::upgrade::on(request),
            _seat: seat,
        }))
    }

    /// It begins when `answer` has reached the client, and lasts until either side or the proxy ends.
    pub fn open(self, answer: &mut Response, shared: Arc<Shared>) {
        let broker = hyper::upgrade::on(answer);
        tokio::spawn(async move {
            let Self { client, _seat } = self;
            let Ok((client, broker)) = tokio::try_join!(client, broker) else {
                return;
            };
            let (from_client, to_client) = tokio::io::split(TokioIo::new(client));
            let (from_broker, to_broker) = tokio::io::split(TokioIo::new(broker));
            let moved = Notify::new();
            let count = |received, sent| {
                shared.count_bytes(received, sent);
                moved.notify_one();
            };
            let up = pin!(copy(from_client, to_broker, |bytes| count(bytes, 0)));
            let down = pin!(copy(from_broker, to_client, |bytes| count(0, bytes)));
            let both = async {
                match select(up, down).await {
                    Either::Left((_, down)) => drop(timeout(LINGER, down).await),
                    Either::Right((_, up)) => drop(timeout(LINGER, up).await),
                }
            };
            let idle =
                async { while timeout(shared.idle_max(), moved.notified()).await.is_ok() {} };
            tokio::select! {
                () = both => {}
                () = idle => {}
                () = shared.stopping.wait() => {}
            }
        });
    }
}

/// Passes on the end too. tokio's own cannot say when bytes move.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    count: impl Fn(u64),
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    while let Ok(bytes @ 1..) = from.read(&mut buffer).await {
        if to.write_all(&buffer[..bytes]).await.is_err() || to.flush().await.is_err() {
            // Closing a socket with bytes unread resets it, and takes its last answers along.
            return tokio::io::copy(&mut from, &mut tokio::io::sink())
                .await
                .map(drop);
        }
        count(bytes as u64);
    }
    to.shutdown().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_sender_is_read_to_its_end_after_its_receiver_has_gone() {
        let sent = vec![0; 3 * BUFFER_BYTES];
        let mut unread = sent.as_slice();
        let (to, _) = tokio::io::duplex(1);
        let copied = copy(&mut unread, to, |_| panic!("nothing was passed on")).await;
        copied.unwrap();
        assert_eq!(unread.len(), 0);
    }
}
