//! What can be done to a run. Every command is safe to repeat.

use retinue_model::{
    Approval, ApprovalId, Assignment, CallResult, ChangeOutcome, Claim, ClaimStatus, Commit,
    Decision, Failure, ProcessId, Run, TaskNumber,
};

use crate::CheckedChange;

/// A change to one run.
#[derive(Clone, Debug)]
pub enum Command {
    /// A queued run takes over its session's conversation.
    TakeTurn {
        /// The run before it, which has ended.
        previous: Box<Run>,
    },
    /// Gives runnable tasks to processes.
    Claim(Vec<Grant>),
    /// Stores what a task decided, unless its claim is fenced out or this was stored before.
    Commit(Box<Commit>),
    /// Passes on a result that a process got after it had lost the task.
    LateResult {
        /// The task.
        task: TaskNumber,
        /// The result, which counts if the call is still open.
        result: Box<CallResult>,
    },
    /// Stores new versions of files, and gives the result of the call that made them to its task.
    ChangeWorkspace(Box<CheckedChange>),
    /// Settles an approval that is pending, and wakes the task that asked.
    Decide {
        /// The approval.
        approval: ApprovalId,
        /// The whole decision.
        decision: Box<Decision>,
    },
    /// Takes a task from a process whose lease has run out.
    ExpireLease {
        /// The claim.
        claim: Claim,
        /// Its last commit when the lease was found to have run out.
        last_commit: u32,
        /// Whose fault that may be.
        blame: Blame,
    },
    /// Fails a task that no process has offered to run for too long. The claim has its epoch.
    GiveUpWaiting(Claim),
    /// Does whatever is due: timeouts, expiry, the duration limit, and wake-ups that were put off.
    Tick,
    /// Cancels the run's whole tree.
    Cancel,
    /// Stops the run's whole tree, because its tenant or user has reached a spending cap.
    StopAtCap(Failure),
    /// Fails the run at once and without the agent loop, because some of its rows cannot be used.
    FailDamaged {
        /// Tasks whose rows could not even be read, and must be deleted too.
        unreadable_tasks: Vec<TaskNumber>,
    },
}

/// A runnable task, and the process that is to have it.
#[derive(Clone, Copy, Debug)]
pub struct Grant {
    /// The task.
    pub task: TaskNumber,
    /// The process.
    pub process: ProcessId,
    /// How long its claims last without a renewal.
    pub lease_ms: u32,
    /// The stored format that it writes.
    pub format: u32,
}

/// Whose fault it may be that a lease ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    /// The task's: it may have killed its process. That uses up one of its attempts.
    Task,
    /// The store's or its database's, which was away.
    Store,
}

/// What came of a [`Command`].
#[derive(Clone, Debug)]
pub enum Applied {
    /// Nothing that its sender needs to know.
    Done,
    /// Of [`Command::Claim`]: an assignment for each grant, in order.
    Claimed(Vec<Assignment>),
    /// Of [`Command::Commit`]: how the claim stands afterwards.
    Committed(ClaimStatus),
    /// Of [`Command::ExpireLease`], if the claim was taken away.
    Expired(Claim),
    /// Of [`Command::Decide`]: the approval, unless it was not pending.
    Decided(Option<Box<Approval>>),
    /// Of [`Command::ChangeWorkspace`]; `None` if another change came first, so that this one must
    /// be checked again.
    WorkspaceChanged(Option<ChangeOutcome>),
}
