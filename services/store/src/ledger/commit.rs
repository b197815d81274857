//! Applying a task's commit.

use std::collections::HashSet;

use retinue_proto::{
    Code,
    mesh::{
        Commit, Entry, Outcome, Record, Spawn, Stage, Standing, StoredTask, TaskEnded, Wait,
        commit::Then, entry, signal,
    },
    time::Millis,
};

use super::{
    LEAD, Ledger, LogRow, background_slots, starting_call,
    stopping::{aborted, failed},
};

/// Far above real use; it bounds a tree that keeps delegating.
const MAX_TASKS_PER_RUN: u32 = 20_000;

impl Ledger {
    /// Applies a commit unless its claim is fenced out or it was applied before. Returns the
    /// claim's standing.
    pub fn commit(&mut self, commit: &Commit, now: Millis) -> Standing {
        let Some(claim) = &commit.claim else {
            return Standing::Lost;
        };
        let number = claim.task;
        let standing = self.standing(claim);
        let is_new = |task: &&mut Box<StoredTask>| {
            standing == Standing::Held && commit.sequence > task.last_commit
        };
        let Some(task) = self.tasks.get_mut(&number).filter(is_new) else {
            return standing;
        };
        task.last_commit = commit.sequence;
        if commit.unscreened.is_some() {
            task.unscreened.clone_from(&commit.unscreened);
        }
        task.only_waiting = commit.only_waiting && commit.then.is_none();
        if commit.entries.iter().any(is_progress) {
            task.lost_leases = 0;
        }
        self.set_stage(number, Stage::Claimed);

        self.append(number, commit);
        self.forget_signals(number, commit.read_signal);
        self.spend(number, &commit.spending);
        self.spawn(number, &commit.spawns);
        for child in self.children_started_by(number, &commit.cancels) {
            self.stop(child, aborted());
        }
        commit
            .withdrawals
            .iter()
            .for_each(|id| self.withdraw(id, now));
        commit
            .asks
            .iter()
            .for_each(|ask| self.ask(number, ask, now));
        let released = match &commit.then {
            None => false,
            Some(Then::Park(wait)) => self.park(number, wait),
            Some(Then::Release(_)) => {
                self.set_stage(number, Stage::Runnable);
                true
            }
            Some(Then::End(outcome)) => {
                self.end_task(number, outcome.clone(), now);
                true
            }
        };

        if let Some(error) = &commit.fail_run {
            self.stop(LEAD, failed(error.clone().into()));
        }
        if self.run.last_task > MAX_TASKS_PER_RUN {
            let cause = format!("the run started more than {MAX_TASKS_PER_RUN} tasks");
            self.stop(LEAD, failed(Code::LimitExceeded.because(cause)));
        }
        self.enforce_budget(now);
        self.settle(now);
        if released {
            Standing::Released
        } else {
            self.standing(claim)
        }
    }

    fn append(&mut self, number: u32, commit: &Commit) {
        let Some(task) = self
            .tasks
            .get_mut(&number)
            .filter(|_| !commit.entries.is_empty())
        else {
            return;
        };
        let Some(brief) = &task.brief else { return };
        let events = commit
            .entries
            .iter()
            .filter(|entry| entry.has_event())
            .count() as u32;
        let record = Record {
            first_event: self.run.last_event + 1,
            subagent: brief.subagent.clone(),
            entries: commit.entries.clone(),
            notices: Vec::new(),
        };
        self.run.last_event += events;
        let last_event = if events == 0 { 0 } else { self.run.last_event };
        self.changes.log.push(LogRow {
            conversation: brief.conversation.clone(),
            position: task.length,
            last_event,
            record,
        });
        (task.length, task.opening) = (task.length + 1, None);
        if let (LEAD, Some(lead)) = (number, &mut self.run.lead) {
            (lead.length, self.run.steps) = (task.length, commit.steps);
            self.run.agent_name.clone_from(&commit.agent);
        }
    }

    fn forget_signals(&mut self, number: u32, read: u32) {
        let is_read = |child: &&StoredTask| {
            child
                .end
                .as_ref()
                .is_some_and(|signal| signal.number <= read)
        };
        let ended: Vec<_> = self
            .children(number)
            .filter(is_read)
            .map(|child| child.number)
            .collect();
        ended.iter().for_each(|child| self.remove_task(*child));
        if let Some(task) = self.edit(number) {
            task.children -= ended.len() as u32;
            task.inbox.retain(|signal| signal.number > read);
        }
    }

    fn spawn(&mut self, parent: u32, spawns: &[Spawn]) {
        for Spawn {
            brief,
            opening,
            length,
        } in spawns.iter().cloned()
        {
            self.run.last_task += 1;
            let number = self.run.last_task;
            let task = StoredTask {
                number,
                parent: Some(parent),
                brief,
                opening,
                length,
                ..StoredTask::default()
            };
            let stage = if background_slots(&task) > 0 {
                Stage::HeldBack
            } else {
                Stage::Runnable
            };
            self.tasks.insert(number, Box::new(task));
            self.set_stage(number, stage);
        }
        if let Some(task) = self.edit(parent).filter(|_| !spawns.is_empty()) {
            task.children += spawns.len() as u32;
            self.fill_background_slots(parent);
        }
    }

    /// Starts held-back tasks, first in first out, while their parent has slots for them.
    fn fill_background_slots(&mut self, parent: u32) {
        let background = self
            .live_children(parent)
            .filter(|task| background_slots(task) > 0);
        let (held_back, started): (Vec<_>, Vec<_>) =
            background.partition(|task| task.stage() == Stage::HeldBack);
        let admitted = held_back
            .iter()
            .zip(started.len()..)
            .take_while(|(task, taken)| *taken < background_slots(task));
        for number in admitted.map(|(task, _)| task.number).collect::<Vec<_>>() {
            self.set_stage(number, Stage::Runnable);
        }
    }

    fn children_started_by(&self, parent: u32, calls: &[String]) -> Vec<u32> {
        if calls.is_empty() {
            return Vec::new();
        }
        let calls: HashSet<_> = calls.iter().map(String::as_str).collect();
        self.live_children(parent)
            .filter(|child| calls.contains(starting_call(child)))
            .map(|child| child.number)
            .collect()
    }

    /// Refused while a signal is unread: its wake-up has come and gone.
    fn park(&mut self, number: u32, wait: &Wait) -> bool {
        if self
            .tasks
            .get(&number)
            .is_none_or(|task| self.unread(task).next().is_some())
        {
            return false;
        }
        let awaited = self.children_started_by(number, &wait.calls);
        self.set_stage(number, Stage::Parked);
        if let Some(task) = self.edit(number) {
            (task.awaited, task.eager, task.wake_at) = (awaited, wait.eager, wait.wake_at);
        }
        true
    }

    pub(super) fn end_task(&mut self, number: u32, outcome: Outcome, now: Millis) {
        self.withdraw_all(&HashSet::from([number]), now);
        self.forget_signals(number, u32::MAX);
        let Some(task) = self.tasks.get(&number) else {
            return;
        };
        let Some(parent) = task.parent else {
            self.remove_task(number);
            return self.finish(outcome, now);
        };
        let place = task
            .brief
            .as_ref()
            .and_then(|brief| brief.subagent.as_ref());
        let task_id = place.map(|place| place.task_id.clone()).unwrap_or_default();
        let in_background = background_slots(task) > 0;
        let ended = TaskEnded {
            task_id,
            outcome: Some(outcome),
            length: task.length,
            ended_at: now,
        };
        let signal = self.new_signal(signal::Kind::TaskEnded(ended));
        self.set_stage(number, Stage::Ended);
        if let Some(task) = self.edit(number) {
            task.end = Some(signal);
            task.opening = None;
            task.unscreened = None;
        }
        if in_background {
            self.fill_background_slots(parent);
        }
        self.tell_parent(parent, number);
    }
}

/// Whether an entry shows that the task got past whatever killed its last holder.
fn is_progress(entry: &Entry) -> bool {
    matches!(
        entry.kind,
        Some(entry::Kind::Replied(_) | entry::Kind::CallEnded(_))
    )
}
