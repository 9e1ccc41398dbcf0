//! Authentication: from what a client shows, to the role that it acts in.
//!
//! [`Authenticator::authenticate`] never blocks, and needs no particular runtime. It checks a
//! signature in place. Password hashes, key files and a key set's URL each have a thread, which ends
//! with the authenticator.

mod certificate;
mod config;
mod password;
mod proof;
mod refusal;
mod reload;
pub mod token;

use std::sync::Arc;

pub use config::{Config, list};
pub use proof::Proof;
pub use refusal::Refusal;
pub use token::sign_hs256;

use password::Passwords;
use proof::Shown;
use reload::{Files, Generation};
use token::Tokens;

/// Kubernetes names a service account in up to 340.
pub const ROLE_BYTES_MAX: usize = 512;

/// Names the setting at fault. It never holds a secret.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct LoadError(anyhow::Error);

#[derive(Clone, Debug)]
pub struct Principal {
    pub role: Arc<str>,
    pub is_superuser: bool,
    pub reads_metrics: bool,
    pub is_anonymous: bool,
    pub expires_ms: Option<u64>,
}

/// What a proof was found to say.
struct Identity {
    role: String,
    expires_ms: Option<u64>,
}

/// Roles go into logs, messages and stats.
pub fn is_role(name: &str) -> bool {
    (1..=ROLE_BYTES_MAX).contains(&name.len()) && !name.contains(char::is_control)
}

#[derive(Clone)]
pub struct Authenticator(Arc<Methods>);

struct Methods {
    config: Config,
    tokens: Option<Tokens>,
    passwords: Option<Passwords>,
    generation: Generation,
}

impl Authenticator {
    /// Blocks. `None` if authentication is off.
    pub fn load(config: &Config) -> Result<Option<Self>, LoadError> {
        let load = || {
            let mut files = Files::default();
            let methods = Methods {
                config: config.clone(),
                tokens: Tokens::load(config, &mut files)?,
                passwords: Passwords::load(config, &mut files)?,
                generation: files.watch()?,
            };
            Ok(Self(Arc::new(methods)))
        };
        config.is_on().then(load).transpose().map_err(LoadError)
    }

    pub async fn authenticate(&self, proof: &Proof, now_ms: u64) -> Result<Principal, Refusal> {
        let Methods {
            config,
            tokens,
            passwords,
            ..
        } = &*self.0;
        let certificate = proof.certificate.as_ref().filter(|_| config.certificates);
        let identity = match (&proof.shown, tokens, passwords, certificate) {
            (Shown::Flawed(refusal), ..) => return Err(refusal.clone()),
            (Shown::Token(token), Some(tokens), ..) => tokens.check(token, now_ms).await?,
            (Shown::Basic(pair), _, Some(passwords), _) => {
                passwords.check(pair, proof.from, now_ms).await?
            }
            (Shown::Certificate | Shown::Nothing, .., Some(der)) => {
                certificate::identify(der, now_ms)?
            }
            (Shown::Certificate, ..) if config.certificates => return Err(Refusal::NoCertificate),
            // As in Pulsar, a method that the server lacks counts as none.
            (shown, ..) => {
                let role = config.anonymous_role.as_deref();
                return Ok(Principal {
                    is_anonymous: true,
                    ..self.principal(role.ok_or_else(|| shown.refusal())?, None)
                });
            }
        };
        match is_role(&identity.role) {
            true => Ok(self.principal(&identity.role, identity.expires_ms)),
            false => Err(Refusal::BadRole),
        }
    }

    fn principal(&self, role: &str, expires_ms: Option<u64>) -> Principal {
        let is_in = |roles: &[String]| roles.iter().any(|listed| listed == role);
        Principal {
            role: role.into(),
            is_superuser: is_in(&self.0.config.superuser_roles),
            reads_metrics: is_in(&self.0.config.metrics_roles),
            is_anonymous: false,
            expires_ms,
        }
    }

    /// Rises when keys or users have changed, so that connections check their proof again.
    pub fn generation(&self) -> u64 {
        self.0.generation.get()
    }
}
