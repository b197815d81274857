//! Approvals and decisions.

use retinue_proto::{
    api::{self, ApprovalState},
    mesh, time,
};

use super::{Malformed, Stored, non_empty, or_empty, required};
use crate::{
    Approval, ApprovalId, ApprovalRequest, ApprovalSettled, Ask, CallId, Decider, Decision, Edit,
    Principal, RequesterRights, Reviewers, RunContext, Settlement, TaskNumber, Withholding,
};

/// No principal's name may start as these do.
const RULE: &str = "retinue:rule";
const MODE: &str = "retinue:mode";
const EXPIRY: &str = "retinue:expiry";
const WITHDRAWAL: &str = "retinue:withdrawal";

/// An approval of this run, as clients see it.
pub fn describe_approval(approval: &Approval, run: &RunContext) -> api::Approval {
    let decision = approval
        .settlement
        .as_ref()
        .map(|settlement| &settlement.decision);
    api::Approval {
        run_id: run.id.to_string(),
        session_id: run.session_label().to_owned(),
        requested_by: run.caller.principal.to_string(),
        user: run.user_label().to_owned(),
        state: state_after(decision).into(),
        created_at: Some(time::timestamp(approval.created_at)),
        decision: decision.cloned().map(Into::into),
        ..approval.request.clone().into()
    }
}

/// An approval of this run, as its row holds it.
pub fn encode_approval(approval: &Approval, run: &RunContext) -> mesh::StoredApproval {
    let settlement = approval.settlement.as_ref();
    mesh::StoredApproval {
        approval: Some(describe_approval(approval, run)),
        task: approval.task.0,
        call_path: approval.call_path.clone(),
        settled_event: settlement.map_or(0, |settlement| settlement.event),
        withholding: Some(approval.withholding),
        decision_checksum: settlement
            .and_then(|settlement| settlement.checksum)
            .unwrap_or(0),
    }
}

fn state_after(decision: Option<&Decision>) -> ApprovalState {
    let Some(decision) = decision else {
        return ApprovalState::Pending;
    };
    match decision.decided_by {
        Decider::Expiry => ApprovalState::Expired,
        Decider::Withdrawal => ApprovalState::Withdrawn,
        _ if decision.approved => ApprovalState::Approved,
        _ => ApprovalState::Rejected,
    }
}

/// Format 1 withheld nothing.
fn withholding_of(field: Option<Withholding>) -> Withholding {
    field.unwrap_or(Withholding {
        words: false,
        edit: false,
    })
}

impl Stored for Approval {
    type Row = mesh::StoredApproval;
}

impl TryFrom<mesh::StoredApproval> for Approval {
    type Error = Malformed;

    fn try_from(stored: mesh::StoredApproval) -> Result<Self, Malformed> {
        let mut approval: api::Approval = required(stored.approval, "the approval")?;
        let settlement = approval.decision.take().map(|decision| Settlement {
            checksum: decision.withheld.then_some(stored.decision_checksum),
            decision: decision.into(),
            event: stored.settled_event,
        });
        Ok(Self {
            created_at: time::millis(required(approval.created_at, "the approval's time")?),
            request: approval.into(),
            task: TaskNumber(stored.task),
            call_path: stored.call_path,
            withholding: withholding_of(stored.withholding),
            settlement,
        })
    }
}

impl From<ApprovalRequest> for api::Approval {
    fn from(request: ApprovalRequest) -> Self {
        Self {
            id: request.id.into(),
            kind: request.kind.into(),
            agent: request.agent,
            subagent_path: request.subagent_path,
            tool_call_id: request.call_id.into(),
            tool_name: request.tool_name,
            arguments_json: request.arguments_json,
            input_schema_json: or_empty(request.input_schema_json),
            question: request.question,
            excludes_requester: request.reviewers.requester == RequesterRights::Excluded,
            open_to_requester: request.reviewers.requester == RequesterRights::Admitted,
            roles: request.reviewers.roles,
            expires_at: request.expires_at.map(time::timestamp),
            ..Self::default()
        }
    }
}

impl From<api::Approval> for ApprovalRequest {
    fn from(approval: api::Approval) -> Self {
        let requester = if approval.open_to_requester {
            RequesterRights::Admitted
        } else if approval.excludes_requester {
            RequesterRights::Excluded
        } else {
            RequesterRights::Ordinary
        };
        Self {
            kind: approval.kind(),
            id: ApprovalId::new(approval.id),
            agent: approval.agent,
            subagent_path: approval.subagent_path,
            call_id: CallId::new(approval.tool_call_id),
            tool_name: approval.tool_name,
            arguments_json: approval.arguments_json,
            input_schema_json: non_empty(approval.input_schema_json),
            question: approval.question,
            reviewers: Reviewers {
                roles: approval.roles,
                requester,
            },
            expires_at: approval.expires_at.map(time::millis),
        }
    }
}

impl From<Ask> for mesh::Ask {
    fn from(ask: Ask) -> Self {
        let decision = ask.decision.map(Into::into);
        Self {
            approval: Some(api::Approval {
                decision,
                ..ask.request.into()
            }),
            call_path: ask.call_path,
            withholding: Some(ask.withholding),
        }
    }
}

impl TryFrom<mesh::Ask> for Ask {
    type Error = Malformed;

    fn try_from(ask: mesh::Ask) -> Result<Self, Malformed> {
        let mut approval: api::Approval = required(ask.approval, "the approval")?;
        Ok(Self {
            decision: approval.decision.take().map(Decision::from),
            request: approval.into(),
            call_path: ask.call_path,
            withholding: withholding_of(ask.withholding),
        })
    }
}

impl From<Decision> for api::Decision {
    fn from(decision: Decision) -> Self {
        let decided_by = match decision.decided_by {
            Decider::Person(principal) => principal.into(),
            Decider::Rule => RULE.to_owned(),
            Decider::Mode => MODE.to_owned(),
            Decider::Expiry => EXPIRY.to_owned(),
            Decider::Withdrawal => WITHDRAWAL.to_owned(),
        };
        Self {
            approved: decision.approved,
            note: decision.note,
            arguments_json: decision.edit.map(|edit| edit.as_str().to_owned()),
            result: decision.result,
            decided_by,
            decided_at: decision.decided_at.map(time::timestamp),
            withheld: decision.withheld,
        }
    }
}

impl From<api::Decision> for Decision {
    fn from(decision: api::Decision) -> Self {
        let decided_by = match decision.decided_by.as_str() {
            RULE => Decider::Rule,
            MODE => Decider::Mode,
            EXPIRY => Decider::Expiry,
            WITHDRAWAL => Decider::Withdrawal,
            _ => Decider::Person(Principal::new(decision.decided_by)),
        };
        let edit_of = |json| non_empty(json).map_or(Edit::Withheld, Edit::Arguments);
        Self {
            approved: decision.approved,
            note: decision.note,
            edit: decision.arguments_json.map(edit_of),
            result: decision.result,
            decided_by,
            decided_at: decision.decided_at.map(time::millis),
            withheld: decision.withheld,
        }
    }
}

impl From<ApprovalSettled> for mesh::ApprovalSettled {
    fn from(settled: ApprovalSettled) -> Self {
        Self {
            call_id: settled.call_id.into(),
            approval_id: settled.approval_id.into(),
            decision: Some(settled.decision.into()),
        }
    }
}

impl TryFrom<mesh::ApprovalSettled> for ApprovalSettled {
    type Error = Malformed;

    fn try_from(settled: mesh::ApprovalSettled) -> Result<Self, Malformed> {
        Ok(Self {
            call_id: CallId::new(settled.call_id),
            approval_id: ApprovalId::new(settled.approval_id),
            decision: required(settled.decision, "the decision")?,
        })
    }
}
