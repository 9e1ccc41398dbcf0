//! Values with a syntax of their own. Each error says what a good value looks like.

use std::net::IpAddr;

use geminga_netproto::host;
use geminga_shard::Io;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tracing::Level;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

impl From<LogLevel> for Level {
    fn from(level: LogLevel) -> Self {
        match level {
            LogLevel::Error => Self::ERROR,
            LogLevel::Warn => Self::WARN,
            LogLevel::Info => Self::INFO,
            LogLevel::Debug => Self::DEBUG,
            LogLevel::Trace => Self::TRACE,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IoName {
    Uring,
    Epoll,
}

impl From<IoName> for Io {
    fn from(name: IoName) -> Self {
        match name {
            IoName::Uring => Self::Uring,
            IoName::Epoll => Self::Epoll,
        }
    }
}

/// CPU numbers, each once and in the order given: `"0-3,8"`, `[0, 1]` or `2`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct CpuList(pub Vec<usize>);

impl TryFrom<Value> for CpuList {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        const FIX: &str = "expected CPU numbers and ranges, such as 0-3,8, with no CPU twice";
        let text = match value {
            Value::String(text) => text,
            other => other.to_string().replace(['[', ']'], ""),
        };
        let number = |text: &str| text.trim().parse::<u16>().map(usize::from).or(Err(FIX));
        let mut cpus = Vec::new();
        for range in text.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let range = number(first)?..=number(last)?;
            if range.is_empty() || cpus.iter().any(|cpu| range.contains(cpu)) {
                return Err(FIX);
            }
            cpus.extend(range);
        }
        Ok(Self(cpus))
    }
}

/// The IP address to listen on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct BindAddress(pub IpAddr);

impl TryFrom<String> for BindAddress {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self).or(Err(
            "expected an IP address without a port, such as 127.0.0.1, 0.0.0.0 or ::",
        ))
    }
}

/// A host name or address, in the form that goes into a URL.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Host(pub String);

impl TryFrom<String> for Host {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        (host::for_url(&text).map(Self))
            .ok_or("expected a host name or IP address, without a scheme or a port")
    }
}

/// A cluster's name, which appears in URLs and producer names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ClusterName(pub String);

impl TryFrom<String> for ClusterName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        is_name(&text)
            .then_some(Self(text))
            .ok_or("expected a name made of ASCII letters, digits, '-', '_' and '.'")
    }
}

fn is_name(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !text.is_empty() && text.chars().all(allowed)
}

/// Rewords serde's complaint about a value, which names Rust types, as what to write instead.
pub(super) fn advice(complaint: &str) -> String {
    let Some((_, expected)) = complaint.rsplit_once("expected ") else {
        return complaint.to_owned();
    };
    let expected = match expected {
        "u8" => "a whole number from 0 to 255",
        "u16" => "a whole number from 0 to 65535",
        "u32" => "a whole number from 0 to 4294967295",
        "u64" | "usize" => "a whole number, 0 or more",
        "a nonzero u32" | "a nonzero u64" | "a nonzero usize" => "a whole number, 1 or more",
        "a boolean" => "true or false",
        "a string" | "path string" => "text in quotes",
        "parsable string" | "an integer or string" | "integer overflow" => "a size such as 512MiB",
        other => other,
    };
    let quoted_by_mistake = complaint.starts_with("invalid type: string");
    let hint = if quoted_by_mistake {
        ", without quotes"
    } else {
        ""
    };
    format!("expected {expected}{hint}")
}
