//! Who holds a task: claims, fencing, leases that run out, and signals for the holder.

use retinue_proto::{
    Code,
    mesh::{Assignment, CallResult, Claim, Signal, Stage, Standing, StoredTask, Verdict, signal},
    queue,
    time::Millis,
};

use super::{Ledger, queue_of, stopping::failed};

/// A task is given up after losing this many leases in a row without getting anything done.
pub const MAX_LOST_LEASES: u32 = 5;

impl Ledger {
    /// The tasks that wait for a process, oldest first, with their queues.
    pub fn runnable(&self) -> impl Iterator<Item = (&StoredTask, &str)> {
        self.runnable
            .iter()
            .filter_map(|number| self.task(*number))
            .map(|task| (task, queue_of(task)))
    }

    pub fn claim(&mut self, number: u32, process: u64, lease_ms: u32) -> Option<Assignment> {
        let task = self
            .edit(number)
            .filter(|task| task.stage() == Stage::Runnable)?;
        (task.epoch, task.last_commit, task.holder, task.lease_ms) =
            (task.epoch + 1, 0, process, lease_ms);
        task.lapsed = false;
        self.set_stage(number, Stage::Claimed);
        let task = self.tasks.get(&number)?;
        Some(Assignment {
            claim: Some(self.claim_on(task)),
            run: Some(self.context().clone()),
            brief: task.brief.clone(),
            length: task.length,
            opening: task.opening.clone(),
            signals: self.signals(task),
            stop: task.stop.clone(),
            unscreened: task.unscreened.clone(),
        })
    }

    pub fn standing(&self, claim: &Claim) -> Standing {
        match self.tasks.get(&claim.task) {
            Some(task) if task.epoch == claim.epoch && task.stage() == Stage::Claimed => {
                Standing::Held
            }
            Some(task) if task.epoch == claim.epoch => Standing::Released,
            Some(task) if task.stop.is_none() => Standing::Lost,
            _ => Standing::Cancelled,
        }
    }

    /// The claims that the rules have ended since the last write, with each holder's process id.
    pub fn revoked(&self) -> impl Iterator<Item = &(u64, Claim)> {
        self.changes
            .news
            .iter()
            .filter(|(_, claim)| self.standing(claim) != Standing::Held)
    }

    /// What the holder of a claim needs to know now.
    pub fn verdict(&self, claim: &Claim, report_children: bool) -> Verdict {
        let standing = self.standing(claim);
        let held = self
            .tasks
            .get(&claim.task)
            .filter(|_| standing == Standing::Held);
        Verdict {
            claim: Some(claim.clone()),
            standing: standing.into(),
            signals: held.map(|task| self.signals(task)).unwrap_or_default(),
            children: held
                .filter(|_| report_children)
                .map(|task| self.report(task.number))
                .unwrap_or_default(),
            last_event: self.run.last_event,
        }
    }

    /// A claim's lease ran out after `last_commit`. `charged` is false if the fault may have been
    /// the store's own.
    pub fn expire(&mut self, claim: &Claim, last_commit: u32, charged: bool, now: Millis) {
        // A commit that came since was answered with a new lease, and its holder acts on that.
        let renewed = self
            .task(claim.task)
            .is_some_and(|task| task.last_commit > last_commit);
        if renewed || self.standing(claim) != Standing::Held {
            return;
        }
        self.revoke(claim.task);
        self.set_stage(claim.task, Stage::Runnable);
        let Some(task) = self.edit(claim.task) else {
            return;
        };
        let was_only_waiting = std::mem::take(&mut task.only_waiting);
        if charged && !was_only_waiting {
            task.lost_leases += 1;
        }
        task.lapsed = true;
        if task.lost_leases >= MAX_LOST_LEASES {
            let cause = format!(
                "{MAX_LOST_LEASES} processes in a row died while running this task; check their logs and memory"
            );
            match task.stop.clone() {
                None => self.stop(claim.task, failed(Code::TaskAbandoned.because(cause))),
                Some(stop) => self.end_unclosed(claim.task, stop, now),
            }
        }
        self.settle(now);
    }

    /// No process has offered to run a task's agent for too long.
    pub fn give_up_waiting(&mut self, claim: &Claim, now: Millis) {
        let unclaimed =
            |task: &&StoredTask| task.stage() == Stage::Runnable && task.epoch == claim.epoch;
        let Some(task) = self.task(claim.task).filter(unclaimed) else {
            return;
        };
        if queue_of(task) == queue::CLOSING {
            return self.set_stage(claim.task, Stage::Runnable);
        }
        let role = if task.parent.is_some() {
            "worker"
        } else {
            "orchestrator"
        };
        let agent = task.brief.as_ref().map_or("", |brief| &brief.agent);
        let cause =
            format!("no {role} knows agent `{agent}`; start one whose configuration defines it");
        self.stop(claim.task, failed(Code::TaskUnclaimed.because(cause)));
        self.settle(now);
    }

    /// Passes on a result that a process got after it had lost the task.
    pub fn accept_late_result(&mut self, number: u32, result: CallResult, now: Millis) {
        let signal = self.new_signal(signal::Kind::LateResult(result));
        self.signal(number, signal);
        self.settle(now);
    }

    /// Fences out whoever holds the task, and tells them.
    pub(super) fn revoke(&mut self, number: u32) {
        self.tell_holder(number);
        if let Some(task) = self.edit(number) {
            task.epoch += 1;
        }
    }

    pub(super) fn signal(&mut self, number: u32, signal: Signal) {
        let Some(task) = self
            .edit(number)
            .filter(|task| task.stage() != Stage::Ended && task.stop.is_none())
        else {
            return;
        };
        task.inbox.push(signal);
        if task.stage() == Stage::Parked {
            self.set_stage(number, Stage::Runnable);
        }
        self.tell_holder(number);
    }

    pub(super) fn new_signal(&mut self, kind: signal::Kind) -> Signal {
        self.run.last_signal += 1;
        Signal {
            number: self.run.last_signal,
            kind: Some(kind),
            unscreened: None,
        }
    }

    pub(super) fn tell_holder(&mut self, number: u32) {
        if let Some(task) = self
            .tasks
            .get(&number)
            .filter(|task| task.stage() == Stage::Claimed)
        {
            let news = (task.holder, self.claim_on(task));
            if self.changes.news.last() != Some(&news) {
                self.changes.news.push(news);
            }
        }
    }

    pub(super) fn unread<'a>(&'a self, task: &'a StoredTask) -> impl Iterator<Item = &'a Signal> {
        self.children(task.number)
            .filter_map(|child| child.end.as_ref())
            .chain(&task.inbox)
    }

    fn signals(&self, task: &StoredTask) -> Vec<Signal> {
        let mut signals: Vec<_> = self.unread(task).cloned().collect();
        signals.sort_by_key(|signal| signal.number);
        signals
    }

    fn claim_on(&self, task: &StoredTask) -> Claim {
        Claim {
            run_id: self.id().to_owned(),
            task: task.number,
            epoch: task.epoch,
        }
    }
}
