//! Limits how fast one name's password can be guessed.
//!
//! A hash cannot do that alone: a remembered password is told from a wrong one without any. And
//! one limit for a name would let anybody lock its user out. So each address that has shown the
//! right password has an allowance of its own, and all others share one.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};

use super::Digest;

/// A guesser has this many at once, and then one more in each gap.
const BURST: u64 = 20;
const GAP_MS: u64 = 1000;

/// Of one user. The one that was seen longest ago becomes a stranger again.
const ADDRESSES_MAX: usize = 1024;

/// An account, and an address unless that is a stranger's.
pub(super) type Guesser = (Digest, Option<IpAddr>);

#[derive(Default)]
struct Allowance {
    /// When it will be whole again.
    whole_ms: u64,
    last_wrong: Option<Digest>,
}

#[derive(Default)]
pub(super) struct Guesses {
    /// Only those that are not whole, so there are about as many as guesses come in a gap.
    allowances: BTreeMap<Guesser, Allowance>,
    pruned_ms: u64,
    /// For each account, when each address last showed its password.
    familiar: BTreeMap<Digest, BTreeMap<IpAddr, u64>>,
}

impl Guesses {
    pub fn guesser(&self, account: Digest, from: Option<IpAddr>) -> Guesser {
        let known = self.familiar.get(&account);
        let is_familiar = |address: &IpAddr| known.is_some_and(|it| it.contains_key(address));
        (account, from.map(network).filter(is_familiar))
    }

    /// A client that keeps trying an outdated password is not guessing.
    pub fn is_repeat(&self, guesser: &Guesser, password: &Digest) -> bool {
        (self.allowances.get(guesser)).is_some_and(|it| it.last_wrong.as_ref() == Some(password))
    }

    pub fn has_any_left(&mut self, guesser: &Guesser, now_ms: u64) -> bool {
        self.allowances.get_mut(guesser).is_none_or(|allowance| {
            // The clock may have been set back.
            allowance.whole_ms = allowance.whole_ms.min(now_ms + BURST * GAP_MS);
            allowance.whole_ms + GAP_MS <= now_ms + BURST * GAP_MS
        })
    }

    pub fn count(&mut self, guesser: Guesser, now_ms: u64) {
        if now_ms.abs_diff(self.pruned_ms) >= GAP_MS {
            self.allowances.retain(|_, it| it.whole_ms > now_ms);
            self.pruned_ms = now_ms;
        }
        let allowance = self.allowances.entry(guesser).or_default();
        allowance.whole_ms = allowance.whole_ms.max(now_ms) + GAP_MS;
    }

    pub fn note_wrong(&mut self, guesser: &Guesser, password: Digest) {
        if let Some(allowance) = self.allowances.get_mut(guesser) {
            allowance.last_wrong = Some(password);
        }
    }

    pub fn note_right(&mut self, account: Digest, from: IpAddr, now_ms: u64) {
        let addresses = self.familiar.entry(account).or_default();
        addresses.insert(network(from), now_ms);
        if addresses.len() > ADDRESSES_MAX
            && let Some((&stalest, _)) = addresses.iter().min_by_key(|&(_, seen_ms)| seen_ms)
        {
            addresses.remove(&stalest);
        }
    }
}

/// One host may have a whole /64 of IPv6.
fn network(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(long) => Ipv6Addr::from_bits(long.to_bits() >> 64 << 64).into(),
        short => short,
    }
}
