//! Parked tasks: when they wake, and when their waiting makes the run paused.

use std::collections::{HashMap, HashSet};

use retinue_proto::{
    api::{self, RunState, TaskStatus, event},
    mesh::{ChildReport, Signal, Stage, StoredTask, TaskEnded, signal},
    time::Millis,
};

use super::{LEAD, Ledger, background_slots, starting_call};

impl Ledger {
    /// The next time at which `tick` has something to do.
    pub fn wake_at(&self) -> Option<Millis> {
        let timers = self.tasks.values().filter_map(|task| task.wake_at);
        timers
            .chain(self.next_expiry())
            .chain(self.duration_deadline())
            .min()
    }

    /// Does whatever is due: timeouts, expiry, the duration limit, and wake-ups that were put off.
    pub fn tick(&mut self, now: Millis) {
        self.expire_approvals(now);
        self.enforce_budget(now);
        self.wake_where(|ledger, task| {
            task.wake_at.is_some_and(|at| at <= now) || ledger.has_awaited_news(task)
        });
        self.settle(now);
    }

    /// Whether a parked task has an ended child that has yet to wake it.
    pub fn has_late_wakers(&self) -> bool {
        self.tasks.values().any(|task| self.has_awaited_news(task))
    }

    /// A child has ended. Only the last awaited one wakes its parent at once, which saves a claim
    /// for each other.
    pub(super) fn tell_parent(&mut self, parent: u32, child: u32) {
        self.tell_holder(parent);
        let Some(task) = self
            .tasks
            .get(&parent)
            .filter(|task| task.stage() == Stage::Parked)
        else {
            return;
        };
        let wakes = if task.stop.is_some() {
            self.live_children(parent).next().is_none()
        } else if task.awaited.binary_search(&child).is_ok() {
            task.eager
                || task
                    .awaited
                    .iter()
                    .rev()
                    .all(|awaited| self.has_ended(*awaited))
        } else {
            return;
        };
        if wakes {
            self.set_stage(parent, Stage::Runnable);
        } else {
            self.changes.nudge = true;
        }
    }

    /// Works out again whether the run is paused. Every rule ends with this.
    pub(super) fn settle(&mut self, now: Millis) {
        if !self.approvals.is_empty() {
            self.withdraw_from_stopping_tasks(now);
            // A wake-up that came after the pause would end it for no decision.
            self.wake_where(Self::has_awaited_news);
        }
        let paused = !self.approvals.is_empty() && Blockage::of(self).holds(LEAD);
        match (self.run.state(), paused) {
            (RunState::Running, true) => {
                self.run.set_state(RunState::Paused);
                self.notice(event::Kind::RunPaused(api::RunPaused {}), None, now);
                self.changes.settled = true;
            }
            (RunState::Paused, false) => {
                self.run.set_state(RunState::Running);
                self.notice(event::Kind::RunResumed(api::RunResumed {}), None, now);
            }
            _ => {}
        }
        let at_work = |task: &StoredTask| {
            matches!(task.stage(), Stage::Runnable | Stage::Claimed) || task.wake_at.is_some()
        };
        self.run_clock(
            self.run.state() == RunState::Running || self.tasks.values().any(|task| at_work(task)),
            now,
        );
    }

    /// How a task's children stand, apart from those whose end it has read.
    pub fn report(&self, parent: u32) -> Vec<ChildReport> {
        let mut blockage = Blockage::of(self);
        let pending: Vec<_> = self.pending_in_call_order().collect();
        let describe = |child: &StoredTask| {
            let mut report = ChildReport {
                call_id: starting_call(child).to_owned(),
                ..ChildReport::default()
            };
            if let Some(Signal {
                kind:
                    Some(signal::Kind::TaskEnded(TaskEnded {
                        outcome: Some(outcome),
                        ..
                    })),
                ..
            }) = &child.end
            {
                report.set_status(outcome.finish_reason().task_status());
            } else if child.stage() == Stage::HeldBack {
                report.set_status(TaskStatus::Queued);
            } else if blockage.holds(child.number) {
                report.set_status(TaskStatus::AwaitingApproval);
                let path = child
                    .brief
                    .as_ref()
                    .map_or(&[][..], |brief| &brief.call_path);
                let first = pending
                    .iter()
                    .find(|stored| stored.call_path.starts_with(path));
                if let Some(approval) = first.and_then(|stored| stored.approval.as_ref()) {
                    (report.approval_id, report.tool_name) =
                        (approval.id.clone(), approval.tool_name.clone());
                }
            } else {
                report.set_status(TaskStatus::Running);
            }
            report
        };
        self.children(parent).map(describe).collect()
    }

    fn has_ended(&self, number: u32) -> bool {
        self.tasks
            .get(&number)
            .is_none_or(|task| task.stage() == Stage::Ended)
    }

    fn has_awaited_news(&self, task: &StoredTask) -> bool {
        task.awaited.iter().any(|child| self.has_ended(*child))
    }

    fn wake_where(&mut self, due: impl Fn(&Self, &StoredTask) -> bool) {
        let parked = self
            .tasks
            .values()
            .filter(|task| task.stage() == Stage::Parked);
        for number in parked
            .filter(|task| due(self, task))
            .map(|task| task.number)
            .collect::<Vec<_>>()
        {
            self.set_stage(number, Stage::Runnable);
        }
    }
}

/// Finds out which tasks cannot go on until somebody decides.
struct Blockage<'a> {
    ledger: &'a Ledger,
    askers: HashSet<u32>,
    /// By parent: whether all its background slots are held by such tasks.
    slots_blocked: HashMap<u32, bool>,
}

impl<'a> Blockage<'a> {
    fn of(ledger: &'a Ledger) -> Self {
        Self {
            ledger,
            askers: ledger
                .approvals
                .values()
                .map(|stored| stored.task)
                .collect(),
            slots_blocked: HashMap::new(),
        }
    }

    fn holds(&mut self, number: u32) -> bool {
        let Some(task) = self.ledger.tasks.get(&number) else {
            return false;
        };
        match (task.stage(), task.parent) {
            (Stage::Parked, _) => {
                task.wake_at.is_none()
                    && (self.askers.contains(&number) || !task.awaited.is_empty())
                    && task.awaited.iter().all(|child| self.holds(*child))
            }
            (Stage::HeldBack, Some(parent)) => self.holds_slots_of(parent),
            _ => false,
        }
    }

    fn holds_slots_of(&mut self, parent: u32) -> bool {
        if let Some(known) = self.slots_blocked.get(&parent) {
            return *known;
        }
        let ledger = self.ledger;
        let mut holders = ledger
            .live_children(parent)
            .filter(|task| background_slots(task) > 0 && task.stage() != Stage::HeldBack);
        let blocked = holders.all(|task| self.holds(task.number));
        self.slots_blocked.insert(parent, blocked);
        blocked
    }
}
