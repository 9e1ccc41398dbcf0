//! The runtime: tasks, time, randomness, files, sockets, mailboxes and byte budgets.
//!
//! Each thread uses the back end that it was started under: io_uring or epoll, as [`Io`] says,
//! through [`Shards::start`] or [`block_on`], or the seeded simulator in [`sim`]. Code that takes
//! all of the above from this crate runs unchanged on all three.
//!
//! A task is never cancelled. It ends by itself, on a [`sync::Stop`] or a closed mailbox.

mod backend;
mod budget;
mod buffer;
mod durations;
pub mod fs;
pub mod lane;
mod load;
pub mod mailbox;
pub mod net;
mod per_shard;
pub mod random;
mod real;
mod shards;
pub mod sim;
pub mod sync;
mod task;
pub mod time;
mod trail;
mod wakers;

pub use budget::{Acquire, Budget, Charge};
pub use buffer::{Buffer, BufferPool};
pub use durations::{Durations, waits};
pub use load::{Load, Stalls, load};
pub use per_shard::{Installed, PerShard};
pub use real::{Io, StartError, allowed_cpus, block_on};
pub use shards::{Remote, ShardId, Shards, ShardsConfig, Slot};
pub use sim::{planted, witness};
pub use task::{Pacer, Task, spawn, spawn_background, wakes_from_other_threads, yield_now};
pub use trail::{Trail, prefetch, touch};
