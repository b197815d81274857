//! The protocols other than gRPC. Each is a [`Client`] of the public API and has no other way in,
//! so ownership and limits hold for it as they do for any client.

pub(crate) mod a2a;
pub(crate) mod chat;
pub(crate) mod console;
pub(crate) mod files;
pub(crate) mod json;
pub(crate) mod mcp;
pub(crate) mod web;

use std::sync::Arc;

use axum::{body::Body, extract::FromRequestParts};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, request::Parts};
use retinue_config::Issuer;
use retinue_mesh::{Api, Channel};
use retinue_proto::{
    Code, Failure,
    api::{Event, event::Kind},
};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use crate::{api, identity::Identity, layers::Refusal};

type Router = axum::Router<Arc<Edges>>;

/// What the edges' handlers share.
pub(crate) struct Edges {
    pub services: Routes,
    pub closing: CancellationToken,
    pub asks_for_credentials: bool,
    pub issuers: Vec<Issuer>,
}

/// The public API as one request's caller has it. Runs that it starts continue the request's trace.
struct Client {
    channel: Channel,
    identity: Arc<Identity>,
}

impl Client {
    fn api(&self) -> Api {
        Api::new(self.channel.clone())
    }
}

impl FromRequestParts<Arc<Edges>> for Client {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, edges: &Arc<Edges>) -> Result<Self, Refusal> {
        let identity = Identity::of_any_scope(&parts.extensions)?;
        let mut trace = HeaderMap::new();
        for name in ["traceparent", "tracestate"].map(HeaderName::from_static) {
            if let Some(value) = parts.headers.get(&name) {
                trace.insert(name, value.clone());
            }
        }
        let channel = api::channel(edges.services.clone(), identity.clone(), trace);
        Ok(Self { channel, identity })
    }
}

/// A body that [`crate::layers::body`] has read already, under its limit.
async fn bytes_of(body: Body) -> Result<Bytes, Failure> {
    let read = axum::body::to_bytes(body, usize::MAX).await;
    read.map_err(|error| Code::Internal.because(error.to_string()))
}

/// An event as a line of progress, with the name of its agent.
fn progress_line(event: &Event, lead: &str) -> Option<String> {
    let kind = event
        .kind
        .as_ref()
        .filter(|kind| !matches!(kind, Kind::RunDone(_)))?;
    let who = event.subagent.as_ref().map_or(lead, |place| &place.name);
    Some(format!("[{who}] {}", kind.describe()?))
}
