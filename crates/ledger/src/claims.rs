//! Who holds a task: claims, fencing, and leases that run out.

use retinue_model::{
    Activity, Assignment, Claim, ClaimStatus, ClaimUpdate, Code, Conclusion, LastHolder, Lease,
    Millis, Signal, Task, TaskNumber, TaskState,
};

use crate::{Applied, Blame, BrokenInvariant, Grant, Holder, Ledger, Result};

/// A task is given up after losing this many leases in a row without getting anything done.
pub const MAX_LOST_LEASES: u32 = 5;

impl Ledger {
    /// Whether a claim still stands.
    pub fn status(&self, claim: &Claim) -> ClaimStatus {
        let Some(task) = self.tasks.find(claim.task) else {
            return ClaimStatus::Cancelled;
        };
        match task.lease() {
            Some(_) if task.epoch == claim.epoch => ClaimStatus::Held,
            None if task.epoch == claim.epoch => ClaimStatus::Released,
            _ if task.stop.is_some() => ClaimStatus::Cancelled,
            _ => ClaimStatus::Lost,
        }
    }

    /// What the holder of a claim needs to know now.
    pub fn update_for(&self, claim: &Claim) -> ClaimUpdate {
        let status = self.status(claim);
        let signals = match self.tasks.find(claim.task) {
            Some(task) if status == ClaimStatus::Held => self.signals_of(task),
            _ => Vec::new(),
        };
        ClaimUpdate {
            status,
            signals,
            children: Vec::new(),
            last_event: self.run.last_event,
        }
    }

    /// The claims that have been taken away since the last write.
    pub fn revoked(&self) -> impl Iterator<Item = &Holder> {
        let told = self.changes.holders_to_tell.iter();
        told.filter(|holder| self.status(&holder.claim) != ClaimStatus::Held)
    }

    pub(crate) fn claim(&mut self, grants: &[Grant]) -> Result<Vec<Assignment>> {
        grants.iter().map(|grant| self.grant(grant)).collect()
    }

    fn grant(&mut self, grant: &Grant) -> Result<Assignment> {
        let task = self.tasks.edit(grant.task)?;
        if task.state != TaskState::Runnable {
            return Err(BrokenInvariant::NotRunnable(grant.task));
        }
        task.epoch = task.epoch.next();
        let queued_at = task.queued_at.take();
        let was_parked = std::mem::take(&mut task.was_parked);
        let lease = Lease::new(grant.process, grant.lease_ms);
        self.tasks
            .set_state(grant.task, TaskState::Claimed(lease))?;
        self.run.format = self.run.format.max(grant.format);

        let task = self.tasks.get(grant.task)?;
        Ok(Assignment {
            claim: self.claim_on(task),
            run: self.run.context.clone(),
            spec: task.spec.clone(),
            length: task.length,
            opening: task.opening.clone(),
            signals: self.signals_of(task),
            stop: task.stop.clone(),
            unscreened: task.unscreened.clone(),
            was_parked,
            queued_at,
        })
    }

    /// The lease of a claim that still stands.
    pub(crate) fn lease_of(&self, claim: &Claim) -> Option<&Lease> {
        let task = self.tasks.find(claim.task)?;
        task.lease().filter(|_| task.epoch == claim.epoch)
    }

    pub(crate) fn expire_lease(
        &mut self,
        claim: &Claim,
        last_commit: u32,
        blame: Blame,
        now: Millis,
    ) -> Result<Applied> {
        // A commit that came since was answered with a new lease, and its holder acts on that.
        let lease = self
            .lease_of(claim)
            .filter(|lease| lease.last_commit <= last_commit);
        let Some(lease) = lease.cloned() else {
            return Ok(Applied::Done);
        };
        self.revoke(claim.task)?;
        self.tasks.set_state(claim.task, TaskState::Runnable)?;
        let task = self.tasks.edit(claim.task)?;
        task.last_holder = Some(LastHolder::Lapsed(lease.holder));
        if blame == Blame::Task && lease.activity == Activity::Working {
            task.lost_leases += 1;
        }
        if task.lost_leases >= MAX_LOST_LEASES {
            self.give_up_on(claim.task, now)?;
        }
        Ok(Applied::Expired(claim.clone()))
    }

    fn give_up_on(&mut self, number: TaskNumber, now: Millis) -> Result<()> {
        // If even closing it kills its process, it ends without the agent loop.
        if let Some(stop) = self.tasks.get(number)?.stop.clone() {
            return self.end_task(number, stop.into(), now);
        }
        let failure = Code::TaskAbandoned.because(format!(
            "{MAX_LOST_LEASES} processes in a row died while running this task; \
             check their logs and memory"
        ));
        self.stop(number, Conclusion::failed(failure))
    }

    pub(crate) fn give_up_waiting(&mut self, claim: &Claim) -> Result<()> {
        let Some(task) = self.tasks.find(claim.task) else {
            return Ok(());
        };
        if task.state != TaskState::Runnable || task.epoch != claim.epoch {
            return Ok(());
        }
        // Any process can close a task, so it only gets a new deadline.
        if task.spec.queue.is_closing() {
            return self.tasks.set_state(claim.task, TaskState::Runnable);
        }
        let role = if task.parent.is_some() {
            "worker"
        } else {
            "orchestrator"
        };
        let agent = &task.spec.agent;
        let failure = Code::TaskUnclaimed.because(format!(
            "no {role} knows agent `{agent}`; start one whose configuration defines it"
        ));
        self.stop(claim.task, Conclusion::failed(failure))
    }

    /// Fences out whoever holds the task, and tells them.
    pub(crate) fn revoke(&mut self, number: TaskNumber) -> Result<()> {
        self.tell_holder(number);
        self.abandon_model_call(number)?;
        let task = self.tasks.edit(number)?;
        task.epoch = task.epoch.next();
        Ok(())
    }

    /// Has the store send an update to whoever holds the task, if anybody does.
    pub(crate) fn tell_holder(&mut self, number: TaskNumber) {
        let Some(task) = self.tasks.find(number) else {
            return;
        };
        let Some(lease) = task.lease() else { return };
        let holder = Holder {
            process: lease.holder,
            claim: self.claim_on(task),
        };
        if self.changes.holders_to_tell.last() != Some(&holder) {
            self.changes.holders_to_tell.push(holder);
        }
    }

    fn signals_of(&self, task: &Task) -> Vec<Signal> {
        let mut signals: Vec<_> = self.tasks.unread_signals(task).cloned().collect();
        signals.sort_by_key(|signal| signal.number);
        signals
    }

    fn claim_on(&self, task: &Task) -> Claim {
        Claim {
            run_id: self.run.id().clone(),
            task: task.number,
            epoch: task.epoch,
        }
    }
}

#[cfg(test)]
mod tests {
    use retinue_model::Next;

    use super::*;
    use crate::{Command, testing::*};

    fn lose_leases(run: &mut TestRun, count: u32, blame: Blame) {
        for _ in 0..count {
            let claim = run.claim(LEAD);
            run.apply(Command::ExpireLease {
                claim,
                last_commit: 0,
                blame,
            });
        }
    }

    #[test]
    fn a_lease_that_runs_out_fences_its_holder() {
        let mut run = TestRun::start();
        let claim = run.claim(LEAD);
        run.apply(Command::ExpireLease {
            claim: claim.clone(),
            last_commit: 0,
            blame: Blame::Task,
        });

        assert_eq!(run.ledger.revoked().count(), 1);
        assert_eq!(
            run.commit(&claim, |commit| commit.entries.push(reply())),
            ClaimStatus::Lost
        );
        assert_eq!(run.task(LEAD).length, 0);
        assert_eq!(
            run.task(LEAD).last_holder,
            Some(LastHolder::Lapsed(PROCESS))
        );
    }

    #[test]
    fn a_commit_that_overtakes_the_sweep_keeps_its_lease() {
        let mut run = TestRun::start();
        let claim = run.claim(LEAD);
        run.commit(&claim, |_| {});
        run.apply(Command::ExpireLease {
            claim: claim.clone(),
            last_commit: 0,
            blame: Blame::Task,
        });
        assert_eq!(run.ledger.status(&claim), ClaimStatus::Held);
    }

    #[test]
    fn a_task_that_keeps_killing_processes_is_closed_and_then_ended() {
        let mut run = TestRun::start();
        lose_leases(&mut run, MAX_LOST_LEASES, Blame::Task);
        assert!(run.task(LEAD).spec.queue.is_closing());

        lose_leases(&mut run, MAX_LOST_LEASES, Blame::Task);
        assert_eq!(run.conclusion().error.unwrap().code, Code::TaskAbandoned);
    }

    #[test]
    fn a_task_that_nobody_offers_to_run_fails_and_says_why() {
        let mut run = TestRun::start();
        let unclaimed = run.ledger.claim_on(run.task(LEAD));
        run.apply(Command::GiveUpWaiting(unclaimed));

        assert!(run.task(LEAD).spec.queue.is_closing());
        let error = run.task(LEAD).stop.clone().unwrap().error.unwrap();
        assert_eq!(error.code, Code::TaskUnclaimed);
        assert!(
            error.message.contains("no orchestrator knows agent `lead`"),
            "{error}"
        );
    }

    #[test]
    fn an_outage_or_a_wait_for_a_place_uses_up_no_attempt() {
        let mut run = TestRun::start();
        lose_leases(&mut run, MAX_LOST_LEASES, Blame::Store);

        let claim = run.claim(LEAD);
        run.commit(&claim, |commit| {
            commit.next = Next::Continue(Activity::Queueing)
        });
        run.apply(Command::ExpireLease {
            claim,
            last_commit: u32::MAX,
            blame: Blame::Task,
        });
        assert_eq!(run.task(LEAD).state, TaskState::Runnable);
        assert_eq!(run.task(LEAD).lost_leases, 0);
    }
}
