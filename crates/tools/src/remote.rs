//! Sub-agents that another deployment runs, over the chat protocol.

use std::time::Duration;

use futures::StreamExt;
use reqwest::StatusCode;
use retinue_agent::{RemoteAsk, RemoteCall, RemoteEnd, RemoteReply, RemoteRequest, clip};
use retinue_config::{RemoteAgent, Secret};
use retinue_mesh::web;
use retinue_proto::{
    Code, Failure,
    api::{ApprovalKind, FinishReason, Question, Usage},
};
use secrecy::SecretString;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{MAX_OUTPUT_BYTES, Site};

/// A cancellation waits this long for a paused remote to hear of it.
const ABANDON_PATIENCE: Duration = Duration::from_secs(3);

/// Sends one request and reads its stream to the remote run's end or pause. Dropping the future aborts it.
pub async fn call(call: &RemoteCall, site: &Site) -> RemoteReply {
    let Some(remote) = call.agent.remote() else { return unanswered(failed("the agent is not remote")) };
    if let RemoteRequest::Abandon { remote_id } = &call.request {
        timeout(ABANDON_PATIENCE, abandon(remote, &call.session, remote_id.clone(), site)).await.ok();
        return unanswered(failed("the task was cancelled"));
    }
    let exchange = async { read(send(remote, &call.session, &call.request, site).await?, false).await };
    let exchanged = timeout(remote.timeout, exchange).await;
    exchanged
        .unwrap_or_else(|_| Err(failed(format!("no answer within {:?}", remote.timeout))))
        .unwrap_or_else(unanswered)
}

fn unanswered(failure: Failure) -> RemoteReply {
    RemoteReply { end: Err(failure), usage: None }
}

fn failed(cause: impl AsRef<str>) -> Failure {
    Code::RemoteRequestFailed.because(clip(cause.as_ref(), 1000))
}

/// Rejects approvals for as long as the remote only pauses for the next, and hangs up once it would work again.
async fn abandon(remote: &RemoteAgent, session: &str, mut remote_id: String, site: &Site) -> Result<(), Failure> {
    loop {
        match read(send(remote, session, &RemoteRequest::Abandon { remote_id }, site).await?, true).await?.end? {
            RemoteEnd::Paused(next) => remote_id = next.remote_id,
            RemoteEnd::Answered { .. } => return Ok(()),
        }
    }
}

/// The response's events, with the token that must not be among them.
type Stream = (web::Events, Option<SecretString>);

async fn send(remote: &RemoteAgent, session: &str, request: &RemoteRequest, site: &Site) -> Result<Stream, Failure> {
    let target = &remote.target;
    let token = target
        .token
        .as_ref()
        .map(Secret::reveal)
        .transpose()
        .map_err(|cause| Code::RemoteUnauthorized.because(cause))?;
    let (path, body) = match request {
        RemoteRequest::Abandon { remote_id } => (
            vec!["chat", session, "approvals", remote_id],
            json!({ "approved": false, "note": "The caller has cancelled this task." }),
        ),
        RemoteRequest::Message(input) => (vec!["chat"], json!({ "sessionId": session, "input": input })),
        RemoteRequest::Decision { remote_id, kind, decision } => {
            let mut body = match (kind, &decision.result) {
                (ApprovalKind::Question, Some(answer)) => json!({ "answer": answer }),
                (_, Some(result)) => json!({ "approved": true, "result": result }),
                (_, None) => json!({ "approved": decision.approved }),
            };
            if !decision.note.is_empty() {
                body["note"] = decision.note.as_str().into();
            }
            (vec!["chat", session, "approvals", remote_id], body)
        }
    };
    let request = web::post(web::join(&target.url, path), &target.headers, token.as_ref()).map_err(failed)?;
    let request = site.with_trace(request).header("accept", "text/event-stream").body(body.to_string());
    let response = timeout(remote.idle_timeout, request.send())
        .await
        .map_err(|_| failed(format!("no response within {:?}", remote.idle_timeout)))?
        .map_err(|error| failed(web::unanswered(&target.url, error)))?;
    match response.status() {
        StatusCode::UNAUTHORIZED => {
            Err(Code::RemoteUnauthorized.because("the remote agent refused the token (HTTP 401)"))
        }
        status if status.is_success() => Ok((web::events(response, remote.idle_timeout), token)),
        status => Err(failed(format!("HTTP {}: {}", status.as_u16(), web::error_text(response, token.as_ref()).await))),
    }
}

async fn read((mut events, token): Stream, until_it_works: bool) -> Result<RemoteReply, Failure> {
    let (mut ask, mut error) = (None, None);
    while let Some(event) = events.next().await {
        let event = event.map_err(failed)?;
        let data = event.data.unwrap_or_default();
        match event.event.as_deref() {
            Some("done") => break,
            None | Some("message" | "error") if !data.trim().is_empty() => {}
            _ => continue,
        }
        let event: Value = serde_json::from_str(&web::redact(data, token.as_ref()))
            .map_err(|_| failed("the stream holds an event that is not JSON"))?;
        match event["type"].as_str() {
            Some("approval.requested") => ask = Some(read_ask(&event)),
            Some("step.start") if until_it_works => break,
            _ if !event["subagent"].is_null() => {}
            Some("error") => error = event["error"]["message"].as_str().map(str::to_owned),
            Some("run.done") => {
                web::finish_reading(events);
                return Ok(RemoteReply {
                    end: read_end(&event, ask.flatten(), error),
                    usage: read_usage(&event["usage"]),
                });
            }
            _ => {}
        }
    }
    Err(failed(error.unwrap_or_else(|| "the stream ended before the remote run did".to_owned())))
}

fn read_end(done: &Value, ask: Option<RemoteAsk>, error: Option<String>) -> Result<RemoteEnd, Failure> {
    let reason = match done["finishReason"].as_str().unwrap_or("unknown") {
        "stop" => FinishReason::Stop,
        "length" => FinishReason::Length,
        "awaiting-approval" => {
            return ask.map(RemoteEnd::Paused).ok_or_else(|| failed("the remote run paused without a usable approval"));
        }
        reason => {
            let detail = error.map(|message| format!(": {message}")).unwrap_or_default();
            return Err(failed(format!("the remote run ended with finish reason '{}'{detail}", clip(reason, 40))));
        }
    };
    let text = done["text"].as_str().unwrap_or_default().to_owned();
    let object_json = Some(&done["object"]).filter(|object| !object.is_null()).map(Value::to_string);
    if text.len().max(object_json.as_ref().map_or(0, String::len)) > MAX_OUTPUT_BYTES {
        return Err(failed(format!("the answer is over the limit of {MAX_OUTPUT_BYTES} bytes")));
    }
    Ok(RemoteEnd::Answered { reason, text, object_json })
}

fn read_ask(event: &Value) -> Option<RemoteAsk> {
    let texts = |list: &Value| {
        list.as_array().into_iter().flatten().filter_map(Value::as_str).map(str::to_owned).collect::<Vec<_>>()
    };
    let kinds = [ApprovalKind::Question, ApprovalKind::Caller, ApprovalKind::OutcomeUnknown];
    let kind = kinds.into_iter().find(|kind| event["kind"] == kind.word()).unwrap_or(ApprovalKind::Tool);
    let question = (kind == ApprovalKind::Question).then(|| Question {
        text: event["question"]["text"].as_str().unwrap_or_default().to_owned(),
        options: texts(&event["question"]["options"]),
        allow_free_text: event["question"]["allowFreeText"] != false,
    });
    // The id becomes a segment of a URL, where dots alone would climb out of the path.
    let remote_id = event["approvalId"].as_str().filter(|id| !id.trim_matches('.').is_empty() && id.len() <= 512)?;
    (event.to_string().len() <= MAX_OUTPUT_BYTES).then(|| RemoteAsk {
        remote_id: remote_id.to_owned(),
        kind,
        tool_name: event["toolName"].as_str().unwrap_or_default().to_owned(),
        arguments_json: if event["args"].is_null() { "{}".to_owned() } else { event["args"].to_string() },
        question,
        subagent_path: texts(&event["subagentPath"]),
    })
}

fn read_usage(usage: &Value) -> Option<Usage> {
    usage.is_object().then(|| Usage {
        input_tokens: usage["inputTokens"].as_u64(),
        output_tokens: usage["outputTokens"].as_u64(),
        model_calls: usage["modelCalls"].as_u64().and_then(|calls| calls.try_into().ok()).unwrap_or_default(),
        ..Usage::default()
    })
}
