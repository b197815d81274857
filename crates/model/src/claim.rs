//! What the store tells a process about the tasks that it holds.

use std::sync::Arc;

use crate::{
    ApprovalId, CallId, Conclusion, Epoch, Millis, Opening, ProcessId, Queue, RunContext, RunId,
    Signal, TaskNumber, TaskSpec, TaskStatus, Unscreened,
};

/// One claim on one task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    /// The run.
    pub run_id: RunId,
    /// The task.
    pub task: TaskNumber,
    /// Tells it from other claims on that task.
    pub epoch: Epoch,
}

/// What a process can take on.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    /// The process.
    pub process: ProcessId,
    /// The queues that it pulls from.
    pub queues: Vec<Queue>,
    /// How many tasks it holds at most.
    pub slots: u32,
    /// How long its claims last without a renewal.
    pub lease_ms: u32,
    /// The claims that it holds from before this stream.
    pub held: Vec<Claim>,
    /// The stored format that it reads and writes.
    pub format: u32,
}

/// A task, now claimed for the process that receives this.
#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    /// The claim.
    pub claim: Claim,
    /// The run.
    pub run: Arc<RunContext>,
    /// The task.
    pub spec: TaskSpec,
    /// How many records its conversation has.
    pub length: u32,
    /// How its turn begins, if it has not begun.
    pub opening: Option<Opening>,
    /// Its unread signals.
    pub signals: Vec<Signal>,
    /// Set if it must only close its conversation.
    pub stop: Option<Conclusion>,
    /// What it has kept out of the log.
    pub unscreened: Option<Box<Unscreened>>,
    /// When it began to wait for a slot, if it had to and its run is traced.
    pub queued_at: Option<Millis>,
    /// Whether its last holder parked it, and so left no call under way.
    pub was_parked: bool,
}

/// Whether a process still has a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClaimStatus {
    /// It has.
    Held,
    /// It gave the claim up with its last commit.
    Released,
    /// Its lease ran out. Tools under way may finish and report late results.
    Lost,
    /// The task must stop, and so must its calls.
    Cancelled,
}

/// The store's word on a claim: the reply to a commit, or news between commits.
#[derive(Clone, Debug, PartialEq)]
pub struct ClaimUpdate {
    /// Whether the process still has it.
    pub status: ClaimStatus,
    /// The task's unread signals.
    pub signals: Vec<Signal>,
    /// Its children, if the commit asked.
    pub children: Vec<ChildReport>,
    /// The number of the run's latest event.
    pub last_event: u32,
}

/// An update that the holder of a claim did not ask for.
#[derive(Clone, Debug, PartialEq)]
pub struct ClaimNews {
    /// The claim.
    pub claim: Claim,
    /// How it stands.
    pub update: ClaimUpdate,
}

/// A child whose end its parent has not read.
#[derive(Clone, Debug, PartialEq)]
pub struct ChildReport {
    /// The call that started it.
    pub call_id: CallId,
    /// How it stands.
    pub status: TaskStatus,
    /// The first approval that it waits for.
    pub awaits: Option<AwaitedApproval>,
}

/// The approval that holds a child up.
#[derive(Clone, Debug, PartialEq)]
pub struct AwaitedApproval {
    /// Its id.
    pub id: ApprovalId,
    /// Its tool.
    pub tool_name: String,
}

impl From<ClaimStatus> for ClaimUpdate {
    fn from(status: ClaimStatus) -> Self {
        Self {
            status,
            signals: Vec::new(),
            children: Vec::new(),
            last_event: 0,
        }
    }
}
