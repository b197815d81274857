//! A user and reviewer who starts runs, watches them through any gateway, decides, and sometimes
//! cancels and retries.

use std::{
    cell::RefCell,
    collections::HashSet,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use retinue_mesh::web;
use retinue_proto::ids;
use tokio::time::{sleep, timeout};

use super::{
    checker::{self, Outcome},
    cluster::Cluster,
    plan::{self, Verdict},
    records::Records,
};
use crate::support::*;

/// A silent gateway may be frozen, so another is tried.
const SILENCE: Duration = Duration::from_secs(5);
const STUCK_AFTER: Duration = Duration::from_secs(120);

pub struct Api<'a> {
    http: &'a reqwest::Client,
    cluster: &'a Cluster,
    records: &'a Records,
}

impl<'a> Api<'a> {
    pub fn new(s: &'a Scenario, cluster: &'a Cluster, records: &'a Records) -> Self {
        Self {
            http: &s.client,
            cluster,
            records,
        }
    }

    async fn open(&self, method: &str, body: &Value) -> Option<reqwest::Response> {
        let request = self.http.post(format!(
            "{}/retinue.v1.{method}",
            self.cluster.any_gateway()
        ));
        let sent = request
            .header("content-type", "application/json")
            .body(body.to_string())
            .send();
        let response = timeout(SILENCE, sent)
            .await
            .ok()
            .and_then(Result::ok)
            .filter(|response| response.status() != 503);
        if response.is_none() {
            sleep(Duration::from_millis(100)).await;
        }
        response
    }

    /// Repeats a call until it is answered, as the protocol tells clients to.
    async fn rpc(&self, method: &str, body: Value) -> Value {
        loop {
            let Some(response) = self.open(method, &body).await else {
                continue;
            };
            let status = response.status();
            let Ok(Ok(reply)) = timeout(SILENCE, response.text()).await else {
                continue;
            };
            // An approval may be withdrawn at any time.
            assert!(
                status == 200 || reply.contains("was withdrawn"),
                "{method} {body}: {reply}"
            );
            return serde_json::from_str(&reply).unwrap();
        }
    }

    /// Collects stored events until the last. A `restless` watcher keeps hanging up to resume
    /// elsewhere.
    async fn watch(
        &self,
        id: &str,
        restless: bool,
        events: &RefCell<Vec<Value>>,
        on_event: impl AsyncFn(&Value),
    ) {
        loop {
            let after = events.borrow().last().map(|event| event["number"].clone());
            let request = json!({ "runId": id, "afterEvent": after });
            let Some(response) = self.open("RunService/WatchRun", &request).await else {
                continue;
            };
            assert_eq!(response.status(), 200, "{id} is lost");
            let mut frames = web::events(response, SILENCE).take(if restless {
                fastrand::usize(1..40)
            } else {
                usize::MAX
            });
            while let Some(Ok(frame)) = frames.next().await {
                let event = serde_json::from_str::<Value>(&frame.data.unwrap_or_default())
                    .unwrap_or_default()["event"]
                    .take();
                if event["number"].is_u64() {
                    events.borrow_mut().push(event.clone());
                    on_event(&event).await;
                }
                if event["runDone"].is_object() {
                    return;
                }
            }
        }
    }

    async fn decide(&self, approval: &Value) {
        let mut arguments: Value = serde_json::from_str(text(&approval["argumentsJson"])).unwrap();
        let call @ (tool, path) = &(
            text(&approval["toolName"]).to_owned(),
            text(&arguments["path"]).to_owned(),
        );
        let mut decision = json!({ "approvalId": approval["id"], "approved": true });
        {
            let mut notes = self.records.read();
            if approval["kind"] == "APPROVAL_KIND_OUTCOME_UNKNOWN" {
                notes.unknown_outcomes += 1;
                if notes.effects.contains_key(call) && fastrand::u8(..4) > 0 {
                    decision["result"] = format!("{tool}@{path}").into();
                } else {
                    *notes.repeats_allowed.entry(call.clone()).or_default() += 1;
                }
            } else {
                notes
                    .approved_at
                    .entry(call.clone())
                    .or_insert_with(Instant::now);
                match plan::verdict(path) {
                    Verdict::Approve => {}
                    Verdict::Reject => decision["approved"] = false.into(),
                    Verdict::Edit => {
                        arguments["amount"] = plan::amount(Verdict::Edit).into();
                        decision["argumentsJson"] = arguments.to_string().into();
                    }
                }
            }
        }
        self.rpc("ApprovalService/DecideApproval", decision).await;
    }

    /// The error describes a run that never ended.
    pub async fn see_through(&self, number: u64, seed: u64) -> Result<Outcome, String> {
        let mut chance =
            fastrand::Rng::with_seed(seed ^ number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let path = format!("r{number}");
        let job = chance.choice(plan::JOBS).unwrap();
        let cancel_after =
            (chance.u8(..10) == 0).then(|| Duration::from_millis(chance.u64(..1000)));
        let session = chance.bool().then_some(&path);
        let start = json!({
            "agent": "lead",
            "input": format!("{path} {job}"),
            "requestId": path,
            "sessionId": session,
        });
        self.records
            .read()
            .starts
            .insert(path.clone(), Instant::now());
        let first = self
            .follow(("RunService/StartRun", start), &path, job, cancel_after)
            .await?;
        if !first.was_aborted() || chance.u8(..4) == 0 {
            return Ok(first);
        }
        let retry = ("RunService/RetryRun", json!({ "runId": first.id }));
        let retried = self.follow(retry, &path, job, None).await?;
        Ok(Outcome {
            earlier: Some(Box::new(first)),
            ..retried
        })
    }

    async fn follow(
        &self,
        (method, request): (&str, Value),
        path: &str,
        job: &'static str,
        cancel_after: Option<Duration>,
    ) -> Result<Outcome, String> {
        let first = RefCell::default();
        let second = RefCell::default();
        let all = async {
            let id = text(&self.rpc(method, request).await["run"]["id"]).to_owned();
            let review = async |event: &Value| {
                if event["approvalRequested"].is_object() {
                    self.decide(&event["approvalRequested"]).await;
                }
            };
            let cancel = async {
                if let Some(delay) = cancel_after {
                    sleep(delay).await;
                    self.rpc("RunService/CancelRun", json!({ "runId": id }))
                        .await;
                }
            };
            tokio::join!(
                self.watch(&id, false, &first, review),
                self.watch(&id, true, &second, async |_| ()),
                cancel
            );
            id
        };
        let id = timeout(STUCK_AFTER + 2 * super::longest_outage(), all).await;
        let mut events = first.take();
        let other = second.take();
        let id =
            id.map_err(|_| format!("{path} ({job}) is stuck after {}", json!(events.last())))?;
        let seen = vec![digest(&events), digest(&other)];
        let faults_in_events = checker::check_events(&events);
        let waits = events
            .iter()
            .filter(|event| event["waitStart"].is_object())
            .count();
        let result = events.pop().unwrap()["runDone"].take();
        self.records
            .read()
            .quote(result["text"].as_str().unwrap_or_default());
        Ok(Outcome {
            id,
            path: path.to_owned(),
            job,
            cancelled: cancel_after.is_some(),
            result,
            seen,
            faults_in_events,
            waits,
            earlier: None,
        })
    }

    /// After the last fault, the product must still hold exactly the runs and events that it
    /// showed.
    pub async fn reread(&self, outcomes: &[Outcome]) -> Vec<String> {
        let replay = |outcome: &'_ Outcome| {
            let id = outcome.id.clone();
            let seen = outcome.seen[0];
            async move {
                let events = RefCell::default();
                self.watch(&id, false, &events, async |_| ()).await;
                (digest(&events.take()) != seen)
                    .then(|| format!("{id}: its stored events have changed"))
            }
        };
        let replays = stream::iter(outcomes.iter().flat_map(Outcome::runs))
            .map(replay)
            .buffer_unordered(8);
        let mut violations: Vec<_> = replays.filter_map(std::future::ready).collect().await;
        let accepted: HashSet<_> = outcomes
            .iter()
            .flat_map(Outcome::runs)
            .map(|outcome| outcome.id.as_str())
            .collect();
        let mut request = json!({ "pageSize": 1000, "pageToken": "" });
        while request["pageToken"].is_string() {
            let mut page = self.rpc("RunService/ListRuns", request.clone()).await;
            let extra = items(&page["runs"])
                .iter()
                .filter(|run| !accepted.contains(text(&run["id"])));
            violations
                .extend(extra.map(|run| format!("{}: no client saw this run end", run["id"])));
            request["pageToken"] = page["nextPageToken"].take();
        }
        violations
    }
}

fn digest(events: &[Value]) -> u64 {
    let canonical = |event: &Value| {
        let mut event = event.clone();
        event.sort_all_objects();
        event.to_string()
    };
    ids::digest(
        0,
        events
            .iter()
            .map(canonical)
            .collect::<Vec<_>>()
            .iter()
            .map(String::as_str),
    )
}
