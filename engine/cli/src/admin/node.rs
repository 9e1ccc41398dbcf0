//! Asking a node, and what its refusals mean.

use std::time::Duration;

use anyhow::Result;
use geminga_remote::{Http, Remote};
use serde_json::Value;
use ureq::http::{Method, Response, StatusCode};

use crate::Trouble;
use crate::table::{cell, harmless};

/// A listing of bookies reads every ledger's record.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Node(Http);

impl Node {
    pub fn new(url: &str, remote: &Remote) -> Result<Self> {
        Http::new(url, remote, ANSWER_TIMEOUT).map(Self)
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.ask(Method::GET, path)
    }

    pub fn ask(&self, method: Method, path: &str) -> Result<Value> {
        self.json(self.exchange(method, path, "")?)
    }

    pub fn send(&self, method: Method, path: &str, body: &Value) -> Result<Value> {
        self.json(self.exchange(method, path, &body.to_string())?)
    }

    /// An empty answer is null.
    fn json(&self, answer: Response<Vec<u8>>) -> Result<Value> {
        match answer.body().is_empty() {
            true => Ok(Value::Null),
            false => {
                serde_json::from_slice(answer.body()).map_err(|_| self.stranger(answer.status()))
            }
        }
    }

    /// Follows redirects, and gives the answer if it is a success.
    pub fn exchange(&self, method: Method, path: &str, body: &str) -> Result<Response<Vec<u8>>> {
        let answer = self.0.exchange(&method, path, body)?;
        match answer.status().is_success() {
            true => Ok(answer),
            false => Err(self.refusal(&answer)),
        }
    }

    fn refusal(&self, answer: &Response<Vec<u8>>) -> anyhow::Error {
        let body: Value = serde_json::from_slice(answer.body()).unwrap_or_default();
        if !body["reason"].is_string() {
            return self.stranger(answer.status());
        }
        let reason = cell(&body["reason"]);
        match answer.status() {
            StatusCode::NOT_FOUND => Trouble::Missing.because(reason),
            StatusCode::CONFLICT => Trouble::Conflict.because(reason),
            StatusCode::SERVICE_UNAVAILABLE => Trouble::Unavailable.because(reason),
            _ => anyhow::Error::msg(reason),
        }
    }

    fn stranger(&self, status: StatusCode) -> anyhow::Error {
        let url = harmless(self.0.url());
        anyhow::anyhow!("{url} answered {status}, and not as a Geminga node would")
    }
}
