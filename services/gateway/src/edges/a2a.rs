//! A2A 1.0 on top of the public API, in its three bindings. A context is a session, and a task is a
//! run.

mod card;
mod handler;
mod input;
mod listing;
mod tasks;

use std::sync::Arc;

use a2a_pb::proto::a2a_service_server::A2aServiceServer;
use axum::{
    body::Body,
    extract::{Path, Request},
    middleware::map_request,
    response::Response,
    routing::any,
};
use handler::Handler;
use retinue_mesh::guard::grpc_refusal;
use retinue_proto::{Code, Failure};
use serde::Deserialize;
use serde_json::json;
use tonic::codec::CompressionEncoding::Gzip;
use tower::ServiceExt;

use super::{Client, Router, json::status_json, web};
use crate::{
    api::checks,
    layers::{Guard, Refusal, body, require_run_scope},
};

/// JSON-RPC leaves this code to servers.
const SERVER_ERROR: i32 = -32000;

#[derive(Deserialize)]
struct AgentPath {
    agent: String,
}

pub(crate) fn http_routes(guard: &Guard) -> Router {
    let json_rpc = Router::new()
        .route("/agents/{agent}/a2a", any(json_rpc))
        .layer((
            map_request(require_run_scope),
            map_request(body::json_with_files),
        ));
    let rest = Router::new()
        .route(
            "/agents/{agent}/a2a/{*rest}",
            any(rest).layer(map_request(body::json_with_files)),
        )
        .route(
            "/agents/{agent}/a2a/tasks/{*rest}",
            any(rest).layer(map_request(body::optional_json)),
        )
        .route(
            "/agents/{agent}/.well-known/agent-card.json",
            any(card::respond),
        )
        .layer(map_request(require_run_scope));
    guard
        .protect(json_rpc, json_rpc_refusal)
        .merge(guard.protect(rest, rest_refusal))
}

/// gRPC has one path for all agents, so a request's `tenant` field names the agent.
pub(crate) fn grpc_routes(guard: &Guard) -> Router {
    let routes = Router::new()
        .route("/lf.a2a.v1.A2AService/{method}", any(grpc))
        .layer(map_request(require_run_scope));
    guard.protect(routes, grpc_refusal)
}

async fn grpc(client: Client, request: Request) -> Result<Response, Refusal> {
    let handler = Arc::new(Handler::new(client.api(), None));
    let service = A2aServiceServer::new(a2a_grpc::GrpcHandler::new(handler.clone()))
        .accept_compressed(Gzip)
        .send_compressed(Gzip);
    let Ok(response) = service.oneshot(request).await;
    handler.check_refusal()?;
    Ok(response.map(Body::new))
}

async fn json_rpc(
    Path(path): Path<AgentPath>,
    client: Client,
    request: Request,
) -> Result<Response, Refusal> {
    serve(a2a_server::jsonrpc::jsonrpc_router, path, &client, request).await
}

async fn rest(
    Path(path): Path<AgentPath>,
    client: Client,
    request: Request,
) -> Result<Response, Refusal> {
    serve(a2a_server::rest::rest_router, path, &client, request).await
}

async fn serve(
    binding: fn(Arc<Handler>) -> axum::Router,
    AgentPath { agent }: AgentPath,
    client: &Client,
    request: Request,
) -> Result<Response, Refusal> {
    let handler = Arc::new(Handler::new(client.api(), Some(agent)));
    let Ok(response) = binding(handler.clone()).oneshot(rebase(request)?).await;
    handler.check_refusal()?;
    Ok(response)
}

/// The request as a binding's router expects it: without `/agents/<name>/a2a`, and without the
/// extension in which our own router left the path's parameters.
fn rebase(request: Request) -> Result<Request, Failure> {
    let (mut parts, body) = request.into_parts();
    let rest = parts.uri.path().splitn(5, '/').nth(4).unwrap_or("");
    let uri = format!("/{rest}?{}", parts.uri.query().unwrap_or(""));
    parts.uri = uri
        .parse()
        .map_err(|_| checks::invalid("the path is not valid"))?;
    parts.extensions.clear();
    Ok(Request::from_parts(parts, body))
}

/// A failure that A2A has no code for keeps its own HTTP status.
fn json_rpc_refusal(failure: &Failure) -> Response {
    let code = match failure.code {
        Code::UnsupportedMediaType => a2a::error_code::CONTENT_TYPE_NOT_SUPPORTED,
        _ => SERVER_ERROR,
    };
    let data = &status_json(failure)["details"];
    let error = json!({ "code": code, "message": failure.message, "data": data });
    web::refusal(
        failure,
        &json!({ "jsonrpc": "2.0", "id": null, "error": error }),
    )
}

fn rest_refusal(failure: &Failure) -> Response {
    let mut error = status_json(failure);
    error["code"] = web::status_of(failure).as_u16().into();
    web::refusal(failure, &json!({ "error": error }))
}
