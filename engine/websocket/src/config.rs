//! The `[websocket]` table of the configuration.

use documented::DocumentedFields;
use serde::{Deserialize, Serialize};
use url::Url;

#[derive(Clone, Debug, Deserialize, Serialize, DocumentedFields)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Sessions that a broker serves at once. With 0 it serves none.
    pub max_sessions: usize,
    /// The sites whose pages may open sessions from a browser, such as `https://shop.example`, or
    /// `*` for all. The server's own always may.
    #[serde(deserialize_with = "geminga_auth::list")]
    pub allowed_origins: Vec<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_sessions: 4096,
            allowed_origins: Vec::new(),
        }
    }
}

impl Config {
    /// The message starts with the name of the field.
    pub fn validate(&self) -> Result<(), String> {
        let is_origin = |text: &str| Url::parse(text).is_ok_and(|url| as_sent(&url) == text);
        match (self.allowed_origins.iter()).find(|it| *it != "*" && !is_origin(it)) {
            None => Ok(()),
            Some(other) => Err(format!(
                "allowed_origins takes * or origins as browsers send them, in lower case and with \
                 no path or default port, such as https://shop.example; not {other:?}"
            )),
        }
    }

    pub fn allows(&self, origin: &[u8]) -> bool {
        (self.allowed_origins.iter()).any(|it| it == "*" || it.as_bytes() == origin)
    }
}

/// `Url::origin` knows only the web's own schemes, and apps and browser extensions have others.
fn as_sent(url: &Url) -> String {
    let (scheme, host) = (url.scheme(), url.host_str().filter(|it| !it.contains('*')));
    let port = url.port().map(|port| format!(":{port}"));
    host.map_or_else(String::new, |host| {
        format!("{scheme}://{host}{}", port.unwrap_or_default())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_that_could_never_match_is_refused() {
        let is_taken = |origin: &str| {
            let allowed_origins = vec![origin.to_owned()];
            let config = Config {
                allowed_origins,
                ..Config::default()
            };
            config.validate().is_ok()
        };
        for origin in ["*", "https://a.example", "http://[::1]:3000", "app://local"] {
            assert!(is_taken(origin), "{origin}");
        }
        for origin in [
            "a.example",
            "https://a.example/",
            "https://A.example",
            "https://a.example:443",
            "https://*.example",
            "null",
        ] {
            assert!(!is_taken(origin), "{origin}");
        }
    }
}
