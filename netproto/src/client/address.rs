//! Reads `pulsar://` and `pulsar+ssl://` URLs.

use super::ClientError;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Scheme {
    Plain,
    Tls,
}

/// Leaves out a user and password, should the URL have them.
pub(super) fn bad(url: &str, reason: &'static str) -> ClientError {
    let url = (url.rsplit_once('@')).map_or(url.to_owned(), |(_, host)| format!("...@{host}"));
    ClientError::BadUrl { url, reason }
}

/// The `host:port` that a URL names.
pub(super) fn from_url(url: &str) -> Result<(Scheme, String), ClientError> {
    let bad = |reason| bad(url, reason);
    let (scheme, usual_port, authority) = match url.split_once("://") {
        Some(("pulsar", rest)) => (Scheme::Plain, 6650u16, rest),
        Some(("pulsar+ssl", rest)) => (Scheme::Tls, 6651, rest),
        _ => {
            return Err(bad(
                "it must have the form pulsar://host:port or pulsar+ssl://host:port",
            ));
        }
    };
    let authority = authority.trim_end_matches('/');
    if authority.contains('@') {
        return Err(bad("credentials do not go in a URL"));
    }
    if authority.contains([',', ';']) {
        return Err(bad("it must name one host"));
    }
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => {
            let port = port.parse();
            (host, port.map_err(|_| bad("the port is not valid"))?)
        }
        _ => (authority, usual_port),
    };
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-._:[]%".contains(c);
    if host.is_empty() || !host.chars().all(allowed) {
        return Err(bad("the host is not valid"));
    }
    Ok((scheme, format!("{host}:{port}")))
}

#[cfg(test)]
mod tests {
    use super::from_url;

    #[test]
    fn urls_give_a_host_and_a_port() {
        for (url, address) in [
            ("pulsar://localhost:1234", "localhost:1234"),
            ("pulsar://localhost/", "localhost:6650"),
            ("pulsar+ssl://localhost", "localhost:6651"),
            ("pulsar://[::1]", "[::1]:6650"),
            ("pulsar://[::1]:7", "[::1]:7"),
        ] {
            assert_eq!(from_url(url).unwrap().1, address);
        }
    }

    #[test]
    fn a_bad_url_is_told_why() {
        for (url, reason) in [
            ("localhost:6650", "form"),
            ("http://localhost:8080", "form"),
            (
                "pulsar://ada:secret@localhost",
                "\"...@localhost\": credentials",
            ),
            ("pulsar://a:1,b:2", "one host"),
            ("pulsar://localhost:66500", "port is"),
            ("pulsar://", "host is"),
            ("pulsar://a\x1b[2J", "host is"),
        ] {
            let error = from_url(url).unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }
    }
}
