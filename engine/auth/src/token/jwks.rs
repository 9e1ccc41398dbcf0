//! A JSON Web Key Set, as RFC 7517 has it.

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use geminga_remote::file;
use serde_json::Value;

use super::key::Key;
use super::{BASE64_URL, Curve};

/// Issuers publish two or three, and a few dozen at the most.
const KEYS_MAX: usize = 1000;

/// Sets often hold keys for other purposes, which are passed over. An empty set lets nobody in.
pub(super) fn parse(content: &[u8]) -> Result<Vec<Key>> {
    let set: Value = serde_json::from_str(&file::as_text(content)?).context("it is not JSON")?;
    let Some(listed) = set["keys"].as_array() else {
        bail!(match set.get("jwks_uri") {
            Some(_) => "it describes an issuer; use the URL in its jwks_uri",
            None => r#"it has no list called "keys""#,
        });
    };
    ensure!(listed.len() <= KEYS_MAX, "it has over {KEYS_MAX} keys");
    let (keys, flaws): (Vec<_>, Vec<_>) = listed.iter().map(key).partition(Result::is_ok);
    match flaws.into_iter().find_map(Result::err) {
        Some(flaw) if keys.is_empty() => Err(anyhow!("none of its keys can be used: {flaw}")),
        _ => keys.into_iter().collect(),
    }
}

fn key(jwk: &Value) -> Result<Key> {
    let may_verify = |uses: &Vec<Value>| uses.iter().any(|it| it == "verify");
    ensure!(
        jwk["use"].as_str().is_none_or(|it| it == "sig")
            && jwk["key_ops"].as_array().is_none_or(may_verify),
        "the key is not for signatures"
    );
    let number = |name: &str| {
        let decoded = jwk[name].as_str().and_then(|it| BASE64_URL.decode(it).ok());
        decoded.with_context(|| format!("the key has no {name:?} in Base64url"))
    };
    let point = |curve: Curve| {
        let mut point = vec![4];
        for coordinate in [number("x")?, number("y")?] {
            // Some libraries drop leading zeros.
            point.extend(vec![
                0;
                curve
                    .coordinate_bytes()
                    .saturating_sub(coordinate.len())
            ]);
            point.extend(coordinate);
        }
        Key::elliptic(curve, &point)
    };
    let mut key = match (jwk["kty"].as_str(), jwk["crv"].as_str()) {
        (Some("RSA"), _) => Key::rsa(&number("n")?, &number("e")?)?,
        (Some("EC"), Some("P-256")) => point(Curve::P256)?,
        (Some("EC"), Some("P-384")) => point(Curve::P384)?,
        (Some("OKP"), Some("Ed25519")) => Key::ed25519(&number("x")?)?,
        // Secrets among them: a set is made to be published.
        _ => bail!("the key must be RSA, P-256, P-384 or Ed25519"),
    };
    key.id = jwk["kid"].as_str().map(Into::into);
    match jwk["alg"].as_str() {
        Some(name) => key.only_for(name),
        None => Ok(key),
    }
}
