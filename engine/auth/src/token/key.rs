//! A key that checks signatures, bound to the algorithms that it is for.

use anyhow::{Result, ensure};
use jsonwebtoken::Algorithm::{self, *};
use jsonwebtoken::DecodingKey;

use super::{Curve, Token};

pub(super) const HMAC: [Algorithm; 3] = [HS256, HS384, HS512];

pub(super) struct Key {
    pub id: Option<String>,
    /// Only ever narrowed: the library would take a public key for an HMAC's secret if asked to.
    algorithms: Vec<Algorithm>,
    material: DecodingKey,
}

impl Key {
    fn new(algorithms: &[Algorithm], material: DecodingKey) -> Self {
        Self {
            id: None,
            algorithms: algorithms.to_vec(),
            material,
        }
    }

    pub fn secret(secret: &[u8]) -> Self {
        Self::new(&HMAC, DecodingKey::from_secret(secret))
    }

    /// Both numbers are big-endian.
    pub fn rsa(modulus: &[u8], exponent: &[u8]) -> Result<Self> {
        let [modulus, exponent] = [modulus, exponent].map(|number| {
            let zeros = number.iter().take_while(|&&byte| byte == 0).count();
            &number[zeros..]
        });
        let bits = modulus.len() * 8;
        ensure!(
            (2048..=8192).contains(&bits),
            "an RSA key must have 2048 to 8192 bits, not {bits}"
        );
        let material = DecodingKey::from_rsa_raw_components(modulus, exponent);
        Ok(Self::new(
            &[RS256, RS384, RS512, PS256, PS384, PS512],
            material,
        ))
    }

    /// `point` is the byte 4 and two coordinates.
    pub fn elliptic(curve: Curve, point: &[u8]) -> Result<Self> {
        ensure!(
            point.len() == 1 + 2 * curve.coordinate_bytes(),
            "the key is not an uncompressed point of its curve"
        );
        Ok(Self::new(
            &[curve.algorithm()],
            DecodingKey::from_ec_der(point),
        ))
    }

    pub fn ed25519(point: &[u8]) -> Result<Self> {
        ensure!(point.len() == 32, "an Ed25519 key must have 32 bytes");
        Ok(Self::new(&[EdDSA], DecodingKey::from_ed_der(point)))
    }

    pub fn only_for(mut self, name: &str) -> Result<Self> {
        let named = name.parse().ok();
        self.algorithms.retain(|&it| Some(it) == named);
        ensure!(
            !self.algorithms.is_empty(),
            "the key cannot sign by {name:?}"
        );
        Ok(self)
    }

    pub fn fits(&self, algorithm: Algorithm, id: Option<&str>) -> bool {
        let is_named = (self.id.as_deref().zip(id)).is_none_or(|(own, named)| own == named);
        is_named && self.algorithms.contains(&algorithm)
    }

    pub fn has_signed(&self, token: &Token<'_>, algorithm: Algorithm) -> bool {
        assert!(self.algorithms.contains(&algorithm), "the key does not fit");
        let signed = token.signed.as_bytes();
        let verdict =
            jsonwebtoken::crypto::verify(token.signature, signed, &self.material, algorithm);
        verdict.unwrap_or(false)
    }
}
