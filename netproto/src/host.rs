//! The host in a `host:port` or a URL.

use std::net::Ipv6Addr;

/// The name or IP address in `host:port`, without the brackets of an IPv6 address.
pub fn of(address: &str) -> &str {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
    host.trim_matches(['[', ']'])
}

/// `text` as it goes into a URL, if it is a host name or an IP address and nothing more.
pub fn for_url(text: &str) -> Option<String> {
    if let Ok(address) = text.trim_matches(['[', ']']).parse::<Ipv6Addr>() {
        return Some(format!("[{address}]"));
    }
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    (!text.is_empty() && text.chars().all(allowed)).then(|| text.to_owned())
}
