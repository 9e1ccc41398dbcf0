//! Making key pairs and tokens.

use anyhow::{Context, Result};
use geminga_remote::file;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};

use super::secret;

#[derive(Clone, Copy)]
pub enum Curve {
    P256,
    P384,
}

impl Curve {
    pub(super) fn algorithm(self) -> Algorithm {
        match self {
            Self::P256 => Algorithm::ES256,
            Self::P384 => Algorithm::ES384,
        }
    }

    pub(super) fn coordinate_bytes(self) -> usize {
        match self {
            Self::P256 => 32,
            Self::P384 => 48,
        }
    }
}

/// Both halves are PEM.
pub struct KeyPair {
    pub private: String,
    pub public: String,
}

impl KeyPair {
    pub fn generate(curve: Curve) -> Result<Self> {
        let pair = rcgen::KeyPair::generate_for(match curve {
            Curve::P256 => &rcgen::PKCS_ECDSA_P256_SHA256,
            Curve::P384 => &rcgen::PKCS_ECDSA_P384_SHA384,
        })?;
        Ok(Self {
            private: pair.serialize_pem(),
            public: pair.public_key_pem(),
        })
    }
}

pub struct Signer {
    algorithm: Algorithm,
    key: EncodingKey,
}

impl Signer {
    /// From what a secret's file holds.
    pub fn from_secret(content: &[u8]) -> Result<Self> {
        Ok(Self::hs256(&secret::check(content)?))
    }

    fn hs256(secret: &[u8]) -> Self {
        Self {
            algorithm: Algorithm::HS256,
            key: EncodingKey::from_secret(secret),
        }
    }

    /// From PEM, or from the DER that Pulsar's tool writes. The key decides the algorithm.
    pub fn from_private_key(content: &[u8]) -> Result<Self> {
        let wrap = |_| pem::encode(&pem::Pem::new("PRIVATE KEY", content));
        let text = file::as_text(content).unwrap_or_else(wrap);
        let pem = text.as_bytes();
        let readings = [
            (Algorithm::RS256, EncodingKey::from_rsa_pem(pem)),
            (Algorithm::ES256, EncodingKey::from_ec_pem(pem)),
            (Algorithm::ES384, EncodingKey::from_ec_pem(pem)),
            (Algorithm::EdDSA, EncodingKey::from_ed_pem(pem)),
        ];
        let signer = |(algorithm, key): (_, Result<_, _>)| {
            let signer = Self {
                algorithm,
                key: key.ok()?,
            };
            signer.sign(&json!({}), None).is_ok().then_some(signer)
        };
        readings.into_iter().find_map(signer).context(
            "it holds no RSA, P-256, P-384 or Ed25519 private key in unencrypted PKCS #8, which \
             `openssl pkey -in FILE` writes; an EC key must include its public half",
        )
    }

    pub fn sign(&self, claims: &Value, key_id: Option<String>) -> Result<String> {
        let header = Header {
            kid: key_id,
            ..Header::new(self.algorithm)
        };
        Ok(jsonwebtoken::encode(&header, claims, &self.key)?)
    }
}

/// `secret` is what a secret file holds.
pub fn sign_hs256(secret: &[u8], role: &str, expires_ms: Option<u64>) -> String {
    let mut claims = json!({ "sub": role });
    if let Some(at) = expires_ms {
        claims["exp"] = json!(at / 1000);
    }
    let signer = Signer::hs256(&secret::usual_reading(secret));
    signer.sign(&claims, None).expect("HMAC takes any key")
}
