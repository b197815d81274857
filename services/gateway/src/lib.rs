//! The gateway: authentication and the public API, as gRPC and JSON and under the chat protocol,
//! A2A and MCP. It runs no agent.

mod a2a;
mod agents;
mod approvals;
mod auth;
mod chat;
mod checks;
mod console;
mod identity;
mod json;
pub mod mcp;
mod memory;
mod oidc;
mod progress;
mod runs;
mod sessions;
mod texts;
mod watch;
mod web;

use std::sync::Arc;

pub use auth::Authenticator;
use axum::{
    Router,
    extract::{Request, State},
    response::Response,
    routing::any,
};
use futures::{Stream, StreamExt, stream::BoxStream};
use identity::Identity;
use retinue_mesh::{Api, Approvals, Feed, Orchestrator, Store, guard};
use retinue_proto::{
    Code, Failure, PUBLIC_DESCRIPTORS,
    api::{
        agent_service_server::AgentServiceServer, approval_service_server::ApprovalServiceServer,
        identity_service_server::IdentityServiceServer, memory_service_server::MemoryServiceServer,
        run_service_server::RunServiceServer, session_service_server::SessionServiceServer,
    },
};
use tokio_util::sync::CancellationToken;
use tonic::{Status, service::Routes};
use tower::ServiceExt;

type Answer<T> = Result<tonic::Response<T>, Status>;
type Streamed<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
pub struct Gateway(Arc<Shared>);

struct Shared {
    store: Store,
    orchestrator: Orchestrator,
    approvals: Approvals,
    feed: Feed,
    closing: CancellationToken,
}

/// What the port's one handler needs.
struct Front {
    gateway: Gateway,
    authenticator: Authenticator,
    grpc: Routes,
}

impl Gateway {
    /// `closing` ends every stream and wait, and cancels no run.
    pub fn new(
        store: Store,
        orchestrator: Orchestrator,
        approvals: Approvals,
        closing: CancellationToken,
    ) -> Self {
        Self(Arc::new(Shared {
            feed: Feed::new(&store),
            store,
            orchestrator,
            approvals,
            closing,
        }))
    }

    /// Whether it can reach the store. One that cannot should be given no requests.
    pub fn is_ready(&self) -> bool {
        self.0.feed.is_connected()
    }

    /// Everything that the public port serves.
    pub async fn into_router(self, authenticator: Authenticator) -> Router {
        let services: Vec<_> = retinue_proto::json::served().collect();
        let names: Vec<_> = services.iter().map(|service| service.full_name()).collect();
        let grpc =
            retinue_mesh::with_health_and_reflection(self.services(), PUBLIC_DESCRIPTORS, &names)
                .await
                .prepare();
        Router::new().fallback_service(any(handle).with_state(Arc::new(Front {
            gateway: self,
            authenticator,
            grpc,
        })))
    }

    /// The gRPC API for a caller in this process, who is the operator.
    pub fn into_api(self) -> Api {
        api_for(self.services(), Identity::operator())
    }

    fn services(&self) -> Routes {
        Routes::new(RunServiceServer::new(self.clone()))
            .add_service(ApprovalServiceServer::new(self.clone()))
            .add_service(SessionServiceServer::new(self.clone()))
            .add_service(AgentServiceServer::new(self.clone()))
            .add_service(MemoryServiceServer::new(self.clone()))
            .add_service(IdentityServiceServer::new(self.clone()))
    }

    /// A stream that ends with an error when the gateway closes, so that its client knows to resume
    /// elsewhere.
    fn until_closing<T: Send + 'static>(
        &self,
        items: impl Stream<Item = Result<T, Failure>> + Send + 'static,
    ) -> BoxStream<'static, Result<T, Failure>> {
        let closing = self.0.closing.clone();
        let interrupted =
            futures::stream::once(
                async move { closing.is_cancelled().then(|| Err(shutting_down())) },
            );
        items
            .take_until(self.0.closing.clone().cancelled_owned())
            .chain(interrupted.filter_map(std::future::ready))
            .boxed()
    }
}

fn api_for(services: Routes, identity: Arc<Identity>) -> Api {
    Api::new(retinue_mesh::in_memory(services.map_request(
        move |mut request: http::Request<tonic::body::Body>| {
            request.extensions_mut().insert(identity.clone());
            request
        },
    )))
}

fn shutting_down() -> Failure {
    Code::Unavailable.because("this gateway is shutting down; the run goes on, so ask again")
}

async fn handle(State(front): State<Arc<Front>>, request: Request) -> Response {
    let (mut parts, body) = request.into_parts();
    let is_grpc = web::content_type(&parts.headers).starts_with("application/grpc");
    let is_chat = parts.uri.path().starts_with(chat::PREFIX);
    if is_chat && chat::is_health_check(parts.uri.path()) {
        return Response::new("ok".into());
    }
    if let Some(page) =
        console::page(parts.uri.path()).filter(|_| parts.method == http::Method::GET)
    {
        return page;
    }
    let route = a2a::Route::of(&parts.uri);
    let refusal = |failure: Failure| match &route {
        Some(route) => route.refusal(failure),
        None if is_grpc => guard::grpc_refusal(failure),
        None if is_chat => chat::refusal(&failure),
        None => json::refusal(&failure),
    };
    if is_grpc && guard::is_health_check(&parts.uri) {
        return front.call_grpc(Request::from_parts(parts, body)).await;
    }
    let identity = match front.authenticator.identify(&parts).await {
        Ok(identity) => identity,
        Err(failure) => return refusal(failure),
    };
    parts.extensions.insert(identity.clone());
    let (request, api) = (Request::from_parts(parts, body), || {
        api_for(front.grpc.clone(), identity)
    });
    // The rarer protocols are boxed, since this future lives as long as a request waits.
    let response = if let Some(route) = route.clone() {
        Box::pin(a2a::handle(
            api(),
            route,
            request,
            front.authenticator.asks_for_credentials(),
        ))
        .await
    } else if is_chat {
        Box::pin(chat::handle(&front.gateway, request)).await
    } else if is_grpc {
        Ok(front.call_grpc(request).await)
    } else if request.uri().path() == mcp::http::PATH {
        Box::pin(mcp::http::handle(api(), request)).await
    } else {
        json::handle(&front.grpc, request).await
    };
    response.unwrap_or_else(refusal)
}

impl Front {
    async fn call_grpc(&self, request: Request) -> Response {
        let Ok(response) = self.grpc.clone().oneshot(request).await;
        response.map(axum::body::Body::new)
    }
}
