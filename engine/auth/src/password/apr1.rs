//! Apache's form of MD5-crypt, the default of `htpasswd`. It mixes in another mark than crypt's
//! `$1$`, which libraries have built in.

use md5::{Digest, Md5};

pub(super) const MARK: &str = "$apr1$";

pub(super) const DIGITS: &[u8; 64] =
    b"./0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// The digest's bytes as they are written out, six bits at a time from the lowest.
const ORDER: [usize; 16] = [12, 6, 0, 13, 7, 1, 14, 8, 2, 15, 9, 3, 5, 10, 4, 11];

/// The 22 characters after the salt.
pub(super) fn sum(password: &[u8], salt: &[u8]) -> [u8; 22] {
    let filler = md5(&[password, salt, password]);
    let mut tail: Vec<u8> = filler.into_iter().cycle().take(password.len()).collect();
    for bit in 0..usize::BITS - password.len().leading_zeros() {
        let is_set = (password.len() >> bit) & 1 == 1;
        tail.push(if is_set { 0 } else { password[0] });
    }
    let mut state = md5(&[password, MARK.as_bytes(), salt, &tail]);
    for round in 0..1000 {
        let mut parts = [&state[..], salt, password, password];
        if round % 2 == 1 {
            parts.swap(0, 3);
        }
        if round % 3 == 0 {
            parts[1] = &[];
        }
        if round % 7 == 0 {
            parts[2] = &[];
        }
        state = md5(&parts);
    }
    let bits = u128::from_le_bytes(ORDER.map(|index| state[index]));
    std::array::from_fn(|place| DIGITS[(bits >> (6 * place)) as usize % 64])
}

fn md5(parts: &[&[u8]]) -> [u8; 16] {
    let hasher = parts
        .iter()
        .fold(Md5::new(), |hasher, part| hasher.chain(part));
    hasher.finalize().into()
}
