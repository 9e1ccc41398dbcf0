//! A topic's stored delay indexes, which outlast consumers and go with their subscriptions.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;

use super::shelf::Shelf;
use crate::topic::Topic;

/// An annex's kind is this, and then the subscription's name.
pub(crate) const KIND_PREFIX: &str = "delays/";

type BySubscription = BTreeMap<String, Rc<Shelf>>;

/// `None` until the log has been asked for those that it has.
#[derive(Default)]
pub(crate) struct Shelves(RefCell<Option<BySubscription>>);

impl Shelves {
    pub(super) fn of(&self, subscription: &str, topic: &Topic) -> Rc<Shelf> {
        let new = || Shelf::new(format!("{KIND_PREFIX}{subscription}"), false, topic);
        let mut all = self.all(topic);
        all.entry(subscription.into()).or_insert_with(new).clone()
    }

    /// Call it every second. It returns the space of what is acked, and of deleted subscriptions.
    pub fn tidy(&self, topic: &Topic) {
        let mut all = self.all(topic);
        all.retain(|_, shelf| shelf.is_used() || Rc::strong_count(shelf) > 1);
        if all.values().any(|shelf| shelf.is_used()) {
            let mut cursors = BTreeMap::from_iter(topic.log.cursors());
            for (name, shelf) in all.iter().filter(|(_, shelf)| shelf.is_used()) {
                shelf.tidy(cursors.remove(name), topic);
            }
        }
    }

    /// Call it once the consumers are gone, and before the log is closed or deleted.
    pub async fn close(&self, topic: &Topic) {
        let all = std::mem::take(&mut *self.all(topic));
        let mut cursors = BTreeMap::from_iter(topic.log.cursors());
        for (name, shelf) in all {
            shelf.close(cursors.remove(&name)).await;
        }
    }

    fn all(&self, topic: &Topic) -> RefMut<'_, BySubscription> {
        let existing = |kind: String| {
            let subscription = kind.strip_prefix(KIND_PREFIX)?.to_owned();
            Some((subscription, Shelf::new(kind, true, topic)))
        };
        RefMut::map(self.0.borrow_mut(), |all| {
            let annexes = || topic.log.annexes().into_iter();
            all.get_or_insert_with(|| annexes().filter_map(existing).collect())
        })
    }
}
