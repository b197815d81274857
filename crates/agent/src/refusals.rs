//! Going on after a provider has refused the conversation.
//!
//! A refusal seldom says which part is at fault, and may be about none. So the step is tried
//! without one suspect after another, and only what then makes the difference leaves the view.

mod suspects;

use std::borrow::Cow;

use retinue_config::LocalAgent;
use retinue_model::{
    EntryKind, Failure, FinishReason, Refused, Removal, RemovalKind, Reply, estimate_tokens,
};

use crate::{
    Ground, Item, ModelFailure, Objection,
    compaction::{self, window},
    context::Context,
    conversation::View,
    model_call::{self, own_model},
};

/// Ok if the step is tried again.
pub(crate) fn take_failure(
    cx: &mut Context,
    agent: &LocalAgent,
    ModelFailure { failure, objection }: ModelFailure,
) -> Result<(), Failure> {
    let Some(Objection { model, ground }) = objection else {
        return Err(failure);
    };
    let view = &cx.log().view;
    if let Some(trial) = untried(cx, suspects::of_refusal(view, ground)) {
        begin_trial(
            cx,
            agent,
            Refused {
                trial,
                model,
                usage: None,
            },
            &failure.message,
        );
        return Ok(());
    }
    match ground {
        Ground::Overflow => window::shrink(cx, agent, model, failure),
        Ground::TooLarge if is_mostly_history(view) => window::shrink(cx, agent, model, failure),
        Ground::TooLarge | Ground::Filter | Ground::Invalid => Err(failure),
    }
}

/// Whether the agent's own model might still answer, so that its fallbacks are not waited for.
pub(crate) fn has_remedy(cx: &Context, failed: &ModelFailure) -> bool {
    let Some(objection) = &failed.objection else {
        return false;
    };
    let Some(agent) = cx.agent() else {
        return false;
    };
    objection.model == own_model(agent)
        && untried(cx, suspects::of_refusal(&cx.log().view, objection.ground)).is_some()
}

/// Whether the reply stands. If it does not, the step is tried again.
pub(crate) fn take_reply(cx: &mut Context, agent: &LocalAgent, reply: &Reply) -> bool {
    if reply.finish_reason != FinishReason::ContentFilter {
        if let Some(refused) = so_far(cx)
            .last()
            .filter(|refused| is_for_good(refused, agent, reply))
        {
            compaction::remove(cx, refused.trial.clone());
        }
        return true;
    }
    let Some(trial) = untried(cx, suspects::of_withheld_reply(&cx.log().view)) else {
        return true;
    };
    let refused = Refused {
        trial,
        model: reply.model.clone(),
        usage: reply.usage,
    };
    begin_trial(cx, agent, refused, "the provider withheld its reply");
    false
}

/// What only a fallback refuses, such as pictures, is left out for that step alone. A text must go,
/// since after this reply it would count as taken and be no suspect.
fn is_for_good(refused: &Refused, agent: &LocalAgent, reply: &Reply) -> bool {
    let is_own_finding = refused.model == own_model(agent) && refused.model == reply.model;
    refused.trial != Removal::NOTHING
        && (is_own_finding || refused.trial.kind == RemovalKind::Texts)
}

/// The open step's refusals.
pub(crate) fn so_far(cx: &Context) -> &[Refused] {
    cx.log()
        .turn
        .step
        .as_ref()
        .map_or(&[], |step| &step.refusals)
}

/// The view as the open step's next model call has it.
pub(crate) fn view_on_trial(cx: &Context) -> Cow<'_, View> {
    let view = &cx.log().view;
    match so_far(cx).last() {
        Some(Refused { trial, .. }) if *trial != Removal::NOTHING => {
            Cow::Owned(view.without(trial))
        }
        _ => Cow::Borrowed(view),
    }
}

fn untried(cx: &Context, suspects: Vec<Removal>) -> Option<Removal> {
    let is_new = |suspect: &Removal| so_far(cx).iter().all(|refused| refused.trial != *suspect);
    suspects.into_iter().find(is_new)
}

fn begin_trial(cx: &mut Context, agent: &LocalAgent, refused: Refused, cause: &str) {
    let reason = if refused.trial == Removal::NOTHING {
        cause.to_owned()
    } else {
        format!("{cause} (trying without {})", refused.trial.subject())
    };
    cx.record(EntryKind::Refused(refused));
    model_call::note_retry(cx, agent, reason);
}

/// If the user's message is what is too large, shortening the rest would only lose it.
fn is_mostly_history(view: &View) -> bool {
    let Some(request) = view.last_user_message() else {
        return true;
    };
    let Item::User(message) = &*view.items()[request] else {
        return true;
    };
    let history = view.tokens().saturating_sub(message.estimated_tokens());
    history > estimate_tokens(message.bytes())
}
