//! How the loop asks things of extensions and of the memory.
//!
//! Each consultation has a key, and its answer is stored under it. So it is answered once, however
//! often the loop passes it, and only one that was in flight at a crash is asked again.

use std::{
    fmt::Display,
    task::{Poll, ready},
};

use retinue_config::{Condition, Function, fingerprint};
use retinue_model::{Answer, CallId, EntryKind, Lifetime, Ruling};
use retinue_proto::api::EvaluateConditionRequest;
use serde_json::{Value, json};

use crate::{
    Consult, ConsultRequest, ExtensionRequest,
    context::Context,
    conversation::Call,
    outbox::AnswerPlace,
    waits::{self, Attempt},
};

/// Names a consultation, and says how long its answer holds and where it is stored.
#[derive(Clone, Debug)]
pub(crate) struct Key {
    text: String,
    lifetime: Lifetime,
    call_id: Option<CallId>,
    place: AnswerPlace,
}

impl Key {
    pub fn of_turn(name: impl Display) -> Self {
        let text = name.to_string();
        Self {
            text,
            lifetime: Lifetime::Turn,
            call_id: None,
            place: AnswerPlace::Log,
        }
    }

    pub fn of_step(step: u32) -> Self {
        Self {
            lifetime: Lifetime::Step,
            ..Self::of_turn(format_args!("step{step}"))
        }
    }

    pub fn of_call(call: &CallId, about: &str) -> Self {
        Self {
            text: format!("{call}.{about}"),
            lifetime: Lifetime::Step,
            call_id: Some(call.clone()),
            place: AnswerPlace::Log,
        }
    }

    /// About a call's arguments, so it is asked again after a reviewer has edited them.
    pub fn of_arguments(call: &Call, about: &str) -> Self {
        Self::of_call(&call.id, about).part(call.edits.len())
    }

    /// One of several on the same matter.
    pub fn part(&self, name: impl Display) -> Self {
        Self {
            text: format!("{}.{name}", self.text),
            call_id: self.call_id.clone(),
            ..*self
        }
    }

    /// The request or its answer may hold what a guardrail masks, so the answer is not logged.
    pub fn withheld(self) -> Self {
        Self {
            place: AnswerPlace::Withheld,
            ..self
        }
    }

    /// Its answer is not stored, so it is asked again after a crash.
    pub fn in_memory(self) -> Self {
        Self {
            place: AnswerPlace::Memory,
            ..self
        }
    }

    /// This answer, as if a consultation had given it.
    pub fn ruling(&self, answer: Answer) -> Ruling {
        Ruling {
            key: self.text.clone(),
            lifetime: self.lifetime,
            answer,
        }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}

/// The stored answer, or else the request goes out.
pub(crate) fn consult(
    cx: &mut Context,
    key: Key,
    request: impl FnOnce(&Context) -> ConsultRequest,
) -> Poll<Answer> {
    let logged = cx.log().turn.rulings.get(&key.text);
    if let Some(ruling) = logged.or_else(|| cx.withheld.ruling(&key.text)) {
        return Poll::Ready(ruling.answer.clone());
    }
    if !cx.outbox.is_draining() && !cx.outbox.has_consult(&key.text) {
        let request = request(cx);
        if let Some(dependency) = request.dependency()
            && !waits::may_try(cx, || dependency, || Attempt::Consult(key.text.clone()))
        {
            return Poll::Pending;
        }
        let Key {
            text,
            lifetime,
            call_id,
            place,
        } = key;
        cx.outbox.consult(
            Consult {
                key: text,
                lifetime,
                call_id,
                request,
            },
            place,
        );
    }
    Poll::Pending
}

/// The stored answer, or else the one that `work_out` gives, which is stored in its place.
pub(crate) fn settle_here(
    cx: &mut Context,
    key: Key,
    work_out: impl FnOnce(&Context) -> Answer,
) -> Answer {
    if let Some(ruling) = cx.log().turn.rulings.get(&key.text) {
        return ruling.answer.clone();
    }
    let answer = work_out(cx);
    cx.record(EntryKind::Ruled(key.ruling(answer.clone())));
    answer
}

pub(crate) fn ask_extension(
    cx: &mut Context,
    key: Key,
    function: &Function,
    request: impl FnOnce(&Context) -> ExtensionRequest,
) -> Poll<Answer> {
    consult(cx, key, |cx| {
        ConsultRequest::Extension(function.clone(), Box::new(request(cx)))
    })
}

pub(crate) fn take_ruling(cx: &mut Context, ruling: Ruling) {
    match cx.outbox.finish_consult(&ruling.key) {
        Some(AnswerPlace::Log) => cx.record_now(EntryKind::Ruled(ruling)),
        Some(AnswerPlace::Withheld) => cx.withheld.hold_ruling(ruling),
        Some(AnswerPlace::Memory) => cx.withheld.hold_in_memory(ruling),
        None => {}
    }
}

/// A condition's value, or null if it cannot be evaluated. The caller then takes the safe side.
pub(crate) fn evaluate(
    cx: &mut Context,
    key: Key,
    condition: &Condition,
    mut variables: Value,
) -> Poll<Value> {
    let caller = &cx.scope.run.caller;
    variables["principal"] = json!({
        "name": caller.principal.as_str(),
        "tenant": caller.tenant.as_str(),
        "roles": caller.roles,
    });
    variables["user"] = json!(cx.scope.run.user_label());
    variables["metadata"] = json!(cx.scope.run.metadata);

    let answer = match condition {
        Condition::Cel(expression) if expression.is_quick(&variables) => {
            return Poll::Ready(
                expression
                    .evaluate(&variables, || false)
                    .unwrap_or(Value::Null),
            );
        }
        Condition::Cel(expression) => {
            // The key covers all that the value depends on, so a changed one is evaluated afresh.
            let key = key
                .part(expression.fingerprint())
                .part(fingerprint([variables.to_string()]));
            consult(cx, key.withheld(), |_| {
                ConsultRequest::Evaluate(expression.clone(), variables)
            })
        }
        Condition::Extension(function) => ask_extension(cx, key, function, |_| {
            ExtensionRequest::EvaluateCondition(EvaluateConditionRequest {
                variables_json: variables.to_string(),
                ..Default::default()
            })
        }),
    };
    Poll::Ready(match ready!(answer) {
        Answer::Text(json) => serde_json::from_str(&json).unwrap_or(Value::Null),
        _ => Value::Null,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    fn ask(cx: &mut Context, key: &Key) -> Poll<Answer> {
        consult(cx, key.clone(), |cx| {
            let slot =
                crate::memory_slot(&cx.scope.run, "notes", retinue_config::MemoryScope::Tenant);
            ConsultRequest::Recall(slot.unwrap(), 1)
        })
    }

    #[test]
    fn a_request_goes_out_once_and_a_withheld_answer_stays_out_of_the_log() {
        let mut cx = context(json!({}));
        let key = Key::of_turn("notes").withheld();
        assert!(ask(&mut cx, &key).is_pending() && ask(&mut cx, &key).is_pending());

        let answer = Answer::Text("secret".to_owned());
        answer_the_one_consult(&mut cx, answer.clone());
        assert_eq!(ask(&mut cx, &key), Poll::Ready(answer));
        assert!(cx.log().turn.rulings.is_empty());
    }
}
