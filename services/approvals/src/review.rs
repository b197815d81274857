//! Checking a decision before it is recorded.

use retinue_config::Schema;
use retinue_mesh::{Store, call};
use retinue_model::wire;
use retinue_proto::{
    Code, Failure,
    api::{
        Approval, ApprovalKind, ApprovalState, DecideApprovalRequest, DecideApprovalResponse,
        Decision,
    },
    mesh::{LoadApprovalRequest, RecordDecisionRequest, ReviewRequest, StoredApproval},
};
use serde_json::Value;

pub(crate) async fn load(store: &Store, tenant: &str, id: &str) -> Result<StoredApproval, Failure> {
    let request = LoadApprovalRequest {
        tenant: tenant.to_owned(),
        approval_id: id.to_owned(),
    };
    let loaded = call(store.client().load_approval(request)).await?;
    Ok(wire::required(loaded.stored, "the approval")?)
}

pub(crate) async fn decide(
    store: &Store,
    request: ReviewRequest,
) -> Result<DecideApprovalResponse, Failure> {
    let is_reviewer = request.caller.is_some();
    let caller = request
        .caller
        .or(request.requester)
        .ok_or_else(|| invalid("a caller is required"))?;
    let wanted = request
        .decision
        .ok_or_else(|| invalid("a decision is required"))?;
    let id = wanted.approval_id.clone();
    let only_pending = !request.pending_in_session.is_empty();
    let not_pending =
        || Code::ApprovalNotFound.because(format!("this session has no pending approval {id}"));

    let stored = load(store, &caller.tenant, &id).await?;
    let approval: Approval = wire::required(stored.approval, "the approval")?;
    if !is_reviewer && approval.requested_by != caller.principal {
        return Err(Code::ApprovalNotFound.because(format!("there is no approval {id}")));
    }
    let pending = approval.state() == ApprovalState::Pending;
    if only_pending && !(pending && approval.session_id == request.pending_in_session) {
        return Err(not_pending());
    }
    if !is_reviewer && !approval.kind().needs_answer() {
        return Err(Code::PermissionDenied
            .because("deciding this needs a credential with the `approve` scope"));
    }
    approval.check_decider(&caller.principal, &caller.roles)?;
    let decision = Decision {
        decided_by: caller.principal,
        ..interpret(&approval, wanted)?
    };

    let record = RecordDecisionRequest {
        run_id: approval.run_id,
        approval_id: id.clone(),
        decision: Some(decision.clone()),
    };
    let recorded = if pending {
        call(store.client().record_decision(record)).await?.stored
    } else {
        None
    };
    let stored = match recorded {
        Some(stored) => stored,
        None if only_pending => return Err(not_pending()),
        None => load(store, &caller.tenant, &id).await?,
    };
    let approval = wire::required(stored.approval, "the approval")?;
    match contradiction(&approval, stored.decision_checksum, &decision) {
        Some(failure) => Err(failure),
        None => Ok(DecideApprovalResponse {
            approval: Some(approval),
            after_event: stored.settled_event.saturating_sub(1),
        }),
    }
}

fn invalid(cause: impl Into<String>) -> Failure {
    Code::InvalidArgument.because(cause)
}

fn interpret(approval: &Approval, wanted: DecideApprovalRequest) -> Result<Decision, Failure> {
    let DecideApprovalRequest {
        approved,
        note,
        arguments_json,
        answer,
        result,
        ..
    } = wanted;
    let mut result = answer.or(result);
    let approved = approved
        .or(result.as_ref().map(|_| true))
        .ok_or_else(|| invalid("set `approved` to true or false"))?;
    if !approved {
        return match result.is_some() || arguments_json.is_some() {
            true => Err(invalid("a rejection takes only a `note`")),
            false => Ok(Decision {
                note,
                ..Decision::default()
            }),
        };
    }
    match approval.kind() {
        ApprovalKind::Question | ApprovalKind::Caller => {
            let field = if approval.kind() == ApprovalKind::Question {
                "answer"
            } else {
                "result"
            };
            let given = result.or_else(|| Some(note.clone()).filter(|note| !note.is_empty()));
            result = Some(check_answer(
                approval,
                given.ok_or_else(|| invalid(format!("this approval needs its `{field}`")))?,
            )?);
        }
        ApprovalKind::OutcomeUnknown => {}
        _ if result.is_some() => {
            return Err(invalid(
                "this call has not run, so it takes no result; approve or reject it",
            ));
        }
        _ => {}
    }
    let arguments_json = arguments_json
        .map(|edited| check_arguments(approval, &edited))
        .transpose()?;
    Ok(Decision {
        approved,
        note,
        arguments_json,
        result,
        ..Decision::default()
    })
}

fn check_answer(approval: &Approval, answer: String) -> Result<String, Failure> {
    match &approval.question {
        Some(question) if !question.allow_free_text && !question.options.contains(&answer) => {
            Err(invalid(format!(
                "the answer must be one of: {}",
                question.options.join(", ")
            )))
        }
        _ => Ok(answer),
    }
}

fn check_arguments(approval: &Approval, edited: &str) -> Result<String, Failure> {
    let schema = serde_json::from_str(&approval.input_schema_json)
        .ok()
        .and_then(|schema| Schema::compile(&schema).ok());
    let schema = schema.ok_or_else(|| invalid("this approval's arguments cannot be edited"))?;
    let parsed: Value = serde_json::from_str(edited)
        .map_err(|error| invalid(format!("the edited arguments are not JSON: {error}")))?;
    schema.check(&parsed).map_err(|mismatch| {
        invalid(format!(
            "the edited arguments do not fit the tool: {}",
            mismatch.message
        ))
    })?;
    Ok(edited.to_owned())
}

/// The first decision wins, and a later one stands only if it says the same.
fn contradiction(approval: &Approval, checksum: u32, wanted: &Decision) -> Option<Failure> {
    let what = match (approval.state(), &approval.decision) {
        (ApprovalState::Approved | ApprovalState::Rejected, Some(first)) => {
            if agrees(first, checksum, wanted) {
                return None;
            }
            let verb = if first.approved {
                "approved"
            } else {
                "rejected"
            };
            format!("was already {verb} by {}", first.decided_by)
        }
        (ApprovalState::Expired, _) => "has expired".to_owned(),
        _ => "was withdrawn".to_owned(),
    };
    Some(Code::ApprovalAlreadyDecided.because(format!("approval {} {what}", approval.id)))
}

/// `checksum` stands for the parts of the first decision that are withheld.
fn agrees(first: &Decision, checksum: u32, later: &Decision) -> bool {
    if first.approved != later.approved {
        return false;
    }
    if first.withheld {
        return checksum == retinue_model::Decision::from(later.clone()).checksum();
    }
    first.arguments_json == later.arguments_json && first.result == later.result
}
