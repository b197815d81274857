//! One response: `run.start`, the events, and `run.done` at the run's end or its next pause.

use std::sync::Arc;

use async_stream::stream;
use axum::response::{Response, sse};
use futures::StreamExt;
use retinue_proto::{
    Failure,
    api::{Event, Run, RunState, event::Kind},
    time,
};
use serde_json::{Value, json};

use super::frames;
use crate::{Gateway, identity::Identity, watch::Events, web};

/// Cancels the caller's own run when its response is dropped before the end, unless the gateway
/// itself is going away.
pub(super) struct Ownership {
    gateway: Gateway,
    identity: Arc<Identity>,
    run_id: String,
    released: bool,
}

impl Ownership {
    pub fn new(gateway: &Gateway, identity: Arc<Identity>, run_id: &str) -> Self {
        Self {
            gateway: gateway.clone(),
            identity,
            run_id: run_id.to_owned(),
            released: false,
        }
    }

    fn release(&mut self) {
        self.released = true;
    }

    /// The run, if it is paused now. An outage of the store is waited out, as the stream of events
    /// does.
    async fn paused_run(&self) -> Result<Option<Run>, Failure> {
        loop {
            match self
                .gateway
                .read_run(&self.identity.reader(), &self.run_id)
                .await
            {
                Err(failure)
                    if failure.is_transient() && !self.gateway.0.closing.is_cancelled() => {}
                outcome => return Ok(Some(outcome?).filter(|run| run.state() == RunState::Paused)),
            }
        }
    }
}

impl Drop for Ownership {
    fn drop(&mut self) {
        if !self.released && !self.gateway.0.closing.is_cancelled() {
            let gateway = self.gateway.clone();
            let identity = self.identity.clone();
            let run_id = self.run_id.clone();
            tokio::spawn(async move {
                gateway
                    .abort(identity.tenant(), identity.principal(), &run_id)
                    .await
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
        (body["v"], body["runId"], body["seq"]) =
            (1.into(), self.run_id.as_str().into(), self.sent.into());
        if body.get("timestamp").is_none() {
            body["timestamp"] = time::timestamp(time::now()).to_string().into();
        }
        self.sent += 1;
        sse::Event::default().data(body.to_string())
    }
}

/// `after_decision` says that the run may still be paused, for another approval.
pub(super) fn respond(
    mut ownership: Ownership,
    mut events: Events,
    after_decision: bool,
) -> Response {
    web::event_stream(stream! {
        let mut framer = Framer { run_id: ownership.run_id.clone(), sent: 0 };
        yield framer.frame(json!({ "type": "run.start" }));
        let (mut paused, mut may_be_paused) = (None, after_decision);
        let end = loop {
            let event = match events.next().await {
                Some(Ok(Event { kind: Some(Kind::RunDone(run)), .. })) => break Ok(*run),
                Some(Ok(event)) => event,
                Some(Err(failure)) => break Err(failure),
                None => break Err(crate::shutting_down()),
            };
            if let Some(body) = frames::event(&event) {
                yield framer.frame(body);
            }
            if std::mem::take(&mut may_be_paused) || matches!(event.kind, Some(Kind::RunPaused(_))) {
                match ownership.paused_run().await {
                    Ok(run) => paused = run,
                    Err(failure) => break Err(failure),
                }
            }
            // The events up to the moment at which it was seen paused belong to this response.
            if let Some(run) = paused.take_if(|run| event.number >= run.last_event) {
                break Ok(run);
            }
        };
        ownership.release();
        for body in frames::ending(end) {
            yield framer.frame(body);
        }
        yield sse::Event::default().event("done").data("{}");
    })
}
