//! How brokers share topics. Each bundle of a namespace has an owner, named in the metadata store.
//!
//! Ownership only decides who should serve. It is a log's epoch, and the fencing of its ledgers,
//! that make two would-be owners safe. So a bundle moves by one write from anywhere, its old owner
//! lets go when it hears, and a takeover need not wait for a lease to end.

mod administration;
mod balance;
mod bundles;
mod duties;
mod knock;
mod label;
mod member;
mod ownership;
#[allow(unsafe_code, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod records_generated;

use std::sync::{Arc, OnceLock};

use futures::future::join3;
use geminga_coord::{Metadata, Mirror, Revision, Session};
use geminga_shard::sync::Stop;

pub(crate) use self::administration::{creating_bundles, removing_bundles};
pub use self::bundles::BundleRange;
use self::bundles::Bundles;
pub(crate) use self::duties::release_lost_topics;
pub use self::label::Label;
pub use self::member::Member;
pub use self::ownership::Owner;
pub(crate) use self::ownership::Ownership;
use crate::catalog::POLICIES_PREFIX;
use crate::{BrokerError, NamespaceName};

/// Of every record in `records.fbs`.
const FORMAT_VERSION: u16 = 1;

/// One broker's view of its cluster, shared by its shards.
#[derive(Clone)]
pub struct Cluster(Arc<View>);

struct View {
    metadata: Metadata,
    session: Session,
    own: Member,
    /// It is opened after the broker has been built, and before that joins.
    peer_port: OnceLock<u16>,
    members: Mirror<Member>,
    bundles: Mirror<Bundles>,
    policies: Mirror<Revision>,
    /// Set once this broker has closed its topics for good.
    left: Stop,
}

impl Cluster {
    /// Keeps a value about this broker in the store while it lives, or with `None` withdraws it.
    /// Returns its key.
    pub(crate) fn announce(&self, prefix: &str, value: Option<bytes::Bytes>) -> String {
        let key = format!("{prefix}{}", self.0.own.address);
        match value {
            Some(value) => self.0.session.publish(&key, value),
            None => self.0.session.withdraw(&key),
        }
        key
    }

    pub fn new(metadata: Metadata, session: Session, own: Member) -> Self {
        Self(Arc::new(View {
            members: Member::mirror(metadata.clone()),
            bundles: Mirror::new(metadata.clone(), bundles::PREFIX, Bundles::decode),
            policies: Mirror::new(metadata.clone(), POLICIES_PREFIX, |_, row| Ok(row.revision)),
            peer_port: OnceLock::new(),
            left: Stop::new(),
            metadata,
            session,
            own,
        }))
    }

    /// Keeps the view current until `stop`. It runs beside the session, apart from the data path.
    pub async fn follow(self, stop: Stop) {
        let View {
            members,
            bundles,
            policies,
            ..
        } = &*self.0;
        join3(
            members.clone().run(stop.clone()),
            bundles.clone().run(stop.clone()),
            policies.clone().run(stop),
        )
        .await;
    }

    /// It changes whenever a bundle changes hands, or a broker comes or goes.
    pub(crate) fn version_of_owners(&self) -> (u64, Vec<Arc<str>>) {
        let members = self.members().into_iter().map(|it| it.address);
        (self.0.bundles.version(), members.collect())
    }

    /// The brokers that hold a lease.
    pub fn members(&self) -> Vec<Member> {
        self.0.members.snapshot().values().cloned().collect()
    }

    pub fn own(&self) -> &Member {
        &self.0.own
    }

    /// Whether this is the one that the admin routes call the leader. For a moment two may think so.
    pub(crate) fn is_first(&self) -> bool {
        let members = self.0.members.snapshot();
        let first = members.values().next();
        first.is_some_and(|first| first.address == self.0.own.address)
    }

    /// Returns once this broker is known to the cluster, and knows it.
    pub(crate) async fn join(&self, peer_port: u16) -> Result<(), BrokerError> {
        let View {
            members,
            bundles,
            session,
            own,
            ..
        } = &*self.0;
        self.0.peer_port.get_or_init(|| peer_port);
        self.publish(0);
        join3(session.settled(), members.changed(0), bundles.changed(0)).await;
        members.refresh(&Member::key(&own.address)).await?;
        Ok(())
    }

    /// From here on, lookups give this broker's bundles to others.
    pub(crate) fn leave(&self) {
        self.0.session.withdraw(Member::key(&self.0.own.address));
        self.0.left.stop();
    }

    fn publish(&self, load: u64) {
        let own = Member {
            load,
            peer_port: self.0.peer_port.get().copied().unwrap_or_default(),
            ..self.0.own.clone()
        };
        self.0
            .session
            .publish(Member::key(&own.address), own.encode());
    }

    fn known_bundles(&self, namespace: &NamespaceName) -> Option<Bundles> {
        self.0
            .bundles
            .snapshot()
            .get(&Bundles::key(namespace))
            .cloned()
    }

    async fn read_bundles(&self, namespace: &NamespaceName) -> Result<Bundles, BrokerError> {
        Ok(self
            .0
            .bundles
            .refresh(&Bundles::key(namespace))
            .await?
            .unwrap_or_default())
    }

    /// Returns false if they have changed since they were read.
    async fn write_bundles(
        &self,
        namespace: &NamespaceName,
        bundles: &Bundles,
    ) -> Result<bool, BrokerError> {
        let txn = bundles
            .unchanged(namespace)
            .put(Bundles::key(namespace), bundles.encode());
        let written = self.0.metadata.settle(txn).await?;
        self.read_bundles(namespace).await?;
        Ok(written.is_some())
    }
}
