//! Calls that leave the process on an agent's behalf: tools and remote agents.

mod command;
mod http;
pub mod remote;

use retinue_agent::ToolCall;
use retinue_config::Action;
use retinue_proto::{
    Code, Failure, ids,
    mesh::{CallResult, RunContext},
};

/// The most of a tool's output that is kept. It keeps an event within what gRPC clients accept.
const MAX_OUTPUT_BYTES: usize = 3_500_000;

/// Runs one call. Dropping the future stops it.
pub async fn call(call: &ToolCall, run: &RunContext) -> CallResult {
    let site = Site { run, span: run.trace.as_ref().map_or(0, |trace| trace.tool_span(&call.id)) };
    let output = async {
        match &call.tool.action {
            Action::Http(target) => http::call(target, call, &site).await,
            Action::Command(command) => command::run(command, call, &site).await,
            Action::Caller | Action::Delegate(_) => {
                Err(Code::Internal.because("the agent loop runs this kind of tool"))
            }
        }
    };
    let output = tokio::time::timeout(call.tool.timeout, output).await.unwrap_or_else(|_| {
        Err(Code::ToolTimeout.because(format!("No result within {:?}.{}", call.tool.timeout, doubt(call))))
    });
    call.result(output)
}

/// Where in a run a call is made.
struct Site<'a> {
    run: &'a RunContext,
    span: u64,
}

impl Site<'_> {
    fn idempotency_key(&self, call: &ToolCall) -> String {
        ids::idempotency_key(&self.run.id, &call.id)
    }

    fn traceparent(&self) -> String {
        self.run.trace.as_ref().map(|trace| trace.traceparent(self.span)).unwrap_or_default()
    }

    fn with_trace(&self, request: reqwest::RequestBuilder) -> reqwest::RequestBuilder {
        let state = self.run.trace.iter().map(|trace| &trace.state).filter(|state| !state.is_empty());
        state.fold(request.header("traceparent", self.traceparent()), |request, state| {
            request.header("tracestate", state)
        })
    }
}

/// Warns the model off repeating a call that may have been carried out.
fn doubt(call: &ToolCall) -> &'static str {
    if call.tool.repeatable { "" } else { " The call may have taken effect." }
}

fn failed(cause: impl Into<String>) -> Failure {
    Code::ToolFailed.because(cause)
}

/// The call did succeed, so too much output is cut and not refused.
fn noting_cut(text: String, whole: bool) -> String {
    if whole { text } else { format!("{text}\n[Output cut at {MAX_OUTPUT_BYTES} bytes.]") }
}
