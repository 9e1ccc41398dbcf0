//! The way from the group's executor to its file. Jobs that arrive during a commit share the next.
//! Reads have a thread of their own, and never wait for a sync.
//!
//! After a failed read, write or sync, everything is answered with that failure.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use geminga_coord::MetadataError;
use geminga_coord::embedded::file::Kind;
use geminga_shard::sync::{Notify, Stop};
use geminga_shard::time::{self, Instant};
use redb::{Database, ReadTransaction, ReadableDatabase};

use super::file::Place;
use super::worker::Worker;
use super::writer::{Done, Job, Writer};

const SIMULATED_COMMIT_MAX: Duration = Duration::from_millis(4);
const SIMULATED_READ_MAX: Duration = Duration::from_micros(200);

/// Hears how a job ended. Each is called once, and in the order of the jobs.
type Then = Box<dyn FnOnce(Result<Done, MetadataError>)>;

pub(super) struct Disk {
    name: PathBuf,
    writer: Worker<Writer>,
    reader: Worker<Arc<Database>>,
    queue: RefCell<Vec<(Job, Then)>>,
    queued: Notify,
    closing: Cell<bool>,
    closed: Stop,
    failure: OnceCell<MetadataError>,
    /// Tells of a failure, of closing, and of whatever [`Storage`](super::Storage) has to tell.
    pub(super) changed: Notify,
    pub(super) bytes: Cell<u64>,
    pub(super) committing_since: Cell<Option<Instant>>,
}

impl Disk {
    pub(super) fn start(writer: Writer) -> io::Result<Rc<Self>> {
        let (database, place) = (writer.database.clone(), writer.place.clone());
        let (writer, reader) = match &place {
            Place::Path(_) => (
                Worker::thread("coord-writer", writer)?,
                Worker::thread("coord-reader", database)?,
            ),
            Place::Simulated(file) => (
                Worker::inline(writer, file.clone(), SIMULATED_COMMIT_MAX),
                Worker::inline(database, file.clone(), SIMULATED_READ_MAX),
            ),
        };
        let disk = Rc::new(Self {
            name: place.name().to_owned(),
            writer,
            reader,
            queue: RefCell::default(),
            queued: Notify::new(),
            closing: Cell::new(false),
            closed: Stop::new(),
            failure: OnceCell::new(),
            changed: Notify::new(),
            bytes: Cell::new(place.bytes()),
            committing_since: Cell::new(None),
        });
        geminga_shard::spawn(disk.clone().serve());
        Ok(disk)
    }

    async fn serve(self: Rc<Self>) {
        loop {
            let ready = || self.closing.get() || !self.queue.borrow().is_empty();
            self.queued.wait_until(ready).await;
            let (jobs, waiting): (Vec<_>, Vec<_>) = self.queue.take().into_iter().unzip();
            if jobs.is_empty() {
                break;
            }
            match self.commit(jobs).await {
                Ok(done) => (waiting.into_iter().zip(done)).for_each(|(then, done)| then(Ok(done))),
                Err(error) => waiting
                    .into_iter()
                    .for_each(|then| then(Err(error.clone()))),
            }
        }
        self.reader.close().await;
        self.writer.close().await;
        self.closed.stop();
    }

    async fn commit(&self, jobs: Vec<Job>) -> Result<Vec<Done>, MetadataError> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        self.committing_since.set(Some(time::now()));
        let result = self.writer.run(|writer| writer.commit(jobs)).await;
        self.committing_since.set(None);
        let died = || Err(io::Error::other("the thread that writes it has died").into());
        let (done, bytes) = result
            .unwrap_or_else(died)
            .map_err(|error| self.fail(error))?;
        self.bytes.set(bytes);
        Ok(done)
    }

    /// Queues `job` behind all that were submitted before.
    pub(super) fn submit(
        &self,
        job: Job,
        then: impl FnOnce(Result<Done, MetadataError>) + 'static,
    ) {
        if let Err(error) = self.check() {
            return then(Err(error));
        }
        self.queue.borrow_mut().push((job, Box::new(then)));
        self.queued.notify_all();
    }

    /// The job is queued before this returns, and is done whether or not anybody waits.
    pub(super) fn write(
        &self,
        job: Job,
    ) -> impl Future<Output = Result<Done, MetadataError>> + use<> {
        let (reply, answer) = oneshot::channel();
        self.submit(job, |done| drop(reply.send(done)));
        async { answer.await.unwrap_or(Err(MetadataError::Closed)) }
    }

    /// `look` sees every job that has ended.
    pub(super) async fn read<R: Send + 'static>(
        &self,
        look: impl FnOnce(ReadTransaction) -> Result<R, redb::Error> + Send + 'static,
    ) -> Result<R, MetadataError> {
        self.aside(|database| look(database.begin_read()?)).await
    }

    /// Runs `work` on the reading thread.
    pub(super) async fn aside<R: Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> Result<R, redb::Error> + Send + 'static,
    ) -> Result<R, MetadataError> {
        self.check()?;
        let result = self.reader.run(|database| work(database)).await;
        self.check()?;
        let died = || Err(io::Error::other("the thread that reads it has died").into());
        result
            .unwrap_or_else(died)
            .map_err(|error| self.fail(error))
    }

    pub(super) fn check(&self) -> Result<(), MetadataError> {
        match self.failure.get() {
            Some(failure) => Err(failure.clone()),
            None if self.closing.get() => Err(MetadataError::Closed),
            None => Ok(()),
        }
    }

    pub(super) fn fail(&self, cause: redb::Error) -> MetadataError {
        let reason = Kind::Replicated.explain(cause);
        let error = MetadataError::Failed(format!("{}: {reason}", self.name.display()));
        let error = self.failure.get_or_init(|| error).clone();
        self.changed.notify_all();
        error
    }

    pub(super) async fn failed(&self) -> MetadataError {
        let failure = || self.failure.get().cloned();
        self.changed.wait_until(|| failure().is_some()).await;
        failure().expect("a failure is never taken back")
    }

    /// Takes no more jobs. The future resolves once those so far are done and the file is closed.
    pub(super) fn close(&self) -> impl Future<Output = ()> + use<> {
        self.closing.set(true);
        self.queued.notify_all();
        self.changed.notify_all();
        self.closed.wait()
    }
}
