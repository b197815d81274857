//! A tool's question for a person, in the middle of its call.

use std::task::ready;

use retinue_config::Stage;
use retinue_model::{ApprovalKind, CallId, EntryKind, ToolAnswered, ToolAsked};

use crate::{
    Inquiry,
    approvals::{self, NewApproval},
    consult::Key,
    context::Context,
    conversation::{Call, Phase},
    guardrails::{Subject, text_of},
    progress::{Progress, done},
    team::Member,
};

pub(crate) fn ask(cx: &mut Context, member: Option<&Member>, id: CallId, inquiry: Inquiry) {
    let Some(call) = cx.log().call(&id) else {
        return;
    };
    let kind = ApprovalKind::Question;
    let mut approval = NewApproval::new(cx, kind, &id, &call.name, call.latest_arguments());
    approval.request.question = Some(inquiry.question);
    if let Some(tool) = member.and_then(|member| member.own_tool(&call.name)) {
        approval.request.expires_at = approvals::expiry(cx, tool);
    }
    cx.record(EntryKind::ToolAsked(ToolAsked {
        call_id: id,
        state: inquiry.state,
    }));
    approval.raise_question(cx);
}

/// If the call's question has been settled, makes the call ready to go on with that. The answer
/// meets the input guardrails first, as any answer does.
pub(crate) fn take_decision(cx: &mut Context, id: &CallId) -> Progress<()> {
    let Some(
        call @ Call {
            phase: Phase::Decided(asked, logged),
            resumption: Some(_),
            ..
        },
    ) = cx.log().call(id)
    else {
        return done(());
    };
    if asked.kind != ApprovalKind::Question {
        return done(());
    }
    let key = Key::of_call(id, "decision").part(call.approvals);
    let whole = cx.withheld.decision(id).filter(|_| logged.withheld);
    let answer = match whole.unwrap_or(logged).result.clone() {
        Some(answer) => Some(text_of(ready!(
            Subject::new(Stage::Input, key, answer).screen(cx)
        )?)),
        None => None,
    };
    cx.withheld.forget_decision(id);
    cx.record(EntryKind::ToolAnswered(ToolAnswered {
        call_id: id.clone(),
        answer,
    }));
    done(())
}
