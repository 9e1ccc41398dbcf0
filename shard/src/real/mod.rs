//! The glommio back end. No glommio type leaves this module, and neither do its faults: each is
//! described where it is contained, and has a test in `tests/`.

mod core;
pub(crate) mod fs;
pub(crate) mod net;
mod scheduler;
mod start;
mod system;
pub(crate) mod udp;
mod vigil;
mod watchdog;

use std::io;

pub(crate) use self::core::Core;
pub(crate) use scheduler::Queue;
pub(crate) use start::Threads;
pub use start::{StartError, allowed_cpus, block_on};

/// glommio's own conversion drops the error number, which callers need to tell a full disk.
fn os_error(error: glommio::GlommioError<()>) -> io::Error {
    match error {
        glommio::GlommioError::EnhancedIoError { source, .. } => source,
        other => other.into(),
    }
}
