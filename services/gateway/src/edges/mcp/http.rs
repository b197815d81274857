//! MCP's streamable HTTP. A gateway keeps no session, so any of them can take any request.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use axum::{
    body::Body,
    extract::Request,
    middleware::{from_fn, map_request},
    response::Response,
    routing::any,
};
use http::{HeaderValue, request::Parts};

use retinue_config::Issuer;
use retinue_mesh::{call, lock};
use retinue_proto::{api::ListRunsRequest, ids};
use rmcp::transport::streamable_http_server::{
    StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{Server, resource};
use crate::{
    edges::{Client, Router, bytes_of, json},
    layers::{Guard, Refusal, body, require_run_scope},
};

/// Before 2026-07-28, a client cancels by a request of its own. The session that it names is only a
/// label, which makes that request's run findable from any gateway.
const SESSION: &str = "mcp-session-id";

/// The calls that wait at this gateway, by their labels. One that started no run can be found only
/// here.
static WAITING: Mutex<BTreeMap<String, CancellationToken>> = Mutex::new(BTreeMap::new());

pub(super) struct Waiting<'a>(&'a str);

impl<'a> Waiting<'a> {
    pub fn new(label: &'a str, cancel: &CancellationToken) -> Option<Self> {
        (!label.is_empty()).then(|| {
            lock(&WAITING).insert(label.to_owned(), cancel.clone());
            Self(label)
        })
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        lock(&WAITING).remove(self.0);
    }
}

pub(crate) fn routes(guard: &Guard, issuers: &[Issuer]) -> Router {
    let checks = (map_request(require_run_scope), map_request(body::json));
    let mcp = Router::new().route("/mcp", any(handle).layer(checks));
    let mcp = guard.protect(mcp, json::refusal);
    if issuers.is_empty() {
        return mcp;
    }
    mcp.route_layer(from_fn(resource::point_at_metadata))
        .merge(resource::routes())
}

async fn handle(client: Client, parts: Parts, body: Body) -> Result<Response, Refusal> {
    let api = client.api();
    let identity = client.identity;
    let body = bytes_of(body).await?;
    // The library says what is wrong with a body that is not JSON.
    let message = serde_json::from_slice(&body).unwrap_or(Value::Null);
    let session = parts
        .headers
        .get(SESSION)
        .and_then(|value| value.to_str().ok());
    let request_id = |id: &Value| session.map(|session| format!("{session}:{id}"));
    let label = |request_id: &String| {
        format!(
            "{} {} {request_id}",
            identity.tenant(),
            identity.principal()
        )
    };

    if message["method"] == "notifications/cancelled"
        && let Some(request_id) = request_id(&message["params"]["requestId"])
    {
        lock(&WAITING)
            .get(&label(&request_id))
            .inspect(|call| call.cancel());
        let own = ListRunsRequest {
            request_id,
            principal: identity.principal(),
            ..Default::default()
        };
        for run in call(api.runs().list_runs(own)).await?.runs {
            api.cancel(&run.id).await?;
        }
    }
    let request_id = request_id(&message["id"]);
    let server = Server {
        label: request_id.as_ref().map_or(String::new(), label),
        request_id: retinue_model::wire::or_empty(request_id),
        api,
    };
    // The gateway has checked the host, the origin and the size already.
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .disable_allowed_hosts()
        .with_max_request_body_bytes(usize::MAX);
    let service = StreamableHttpService::new(
        move || Ok(server.clone()),
        Arc::new(NeverSessionManager::default()),
        config,
    );
    let mut response = service
        .handle(Request::from_parts(parts, Body::from(body)))
        .await
        .map(Body::new);
    if let Some(label) = HeaderValue::try_from(ids::new_session("mcp"))
        .ok()
        .filter(|_| message["method"] == "initialize")
    {
        response.headers_mut().insert(SESSION, label);
    }
    Ok(response)
}
