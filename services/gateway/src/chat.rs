//! The chat protocol, under `/agents/<name>`: one response for each stretch of a run between
//! pauses.

mod frames;
mod response;

use axum::{extract::Request, response::Response};
pub(crate) use frames::approval_requested;
use http::{Method, request::Parts};
use response::{Ownership, respond};
use retinue_config::Scope;
use retinue_proto::{
    Code, Failure,
    api::{DecideApprovalRequest, RunState, StartRunRequest},
    ids,
    mesh::Subject,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{Gateway, checks, identity::Identity, runs, web};

pub(crate) const PREFIX: &str = "/agents/";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Turn {
    session_id: String,
    input: String,
}

#[derive(Deserialize)]
pub(crate) struct Verdict {
    approved: Option<bool>,
    note: Option<String>,
    answer: Option<String>,
    args: Option<Value>,
    result: Option<Value>,
}

impl Verdict {
    pub fn on(self, approval_id: &str) -> DecideApprovalRequest {
        DecideApprovalRequest {
            approval_id: approval_id.to_owned(),
            approved: self.approved,
            note: self.note.unwrap_or_default(),
            arguments_json: self.args.map(|args| args.to_string()),
            answer: self.answer,
            result: self.result.map(|result| {
                result
                    .as_str()
                    .map_or_else(|| result.to_string(), str::to_owned)
            }),
        }
    }
}

fn segments(path: &str) -> Vec<&str> {
    path.strip_prefix(PREFIX)
        .unwrap_or_default()
        .trim_end_matches('/')
        .split('/')
        .collect()
}

/// A client's base URL is an agent's, so that is where it looks for `/health`.
pub(crate) fn is_health_check(path: &str) -> bool {
    matches!(segments(path)[..], [_, "health"])
}

pub(crate) fn refusal(failure: &Failure) -> Response {
    web::refusal(
        failure,
        &json!({ "error": failure.message, "code": failure.code.name() }),
    )
}

pub(crate) async fn handle(gateway: &Gateway, request: Request) -> Result<Response, Failure> {
    let (parts, body) = request.into_parts();
    match (&parts.method, &segments(parts.uri.path())[..]) {
        (&Method::POST, [agent, "chat"]) => {
            send(gateway, &parts, agent, parse(&parts, body).await?).await
        }
        (&Method::POST, [_, "chat", session_id, "approvals", approval_id]) => {
            decide(
                gateway,
                &parts,
                session_id,
                approval_id,
                parse(&parts, body).await?,
            )
            .await
        }
        (&Method::GET, [_, "chat", session_id]) => show(gateway, &parts, session_id).await,
        _ => {
            Err(Code::RouteNotFound.because("there is no such route; POST to /agents/<name>/chat"))
        }
    }
}

async fn parse<T: DeserializeOwned>(parts: &Parts, body: axum::body::Body) -> Result<T, Failure> {
    let invalid = |error: serde_json::Error| {
        checks::invalid(format!(
            "the body is not valid: {}",
            retinue_model::clip(&error.to_string(), 300)
        ))
    };
    serde_json::from_slice(&web::json_body(&parts.headers, body).await?).map_err(invalid)
}

async fn send(
    gateway: &Gateway,
    parts: &Parts,
    agent: &str,
    turn: Turn,
) -> Result<Response, Failure> {
    let session_id = checks::id("sessionId", turn.session_id)?;
    let start = StartRunRequest {
        agent: agent.to_owned(),
        input: turn.input,
        session_id,
        ..StartRunRequest::default()
    };
    let identity = Identity::of(&parts.extensions, &[Scope::Run])?;
    let launch = runs::admit(&identity, &parts.headers, start)?;
    let gateway = gateway.clone();
    detached(async move {
        let launched = gateway.launch(launch, Subject::Events).await?;
        let ownership = Ownership::new(&gateway, identity, &launched.run.id);
        Ok(respond(ownership, gateway.watch_launched(launched), false))
    })
    .await
}

async fn decide(
    gateway: &Gateway,
    parts: &Parts,
    session_id: &str,
    approval_id: &str,
    verdict: Verdict,
) -> Result<Response, Failure> {
    let identity = Identity::of(&parts.extensions, &[Scope::Approve, Scope::Run])?;
    let session_id = checks::id("sessionId", session_id.to_owned())?;
    if !ids::is_valid(approval_id) {
        return Err(Code::ApprovalNotFound.because("this session has no such pending approval"));
    }
    let decision = verdict.on(approval_id);
    let gateway = gateway.clone();
    detached(async move {
        let decided = gateway.review(&identity, decision, session_id).await?;
        let run_id = decided.approval.unwrap_or_default().run_id;
        let events = gateway
            .watch(identity.reader(), run_id.clone(), decided.after_event)
            .await?;
        Ok(respond(
            Ownership::new(&gateway, identity, &run_id),
            events,
            true,
        ))
    })
    .await
}

/// Finishes even if the client hangs up meanwhile; the unread response then cancels the run that it
/// started.
async fn detached(
    work: impl Future<Output = Result<Response, Failure>> + Send + 'static,
) -> Result<Response, Failure> {
    tokio::spawn(work)
        .await
        .map_err(|error| Code::Internal.because(error.to_string()))?
}

async fn show(gateway: &Gateway, parts: &Parts, session_id: &str) -> Result<Response, Failure> {
    let identity = Identity::of(&parts.extensions, &[Scope::Run])?;
    let (conversation, current) = gateway
        .open_session(&identity, identity.principal(), session_id.to_owned())
        .await?;
    let run = current.run.unwrap_or_default();
    let pending = match (run.state(), run.pending_approvals.first()) {
        (RunState::Done, _) => Value::Null,
        (RunState::Paused, Some(first)) => {
            json!({ "status": "awaiting-approval", "approvalId": first.id })
        }
        _ => json!({ "status": "running" }),
    };
    let messages: Vec<_> = conversation
        .messages()
        .iter()
        .map(frames::message)
        .collect();
    Ok(web::json_response(
        json!({ "sessionId": session_id, "messages": messages, "pending": pending }).to_string(),
    ))
}
