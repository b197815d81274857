//! Stopping a subtree.
//!
//! Its holders are fenced out at once. Each task is then claimed one last time, children before
//! parents and by any process, only so that the agent loop gives every open call its result.

use std::collections::HashSet;

use retinue_model::{
    Code, Conclusion, FinishReason, Millis, Queue, RunState, TaskNumber, TaskState, Wait,
};

use crate::{Ledger, Result};

impl Ledger {
    pub(crate) fn cancel(&mut self, now: Millis) -> Result<()> {
        if let RunState::Queued(_) = self.run.state {
            self.finish(Conclusion::aborted().into(), now);
            return Ok(());
        }
        // A lead that was stopped for another reason may still be waiting to tell its hooks.
        if self
            .tasks
            .find(TaskNumber::LEAD)
            .is_some_and(|lead| !lead.waits.is_empty())
        {
            self.tasks
                .edit(TaskNumber::LEAD)?
                .stop
                .take_if(|stop| stop.finish_reason != FinishReason::Aborted);
        }
        self.stop_run(Conclusion::aborted())
    }

    pub(crate) fn stop_run(&mut self, reason: Conclusion) -> Result<()> {
        if self.run.is_done() {
            return Ok(());
        }
        self.stop(TaskNumber::LEAD, reason)
    }

    /// Stops `root` for `reason`, and cancels all below it. The first reason stands.
    pub(crate) fn stop(&mut self, root: TaskNumber, reason: Conclusion) -> Result<()> {
        let mut unvisited = vec![(root, reason)];
        while let Some((number, reason)) = unvisited.pop() {
            let task = self.tasks.get(number)?;
            if task.stop.is_some() || task.end().is_some() {
                continue;
            }
            let mut state = TaskState::Runnable;
            for child in self.tasks.live_children(task) {
                unvisited.push((child.number, Conclusion::aborted()));
                state = TaskState::Parked(Wait::default());
            }
            self.revoke(number)?;
            self.tasks.set_state(number, state)?;
            let task = self.tasks.edit(number)?;
            task.stop = Some(reason);
            task.lost_leases = 0;
            task.spec.queue = Queue::closing();
        }
        Ok(())
    }

    /// Nobody may decide a call that will never run.
    pub(crate) fn withdraw_from_stopping_tasks(&mut self, now: Millis) -> Result<()> {
        let mut stopping = HashSet::new();
        for approval in self.pending.values() {
            if self.tasks.get(approval.task)?.stop.is_some() {
                stopping.insert(approval.task);
            }
        }
        self.withdraw_where(|approval| stopping.contains(&approval.task), now);
        Ok(())
    }

    pub(crate) fn fail_damaged(&mut self, unreadable_tasks: &[TaskNumber], now: Millis) {
        for number in unreadable_tasks {
            self.tasks.remove(*number);
        }
        let failure =
            Code::DataDamaged.because("the run's stored data is damaged; start a new run");
        self.abandon(Conclusion::failed(failure), now);
    }

    /// Ends the run whatever state it is in, and relies on no invariant.
    pub(crate) fn abandon(&mut self, reason: Conclusion, now: Millis) {
        self.withdraw_where(|_| true, now);
        for number in self.tasks.all().map(|task| task.number).collect::<Vec<_>>() {
            self.tell_holder(number);
            self.tasks.remove(number);
        }
        match &mut self.run.state {
            // Its watchers and webhooks have heard of its end already.
            RunState::Done { outcome, .. } => **outcome = reason.into(),
            _ => self.finish(reason.into(), now),
        }
    }
}

#[cfg(test)]
mod tests {
    use retinue_model::ClaimStatus;

    use super::*;
    use crate::{Command, testing::*};

    #[test]
    fn a_cancelled_tree_is_closed_from_its_leaves_up() {
        let mut run = TestRun::start();
        let lead = run.claim(LEAD);
        run.commit(&lead, |commit| commit.spawns.push(child("a")));
        run.ask_and_park(FIRST, ask("one"));

        run.apply(Command::Cancel);
        assert_eq!(run.ledger.status(&lead), ClaimStatus::Cancelled);
        assert!(run.ledger.describe().pending_approvals.is_empty());
        assert_eq!(run.runnable(), [FIRST]);

        run.run_to_end(FIRST);
        assert_eq!(run.runnable(), [LEAD]);
    }

    #[test]
    fn a_damaged_run_ends_at_once_and_leaves_no_rows() {
        let mut run = TestRun::start();
        run.ask_and_park(LEAD, ask("one"));
        run.apply(Command::FailDamaged {
            unreadable_tasks: vec![FIRST],
        });

        assert_eq!(run.conclusion().error.unwrap().code, Code::DataDamaged);
        assert!(
            run.ledger
                .take_changes(0)
                .tasks
                .into_keys()
                .eq([LEAD, FIRST])
        );
        assert!(run.ledger.task(LEAD).is_none());
    }
}
