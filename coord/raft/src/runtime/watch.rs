//! A watched value. tokio's wakes its receivers in a random order, which no seed could replay.

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;

use geminga_shard::sync::Notify;
use openraft::rt::watch::{self, RecvError, SendError};

pub struct Watch;

pub struct Sender<T>(Rc<Shared<T>>);

pub struct Receiver<T> {
    shared: Rc<Shared<T>>,
    seen: u64,
}

struct Shared<T> {
    value: RefCell<T>,
    edition: Cell<u64>,
    senders: Cell<usize>,
    changed: Notify,
}

impl watch::Watch for Watch {
    type Sender<T> = Sender<T>;
    type Receiver<T> = Receiver<T>;
    type Ref<'a, T: 'a> = Ref<'a, T>;

    fn channel<T>(value: T) -> (Sender<T>, Receiver<T>) {
        let shared = Rc::new(Shared {
            value: RefCell::new(value),
            edition: Cell::new(0),
            senders: Cell::new(1),
            changed: Notify::new(),
        });
        (Sender(shared.clone()), Receiver { shared, seen: 0 })
    }
}

impl<T> watch::WatchSender<Watch, T> for Sender<T> {
    fn send(&self, value: T) -> Result<(), SendError<T>> {
        let receivers = Rc::strong_count(&self.0) - self.0.senders.get();
        if receivers == 0 {
            return Err(SendError(value));
        }
        let _old = self.0.value.replace(value);
        self.announce();
        Ok(())
    }

    fn send_if_modified<F: FnOnce(&mut T) -> bool>(&self, modify: F) -> bool {
        let modified = modify(&mut self.0.value.borrow_mut());
        if modified {
            self.announce();
        }
        modified
    }

    fn borrow_watched(&self) -> Ref<'_, T> {
        self.0.value.borrow()
    }

    fn subscribe(&self) -> Receiver<T> {
        let (shared, seen) = (self.0.clone(), self.0.edition.get());
        Receiver { shared, seen }
    }
}

impl<T> Sender<T> {
    fn announce(&self) {
        self.0.edition.update(|edition| edition + 1);
        self.0.changed.notify_all();
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        self.0.senders.update(|senders| senders + 1);
        Sender(self.0.clone())
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        self.0.senders.update(|senders| senders - 1);
        if self.0.senders.get() == 0 {
            self.0.changed.notify_all();
        }
    }
}

impl<T> watch::WatchReceiver<Watch, T> for Receiver<T> {
    async fn changed(&mut self) -> Result<(), RecvError> {
        let (shared, seen) = (&self.shared, self.seen);
        let has_news = || shared.edition.get() != seen || shared.senders.get() == 0;
        shared.changed.wait_until(has_news).await;
        self.seen = shared.edition.get();
        match self.seen == seen {
            true => Err(RecvError(())),
            false => Ok(()),
        }
    }

    fn borrow_watched(&self) -> Ref<'_, T> {
        self.shared.value.borrow()
    }

    fn borrow_and_update(&mut self) -> Ref<'_, T> {
        self.seen = self.shared.edition.get();
        self.shared.value.borrow()
    }
}

impl<T> Clone for Receiver<T> {
    fn clone(&self) -> Self {
        let (shared, seen) = (self.shared.clone(), self.seen);
        Receiver { shared, seen }
    }
}
