//! Whose policy binds a task, and how the loop asks questions outside itself.
//!
//! Each question has a key, and its answer goes in the log. So a question is answered once, however
//! often the loop passes it, and only one that was in flight at a crash is asked again.

use std::sync::Arc;

use retinue_config::{Agent, Condition, Function, Policy, fingerprint};
use retinue_proto::{
    api::EvaluateConditionRequest,
    mesh::{Ruling, entry::Kind, ruling::Answer},
};
use serde_json::Value;

use super::{Halt, Machine};
use crate::{Consult, Effect, Question, conversation::Call};

/// What a question is about, which gives it its key and says how long its answer holds.
#[derive(Clone, Debug)]
pub(super) struct Topic {
    key: String,
    lasting: bool,
    call_id: Option<String>,
    /// Whether the question or its answer may hold what a guardrail masks, so that the answer stays
    /// out of the log.
    unlogged: bool,
}

impl Topic {
    pub fn of_turn(key: String) -> Self {
        Self {
            key,
            lasting: true,
            call_id: None,
            unlogged: false,
        }
    }

    pub fn of_step(step: u32) -> Self {
        Self {
            key: format!("step{step}"),
            lasting: false,
            call_id: None,
            unlogged: false,
        }
    }

    pub fn of_call(call_id: &str, about: &str) -> Self {
        Self {
            key: format!("{call_id}.{about}"),
            lasting: false,
            call_id: Some(call_id.to_owned()),
            unlogged: false,
        }
    }

    /// A question about a call's arguments, which is asked again after a reviewer has edited them.
    pub fn of_arguments(call_id: &str, call: &Call, about: &str) -> Self {
        Self::of_call(call_id, &format!("{about}.{}", call.edits.len()))
    }

    pub fn unlogged(self) -> Self {
        Self {
            unlogged: true,
            ..self
        }
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    /// One of several questions on the same topic.
    pub fn part(&self, name: impl std::fmt::Display) -> Self {
        Self {
            key: format!("{}.{name}", self.key),
            ..self.clone()
        }
    }
}

impl Machine {
    /// The agents whose policy applies, outermost first: those above, the task's own, and a
    /// handoff's target.
    pub(super) fn overseers(&self) -> Vec<Arc<Agent>> {
        let mut overseers: Vec<Arc<Agent>> = Vec::new();
        for name in self
            .brief
            .overseers
            .iter()
            .chain([&self.brief.agent, &self.log.turn.agent])
        {
            let has_policy =
                |agent: &&Arc<Agent>| agent.local().is_some_and(|local| !local.policy.is_empty());
            let agent = self
                .team
                .member(name)
                .map(|member| &member.agent)
                .filter(has_policy);
            if overseers.iter().all(|known| known.name != *name) {
                overseers.extend(agent.cloned());
            }
        }
        overseers
    }

    /// Their policies, some perhaps twice.
    pub(super) fn policies(&self) -> impl Iterator<Item = &Policy> {
        let names = self
            .brief
            .overseers
            .iter()
            .chain([&self.brief.agent, &self.log.turn.agent]);
        names
            .filter_map(|name| self.team.local(name))
            .map(|agent| &agent.policy)
    }

    /// Whether every program that this task starts runs in a sandbox.
    pub(super) fn is_sandboxed(&self) -> bool {
        self.policies().any(|policy| policy.sandbox)
    }

    pub(super) fn ruling(&self, key: &str) -> Option<&Ruling> {
        self.log
            .turn
            .rulings
            .get(key)
            .or_else(|| self.unscreened.ruling(key))
    }

    pub(super) fn take_ruling(&mut self, ruling: Ruling) {
        let is_unlogged = self.unscreened.was_awaited(&ruling.key);
        if !self.calls_in_flight.remove(&ruling.key) {
            return;
        }
        if is_unlogged {
            self.unscreened.hold_ruling(ruling);
        } else {
            self.record_now(Kind::Ruled(ruling));
        }
    }

    /// The stored answer, or else the question goes out. `None` is a plain go-ahead.
    pub(super) fn consult(
        &mut self,
        Topic {
            key,
            lasting,
            call_id,
            unlogged,
        }: Topic,
        function: Option<&Function>,
        question: impl FnOnce(&Self) -> Question,
    ) -> Result<Option<Answer>, Halt> {
        if let Some(ruling) = self.ruling(&key) {
            return Ok(ruling.answer.clone());
        }
        if !self.draining && self.calls_in_flight.insert(key.clone()) {
            // Whatever an extension is told of has happened, and a crash will not undo it.
            self.must_commit |= self.has_unsaved_entries();
            if unlogged {
                self.unscreened.await_ruling(&key);
            }
            let consult = Consult {
                key,
                lasting,
                call_id,
                function: function.cloned(),
                question: question(self),
            };
            self.effects.push(Effect::Consult(Box::new(consult)));
        }
        Err(Halt::Wait)
    }

    /// A condition's value, or null if it cannot be evaluated. The caller then takes the safe side.
    pub(super) fn evaluate(
        &mut self,
        topic: Topic,
        condition: &Condition,
        variables: Value,
    ) -> Result<Value, Halt> {
        let variables = self.variables(variables);
        let answer = match condition {
            Condition::Cel(expression) if expression.is_quick(&variables) => {
                return Ok(expression
                    .evaluate(&variables, || false)
                    .unwrap_or(Value::Null));
            }
            Condition::Cel(expression) => {
                // The key covers all that the value depends on, so a changed condition is evaluated
                // afresh.
                let topic = topic
                    .part(expression.fingerprint())
                    .part(fingerprint([variables.to_string()]));
                self.consult(topic.unlogged(), None, |_| {
                    Question::Evaluate(expression.clone(), variables)
                })?
            }
            Condition::Extension(function) => self.consult(topic, Some(function), |_| {
                let variables_json = variables.to_string();
                Question::EvaluateCondition(EvaluateConditionRequest {
                    variables_json,
                    ..Default::default()
                })
            })?,
        };
        Ok(match answer {
            Some(Answer::Text(json)) => serde_json::from_str(&json).unwrap_or(Value::Null),
            _ => Value::Null,
        })
    }
}
