//! Admits sessions, and runs them on a thread that the first of them starts.

use std::pin::pin;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures::channel::oneshot;
use futures::future::{BoxFuture, Either, select};
use geminga_broker::{BrokerHandle, TopicName};
use geminga_shard::sync::Stop;
use geminga_shard::{Budget, BufferPool, Charge, time};
use tracing::{debug, warn};

use crate::consume::{Consuming, Reading};
use crate::publish::{FIELDS_BYTES_MAX, Publishing};
use crate::query::Query;
use crate::session::{self, Role};
use crate::site::{Commons, Site};
use crate::{Caller, Config, Io, Refusal};

/// Sessions get this part of the server's memory, but no less than the two figures after it.
const MEMORY_SHARE: usize = 8;
const MEMORY_BYTES_MIN: usize = 64 << 20;
const MEMORY_MESSAGES_MIN: usize = 12;

/// As long as the stock clients wait.
const OPENING_TIME_MAX: Duration = Duration::from_secs(30);

pub(crate) const STOPPING: &str = "The server is stopping";

/// What the path of a session's URL says.
pub enum Endpoint {
    Producer(TopicName),
    Reader(TopicName),
    /// Without a topic, the query names several.
    Consumer {
        topic: Option<TopicName>,
        subscription: String,
    },
}

pub struct Request {
    pub endpoint: Endpoint,
    /// As it stands in the URL. It may hold a token.
    pub query: String,
    pub caller: Caller,
    /// The connection, once the client has been told that the session is open.
    pub upgraded: BoxFuture<'static, Option<Box<dyn Io>>>,
}

pub struct Figures {
    pub sessions: usize,
    pub memory_bytes: usize,
    pub memory_limit_bytes: usize,
    pub published: u64,
    pub failed_sends: u64,
    pub delivered: u64,
}

/// Usable from any thread and any runtime.
#[derive(Clone)]
pub struct Service(Arc<Inner>);

struct Inner {
    config: Config,
    commons: Arc<Commons>,
    /// Each job holds a seat, which bounds the queue.
    jobs: Mutex<Option<UnboundedSender<Job>>>,
    stop: Stop,
}

struct Job {
    request: Request,
    broker: BrokerHandle,
    opened: oneshot::Sender<Result<(), Refusal>>,
    /// One of the sessions, and one of the broker's connections for the socket's descriptor.
    seats: [Charge; 2],
}

impl Service {
    pub fn new(config: Config, broker: &geminga_broker::Config, memory_bytes: usize) -> Self {
        let message_bytes_max = broker.max_message_bytes.as_u64() as usize;
        let least = MEMORY_BYTES_MIN.max(MEMORY_MESSAGES_MIN * message_bytes_max);
        let commons = Commons {
            sessions: Budget::new(config.max_sessions),
            pool: BufferPool::new(Budget::new(least.max(memory_bytes / MEMORY_SHARE))),
            frame_bytes_max: 4 * message_bytes_max.div_ceil(3) + FIELDS_BYTES_MAX,
            keep_alive: Duration::from_secs(broker.keep_alive_seconds.into()),
            published: 0.into(),
            failed_sends: 0.into(),
            delivered: 0.into(),
        };
        Self(Arc::new(Inner {
            config,
            commons: Arc::new(commons),
            jobs: Mutex::default(),
            stop: Stop::new(),
        }))
    }

    pub fn config(&self) -> &Config {
        &self.0.config
    }

    pub fn figures(&self) -> Figures {
        let commons = &self.0.commons;
        Figures {
            sessions: commons.sessions.used(),
            memory_bytes: commons.memory().used(),
            memory_limit_bytes: commons.memory().limit(),
            published: commons.published.load(Relaxed),
            failed_sends: commons.failed_sends.load(Relaxed),
            delivered: commons.delivered.load(Relaxed),
        }
    }

    /// Returns once the session's producers or consumers are attached.
    pub async fn open(&self, broker: BrokerHandle, request: Request) -> Result<(), Refusal> {
        if self.0.stop.is_stopped() {
            return Err(Refusal::unavailable(STOPPING));
        }
        let seat = |budget: &Budget, key: &str| {
            let reason = || Refusal::unavailable(format!("This broker has reached {key}"));
            budget.try_charge(1).ok_or_else(reason)
        };
        let seats = [
            seat(&self.0.commons.sessions, "websocket.max_sessions")?,
            seat(broker.connections(), "broker.max_connections")?,
        ];
        let (opened, outcome) = oneshot::channel();
        self.submit(Job {
            request,
            broker,
            opened,
            seats,
        });
        let lost = "The thread for WebSocket sessions cannot start; see the server's log";
        (outcome.await).unwrap_or_else(|_| Err(Refusal::unavailable(lost)))
    }

    /// Returns once every session has finished what it had begun and told its client, within five
    /// seconds. The broker must still be running.
    pub async fn stop(&self) {
        self.0.stop.stop();
        let sessions = &self.0.commons.sessions;
        drop(sessions.acquire(sessions.limit()).await);
    }

    fn submit(&self, job: Job) {
        let mut jobs = self.0.jobs.lock().expect("a panic ends the process");
        jobs.take_if(|sender| sender.is_closed());
        // If that fails, the job is dropped.
        let _ = jobs.get_or_insert_with(|| self.start()).unbounded_send(job);
    }

    fn start(&self) -> UnboundedSender<Job> {
        let (sender, jobs) = mpsc::unbounded();
        let (commons, stop) = (self.0.commons.clone(), self.0.stop.clone());
        let run = move || {
            if let Err(error) = geminga_shard::block_on(take_jobs(jobs, commons, stop)) {
                warn!("cannot serve WebSocket sessions: {error}");
            }
        };
        let thread = std::thread::Builder::new().name("websocket".to_owned());
        if let Err(error) = thread.spawn(run) {
            warn!("cannot start a thread for WebSocket sessions: {error}");
        }
        sender
    }
}

async fn take_jobs(mut jobs: UnboundedReceiver<Job>, commons: Arc<Commons>, stop: Stop) {
    while let Some(job) = jobs.next().await {
        geminga_shard::spawn(serve(job, commons.clone(), stop.clone()));
    }
}

async fn serve(job: Job, commons: Arc<Commons>, stop: Stop) {
    let Job {
        request,
        broker,
        opened,
        seats: _seats,
    } = job;
    let site = Rc::new(Site {
        commons,
        broker,
        caller: request.caller,
    });
    let query = match Query::parse(&request.query) {
        Ok(query) => query,
        Err(refusal) => return drop(opened.send(Err(refusal))),
    };
    let handshake = Handshake {
        site: site.clone(),
        opened,
        upgraded: request.upgraded,
        stop,
    };
    match request.endpoint {
        Endpoint::Producer(topic) => handshake.run(Publishing::open(site, topic, query)).await,
        Endpoint::Reader(topic) => handshake.run(Reading::open(site, topic, query)).await,
        Endpoint::Consumer {
            topic,
            subscription,
        } => (handshake.run(Consuming::open(site, topic, subscription, query))).await,
    }
}

struct Handshake {
    site: Rc<Site>,
    opened: oneshot::Sender<Result<(), Refusal>>,
    upgraded: BoxFuture<'static, Option<Box<dyn Io>>>,
    stop: Stop,
}

impl Handshake {
    async fn run<R: Role>(self, open: impl Future<Output = Result<R, Refusal>>) {
        let late = "The topic's broker did not answer in time";
        let role = in_time(open, &self.stop, late).await.flatten();
        let role = match role {
            Ok(role) => role,
            Err(refusal) => return drop(self.opened.send(Err(refusal))),
        };
        drop(self.opened.send(Ok(())));
        match in_time(self.upgraded, &self.stop, late).await {
            Ok(Some(io)) => session::run(role, io, &self.site, &self.stop).await,
            _ => debug!(client = %self.site.caller.address, "a WebSocket session never began"),
        }
    }
}

async fn in_time<T>(work: impl Future<Output = T>, stop: &Stop, late: &str) -> Result<T, Refusal> {
    match time::timeout(OPENING_TIME_MAX, select(pin!(work), stop.wait())).await {
        Ok(Either::Left((done, _))) => Ok(done),
        Ok(Either::Right(_)) => Err(Refusal::unavailable(STOPPING)),
        Err(_) => Err(Refusal::unavailable(late)),
    }
}
