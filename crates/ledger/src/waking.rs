//! Signals and timers, and the parked tasks that they wake.

use retinue_model::{CallResult, Millis, Signal, SignalKind, Task, TaskNumber, TaskState, WakeOn};

use crate::{Ledger, Result};

impl Ledger {
    /// The next time at which a tick has something to do.
    pub fn wake_at(&self) -> Option<Millis> {
        let timers = self.tasks.all().filter_map(|task| task.wait()?.wake_at);
        timers
            .chain(self.next_expiry())
            .chain(self.duration_deadline())
            .min()
    }

    /// Whether a parked task has an ended child that has yet to wake it.
    pub fn has_deferred_wake_up(&self) -> bool {
        self.tasks.all().any(|task| self.awaits_ended_child(task))
    }

    pub(crate) fn tick(&mut self, now: Millis) -> Result<()> {
        self.expire_approvals(now)?;
        self.enforce_budget(now)?;
        self.wake_where(|ledger, task| {
            let timer = task.wait().and_then(|wait| wait.wake_at);
            timer.is_some_and(|at| at <= now) || ledger.awaits_ended_child(task)
        })
    }

    pub(crate) fn accept_late_result(
        &mut self,
        task: TaskNumber,
        result: &CallResult,
    ) -> Result<()> {
        self.signal(task, SignalKind::LateResult(result.clone()))
    }

    /// Does nothing if the task has no more use for news.
    pub(crate) fn signal(&mut self, number: TaskNumber, kind: SignalKind) -> Result<()> {
        let listens = |task: &Task| task.end().is_none() && task.stop.is_none();
        if !self.tasks.find(number).is_some_and(listens) {
            return Ok(());
        }
        let signal = self.number_signal(kind);
        let task = self.tasks.edit(number)?;
        task.inbox.push(signal);
        if task.wait().is_some() {
            self.tasks.set_state(number, TaskState::Runnable)?;
        }
        self.tell_holder(number);
        Ok(())
    }

    pub(crate) fn number_signal(&mut self, kind: SignalKind) -> Signal {
        self.run.last_signal += 1;
        Signal {
            number: self.run.last_signal,
            kind,
        }
    }

    /// A child has ended.
    pub(crate) fn tell_parent(&mut self, parent: TaskNumber, child: TaskNumber) -> Result<()> {
        self.tell_holder(parent);
        let task = self.tasks.get(parent)?;
        let Some(wait) = task.wait() else {
            return Ok(());
        };
        let wakes_now = if task.stop.is_some() {
            self.tasks.live_children(task).next().is_none()
        } else if wait.children.binary_search(&child).is_ok() {
            // Children tend to end in order, so the search from the back ends soonest.
            let all_ended = || {
                wait.children
                    .iter()
                    .rev()
                    .all(|child| self.tasks.has_ended(*child))
            };
            wait.wake_on == WakeOn::Any || all_ended()
        } else {
            return Ok(());
        };
        if wakes_now {
            return self.tasks.set_state(parent, TaskState::Runnable);
        }
        self.changes.wake_up_deferred = true;
        Ok(())
    }

    pub(crate) fn do_deferred_wake_ups(&mut self) -> Result<()> {
        self.wake_where(Self::awaits_ended_child)
    }

    fn awaits_ended_child(&self, task: &Task) -> bool {
        let has_ended = |child: &TaskNumber| self.tasks.has_ended(*child);
        task.wait()
            .is_some_and(|wait| wait.children.iter().any(has_ended))
    }

    fn wake_where(&mut self, is_due: impl Fn(&Self, &Task) -> bool) -> Result<()> {
        let due = self.tasks.all().filter(|task| is_due(self, task));
        for number in due.map(|task| task.number).collect::<Vec<_>>() {
            self.tasks.set_state(number, TaskState::Runnable)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use retinue_model::{Next, Wait};

    use super::*;
    use crate::{Command, testing::*};

    fn waiting_for_two() -> TestRun {
        let mut run = TestRun::start();
        let lead = run.claim(LEAD);
        run.commit(&lead, |commit| commit.spawns.extend(["a", "b"].map(child)));
        run.park(&lead, &["a", "b"]);
        run
    }

    #[test]
    fn only_the_last_child_wakes_its_parent_at_once() {
        let mut run = waiting_for_two();
        run.run_to_end(FIRST);
        assert_eq!(run.runnable(), [SECOND]);

        run.run_to_end(SECOND);
        assert_eq!(run.runnable(), [LEAD]);
    }

    #[test]
    fn a_tick_makes_up_for_a_wake_up_that_was_deferred() {
        let mut run = waiting_for_two();
        run.run_to_end(FIRST);
        assert!(run.ledger.take_changes(0).wake_up_deferred);

        run.apply(Command::Tick);
        assert_eq!(run.runnable(), [LEAD, SECOND]);
    }

    #[test]
    fn a_timer_wakes_its_task_and_no_sooner() {
        let mut run = TestRun::start();
        let lead = run.claim(LEAD);
        let wait = Wait {
            wake_at: Some(50),
            ..Wait::default()
        };
        run.commit(&lead, |commit| commit.next = Next::Park(wait));
        assert_eq!(run.ledger.wake_at(), Some(50));

        run.tick_at(49);
        assert!(run.task(LEAD).wait().is_some());
        run.tick_at(50);
        assert_eq!(run.task(LEAD).state, TaskState::Runnable);
    }
}
