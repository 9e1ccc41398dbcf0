//! What a connection's producer ids, or its consumer ids, stand for.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use crate::topic::Topic;
use crate::{BrokerError, TopicName};

/// Producers, and also consumers, on one connection and shard. A client that uses every topic of
/// the largest benchmarks stays within it.
const BINDINGS_MAX: usize = 1_000_000;

pub(super) trait Attachment {
    /// `None` once the server has closed it. Its id then stays bound, since the client may go on
    /// using it until it hears.
    fn attached_to(&self) -> Option<Rc<Topic>>;
}

struct Binding<T> {
    value: Option<Rc<T>>,
    /// The attempt to open it that is under way.
    opening: Option<Attempt>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Attempt(u64);

pub(super) enum Opening<T> {
    /// The request repeats one that succeeded.
    Already(Rc<T>),
    Begun(Attempt),
}

pub(super) struct Bindings<T> {
    /// Clients choose the ids, so the hash is seeded at random, and its order must never show.
    bound: HashMap<u64, Binding<T>>,
    attempts: u64,
}

impl<T> Default for Bindings<T> {
    fn default() -> Self {
        Self {
            bound: HashMap::new(),
            attempts: 0,
        }
    }
}

impl<T: Attachment> Bindings<T> {
    pub fn is_empty(&self) -> bool {
        self.bound.is_empty()
    }

    /// Whether they are too many for their state to stay in the processor's cache.
    pub fn is_crowded(&self) -> bool {
        const CROWD: usize = 64;
        self.bound.len() >= CROWD
    }

    pub fn knows(&self, id: u64) -> bool {
        self.bound.contains_key(&id)
    }

    pub fn get(&self, id: u64) -> Option<&Rc<T>> {
        self.bound.get(&id)?.value.as_ref()
    }

    pub fn begin(&mut self, id: u64, topic: &str) -> Result<Opening<T>, BrokerError> {
        if self.bound.len() >= BINDINGS_MAX && !self.knows(id) {
            return Err(BrokerError::NotAllowed(format!(
                "A connection has at most {BINDINGS_MAX} producers and as many consumers"
            )));
        }
        let binding = self.bound.entry(id).or_insert(Binding {
            value: None,
            opening: None,
        });
        if binding.opening.is_some() {
            return Err(BrokerError::NotReady(
                "An earlier request with this id is still under way",
            ));
        }
        if let Some(value) = &binding.value
            && let Some(attached) = value.attached_to()
        {
            if TopicName::parse(topic)? != attached.name {
                return Err(BrokerError::id_in_use());
            }
            return Ok(Opening::Already(value.clone()));
        }
        self.attempts += 1;
        Ok(Opening::Begun(
            *binding.opening.insert(Attempt(self.attempts)),
        ))
    }

    /// Records how the attempt ended. Returns false if the client has closed the id meanwhile.
    pub fn finish(&mut self, id: u64, attempt: Attempt, opened: Option<&Rc<T>>) -> bool {
        let Some(binding) = self
            .bound
            .get_mut(&id)
            .filter(|binding| binding.opening == Some(attempt))
        else {
            return false;
        };
        binding.opening = None;
        binding.value = opened.cloned().or(binding.value.take());
        if binding.value.is_none() {
            self.bound.remove(&id);
        }
        true
    }

    pub fn remove(&mut self, id: u64) -> Option<Rc<T>> {
        self.bound.remove(&id)?.value
    }

    /// In the order of their ids.
    pub fn picked(&self, picks: impl Fn(&T) -> bool) -> impl Iterator<Item = Rc<T>> {
        let values = (self.bound.iter()).filter_map(|(id, it)| Some((*id, it.value.clone()?)));
        BTreeMap::from_iter(values.filter(|(_, value)| picks(value))).into_values()
    }

    /// In the order of their ids.
    pub fn drain(&mut self) -> impl Iterator<Item = Rc<T>> + use<T> {
        BTreeMap::from_iter(std::mem::take(&mut self.bound))
            .into_values()
            .filter_map(|binding| binding.value)
    }
}
