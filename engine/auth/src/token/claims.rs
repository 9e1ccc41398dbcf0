//! What a well-signed token says, and whether that is enough.

use serde_json::Value;

use super::Object;
use crate::{Config, Identity, Refusal};

pub(super) fn judge(claims: &Object, config: &Config, now_ms: u64) -> Result<Identity, Refusal> {
    let skew_ms = u64::from(config.token_clock_skew_seconds) * 1000;
    let expires_ms = time_ms(claims, "exp")?.map(|at| at.saturating_add(skew_ms));
    if expires_ms.is_some_and(|at| at <= now_ms) {
        return Err(Refusal::Expired);
    }
    if time_ms(claims, "nbf")?.is_some_and(|at| at > now_ms.saturating_add(skew_ms)) {
        return Err(Refusal::Early);
    }
    if let Some(issuer) = &config.token_issuer
        && claims.get("iss").is_none_or(|named| named != issuer)
    {
        return Err(Refusal::WrongIssuer);
    }
    if let Some(audience) = &config.token_audience
        && !list(claims, "aud").iter().any(|named| named == audience)
    {
        return Err(Refusal::WrongAudience);
    }
    // Of a list, Pulsar takes the first too.
    match list(claims, &config.token_role_claim).first() {
        Some(Value::String(role)) => Ok(Identity {
            role: role.clone(),
            expires_ms,
        }),
        _ => Err(Refusal::NoRole(config.token_role_claim.clone())),
    }
}

/// A claim that is one value, or a list of them.
fn list<'a>(claims: &'a Object, name: &str) -> &'a [Value] {
    match claims.get(name) {
        Some(Value::Array(values)) => values,
        value => value.map_or(&[], std::slice::from_ref),
    }
}

/// Seconds may have a fraction. The cast saturates at both ends.
fn time_ms(claims: &Object, name: &str) -> Result<Option<u64>, Refusal> {
    let value = claims.get(name).filter(|value| !value.is_null());
    let time_ms = |value: &Value| Some((value.as_f64()? * 1000.0).round() as u64);
    let flaw = Refusal::Malformed("exp and nbf must be numbers");
    value.map(|value| time_ms(value).ok_or(flaw)).transpose()
}
