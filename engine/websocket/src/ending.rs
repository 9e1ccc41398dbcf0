//! Why a session ends, and the numbers that Pulsar gives its errors.

use std::fmt;

use tungstenite::http::StatusCode;
use tungstenite::protocol::frame::coding::CloseCode;

use crate::Refusal;

/// RFC 6455 leaves the codes from here on to applications. Clients refuse Pulsar's own, 1 to 8.
const PRIVATE_CODES: u16 = 4000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Producer = 1,
    Consumer = 2,
    Json = 3,
    Unauthenticated = 5,
    Unauthorized = 6,
    Encoding = 7,
    Other = 8,
}

#[derive(Debug)]
pub(crate) enum Ending {
    /// Nothing more can be written.
    Broken(String),
    /// With the code that the client gave.
    ByClient(Option<CloseCode>),
    ByServer(CloseCode, String),
}

impl Ending {
    pub fn by_server(code: CloseCode, reason: impl ToString) -> Self {
        Self::ByServer(code, reason.to_string())
    }

    pub fn fault(fault: Fault, reason: impl ToString) -> Self {
        Self::by_server((PRIVATE_CODES + fault as u16).into(), reason)
    }

    pub fn refused(otherwise: Fault, refusal: Refusal) -> Self {
        let fault = match refusal.status {
            StatusCode::UNAUTHORIZED => Fault::Unauthenticated,
            StatusCode::FORBIDDEN => Fault::Unauthorized,
            _ => otherwise,
        };
        Self::fault(fault, refusal.reason)
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Broken(reason) | Self::ByServer(_, reason) => f.write_str(reason),
            Self::ByClient(_) => f.write_str("The client closed the session"),
        }
    }
}
