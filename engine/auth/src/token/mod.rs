//! JSON Web Tokens: checking them for the server, and making them for `geminga token`.
//!
//! Each key has its own algorithms, and a token's header only chooses among the keys. Nothing that a
//! token says about where to find one (`jku`, `jwk`, `x5u`) is read.

mod claims;
mod issuer;
mod jwks;
mod key;
mod public_keys;
mod secret;
mod signing;

use std::path::Path;
use std::sync::Arc;

use base64::Engine;
use base64::alphabet::URL_SAFE;
use base64::engine::GeneralPurpose;
use jsonwebtoken::Algorithm;
use serde_json::{Map, Value};

use self::issuer::Issuer;
use self::key::Key;
pub use self::secret::generate_secret;
pub use self::signing::{Curve, KeyPair, Signer, sign_hs256};
use crate::proof::padded_or_not;
use crate::reload::{Current, Files};
use crate::{Config, Identity, Refusal};

const BASE64_URL: GeneralPurpose = padded_or_not(&URL_SAFE);

/// Signatures are checked on a shard, at up to a millisecond each. A secret has three readings.
const ATTEMPTS_MAX: usize = 4;

pub type Object = Map<String, Value>;

/// A token taken apart, and not checked.
pub struct Token<'a> {
    pub header: Object,
    pub claims: Object,
    signed: &'a str,
    signature: &'a str,
}

impl<'a> Token<'a> {
    pub fn parse(token: &'a [u8]) -> Result<Self, Refusal> {
        let object = |part| serde_json::from_slice(&BASE64_URL.decode(part).ok()?).ok();
        let parse = || {
            let text = str::from_utf8(token).ok()?.trim_start_matches('\u{feff}');
            let (signed, signature) = text.rsplit_once('.')?;
            let (header, claims) = signed.split_once('.')?;
            Some(Self {
                header: object(header)?,
                claims: object(claims)?,
                signed,
                signature,
            })
        };
        parse().ok_or(Refusal::Malformed(match token {
            [] => "it is empty",
            _ => "it is not a JWT",
        }))
    }

    fn algorithm(&self) -> Result<Algorithm, Refusal> {
        if self.header.contains_key("crit") {
            return Err(Refusal::Malformed("it needs an extension of JWT"));
        }
        let name = self.header.get("alg").and_then(Value::as_str);
        let name = name.filter(|it| !it.eq_ignore_ascii_case("none") && !self.signature.is_empty());
        let algorithm = name.ok_or(Refusal::Unsigned)?.parse();
        algorithm.map_err(|_| Refusal::Malformed("its algorithm is not supported"))
    }

    fn key_id(&self) -> Option<&str> {
        self.header.get("kid")?.as_str()
    }
}

pub(crate) struct Tokens {
    config: Config,
    sources: Vec<Arc<Current<Vec<Key>>>>,
    issuer: Option<Issuer>,
}

impl Tokens {
    pub fn load(config: &Config, files: &mut Files) -> anyhow::Result<Option<Self>> {
        let (mut sources, mut issuer) = (Vec::new(), None);
        if let Some(path) = &config.token_secret_file {
            sources.push(files.read("token_secret_file", path, secret::parse)?);
        }
        if let Some(path) = &config.token_public_key_file {
            sources.push(files.read("token_public_key_file", path, public_keys::parse)?);
        }
        if let Some(url) = config.jwks_url() {
            let keys = files.current(Vec::new());
            issuer = Some(Issuer::follow(url, config, keys.clone())?);
            sources.push(keys);
        } else if let Some(path) = &config.token_jwks {
            sources.push(files.read("token_jwks", Path::new(path), jwks::parse)?);
        }
        Ok(config.takes_tokens().then(|| Self {
            config: config.clone(),
            sources,
            issuer,
        }))
    }

    pub async fn check(&self, token: &[u8], now_ms: u64) -> Result<Identity, Refusal> {
        let token = Token::parse(token)?;
        let algorithm = token.algorithm()?;
        match (self.verify(&token, algorithm), &self.issuer) {
            (Err(_), Some(issuer)) if issuer.may_have_news(algorithm, token.key_id()) => {
                issuer.fetch().await?;
                self.verify(&token, algorithm)?;
            }
            (verdict, _) => verdict?,
        }
        claims::judge(&token.claims, &self.config, now_ms)
    }

    fn verify(&self, token: &Token<'_>, algorithm: Algorithm) -> Result<(), Refusal> {
        let mut refusal = Refusal::UnknownKey;
        for source in &self.sources {
            let keys = source.get();
            let fitting = || keys.iter().filter(|it| it.fits(algorithm, token.key_id()));
            if fitting().count() > ATTEMPTS_MAX {
                refusal = Refusal::Malformed("it must name its key, with kid");
            } else if fitting().any(|key| key.has_signed(token, algorithm)) {
                return Ok(());
            } else if fitting().next().is_some() {
                refusal = Refusal::BadSignature;
            }
        }
        Err(refusal)
    }
}
