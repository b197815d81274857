//! Reading responses.

use serde_json::Value;

use super::{PATIENCE, text};

/// A response that was read to its end, with its JSON or its server-sent events.
#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub body: String,
    pub json: Value,
    pub events: Vec<Value>,
}

impl Reply {
    pub async fn read(response: reqwest::Response) -> Self {
        let status = response.status().as_u16();
        let body = tokio::time::timeout(PATIENCE, response.text())
            .await
            .expect("the response ends")
            .unwrap();
        let data = body
            .split("\n\n")
            .filter_map(|frame| frame.strip_prefix("data: "));
        let events = data
            .map(|data| serde_json::from_str(data).unwrap())
            .collect();
        Self {
            status,
            json: serde_json::from_str(&body).unwrap_or_default(),
            events,
            body,
        }
    }

    /// Reads a response that is still open until `piece` has come, and returns all so far.
    pub async fn read_until(response: &mut reqwest::Response, piece: &str) -> String {
        let mut seen = String::new();
        while !seen.contains(piece) {
            let chunk = tokio::time::timeout(PATIENCE, response.chunk()).await;
            let chunk = chunk
                .ok()
                .and_then(|chunk| chunk.unwrap())
                .unwrap_or_else(|| panic!("{piece:?} is not in {seen}"));
            seen.push_str(&String::from_utf8_lossy(&chunk));
        }
        seen
    }

    pub fn of(&self, kind: &str) -> Vec<&Value> {
        self.events
            .iter()
            .filter(|event| event["type"] == kind)
            .collect()
    }

    #[track_caller]
    pub fn done(&self) -> &Value {
        self.events
            .last()
            .filter(|event| event["type"] == "run.done")
            .unwrap_or_else(|| panic!("no run.done in {}", self.body))
    }

    pub fn run_id(&self) -> &str {
        text(&self.done()["runId"])
    }

    #[track_caller]
    pub fn assert_ends(&self, reason: &str) -> &Self {
        assert_eq!(self.done()["finishReason"], reason, "{}", self.done());
        self
    }

    #[track_caller]
    pub fn assert_answers(&self, answer: &str) -> &Self {
        assert_eq!(self.assert_ends("stop").done()["text"], answer);
        self
    }

    /// The approvals that a paused response closes with, in call order.
    #[track_caller]
    pub fn pending(&self) -> Vec<Value> {
        let closing = self
            .assert_ends("awaiting-approval")
            .events
            .iter()
            .rev()
            .skip(1);
        closing
            .take_while(|event| event["type"] == "approval.requested")
            .cloned()
            .collect()
    }

    /// A refusal on either kind of route.
    #[track_caller]
    pub fn assert_refused(&self, status: u16, code: &str) -> &Self {
        let reason = self.json["code"]
            .as_str()
            .or(self.json["details"][0]["reason"].as_str());
        assert_eq!((self.status, reason), (status, Some(code)), "{}", self.body);
        self
    }
}
