//! Lanes: groups of tasks that get equal parts of a busy shard, however many tasks each has.
//!
//! A background task is in the lane of the task that spawned it. A foreground one, which may come
//! to serve everybody, is in none unless it is put there. While a shard has fewer than two lanes they
//! make no difference. A simulation, where computing takes no time, has no use for them.

use std::marker::PhantomData;
use std::rc::Rc;

use crate::backend::with_core;

pub(crate) type LaneId = u32;

/// For the tasks that are in no lane.
pub(crate) const COMMON: LaneId = 0;
pub(crate) const GUESTS: LaneId = 1;

/// It belongs to the shard that made it. Tasks that outlast it get the turns of some other lane.
pub struct Lane(LaneId, PhantomData<Rc<()>>);

impl Lane {
    pub fn new() -> Lane {
        let id = with_core(|core| core.scheduler.open_lane());
        Lane(id.unwrap_or(COMMON), PhantomData)
    }

    /// For work whose owner is not known yet. It is always there, and does not count as a lane.
    pub fn guests() -> Lane {
        Lane(GUESTS, PhantomData)
    }

    /// Where the tasks are that work for everybody, such as the journal's.
    pub fn common() -> Lane {
        Lane(COMMON, PhantomData)
    }

    /// Moves the calling task here, from the end of this poll.
    pub fn enter(&self) {
        with_core(|core| core.scheduler.move_running_task(self.0));
    }

    /// The tasks that `spawn` starts are in this lane.
    pub fn host<T>(&self, spawn: impl FnOnce() -> T) -> T {
        with_core(|core| core.scheduler.spawn_into(self.0));
        let spawned = spawn();
        with_core(|core| core.scheduler.spawn_into(COMMON));
        spawned
    }
}

impl Default for Lane {
    fn default() -> Lane {
        Lane::new()
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if self.0 > GUESTS {
            with_core(|core| core.scheduler.close_lane(self.0));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::future::poll_fn;
    use std::task::Poll;
    use std::time::Duration;

    use futures::future::join_all;

    use super::*;
    use crate::{Io, block_on, spawn, spawn_background, time};

    /// Adds the time that it has the core for to `own`, until `done` has reached a fifth of a second.
    fn toil(own: Rc<Cell<Duration>>, done: Rc<Cell<Duration>>) -> impl Future<Output = ()> {
        poll_fn(move |cx| {
            let began = time::now();
            while began.elapsed() < Duration::from_micros(10) {}
            let took = began.elapsed();
            own.update(|time| time + took);
            done.update(|time| time + took);
            if done.get() >= Duration::from_millis(200) {
                return Poll::Ready(());
            }
            cx.waker().wake_by_ref();
            Poll::Pending
        })
    }

    #[test]
    fn one_task_gets_as_much_of_the_core_as_a_lane_of_hundreds() {
        for (io, in_background) in Io::ALL.into_iter().flat_map(|io| [(io, false), (io, true)]) {
            let [lone, crowd] = io
                .block_on(async {
                    let (lanes, done) =
                        ([Lane::new(), Lane::new()], Rc::<Cell<Duration>>::default());
                    let times: [Rc<Cell<Duration>>; 2] = Default::default();
                    let start = |index: usize| {
                        let work = toil(times[index].clone(), done.clone());
                        lanes[index].host(|| {
                            spawn(async move {
                                match in_background {
                                    true => spawn_background(work).await,
                                    false => work.await,
                                }
                            })
                        })
                    };
                    join_all((0..300).map(|task| start(usize::from(task > 0)))).await;
                    times.map(|time| time.get().as_secs_f64())
                })
                .unwrap();
            // Without lanes it gets 1/299. Another program may take the core during either's turn.
            assert!(lone > crowd / 3.0, "{lone} s beside {crowd} s on {io}");
        }
    }

    #[test]
    fn no_task_is_lost_when_its_lane_goes() {
        block_on(async {
            let lanes = [Lane::new(), Lane::new(), Lane::new()];
            let tasks = lanes
                .each_ref()
                .map(|lane| lane.host(|| spawn(async { 1 })));
            drop(lanes);
            assert_eq!(join_all(tasks).await, [1; 3]);
        })
        .unwrap();
    }
}
