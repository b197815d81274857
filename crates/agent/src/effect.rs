//! What goes into the machine and what comes out.

mod consult;
mod inquiry;
mod model;
mod outage;
mod remote;

use std::sync::Arc;

pub use consult::*;
pub use inquiry::*;
pub use model::*;
pub use outage::*;
pub use remote::*;
use retinue_config::{Agent, Source, Tool};
use retinue_model::{
    CallId, CallResult, ClaimUpdate, Commit, Content, Dependency, Failure, FileId, Millis,
    ProviderRetry, Ruling, Signal, WaitKind,
};

use crate::{results, waits::Attempt};

/// News for a machine.
#[derive(Debug)]
pub enum Input {
    /// The model call ended, after any retries.
    Model(Result<Completion, ModelFailure>),
    /// The model call is starting again.
    Retry(ProviderRetry),
    /// The model call has been sent, or is not out any more.
    Progress(ModelProgress),
    /// The process is shutting down, and has dropped a model call that had no request out.
    ModelDropped,
    /// The process is full, and has dropped a model call that was not sent so that others get a
    /// turn.
    Yielded,
    /// The model has begun to answer.
    Answering,
    /// An effect has met an outage. The other input is what stands if the task does not wait.
    Away(Box<Outage>, Box<Input>),
    /// A call's wait is over. The next poll must use the reservation, or it is given up.
    Reserved(CallId, Result<(), Failure>),
    /// A tool has answered.
    Tool(CallResult),
    /// So has one that may change the workspace. This result counts only under its own claim, since
    /// another may be making the call again, with other changes.
    ToolInWorkspace(CallResult),
    /// A tool has a question for a person.
    ToolAsked(CallId, Box<Inquiry>),
    /// Nobody knows what became of a call that had asked one.
    ToolLost(CallId),
    /// A remote agent has answered.
    Remote(RemoteReply),
    /// A consultation has its answer.
    Ruled(Ruling),
    /// Every tool of the sources that were asked.
    Discovered(Result<Vec<Arc<Tool>>, Failure>),
    /// The store accepted the last commit.
    Accepted(ClaimUpdate),
    /// The store has signals for a task that is at work.
    Signalled(Vec<Signal>),
    /// The process is shutting down. It has dropped every effect that [`Effect::is_droppable`].
    Drain,
}

/// When to commit entries that nothing depends on, such as the start of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    /// With the next commit, so that a model call need not wait for the disk.
    Later,
    /// Now, for watchers.
    Now,
}

/// What to do next. The commit must be accepted before any effect starts.
#[derive(Debug)]
pub struct Plan {
    /// What to store.
    pub commit: Option<Commit>,
    /// What to start.
    pub effects: Vec<Effect>,
    /// Poll again at this time even if there is no news.
    pub wake_at: Option<Millis>,
}

/// Something to do outside the machine.
#[derive(Debug)]
pub enum Effect {
    /// Call the agent's model.
    AskModel(Prompt),
    /// Wait for all that this call needs, and send nothing yet.
    Reserve(ToolCall),
    /// Call a tool.
    CallTool(ToolCall),
    /// Send a request to a remote agent.
    CallRemote(RemoteCall),
    /// Ask an extension or the memory.
    Consult(Box<Consult>),
    /// Ask sources which tools they have.
    Discover(Discovery),
}

/// A call to one of the agent's own tools.
#[derive(Debug)]
pub struct ToolCall {
    /// Its id.
    pub id: CallId,
    /// The same for every attempt at it, in any run.
    pub idempotency_key: String,
    /// The name that the model used.
    pub name: String,
    /// The tool.
    pub tool: Arc<Tool>,
    /// Whether an agent's policy puts every command in a sandbox.
    pub sandboxed: bool,
    /// JSON that matches the tool's schema.
    pub arguments: String,
    /// Set if the tool has asked a person something.
    pub resumption: Option<Resumption>,
    /// Whether it may start over, by its definition or because a person has said so.
    pub may_be_repeated: bool,
    /// Its place in its turn, from 1.
    pub number: u32,
    /// The agent that makes it.
    pub agent: Arc<Agent>,
    /// What it may do in the workspace.
    pub workspace: WorkspaceAccess,
    /// The version that the agent knows of the workspace's file that it names.
    pub seen: Option<FileId>,
}

/// What a call may do in the workspace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum WorkspaceAccess {
    /// Nothing.
    #[default]
    None,
    /// Read it.
    Read,
    /// Change it too.
    Change,
}

/// Extensions and MCP servers whose tools an agent uses.
#[derive(Debug)]
pub struct Discovery {
    /// The sources.
    pub sources: Vec<Arc<Source>>,
    /// Whether a server that is started for this must be in a sandbox.
    pub sandboxed: bool,
}

impl Effect {
    /// Whether another process could do it again at no cost, so that it is dropped as soon as this
    /// one gives the task up.
    pub fn is_droppable(&self) -> bool {
        match self {
            Self::Reserve(_) | Self::Discover(_) => true,
            Self::CallRemote(call) => matches!(call.request, RemoteRequest::Follow { .. }),
            Self::AskModel(_) | Self::CallTool(_) | Self::Consult(_) => false,
        }
    }
}

impl Input {
    /// The input for how an effect ended. `input` makes it from a result or a lasting failure.
    pub fn of<T, F>(
        outcome: Result<T, CallError<F>>,
        input: impl FnOnce(Result<T, F>) -> Self,
    ) -> Self {
        match outcome {
            Ok(value) => input(Ok(value)),
            Err(CallError {
                failure,
                outage: None,
            }) => input(Err(failure)),
            Err(CallError {
                failure,
                outage: Some(outage),
            }) => Self::Away(outage, Box::new(input(Err(failure)))),
        }
    }

    /// The effect that has got through, or would have if this stood.
    pub(crate) fn attempt(&self) -> Option<Attempt> {
        match self {
            Self::Model(_) | Self::Answering => Some(Attempt::Model),
            Self::Discovered(_) => Some(Attempt::Discovery),
            Self::Reserved(id, Err(_)) | Self::ToolAsked(id, _) | Self::ToolLost(id) => {
                Some(Attempt::Call(id.clone()))
            }
            Self::Tool(result) | Self::ToolInWorkspace(result) => {
                Some(Attempt::Call(result.call_id.clone()))
            }
            Self::Ruled(ruling) => Some(Attempt::Consult(ruling.key.clone())),
            _ => None,
        }
    }
}

impl ToolCall {
    /// What a task waits for if the tool's server is away.
    pub fn dependency(&self) -> Dependency {
        Dependency::new(WaitKind::Tool, self.name.as_str())
    }

    /// The input for what the tool gave.
    pub fn news(&self, output: Result<ToolOutput, Failure>) -> Input {
        let result = match output {
            Ok(ToolOutput::Result(content)) => self.succeeded(content),
            Ok(ToolOutput::Whole(result)) => *result,
            Ok(ToolOutput::Inquiry(inquiry)) => {
                return Input::ToolAsked(self.id.clone(), Box::new(inquiry));
            }
            Ok(ToolOutput::Lost) => return Input::ToolLost(self.id.clone()),
            Err(failure) => self.failed(failure),
        };
        match self.workspace {
            WorkspaceAccess::Change => Input::ToolInWorkspace(result),
            WorkspaceAccess::None | WorkspaceAccess::Read => Input::Tool(result),
        }
    }

    /// Whether a second attempt does no harm. One in the workspace has no other effect, and is
    /// stored with its result.
    pub fn is_repeatable(&self) -> bool {
        self.tool.repeatable || self.workspace != WorkspaceAccess::None
    }

    /// Its result, if it gave this.
    pub fn succeeded(&self, content: impl Into<Content>) -> CallResult {
        CallResult::success(&self.id, &self.name, content)
    }

    /// Its result, if it failed so.
    pub fn failed(&self, failure: Failure) -> CallResult {
        results::failure(&self.id, &self.name, failure.into())
    }
}
