//! Calls that wait for a person: gated tools, questions, the caller's tools and unknown outcomes.

use std::task::{Poll, ready};

use retinue_config::{Gate, Mode, Stage, Tool};
use retinue_model::{
    ApprovalAsked, ApprovalId, ApprovalKind, ApprovalRequest, ApprovalSettled, Ask, CallId,
    CallResult, Code, Decider, Decision, Edit, EntryKind, Failure, Millis, RequesterRights,
    Reviewers, Withholding,
};
use serde_json::{Value, json};

use crate::{
    arguments::CheckedCall,
    consult::{self, Key},
    context::Context,
    conversation::{Call, Phase},
    guardrails::{Subject, text_of},
    progress::{Progress, done, halt},
    screening,
};

/// An approval that is about to be raised.
pub(crate) struct NewApproval {
    /// What reviewers see.
    pub request: ApprovalRequest,
    /// What the log keeps, to tell later whether the decision still covers the call.
    asked: ApprovalAsked,
}

impl NewApproval {
    pub fn new(
        cx: &Context,
        kind: ApprovalKind,
        call_id: &CallId,
        tool: &str,
        arguments: &str,
    ) -> Self {
        let number = cx.log().approvals.raised_in_turn() + 1;
        let id = cx.scope.run.id.approval(cx.scope.task, number);
        let mut request = ApprovalRequest::new(id.clone(), kind, call_id.clone());
        request.agent = cx.agent_name().to_owned();
        request.tool_name = tool.to_owned();
        request.arguments_json = arguments.to_owned();
        if let Some(subagent) = &cx.scope.spec.subagent {
            request.subagent_path = subagent.path();
        }
        let asked = ApprovalAsked {
            call_id: call_id.clone(),
            approval_id: id,
            kind,
            fingerprint: String::new(),
            arguments_json: String::new(),
            remote_id: None,
        };
        Self { request, asked }
    }

    /// About a call that has passed its checks. The decision covers only the tool and the arguments
    /// that the reviewer sees.
    pub fn about(cx: &mut Context, checked: &CheckedCall<'_>, kind: ApprovalKind) -> Poll<Self> {
        let CheckedCall {
            call,
            tool,
            arguments,
        } = checked;
        let shown = ready!(screening::arguments::for_reviewer(
            cx, call, tool, arguments
        ));
        let mut new = Self::new(cx, kind, &call.id, &call.name, &shown);
        new.asked.fingerprint = tool.fingerprint().to_owned();
        new.asked.arguments_json = shown;
        if kind != ApprovalKind::Caller {
            new.request.input_schema_json = Some(tool.input.json().to_string());
        }
        let Some(tool) = tool.definition() else {
            return Poll::Ready(new);
        };
        new.request.expires_at = expiry(cx, tool);
        new.request.reviewers = reviewers_of(tool);
        if kind == ApprovalKind::Caller {
            // Once a reviewer has approved the call, its result is for the client to supply.
            new.request.reviewers.requester = match &call.phase {
                Phase::Decided(asked, _) if asked.kind == ApprovalKind::Tool => {
                    RequesterRights::Admitted
                }
                _ => RequesterRights::Ordinary,
            };
        }
        Poll::Ready(new)
    }

    /// About a call that was sent, and no longer passes its checks. Its tool may be gone.
    pub fn about_lost_call(cx: &Context, call: &Call, tool: Option<&Tool>) -> Self {
        let mut new = Self::new(
            cx,
            ApprovalKind::OutcomeUnknown,
            &call.id,
            &call.name,
            &call.arguments,
        );
        if let Some(tool) = tool {
            new.request.reviewers = reviewers_of(tool);
        }
        new
    }

    /// The decision goes to the remote deployment that has this id for the approval.
    pub fn for_remote(mut self, remote_id: String) -> Self {
        self.asked.remote_id = Some(remote_id);
        self
    }

    /// Ready once it is raised, which can wait for the lead's `approve` rule.
    pub fn raise(self, cx: &mut Context) -> Poll<()> {
        let decision = ready!(decide_by_rule(cx, &self.request));
        self.record(cx, decision);
        Poll::Ready(())
    }

    /// No rule decides a question.
    pub fn raise_question(self, cx: &mut Context) {
        self.record(cx, None);
    }

    fn record(self, cx: &mut Context, by_rule: Option<Decision>) {
        let Self { request, asked } = self;
        let decision = by_rule.or_else(|| decide_by_mode(cx));
        // A decision for a remote goes there, and no model here reads it.
        let is_read_here = cx.log().turn.remote.is_none();
        let words = is_read_here && cx.policies().have_guardrail(Stage::Input);
        let is_guarded =
            screening::arguments::is_guarded(cx, &request.tool_name, &request.arguments_json);
        let withholding = Withholding {
            words,
            edit: words || (is_read_here && is_guarded),
        };

        let call_number = cx
            .log()
            .call(&request.call_id)
            .map_or(0, |call| call.number);
        let call_path = cx.scope.call_path(call_number);
        cx.record_now(EntryKind::ApprovalAsked(asked));
        cx.outbox.ask(Ask {
            request,
            call_path,
            withholding,
            decision,
        });
    }

    /// The same for a call, which then waits for the decision.
    pub fn raise_and_wait<T>(self, cx: &mut Context) -> Poll<T> {
        ready!(self.raise(cx));
        Poll::Pending
    }
}

/// Whether a permission rule has asked for a call's approval.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RulesSay {
    Ask,
    Nothing,
}

/// The approval that a call needs before it may go on, if it does not have it.
pub(crate) fn needed(
    cx: &mut Context,
    checked: &CheckedCall<'_>,
    rules: RulesSay,
) -> Poll<Option<ApprovalKind>> {
    let CheckedCall {
        call,
        tool,
        arguments,
    } = checked;
    let is_gated = match (&call.phase, tool.definition().map(|tool| &tool.gate)) {
        (Phase::Sent, _) => return Poll::Ready(Some(ApprovalKind::OutcomeUnknown)),
        (Phase::Decided(asked, decision), _) => {
            let was_seen = decision.edit.is_some()
                || asked.arguments_json
                    == ready!(screening::arguments::for_reviewer(
                        cx, call, tool, arguments
                    ));
            let is_covered = was_seen && asked.fingerprint == tool.fingerprint();
            return Poll::Ready((!is_covered).then_some(asked.kind));
        }
        _ if rules == RulesSay::Ask || call.needs_approval_again => true,
        (_, None | Some(Gate::Never)) => false,
        (_, Some(Gate::Always)) => true,
        (_, Some(Gate::Once)) => !cx
            .log()
            .approvals
            .has_approved(&tool.name, tool.fingerprint()),
        (_, Some(Gate::When(condition))) => {
            let variables = json!({ "tool": tool.name, "args": arguments.value });
            let key = Key::of_arguments(call, "needs_approval");
            ready!(consult::evaluate(cx, key, condition, variables)) != false
        }
    };
    Poll::Ready(is_gated.then_some(ApprovalKind::Tool))
}

/// `whole` is the decision with what `settled` withholds.
pub(crate) fn take_decision(
    cx: &mut Context,
    settled: ApprovalSettled,
    whole: Option<Box<Decision>>,
) {
    if pending(cx, &settled.call_id) != Some(&settled.approval_id) {
        return;
    }
    if let Some(mut whole) = whole {
        if let Some(Edit::Arguments(json)) = whole.edit.take()
            && settled.decision.edit == Some(Edit::Withheld)
        {
            cx.withheld.hold_arguments(&settled.call_id, json);
        }
        cx.withheld.hold_decision(&settled.call_id, *whole);
    }
    cx.record(EntryKind::ApprovalSettled(settled));
}

/// The result that a decision gives a call without running it. A person's words meet the input
/// guardrails, and a block ends the turn, as it does for their message.
pub(crate) fn result_of_decision(cx: &mut Context, call: &Call) -> Progress<Option<CallResult>> {
    let Phase::Decided(asked, logged) = &call.phase else {
        return done(None);
    };
    let whole = cx.withheld.decision(&call.id).filter(|_| logged.withheld);
    let mut decision = whole.unwrap_or(logged).clone();
    let key = Key::of_call(&call.id, "decision").part(call.approvals);
    if !decision.approved {
        if matches!(decision.decided_by, Decider::Person(_)) && !decision.note.is_empty() {
            let note = Subject::new(Stage::Input, key, decision.note).of_any_length();
            decision.note = text_of(ready!(note.screen(cx))?);
        }
        return halt(rejection(asked.kind, &decision));
    }
    let Some(supplied) = decision.result else {
        return done(None);
    };
    let words = Subject::new(Stage::Input, key, supplied);
    let content = match asked.kind {
        ApprovalKind::Question => {
            json!({ "answer": text_of(ready!(words.screen(cx))?) }).to_string()
        }
        _ => text_of(ready!(words.of_any_length().screen(cx))?),
    };
    done(Some(CallResult::success(&call.id, &call.name, content)))
}

pub(crate) fn withdraw(cx: &mut Context, call: &CallId) {
    if let Some(approval) = pending(cx, call).cloned() {
        cx.outbox.withdraw(approval);
    }
}

pub(crate) fn rejection(kind: ApprovalKind, decision: &Decision) -> Failure {
    let what = match kind {
        ApprovalKind::Question => "The question was not answered.",
        ApprovalKind::OutcomeUnknown => {
            "The call was interrupted and may have taken effect. It was not repeated."
        }
        _ => "The call was rejected and did not run.",
    };
    match decision.note.as_str() {
        "" => Code::ToolRejected.because(what),
        note => Code::ToolRejected.because(format!("{what} Note: {note}")),
    }
}

fn pending<'a>(cx: &'a Context, call: &CallId) -> Option<&'a ApprovalId> {
    match cx.log().phase(call)? {
        Phase::Asked(asked) => Some(&asked.approval_id),
        _ => None,
    }
}

pub(crate) fn expiry(cx: &Context, tool: &Tool) -> Option<Millis> {
    tool.approval_expiry
        .map(|wait| cx.now + wait.as_millis() as Millis)
}

fn reviewers_of(tool: &Tool) -> Reviewers {
    let requester = match tool.self_approval {
        true => RequesterRights::Ordinary,
        false => RequesterRights::Excluded,
    };
    Reviewers {
        roles: tool.approval_roles.clone(),
        requester,
    }
}

fn decide_by_rule(cx: &mut Context, request: &ApprovalRequest) -> Poll<Option<Decision>> {
    let may_decide = request.kind == ApprovalKind::Tool && !request.reviewers.is_restricted();
    let lead = cx.scope.team.local(&cx.scope.run.agent);
    let Some(rule) = lead
        .filter(|_| may_decide)
        .and_then(|lead| lead.approve.clone())
    else {
        return Poll::Ready(None);
    };
    let variables = json!({
        "tool": request.tool_name,
        "args": serde_json::from_str(&request.arguments_json).unwrap_or(Value::Null),
        "agent": request.agent,
        "subagent_path": request.subagent_path,
    });
    // A call is asked about again only after a decision, and may have changed by then. All of a
    // remote turn's approvals are about its one call.
    let asked_before = match cx.log().call(&request.call_id) {
        Some(call) => call.approvals,
        None => cx.log().approvals.raised_in_turn(),
    };
    let key = Key::of_call(&request.call_id, "approve").part(asked_before);
    let value = ready!(consult::evaluate(cx, key, &rule, variables));
    Poll::Ready(if value == true || value == "approve" {
        Some(Decision::approval(Decider::Rule))
    } else if value == "reject" {
        Some(Decision::rejection(Decider::Rule, ""))
    } else {
        None
    })
}

fn decide_by_mode(cx: &Context) -> Option<Decision> {
    let note = "Nobody can be asked in this run (dont-ask mode).";
    cx.policies()
        .are_in_mode(Mode::DontAsk)
        .then(|| Decision::rejection(Decider::Mode, note))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    fn raise(cx: &mut Context, call: &CallId, kind: ApprovalKind) -> Ask {
        ready(NewApproval::new(cx, kind, call, "gated", "{}").raise(cx));
        commit(cx).asks.remove(0)
    }

    #[test]
    fn a_rule_decides_on_tools_and_leaves_questions_to_people() {
        let mut cx = context(json!({ "tools": ["gated"], "approve": "tool == 'gated'" }));
        let calls = reply_with(&mut cx, &[("gated", json!({})), ("gated", json!({}))]);
        let decision = raise(&mut cx, &calls[0], ApprovalKind::Tool).decision;
        assert_eq!(decision, Some(Decision::approval(Decider::Rule)));
        assert_eq!(
            raise(&mut cx, &calls[1], ApprovalKind::Question).decision,
            None
        );
    }

    #[test]
    fn a_decision_on_another_approval_of_the_call_is_ignored() {
        let mut cx = context(json!({ "tools": ["gated"] }));
        let call_id = reply_with(&mut cx, &[("gated", json!({}))]).remove(0);
        let current = raise(&mut cx, &call_id, ApprovalKind::Tool).request.id;

        let decision = Decision::approval(Decider::Rule);
        let stale = ApprovalSettled {
            call_id: call_id.clone(),
            approval_id: ApprovalId::new("old"),
            decision,
        };
        take_decision(&mut cx, stale, None);
        assert_eq!(pending(&cx, &call_id), Some(&current));
    }
}
