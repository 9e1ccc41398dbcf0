//! What a client shows to say who it is.

use std::fmt;
use std::sync::Arc;

use super::ClientError;
use crate::pulsar::proto::AuthData;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Token,
    Basic,
    Certificate,
}

impl Method {
    /// As Pulsar calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Token => "token",
            Self::Basic => "basic",
            Self::Certificate => "tls",
        }
    }
}

#[derive(Clone)]
pub struct Login {
    method: Method,
    data: Arc<dyn Fn() -> Result<String, String> + Send + Sync>,
}

impl Login {
    pub fn token(token: String) -> Self {
        Self::fixed(Method::Token, token)
    }

    /// `source` is asked for each connection, and whenever a broker wants a fresh token. It runs on
    /// the client's shard, so it must be quick.
    pub fn token_from(source: impl Fn() -> Result<String, String> + Send + Sync + 'static) -> Self {
        Self {
            method: Method::Token,
            data: Arc::new(source),
        }
    }

    pub fn basic(user: &str, password: &str) -> Self {
        Self::fixed(Method::Basic, format!("{user}:{password}"))
    }

    /// The one in [`ClientConfig::tls`](super::ClientConfig::tls).
    pub fn certificate() -> Self {
        Self::fixed(Method::Certificate, String::new())
    }

    fn fixed(method: Method, data: String) -> Self {
        let data = Arc::new(move || Ok(data.clone()));
        Self { method, data }
    }

    pub fn method(&self) -> Method {
        self.method
    }

    /// The token, or `USER:PASSWORD`.
    pub fn data(&self) -> Result<String, String> {
        (self.data)()
    }

    pub(super) fn auth_data(&self) -> Result<AuthData, ClientError> {
        Ok(AuthData {
            auth_method_name: Some(self.method.name().into()),
            auth_data: Some(self.data().map_err(ClientError::NoCredentials)?.into()),
        })
    }
}

/// Leaves the secret out.
impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.method.fmt(f)
    }
}
