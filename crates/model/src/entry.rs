//! The entries of a conversation's log. Its state, the model's view and its events all derive from
//! these.

use std::collections::BTreeMap;

use retinue_proto::api;

use crate::{
    ApprovalId, ApprovalKind, ApprovalSettled, CallId, CallResult, Compacted, Conclusion, Content,
    ConversationId, File, FinishReason, HistoryFilter, HistoryScreened, InputScreened, Millis,
    Overflowed, ProviderRetry, Refused, Reply, Ruling, RunId, StepStart, TaskEnded, TaskId,
    TaskStart, Usage, WaitBegan, WaitEnded, WorkspacePath,
};

/// One fact about a conversation.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// When it was written.
    pub at: Millis,
    /// The fact.
    pub kind: EntryKind,
}

/// The kinds of [`Entry`], roughly in the order of a turn.
#[derive(Clone, Debug, PartialEq)]
pub enum EntryKind {
    /// The conversation starts from these messages, which a caller gave.
    Imported(Imported),
    /// All before this is a copy of another session.
    Forked,
    /// A user turn begins.
    TurnBegan(TurnBegan),
    /// The last turn goes on in another run.
    TurnRetried(TurnRetried),
    /// So does its last step.
    StepReopened(StepStart),
    /// The turn goes on under a changed definition.
    Drifted(Drifted),
    /// The user's message has been through the guardrails.
    InputScreened(InputScreened),
    /// Earlier messages have been through the guardrails of agents who had not seen them.
    HistoryScreened(HistoryScreened),
    /// An extension or the memory answered.
    Ruled(Ruling),
    /// A model call begins.
    StepBegan(StepBegan),
    /// The model call starts again.
    Retried(ProviderRetry),
    /// The provider found the conversation too long.
    Overflowed(Overflowed),
    /// The provider refused the conversation, so the step is tried without some of it.
    Refused(Refused),
    /// A summary could not be used. Writing it used this much.
    SummaryRejected(Option<Usage>),
    /// The model's view is shortened.
    Compacted(Compacted),
    /// The model call completed.
    Replied(Reply),
    /// What the guardrails left of the reply's text.
    OutputScreened(String),
    /// A call's arguments, or a reviewer's edit of them, have been through the guardrails.
    ArgumentsScreened(ArgumentsScreened),
    /// A call is taken up.
    CallOpened(CallOpened),
    /// A call waits for a person.
    ApprovalAsked(ApprovalAsked),
    /// That wait is over.
    ApprovalSettled(ApprovalSettled),
    /// A request that must not be repeated is about to be sent.
    CallSent(CallId),
    /// That request never left, so the call is as it was before.
    CallUnsent(CallId),
    /// A tool has a question for a person, which follows as an approval.
    ToolAsked(ToolAsked),
    /// That is settled, and the call goes on.
    ToolAnswered(ToolAnswered),
    /// The task begins to wait out an outage.
    WaitBegan(WaitBegan),
    /// That wait is over.
    WaitEnded(WaitEnded),
    /// A remote deployment has taken the request, and said where its work can be found.
    RemoteAttached(RemoteHandle),
    /// A call started a sub-agent.
    TaskSpawned(TaskSpawned),
    /// That sub-agent has ended.
    TaskEnded(TaskEnded),
    /// A call has run, and hooks or guardrails have yet to see its result.
    CallReturned(CallResult),
    /// A call has its result.
    CallEnded(CallResult),
    /// The step's reply and results enter the model's view.
    StepEnded(StepEnded),
    /// Another agent takes over.
    HandedOff(HandedOff),
    /// The model is asked, in these words, to correct its answer.
    RepairAsked(String),
    /// The agent will take no more steps.
    Concluded(Conclusion),
    /// A sub-agent's turn is over.
    TurnEnded(TurnEnded),
}

/// The first records of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prefix {
    /// The conversation.
    pub conversation: ConversationId,
    /// How many records.
    pub length: u32,
}

/// How much of a conversation to read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LogRange {
    /// A known number of records.
    Prefix(Prefix),
    /// All that is stored, of a conversation whose length the reader does not know.
    Whole(ConversationId),
}

/// See [`EntryKind::Imported`].
#[derive(Clone, Debug, PartialEq)]
pub struct Imported {
    /// The run that they came with.
    pub run_id: RunId,
    /// The messages.
    pub messages: Vec<api::Message>,
}

/// See [`EntryKind::TurnBegan`].
#[derive(Clone, Debug, PartialEq)]
pub struct TurnBegan {
    /// Its run.
    pub run_id: RunId,
    /// The agent that takes it.
    pub agent: String,
    /// A digest of that agent's definition.
    pub fingerprint: String,
    /// The user's message. Since format 2, one that is withheld has no text here.
    pub message: Content,
    /// Whether the message stays out of the model's view until it has been screened.
    pub withheld: bool,
    /// First turns only: the conversation whose messages this one starts from.
    pub base: Option<Prefix>,
    /// Sub-agents only: how the task runs.
    pub task: Option<TaskStart>,
}

/// See [`EntryKind::TurnRetried`].
#[derive(Clone, Debug, PartialEq)]
pub struct TurnRetried {
    /// That run.
    pub run_id: RunId,
    /// A digest of the agent's definition.
    pub fingerprint: String,
    /// Sub-agents only: how the task runs.
    pub task: Option<TaskStart>,
    /// The turn's files so far, which that run keeps too.
    pub files: Vec<File>,
}

/// See [`EntryKind::StepBegan`].
#[derive(Clone, Debug, PartialEq)]
pub struct StepBegan {
    /// Its event.
    pub start: StepStart,
    /// Whether the event's `input` is left out here, since earlier entries of the record hold it.
    pub input_is_in_record: bool,
}

/// See [`EntryKind::Drifted`].
#[derive(Clone, Debug, PartialEq)]
pub struct Drifted {
    /// The agent.
    pub agent: String,
    /// A digest of its new definition.
    pub fingerprint: String,
}

/// See [`EntryKind::ArgumentsScreened`].
#[derive(Clone, Debug, PartialEq)]
pub struct ArgumentsScreened {
    /// The call.
    pub call_id: CallId,
    /// What stands for the arguments from now on.
    pub arguments_json: String,
    /// A digest of the hooks and guardrails that saw them. Under others they are checked again.
    pub checks: String,
}

/// See [`EntryKind::CallOpened`].
#[derive(Clone, Debug, PartialEq)]
pub struct CallOpened {
    /// The call.
    pub call_id: CallId,
    /// The tool.
    pub tool_name: String,
    /// For its event; `None` if the same record holds the reply, so that they are stored once.
    pub arguments_json: Option<String>,
}

/// See [`EntryKind::ApprovalAsked`].
#[derive(Clone, Debug, PartialEq)]
pub struct ApprovalAsked {
    /// The call.
    pub call_id: CallId,
    /// The approval.
    pub approval_id: ApprovalId,
    /// What it asks for.
    pub kind: ApprovalKind,
    /// A digest of the tool's definition, so that an approval does not carry over to a changed one.
    pub fingerprint: String,
    /// The arguments that the reviewer sees, which are the only ones that the approval covers.
    pub arguments_json: String,
    /// The remote deployment's id for it, if it was raised there.
    pub remote_id: Option<String>,
}

/// See [`EntryKind::ToolAsked`].
#[derive(Clone, Debug, PartialEq)]
pub struct ToolAsked {
    /// The call.
    pub call_id: CallId,
    /// What the tool needs in order to go on, as text that only its adapter reads.
    pub state: String,
}

/// See [`EntryKind::ToolAnswered`].
#[derive(Clone, Debug, PartialEq)]
pub struct ToolAnswered {
    /// The call.
    pub call_id: CallId,
    /// What the guardrails left of the answer; `None` if there was none.
    pub answer: Option<String>,
}

/// Where a remote deployment keeps its work. With this, nothing is sent again after a crash.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RemoteHandle {
    /// Its id for the conversation.
    pub context_id: Option<String>,
    /// Its id for this turn; `None` if it answered without making a task.
    pub task_id: Option<String>,
}

/// See [`EntryKind::TaskSpawned`].
#[derive(Clone, Debug, PartialEq)]
pub struct TaskSpawned {
    /// The call.
    pub call_id: CallId,
    /// What the model calls the task.
    pub task_id: TaskId,
    /// The sub-agent.
    pub agent: String,
    /// The model's label.
    pub description: String,
    /// Whether the parent goes on meanwhile.
    pub background: bool,
    /// The sub-agent's conversation.
    pub conversation: ConversationId,
}

/// See [`EntryKind::StepEnded`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepEnded {
    /// The step's number in the turn, from 1.
    pub step: u32,
    /// Why its model call ended.
    pub finish_reason: FinishReason,
    /// What that call used.
    pub usage: Option<Usage>,
    /// How many characters the model sees of each result that is cut.
    pub cuts: BTreeMap<CallId, u32>,
    /// The reply's `provider_json`, if that was withheld and no guardrail found anything.
    pub provider_json: Option<String>,
    /// Where those results are whole, as far as they are in the workspace.
    pub kept: BTreeMap<CallId, WorkspacePath>,
}

/// A conversation passing from one agent to another.
#[derive(Clone, Debug, PartialEq)]
pub struct Handoff {
    /// The agent that gave it up.
    pub from: String,
    /// The agent that took over.
    pub to: String,
    /// The transfer call.
    pub call_id: CallId,
}

/// See [`EntryKind::HandedOff`].
#[derive(Clone, Debug, PartialEq)]
pub struct HandedOff {
    /// From whom to whom.
    pub handoff: Handoff,
    /// A digest of the target's definition.
    pub fingerprint: String,
    /// The transfer's arguments, unless they were empty.
    pub arguments_json: Option<String>,
    /// What the target sees.
    pub filter: HistoryFilter,
}

/// See [`EntryKind::TurnEnded`].
#[derive(Clone, Debug, PartialEq)]
pub struct TurnEnded {
    /// Why.
    pub finish_reason: FinishReason,
    /// Its usage, with that of its own sub-agents.
    pub usage: Option<Usage>,
}

impl LogRange {
    /// The conversation to read.
    pub fn conversation(&self) -> &ConversationId {
        match self {
            Self::Prefix(prefix) => &prefix.conversation,
            Self::Whole(conversation) => conversation,
        }
    }

    /// How many records to read, if that is known.
    pub fn length(&self) -> Option<u32> {
        match self {
            Self::Prefix(prefix) => Some(prefix.length),
            Self::Whole(_) => None,
        }
    }
}
