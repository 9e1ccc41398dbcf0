//! Signals, for the tools that have something to clean up before they exit.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use geminga_shard::sync::Stop;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;
use signal_hook::iterator::Signals;

static INTERRUPT: LazyLock<Stop> = LazyLock::new(Stop::new);

/// Stopped by the first SIGINT, SIGTERM or SIGHUP from now on. A second SIGINT or SIGTERM ends the
/// process on the spot; a terminal that closes may well send SIGHUP twice.
pub fn watch() -> io::Result<Stop> {
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if IS_WATCHING.swap(true, Ordering::Relaxed) {
        return Ok(INTERRUPT.clone());
    }
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    if !is_under_nohup() {
        signals.add_signal(SIGHUP)?;
    }
    let signalled = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, signalled.clone())?;
        flag::register(signal, signalled.clone())?;
    }
    let thread = std::thread::Builder::new().name("signals".to_owned());
    thread.spawn(move || signals.forever().for_each(|_| INTERRUPT.stop()))?;
    Ok(INTERRUPT.clone())
}

/// Unlike `eprintln!`, it does not panic, and so skip the cleaning up, once nobody is reading.
pub fn note(line: impl std::fmt::Display) {
    _ = writeln!(io::stderr(), "{line}");
}

fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|it| it.strip_prefix("SigIgn:"));
    let ignored = ignored.and_then(|it| u64::from_str_radix(it.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & (1 << (SIGHUP - 1)) != 0)
}
