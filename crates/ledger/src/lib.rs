//! A run with its live tasks and pending approvals, and the rules that change them.
//!
//! The run is the unit of order. Every [`Command`] sees all of it, and what it changed is written
//! as a whole, provided that the run's row still has the version that it saw. Nothing here does I/O
//! or reads a clock.

mod approvals;
mod budget;
mod caps;
mod changes;
mod claims;
mod command;
mod commit;
mod files;
mod forks;
mod inheritance;
mod invariants;
mod pausing;
mod reservations;
mod stopping;
mod tasks;
#[cfg(test)]
mod testing;
mod turns;
mod waits;
mod waking;
mod workspace;

use std::{collections::BTreeMap, mem};

pub use changes::{Changes, Deadline, Holder, LogRow, Milestone};
pub use claims::MAX_LOST_LEASES;
pub use command::{Applied, Blame, Command, Grant};
pub use files::{Audience, HeldFile};
pub use forks::Fork;
pub use invariants::BrokenInvariant;
use retinue_model::{
    Approval, ApprovalId, Code, Conclusion, DeliveryKind, Millis, Run, RunContext, Task,
    TaskNumber, TraceCursor, wire,
};
use retinue_proto::api;
use tasks::Tasks;
pub use turns::refuse_busy_session;
pub use workspace::CheckedChange;

type Result<T, E = BrokenInvariant> = std::result::Result<T, E>;

/// One run, with its live tasks and pending approvals.
#[derive(Clone, Debug)]
pub struct Ledger {
    run: Run,
    tasks: Tasks,
    pending: BTreeMap<ApprovalId, Approval>,
    changes: Changes,
}

impl Ledger {
    /// Puts a run together from its rows. Call [`Ledger::check`] on rows that may be damaged.
    pub fn restore(
        run: Run,
        tasks: impl IntoIterator<Item = Task>,
        pending: impl IntoIterator<Item = Approval>,
    ) -> Self {
        let by_id = |approval: Approval| (approval.request.id.clone(), approval);
        Self {
            run,
            tasks: Tasks::restore(tasks),
            pending: pending.into_iter().map(by_id).collect(),
            changes: Changes::default(),
        }
    }

    /// Carries out a command, and then works out again whether the run is paused.
    ///
    /// If that shows the run to be inconsistent, the run is failed, and the ledger must still be
    /// written. Going on could repeat a call, and a panic would take every other run with it.
    pub fn apply(&mut self, command: &Command, now: Millis) -> Result<Applied> {
        let applied = self.execute(command, now).and_then(|applied| {
            self.grant_shares()?;
            self.settle(now)?;
            self.check_in_debug_builds()?;
            Ok(applied)
        });
        if let Err(broken) = &applied {
            let cause = format!("the run's state is inconsistent, since {broken}; report this");
            self.abandon(Conclusion::failed(Code::Internal.because(cause)), now);
        }
        applied
    }

    fn execute(&mut self, command: &Command, now: Millis) -> Result<Applied> {
        match command {
            Command::Claim(grants) => return self.claim(grants).map(Applied::Claimed),
            Command::Commit(commit) => return self.commit(commit, now).map(Applied::Committed),
            Command::Decide { approval, decision } => {
                return self.decide(approval, decision, now).map(Applied::Decided);
            }
            Command::TakeTurn { previous } => self.take_turn(Some(previous), now),
            Command::LateResult { task, result } => self.accept_late_result(*task, result)?,
            Command::ExpireLease {
                claim,
                last_commit,
                blame,
            } => {
                return self.expire_lease(claim, *last_commit, *blame, now);
            }
            Command::ChangeWorkspace(checked) => {
                return self
                    .change_workspace(checked)
                    .map(Applied::WorkspaceChanged);
            }
            Command::GiveUpWaiting(claim) => self.give_up_waiting(claim)?,
            Command::Tick => self.tick(now)?,
            Command::Cancel => self.cancel(now)?,
            Command::StopAtCap(failure) => self.stop_at_cap(failure.clone(), now)?,
            Command::FailDamaged { unreadable_tasks } => self.fail_damaged(unreadable_tasks, now),
        }
        Ok(Applied::Done)
    }

    /// Hands over what is to be written, under the run's next version.
    pub fn take_changes(&mut self, now: Millis) -> Changes {
        if self
            .context()
            .trace
            .as_ref()
            .is_some_and(|trace| trace.exported)
        {
            self.tasks.note_queued(now);
            if self.changes.log.iter().any(|row| row.last_event.is_some()) {
                self.deliver(DeliveryKind::Trace(TraceCursor::default()), now);
            }
        }
        self.run.version += 1;
        Changes {
            tasks: self.tasks.take_changed(),
            ..mem::take(&mut self.changes)
        }
    }

    /// The run's own row.
    pub fn run(&self) -> &Run {
        &self.run
    }

    /// What was fixed at the run's start.
    pub fn context(&self) -> &RunContext {
        &self.run.context
    }

    /// A task, unless it is over and its parent knows.
    pub fn task(&self, number: TaskNumber) -> Option<&Task> {
        self.tasks.find(number)
    }

    /// The tasks that wait for a process, oldest first.
    pub fn runnable(&self) -> impl Iterator<Item = &Task> {
        self.tasks.runnable()
    }

    /// The run as clients see it.
    pub fn describe(&self) -> api::Run {
        api::Run {
            pending_approvals: self.describe_pending(),
            waits: self.describe_waits(),
            ..wire::describe_run(&self.run)
        }
    }
}
