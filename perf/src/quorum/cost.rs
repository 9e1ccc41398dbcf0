//! What a quorum costs for each byte of payload. It is derived from the measured size of an entry.

use geminga_ledger_client::Quorum;
use serde::Serialize;

#[derive(Debug, PartialEq, Serialize)]
pub struct Cost {
    /// Stored by all bookies together. Padding, filler, indexes and the mover are not counted.
    pub disk: f64,
    /// Sent by a broker to bookies on other hosts.
    pub network: f64,
    /// Stored by each member of a partition's ensemble.
    pub disk_of_one_bookie: f64,
}

impl Cost {
    /// `overhead` is an entry's size, with all its headers, over that of its payload.
    pub fn new(quorum: Quorum, overhead: f64, remote_share: f64) -> Self {
        let (ensemble, write, _) = quorum.sizes();
        let disk = f64::from(write) * overhead;
        Self {
            disk,
            network: disk * remote_share,
            disk_of_one_bookie: disk / f64::from(ensemble),
        }
    }
}

/// The share of copies that leave their broker's host, if topics and ledgers spread evenly.
/// Placement does not favour a broker's own bookie. Each address is a `host:port`.
pub fn remote_share(brokers: &[String], bookies: &[&str]) -> f64 {
    fn host(address: &str) -> &str {
        address.rsplit_once(':').map_or(address, |(host, _)| host)
    }
    let remote = |broker: &String| bookies.iter().filter(|it| host(it) != host(broker)).count();
    let pairs = brokers.len() * bookies.len();
    brokers.iter().map(remote).sum::<usize>() as f64 / pairs.max(1) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_on_the_brokers_own_host_crosses_no_network() {
        let bookies = ["a:3181", "b:3181", "c:3181", "d:3181"];
        assert_eq!(remote_share(&["e:8080".into()], &bookies), 1.0);
        let share = remote_share(&["a:8080".into(), "b:8080".into()], &bookies);
        let expected = Cost {
            disk: 3.0,
            network: 2.25,
            disk_of_one_bookie: 0.75,
        };
        assert_eq!(Cost::new("4/2/1".parse().unwrap(), 1.5, share), expected);
    }
}
