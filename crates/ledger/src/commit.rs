//! Applying a task's commit.

use std::collections::HashSet;

use retinue_model::{
    Activity, CallId, ClaimStatus, Code, Commit, Conclusion, Entry, EntryKind, Lease, Millis, Next,
    Outcome, Placement, Record, SignalKind, Spawn, Task, TaskEnded, TaskNumber, TaskState, Wait,
};

use crate::{BrokenInvariant, Ledger, LogRow, Result, waits};

/// Far above real use; it bounds a tree that keeps delegating.
const MAX_TASKS_PER_RUN: u32 = 20_000;

impl Ledger {
    pub(crate) fn commit(&mut self, commit: &Commit, now: Millis) -> Result<ClaimStatus> {
        let number = commit.claim.task;
        let lease = self.lease_of(&commit.claim);
        let Some(lease) = lease.filter(|lease| commit.sequence > lease.last_commit) else {
            return Ok(self.status(&commit.claim));
        };
        let activity = match commit.next {
            Next::Continue(activity) => activity,
            Next::Park(_) | Next::Release | Next::Yield | Next::End(_) => Activity::Working,
        };
        let renewed = Lease {
            last_commit: commit.sequence,
            activity,
            ..*lease
        };
        self.tasks.set_state(number, TaskState::Claimed(renewed))?;

        self.append(commit)?;
        self.forget_signals(number, commit.read_signal)?;
        self.spend(number, &commit.spending);
        self.close_model_call(commit)?;
        self.spawn(number, &commit.spawns)?;
        for child in self.children_started_by(number, &commit.cancels)? {
            self.stop(child, Conclusion::aborted())?;
        }
        for approval in &commit.withdrawals {
            self.withdraw(approval, now);
        }
        for ask in &commit.asks {
            self.ask(number, ask, now)?;
        }
        match &commit.next {
            Next::Continue(_) => {}
            Next::Park(wait) => self.park(number, wait)?,
            Next::Release => self.tasks.set_state(number, TaskState::Runnable)?,
            Next::Yield => self.requeue(number)?,
            Next::End(outcome) => self.end_task(number, Outcome::clone(outcome), now)?,
        }
        let released = self.lease_of(&commit.claim).is_none();

        if let Some(failure) = &commit.fail_run {
            self.stop_run(Conclusion::failed(failure.clone()))?;
        }
        if self.run.last_task.0 > MAX_TASKS_PER_RUN {
            let cause = format!("the run started more than {MAX_TASKS_PER_RUN} tasks");
            self.stop_run(Conclusion::failed(Code::LimitExceeded.because(cause)))?;
        }
        self.enforce_budget(now)?;
        self.open_model_call(commit)?;
        Ok(if released {
            ClaimStatus::Released
        } else {
            self.status(&commit.claim)
        })
    }

    /// Writes the commit's entries as one record, and what it keeps out of the log.
    fn append(&mut self, commit: &Commit) -> Result<()> {
        let task = self.tasks.edit(commit.claim.task)?;
        if commit.unscreened.is_some() {
            task.unscreened.clone_from(&commit.unscreened);
        }
        if commit.entries.is_empty() {
            return Ok(());
        }
        if commit.entries.iter().any(is_progress) {
            task.lost_leases = 0;
        }
        waits::follow(task, &commit.entries);
        let first_event = self.run.last_event + 1;
        let events = commit
            .entries
            .iter()
            .filter(|entry| entry.has_event())
            .count() as u32;
        self.run.last_event += events;
        self.changes.log.push(LogRow {
            conversation: task.spec.conversation.clone(),
            position: task.length,
            last_event: (events > 0).then_some(self.run.last_event),
            record: Record {
                first_event,
                subagent: task.spec.subagent.clone(),
                entries: commit.entries.clone(),
                notices: Vec::new(),
            },
        });
        task.length += 1;
        task.opening = None;
        if task.number == TaskNumber::LEAD
            && let Some(conversation) = &mut self.run.conversation
        {
            conversation.length = task.length;
            self.run.steps = commit.steps;
            self.run.active_agent.clone_from(&commit.agent);
        }
        self.hold_files_in(&commit.entries);
        Ok(())
    }

    /// An ended child is kept only as a signal, so it goes once that is read.
    fn forget_signals(&mut self, number: TaskNumber, last_read: u32) -> Result<()> {
        let is_read = |child: &&Task| child.end().is_some_and(|signal| signal.number <= last_read);
        let children = self.tasks.children(self.tasks.get(number)?);
        let read: Vec<_> = children.filter(is_read).map(|child| child.number).collect();
        for child in &read {
            self.tasks.remove(*child);
        }
        let task = self.tasks.edit(number)?;
        task.children -= read.len() as u32;
        task.inbox.retain(|signal| signal.number > last_read);
        Ok(())
    }

    fn spawn(&mut self, parent: TaskNumber, spawns: &[Spawn]) -> Result<()> {
        if spawns.is_empty() {
            return Ok(());
        }
        for Spawn {
            spec,
            opening,
            length,
        } in spawns.iter().cloned()
        {
            self.run.last_task = self.run.last_task.next();
            self.tasks.insert(Task::new(
                self.run.last_task,
                Some(parent),
                spec,
                opening,
                length,
            ));
        }
        self.tasks.edit(parent)?.children += spawns.len() as u32;
        self.fill_background_slots(parent)
    }

    /// Starts held-back tasks, first in first out, while their parent has slots for them.
    fn fill_background_slots(&mut self, parent: TaskNumber) -> Result<()> {
        let children = self.tasks.live_children(self.tasks.get(parent)?);
        let (held_back, started): (Vec<_>, Vec<_>) = children
            .filter(|child| child.spec.is_background())
            .partition(|child| child.state == TaskState::HeldBack);
        let mut admitted = Vec::new();
        for child in held_back {
            let taken = (started.len() + admitted.len()) as u32;
            match child.spec.placement {
                Placement::Background { slots } if taken >= slots => break,
                _ => admitted.push(child.number),
            }
        }
        for child in admitted {
            self.tasks.set_state(child, TaskState::Runnable)?;
        }
        Ok(())
    }

    /// Those that have not ended, oldest first.
    fn children_started_by(&self, parent: TaskNumber, calls: &[CallId]) -> Result<Vec<TaskNumber>> {
        if calls.is_empty() {
            return Ok(Vec::new());
        }
        let calls: HashSet<_> = calls.iter().collect();
        let is_named = |child: &&Task| child.spec.started_by().is_some_and(|id| calls.contains(id));
        let children = self.tasks.live_children(self.tasks.get(parent)?);
        Ok(children
            .filter(is_named)
            .map(|child| child.number)
            .collect())
    }

    /// For a task that has left no call under way.
    pub(crate) fn requeue(&mut self, number: TaskNumber) -> Result<()> {
        self.tasks.edit(number)?.was_parked = true;
        self.tasks.set_state(number, TaskState::Runnable)
    }

    /// Refused while a signal is unread, since its wake-up has come and gone.
    pub(crate) fn park(&mut self, number: TaskNumber, wait: &Wait<CallId>) -> Result<()> {
        if self
            .tasks
            .unread_signals(self.tasks.get(number)?)
            .next()
            .is_some()
        {
            return Ok(());
        }
        let children = self.children_started_by(number, &wait.children)?;
        let wait = Wait {
            children,
            wake_on: wait.wake_on,
            wake_at: wait.wake_at,
        };
        self.tasks.edit(number)?.was_parked = true;
        self.tasks.set_state(number, TaskState::Parked(wait))
    }

    pub(crate) fn end_task(
        &mut self,
        number: TaskNumber,
        outcome: Outcome,
        now: Millis,
    ) -> Result<()> {
        self.withdraw_where(|approval| approval.task == number, now);
        self.forget_signals(number, self.run.last_signal)?;
        let task = self.tasks.edit(number)?;
        if task.children > 0 {
            return Err(BrokenInvariant::EndedBeforeChildren(number));
        }
        let (Some(parent), Some(subagent)) = (task.parent, &task.spec.subagent) else {
            self.tasks.remove(number);
            self.finish(outcome, now);
            return Ok(());
        };
        let task_id = subagent.task_id.clone();
        let ended = TaskEnded {
            task_id,
            outcome,
            length: task.length,
            ended_at: now,
        };
        let frees_a_slot = task.spec.is_background();
        task.opening = None;
        task.unscreened = None;
        task.waits.clear();

        let signal = self.number_signal(SignalKind::TaskEnded(ended));
        self.tasks
            .set_state(number, TaskState::Ended(Box::new(signal)))?;
        if frees_a_slot {
            self.fill_background_slots(parent)?;
        }
        self.tell_parent(parent, number)
    }
}

/// Whether an entry shows that the task got past whatever killed its last holder.
fn is_progress(entry: &Entry) -> bool {
    matches!(entry.kind, EntryKind::Replied(_) | EntryKind::CallEnded(_))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Command, testing::*};

    #[test]
    fn a_repeated_commit_is_stored_once() {
        let mut run = TestRun::start();
        let lead = run.claim(LEAD);
        let mut commit = run.next_commit(&lead);
        commit.entries.push(reply());
        commit.spawns.push(child("a"));
        for _ in 0..2 {
            run.apply(Command::Commit(Box::new(commit.clone())));
        }
        assert_eq!(run.task(LEAD).length, 1);
        assert_eq!(run.task(LEAD).children, 1);
    }

    #[test]
    fn a_child_that_ends_first_keeps_its_parent_from_parking() {
        let mut run = TestRun::start();
        let lead = run.claim(LEAD);
        run.commit(&lead, |commit| commit.spawns.push(child("a")));
        run.run_to_end(FIRST);

        assert_eq!(run.park(&lead, &["a"]), ClaimStatus::Held);
        let signal = run.ledger.update_for(&lead).signals.remove(0);
        run.commit(&lead, |commit| commit.read_signal = signal.number);
        assert!(run.ledger.task(FIRST).is_none());
    }

    #[test]
    fn background_tasks_take_their_slots_in_order() {
        let mut run = TestRun::start();
        let lead = run.claim(LEAD);
        run.commit(&lead, |commit| {
            commit.spawns.extend(["a", "b", "c"].map(background_child))
        });
        assert_eq!(run.runnable(), [FIRST]);

        run.run_to_end(FIRST);
        assert_eq!(run.runnable(), [SECOND]);
    }
}
