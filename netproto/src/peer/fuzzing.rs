//! What must hold of the handshake's decoders on any input, for the seeded test and the fuzzer.

use geminga_shard::Slot;

use super::handshake::{Answer, Hello, TEXT_BYTES_MAX};
use super::{Identity, Refusal, Service, VERSIONS};

fn identity() -> Identity {
    Identity {
        cluster_name: "east".into(),
        cluster_id: Some(1 << 100 | 7),
    }
}

pub fn samples() -> Vec<Vec<u8>> {
    let bookie = Service::Bookie {
        incarnation: 3 << 64 | 5,
        slot: Slot(200),
    };
    let broker = Service::Broker { slot: Slot(7) };
    let hellos = [
        Some(bookie),
        Some(broker),
        Some(Service::Proxied { slot: Slot(9) }),
        Some(Service::Coord),
        Some(Service::Raft),
        None,
    ]
    .map(|service| Hello {
        versions: VERSIONS,
        identity: identity(),
        service,
    });
    let refusal = Answer::Refused {
        kind: Refusal::NoCommonVersion,
        reason: "too old".into(),
    };
    let (version, port) = (1, 3181);
    let answers = [Answer::Welcome { version }, Answer::Redirect { port }];
    let answers = answers.iter().chain([&refusal]).map(Answer::encode);
    hellos.iter().map(Hello::encode).chain(answers).collect()
}

/// Returns whether the frame was accepted.
pub fn check(frame: &[u8]) -> bool {
    if let Ok(hello) = Hello::decode(frame) {
        assert_eq!(Hello::decode(&hello.encode()).ok().as_ref(), Some(&hello));
        match hello.agree(&identity(), VERSIONS) {
            Ok((version, _)) => {
                assert!(VERSIONS.contains(&version) && hello.versions.contains(&version));
                assert_eq!(hello.identity.cluster_name, identity().cluster_name);
            }
            Err((kind, reason)) => assert!(check(&Answer::Refused { kind, reason }.encode())),
        }
        return true;
    }
    let Ok(answer) = Answer::decode(frame) else {
        return false;
    };
    if let Answer::Refused { reason, .. } = &answer {
        assert!(!reason.contains(char::is_control));
        if reason.len() > TEXT_BYTES_MAX {
            return true;
        }
    }
    assert_eq!(Answer::decode(&answer.encode()).ok(), Some(answer));
    true
}

#[test]
fn a_damaged_handshake_is_refused_or_sound() {
    geminga_shard::sim::try_damaged(&samples(), 500, check);
}
