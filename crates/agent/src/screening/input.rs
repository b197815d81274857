//! Input guardrails, on what people and other agents say to a model during its turn.

use std::task::{Poll, ready};

use indexmap::IndexSet;
use retinue_config::Stage;
use retinue_model::{EntryKind, FinishReason, InputScreened};

use super::files;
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
    let mut screened = ready!(subject.screen_by(cx, &agents)).map(text_of);
    let attached = cx.log().files_of_message();
    let mut caught_files = Vec::new();
    if screened.is_ok() && !agents.is_empty() {
        match ready!(files::screen(cx, &agents, &key, &attached)) {
            Ok(masked) => caught_files = masked,
            Err(block) => screened = Err(block),
        }
    }
    if screened.is_err() {
        caught_files = attached.iter().map(files::lost).collect();
    }

    let text = screened.as_deref().unwrap_or(REMOVED);
    cx.record(EntryKind::InputScreened(InputScreened {
        text: (text != cx.log().turn.input).then(|| text.to_owned()),
        blocked: screened.is_err(),
        agents: agents.iter().map(|agent| agent.name.clone()).collect(),
        caught_files,
    }));
    cx.withheld.set_input(None);
    cx.withheld.forget_rulings_under(key.as_str());
    screened?;
    done(())
}

/// Whether a handoff could bring the user's message before guardrails that have yet to see it, and
/// that might mask it.
pub(crate) fn may_be_screened_again(cx: &Context) -> bool {
    let team = &cx.scope.team;
    if !team.has_input_guardrails {
        return false;
    }
    let mut reachable = IndexSet::from([cx.agent_name()]);
    let mut visited = 0;
    while let Some(&name) = reachable.get_index(visited) {
        visited += 1;
        let Some(agent) = team.local(name) else {
            return true;
        };
        let has_screened = cx
            .log()
            .turn
            .screened_by
            .iter()
            .any(|screener| screener == name);
        if agent.policy.guards(Stage::Input) && !has_screened {
            return true;
        }
        reachable.extend(agent.handoffs.iter().map(|handoff| handoff.agent.as_str()));
    }
    false
}

/// Notes from a memory slot, which any agent with that slot may have written.
pub(crate) fn screen_notes(cx: &mut Context, key: Key, notes: String) -> Poll<String> {
    Subject::new(Stage::Input, key, notes)
        .of_any_length()
        .screen_or_remove(cx)
}

/// A task as the model may hear of it. One whose answer is blocked counts as failed.
pub(crate) fn screen_task(cx: &mut Context, mut task: Delegation) -> Poll<Delegation> {
    if !cx.policies().have_guardrail(Stage::Input) {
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
    let subject = Subject::new(Stage::Input, key.clone(), written.clone()).of_any_length();
    let mut screened = ready!(subject.screen(cx));
    if screened.is_ok() {
        let agents = cx.policies().agents();
        match ready!(files::screen(cx, &agents, &key, &outcome.files)) {
            Ok(masked) => outcome.files.iter_mut().for_each(|file| file.mask(&masked)),
            Err(block) => screened = Err(block),
        }
    }
    match screened {
        Ok(passed) if passed == written => {}
        Ok(masked) => {
            *conclusion.object_json.as_mut().unwrap_or(&mut outcome.text) = text_of(masked)
        }
        Err(block) => {
            conclusion.finish_reason = FinishReason::Guardrail;
            conclusion.error = Some(block.failure);
            outcome.files.clear();
        }
    }
    Poll::Ready(task)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[test]
    fn only_the_masked_message_reaches_the_log() {
        let mask = json!({ "on": "input", "regex": MESSAGE, "replace": "masked" });
        let mut cx = context(json!({ "guardrails": [mask] }));
        ready(screen_message(&mut cx)).unwrap();
        assert!(!may_be_screened_again(&cx));
        assert_eq!(cx.log().turn.input, "masked");
        assert!(!format!("{:?}", commit(&mut cx)).contains(&format!("{MESSAGE:?}")));
    }
}
