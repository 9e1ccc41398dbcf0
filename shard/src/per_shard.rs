//! A value on each shard, which never leaves it and which other threads reach by a task.

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Remote, ShardId, Shards};

/// It includes the shard, since all the shards of a simulation share one thread.
type Key = (u64, ShardId);

thread_local! {
    static VALUES: RefCell<BTreeMap<Key, Rc<dyn Any>>> = RefCell::default();
}

pub struct PerShard<T> {
    id: u64,
    shards: Shards,
    values: PhantomData<fn() -> T>,
}

/// Keeps a shard's value in place.
#[must_use = "the value is removed when this is dropped"]
pub struct Installed(Key, PhantomData<Rc<()>>);

impl<T: 'static> PerShard<T> {
    pub fn new(shards: Shards) -> Self {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: LAST_ID.fetch_add(1, Ordering::Relaxed),
            shards,
            values: PhantomData,
        }
    }

    pub fn shards(&self) -> &Shards {
        &self.shards
    }

    pub fn shard_count(&self) -> usize {
        self.shards.count()
    }

    /// Call it on `shard`.
    pub fn install(&self, shard: ShardId, value: T) -> Installed {
        let key = (self.id, shard);
        VALUES.with_borrow_mut(|values| values.insert(key, Rc::new(value)));
        Installed(key, PhantomData)
    }

    /// Call it on `shard`.
    pub fn get(&self, shard: ShardId) -> Option<Rc<T>> {
        let value = VALUES.with_borrow(|values| values.get(&(self.id, shard)).cloned());
        value?.downcast().ok()
    }

    /// Runs `work` on a shard, from any thread. `None` if the shard has no value.
    pub fn call<R: Send + 'static>(
        &self,
        shard: ShardId,
        work: impl AsyncFnOnce(Rc<T>) -> R + Send + 'static,
    ) -> Remote<Option<R>> {
        let this = self.clone();
        let run = move || async move { Some(work(this.get(shard)?).await) };
        self.shards.spawn_on(shard, run)
    }
}

impl<T> Clone for PerShard<T> {
    fn clone(&self) -> Self {
        Self {
            shards: self.shards.clone(),
            ..*self
        }
    }
}

impl Drop for Installed {
    fn drop(&mut self) {
        // The value is dropped after the borrow has ended, and the thread may be ending.
        drop(VALUES.try_with(|values| values.borrow_mut().remove(&self.0)));
    }
}
