//! The gateway: authentication and the public API, as gRPC, as JSON and as the chat protocol. It runs no agent.

mod agents;
mod approvals;
mod auth;
mod chat;
mod checks;
mod json;
mod oidc;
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
use retinue_mesh::{Approvals, Channel, Feed, Orchestrator, Store, guard};
use retinue_proto::{
    Code, Failure, PUBLIC_DESCRIPTORS,
    api::{
        agent_service_server::AgentServiceServer, approval_service_server::ApprovalServiceServer,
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
    pub fn new(store: Store, orchestrator: Orchestrator, approvals: Approvals, closing: CancellationToken) -> Self {
        Self(Arc::new(Shared { feed: Feed::new(&store), store, orchestrator, approvals, closing }))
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
            retinue_mesh::with_health_and_reflection(self.services(), PUBLIC_DESCRIPTORS, &names).await.prepare();
        Router::new().fallback_service(any(handle).with_state(Arc::new(Front { gateway: self, authenticator, grpc })))
    }

    /// The gRPC API for a caller in this process, who is the operator.
    pub fn into_channel(self) -> Channel {
        retinue_mesh::in_memory(self.services().map_request(|mut request: http::Request<tonic::body::Body>| {
            request.extensions_mut().insert(auth::Identity::operator());
            request
        }))
    }

    fn services(&self) -> Routes {
        Routes::new(RunServiceServer::new(self.clone()))
            .add_service(ApprovalServiceServer::new(self.clone()))
            .add_service(SessionServiceServer::new(self.clone()))
            .add_service(AgentServiceServer::new(self.clone()))
    }

    /// A stream that ends with an error when the gateway closes, so that its client knows to resume elsewhere.
    fn until_closing<T: Send + 'static>(
        &self,
        items: impl Stream<Item = Result<T, Failure>> + Send + 'static,
    ) -> BoxStream<'static, Result<T, Failure>> {
        let closing = self.0.closing.clone();
        let interrupted = futures::stream::once(async move { closing.is_cancelled().then(|| Err(shutting_down())) });
        items
            .take_until(self.0.closing.clone().cancelled_owned())
            .chain(interrupted.filter_map(std::future::ready))
            .boxed()
    }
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
    if !(is_grpc && guard::is_health_check(&parts.uri)) {
        match front.authenticator.identify(&parts.uri, &parts.headers).await {
            Ok(identity) => drop(parts.extensions.insert(identity)),
            Err(failure) if is_grpc => return guard::grpc_refusal(failure),
            Err(failure) if is_chat => return chat::refusal(&failure),
            Err(failure) => return json::refusal(&failure),
        }
    }
    let request = Request::from_parts(parts, body);
    if is_chat {
        chat::handle(&front.gateway, request).await.unwrap_or_else(|failure| chat::refusal(&failure))
    } else if is_grpc {
        let Ok(response) = front.grpc.clone().oneshot(request).await;
        response.map(axum::body::Body::new)
    } else {
        json::handle(&front.grpc, request).await.unwrap_or_else(|failure| json::refusal(&failure))
    }
}
