//! The logical addresses that lookups give out when the client is to dial the address it already has.

use geminga_shard::ShardId;

use super::Member;
use crate::hash::digest;

/// It never resolves, so a client that tried to dial a label would reach nobody.
const DOMAIN: &str = ".geminga.invalid";

/// A shard, which the client then names in CONNECT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// `None` for a lone broker. It is a hash, since not every address can be part of a host name.
    broker: Option<u64>,
    pub shard: ShardId,
}

fn hash_of(member: &Member) -> u64 {
    digest(member.address.as_bytes(), 0) as u64
}

impl Label {
    pub(crate) fn new(broker: Option<&Member>, shard: ShardId) -> Self {
        let broker = broker.map(hash_of);
        Self { broker, shard }
    }

    /// Clients send it with a scheme or without, and with whichever port the lookup gave them.
    pub fn parse(logical_address: &str) -> Option<Self> {
        let (host, _port) = logical_address.rsplit('/').next()?.rsplit_once(':')?;
        let name = host.strip_prefix("shard-")?.strip_suffix(DOMAIN)?;
        let (shard, broker) = match name.split_once(".broker-") {
            Some((shard, hash)) => (shard, Some(u64::from_str_radix(hash, 16).ok()?)),
            None => (name, None),
        };
        let shard = ShardId(shard.parse().ok()?);
        Some(Self { broker, shard })
    }

    pub fn is_of(&self, member: &Member) -> bool {
        self.broker == Some(hash_of(member))
    }

    pub(crate) fn host(&self) -> String {
        match self.broker {
            Some(hash) => format!("shard-{}.broker-{hash:016x}{DOMAIN}", self.shard),
            None => format!("shard-{}{DOMAIN}", self.shard),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_names_one_broker_however_a_client_spells_it() {
        let [own, other] = ["[::1]:6650", "[::1]:6660"].map(|it| Member::new(it, "[::1]:80", 4));
        let label = Label::new(Some(&own), ShardId(3));
        for spelt in ["HOST:6650", "pulsar://HOST:6650", "pulsar+ssl://HOST:6651"] {
            let spelt = spelt.replace("HOST", &label.host());
            assert_eq!(Label::parse(&spelt), Some(label));
        }
        assert!(label.is_of(&own) && !label.is_of(&other));
        assert!(!Label::new(None, ShardId(3)).is_of(&own));
        assert_eq!(Label::parse(&own.address), None);
    }
}
