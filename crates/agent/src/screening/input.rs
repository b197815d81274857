//! Input guardrails, on what people and other agents say to a model during its turn.

use std::task::{Poll, ready};

use retinue_config::Stage;
use retinue_model::{EntryKind, FinishReason, InputScreened};

use crate::{
    Delegation,
    consult::Key,
    context::Context,
    guardrails::{REMOVED, Subject, parsed, text_of},
    policy::guards_input,
    progress::{Progress, done},
};

/// The user's message. A handoff's target has guardrails of its own, so this looks at every step.
pub(crate) fn screen_message(cx: &mut Context) -> Progress<()> {
    let turn = &cx.log().turn;
    let mut agents = cx.policies().agents();
    agents.retain(|agent| guards_input(agent) && !turn.screened_by.contains(&agent.name));
    if agents.is_empty() && turn.withheld.is_none() {
        return done(());
    }
    let key = Key::of_turn("input");
    let message = cx.withheld.input().unwrap_or(&turn.input);
    let subject = Subject::new(Stage::Input, key.clone(), message);
    let screened = ready!(subject.screen_by(cx, &agents)).map(text_of);

    let text = screened.as_deref().unwrap_or(REMOVED);
    cx.record(EntryKind::InputScreened(InputScreened {
        text: (text != cx.log().turn.input).then(|| text.to_owned()),
        blocked: screened.is_err(),
        agents: agents.iter().map(|agent| agent.name.clone()).collect(),
    }));
    cx.withheld.set_input(None);
    cx.withheld.forget_rulings_under(key.as_str());
    screened?;
    done(())
}

/// Notes from a memory slot, which any agent with that slot may have written.
pub(crate) fn screen_notes(cx: &mut Context, key: Key, notes: String) -> Poll<String> {
    Subject::new(Stage::Input, key, notes)
        .of_any_length()
        .screen_or_remove(cx)
}

/// A task as the model may hear of it. One whose answer is blocked counts as failed.
pub(crate) fn screen_task(cx: &mut Context, mut task: Delegation) -> Poll<Delegation> {
    if !cx.policies().guard(Stage::Input) {
        return Poll::Ready(task);
    }
    let key = Key::of_step(cx.log().turn.steps)
        .part("answer")
        .part(task.call_id());
    let Some(outcome) = task.outcome_mut() else {
        return Poll::Ready(task);
    };
    let conclusion = &mut outcome.conclusion;
    if !conclusion.finish_reason.answered() {
        // A failure can quote what the sub-agent said, and a remote's is in its own words.
        if let Some(error) = &mut conclusion.error {
            error.message = ready!(screen_notes(cx, key, error.message.clone()));
        }
        return Poll::Ready(task);
    }
    let written = match &conclusion.object_json {
        Some(json) => parsed(json),
        None => outcome.text.as_str().into(),
    };
    let subject = Subject::new(Stage::Input, key, written.clone()).of_any_length();
    match ready!(subject.screen(cx)) {
        Ok(passed) if passed == written => {}
        Ok(masked) => {
            *conclusion.object_json.as_mut().unwrap_or(&mut outcome.text) = text_of(masked)
        }
        Err(block) => {
            conclusion.finish_reason = FinishReason::Guardrail;
            conclusion.error = Some(block.failure);
        }
    }
    Poll::Ready(task)
}
