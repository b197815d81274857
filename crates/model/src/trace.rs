//! A run's place in a distributed trace.

use retinue_proto::ids::digest;

use crate::CallId;

/// What is stored of a run's trace. Span ids derive from it, so that any process can end a span.
#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    /// The trace id.
    pub id: u128,
    /// The caller's span.
    pub parent_span: Option<u64>,
    /// The lead's span.
    pub root_span: u64,
    /// Whether the trace is sampled.
    pub sampled: bool,
    /// The caller's `tracestate` header.
    pub state: String,
    /// Whether the run's spans are exported.
    pub exported: bool,
    /// Whether those spans hold arguments, results and error messages.
    pub has_content: bool,
}

impl Trace {
    /// The `execute_tool` span of a call.
    pub fn tool_span(&self, call: &CallId) -> u64 {
        digest(self.root_span, [call.as_str()]).max(1)
    }

    /// The `invoke_agent` span of the agent that a delegation or transfer started, or of the lead.
    pub fn agent_span(&self, started_by: Option<&CallId>) -> u64 {
        match started_by {
            Some(call) => (!self.tool_span(call)).max(1),
            None => self.root_span,
        }
    }

    /// The trace id as tools show it.
    pub fn hex_id(&self) -> String {
        format!("{:032x}", self.id)
    }

    /// The W3C `traceparent` header for work under `span`. If Retinue's spans are not exported, the
    /// work goes under the caller's, or is not sampled.
    pub fn traceparent(&self, span: u64) -> String {
        let parent = match self.parent_span {
            Some(callers) if !self.exported => callers,
            _ => span,
        };
        let is_sampled = self.exported || (self.sampled && self.parent_span.is_some());
        format!(
            "00-{:032x}-{parent:016x}-{:02x}",
            self.id,
            u8::from(is_sampled)
        )
    }
}
