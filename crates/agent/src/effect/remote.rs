//! A request to an agent that another deployment runs.

use std::sync::Arc;

use retinue_config::Agent;
use retinue_model::{
    ApprovalKind, ConversationId, Decision, Failure, File, FinishReason, Question, RemoteHandle,
    Usage,
};

/// One request to a remote agent.
#[derive(Clone, Debug)]
pub struct RemoteCall {
    /// The agent.
    pub agent: Arc<Agent>,
    /// Names the session there.
    pub conversation: ConversationId,
    /// What the remote has said of where it keeps this conversation and turn.
    pub handle: RemoteHandle,
    /// The same for every attempt at this request.
    pub id: String,
    /// What is sent.
    pub request: RemoteRequest,
    /// The files that go with a message.
    pub files: Vec<File>,
}

/// What is sent to a remote agent.
#[derive(Clone, Debug, PartialEq)]
pub enum RemoteRequest {
    /// The task's prompt.
    Message(String),
    /// A decision on what the remote waits for.
    Decision {
        /// The remote's id for the approval.
        remote_id: String,
        /// What it asked for.
        kind: ApprovalKind,
        /// The decision.
        decision: Decision,
    },
    /// Waits for work that the remote has accepted. It is safe to repeat.
    Follow {
        /// The remote's id for the pause that is over, and that it may still show.
        answered: Option<String>,
    },
    /// Rejects what the remote waits for and hangs up, which cancels its run.
    Abandon {
        /// The remote's id for its task, or else for the approval.
        remote_id: String,
    },
}

/// What came of a [`RemoteCall`].
#[derive(Debug)]
pub struct RemoteReply {
    /// Where the remote run stands.
    pub end: Result<RemoteEnd, Failure>,
    /// The remote run's usage so far, if the reply got as far as saying.
    pub usage: Option<Usage>,
    /// Set once a remote that keeps tasks has taken a message or a decision.
    pub handle: Option<RemoteHandle>,
}

/// Where a remote run stands.
#[derive(Debug)]
pub enum RemoteEnd {
    /// It has answered.
    Answered {
        /// Why it ended.
        reason: FinishReason,
        /// Its text.
        text: String,
        /// Its structured answer.
        object_json: Option<String>,
        /// Its files.
        files: Vec<File>,
    },
    /// It waits for a person.
    Paused(RemoteAsk),
    /// It is at work, and must be followed.
    Accepted,
}

/// An approval that a remote deployment waits for.
#[derive(Clone, Debug)]
pub struct RemoteAsk {
    /// The remote's id for it.
    pub remote_id: String,
    /// What it asks for.
    pub kind: ApprovalKind,
    /// The tool's name.
    pub tool_name: String,
    /// The call's arguments.
    pub arguments_json: String,
    /// The question, for that kind.
    pub question: Option<Question>,
    /// The remote's own sub-agents that the call is inside.
    pub subagent_path: Vec<String>,
    /// A reviewer needs one of these here, as they would there.
    pub roles: Vec<String>,
}
