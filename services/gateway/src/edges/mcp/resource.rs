//! Telling an MCP client where to get a token: protected-resource metadata, after RFC 9728.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
    routing::get,
};
use http::{HeaderValue, StatusCode, header::WWW_AUTHENTICATE, request::Parts};
use retinue_config::{Issuer, Scope};
use serde_json::json;

use crate::edges::{Edges, Router, web};

const PATH: &str = "/.well-known/oauth-protected-resource/mcp";

/// They need no credential.
pub(super) fn routes() -> Router {
    Router::new().route(PATH, get(metadata))
}

async fn metadata(State(edges): State<Arc<Edges>>, request: Parts) -> Response {
    let mut servers: Vec<_> = edges.issuers.iter().map(|issuer| &issuer.issuer).collect();
    servers.dedup();
    let mut document = json!({
        "resource": format!("{}/mcp", web::origin(&request)),
        "resource_name": "Retinue",
        "authorization_servers": servers,
        "bearer_methods_supported": ["header"],
    });
    let mut scopes: Vec<_> = edges.issuers.iter().filter_map(scope_to_ask_for).collect();
    scopes.dedup();
    if !scopes.is_empty() {
        document["scopes_supported"] = scopes.into();
    }
    web::json_response(document.to_string())
}

/// `None` if the issuer's tokens get the right to run in another way, since it may refuse a scope
/// that it does not know.
fn scope_to_ask_for(issuer: &Issuer) -> Option<String> {
    let is_asked_for = issuer.scopes_claim.is_none() && !issuer.scopes.contains(&Scope::Run);
    is_asked_for.then(|| format!("{}{}", issuer.scope_prefix, Scope::Run.word()))
}

/// Has a refusal for lack of a token point at the metadata.
pub(super) async fn point_at_metadata(request: Request, next: Next) -> Response {
    let (parts, body) = request.into_parts();
    let challenge = format!("Bearer resource_metadata=\"{}{PATH}\"", web::origin(&parts));
    let mut response = next.run(Request::from_parts(parts, body)).await;
    if response.status() == StatusCode::UNAUTHORIZED
        && let Ok(challenge) = HeaderValue::try_from(challenge)
    {
        response.headers_mut().insert(WWW_AUTHENTICATE, challenge);
    }
    response
}
