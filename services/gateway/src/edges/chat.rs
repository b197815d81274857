//! The chat protocol, under `/agents/<name>`: one response for each stretch of a run between
//! pauses.

mod frames;
mod response;

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    body::Body,
    extract::{Path, State},
    middleware::map_request,
    response::Response,
    routing::{any, get, post},
};
pub(super) use frames::approval_requested;
use futures::TryStreamExt;
use response::{Owner, respond};
use retinue_config::Scope;
use retinue_mesh::{Update, call};
use retinue_model::{clip, wire};
use retinue_proto::{
    Code, Failure,
    api::{
        Approval, DecideApprovalRequest, GetSessionRequest, RunState, Session, StreamRunRequest,
    },
    ids,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Client, Edges, Router, bytes_of, web};
use crate::{
    api::checks,
    layers::{Guard, Refusal, body},
    shutting_down,
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Turn {
    session_id: String,
    input: String,
    user: Option<String>,
    metadata: Option<BTreeMap<String, Value>>,
    request_id: Option<String>,
    /// As the API has them in JSON.
    files: Option<Vec<Value>>,
}

/// A decision in this protocol's JSON, which A2A callers send too.
#[derive(Deserialize)]
pub(super) struct Decision {
    approved: Option<bool>,
    note: Option<String>,
    answer: Option<String>,
    args: Option<Value>,
    result: Option<Value>,
}

impl Decision {
    pub fn on(self, approval_id: &str) -> DecideApprovalRequest {
        DecideApprovalRequest {
            approval_id: approval_id.to_owned(),
            approved: self.approved,
            note: wire::or_empty(self.note),
            arguments_json: self.args.map(|args| args.to_string()),
            answer: self.answer,
            result: self.result.map(as_text),
            pending_in_session: String::new(),
        }
    }
}

/// Text as it is, and any other value as JSON.
fn as_text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        json => json.to_string(),
    }
}

pub(crate) fn routes(guard: &Guard) -> Router {
    let send = post(send).route_layer(map_request(body::json_with_files));
    let decide = post(decide).route_layer(map_request(body::json));
    let routes = Router::new()
        .route("/agents/{agent}/chat", send)
        .route("/agents/{agent}/chat/{session}", get(show))
        .route(
            "/agents/{agent}/chat/{session}/approvals/{approval}",
            decide,
        )
        .route("/agents/{agent}", any(not_found))
        .route("/agents/{agent}/{*rest}", any(not_found))
        .method_not_allowed_fallback(not_found);
    // A client's base URL is an agent's, so that is where it looks for `/health`.
    guard
        .protect(routes, refusal)
        .route("/agents/{agent}/health", any("ok"))
}

fn refusal(failure: &Failure) -> Response {
    web::refusal(
        failure,
        &json!({ "error": failure.message, "code": failure.code.name() }),
    )
}

async fn not_found() -> Refusal {
    Code::RouteNotFound
        .because("there is no such route; POST to /agents/<name>/chat")
        .into()
}

async fn parse<T: DeserializeOwned>(body: Body) -> Result<T, Failure> {
    serde_json::from_slice(&bytes_of(body).await?).map_err(|error| {
        checks::invalid(format!(
            "the body is not valid: {}",
            clip(&error.to_string(), 300)
        ))
    })
}

async fn send(
    State(edges): State<Arc<Edges>>,
    Path(agent): Path<String>,
    client: Client,
    body: Body,
) -> Result<Response, Refusal> {
    let turn: Turn = parse(body).await?;
    let session_id = checks::id("sessionId", turn.session_id)?;
    let mut metadata = BTreeMap::new();
    for (key, value) in turn.metadata.into_iter().flatten() {
        let given = Some(value).filter(|value| !value.is_null());
        metadata.insert(key, wire::or_empty(given.map(as_text)));
    }
    let files = turn
        .files
        .into_iter()
        .flatten()
        .map(retinue_proto::json::from_value);
    let files = files
        .collect::<Result<_, _>>()
        .map_err(|cause| checks::invalid(format!("`files` is not valid: {}", clip(&cause, 300))))?;
    let request = StreamRunRequest {
        agent,
        files,
        input: turn.input,
        session_id,
        user: wire::or_empty(turn.user),
        metadata,
        request_id: wire::or_empty(turn.request_id),
        ..Default::default()
    };
    detached(async move {
        let mut updates = client.api().start_and_follow(request).await?;
        let Some(Update::Event(run_start)) = updates.try_next().await? else {
            return Err(shutting_down());
        };
        let owner = Owner::new(&client, &run_start.run_id, &edges);
        Ok(respond(run_start.run_id, updates, Some(owner)))
    })
    .await
}

async fn decide(
    State(edges): State<Arc<Edges>>,
    Path((_, session_id, approval_id)): Path<(String, String, String)>,
    client: Client,
    body: Body,
) -> Result<Response, Refusal> {
    let decision: Decision = parse(body).await?;
    let pending_in_session = checks::id("sessionId", session_id)?;
    if !ids::is_valid(&approval_id) {
        return Err(Code::ApprovalNotFound
            .because("this session has no such pending approval")
            .into());
    }
    let request = DecideApprovalRequest {
        pending_in_session,
        ..decision.on(&approval_id)
    };
    detached(async move {
        let api = client.api();
        let decided = call(api.approvals().decide_approval(request)).await?;
        let approval: Approval = wire::required(decided.approval, "the approval")?;
        let updates = api.follow(&approval.run_id, decided.after_event).await?;
        let is_own_run = approval.requested_by == client.identity.caller.principal;
        let owner = is_own_run.then(|| Owner::new(&client, &approval.run_id, &edges));
        Ok(respond(approval.run_id, updates, owner))
    })
    .await
}

/// Finishes even if the client hangs up meanwhile; the unread response then cancels the run that it
/// started.
async fn detached(
    work: impl Future<Output = Result<Response, Failure>> + Send + 'static,
) -> Result<Response, Refusal> {
    let outcome = tokio::spawn(work).await;
    Ok(outcome.map_err(|error| Code::Internal.because(error.to_string()))??)
}

async fn show(
    Path((_, session_id)): Path<(String, String)>,
    client: Client,
) -> Result<Response, Refusal> {
    client.identity.require_any(&[Scope::Run])?;
    let principal = client.identity.principal();
    let request = GetSessionRequest {
        session_id,
        principal,
        include_messages: true,
    };
    let found = call(client.api().sessions().get_session(request)).await?;
    let session: Session = wire::required(found.session, "the session").map_err(Failure::from)?;
    let pending = match (session.state(), found.pending_approvals.first()) {
        (RunState::Done, _) => Value::Null,
        (RunState::Paused, Some(first)) => {
            json!({ "status": "awaiting-approval", "approvalId": first.id })
        }
        _ => json!({ "status": "running" }),
    };
    let messages: Vec<_> = found.messages.iter().map(frames::message).collect();
    let body = json!({ "sessionId": session.id, "messages": messages, "pending": pending });
    Ok(web::json_response(body.to_string()))
}
