//! What a request passes before its route: authentication, scopes and limits.
//!
//! A layer or a handler refuses with a [`Refusal`], and the outermost layer writes that in the
//! shape of the route's own protocol.

pub(crate) mod auth;
pub(crate) mod body;
mod oidc;

use std::sync::Arc;

use auth::Authenticator;
use axum::{
    Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
};
use http::StatusCode;
use retinue_config::Scope;
use retinue_proto::Failure;
use tower::util::MapResponseLayer;

use crate::identity::Identity;

/// A failure on its way out.
pub(crate) struct Refusal(Failure);

/// Puts routes behind authentication.
pub(crate) struct Guard(Arc<Authenticator>);

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self(failure)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = StatusCode::INTERNAL_SERVER_ERROR.into_response();
        response.extensions_mut().insert(self.0);
        response
    }
}

impl Guard {
    pub fn new(authenticator: Authenticator) -> Self {
        Self(Arc::new(authenticator))
    }

    /// `write` gives the protocol's response for a refusal.
    pub fn protect<S>(&self, routes: Router<S>, write: fn(&Failure) -> Response) -> Router<S>
    where
        S: Clone + Send + Sync + 'static,
    {
        let write_refusal = move |response: Response| match response.extensions().get() {
            Some(failure) => write(failure),
            None => response,
        };
        let authenticate = from_fn_with_state(self.0.clone(), authenticate);
        routes.layer((MapResponseLayer::new(write_refusal), authenticate))
    }
}

async fn authenticate(
    State(authenticator): State<Arc<Authenticator>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let (mut parts, body) = request.into_parts();
    let identity = authenticator.identify(&parts).await?;
    parts.extensions.insert(identity);
    request = Request::from_parts(parts, body);
    Ok(next.run(request).await)
}

/// For the protocols that are only for running agents.
pub(crate) async fn require_run_scope(request: Request) -> Result<Request, Refusal> {
    Identity::of(request.extensions(), &[Scope::Run])?;
    Ok(request)
}
