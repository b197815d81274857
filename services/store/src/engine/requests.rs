//! What the rest of the engine can ask of its writer.

use retinue_ledger::{Applied, Command, Ledger};
use retinue_model::{
    Claim, ClaimStatus, ClaimUpdate, Commit, Failure, Offer, ProcessId, Queue, Run, RunId,
};
use retinue_proto::mesh::Topic;
use tokio::sync::oneshot;

use super::{followers::Follower, links::ReplyTo, streams::RunnerStream};

pub(super) enum Request {
    Work(RunId, Work),
    Offer(Offer, ReplyTo),
    Ping(ReplyTo),
    Resize(ProcessId, u32),
    Detach(RunnerStream),
    /// A process no longer works on a claim, so its slot is free.
    Dropped(ProcessId, Claim),
    /// A follower is new to a topic, and may have missed what was just written.
    CatchUp(Topic, Follower),
    /// Another store has no room for this run's tasks in this queue.
    Runnable(RunId, Queue),
    /// Tasks may be waiting in any queue.
    CheckAllQueues,
    /// Another store changed this run under a process that may be attached here.
    Refresh(RunId),
    ServedQueues(oneshot::Sender<Vec<Queue>>),
}

/// A change to one run. It is applied again if another store gets to the run first.
pub(super) enum Work {
    Create {
        /// Taken when the batch is put together.
        ledger: Option<Box<Ledger>>,
        reply: oneshot::Sender<Result<bool, Failure>>,
    },
    Apply {
        command: Command,
        /// What came of it, once it has been applied.
        applied: Option<Applied>,
        waiter: Waiter,
    },
}

/// Who is told once a command is on disk.
pub(super) enum Waiter {
    Nobody,
    Caller(oneshot::Sender<Result<Option<Written>, Failure>>),
    /// The process whose commit it is.
    Runner(ProcessId, ReplyTo),
}

/// A command that is on disk.
#[derive(Debug)]
pub struct Written {
    /// What came of it.
    pub applied: Applied,
    /// The run's row as it was written.
    pub run: Run,
}

impl Work {
    pub fn create(ledger: Ledger, reply: oneshot::Sender<Result<bool, Failure>>) -> Self {
        Self::Create {
            ledger: Some(Box::new(ledger)),
            reply,
        }
    }

    pub fn command(command: Command, waiter: Waiter) -> Self {
        Self::Apply {
            command,
            applied: None,
            waiter,
        }
    }

    /// The commit, if it is one, with the process that sent it.
    pub fn as_commit(&self) -> Option<(ProcessId, &Commit)> {
        match self {
            Self::Apply {
                command: Command::Commit(commit),
                waiter: Waiter::Runner(process, _),
                ..
            } => Some((*process, commit)),
            _ => None,
        }
    }

    /// Tells whoever waits that the batch is on disk. `ledger` is `None` if there is no such run.
    pub fn succeed(self, ledger: Option<&Ledger>) {
        match self {
            Self::Create {
                ledger: unused,
                reply,
            } => {
                reply.send(Ok(unused.is_none())).ok();
            }
            Self::Apply {
                applied,
                waiter: Waiter::Caller(reply),
                ..
            } => {
                let written = ledger.map(|ledger| Written {
                    applied: applied.unwrap_or(Applied::Done),
                    run: ledger.run().clone(),
                });
                reply.send(Ok(written)).ok();
            }
            Self::Apply {
                command,
                applied,
                waiter: Waiter::Runner(_, reply),
            } => {
                reply.update(update_after(&command, applied.as_ref(), ledger));
            }
            Self::Apply {
                waiter: Waiter::Nobody,
                ..
            } => {}
        }
    }

    pub fn fail(self, failure: &Failure) {
        match self {
            Self::Create { reply, .. } => {
                reply.send(Err(failure.clone())).ok();
            }
            Self::Apply {
                waiter: Waiter::Caller(reply),
                ..
            } => {
                reply.send(Err(failure.clone())).ok();
            }
            Self::Apply {
                waiter: Waiter::Runner(_, reply),
                ..
            } => reply.refuse(failure.clone()),
            Self::Apply {
                waiter: Waiter::Nobody,
                ..
            } => {}
        }
    }
}

/// Taken after the whole batch, so that a cancellation later in it stops the commit's effects.
fn update_after(
    command: &Command,
    applied: Option<&Applied>,
    ledger: Option<&Ledger>,
) -> ClaimUpdate {
    if let Some(Applied::Committed(ClaimStatus::Released)) = applied {
        return ClaimStatus::Released.into();
    }
    let (Command::Commit(commit), Some(ledger)) = (command, ledger) else {
        return ClaimStatus::Cancelled.into();
    };
    let mut update = ledger.update_for(&commit.claim);
    if commit.report_children && update.status == ClaimStatus::Held {
        update.children = ledger.report_children(commit.claim.task);
    }
    update
}
