//! A namespace's list of topics, shared by the clients on a shard that ask for it or watch it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures::future::select;
use futures::lock::Mutex;
use futures::{FutureExt, StreamExt};
use geminga_coord::Revision;
use geminga_shard::sync::{Notify, Stop};
use geminga_shard::time;

use super::{Catalog, stamp_key};
use crate::{BrokerError, Domain, NamespaceName, TopicName};

/// How long a change that the watch missed can stay unseen.
const LOOK_AGAIN: Duration = Duration::from_secs(5);

/// After a look the feed rests so many times as long, so that following a large namespace that
/// keeps changing takes a fixed share of the store's time.
const REST_FACTOR: u32 = 10;
const REST_MIN: Duration = Duration::from_millis(50);

/// Both domains' topics, each with its partition count.
pub(crate) type Listing = Rc<[(TopicName, u32)]>;

pub(crate) struct Feed {
    pub namespace: NamespaceName,
    latest: RefCell<Listing>,
    /// The namespace's stamp before `latest` was read, if it has been. Held while reading.
    stamp: Mutex<Option<Option<Revision>>>,
    changed: Notify,
    followed: Cell<bool>,
}

impl Feed {
    /// Waits for a listing other than `seen`.
    pub async fn after(&self, seen: &Listing) {
        (self.changed)
            .wait_until(|| !Rc::ptr_eq(seen, &self.latest.borrow()))
            .await;
    }

    pub fn latest(&self) -> Listing {
        self.latest.borrow().clone()
    }

    /// Whether the caller is to run [`Catalog::follow`].
    pub fn claim_following(&self) -> bool {
        !self.followed.replace(true)
    }
}

impl Catalog {
    /// The namespace's feed, brought up to date. It lasts while anyone holds it.
    pub async fn feed(&self, namespace: &NamespaceName) -> Result<Rc<Feed>, BrokerError> {
        self.check_namespace(namespace).await?;
        let known = self
            .feeds
            .borrow()
            .get(namespace)
            .and_then(|feed| feed.upgrade());
        let feed = known.unwrap_or_else(|| {
            let feed = Rc::new(Feed {
                namespace: namespace.clone(),
                latest: RefCell::default(),
                stamp: Mutex::new(None),
                changed: Notify::new(),
                followed: Cell::new(false),
            });
            let mut feeds = self.feeds.borrow_mut();
            feeds.retain(|_, feed| feed.strong_count() > 0);
            feeds.insert(namespace.clone(), Rc::downgrade(&feed));
            feed
        });
        self.refresh(&feed).await?;
        Ok(feed)
    }

    /// Keeps the feed up to date until nobody else holds it, or `stop`.
    pub async fn follow(&self, feed: Rc<Feed>, stop: &Stop) {
        let work = async {
            let mut watch = None;
            while Rc::strong_count(&feed) > 1 {
                if watch.is_none() {
                    watch = self.metadata.watch(&stamp_key(&feed.namespace)).await.ok();
                }
                let began = time::now();
                // After a failure the next look makes up for it.
                let _ = self.refresh(&feed).await;
                time::sleep((began.elapsed() * REST_FACTOR).clamp(REST_MIN, LOOK_AGAIN)).await;
                match &mut watch {
                    Some(hints) => match time::timeout(LOOK_AGAIN, hints.next()).await {
                        Ok(None) => watch = None,
                        _ => while hints.next().now_or_never().flatten().is_some() {},
                    },
                    None => time::sleep(LOOK_AGAIN).await,
                }
            }
        };
        select(stop.wait(), std::pin::pin!(work)).await;
    }

    async fn refresh(&self, feed: &Feed) -> Result<(), BrokerError> {
        let stamp = self.stamp(&feed.namespace).await?;
        let mut listed_at = feed.stamp.lock().await;
        // Stamps only rise, until the namespace is deleted.
        if listed_at.is_some_and(|listed| listed == stamp || stamp.is_some() && listed > stamp) {
            return Ok(());
        }
        let topics = match self.list(&feed.namespace, &Domain::BOTH, false).await {
            Err(BrokerError::NoNamespace(_)) => Vec::new(),
            listed => listed?,
        };
        *listed_at = Some(stamp);
        feed.latest.replace(topics.into());
        feed.changed.notify_all();
        Ok(())
    }
}
