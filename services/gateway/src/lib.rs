//! The gateway: authentication and the public API. It runs no agent.
//!
//! `api` implements the RPCs. `edges` has the other protocols, each a client of those RPCs.
//! `router` puts both on one port, behind `layers`.

mod api;
mod edges;
mod identity;
mod layers;
mod router;

use std::sync::Arc;

pub use edges::mcp::serve_stdio as serve_mcp_on_stdio;
use identity::Identity;
pub use layers::auth::Authenticator;
use retinue_mesh::{Api, Approvals, Feed, Orchestrator, Store};
use retinue_proto::{Code, Failure};
use tokio_util::sync::CancellationToken;

/// One replica of the gateway.
#[derive(Clone)]
pub struct Gateway(Arc<Shared>);

struct Shared {
    store: Store,
    orchestrator: Orchestrator,
    approvals: Approvals,
    feed: Feed,
    tail: api::Tail,
    closing: CancellationToken,
}

impl Gateway {
    /// `closing` ends every stream and wait, and cancels no run.
    pub fn new(
        store: Store,
        orchestrator: Orchestrator,
        approvals: Approvals,
        closing: CancellationToken,
    ) -> Self {
        let feed = Feed::new(&store);
        Self(Arc::new(Shared {
            store,
            orchestrator,
            approvals,
            feed,
            tail: api::Tail::default(),
            closing,
        }))
    }

    /// Whether it can reach the store. One that cannot should be given no requests.
    pub fn is_ready(&self) -> bool {
        self.0.feed.is_connected()
    }

    /// The gRPC API for a caller in this process, who is the operator.
    pub fn into_api(self) -> Api {
        Api::new(api::channel(
            self.services(),
            Identity::operator(),
            http::HeaderMap::new(),
        ))
    }
}

fn shutting_down() -> Failure {
    Code::Unavailable.because("this gateway is shutting down; the run goes on, so ask again")
}
