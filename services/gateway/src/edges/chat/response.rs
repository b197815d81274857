//! One response: `run.start`, the events, and `run.done` at the run's end or its next pause.

use async_stream::stream;
use axum::response::{Response, sse};
use futures::StreamExt;
use http::HeaderMap;
use retinue_config::Scope;
use retinue_mesh::{Api, Update, Updates};
use retinue_proto::time;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::frames;
use crate::{
    api,
    edges::{Client, Edges, web},
    identity::Identity,
    shutting_down,
};

/// Cancels the caller's own run when its response is dropped before the end, unless the gateway
/// itself is going away.
pub(super) struct Owner {
    api: Api,
    /// `None` once the response is complete.
    run_id: Option<String>,
    closing: CancellationToken,
}

impl Owner {
    pub fn new(client: &Client, run_id: &str, edges: &Edges) -> Self {
        // Hanging up cancels one's own run even with a credential that is only for deciding.
        let requester = Identity {
            caller: client.identity.caller.clone(),
            scopes: vec![Scope::Run],
            agents: None,
            acts_for: client.identity.acts_for,
            reach: client.identity.reach,
            expires_at: None,
        };
        let channel = api::channel(edges.services.clone(), requester.into(), HeaderMap::new());
        Self {
            api: Api::new(channel),
            run_id: Some(run_id.to_owned()),
            closing: edges.closing.clone(),
        }
    }

    fn release(mut self) {
        self.run_id = None;
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(run_id) = self.run_id.take()
            && !self.closing.is_cancelled()
        {
            let api = self.api.clone();
            tokio::spawn(async move {
                if let Err(failure) = api.cancel(&run_id).await {
                    tracing::warn!(
                        run_id,
                        "cannot cancel a run whose client hung up: {failure}"
                    );
                }
            });
        }
    }
}

struct Framer {
    run_id: String,
    sent: u64,
}

impl Framer {
    fn frame(&mut self, mut body: Value) -> sse::Event {
        body["v"] = 1.into();
        body["runId"] = self.run_id.as_str().into();
        body["seq"] = self.sent.into();
        if body.get("timestamp").is_none() {
            body["timestamp"] = time::timestamp(time::now()).to_string().into();
        }
        self.sent += 1;
        sse::Event::default().data(body.to_string())
    }
}

pub(super) fn respond(run_id: String, mut updates: Updates, owner: Option<Owner>) -> Response {
    let mut framer = Framer { run_id, sent: 0 };
    web::event_stream(stream! {
        yield framer.frame(json!({ "type": "run.start" }));
        let end = loop {
            let event = match updates.next().await {
                Some(Ok(Update::Event(event))) => event,
                Some(Ok(Update::Settled(run))) => break Ok(*run),
                Some(Err(failure)) => break Err(failure),
                None => break Err(shutting_down()),
            };
            if let Some(body) = frames::event(&event) {
                yield framer.frame(body);
            }
        };
        if let Some(owner) = owner {
            owner.release();
        }
        for body in frames::ending(end) {
            yield framer.frame(body);
        }
        yield sse::Event::default().event("done").data("{}");
    })
}
