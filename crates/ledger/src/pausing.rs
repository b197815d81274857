//! When waiting for people makes a task, or the whole run, paused.

use prost::Message;
use std::collections::{HashMap, HashSet};

use retinue_model::{
    AwaitedApproval, ChildReport, Millis, RunState, Signal, SignalKind, Task, TaskNumber,
    TaskState, TaskStatus, wire,
};
use retinue_proto::api::{self, event};

use crate::{Ledger, Result};

/// A run can pause once for each of its approvals, so listing all of them each time would make its
/// log grow with their square.
const MAX_PAUSE_BYTES: usize = 16 * 1024;

impl Ledger {
    /// How a task's children stand, apart from those whose end it has read.
    pub fn report_children(&self, parent: TaskNumber) -> Vec<ChildReport> {
        let Some(parent) = self.tasks.find(parent) else {
            return Vec::new();
        };
        let mut blocked = BlockedTasks::of(self);
        let pending = self.pending_in_call_order();
        let mut reports = Vec::new();
        for child in self.tasks.children(parent) {
            let Some(call_id) = child.spec.started_by().cloned() else {
                continue;
            };
            let mut report = ChildReport {
                call_id,
                status: TaskStatus::Running,
                awaits: None,
            };
            if let Some(Signal {
                kind: SignalKind::TaskEnded(ended),
                ..
            }) = child.end()
            {
                report.status = ended.outcome.finish_reason().task_status();
            } else if child.state == TaskState::HeldBack {
                report.status = TaskStatus::Queued;
            } else if blocked.contains(child.number) {
                report.status = TaskStatus::AwaitingApproval;
                let path = &child.spec.call_path;
                let first = pending
                    .iter()
                    .find(|approval| approval.call_path.starts_with(path));
                report.awaits = first.map(|approval| AwaitedApproval {
                    id: approval.request.id.clone(),
                    tool_name: approval.request.tool_name.clone(),
                });
            }
            reports.push(report);
        }
        reports
    }

    fn describe_pause(&self) -> api::RunPaused {
        let mut pause = api::RunPaused::default();
        let mut bytes = 0;
        for approval in self.pending_in_call_order() {
            let approval = wire::describe_approval(approval, self.context());
            bytes += approval.encoded_len();
            if bytes > MAX_PAUSE_BYTES {
                break;
            }
            pause.pending_approvals.push(approval);
        }
        pause.more_pending = (self.pending.len() - pause.pending_approvals.len()) as u32;
        pause
    }

    /// Brings the run's state and its clock in line with its tasks and approvals.
    pub(crate) fn settle(&mut self, now: Millis) -> Result<()> {
        if !self.pending.is_empty() {
            self.withdraw_from_stopping_tasks(now)?;
            // A wake-up that came after the pause would end it for no decision.
            self.do_deferred_wake_ups()?;
        }
        let is_blocked =
            !self.pending.is_empty() && BlockedTasks::of(self).contains(TaskNumber::LEAD);
        match self.run.state {
            RunState::Running if is_blocked => {
                self.run.state = RunState::Paused;
                self.notice(event::Kind::RunPaused(self.describe_pause()), None, now);
                self.changes.came_to_rest = true;
            }
            RunState::Paused if !is_blocked => {
                self.run.state = RunState::Running;
                self.notice(event::Kind::RunResumed(api::RunResumed {}), None, now);
            }
            _ => {}
        }
        if self.run.state == RunState::Running || self.tasks.all().any(needs_no_person) {
            self.start_clock(now);
        } else {
            self.stop_clock(now);
        }
        Ok(())
    }
}

/// Whether a task will go on even if nobody decides anything.
fn needs_no_person(task: &Task) -> bool {
    match &task.state {
        TaskState::Runnable | TaskState::Claimed(_) => true,
        TaskState::Parked(wait) => wait.wake_at.is_some(),
        TaskState::HeldBack | TaskState::Ended(_) => false,
    }
}

/// The tasks that cannot go on until somebody decides.
struct BlockedTasks<'a> {
    ledger: &'a Ledger,
    askers: HashSet<TaskNumber>,
    /// By parent: whether blocked tasks hold all its background slots.
    slots_blocked: HashMap<TaskNumber, bool>,
}

impl<'a> BlockedTasks<'a> {
    fn of(ledger: &'a Ledger) -> Self {
        let askers = ledger
            .pending
            .values()
            .map(|approval| approval.task)
            .collect();
        Self {
            ledger,
            askers,
            slots_blocked: HashMap::new(),
        }
    }

    fn contains(&mut self, number: TaskNumber) -> bool {
        let Some(task) = self.ledger.tasks.find(number) else {
            return false;
        };
        match &task.state {
            TaskState::Parked(wait) => {
                let has_cause = self.askers.contains(&number) || !wait.children.is_empty();
                has_cause
                    && wait.wake_at.is_none()
                    && wait.children.iter().all(|child| self.contains(*child))
            }
            TaskState::HeldBack => task.parent.is_some_and(|parent| self.hold_slots_of(parent)),
            TaskState::Runnable | TaskState::Claimed(_) | TaskState::Ended(_) => false,
        }
    }

    fn hold_slots_of(&mut self, parent: TaskNumber) -> bool {
        if let Some(known) = self.slots_blocked.get(&parent) {
            return *known;
        }
        let tasks = &self.ledger.tasks;
        let children = tasks
            .find(parent)
            .into_iter()
            .flat_map(|task| tasks.live_children(task));
        let blocked = children
            .filter(|child| child.spec.is_background() && child.state != TaskState::HeldBack)
            .all(|child| self.contains(child.number));
        self.slots_blocked.insert(parent, blocked);
        blocked
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn a_run_pauses_only_once_nothing_else_can_go_on() {
        let mut run = TestRun::start();
        let lead = run.claim(LEAD);
        run.commit(&lead, |commit| commit.spawns.extend(["a", "b"].map(child)));
        run.park(&lead, &["a", "b"]);
        run.ask_and_park(FIRST, ask("one"));
        assert_eq!(run.ledger.run().state, RunState::Running);

        run.ask_and_park(SECOND, ask("two"));
        assert_eq!(run.ledger.run().state, RunState::Paused);

        run.approve("two");
        assert_eq!(run.ledger.run().state, RunState::Running);
    }

    #[test]
    fn a_pause_lists_the_approvals_that_fit_and_counts_the_rest() {
        let mut run = TestRun::start();
        let lead = run.claim(LEAD);
        run.commit(&lead, |commit| commit.spawns.extend(["a", "b"].map(child)));
        run.park(&lead, &["a", "b"]);
        let mut large = ask("two");
        large.request.arguments_json = "x".repeat(MAX_PAUSE_BYTES);
        run.ask_and_park(FIRST, ask("one"));
        run.ask_and_park(SECOND, large);
        let log = run.ledger.take_changes(0).log;
        let last_event = log.last().unwrap().record.notices.last().unwrap();
        let Some(event::Kind::RunPaused(pause)) = &last_event.kind else {
            panic!("{last_event:?}")
        };
        let listed: Vec<_> = pause
            .pending_approvals
            .iter()
            .map(|approval| &approval.id)
            .collect();
        assert_eq!(listed, ["one"]);
        assert_eq!(pause.more_pending, 1);
    }

    #[test]
    fn a_task_that_waits_for_a_blocked_slot_is_blocked_too() {
        let mut run = TestRun::start();
        let lead = run.claim(LEAD);
        run.commit(&lead, |commit| {
            commit.spawns.extend(["a", "b"].map(background_child))
        });
        run.park(&lead, &["b"]);
        run.ask_and_park(FIRST, ask("one"));

        assert_eq!(run.ledger.run().state, RunState::Paused);
        let reports = run.ledger.report_children(LEAD);
        assert_eq!(reports[0].awaits.as_ref().unwrap().id.as_str(), "one");
        assert_eq!(reports[1].status, TaskStatus::Queued);
    }
}
