//! Guardrails on what a model says.
//!
//! Whatever they may mask is withheld from the log. What they leave of it is logged once they have
//! seen it.

use std::{mem, task::ready};

use retinue_config::{Check, Stage};
use retinue_model::{EntryKind, Reply};
use serde_json::Value;

use super::arguments::{NO_ARGUMENTS, is_guarded};
use crate::{
    consult::Key,
    context::Context,
    guardrails::{Subject, parsed, text_of},
    output,
    progress::{Progress, done},
};

/// Where providers keep signatures and encrypted reasoning, in which a pattern can match by chance.
const OPAQUE_KEYS: [&str; 5] = [
    "signature",
    "thought_signature",
    "encrypted_content",
    "data",
    "id",
];

/// Whether a guardrail may mask some of the next reply.
pub(crate) fn may_mask_reply(cx: &Context) -> bool {
    let team = &cx.scope.team;
    let reaches_input_guardrails = || {
        let mut reached = team
            .config
            .reachable(cx.agent_name())
            .filter_map(|agent| agent.local());
        reached.any(|agent| agent.policy.guards(Stage::Input))
    };
    cx.policies()
        .all()
        .any(|policy| !policy.guardrails.is_empty())
        || (team.has_input_guardrails && reaches_input_guardrails())
}

/// Moves out of a reply, before it is logged, all that guardrails have yet to see.
pub(crate) fn withhold(cx: &mut Context, reply: &mut Reply) {
    reply.withheld = !reply.text.is_empty() && cx.policies().have_guardrail(Stage::Output);
    if reply.withheld {
        cx.withheld.set_reply_text(Some(mem::take(&mut reply.text)));
    }
    for call in &mut reply.calls {
        call.withheld = is_guarded(cx, &call.name, &call.arguments);
        if call.withheld {
            let written = mem::replace(&mut call.arguments, NO_ARGUMENTS.to_owned());
            cx.withheld.hold_arguments(&call.id, written);
        }
    }
    // Reasoning is signed, so it cannot be rewritten; it can only be left out.
    if matches_a_pattern(cx, &reply.provider_json) {
        reply.provider_json.clear();
    } else if reply.withheld || reply.calls.iter().any(|call| call.withheld) {
        cx.withheld
            .hold_provider_json(mem::take(&mut reply.provider_json));
    }
}

/// The open step's reply as the model wrote it.
pub(crate) fn as_written(cx: &Context) -> Reply {
    let logged = cx
        .log()
        .reply()
        .expect("hooks hear of a reply only while its step is open");
    let mut reply = Reply {
        withheld: false,
        ..logged.clone()
    };
    if let Some(text) = cx.withheld.reply_text() {
        text.clone_into(&mut reply.text);
    }
    for call in &mut reply.calls {
        if let Some(arguments) = cx.withheld.arguments(&call.id) {
            arguments.clone_into(&mut call.arguments);
        }
    }
    reply
}

/// Logs what the guardrails leave of the latest reply's text, if that was withheld.
pub(crate) fn screen_reply(cx: &mut Context) -> Progress<()> {
    let turn = &cx.log().turn;
    let remote_answer = turn
        .remote
        .as_ref()
        .and_then(|remote| remote.withheld_answer.as_ref());
    let Some(reply) = cx
        .log()
        .reply()
        .or(remote_answer)
        .filter(|reply| reply.withheld)
    else {
        return done(());
    };
    // Format 1 kept the text in the reply.
    let written = cx.withheld.reply_text().unwrap_or(&reply.text);
    // Written out afresh, structured output has no escape to hide behind.
    let structured = output::schema(cx).and_then(|_| output::parse(written).ok());
    let text = structured.map_or_else(|| written.to_owned(), |value| value.to_string());
    let key = Key::of_step(turn.steps);

    let subject = Subject::new(Stage::Output, key.clone(), text.as_str());
    let passed = text_of(ready!(subject.screen(cx))?);
    if passed != text {
        cx.withheld.drop_provider_json();
    }
    cx.record(EntryKind::OutputScreened(passed));
    cx.withheld.set_reply_text(None);
    cx.withheld
        .forget_rulings_under(key.part("guardrail").as_str());
    done(())
}

fn matches_a_pattern(cx: &Context, provider_json: &str) -> bool {
    if provider_json.is_empty() || !cx.policies().have_guardrail(Stage::Output) {
        return false;
    }
    let content = parsed(provider_json);
    let texts = readable_texts(&content);
    let guardrails = cx.policies().all().flat_map(|policy| &policy.guardrails);
    let mut on_output = guardrails.filter(|guardrail| guardrail.stages.contains(&Stage::Output));
    on_output.any(|guardrail| match &guardrail.check {
        Check::Pattern { regex, .. } => texts.iter().any(|text| regex.is_match(text)),
        _ => false,
    })
}

fn readable_texts(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(readable_texts).collect(),
        Value::Object(fields) => {
            let readable = fields
                .iter()
                .filter(|(key, _)| !OPAQUE_KEYS.contains(&key.as_str()));
            readable
                .flat_map(|(_, field)| readable_texts(field))
                .collect()
        }
        _ => Vec::new(),
    }
}
