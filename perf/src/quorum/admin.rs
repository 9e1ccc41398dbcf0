//! A cluster's HTTP interface, as far as the sweep needs it.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use geminga_ledger_client::Quorum;
use geminga_remote::{Http, Remote};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::Method;

/// A listing of bookies reads every ledger's record.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(300);

pub struct Admin {
    http: Http,
    pub remote: Remote,
    /// Has nothing that a shell would act on inside single quotes.
    pub url: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Roll {
    pub bookies: Vec<Bookie>,
    pub default_quorum: Quorum,
    pub under_replicated_ledgers: u64,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Bookie {
    pub id: String,
    pub address: String,
    pub rack: Option<String>,
    pub state: String,
    pub free_bytes: Option<u64>,
}

impl Roll {
    pub fn writable(&self) -> impl Iterator<Item = &Bookie> + Clone {
        self.bookies.iter().filter(|it| it.state == "writable")
    }
}

impl Admin {
    pub fn new(url: &str, remote: Remote) -> Result<Self> {
        let http = Http::new(url, &remote, ANSWER_TIME_MAX)?;
        let url = http.url().to_owned();
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "-_.:[]".contains(it);
        ensure!(
            (url.split_once("://")).is_some_and(|(_, address)| address.chars().all(is_plain)),
            "--admin-url must have the form http://HOST:PORT or https://HOST:PORT"
        );
        Ok(Self { http, remote, url })
    }

    /// The field of a lookup's answer that is as secure as this connection.
    pub fn broker_field(&self) -> &'static str {
        match self.url.starts_with("https:") {
            true => "brokerUrlTls",
            false => "brokerUrl",
        }
    }

    pub fn roll(&self) -> Result<Roll> {
        self.get("/geminga/v1/bookies")
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let body = self.ask(Method::GET, path, None)?;
        serde_json::from_str(&body).map_err(|_| self.stranger(path))
    }

    pub fn ask(&self, method: Method, path: &str, body: Option<Value>) -> Result<String> {
        let body = body.map_or(String::new(), |it| it.to_string());
        let answer = self.http.exchange(&method, path, &body)?;
        let text = String::from_utf8_lossy(answer.body());
        if answer.status().is_success() {
            return Ok(text.into());
        }
        let refusal: Value = serde_json::from_str(&text).unwrap_or_default();
        let reason = refusal["reason"]
            .as_str()
            .ok_or_else(|| self.stranger(path))?;
        bail!("{method} {path}: {}", reason.replace(char::is_control, " "))
    }

    fn stranger(&self, path: &str) -> anyhow::Error {
        anyhow!("{}{path} does not answer as a Geminga node would", self.url)
    }
}
