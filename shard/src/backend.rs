//! Which back end the current thread runs under.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Waker;

use crate::real::Core;
use crate::sim::World;
use crate::time::Timers;

pub(crate) type BoxedTask = Pin<Box<dyn Future<Output = ()>>>;

#[derive(Clone)]
pub(crate) enum Backend {
    Real(Rc<Core>),
    Simulated(Rc<World>),
}

thread_local! {
    static CURRENT: RefCell<Option<Backend>> = const { RefCell::new(None) };
}

impl Backend {
    pub(crate) fn try_current() -> Option<Backend> {
        CURRENT.try_with(|current| current.borrow().clone()).ok()?
    }

    #[track_caller]
    pub(crate) fn current() -> Backend {
        Self::try_current().expect("this call needs a shard, `block_on` or a simulation")
    }

    /// Makes this the thread's back end until the guard is dropped.
    pub(crate) fn enter(self) -> Entered {
        CURRENT.with_borrow_mut(|current| {
            assert!(current.is_none(), "this thread already runs an executor");
            *current = Some(self);
        });
        Entered(())
    }

    pub(crate) fn timers(&self) -> &RefCell<Timers> {
        match self {
            Backend::Real(core) => &core.timers,
            Backend::Simulated(world) => &world.timers,
        }
    }

    /// Wakes a task once other tasks and pending I/O have had a turn.
    pub(crate) fn defer(&self, waker: &Waker) {
        match self {
            Backend::Real(core) => core.defer(waker),
            Backend::Simulated(_) => waker.wake_by_ref(),
        }
    }
}

/// The simulation that this thread is running, if any.
#[inline]
pub(crate) fn simulation() -> Option<Rc<World>> {
    let look = |current: &RefCell<Option<Backend>>| match &*current.borrow() {
        Some(Backend::Simulated(world)) => Some(world.clone()),
        _ => None,
    };
    CURRENT.try_with(look).ok()?
}

/// The result of `look`, if this thread runs a real shard.
#[inline]
pub(crate) fn with_core<T>(look: impl FnOnce(&Core) -> T) -> Option<T> {
    let look = |current: &RefCell<Option<Backend>>| match &*current.borrow() {
        Some(Backend::Real(core)) => Some(look(core)),
        _ => None,
    };
    CURRENT.try_with(look).ok()?
}

pub(crate) struct Entered(());

impl Drop for Entered {
    fn drop(&mut self) {
        drop(CURRENT.take());
    }
}

/// A resource of one back end or the other.
pub(crate) enum Either<R, S> {
    Real(R),
    Simulated(S),
}

/// Evaluates one expression on whichever side of an [`Either`] is present.
macro_rules! either {
    ($value:expr, $inner:ident => $body:expr) => {
        match $value {
            $crate::backend::Either::Real($inner) => $body,
            $crate::backend::Either::Simulated($inner) => $body,
        }
    };
}
pub(crate) use either;
