//! A cluster's HTTP interface, as far as the sweep needs it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use geminga_ledger_client::Quorum;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::{Method, Request, StatusCode, header};

const CONNECT_TIME_MAX: Duration = Duration::from_secs(5);

/// A listing of bookies reads every ledger's record.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(300);

const REDIRECTS_MAX: usize = 10;

pub struct Admin {
    agent: ureq::Agent,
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
    pub fn new(url: &str) -> Result<Self> {
        let url = url.trim().trim_end_matches('/');
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "-_.:[]".contains(it);
        let address = url.strip_prefix("http://").filter(|it| !it.is_empty());
        ensure!(
            address.is_some_and(|it| it.chars().all(is_plain)),
            "--admin-url must have the form http://HOST:PORT"
        );
        let config = ureq::Agent::config_builder()
            .proxy(None)
            // ureq would not repeat a request that has a body.
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_global(Some(ANSWER_TIME_MAX))
            .timeout_connect(Some(CONNECT_TIME_MAX));
        Ok(Self {
            agent: config.build().new_agent(),
            url: url.to_owned(),
        })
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
        let mut url = format!("{}{path}", self.url);
        for _ in 0..REDIRECTS_MAX {
            let request = Request::builder().method(&method).uri(&url);
            let request = request.header(header::CONTENT_TYPE, "application/json");
            let answer = self.agent.run(request.body(body.as_str())?);
            let mut answer = answer.with_context(|| format!("no answer from {url:?}"))?;
            let text = answer.body_mut().read_to_string()?;
            match (answer.status(), answer.headers().get(header::LOCATION)) {
                (status, _) if status.is_success() => return Ok(text),
                (StatusCode::TEMPORARY_REDIRECT, Some(place)) => url = place.to_str()?.to_owned(),
                _ => {
                    let refusal: Value = serde_json::from_str(&text).unwrap_or_default();
                    let reason = refusal["reason"].as_str();
                    let reason = reason.ok_or_else(|| self.stranger(path))?;
                    bail!("{method} {path}: {}", reason.replace(char::is_control, " "));
                }
            }
        }
        bail!("{method} {path} was redirected {REDIRECTS_MAX} times")
    }

    fn stranger(&self, path: &str) -> anyhow::Error {
        anyhow!("{}{path} does not answer as a Geminga node would", self.url)
    }
}
