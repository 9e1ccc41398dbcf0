//! openraft's tasks, clock and randomness, taken from `geminga-shard`. A member therefore runs on
//! one executor beside its peer links, and replays from a seed in the simulator.

mod channels;
mod clock;
mod watch;

use std::convert::Infallible;
use std::time::Duration;

use futures::FutureExt;
use futures::future::Map;
use geminga_shard::time::{self, Sleep, TimedOut};
use geminga_shard::{Task, random};
use openraft::AsyncRuntime;

use self::clock::{Instant, Timeout};

#[derive(Debug)]
pub struct Runtime;

impl AsyncRuntime for Runtime {
    /// No task is cancelled, and a panic ends the process.
    type JoinError = Infallible;
    type JoinHandle<T: 'static> = Map<Task<T>, fn(T) -> Result<T, Infallible>>;
    type Sleep = Sleep;
    type Instant = Instant;
    type TimeoutError = TimedOut;
    type Timeout<R, T: Future<Output = R>> = Timeout<T>;
    type ThreadLocalRng = Random;
    type Mpsc = channels::Mpsc;
    type Watch = watch::Watch;
    type Oneshot = channels::Oneshot;
    type Mutex<T: 'static> = channels::Mutex<T>;

    #[track_caller]
    fn spawn<T>(future: T) -> Self::JoinHandle<T::Output>
    where
        T: Future + 'static,
        T::Output: 'static,
    {
        geminga_shard::spawn(future).map(Ok as fn(_) -> _)
    }

    fn sleep(duration: Duration) -> Sleep {
        time::sleep(duration)
    }

    fn sleep_until(deadline: Instant) -> Sleep {
        time::sleep_until(deadline.0)
    }

    fn timeout<R, F: Future<Output = R>>(duration: Duration, future: F) -> Self::Timeout<R, F> {
        Timeout::new(time::sleep(duration), future)
    }

    fn timeout_at<R, F: Future<Output = R>>(deadline: Instant, future: F) -> Self::Timeout<R, F> {
        Timeout::new(time::sleep_until(deadline.0), future)
    }

    fn is_panic(never: &Infallible) -> bool {
        match *never {}
    }

    fn thread_rng() -> Random {
        Random
    }

    /// Only openraft's test suites make a runtime of their own.
    fn new(_threads: usize) -> Runtime {
        Runtime
    }

    fn block_on<F: Future<Output = T>, T>(&mut self, future: F) -> T {
        geminga_shard::block_on(future).expect("this machine can run an executor")
    }
}

pub struct Random;

impl rand_core::TryRng for Random {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        Ok(random::u64() as u32)
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        Ok(random::u64())
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        bytes.fill_with(|| random::u64() as u8);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use openraft::rt::testing::Suite;

    #[test]
    fn the_runtime_passes_openrafts_suite() {
        Suite::<super::Runtime>::test_all();
    }
}
