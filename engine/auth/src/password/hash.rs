//! The kinds of password hash that `htpasswd` and `openssl passwd` write.

use anyhow::{Result, ensure};

use super::apr1;

/// The most that `htpasswd` allows, and several seconds of work.
const BCRYPT_COST_MAX: u32 = 17;

/// Likewise several seconds.
const SHA_ROUNDS_MAX: u32 = 5_000_000;

/// Of a form that is known, and a cost that is bounded.
#[derive(Clone)]
pub(super) struct Hash(String);

impl Hash {
    pub fn parse(text: &str) -> Result<Self> {
        let is_digit = |byte: u8| apr1::DIGITS.contains(&byte);
        let is_coded = |part: &str, len| part.len() == len && part.bytes().all(is_digit);
        let is_salt = |part: &str, len_max| part.len() <= len_max && part.is_ascii();
        let is_within = |number: &str, min, max| {
            number
                .parse()
                .is_ok_and(|it: u32| (min..=max).contains(&it))
        };
        let is_sha =
            |kind, salt, sum| is_salt(salt, 16) && is_coded(sum, if kind == "5" { 43 } else { 86 });
        let is_known = match text.split('$').collect::<Vec<_>>()[..] {
            [des] => is_coded(des, 13),
            ["", "apr1" | "1", salt, sum] => is_salt(salt, 8) && is_coded(sum, 22),
            ["", "2a" | "2b" | "2y", cost, rest] if cost.len() == 2 => {
                ensure!(
                    is_within(cost, 4, BCRYPT_COST_MAX),
                    "bcrypt's cost must be from 4 to {BCRYPT_COST_MAX}"
                );
                is_coded(rest, 53)
            }
            ["", kind @ ("5" | "6"), salt, sum] => is_sha(kind, salt, sum),
            ["", kind @ ("5" | "6"), rounds, salt, sum] if rounds.starts_with("rounds=") => {
                ensure!(
                    is_within(&rounds["rounds=".len()..], 1000, SHA_ROUNDS_MAX),
                    "SHA-crypt's rounds must be from 1000 to {SHA_ROUNDS_MAX}"
                );
                is_sha(kind, salt, sum)
            }
            _ => false,
        };
        ensure!(
            is_known,
            "the password is not hashed with bcrypt, apr1 or crypt; set it with `htpasswd -B`"
        );
        Ok(Self(text.to_owned()))
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// Slow.
    pub fn is_of(&self, password: &[u8]) -> bool {
        match (self.0.strip_prefix(apr1::MARK)).and_then(|rest| rest.split_once('$')) {
            Some((salt, sum)) => {
                let pairs = apr1::sum(password, salt.as_bytes())
                    .into_iter()
                    .zip(sum.bytes());
                // In the same time wherever they differ.
                pairs.fold(0, |unlike, (a, b)| unlike | (a ^ b)) == 0
            }
            None => pwhash::unix::verify(password, &self.0),
        }
    }
}
