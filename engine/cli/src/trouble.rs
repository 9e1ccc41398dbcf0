//! The failures that a script may want to tell apart, with their exit codes.

use geminga_netproto::client::ClientError;
use geminga_remote::HttpError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    Missing = 3,
    Conflict = 4,
    Unavailable = 5,
    Denied = 6,
}

#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
struct Failure {
    trouble: Trouble,
    reason: String,
}

impl Trouble {
    pub fn because(self, reason: String) -> anyhow::Error {
        let trouble = self;
        Failure { trouble, reason }.into()
    }

    pub fn of(error: &anyhow::Error) -> Option<Self> {
        match error.downcast_ref() {
            Some(HttpError::Unavailable(_)) => Some(Self::Unavailable),
            Some(HttpError::Denied(_)) => Some(Self::Denied),
            _ if error.downcast_ref().is_some_and(ClientError::is_denial) => Some(Self::Denied),
            _ => error.downcast_ref().map(|it: &Failure| it.trouble),
        }
    }
}

pub fn exit_code(error: &anyhow::Error) -> u8 {
    Trouble::of(error).map_or(1, |trouble| trouble as u8)
}
