//! The consumer's and the reader's endpoints.
//!
//! A `Feed` is the place in one partition, and the `Inflow` makes single messages of them all.
//! `Consuming` and `Reading` decide which of those the client gets, and what its frames mean.

mod consuming;
mod dead_letters;
mod feed;
mod flights;
mod frame;
mod inflow;
mod options;
mod reading;

pub(crate) use self::consuming::Consuming;
pub(crate) use self::reading::Reading;
