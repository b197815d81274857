//! Everything that the public port serves.

use std::sync::Arc;

use axum::{Router, extract::Request};
use http::{HeaderMap, Uri};
use retinue_mesh::guard;
use retinue_proto::PUBLIC_DESCRIPTORS;
use tower::ServiceExt;

use crate::{
    Authenticator, Gateway,
    edges::{Edges, a2a, chat, console, files, json, mcp, web},
    layers::Guard,
};

impl Gateway {
    /// The routes of the public port.
    pub fn into_router(self, authenticator: Authenticator) -> Router {
        let edges = Arc::new(Edges {
            services: self.services(),
            closing: self.0.closing.clone(),
            asks_for_credentials: authenticator.asks_for_credentials(),
            issuers: authenticator.issuers(),
        });
        let guard = Guard::new(authenticator);
        let grpc = self.grpc_routes(&guard).merge(a2a::grpc_routes(&guard));
        let http = Router::new()
            .merge(console::routes())
            .merge(chat::routes(&guard))
            .merge(files::routes(&guard))
            .merge(a2a::http_routes(&guard))
            .merge(mcp::http::routes(&guard, &edges.issuers))
            .merge(json::routes(&guard));
        let grpc = grpc.with_state(edges.clone());
        let http = http.with_state(edges);
        // An RPC has one path as gRPC and as JSON.
        Router::new().fallback_service(tower::service_fn(move |mut request: Request| {
            trim_agent_path(request.uri_mut());
            answer_in_kind(request.headers_mut());
            let is_grpc = web::content_type(request.headers()).starts_with("application/grpc");
            let routes = if is_grpc { &grpc } else { &http };
            routes.clone().oneshot(request)
        }))
    }

    fn grpc_routes(&self, guard: &Guard) -> Router<Arc<Edges>> {
        let served: Vec<_> = retinue_proto::json::served().collect();
        let names: Vec<_> = served.iter().map(|service| service.full_name()).collect();
        let services = self.services();
        let services = retinue_mesh::with_reflection(services, PUBLIC_DESCRIPTORS, &names);
        let routes = Router::new().fallback_service(services.prepare());
        guard.protect(routes, guard::grpc_refusal)
    }
}

/// Most clients accept gzip unasked, and it costs more than it saves on a fast network. So only a
/// caller that compresses gets compressed responses.
fn answer_in_kind(headers: &mut HeaderMap) {
    if headers
        .get("grpc-encoding")
        .is_none_or(|encoding| encoding != "gzip")
    {
        headers.remove("grpc-accept-encoding");
    }
}

/// An agent's routes may be written with slashes at the end.
fn trim_agent_path(uri: &mut Uri) {
    if !uri.path().starts_with("/agents/") || !uri.path().ends_with('/') {
        return;
    }
    let trimmed = format!(
        "{}?{}",
        uri.path().trim_end_matches('/'),
        uri.query().unwrap_or("")
    );
    let mut parts = uri.clone().into_parts();
    parts.path_and_query = trimmed.parse().ok();
    if let Ok(trimmed) = Uri::from_parts(parts) {
        *uri = trimmed;
    }
}
