//! The `[auth]` table of the configuration.

use std::num::NonZeroU32;
use std::path::PathBuf;

use documented::DocumentedFields;
use serde::{Deserialize, Deserializer, Serialize};

use crate::{ROLE_BYTES_MAX, is_role};

#[derive(Clone, Debug, Deserialize, Serialize, DocumentedFields)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// A secret key. Turns on HS256, HS384 and HS512 tokens.
    pub token_secret_file: Option<PathBuf>,
    /// Public keys, in PEM or DER. Turns on tokens signed with their private keys.
    pub token_public_key_file: Option<PathBuf>,
    /// A JSON Web Key Set, as a file or a URL. Turns on tokens signed with its keys.
    pub token_jwks: Option<String>,
    /// The CAs to trust for the URL in `auth.token_jwks`; by default the system's.
    pub token_jwks_ca_file: Option<PathBuf>,
    /// How often the URL in `auth.token_jwks` is fetched, besides when a token names an unknown
    /// key.
    pub token_jwks_refresh_seconds: NonZeroU32,
    /// What a token's `aud` must be or contain.
    pub token_audience: Option<String>,
    /// What a token's `iss` must be.
    pub token_issuer: Option<String>,
    /// The claim that holds the role.
    pub token_role_claim: String,
    /// Slack for `exp` and `nbf`.
    pub token_clock_skew_seconds: u32,
    /// Users and their password hashes. Turns on basic authentication.
    pub htpasswd_file: Option<PathBuf>,
    /// Take a client certificate's common name for its role. Needs `tls.client_ca_file`.
    pub certificates: bool,
    /// Roles that may do [everything](security.md#who-may-do-what), as a list or with commas.
    #[serde(deserialize_with = "list")]
    pub superuser_roles: Vec<String>,
    /// Roles that may read `/metrics`.
    #[serde(deserialize_with = "list")]
    pub metrics_roles: Vec<String>,
    /// The role of a client that shows no credentials. Without it, such a client is refused.
    pub anonymous_role: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            token_secret_file: None,
            token_public_key_file: None,
            token_jwks: None,
            token_jwks_ca_file: None,
            token_jwks_refresh_seconds: NonZeroU32::new(300).expect("it is not zero"),
            token_audience: None,
            token_issuer: None,
            token_role_claim: "sub".into(),
            token_clock_skew_seconds: 0,
            htpasswd_file: None,
            certificates: false,
            superuser_roles: Vec::new(),
            metrics_roles: Vec::new(),
            anonymous_role: None,
        }
    }
}

/// Reads a setting that is a list, or one text with commas.
pub fn list<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    match serde_json::Value::deserialize(from)? {
        serde_json::Value::String(text) if !text.starts_with('[') => {
            let names = text.split(',').map(str::trim);
            Ok(names.filter(|it| !it.is_empty()).map(Into::into).collect())
        }
        list => serde_json::from_value(list).map_err(|_| {
            serde::de::Error::custom(r#"expected a list, as one,two or ["one", "two"]"#)
        }),
    }
}

impl Config {
    pub fn is_on(&self) -> bool {
        self.takes_tokens() || self.htpasswd_file.is_some() || self.certificates
    }

    pub(crate) fn takes_tokens(&self) -> bool {
        self.token_secret_file.is_some()
            || self.token_public_key_file.is_some()
            || self.token_jwks.is_some()
    }

    pub(crate) fn jwks_url(&self) -> Option<&str> {
        self.token_jwks.as_deref().filter(|it| it.contains("://"))
    }

    /// The message starts with the name of the field.
    pub fn validate(&self) -> Result<(), String> {
        const KEY: &str = "auth.token_secret_file, auth.token_public_key_file or auth.token_jwks";
        const METHOD: &str = "auth.token_secret_file, or another method of authentication";
        let usual = Self::default();
        let key = (self.takes_tokens(), KEY);
        let url = (self.jwks_url().is_some(), "a URL in auth.token_jwks");
        let is_https = self.jwks_url().is_some_and(|it| it.starts_with("https:"));
        let https = (is_https, "an https:// URL in auth.token_jwks");
        let refreshes = self.token_jwks_refresh_seconds != usual.token_jwks_refresh_seconds;
        let has_claim = self.token_role_claim != usual.token_role_claim;
        let has_skew = self.token_clock_skew_seconds > 0;
        let mut needs = vec![
            (
                "token_jwks_ca_file",
                self.token_jwks_ca_file.is_some(),
                https,
            ),
            ("token_jwks_refresh_seconds", refreshes, url),
            ("token_audience", self.token_audience.is_some(), key),
            ("token_issuer", self.token_issuer.is_some(), key),
            ("token_role_claim", has_claim, key),
            ("token_clock_skew_seconds", has_skew, key),
        ];
        for (field, roles) in [
            ("superuser_roles", self.superuser_roles.as_slice()),
            ("metrics_roles", self.metrics_roles.as_slice()),
            ("anonymous_role", self.anonymous_role.as_slice()),
        ] {
            if !roles.iter().all(|role| is_role(role)) {
                return Err(format!(
                    "{field} takes names of 1 to {ROLE_BYTES_MAX} bytes without control characters"
                ));
            }
            needs.push((field, !roles.is_empty(), (self.is_on(), METHOD)));
        }
        match (needs.iter()).find(|(_, is_set, (is_met, _))| *is_set && !is_met) {
            Some((field, _, (_, need))) => Err(format!("{field} needs {need}")),
            None => Ok(()),
        }
    }
}
