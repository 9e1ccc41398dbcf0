//! Finding out whether another broker is there, without waiting for its lease to end.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::lock::Mutex;
use geminga_netproto::client::{ClientError, RawConnection};
use geminga_shard::net::{self, Stream};
use geminga_shard::time::{self, Instant};

use super::{Cluster, Member};

const KNOCK_TIMEOUT: Duration = Duration::from_millis(250);

/// A burst of lookups shares one knock. Clients wait longer than this before they look up again.
pub(super) const KNOCK_SHARED: Duration = Duration::from_millis(50);

/// What became of an attempt to connect to a broker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Knock {
    Answered,
    Refused,
    Silence,
}

type LastKnock = Mutex<Option<(Instant, Knock)>>;

/// One shard's last knock at each broker.
#[derive(Default)]
pub(super) struct Knocks(RefCell<BTreeMap<Arc<str>, Rc<LastKnock>>>);

impl Knocks {
    pub async fn knock(&self, cluster: &Cluster, address: &Arc<str>) -> Knock {
        let last = {
            let mut knocks = self.0.borrow_mut();
            if !knocks.contains_key(address) {
                let members = cluster.0.members.snapshot();
                knocks.retain(|known, _| members.contains_key(&Member::key(known)));
            }
            knocks.entry(address.clone()).or_default().clone()
        };
        let mut last = last.lock().await;
        if let Some((_, knock)) = last.filter(|(at, _)| at.elapsed() < KNOCK_SHARED) {
            return knock;
        }
        let knock = time::timeout(KNOCK_TIMEOUT, knock(address))
            .await
            .unwrap_or(Knock::Silence);
        *last = Some((time::now(), knock));
        knock
    }
}

/// Refused only if every address of the host refuses.
async fn knock(address: &str) -> Knock {
    let candidates = net::resolve(address).await.unwrap_or_default();
    let mut all_refused = !candidates.is_empty();
    for candidate in candidates {
        match Stream::connect(candidate).await {
            // The kernel also accepts for a process that is frozen, or has not finished starting.
            // A TLS port refuses this greeting in plain words, which is answer enough.
            Ok(stream) => {
                return match RawConnection::from_stream(stream).handshake(None).await {
                    Ok(_) | Err(ClientError::Refused { .. }) => Knock::Answered,
                    Err(_) => Knock::Silence,
                };
            }
            Err(error) => all_refused &= error.kind() == ErrorKind::ConnectionRefused,
        }
    }
    if all_refused {
        Knock::Refused
    } else {
        Knock::Silence
    }
}
