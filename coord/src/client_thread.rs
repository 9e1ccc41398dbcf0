//! The tokio thread of a client of another program's store.

use std::io;
use std::thread::JoinHandle;

use geminga_shard::sync::Stop;
use tokio::runtime::{Builder, Handle};

/// Dropping it ends the thread and its tasks.
pub(crate) struct ClientThread {
    runtime: Handle,
    stop: Stop,
    thread: Option<JoinHandle<()>>,
}

impl ClientThread {
    pub(crate) fn start(name: &str) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let stop = Stop::new();
        let (handle, stopped) = (runtime.handle().clone(), stop.wait());
        let thread = std::thread::Builder::new()
            .name(name.to_owned())
            .spawn(move || {
                runtime.block_on(stopped);
                // A name lookup that hangs must not hold up the exit.
                runtime.shutdown_background();
            })?;
        Ok(Self {
            runtime: handle,
            stop,
            thread: Some(thread),
        })
    }

    pub(crate) fn runtime(&self) -> Handle {
        self.runtime.clone()
    }
}

impl Drop for ClientThread {
    fn drop(&mut self) {
        self.stop.stop();
        if let Some(Err(_)) = self.thread.take().map(JoinHandle::join) {
            tracing::error!("the metadata client's thread panicked");
        }
    }
}
