//! Stopping a subtree.
//!
//! Its holders are fenced out at once. Each task is then claimed one last time, children before
//! parents and by any process, only so that the agent loop gives every open call its result.

use std::collections::HashSet;

use retinue_proto::{
    Failure,
    api::{FinishReason, RunState},
    mesh::{Conclusion, Outcome, Stage},
    queue,
    time::Millis,
};

use super::{LEAD, Ledger};

pub(super) fn aborted() -> Conclusion {
    Conclusion {
        finish_reason: FinishReason::Aborted.into(),
        ..Conclusion::default()
    }
}

pub(super) fn failed(failure: Failure) -> Conclusion {
    Conclusion {
        finish_reason: FinishReason::Error.into(),
        error: Some(failure.into()),
        object_json: None,
    }
}

impl Ledger {
    pub fn cancel(&mut self, now: Millis) {
        if self.run.state() == RunState::Queued {
            return self.finish(outcome_of(aborted()), now);
        }
        self.stop(LEAD, aborted());
        self.settle(now);
    }

    /// Fails the run at once and without the agent loop, because some of what is stored cannot be
    /// read.
    pub fn abandon(&mut self, failure: Failure, now: Millis) {
        let askers = self.approvals.values().map(|stored| stored.task).collect();
        self.withdraw_all(&askers, now);
        for number in self.tasks.keys().copied().collect::<Vec<_>>() {
            self.revoke(number);
            self.remove_task(number);
        }
        let outcome = outcome_of(failed(failure));
        if self.run.state() == RunState::Done {
            self.run.outcome = Some(outcome);
            self.run.finished_at = now;
        } else {
            self.finish(outcome, now);
        }
    }

    /// Stops `root` for `reason` and cancels all below it. The first reason stands.
    pub(super) fn stop(&mut self, root: u32, reason: Conclusion) {
        if self
            .tasks
            .get(&root)
            .is_none_or(|task| task.stop.is_some() || task.stage() == Stage::Ended)
        {
            return;
        }
        let mut subtree = vec![root];
        let mut reason = Some(reason);
        while let Some(number) = subtree.pop() {
            let live: Vec<_> = self
                .live_children(number)
                .map(|child| (child.number, child.stop.is_some()))
                .collect();
            subtree.extend(
                live.iter()
                    .filter(|(_, stopping)| !stopping)
                    .map(|(child, _)| child),
            );
            self.revoke(number);
            self.set_stage(
                number,
                if live.is_empty() {
                    Stage::Runnable
                } else {
                    Stage::Parked
                },
            );
            let Some(task) = self.edit(number) else {
                continue;
            };
            (task.stop, task.lost_leases) = (Some(reason.take().unwrap_or_else(aborted)), 0);
            (task.awaited, task.eager, task.wake_at) = Default::default();
            task.brief.get_or_insert_default().queue = queue::CLOSING.to_owned();
        }
    }

    /// Nobody may decide a call that will never run.
    pub(super) fn withdraw_from_stopping_tasks(&mut self, now: Millis) {
        let askers = self.approvals.values().map(|stored| stored.task);
        let stopping: HashSet<_> = askers
            .filter(|task| self.tasks.get(task).is_none_or(|task| task.stop.is_some()))
            .collect();
        self.withdraw_all(&stopping, now);
    }

    /// Ends a task without the agent loop, because even closing it kills its process.
    pub(super) fn end_unclosed(&mut self, number: u32, stop: Conclusion, now: Millis) {
        self.end_task(number, outcome_of(stop), now);
    }
}

fn outcome_of(stop: Conclusion) -> Outcome {
    Outcome {
        finish_reason: stop.finish_reason,
        error: stop.error,
        ..Outcome::default()
    }
}
