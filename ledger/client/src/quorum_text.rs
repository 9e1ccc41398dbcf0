//! A quorum as people write it: ensemble, write quorum and ack quorum, such as `3/3/2`.

use std::fmt;
use std::str::FromStr;

use crate::Quorum;

impl fmt::Display for Quorum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ensemble, write, ack) = self.sizes();
        write!(f, "{ensemble}/{write}/{ack}")
    }
}

impl FromStr for Quorum {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let sizes: Vec<_> = text.split('/').map(|it| it.trim().parse().ok()).collect();
        let quorum = match sizes[..] {
            [Some(ensemble), Some(write), Some(ack)] => Self::new(ensemble, write, ack),
            _ => None,
        };
        quorum.ok_or(
            "expected ENSEMBLE/WRITE/ACK, such as 3/3/2, none above the one before it or below 1",
        )
    }
}

impl TryFrom<String> for Quorum {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Quorum> for String {
    fn from(quorum: Quorum) -> Self {
        quorum.to_string()
    }
}
