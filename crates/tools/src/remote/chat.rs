//! The chat protocol: one streamed request for each stretch of the remote run.

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::StreamExt;
use retinue_agent::{RemoteAsk, RemoteCall, RemoteEnd, RemoteReply, RemoteRequest};
use retinue_mesh::{NewFile, web};
use retinue_model::{Failure, FinishReason, Usage, clip};
use serde_json::{Value, json};

use super::{Link, answered, decision_json, failed, read_ask};

/// How far a response is read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Until {
    ItsEnd,
    /// Until the remote calls a model. Hanging up then cancels its run.
    ItWorks,
}

pub(super) async fn exchange(link: &Link<'_>, call: &RemoteCall) -> Result<RemoteReply, Failure> {
    let session = call.conversation.as_str();
    let events = match &call.request {
        RemoteRequest::Message(input) => {
            let mut body = json!({ "sessionId": session, "input": input });
            if !call.files.is_empty() {
                body["files"] = link.files_of(call).await?.iter().map(describe).collect();
            }
            post(link, &["chat"], body).await
        }
        RemoteRequest::Decision {
            remote_id,
            kind,
            decision,
        } => decide(link, session, remote_id, decision_json(*kind, decision)).await,
        RemoteRequest::Abandon { remote_id } => {
            return abandon(link, session, remote_id.clone()).await;
        }
        RemoteRequest::Follow { .. } => Err(failed("its protocol changed during the task")),
    };
    read(link, events?, Until::ItsEnd).await
}

fn describe(NewFile { file, data }: &NewFile) -> Value {
    json!({ "name": file.name, "mediaType": file.media_type, "data": BASE64_STANDARD.encode(data) })
}

/// Rejects approvals for as long as the remote only pauses for the next, and hangs up once it would
/// work again.
async fn abandon(
    link: &Link<'_>,
    session: &str,
    mut remote_id: String,
) -> Result<RemoteReply, Failure> {
    loop {
        let rejection = json!({ "approved": false, "note": "The caller has cancelled this task." });
        match read(
            link,
            decide(link, session, &remote_id, rejection).await?,
            Until::ItWorks,
        )
        .await?
        {
            RemoteReply {
                end: Ok(RemoteEnd::Paused(next)),
                ..
            } => remote_id = next.remote_id,
            reply => return Ok(reply),
        }
    }
}

async fn decide(
    link: &Link<'_>,
    session: &str,
    remote_id: &str,
    body: Value,
) -> Result<web::Events, Failure> {
    post(link, &["chat", session, "approvals", remote_id], body).await
}

async fn post(link: &Link<'_>, path: &[&str], body: Value) -> Result<web::Events, Failure> {
    let request = link.request(
        web::join(&link.remote.target.url, path.iter().copied()),
        Some(&body),
    )?;

    Ok(web::events(
        link.send(request.header("accept", "text/event-stream"))
            .await?,
        link.remote.idle_timeout,
    ))
}

async fn read(
    link: &Link<'_>,
    mut events: web::Events,
    until: Until,
) -> Result<RemoteReply, Failure> {
    let mut ask = None;
    let mut error = None;
    while let Some(event) = events.next().await {
        let event = event.map_err(failed)?;
        let data = retinue_model::wire::or_empty(event.data);
        match event.event.as_deref() {
            Some("done") => break,
            None | Some("message" | "error") if !data.trim().is_empty() => {}
            _ => continue,
        }
        let event = link.parse(data)?;
        match event["type"].as_str() {
            Some("approval.requested") => ask = Some(read_ask(&event)),
            Some("step.start") if until == Until::ItWorks => break,
            _ if !event["subagent"].is_null() => {}
            Some("error") => error = event["error"]["message"].as_str().map(str::to_owned),
            Some("run.done") => {
                web::finish_reading(events);
                return Ok(RemoteReply {
                    end: read_end(&event, ask.flatten(), error),
                    usage: read_usage(&event["usage"]),
                    handle: None,
                });
            }
            _ => {}
        }
    }
    Err(failed(error.unwrap_or_else(|| {
        "the stream ended before the remote run did".to_owned()
    })))
}

fn read_end(
    done: &Value,
    ask: Option<RemoteAsk>,
    error: Option<String>,
) -> Result<RemoteEnd, Failure> {
    let reason = match done["finishReason"].as_str().unwrap_or("unknown") {
        "stop" => FinishReason::Stop,
        "length" => FinishReason::Length,
        "awaiting-approval" => {
            return ask
                .map(RemoteEnd::Paused)
                .ok_or_else(|| failed("the remote run paused without a usable approval"));
        }
        reason => {
            let detail = error
                .map(|message| format!(": {message}"))
                .unwrap_or_default();
            return Err(failed(format!(
                "the remote run ended with finish reason '{}'{detail}",
                clip(reason, 40)
            )));
        }
    };
    answered(
        reason,
        done["text"].as_str().unwrap_or("").to_owned(),
        done.get("object"),
        Vec::new(),
    )
}

fn read_usage(usage: &Value) -> Option<Usage> {
    let count = |key: &str| u32::try_from(usage[key].as_u64()?).ok();
    usage.is_object().then(|| Usage {
        input_tokens: usage["inputTokens"].as_u64(),
        output_tokens: usage["outputTokens"].as_u64(),
        model_calls: count("modelCalls").unwrap_or(0),
        estimated_calls: count("estimatedCalls").unwrap_or(0),
        cost_usd: usage["costUsd"].as_f64().filter(|cost| *cost >= 0.0),
        ..Usage::UNKNOWN
    })
}
