//! The entries that frame a step and its calls.

use std::collections::BTreeMap;

use retinue_model::{CallId, CallOpened, EntryKind, FinishReason, StepEnded};

use crate::{
    context::Context,
    conversation::{Call, Phase, Screening},
    results, waits, workspace,
};

pub(crate) fn are_used_up(cx: &Context) -> bool {
    let of_agent = cx.scope.first_agent().map(|agent| agent.max_steps);
    cx.scope
        .spec
        .max_steps
        .or(of_agent)
        .is_none_or(|limit| cx.log().turn.steps >= limit)
}

/// A call's event shows its arguments, so one with withheld arguments waits until they are
/// screened.
pub(crate) fn open_call(cx: &mut Context, id: &CallId) {
    let is_due =
        |call: &&Call| call.phase == Phase::Unopened && call.screening != Screening::Withheld;
    let Some(call) = cx.log().call(id).filter(is_due) else {
        return;
    };
    let is_in_reply = call.screening == Screening::NotWithheld && cx.outbox.has_reply();
    cx.record(EntryKind::CallOpened(CallOpened {
        call_id: id.clone(),
        tool_name: call.name.clone(),
        arguments_json: (!is_in_reply).then(|| call.arguments.clone()),
    }));
}

/// Moves the step into the model's view. `reason` stands in for that of a reply that never came.
pub(crate) fn end(cx: &mut Context, reason: FinishReason) {
    waits::end_all(cx);
    let Some(step) = &cx.log().turn.step else {
        return;
    };
    let finish_reason = match &step.reply {
        Some(reply) if reply.calls.is_empty() => reply.finish_reason,
        Some(_) => FinishReason::ToolCalls,
        None => reason,
    };
    let cuts = cuts(cx);
    let ended = StepEnded {
        step: cx.log().turn.steps,
        finish_reason,
        usage: step.reply.as_ref().and_then(|reply| reply.usage),
        kept: workspace::kept_results(cx, cuts.keys()),
        cuts,
        provider_json: cx.withheld.end_step(),
    };
    cx.record(EntryKind::StepEnded(ended));
}

/// How far each of the step's results must be cut for the model.
pub(crate) fn cuts(cx: &Context) -> BTreeMap<CallId, u32> {
    let (Some(step), Some(agent)) = (&cx.log().turn.step, cx.agent()) else {
        return BTreeMap::new();
    };
    let ended = step.calls.values().filter_map(|call| match &call.phase {
        Phase::Ended(result) => Some(result),
        _ => None,
    });
    let each = agent.max_result_chars as usize;
    results::cuts(
        &ended.collect::<Vec<_>>(),
        each,
        agent.max_step_result_chars as usize,
    )
}
