//! What a client shows, on either port.

use std::net::IpAddr;

use base64::Engine;
use base64::alphabet::{Alphabet, STANDARD};
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use geminga_netproto::client::Login;
use url::form_urlencoded;

use crate::Refusal;

/// A token that lists a few hundred groups takes half of this.
pub(crate) const PROOF_BYTES_MAX: usize = 32 << 10;

pub(crate) const BASE64: GeneralPurpose = padded_or_not(&STANDARD);

pub(crate) const fn padded_or_not(alphabet: &Alphabet) -> GeneralPurpose {
    let config = GeneralPurposeConfig::new().with_encode_padding(false);
    let config = config.with_decode_padding_mode(DecodePaddingMode::Indifferent);
    GeneralPurpose::new(alphabet, config)
}

/// It is not `Debug`, so that it cannot reach a log.
#[derive(Clone)]
pub struct Proof {
    pub(crate) shown: Shown,
    pub(crate) certificate: Option<Vec<u8>>,
    pub(crate) from: Option<IpAddr>,
}

#[derive(Clone)]
pub(crate) enum Shown {
    Nothing,
    Token(Vec<u8>),
    /// `USER:PASSWORD`.
    Basic(Vec<u8>),
    Certificate,
    /// By a method that Geminga does not know.
    Other,
    Flawed(Refusal),
}

impl Proof {
    /// `certificate` is a leaf, in DER, that TLS has verified.
    pub fn from_connect(method: &str, data: &[u8], certificate: Option<&[u8]>) -> Self {
        let shown = match method {
            _ if data.len() > PROOF_BYTES_MAX => Shown::Flawed(Refusal::TooLarge),
            "" | "none" => Shown::Nothing,
            // Clients send a token's file as it is. Their OAuth2 plug-ins use this name too.
            "token" => Shown::Token(data.trim_ascii().to_vec()),
            "basic" => Shown::Basic(data.to_vec()),
            "tls" => Shown::Certificate,
            _ => Shown::Other,
        };
        Self {
            shown,
            certificate: certificate.map(<[u8]>::to_vec),
            from: None,
        }
    }

    /// Without its address a client counts as a stranger, whom others' wrong passwords can keep out.
    pub fn sent_from(self, address: IpAddr) -> Self {
        Self {
            from: Some(address),
            ..self
        }
    }

    /// `authorization` is the header of that name. It says as much as `X-Pulsar-Auth-Method-Name`,
    /// which only some clients add.
    pub fn from_http(authorization: Option<&[u8]>, certificate: Option<&[u8]>) -> Self {
        let header = authorization.unwrap_or_default().trim_ascii();
        let end = header.iter().position(u8::is_ascii_whitespace);
        let (scheme, data) = header.split_at(end.unwrap_or(header.len()));
        let by = |method, data: &[u8]| Self::from_connect(method, data, certificate);
        match &scheme.to_ascii_lowercase()[..] {
            b"" => by("none", &[]),
            b"bearer" => by("token", data),
            b"basic" => by(
                "basic",
                &BASE64.decode(data.trim_ascii()).unwrap_or_default(),
            ),
            _ => by("other", &[]),
        }
    }

    /// A browser can add no header to a WebSocket's handshake, so the query may have a `token`.
    pub fn from_websocket(
        authorization: Option<&[u8]>,
        query: Option<&str>,
        certificate: Option<&[u8]>,
    ) -> Self {
        let mut pairs = form_urlencoded::parse(query.unwrap_or_default().as_bytes());
        match (authorization, pairs.find(|(name, _)| name == "token")) {
            (None, Some((_, token))) => {
                let token = token.strip_prefix("Bearer ").unwrap_or(&token);
                Self::from_connect("token", token.as_bytes(), certificate)
            }
            _ => Self::from_http(authorization, certificate),
        }
    }

    /// What a node passes on to a broker for its client: the login, and the certificate.
    pub fn into_login(self) -> (Option<Login>, Option<Vec<u8>>) {
        let login = match &self.shown {
            Shown::Token(token) => Some(Login::token(String::from_utf8_lossy(token).into())),
            Shown::Basic(pair) => (String::from_utf8_lossy(pair).split_once(':'))
                .map(|(user, password)| Login::basic(user, password)),
            _ => None,
        };
        (login, self.certificate)
    }
}

impl Shown {
    /// For a server that lacks this method, and has no anonymous role.
    pub fn refusal(&self) -> Refusal {
        match self {
            Self::Nothing => Refusal::NoCredentials,
            Self::Token(_) => Refusal::MethodOff("tokens"),
            Self::Basic(_) => Refusal::MethodOff("passwords"),
            Self::Certificate => Refusal::MethodOff("certificates as credentials"),
            Self::Other => Refusal::MethodOff("that method of authentication"),
            Self::Flawed(refusal) => refusal.clone(),
        }
    }
}
