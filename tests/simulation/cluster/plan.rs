//! What a seed chooses for a cluster before the run begins.

use std::time::Duration;

use bytesize::ByteSize;
use geminga::config::Roles;
use geminga::node::Options;
use geminga_coord::simulated::Faults;
use geminga_ledger_client::{Config, Quorum, repair};
use geminga_netproto::peer::Transport;
use geminga_shard::random;
use geminga_shard::sim::Host;

use crate::plan::{Traffic, draw_logs, draw_metadata_faults, draw_options, one_in, pick};

const QUORUMS: [(u8, u8, u8); 10] = [
    (3, 3, 2),
    (3, 3, 2),
    (3, 3, 2),
    (2, 2, 2),
    (3, 3, 3),
    (3, 2, 2),
    (4, 2, 2),
    (4, 3, 2),
    (5, 3, 2),
    (2, 2, 1),
];

pub struct Plan {
    pub quorum: Quorum,
    pub nodes: Vec<(Host, Options)>,
    pub metadata_faults: Faults,
    pub traffic: Traffic,
}

impl Plan {
    pub fn draw() -> Plan {
        let (ensemble, write, ack) = pick(&QUORUMS);
        let quorum = Quorum::new(ensemble, write, ack).unwrap();
        let (bookies, brokers) = (u64::from(ensemble) + random::below(3), 2 + random::below(2));
        // The brokers share machines with the first bookies, or have their own.
        let first_bookie = pick(&[0, 0, 1, brokers]);
        let partitions = pick(&[0, 0, 2]);
        let mut base = draw_options(Host::current(), partitions);
        base.storage.capacity_bytes = ByteSize(0);
        base.log.rollover_entries = pick(&[5, 30, 1000]);
        base.log.rollover_seconds = pick(&[2, 10]);
        base.memory_bytes = pick(&[8 << 20, 64 << 20]);
        let ledgers = Config {
            add_timeout: Duration::from_millis(pick(&[300, 1000, 3000])),
            lag_bytes_max: pick(&[2 << 10, 16 << 20]),
            ..Config::new(quorum)
        };
        let repair = repair::Config {
            delay_seconds: pick(&[0, 2, 300]),
            scrub_seconds: 20,
            ..Default::default()
        };
        let (lease, racks) = (Duration::from_secs(pick(&[1, 1, 3])), pick(&[1, 3]));
        let node = |index: u64| {
            let name = format!("node{index}");
            let (host, mut base) = (Host::new(&name), base.clone());
            base.bind.set_ip(host.ip());
            let options = Options {
                base,
                roles: Roles {
                    broker: index < brokers,
                    bookie: index >= first_bookie && index < first_bookie + bookies,
                    coord: false,
                    proxy: false,
                },
                host: name,
                peer_port: 3181,
                http_port: 8080,
                shard_port_base: one_in(2).then_some(7000),
                rack: format!("rack{}", index % racks),
                transport: Transport::Tcp,
                lease,
                ledgers,
                repair: repair.clone(),
            };
            (host, options)
        };
        let nodes: Vec<_> = (0..brokers.max(first_bookie + bookies)).map(node).collect();
        let traffic = Traffic {
            brokers: nodes[..brokers as usize]
                .iter()
                .map(|(_, it)| it.base.bind)
                .collect(),
            logs: draw_logs(
                if partitions == 0 {
                    1 + random::below(2)
                } else {
                    1
                },
                partitions,
            ),
            message_bytes: pick(&[20, 300]),
            pauses_ms: &[5, 100, 600],
        };
        let metadata_faults = Faults {
            latency_max: Duration::from_micros(pick(&[500, 500, 10_000])),
            dropped_event_percent: pick(&[0, 0, 10]),
            ..draw_metadata_faults()
        };
        tracing::info!(
            "{quorum:?} on {bookies} bookies, {ledgers:?}, {repair:?}, {:?}, {metadata_faults:?}, {traffic:?}",
            base.log
        );
        Plan {
            quorum,
            nodes,
            metadata_faults,
            traffic,
        }
    }
}
