//! Calls as JSON, and a closed loop of them.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::{model::right_answer, ms_since};

pub struct Client {
    http: reqwest::Client,
    pub url: String,
}

pub struct Load {
    pub latencies_ms: Vec<f64>,
    pub seconds: f64,
}

impl Load {
    pub fn per_second(&self) -> f64 {
        self.latencies_ms.len() as f64 / self.seconds
    }
}

pub fn check(input: &str, answer: &str) -> Result<()> {
    ensure!(
        answer.starts_with(&right_answer(input)),
        "a wrong answer to {input:.60}: {answer:.300}"
    );
    Ok(())
}

impl Client {
    pub fn new(url: &str) -> Result<Self> {
        Ok(Self {
            http: reqwest::Client::builder()
                .no_proxy()
                .tls_certs_only([])
                .build()?,
            url: url.to_owned(),
        })
    }

    pub async fn get(&self, path: &str) -> Result<String> {
        Ok(self
            .http
            .get(format!("{}{path}", self.url))
            .send()
            .await?
            .error_for_status()?
            .text()
            .await?)
    }

    pub async fn send(&self, path: &str, body: &Value) -> Result<reqwest::Response> {
        let request = self
            .http
            .post(format!("{}{path}", self.url))
            .header("content-type", "application/json");
        Ok(request.body(body.to_string()).send().await?)
    }

    pub async fn post(&self, path: &str, body: &Value) -> Result<String> {
        let response = self.send(path, body).await?;
        if response.status().is_success() {
            Ok(response.text().await?)
        } else {
            Err(anyhow!("{path}: {}", response.text().await?))
        }
    }

    pub async fn rpc(&self, method: &str, body: Value) -> Result<Value> {
        Ok(serde_json::from_str(
            &self.post(&format!("/retinue.v1.{method}"), &body).await?,
        )?)
    }

    /// Returns the run once it is done or paused.
    pub async fn run(&self, input: &str, session: &str) -> Result<Value> {
        Ok(self
            .rpc(
                "RunService/Run",
                json!({ "agent": "lead", "input": input, "sessionId": session }),
            )
            .await?["run"]
            .take())
    }

    pub async fn finish(&self, input: &str, session: &str) -> Result<()> {
        let run = self.run(input, session).await?;
        check(
            input,
            &run["text"]
                .as_str()
                .map_or_else(|| run.to_string(), str::to_owned),
        )
    }

    /// Each of `at_once` callers starts a run when its last has ended, and makes at least one.
    pub async fn load(&self, input: &str, at_once: usize, seconds: f64) -> Result<Load> {
        let began = Instant::now();
        let caller = async |_| {
            let mut latencies = Vec::new();
            while latencies.is_empty() || began.elapsed() < Duration::from_secs_f64(seconds) {
                let sent = Instant::now();
                self.finish(input, "").await?;
                latencies.push(ms_since(sent));
            }
            anyhow::Ok(latencies)
        };
        let latencies_ms = try_join_all((0..at_once).map(caller)).await?.concat();
        Ok(Load {
            latencies_ms,
            seconds: began.elapsed().as_secs_f64(),
        })
    }
}
