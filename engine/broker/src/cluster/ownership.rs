//! Finding a topic's owner, and giving its bundle a new one if that has gone.

use std::sync::Arc;
use std::time::Duration;

use futures::lock::Mutex;
use geminga_coord::Txn;
use geminga_log::{Log, LogError, Logs};
use geminga_shard::sync::Stop;
use geminga_shard::time;
use tracing::info;

use super::bundles::{Bundles, TopicHash};
use super::knock::{KNOCK_SHARED, Knock, Knocks};
use super::{Cluster, Member};
use crate::hash::murmur;
use crate::{BrokerError, NamespaceName, TopicName};

/// How long a lookup is held for an owner that does not answer, in case its lease is about to end.
/// Clients double their back-off on each failure, so holding them is quicker than refusing.
const HOLD_MAX: Duration = Duration::from_secs(4);

pub enum Owner {
    Here,
    Elsewhere(Member),
}

/// One shard's way to owners.
pub(crate) struct Ownership {
    pub cluster: Cluster,
    /// Set while this broker closes its topics to stop.
    draining: Stop,
    knocks: Knocks,
    /// Rivals for one record would only reject each other's writes.
    assigning: Mutex<()>,
}

impl Ownership {
    pub fn new(cluster: Cluster, draining: Stop) -> Self {
        Self {
            cluster,
            draining,
            knocks: Knocks::default(),
            assigning: Mutex::new(()),
        }
    }

    /// The term of the topic's bundle, if this broker owns it, as far as it has heard.
    pub fn term(&self, topic: &TopicName) -> Option<u64> {
        let known = self.cluster.0.bundles.snapshot();
        self.term_in(known.get(&Bundles::key(&topic.namespace()))?, topic)
    }

    /// Like [`Ownership::term`], but a "no" is checked with the metadata store.
    pub async fn owns(&self, topic: &TopicName) -> Result<bool, BrokerError> {
        if self.term(topic).is_none() {
            self.cluster.read_bundles(&topic.namespace()).await?;
        }
        Ok(self.term(topic).is_some())
    }

    /// As far as this broker has heard. `None` if there is none, or its lease has ended.
    pub fn known_owner(&self, topic: &TopicName) -> Option<Owner> {
        let view = &self.cluster.0;
        let known = view.bundles.snapshot();
        let bundles = known.get(&Bundles::key(&topic.namespace()))?;
        let address = bundles.holding(TopicHash::of(topic)).owner.as_ref()?;
        if *address == view.own.address {
            return Some(Owner::Here);
        }
        let member = view.members.snapshot().get(&Member::key(address)).cloned();
        member.map(Owner::Elsewhere)
    }

    fn term_in(&self, bundles: &Bundles, topic: &TopicName) -> Option<u64> {
        let bundle = bundles.holding(TopicHash::of(topic));
        (bundle.owner.as_ref() == Some(&self.cluster.0.own.address)).then_some(bundle.term)
    }

    /// Opens the topic's log only while its bundle is this broker's, and gives the bundle's term. So
    /// nobody is deposed without a change of term, which it will hear of even if it writes nothing.
    pub async fn open_log(
        &self,
        logs: &Logs,
        topic: &TopicName,
        licence: &Txn,
    ) -> Result<(Log, u64), BrokerError> {
        let namespace = topic.namespace();
        let mut bundles = self.cluster.known_bundles(&namespace).unwrap_or_default();
        // Each further turn means that some bundle of the namespace has changed hands.
        loop {
            if let Some(term) = self.term_in(&bundles, topic) {
                if !topic.is_persistent() {
                    return Ok((logs.open_volatile(topic.path(), topic.slot()), term));
                }
                let licence = bundles.unchanged(&namespace).and(licence.clone());
                match logs.open_if(topic.path(), topic.slot(), &licence).await {
                    Err(LogError::Fenced) => {}
                    opened => return Ok((opened?, term)),
                }
            }
            let fresh = self.cluster.read_bundles(&namespace).await?;
            if std::mem::replace(&mut bundles, fresh).revision == bundles.revision {
                return Err(BrokerError::NOT_OWNED);
            }
        }
    }

    /// Whether the topic's namespace has had bundles assigned, and so must exist.
    pub fn has_bundles(&self, topic: &TopicName) -> bool {
        self.cluster
            .0
            .bundles
            .snapshot()
            .contains_key(&Bundles::key(&topic.namespace()))
    }

    /// The topic's namespace must exist. `redirected` says that another broker named this one, and so
    /// may know better than its mirror.
    pub async fn find(&self, topic: &TopicName, redirected: bool) -> Result<Owner, BrokerError> {
        let (cluster, namespace, hash) = (&self.cluster, topic.namespace(), TopicHash::of(topic));
        if redirected && self.term(topic).is_none() {
            cluster.read_bundles(&namespace).await?;
        }
        let (hold_until, mut gone) = (time::now() + HOLD_MAX, Vec::new());
        loop {
            let bundles = cluster.known_bundles(&namespace).unwrap_or_default();
            let Some(address) =
                (bundles.holding(hash).owner.clone()).filter(|owner| !gone.contains(owner))
            else {
                self.assign(&namespace, hash, &gone).await?;
                continue;
            };
            if address == cluster.0.own.address {
                if !self.draining.is_stopped() {
                    return Ok(Owner::Here);
                }
                cluster.0.left.wait().await;
            } else if let Some(member) = self.member(&address).await? {
                match self.knocks.knock(cluster, &address).await {
                    Knock::Refused => {}
                    Knock::Silence if time::now() < hold_until => {
                        time::sleep(KNOCK_SHARED).await;
                        continue;
                    }
                    // The client may well reach what this broker cannot.
                    Knock::Answered | Knock::Silence => return Ok(Owner::Elsewhere(member)),
                }
            }
            gone.push(address);
        }
    }

    async fn member(&self, address: &str) -> Result<Option<Member>, BrokerError> {
        let (members, key) = (&self.cluster.0.members, Member::key(address));
        match members.snapshot().get(&key) {
            Some(member) => Ok(Some(member.clone())),
            None => Ok(members.refresh(&key).await?),
        }
    }

    /// Gives the bundle to a broker that is not `gone`, unless someone else does so first.
    async fn assign(
        &self,
        namespace: &NamespaceName,
        hash: TopicHash,
        gone: &[Arc<str>],
    ) -> Result<(), BrokerError> {
        let _turn = self.assigning.lock().await;
        let mut bundles = self.cluster.known_bundles(namespace).unwrap_or_default();
        let bundle = bundles.holding(hash).clone();
        if bundle
            .owner
            .as_ref()
            .is_some_and(|owner| !gone.contains(owner))
        {
            return Ok(());
        }
        let view = &self.cluster.0;
        let mut candidates = self.cluster.members();
        let is_own = |member: &Member| member.address == view.own.address;
        if self.draining.is_stopped() {
            candidates.retain(|member| !is_own(member));
        } else if !candidates.iter().any(is_own) {
            // This broker can serve even while its lease has lapsed.
            candidates.push(view.own.clone());
        }
        // An even spread of the namespace comes first, since the loads know nothing of this bundle.
        let rank = |member: &Member| {
            let owned = bundles.count_owned_by(&member.address) as u64;
            let lot = murmur(format!("{namespace}{}", member.address).as_bytes());
            (
                member.share_of(owned << 16),
                member.share_of(member.load),
                lot,
            )
        };
        let chosen = candidates
            .into_iter()
            .filter(|member| !gone.contains(&member.address))
            .min_by_key(rank);
        let chosen = chosen
            .ok_or(BrokerError::NotReady("No broker can take the topic"))?
            .address;
        bundles.assign(hash, chosen.clone());
        if self.cluster.write_bundles(namespace, &bundles).await?
            && let Some(from) = bundle.owner
        {
            info!(%namespace, bundle = format_args!("{:#010x}", bundle.start.0), %from, to = %chosen, "taking a bundle over");
        }
        Ok(())
    }
}
