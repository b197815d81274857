//! Raising and settling approvals.

use std::collections::HashSet;

use retinue_proto::{
    api::{Approval, ApprovalState, Decision, Subagent, event},
    mesh::{ApprovalSettled, Ask, Signal, StoredApproval, signal},
    time::{self, Millis},
};

use super::Ledger;

impl Ledger {
    /// Settles an approval and wakes the task that asked. `None` if it was not pending.
    pub fn decide(&mut self, id: &str, decision: Decision, now: Millis) -> Option<StoredApproval> {
        // The sweep for expired approvals may be a moment behind.
        self.expire_approvals(now);
        let state = verdict_state(&decision);
        let withholding = self.approvals.get(id).and_then(|stored| stored.withholding);
        let decided = match withholding.and_then(|parts| decision.withhold(parts)) {
            Some(public) => self.pass_on(id, state, public, Some(decision), now),
            None => self.pass_on(id, state, decision, None, now),
        };
        self.settle(now);
        decided
    }

    pub(super) fn ask(&mut self, task: u32, ask: &Ask, now: Millis) {
        let Some(asked) = ask.approval.clone() else {
            return;
        };
        let ruling = asked.decision.clone();
        let approval = Approval {
            run_id: self.id().to_owned(),
            session_id: self.context().session_id.clone(),
            requested_by: self.context().principal().to_owned(),
            state: ApprovalState::Pending.into(),
            created_at: Some(time::timestamp(now)),
            decision: None,
            ..asked
        };
        let stored = StoredApproval {
            approval: Some(approval.clone()),
            task,
            call_path: ask.call_path.clone(),
            withholding: ask.withholding,
            ..StoredApproval::default()
        };
        self.approvals.insert(approval.id.clone(), stored.clone());
        self.changes.approvals.insert(approval.id.clone(), stored);
        self.notice(
            event::Kind::ApprovalRequested(Box::new(approval.clone())),
            self.place_of(task),
            now,
        );
        if let Some(decision) = ruling {
            self.pass_on(&approval.id, verdict_state(&decision), decision, None, now);
            return;
        }
        for webhook in self.context().approval_webhooks.clone() {
            self.deliver(webhook, Some(approval.clone()), now);
        }
    }

    pub(super) fn withdraw(&mut self, id: &str, now: Millis) {
        let decision = Decision {
            decided_by: "retinue:withdrawal".to_owned(),
            ..Decision::default()
        };
        self.close(id, ApprovalState::Withdrawn, decision, now);
    }

    pub(super) fn withdraw_all(&mut self, tasks: &HashSet<u32>, now: Millis) {
        for id in self.pending_where(|stored| tasks.contains(&stored.task)) {
            self.withdraw(&id, now);
        }
    }

    pub(super) fn expire_approvals(&mut self, now: Millis) {
        for id in self.pending_where(|stored| expiry(stored).is_some_and(|at| at <= now)) {
            let (note, decided_by) = (
                "Nobody decided in time.".to_owned(),
                "retinue:expiry".to_owned(),
            );
            self.pass_on(
                &id,
                ApprovalState::Expired,
                Decision {
                    note,
                    decided_by,
                    ..Decision::default()
                },
                None,
                now,
            );
        }
    }

    pub(super) fn next_expiry(&self) -> Option<Millis> {
        self.approvals.values().filter_map(expiry).min()
    }

    pub(super) fn pending_in_call_order(&self) -> impl Iterator<Item = &StoredApproval> {
        let mut pending: Vec<_> = self.approvals.values().collect();
        pending.sort_by_key(|stored| &stored.call_path);
        pending.into_iter()
    }

    fn pending_where(&self, wanted: impl Fn(&StoredApproval) -> bool) -> Vec<String> {
        self.approvals
            .iter()
            .filter(|(_, stored)| wanted(stored))
            .map(|(id, _)| id.clone())
            .collect()
    }

    /// Closes an approval and signals its decision to the task that asked, which alone gets the
    /// `unscreened` one.
    fn pass_on(
        &mut self,
        id: &str,
        state: ApprovalState,
        decision: Decision,
        unscreened: Option<Decision>,
        now: Millis,
    ) -> Option<StoredApproval> {
        self.approvals.get_mut(id)?.decision_checksum =
            unscreened.as_ref().map_or(0, Decision::checksum);
        let stored = self.close(id, state, decision, now)?;
        let Approval {
            tool_call_id,
            decision,
            ..
        } = stored.approval.clone()?;
        let settled = ApprovalSettled {
            call_id: tool_call_id,
            approval_id: id.to_owned(),
            decision,
        };
        let signal = self.new_signal(signal::Kind::ApprovalSettled(settled));
        self.signal(
            stored.task,
            Signal {
                unscreened: unscreened.map(Box::new),
                ..signal
            },
        );
        Some(stored)
    }

    fn close(
        &mut self,
        id: &str,
        state: ApprovalState,
        decision: Decision,
        now: Millis,
    ) -> Option<StoredApproval> {
        let mut stored = self.approvals.remove(id)?;
        let approval = stored.approval.as_mut()?;
        approval.set_state(state);
        approval.decision = Some(Decision {
            decided_at: Some(time::timestamp(now)),
            ..decision
        });
        self.notice(
            event::Kind::ApprovalDecided(Box::new(approval.clone())),
            self.place_of(stored.task),
            now,
        );
        stored.settled_event = self.run.last_event;
        self.changes.approvals.insert(id.to_owned(), stored.clone());
        Some(stored)
    }

    fn place_of(&self, task: u32) -> Option<Subagent> {
        self.tasks.get(&task)?.brief.as_ref()?.subagent.clone()
    }
}

fn verdict_state(decision: &Decision) -> ApprovalState {
    if decision.approved {
        ApprovalState::Approved
    } else {
        ApprovalState::Rejected
    }
}

fn expiry(stored: &StoredApproval) -> Option<Millis> {
    stored.approval.as_ref()?.expires_at.map(time::millis)
}
