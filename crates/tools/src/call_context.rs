//! Where in a run a call is made, as those who get it are told.

use std::{fmt::Display, sync::Arc};

use retinue_mesh::Lease;
use retinue_model::{Claim, RunContext, Subagent, wire};
use retinue_proto::api;

/// Who makes a call, and under which lease.
#[derive(Clone)]
pub struct CallContext {
    /// The run.
    pub run: Arc<RunContext>,
    /// The agent that has the conversation.
    pub agent: String,
    /// Its place in the tree; `None` for the lead.
    pub subagent: Option<Subagent>,
    /// The claim on its task.
    pub claim: Claim,
    /// The span that the call belongs to, if the run has a trace.
    pub span: Option<u64>,
    /// Gives the permit that the call must have to start.
    pub lease: Lease,
}

impl CallContext {
    /// For listing tools in the background.
    pub(crate) fn detached(&self) -> Self {
        #[expect(
            clippy::disallowed_methods,
            reason = "a list is for all tasks, and changes nothing"
        )]
        let lease = Lease::endless();
        Self {
            lease,
            ..self.clone()
        }
    }

    pub(crate) fn idempotency_key(&self, request: impl Display) -> String {
        self.run.id.idempotency_key(request)
    }

    pub(crate) fn traceparent(&self) -> Option<String> {
        Some(self.run.trace.as_ref()?.traceparent(self.span?))
    }

    /// The W3C headers, by name.
    pub(crate) fn trace_headers(&self) -> Vec<(&'static str, String)> {
        let mut headers = Vec::new();
        if let Some(parent) = self.traceparent() {
            headers.push(("traceparent", parent));
        }
        if let Some(trace) = &self.run.trace
            && !trace.state.is_empty()
        {
            headers.push(("tracestate", trace.state.clone()));
        }
        headers
    }

    /// Whose call it is, by the names that follow `retinue-` in a header.
    pub(crate) fn identity(&self) -> Vec<(&'static str, &str)> {
        let run = &self.run;
        let mut identity = vec![
            ("tenant", run.caller.tenant.as_str()),
            ("principal", run.caller.principal.as_str()),
            ("run-id", run.id.as_str()),
        ];
        if let Some(session) = &run.session {
            identity.push(("session-id", session.id.as_str()));
        }
        if let Some(user) = &run.user {
            identity.push(("user", user.as_str()));
        }
        identity
    }

    /// As extensions are told of it.
    pub(crate) fn describe(&self, idempotency_key: String) -> api::CallContext {
        let run = &self.run;
        api::CallContext {
            run_id: run.id.to_string(),
            session_id: run.session_label().to_owned(),
            tenant: run.caller.tenant.to_string(),
            principal: run.caller.principal.to_string(),
            roles: run.caller.roles.clone(),
            user: run.user_label().to_owned(),
            metadata: run.metadata.clone(),
            agent: self.agent.clone(),
            subagent: self.subagent.clone().map(Into::into),
            idempotency_key,
            traceparent: wire::or_empty(self.traceparent()),
        }
    }
}
