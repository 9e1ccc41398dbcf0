//! Reads the rest of a request's body that nobody wanted, as after a refusal.
//!
//! Otherwise hyper closes the connection if the body comes later than the head, and does not say so
//! in its answer. The client's next request on that connection then fails.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use crate::extract::BODY_BYTES_MAX;

const DRAIN_TIME_MAX: Duration = Duration::from_secs(1);

/// `None` once the body has ended.
pub(crate) struct Drained(Option<Incoming>);

impl Drained {
    pub fn new(body: Incoming) -> Self {
        Self(Some(body).filter(|body| !body.is_end_stream()))
    }
}

impl Body for Drained {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let Some(body) = &mut self.0 else {
            return Poll::Ready(None);
        };
        let next = Pin::new(body).poll_frame(cx);
        self.0
            .take_if(|_| matches!(next, Poll::Ready(None | Some(Err(_)))));
        next
    }

    fn size_hint(&self) -> SizeHint {
        (self.0.as_ref()).map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

impl Drop for Drained {
    fn drop(&mut self) {
        if let Some((body, runtime)) = self
            .0
            .take()
            .zip(tokio::runtime::Handle::try_current().ok())
        {
            runtime.spawn(tokio::time::timeout(DRAIN_TIME_MAX, discard(body)));
        }
    }
}

/// It keeps nothing, since the caller may have shown no credentials.
async fn discard(body: Incoming) {
    let (mut pieces, mut bytes) = (axum::body::Body::new(body).into_data_stream(), 0);
    while bytes <= BODY_BYTES_MAX
        && let Some(Ok(piece)) = pieces.next().await
    {
        bytes += piece.len();
    }
}
