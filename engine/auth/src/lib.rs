//! Authentication: from what a client shows, to the role that it acts in.

use std::path::PathBuf;
use std::sync::Arc;

use jsonwebtoken::{DecodingKey, EncodingKey, Header, Validation};
use serde::{Deserialize, Deserializer, Serialize};

/// The `[auth]` table of the configuration.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub token_secret_file: Option<PathBuf>,
    #[serde(deserialize_with = "roles")]
    pub superuser_roles: Vec<String>,
    #[serde(deserialize_with = "roles")]
    pub metrics_roles: Vec<String>,
    pub anonymous_role: Option<String>,
}

/// A list, or one text with commas.
fn roles<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    match serde_json::Value::deserialize(from)? {
        serde_json::Value::String(text) if !text.starts_with('[') => {
            Ok(text.split(',').map(|role| role.trim().into()).collect())
        }
        list => serde_json::from_value(list).map_err(serde::de::Error::custom),
    }
}

impl Config {
    pub fn is_on(&self) -> bool {
        self.token_secret_file.is_some()
    }

    /// The message starts with the name of the field.
    pub fn validate(&self) -> Result<(), String> {
        let named = [
            ("superuser_roles", !self.superuser_roles.is_empty()),
            ("metrics_roles", !self.metrics_roles.is_empty()),
            ("anonymous_role", self.anonymous_role.is_some()),
        ];
        match named.iter().find(|(_, is_set)| *is_set && !self.is_on()) {
            Some((field, _)) => Err(format!("{field} needs auth.token_secret_file")),
            None => Ok(()),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read {0}: {1}")]
pub struct LoadError(PathBuf, std::io::Error);

/// Why a client is not let in. It never holds a secret.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(&'static str);

/// What a client shows.
#[derive(Clone)]
pub struct Proof(Option<Vec<u8>>);

impl Proof {
    pub fn from_connect(method: &str, data: &[u8], _certificate: Option<&[u8]>) -> Self {
        Self((!matches!(method, "" | "none")).then(|| data.to_vec()))
    }

    pub fn from_http(authorization: Option<&[u8]>, _certificate: Option<&[u8]>) -> Self {
        Self(authorization.map(|text| text.strip_prefix(b"Bearer ").unwrap_or_default().to_vec()))
    }
}

#[derive(Clone, Debug)]
pub struct Principal {
    pub role: Arc<str>,
    pub is_superuser: bool,
    pub reads_metrics: bool,
    pub is_anonymous: bool,
    pub expires_ms: Option<u64>,
}

#[derive(Deserialize, Serialize)]
struct Claims {
    sub: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    exp: Option<u64>,
}

#[derive(Clone)]
pub struct Authenticator(Arc<(Config, DecodingKey)>);

impl Authenticator {
    /// Blocks. `None` if authentication is off.
    pub fn load(config: &Config) -> Result<Option<Self>, LoadError> {
        let Some(path) = &config.token_secret_file else {
            return Ok(None);
        };
        let secret = std::fs::read(path).map_err(|error| LoadError(path.clone(), error))?;
        let key = DecodingKey::from_secret(&secret);
        Ok(Some(Self(Arc::new((config.clone(), key)))))
    }

    pub async fn authenticate(&self, proof: &Proof, now_ms: u64) -> Result<Principal, Refusal> {
        let (config, key) = &*self.0;
        let Claims { sub, exp } = match &proof.0 {
            None => Claims {
                sub: (config.anonymous_role.clone()).ok_or(Refusal("Credentials are required"))?,
                exp: None,
            },
            Some(token) => {
                let mut checks = Validation::default();
                checks.required_spec_claims.clear();
                checks.validate_exp = false;
                let token = jsonwebtoken::decode(&String::from_utf8_lossy(token), key, &checks);
                token.map_err(|_| Refusal("The token is not valid"))?.claims
            }
        };
        let expires_ms = exp.map(|seconds| seconds.saturating_mul(1000));
        if expires_ms.is_some_and(|at| at <= now_ms) {
            return Err(Refusal("The token has expired"));
        }
        Ok(Principal {
            is_superuser: config.superuser_roles.contains(&sub),
            reads_metrics: config.metrics_roles.contains(&sub),
            is_anonymous: proof.0.is_none(),
            role: sub.into(),
            expires_ms,
        })
    }

    /// Rises when keys or users have changed, so that connections check their proof again.
    pub fn generation(&self) -> u64 {
        0
    }
}

/// `secret` is what a secret file holds.
pub fn sign_hs256(secret: &[u8], role: &str, expires_ms: Option<u64>) -> String {
    let claims = Claims {
        sub: role.into(),
        exp: expires_ms.map(|at| at / 1000),
    };
    let key = EncodingKey::from_secret(secret);
    jsonwebtoken::encode(&Header::default(), &claims, &key).expect("HMAC takes any key")
}
