//! Fetches the memory that a piece of work used last time, before it is needed again.
//!
//! With thousands of busy topics, none is still in the processor's cache when its turn comes. Its
//! state lies behind dozens of pointers, and each costs a trip to memory after the one before.
//! Fetched together they cost about two. All this is a hint, and changes no result.

use std::cell::Cell;

const LINE_BYTES: usize = 64;
/// The counts of an `Rc` or `Arc` lie just before its value.
const COUNTS_BYTES: usize = 2 * size_of::<usize>();
const STEPS_MAX: usize = 40;
/// Things move, as when a queue grows, so a trail is laid again after this many uses.
const USES_MAX: u8 = 8;

/// The address of a cache line. Its spare low bits count the lines from there.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Step(usize);

impl Step {
    #[inline]
    fn of<T: ?Sized>(value: &T) -> Self {
        let start = std::ptr::from_ref(value).addr();
        let first = start.saturating_sub(COUNTS_BYTES) & !(LINE_BYTES - 1);
        let lines = (start + size_of_val(value) - first).div_ceil(LINE_BYTES);
        Self(first | lines.min(LINE_BYTES - 1))
    }

    #[inline]
    fn fetch(self) {
        let lines = self.0 % LINE_BYTES;
        for line in 0..lines {
            fetch_line(self.0 - lines + line * LINE_BYTES);
        }
    }
}

#[inline]
#[allow(unsafe_code)]
fn fetch_line(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, which cannot fault at any address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction changes nothing, and cannot fault at any address.
    unsafe {
        std::arch::asm!(
            "prfm pldl1keep, [{}]",
            in(reg) address,
            options(nostack, readonly, preserves_flags)
        );
    }
}

/// The steps of the trail that is being laid.
struct Laying {
    is_on: Cell<bool>,
    /// `STEPS_MAX` while none is, so that `touch` has one thing to check.
    count: Cell<usize>,
    steps: [Cell<Step>; STEPS_MAX],
}

thread_local! {
    static LAYING: Laying = const {
        Laying {
            is_on: Cell::new(false),
            count: Cell::new(STEPS_MAX),
            steps: [const { Cell::new(Step(0)) }; STEPS_MAX],
        }
    };
}

/// Says that the work in hand uses `value`, and is likely to the next time.
#[inline]
pub fn touch<T: ?Sized>(value: &T) {
    #[cold]
    fn lay(laying: &Laying, step: Step) {
        let count = laying.count.get();
        if laying.steps[..count].iter().all(|it| it.get() != step) {
            laying.steps[count].set(step);
            laying.count.set(count + 1);
        }
    }
    LAYING.with(|laying| {
        if laying.count.get() < STEPS_MAX {
            lay(laying, Step::of(value));
        }
    });
}

/// Starts bringing `value` into the cache.
#[inline]
pub fn prefetch<T: ?Sized>(value: &T) {
    Step::of(value).fetch();
}

/// The first `N` things that some recurring work has [touched](touch).
pub struct Trail<const N: usize> {
    uses_left: Cell<u8>,
    steps: [Cell<Step>; N],
}

impl<const N: usize> Default for Trail<N> {
    fn default() -> Self {
        Self {
            uses_left: Cell::new(0),
            steps: [const { Cell::new(Step(0)) }; N],
        }
    }
}

impl<const N: usize> Trail<N> {
    /// Starts bringing them into the cache.
    #[inline]
    pub fn fetch(&self) {
        self.steps.iter().for_each(|step| step.get().fetch());
    }

    /// Does the work, and from time to time notes what it touches.
    #[inline]
    pub fn follow<T>(&self, work: impl FnOnce() -> T) -> T {
        if let Some(left) = self.uses_left.get().checked_sub(1) {
            self.uses_left.set(left);
            return work();
        }
        LAYING.with(|laying| {
            // Within another trail's work, the steps are that one's.
            if laying.is_on.replace(true) {
                return work();
            }
            self.uses_left.set(USES_MAX);
            laying.count.set(0);
            let done = work();
            laying.is_on.set(false);
            let laid = &laying.steps[..laying.count.replace(STEPS_MAX)];
            for (index, step) in self.steps.iter().enumerate() {
                step.set(laid.get(index).map(Cell::get).unwrap_or_default());
            }
            done
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[repr(align(64))]
    struct Lines([u8; 3 * LINE_BYTES]);

    static THINGS: [Lines; 50] = [const { Lines([0; 3 * LINE_BYTES]) }; 50];

    fn visit<const N: usize>(trail: &Trail<N>, things: impl IntoIterator<Item = usize>) {
        trail.follow(|| things.into_iter().for_each(|it| touch(&THINGS[it])));
        trail.fetch();
    }

    fn visited<const N: usize>(trail: &Trail<N>) -> Vec<usize> {
        let thing = |step: &Cell<Step>| THINGS.iter().position(|it| Step::of(it) == step.get());
        trail.steps.iter().filter_map(thing).collect()
    }

    #[test]
    fn a_step_covers_the_value_and_the_counts_before_it() {
        let (bytes, start) = (&THINGS[1].0, THINGS[1].0.as_ptr().addr());
        assert_eq!(Step::of(&bytes[16..64]).0, start | 1);
        assert_eq!(Step::of(&bytes[16..65]).0, start | 2);
        assert_eq!(Step::of(&bytes[..]).0, (start - LINE_BYTES) | 4);
        assert_eq!(Step::of(&THINGS).0 % LINE_BYTES, LINE_BYTES - 1);
    }

    #[test]
    fn a_trail_holds_its_first_steps_once_each() {
        let trail = Trail::<3>::default();
        visit(&trail, [7, 2, 7, 2].into_iter().chain(0..50));
        assert_eq!(visited(&trail), [7, 2, 0]);
    }

    #[test]
    fn a_trail_is_laid_again_after_some_uses() {
        let trail = Trail::<3>::default();
        visit(&trail, [1, 2]);
        (0..USES_MAX).for_each(|_| visit(&trail, [3]));
        assert_eq!(visited(&trail), [1, 2]);
        visit(&trail, [3]);
        assert_eq!(visited(&trail), [3]);
    }

    #[test]
    fn steps_within_other_work_belong_to_the_outer_trail() {
        let (outer, inner) = (Trail::<3>::default(), Trail::<3>::default());
        outer.follow(|| {
            touch(&THINGS[1]);
            visit(&inner, 2..50);
            // The outer one is full by now.
            visit(&inner, [0]);
        });
        assert_eq!((visited(&outer), visited(&inner)), (vec![1, 2, 3], vec![]));
    }
}
