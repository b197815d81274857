//! Raising and settling approvals.

use retinue_model::{
    Approval, ApprovalId, ApprovalSettled, Ask, Decider, Decision, DeliveryKind, Millis,
    Settlement, SignalKind, Subagent, TaskNumber, wire,
};
use retinue_proto::api::{self, event};

use crate::{Ledger, Result};

impl Ledger {
    pub(crate) fn ask(&mut self, task: TaskNumber, ask: &Ask, now: Millis) -> Result<()> {
        let id = &ask.request.id;
        let approval = Approval {
            request: ask.request.clone(),
            task,
            call_path: ask.call_path.clone(),
            withholding: ask.withholding,
            created_at: now,
            settlement: None,
        };
        let described = Box::new(wire::describe_approval(&approval, &self.run.context));
        self.pending.insert(id.clone(), approval.clone());
        self.changes.approvals.insert(id.clone(), approval);
        let requested = event::Kind::ApprovalRequested(described.clone());
        self.notice(requested, self.subagent_of(task), now);

        if let Some(decision) = &ask.decision {
            self.pass_on(id, decision.clone(), None, now)?;
            return Ok(());
        }
        for webhook in self.run.context.approval_webhooks.clone() {
            self.deliver(
                DeliveryKind::Approval {
                    webhook,
                    approval: described.clone(),
                },
                now,
            );
        }
        Ok(())
    }

    pub(crate) fn decide(
        &mut self,
        id: &ApprovalId,
        decision: &Decision,
        now: Millis,
    ) -> Result<Option<Box<Approval>>> {
        // The sweep for expired approvals may be a moment behind.
        self.expire_approvals(now)?;
        let Some(approval) = self.pending.get(id) else {
            return Ok(None);
        };
        let settled = match decision.withhold(approval.withholding) {
            Some(public) => self.pass_on(id, public, Some(decision.clone()), now)?,
            None => self.pass_on(id, decision.clone(), None, now)?,
        };
        Ok(settled.map(Box::new))
    }

    pub(crate) fn withdraw(&mut self, id: &ApprovalId, now: Millis) {
        self.close(id, Decision::rejection(Decider::Withdrawal, ""), None, now);
    }

    pub(crate) fn withdraw_where(&mut self, is_unneeded: impl Fn(&Approval) -> bool, now: Millis) {
        for id in self.pending_where(is_unneeded) {
            self.withdraw(&id, now);
        }
    }

    pub(crate) fn expire_approvals(&mut self, now: Millis) -> Result<()> {
        let is_due = |approval: &Approval| approval.request.expires_at.is_some_and(|at| at <= now);
        for id in self.pending_where(is_due) {
            let expiry = Decision::rejection(Decider::Expiry, "Nobody decided in time.");
            self.pass_on(&id, expiry, None, now)?;
        }
        Ok(())
    }

    pub(crate) fn next_expiry(&self) -> Option<Millis> {
        self.pending
            .values()
            .filter_map(|approval| approval.request.expires_at)
            .min()
    }

    pub(crate) fn pending_in_call_order(&self) -> Vec<&Approval> {
        let mut pending: Vec<_> = self.pending.values().collect();
        pending.sort_by_key(|approval| &approval.call_path);
        pending
    }

    pub(crate) fn describe_pending(&self) -> Vec<api::Approval> {
        let pending = self.pending_in_call_order().into_iter();
        pending
            .map(|approval| wire::describe_approval(approval, &self.run.context))
            .collect()
    }

    fn pending_where(&self, is_wanted: impl Fn(&Approval) -> bool) -> Vec<ApprovalId> {
        let wanted = self.pending.values().filter(|approval| is_wanted(approval));
        wanted.map(|approval| approval.request.id.clone()).collect()
    }

    /// Closes an approval and signals the task that asked, which alone gets the `whole` decision.
    fn pass_on(
        &mut self,
        id: &ApprovalId,
        public: Decision,
        whole: Option<Decision>,
        now: Millis,
    ) -> Result<Option<Approval>> {
        let checksum = whole.as_ref().map(Decision::checksum);
        let Some(approval) = self.close(id, public.clone(), checksum, now) else {
            return Ok(None);
        };
        let settled = ApprovalSettled {
            call_id: approval.request.call_id.clone(),
            approval_id: id.clone(),
            decision: Decision {
                decided_at: Some(now),
                ..public
            },
        };
        let unscreened = whole.map(Box::new);
        self.signal(
            approval.task,
            SignalKind::ApprovalSettled {
                settled,
                unscreened,
            },
        )?;
        Ok(Some(approval))
    }

    /// `None` if it was not pending.
    fn close(
        &mut self,
        id: &ApprovalId,
        decision: Decision,
        checksum: Option<u32>,
        now: Millis,
    ) -> Option<Approval> {
        let mut approval = self.pending.remove(id)?;
        approval.settlement = Some(Settlement {
            decision: Decision {
                decided_at: Some(now),
                ..decision
            },
            event: self.run.last_event + 1,
            checksum,
        });
        let described = Box::new(wire::describe_approval(&approval, &self.run.context));
        self.notice(
            event::Kind::ApprovalDecided(described),
            self.subagent_of(approval.task),
            now,
        );
        self.changes.approvals.insert(id.clone(), approval.clone());
        Some(approval)
    }

    fn subagent_of(&self, task: TaskNumber) -> Option<Subagent> {
        self.tasks.find(task)?.spec.subagent.clone()
    }
}

#[cfg(test)]
mod tests {
    use retinue_model::Withholding;

    use super::*;
    use crate::testing::*;

    #[test]
    fn the_first_decision_wins_and_wakes_the_task() {
        let mut run = TestRun::start();
        run.ask_and_park(LEAD, ask("one"));

        assert!(run.approve("one").is_some());
        assert_eq!(run.runnable(), [LEAD]);
        assert!(run.approve("one").is_none());
        assert_eq!(run.task(LEAD).inbox.len(), 1);
    }

    #[test]
    fn a_decision_that_comes_after_the_expiry_loses() {
        let mut run = TestRun::start();
        let mut expiring = ask("one");
        expiring.request.expires_at = Some(10);
        run.ask_and_park(LEAD, expiring);

        run.now = 10;
        assert!(run.approve("one").is_none());
        let settled = run.ledger.take_changes(0).approvals.remove("one").unwrap();
        assert_eq!(
            settled.settlement.unwrap().decision.decided_by,
            Decider::Expiry
        );
    }

    #[test]
    fn withheld_words_reach_only_the_task() {
        let mut run = TestRun::start();
        let withholding = Withholding {
            words: true,
            edit: false,
        };
        run.ask_and_park(
            LEAD,
            Ask {
                withholding,
                ..ask("one")
            },
        );
        run.decide("one", Decision::rejection(reviewer(), "secret"));

        assert!(!format!("{:?}", run.ledger.take_changes(0)).contains("secret"));
        assert!(format!("{:?}", run.task(LEAD).inbox).contains("secret"));
    }
}
