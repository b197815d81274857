//! What passes between the store and a runner. The contracts call a [`ClaimUpdate`] a `Verdict`,
//! and a [`ClaimStatus`] a `Standing`.

use std::sync::Arc;

use retinue_proto::mesh::{self, Standing, commit::Then};

use super::{Malformed, all, each, format_of, non_empty, optional, rebox, required};
use crate::{
    Activity, ApprovalId, Assignment, AwaitedApproval, CallId, ChildReport, Claim, ClaimNews,
    ClaimStatus, ClaimUpdate, Commit, Epoch, Failure, Next, Offer, OpenModelCall, Opening,
    ProcessId, Queue, RunId, Spawn, TaskNumber, TaskSpec, Wait, WakeOn,
};

impl From<Claim> for mesh::Claim {
    fn from(claim: Claim) -> Self {
        Self {
            run_id: claim.run_id.into(),
            task: claim.task.0,
            epoch: claim.epoch.0,
        }
    }
}

impl From<mesh::Claim> for Claim {
    fn from(claim: mesh::Claim) -> Self {
        Self {
            run_id: RunId::new(claim.run_id),
            task: TaskNumber(claim.task),
            epoch: Epoch(claim.epoch),
        }
    }
}

impl From<Offer> for mesh::Offer {
    fn from(offer: Offer) -> Self {
        Self {
            process: offer.process.0,
            queues: all(offer.queues),
            slots: offer.slots,
            lease_ms: offer.lease_ms,
            held: all(offer.held),
            format: offer.format,
        }
    }
}

impl From<mesh::Offer> for Offer {
    fn from(offer: mesh::Offer) -> Self {
        Self {
            process: ProcessId(offer.process),
            queues: offer.queues.into_iter().map(Queue::new).collect(),
            slots: offer.slots,
            lease_ms: offer.lease_ms,
            held: all(offer.held),
            format: format_of(offer.format),
        }
    }
}

impl From<Assignment> for mesh::Assignment {
    fn from(assignment: Assignment) -> Self {
        Self {
            claim: Some(assignment.claim.into()),
            run: Some(Arc::unwrap_or_clone(assignment.run).into()),
            brief: Some(assignment.spec.into()),
            length: assignment.length,
            opening: assignment.opening.map(Into::into),
            signals: all(assignment.signals),
            stop: assignment.stop.map(Into::into),
            unscreened: assignment.unscreened.map(Into::into),
            queued_at: assignment.queued_at,
            was_parked: assignment.was_parked,
        }
    }
}

impl TryFrom<mesh::Assignment> for Assignment {
    type Error = Malformed;

    fn try_from(assignment: mesh::Assignment) -> Result<Self, Malformed> {
        Ok(Self {
            claim: required(assignment.claim, "the claim")?,
            run: Arc::new(required(assignment.run, "the run")?),
            spec: required(assignment.brief, "what the task is")?,
            length: assignment.length,
            opening: assignment.opening.map(Opening::from),
            signals: each(assignment.signals)?,
            stop: optional(assignment.stop)?,
            unscreened: assignment.unscreened.map(Into::into),
            queued_at: assignment.queued_at,
            was_parked: assignment.was_parked,
        })
    }
}

impl From<Commit> for mesh::Commit {
    fn from(commit: Commit) -> Self {
        let only_waiting = commit.next == Next::Continue(Activity::Queueing);
        let then = match commit.next {
            Next::Continue(_) => None,
            Next::Park(wait) => Some(Then::Park(mesh::Wait {
                calls: all(wait.children),
                eager: wait.wake_on == WakeOn::Any,
                wake_at: wait.wake_at,
            })),
            Next::Release => Some(Then::Release(mesh::Release { yields: false })),
            Next::Yield => Some(Then::Release(mesh::Release { yields: true })),
            Next::End(outcome) => Some(Then::End((*outcome).into())),
        };
        Self {
            claim: Some(commit.claim.into()),
            sequence: commit.sequence,
            entries: all(commit.entries),
            read_signal: commit.read_signal,
            spawns: all(commit.spawns),
            cancels: all(commit.cancels),
            asks: all(commit.asks),
            withdrawals: all(commit.withdrawals),
            spending: all(commit.spending),
            reservation: commit.model_call.reservation,
            if_abandoned: commit.model_call.if_abandoned.map(rebox),
            agent: commit.agent,
            steps: commit.steps,
            report_children: commit.report_children,
            unscreened: commit.unscreened.map(Into::into),
            fail_run: commit.fail_run.map(Into::into),
            then,
            only_waiting,
        }
    }
}

impl TryFrom<mesh::Commit> for Commit {
    type Error = Malformed;

    fn try_from(commit: mesh::Commit) -> Result<Self, Malformed> {
        let next = match commit.then {
            None if commit.only_waiting => Next::Continue(Activity::Queueing),
            None => Next::Continue(Activity::Working),
            Some(Then::Park(wait)) => Next::Park(Wait {
                children: wait.calls.into_iter().map(CallId::new).collect(),
                wake_on: if wait.eager { WakeOn::Any } else { WakeOn::All },
                wake_at: wait.wake_at,
            }),
            Some(Then::Release(release)) if release.yields => Next::Yield,
            Some(Then::Release(_)) => Next::Release,
            Some(Then::End(outcome)) => Next::End(Box::new(outcome.into())),
        };
        Ok(Self {
            claim: required(commit.claim, "the claim")?,
            sequence: commit.sequence,
            entries: each(commit.entries)?,
            read_signal: commit.read_signal,
            spawns: each(commit.spawns)?,
            cancels: commit.cancels.into_iter().map(CallId::new).collect(),
            asks: each(commit.asks)?,
            withdrawals: commit
                .withdrawals
                .into_iter()
                .map(ApprovalId::new)
                .collect(),
            spending: each(commit.spending)?,
            model_call: OpenModelCall {
                reservation: commit.reservation,
                if_abandoned: commit.if_abandoned.map(rebox),
            },
            agent: commit.agent,
            steps: commit.steps,
            report_children: commit.report_children,
            unscreened: commit.unscreened.map(Into::into),
            fail_run: commit.fail_run.map(Failure::from),
            next,
        })
    }
}

impl From<Spawn> for mesh::Spawn {
    fn from(spawn: Spawn) -> Self {
        Self {
            brief: Some(spawn.spec.into()),
            opening: Some(spawn.opening.into()),
            length: spawn.length,
        }
    }
}

impl TryFrom<mesh::Spawn> for Spawn {
    type Error = Malformed;

    fn try_from(spawn: mesh::Spawn) -> Result<Self, Malformed> {
        let spec: TaskSpec = required(spawn.brief, "what the child is")?;
        if spec.subagent.is_none() {
            return Err(Malformed("the child's place in the tree"));
        }
        let opening = required(spawn.opening, "the child's prompt")?;
        Ok(Self {
            spec,
            opening,
            length: spawn.length,
        })
    }
}

impl From<ClaimUpdate> for mesh::Verdict {
    /// For the reply to a commit, which need not name the claim.
    fn from(update: ClaimUpdate) -> Self {
        let standing = match update.status {
            ClaimStatus::Held => Standing::Held,
            ClaimStatus::Released => Standing::Released,
            ClaimStatus::Lost => Standing::Lost,
            ClaimStatus::Cancelled => Standing::Cancelled,
        };
        Self {
            claim: None,
            standing: standing.into(),
            signals: all(update.signals),
            children: all(update.children),
            last_event: update.last_event,
        }
    }
}

impl TryFrom<mesh::Verdict> for ClaimUpdate {
    type Error = Malformed;

    fn try_from(verdict: mesh::Verdict) -> Result<Self, Malformed> {
        let status = match verdict.standing() {
            Standing::Unspecified => return Err(Malformed("the claim's status")),
            Standing::Held => ClaimStatus::Held,
            Standing::Released => ClaimStatus::Released,
            Standing::Lost => ClaimStatus::Lost,
            Standing::Cancelled => ClaimStatus::Cancelled,
        };
        Ok(Self {
            status,
            signals: each(verdict.signals)?,
            children: all(verdict.children),
            last_event: verdict.last_event,
        })
    }
}

impl From<ClaimNews> for mesh::Verdict {
    fn from(news: ClaimNews) -> Self {
        Self {
            claim: Some(news.claim.into()),
            ..news.update.into()
        }
    }
}

impl TryFrom<mesh::Verdict> for ClaimNews {
    type Error = Malformed;

    fn try_from(mut verdict: mesh::Verdict) -> Result<Self, Malformed> {
        let claim = required(verdict.claim.take(), "the claim")?;
        Ok(Self {
            claim,
            update: verdict.try_into()?,
        })
    }
}

impl From<ChildReport> for mesh::ChildReport {
    fn from(report: ChildReport) -> Self {
        let mut message = Self {
            call_id: report.call_id.into(),
            status: report.status.into(),
            ..Self::default()
        };
        if let Some(approval) = report.awaits {
            message.approval_id = approval.id.into();
            message.tool_name = approval.tool_name;
        }
        message
    }
}

impl From<mesh::ChildReport> for ChildReport {
    fn from(report: mesh::ChildReport) -> Self {
        Self {
            status: report.status(),
            call_id: CallId::new(report.call_id),
            awaits: non_empty(report.approval_id).map(|id| AwaitedApproval {
                id: ApprovalId::new(id),
                tool_name: report.tool_name,
            }),
        }
    }
}
