//! Where in a run a call is made, as those who get it are told.

use std::sync::Arc;

use retinue_mesh::Lease;
use retinue_proto::{
    api::{CallContext, Subagent},
    ids,
    mesh::RunContext,
};

#[derive(Clone)]
pub struct Site {
    pub run: Arc<RunContext>,
    pub agent: String,
    pub subagent: Option<Subagent>,
    pub task: u32,
    /// The span that the call belongs to.
    pub span: u64,
    pub lease: Lease,
}

impl Site {
    pub(crate) fn of_call(self, call_id: Option<&str>) -> Self {
        let span = self
            .run
            .trace
            .as_ref()
            .zip(call_id)
            .map_or(self.span, |(trace, call_id)| trace.tool_span(call_id));
        Self { span, ..self }
    }

    pub(crate) fn idempotency_key(&self, call_id: &str) -> String {
        ids::idempotency_key(&self.run.id, call_id)
    }

    pub(crate) fn traceparent(&self) -> String {
        self.run
            .trace
            .as_ref()
            .map(|trace| trace.traceparent(self.span))
            .unwrap_or_default()
    }

    /// The W3C headers, by name.
    pub(crate) fn trace_context(&self) -> impl Iterator<Item = (&'static str, String)> {
        let state = self
            .run
            .trace
            .as_ref()
            .map(|trace| trace.state.clone())
            .unwrap_or_default();
        [("traceparent", self.traceparent()), ("tracestate", state)]
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
    }

    pub(crate) fn with_trace(&self, request: reqwest::RequestBuilder) -> reqwest::RequestBuilder {
        self.trace_context()
            .fold(request, |request, (name, value)| {
                request.header(name, value)
            })
    }

    pub(crate) fn context(&self, idempotency_key: String) -> CallContext {
        let caller = self.run.caller.clone().unwrap_or_default();
        CallContext {
            run_id: self.run.id.clone(),
            session_id: self.run.session_id.clone(),
            tenant: caller.tenant,
            principal: caller.principal,
            roles: caller.roles,
            metadata: self.run.metadata.clone(),
            agent: self.agent.clone(),
            subagent: self.subagent.clone(),
            idempotency_key,
            traceparent: self.traceparent(),
        }
    }
}
