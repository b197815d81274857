//! A2A 1.0 on top of the public API, in its three bindings. A context is a session, and a task is a
//! run.

mod card;
mod handler;
mod input;
mod listing;
mod tasks;

use std::sync::Arc;

use a2a_pb::proto::a2a_service_server::A2aServiceServer;
use axum::{body::Body, extract::Request, response::Response};
use handler::Handler;
use http::{Method, header::CONTENT_TYPE};
use retinue_config::Scope;
use retinue_mesh::{Api, guard};
use retinue_proto::{Code, Failure};
use serde_json::json;
use tower::ServiceExt;

use crate::{checks, identity::Identity, web};

const GRPC_PREFIX: &str = "/lf.a2a.v1.A2AService/";

/// JSON-RPC leaves this code to servers.
const SERVER_ERROR: i32 = -32000;

#[derive(Clone)]
pub(crate) enum Route {
    Card {
        agent: String,
    },
    /// With the rest of the path: nothing for JSON-RPC, and otherwise that of HTTP+JSON.
    Http {
        agent: String,
        rest: String,
    },
    /// gRPC has one path for all agents, so a request's `tenant` field names the agent.
    Grpc,
}

impl Route {
    pub fn of(uri: &http::Uri) -> Option<Self> {
        if uri.path().starts_with(GRPC_PREFIX) {
            return Some(Self::Grpc);
        }
        let (agent, rest) = uri
            .path()
            .strip_prefix(crate::chat::PREFIX)?
            .split_once('/')?;
        match rest
            .strip_prefix("a2a")
            .filter(|rest| rest.is_empty() || rest.starts_with('/'))
        {
            Some(rest) => Some(Self::Http {
                agent: agent.to_owned(),
                rest: rest.trim_start_matches('/').to_owned(),
            }),
            None => (rest == ".well-known/agent-card.json").then(|| Self::Card {
                agent: agent.to_owned(),
            }),
        }
    }

    /// A failure that A2A has no code for, with its own HTTP or gRPC status and in the binding's
    /// own shape.
    pub fn refusal(&self, failure: Failure) -> Response {
        let mut error = crate::json::status_json(&failure);
        match self {
            Self::Grpc => guard::grpc_refusal(failure),
            Self::Http { rest, .. } if rest.is_empty() => {
                let code = if failure.code == Code::UnsupportedMediaType {
                    a2a::error_code::CONTENT_TYPE_NOT_SUPPORTED
                } else {
                    SERVER_ERROR
                };
                let error =
                    json!({ "code": code, "message": failure.message, "data": error["details"] });
                web::refusal(
                    &failure,
                    &json!({ "jsonrpc": "2.0", "id": null, "error": error }),
                )
            }
            _ => {
                error["code"] = web::status_of(&failure).as_u16().into();
                web::refusal(&failure, &json!({ "error": error }))
            }
        }
    }
}

pub(crate) async fn handle(
    api: Api,
    route: Route,
    request: Request,
    needs_credential: bool,
) -> Result<Response, Failure> {
    Identity::of(request.extensions(), &[Scope::Run])?;
    let (handler, response) = match route {
        Route::Card { agent } => {
            return card::respond(&api, agent, &request.into_parts().0, needs_credential).await;
        }
        Route::Grpc => {
            let handler = Arc::new(Handler::new(api, None));
            let Ok(response) = A2aServiceServer::new(a2a_grpc::GrpcHandler::new(handler.clone()))
                .oneshot(request)
                .await;
            (handler, response.map(Body::new))
        }
        Route::Http { agent, rest } => {
            let handler = Arc::new(Handler::new(api, Some(agent)));
            let router = match rest.is_empty() {
                true => a2a_server::jsonrpc::jsonrpc_router(handler.clone()),
                false => a2a_server::rest::rest_router(handler.clone()),
            };
            let Ok(response) = router.oneshot(rebase(request, &rest).await?).await;
            (handler, response)
        }
    };
    handler.take_refusal().map_or(Ok(response), Err)
}

/// The request as the bindings' routers expect it, under the gateway's own limits on a body.
async fn rebase(request: Request, rest: &str) -> Result<Request, Failure> {
    let (mut parts, body) = request.into_parts();
    let uri = format!("/{rest}?{}", parts.uri.query().unwrap_or_default());
    parts.uri = uri
        .parse()
        .map_err(|_| checks::invalid("the path is not valid"))?;
    let has_message = parts.method == Method::POST
        && (!rest.starts_with("tasks/") || parts.headers.contains_key(CONTENT_TYPE));
    let body = if has_message {
        web::json_body(&parts.headers, body).await?.into()
    } else {
        Body::empty()
    };
    Ok(Request::from_parts(parts, body))
}
