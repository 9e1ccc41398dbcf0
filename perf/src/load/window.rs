//! The stretch of a run that is measured: set by the flags, or cued on standard input.

use std::io::BufRead;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use super::{Args, Run};

/// Times on a worker's clock. One that is not known yet, or never comes, is `Duration::MAX`.
#[derive(Clone, Copy)]
pub struct Window {
    pub from: Duration,
    pub until: Duration,
}

impl Window {
    pub fn planned(args: &Args) -> Self {
        Self {
            from: if args.cued {
                Duration::MAX
            } else {
                args.warm_up
            },
            until: args.deadline().unwrap_or(Duration::MAX),
        }
    }

    /// A cue takes effect when it is first seen.
    pub fn after(mut self, cues: &Cues, now: Duration) -> Self {
        let given = cues.0.load(Ordering::Relaxed);
        if given >= 1 {
            self.from = self.from.min(now);
        }
        if given >= 2 {
            self.until = self.until.min(now);
        }
        self
    }
}

/// The first begins the window, and the second ends it.
#[derive(Default)]
pub struct Cues(AtomicU8);

impl Cues {
    pub fn begin(&self) {
        self.0.store(1, Ordering::Relaxed);
    }

    pub fn end(&self) {
        self.0.store(2, Ordering::Relaxed);
    }
}

/// An input that cannot be read counts as ended.
pub fn follow_standard_input(run: Arc<Run>) {
    std::thread::spawn(move || {
        let mut input = std::io::stdin().lock();
        input.skip_until(b'\n').ok();
        run.cues.begin();
        std::io::copy(&mut input, &mut std::io::sink()).ok();
        run.cues.end();
    });
}
