//! The two messages of the handshake, and the decision between them.

use std::ops::RangeInclusive;

use flatbuffers::{FlatBufferBuilder, Follow, Verifiable};
use geminga_shard::Slot;

use super::handshake_generated as wire;
use super::{Identity, PeerError, Refusal, Service};
use crate::tls::printable;

/// The limit on a frame until the handshake is over.
pub(super) const HANDSHAKE_BYTES_MAX: usize = 4 << 10;

/// The limit on a cluster's name and on a reason, which leaves a frame room for new fields.
pub(super) const TEXT_BYTES_MAX: usize = 1 << 10;

const HELLO_IDENTIFIER: &str = "GMPH";
const ANSWER_IDENTIFIER: &str = "GMPA";

#[derive(Debug, PartialEq)]
pub(super) struct Hello {
    pub(super) versions: RangeInclusive<u16>,
    pub(super) identity: Identity,
    /// `None` is a service of a later release.
    pub(super) service: Option<Service>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Answer {
    Welcome { version: u16 },
    Redirect { port: u16 },
    Refused { kind: Refusal, reason: String },
}

fn id_to_wire(id: u128) -> wire::Id {
    wire::Id::new(id as u64, (id >> 64) as u64)
}

fn id_from_wire(id: &wire::Id) -> u128 {
    u128::from(id.high()) << 64 | u128::from(id.low())
}

fn verified<'a, T>(frame: &'a [u8], identifier: &str) -> Result<T::Inner, PeerError>
where
    T: Follow<'a> + Verifiable + 'a,
{
    if frame.get(4..8) != Some(identifier.as_bytes()) {
        return Err(PeerError::Protocol(
            "its first frame is no handshake".into(),
        ));
    }
    flatbuffers::root::<T>(frame)
        .map_err(|_| PeerError::Protocol("its handshake is malformed".into()))
}

impl Hello {
    pub(super) fn encode(&self) -> Vec<u8> {
        let (service, incarnation, slot) = match self.service {
            Some(Service::Bookie { incarnation, slot }) => {
                (wire::ServiceKind::Bookie, Some(incarnation), slot.0)
            }
            Some(Service::Coord) => (wire::ServiceKind::Coord, None, 0),
            Some(Service::Raft) => (wire::ServiceKind::Raft, None, 0),
            Some(Service::Broker { slot }) => (wire::ServiceKind::Broker, None, slot.0),
            Some(Service::Proxied { slot }) => (wire::ServiceKind::Proxied, None, slot.0),
            None => (wire::ServiceKind::Unknown, None, 0),
        };
        let mut builder = FlatBufferBuilder::new();
        let cluster_id = self.identity.cluster_id.map(id_to_wire);
        let incarnation = incarnation.map(id_to_wire);
        let fields = wire::HelloArgs {
            version_min: *self.versions.start(),
            version_max: *self.versions.end(),
            cluster_name: Some(builder.create_string(&self.identity.cluster_name)),
            cluster_id: cluster_id.as_ref(),
            service,
            incarnation: incarnation.as_ref(),
            slot,
        };
        let hello = wire::Hello::create(&mut builder, &fields);
        builder.finish(hello, Some(HELLO_IDENTIFIER));
        builder.finished_data().to_vec()
    }

    pub(super) fn decode(frame: &[u8]) -> Result<Hello, PeerError> {
        let hello = verified::<wire::Hello>(frame, HELLO_IDENTIFIER)?;
        let service = match (hello.service(), hello.incarnation()) {
            (wire::ServiceKind::Bookie, Some(incarnation)) => Some(Service::Bookie {
                incarnation: id_from_wire(incarnation),
                slot: Slot(hello.slot()),
            }),
            (wire::ServiceKind::Coord, _) => Some(Service::Coord),
            (wire::ServiceKind::Raft, _) => Some(Service::Raft),
            (wire::ServiceKind::Broker, _) => Some(Service::Broker {
                slot: Slot(hello.slot()),
            }),
            (wire::ServiceKind::Proxied, _) => Some(Service::Proxied {
                slot: Slot(hello.slot()),
            }),
            _ => None,
        };
        Ok(Hello {
            versions: hello.version_min()..=hello.version_max(),
            identity: Identity {
                cluster_name: hello.cluster_name().to_owned(),
                cluster_id: hello.cluster_id().map(id_from_wire),
            },
            service,
        })
    }

    /// The newest common version and the service asked for, if a node of cluster `own` that
    /// speaks `versions` can talk to the sender.
    pub(super) fn agree(
        &self,
        own: &Identity,
        versions: RangeInclusive<u16>,
    ) -> Result<(u16, Service), (Refusal, String)> {
        let theirs = &self.identity;
        let ids = own.cluster_id.zip(theirs.cluster_id);
        if own.cluster_name != theirs.cluster_name || ids.is_some_and(|(own, other)| own != other) {
            let reason = format!(
                "the listening node belongs to cluster {own} and the dialling node to {theirs}"
            );
            return Err((Refusal::OtherCluster, reason));
        }
        let version = *versions.end().min(self.versions.end());
        if !versions.contains(&version) || !self.versions.contains(&version) {
            let reason = format!(
                "the listening node speaks peer versions {} to {} and the dialling node {} to {}; \
                 upgrade the older one",
                versions.start(),
                versions.end(),
                self.versions.start(),
                self.versions.end(),
            );
            return Err((Refusal::NoCommonVersion, reason));
        }
        let unknown = "the listening node's release does not know the service asked for";
        let service = self
            .service
            .ok_or_else(|| (Refusal::NotServed, unknown.to_owned()))?;
        Ok((version, service))
    }
}

impl Answer {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut builder = FlatBufferBuilder::new();
        let mut fields = wire::AnswerArgs::default();
        match self {
            Answer::Welcome { version } => {
                (fields.outcome, fields.version) = (wire::Outcome::Welcome, *version);
            }
            Answer::Redirect { port } => {
                (fields.outcome, fields.port) = (wire::Outcome::Redirect, *port);
            }
            Answer::Refused { kind, reason } => {
                fields.outcome = match kind {
                    Refusal::OtherCluster => wire::Outcome::OtherCluster,
                    Refusal::NoCommonVersion => wire::Outcome::NoCommonVersion,
                    Refusal::NotServed => wire::Outcome::NotServed,
                };
                let reason = &reason[..reason.floor_char_boundary(TEXT_BYTES_MAX)];
                fields.reason = Some(builder.create_string(reason));
            }
        }
        let answer = wire::Answer::create(&mut builder, &fields);
        builder.finish(answer, Some(ANSWER_IDENTIFIER));
        builder.finished_data().to_vec()
    }

    pub(super) fn decode(frame: &[u8]) -> Result<Answer, PeerError> {
        let answer = verified::<wire::Answer>(frame, ANSWER_IDENTIFIER)?;
        let refused = |kind| Answer::Refused {
            kind,
            reason: printable(answer.reason().unwrap_or("no reason was given")),
        };
        Ok(match answer.outcome() {
            wire::Outcome::Welcome => Answer::Welcome {
                version: answer.version(),
            },
            wire::Outcome::Redirect => Answer::Redirect {
                port: answer.port(),
            },
            wire::Outcome::OtherCluster => refused(Refusal::OtherCluster),
            wire::Outcome::NoCommonVersion => refused(Refusal::NoCommonVersion),
            _ => refused(Refusal::NotServed),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hello(versions: RangeInclusive<u16>) -> Hello {
        Hello {
            versions,
            identity: Identity {
                cluster_name: "east".into(),
                cluster_id: Some(1 << 100 | 7),
            },
            service: Some(Service::Bookie {
                incarnation: 3 << 64 | 5,
                slot: Slot(200),
            }),
        }
    }

    #[test]
    fn the_newest_common_version_is_agreed() {
        let ranges = || (0..5).flat_map(|min| (0..5).map(move |max| min..=max));
        for theirs in ranges() {
            for own in ranges() {
                let hello = hello(theirs.clone());
                let common = own.clone().rfind(|version| theirs.contains(version));
                let agreed = hello.agree(&hello.identity, own);
                assert_eq!(
                    agreed.map(|(version, _)| version).map_err(|(kind, _)| kind),
                    common.ok_or(Refusal::NoCommonVersion)
                );
            }
        }
    }

    #[test]
    fn a_service_of_a_later_release_is_refused_with_a_reason() {
        let mut later = hello(1..=2);
        later.service = None;
        let later = Hello::decode(&later.encode()).unwrap();
        let (kind, reason) = later.agree(&later.identity, 1..=1).unwrap_err();
        assert_eq!(kind, Refusal::NotServed);
        assert!(reason.contains("does not know the service"), "{reason}");
    }

    #[test]
    fn no_damage_to_one_byte_and_no_cut_causes_a_panic() {
        let refusal = Answer::Refused {
            kind: Refusal::OtherCluster,
            reason: "why".into(),
        };
        let frames = [hello(1..=2).encode(), refusal.encode()];
        assert_eq!(Hello::decode(&frames[0]).unwrap(), hello(1..=2));
        assert_eq!(Answer::decode(&frames[1]).unwrap(), refusal);
        let decoders: [fn(&[u8]) -> bool; 2] = [
            |frame| Hello::decode(frame).is_ok(),
            |frame| Answer::decode(frame).is_ok(),
        ];
        for (frame, readable) in frames.iter().zip(decoders) {
            for at in 0..frame.len() {
                let only_padding_cut = at + 4 > frame.len();
                assert!(!readable(&frame[..at]) || only_padding_cut);
                for byte in 0..=u8::MAX {
                    let mut damaged = frame.clone();
                    damaged[at] = byte;
                    assert!(!readable(&damaged) || damaged[4..8] == frame[4..8]);
                }
            }
        }
    }
}
