//! Where in ZooKeeper the store lies, and who may use it.

use std::path::PathBuf;

use documented::DocumentedFields;
use geminga_netproto::tls::FileError;

use crate::password;

pub(super) const DEFAULT_PATH: &str = "/geminga";

/// It is repeated in every operation of a request.
const PATH_BYTES_MAX: usize = 128;

/// The `[zookeeper]` table of the configuration.
#[derive(
    Clone, Debug, Default, PartialEq, serde::Deserialize, serde::Serialize, DocumentedFields,
)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// A name for ZooKeeper's `digest` scheme, which then [protects](zookeeper.md#a-password) the
    /// store.
    pub user: Option<String>,
    /// A file with the password of `zookeeper.user`.
    pub password_file: Option<PathBuf>,
}

impl Config {
    pub fn is_set(&self) -> bool {
        self.user.is_some() || self.password_file.is_some()
    }

    /// The message starts with the name of the field.
    pub fn validate(&self) -> Result<(), &'static str> {
        match (&self.user, &self.password_file) {
            (Some(_), None) | (None, Some(_)) => {
                Err("user and zookeeper.password_file go together")
            }
            (Some(user), _) if user.is_empty() || user.contains(':') => {
                Err("user must be a name without a colon")
            }
            _ => Ok(()),
        }
    }

    /// For the `digest` scheme. The file is read for each connection.
    pub fn credentials(&self) -> Result<Option<String>, FileError> {
        let (Some(user), Some(path)) = (&self.user, &self.password_file) else {
            return Ok(None);
        };
        let password = password::read(path, "zookeeper.password_file")?;
        Ok(Some(format!("{user}:{password}")))
    }
}

/// Whether a store may lie at `path`, which is empty or like `/apps/geminga`.
pub fn check_path(path: &str) -> Result<(), &'static str> {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    let fit = |name: &str| !matches!(name, "" | "." | "..") && name.bytes().all(plain);
    let mut names = path.split('/');
    if names.next() != Some("") || !names.clone().all(fit) || path.len() > PATH_BYTES_MAX {
        Err(
            "expected a path in ZooKeeper such as /apps/geminga, of up to 128 letters, digits, \
             dots, hyphens and underscores",
        )
    } else if names.next() == Some("zookeeper") {
        Err("expected a path outside /zookeeper, which is ZooKeeper's own")
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_absolute_and_plain() {
        for path in ["", "/a", "/apps/geminga-1.x_y", "/a/zookeeper"] {
            assert_eq!(check_path(path), Ok(()), "{path}");
        }
        let long = "/a".repeat(65);
        for path in ["/", "a", "/a/", "/a//b", "/..", "/a b", "/é", &long] {
            assert!(check_path(path).is_err(), "{path}");
        }
        assert!(check_path("/zookeeper/a").unwrap_err().contains("own"));
    }
}
