//! Counts a group of tasks, so that stopping can wait for them.

use std::cell::Cell;
use std::rc::Rc;

use futures::FutureExt;
use geminga_shard::sync::Notify;

#[derive(Clone, Default)]
pub(crate) struct Tasks(Rc<Running>);

#[derive(Default)]
struct Running {
    count: Cell<usize>,
    ended: Notify,
}

impl Tasks {
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        let running = self.0.clone();
        running.count.update(|count| count + 1);
        // An async block would hold the task twice, as a capture and while awaiting it.
        geminga_shard::spawn(task.map(move |()| {
            running.count.update(|count| count - 1);
            running.ended.notify_all();
        }));
    }

    pub async fn join(&self) {
        self.0.ended.wait_until(|| self.0.count.get() == 0).await;
    }
}
