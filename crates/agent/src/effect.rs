//! What goes into the machine and what comes out.

use std::sync::Arc;

use retinue_config::{Agent, Schema, Source, Tool};
use retinue_proto::{
    Failure,
    api::{ApprovalKind, Decision, FinishReason, ProviderRetry, Question, Usage},
    mesh::{CallResult, Commit, RemoteAttached, Reply, Ruling, Verdict},
    time::Millis,
};

use crate::{Consult, Item, Offered, results};

/// News for a machine.
#[derive(Debug)]
pub enum Input {
    /// The model call ended, after any retries.
    Model(Result<Reply, Failure>),
    /// The model call is starting again.
    Retry(ProviderRetry),
    /// A call's wait is over. The next poll must use the reservation, or it is given up.
    Reserved {
        call_id: String,
        outcome: Result<(), Failure>,
    },
    Tool(CallResult),
    Remote(RemoteReply),
    Ruled(Ruling),
    /// Every tool of the sources that were asked.
    Discovered(Result<Vec<Arc<Tool>>, Failure>),
    /// The store accepted the last commit.
    Accepted(Verdict),
    /// The store has signals for a task that is at work.
    Signalled(Verdict),
    /// The process is shutting down: it has dropped the model call and every wait, and starts
    /// nothing new.
    Drain,
}

/// What to do next. The commit must be accepted before any effect starts.
#[derive(Debug, Default)]
pub struct Plan {
    pub commit: Option<Commit>,
    pub effects: Vec<Effect>,
    /// Poll again at this time even if there is no news.
    pub wake_at: Option<Millis>,
}

#[derive(Debug)]
pub enum Effect {
    AskModel(Prompt),
    /// Wait for all that this call needs, and send nothing yet.
    Reserve(ToolCall),
    CallTool(ToolCall),
    CallRemote(RemoteCall),
    Consult(Box<Consult>),
    /// Ask these sources which tools they have.
    Discover {
        sources: Vec<Arc<Source>>,
        sandboxed: bool,
    },
}

impl Effect {
    /// Whether another process could simply do it again, so that it is dropped as soon as this one
    /// gives the task up.
    pub fn is_droppable(&self) -> bool {
        match self {
            Self::AskModel(_) | Self::Reserve(_) | Self::Discover { .. } => true,
            Self::CallRemote(call) => matches!(call.request, RemoteRequest::Follow { .. }),
            Self::CallTool(_) | Self::Consult(_) => false,
        }
    }
}

/// Everything that a model is shown for one step.
#[derive(Debug)]
pub struct Prompt {
    pub agent: Arc<Agent>,
    pub system: String,
    pub items: Vec<Arc<Item>>,
    pub tools: Vec<Arc<Offered>>,
    /// The provider's own tools that it may use.
    pub hosted_tools: Vec<serde_json::Value>,
    /// Names the conversation to providers that route by it, so that its requests meet their cache.
    pub conversation: String,
    /// Raised whenever earlier items are rewritten, which voids what a provider has signed about
    /// them.
    pub generation: u32,
    /// Whether the reply may reach watchers as it is written.
    pub streamed: bool,
    /// Whether guardrails may mask some of the reply, which must then be recorded nowhere as it
    /// comes.
    pub may_be_masked: bool,
    pub max_output_tokens: Option<u32>,
    /// The schema that the final answer must match.
    pub output: Option<Schema>,
    /// The step's number in the turn, from 1.
    pub step: u32,
    /// How many steps this agent took earlier in the turn.
    pub own_steps: u32,
}

#[derive(Debug)]
pub struct ToolCall {
    pub id: String,
    /// The name that the model used.
    pub name: String,
    pub tool: Arc<Tool>,
    /// Whether an agent's policy puts every command in a sandbox.
    pub sandboxed: bool,
    /// JSON that matches the tool's schema.
    pub arguments: String,
}

impl ToolCall {
    pub fn result(&self, output: Result<String, Failure>) -> CallResult {
        match output {
            Ok(content) => results::success(&self.id, &self.name, content),
            Err(failure) => results::failure(&self.id, &self.name, failure.into()),
        }
    }
}

#[derive(Clone, Debug)]
pub struct RemoteCall {
    pub agent: Arc<Agent>,
    pub session: String,
    /// What the remote has said of where it keeps this conversation and turn.
    pub attached: RemoteAttached,
    /// The same for every attempt at this request.
    pub id: String,
    pub request: RemoteRequest,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RemoteRequest {
    Message(String),
    Decision {
        remote_id: String,
        kind: ApprovalKind,
        decision: Decision,
    },
    /// Waits for work that the remote has accepted. It is safe to repeat. `answered` is the pause
    /// that is over.
    Follow {
        answered: String,
    },
    /// Rejects what the remote waits for and hangs up, which cancels its run.
    Abandon {
        remote_id: String,
    },
}

#[derive(Debug)]
pub struct RemoteReply {
    pub end: Result<RemoteEnd, Failure>,
    /// The remote run's usage so far, if the reply got as far as saying.
    pub usage: Option<Usage>,
    /// Set once a remote that keeps tasks has taken a message or a decision.
    pub attached: Option<RemoteAttached>,
}

#[derive(Debug)]
pub enum RemoteEnd {
    Answered {
        reason: FinishReason,
        text: String,
        object_json: Option<String>,
    },
    Paused(RemoteAsk),
    /// It is at work, and must be followed.
    Accepted,
}

/// An approval that a remote deployment waits for.
#[derive(Clone, Debug)]
pub struct RemoteAsk {
    pub remote_id: String,
    pub kind: ApprovalKind,
    pub tool_name: String,
    pub arguments_json: String,
    pub question: Option<Question>,
    pub subagent_path: Vec<String>,
    /// A reviewer needs one of these here, as they would there.
    pub roles: Vec<String>,
}
