//! Keeps a secret out of messages when it is given where it does not belong.
//!
//! No key takes one: each names a file. But Pulsar takes keys as `data:` URLs, and other tools take
//! passwords in URLs, so people try.

const HIDDEN: &str = "(hidden, since it may be a secret)";

/// Whether `text` is a file's contents instead of its name.
pub(super) fn is_inline(text: &str) -> bool {
    text.contains("-----BEGIN") || (text.contains("data:") && text.contains("base64,"))
}

/// `text`, if an error may quote it.
pub(super) fn quotable(text: &str) -> &str {
    let after_scheme = text.split_once("://").map(|(_, rest)| rest);
    let name = text
        .split_once('=')
        .map_or("", |(name, _)| name)
        .trim()
        .to_lowercase();
    let is_named_so = ["password", "secret", "token"]
        .iter()
        .any(|it| name.ends_with(it));
    match is_named_so || is_inline(text) || after_scheme.is_some_and(|rest| rest.contains('@')) {
        true => HIDDEN,
        false => text,
    }
}
