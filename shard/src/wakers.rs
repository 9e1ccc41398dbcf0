//! A set of wakers, woken in the order they came.

use std::collections::HashSet;
use std::task::Waker;

/// Up to this many more, looking through the list is cheaper than hashing.
const SCANNED_MAX: usize = 8;

#[derive(Default)]
pub(crate) struct WakerSet {
    /// Most sets never hold more. With thousands of busy topics, each pointer followed is a cache miss.
    first: [Option<Waker>; 2],
    more: Option<Box<More>>,
}

#[derive(Default)]
struct More {
    wakers: Vec<Waker>,
    /// The addresses of the wakers past the scanned ones, so that ten thousand connections
    /// waiting on one budget do not cost a hundred million comparisons.
    rest: HashSet<(usize, usize)>,
}

fn identity(waker: &Waker) -> (usize, usize) {
    (
        waker.data().addr(),
        std::ptr::from_ref(waker.vtable()).addr(),
    )
}

impl WakerSet {
    #[inline]
    pub(crate) fn insert(&mut self, waker: &Waker) {
        for place in &mut self.first {
            match place {
                Some(known) if known.will_wake(waker) => return,
                Some(_) => {}
                None => return *place = Some(waker.clone()),
            }
        }
        self.more.get_or_insert_default().insert(waker);
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.first[0].is_none()
    }

    #[inline]
    pub(crate) fn wake_all(&mut self) {
        for place in &mut self.first {
            let Some(waker) = place.take() else { return };
            waker.wake();
        }
        if let Some(more) = &mut self.more {
            more.rest.clear();
            more.wakers.drain(..).for_each(Waker::wake);
        }
    }
}

impl More {
    fn insert(&mut self, waker: &Waker) {
        let mut scanned = self.wakers.iter().take(SCANNED_MAX);
        if scanned.any(|known| known.will_wake(waker)) {
            return;
        }
        if self.wakers.len() < SCANNED_MAX || self.rest.insert(identity(waker)) {
            self.wakers.push(waker.clone());
        }
    }
}
