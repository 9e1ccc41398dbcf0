//! A producer or consumer that is opened again when its topic moves or its broker fails.

use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use geminga_shard::time;
use tungstenite::http::StatusCode;

use crate::Refusal;

const DELAY_MIN: Duration = Duration::from_millis(10);
const DELAY_MAX: Duration = Duration::from_secs(1);

/// Whoever has its place may be its own earlier self, which a broker soon finds dead.
const CONFLICT_PATIENCE: Duration = Duration::from_secs(30);

pub(crate) enum Link<T> {
    Open(T),
    Opening(LocalBoxFuture<'static, Result<T, Refusal>>),
}

impl<T: 'static> Link<T> {
    /// Tries until it succeeds, or is refused for good.
    pub fn opening(open: impl AsyncFn() -> Result<T, Refusal> + 'static) -> Self {
        let attempts = async move {
            let (began, mut delay) = (time::now(), DELAY_MIN);
            let is_final = |refusal: &Refusal| {
                !refusal.is_passing
                    || refusal.status == StatusCode::CONFLICT && began.elapsed() > CONFLICT_PATIENCE
            };
            loop {
                time::sleep(delay).await;
                match open().await {
                    Err(refusal) if !is_final(&refusal) => delay = DELAY_MAX.min(2 * delay),
                    outcome => return outcome,
                }
            }
        };
        Self::Opening(attempts.boxed_local())
    }

    /// After an error it stays closed.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Result<Option<&mut T>, Refusal> {
        if let Self::Opening(opening) = self
            && let Poll::Ready(opened) = opening.poll_unpin(cx)
        {
            *opening = std::future::pending().boxed_local();
            *self = Self::Open(opened?);
        }
        Ok(match self {
            Self::Open(open) => Some(open),
            Self::Opening(_) => None,
        })
    }

    pub fn get(&self) -> Option<&T> {
        match self {
            Self::Open(open) => Some(open),
            Self::Opening(_) => None,
        }
    }

    pub fn into_open(self) -> Option<T> {
        match self {
            Self::Open(open) => Some(open),
            Self::Opening(_) => None,
        }
    }
}
