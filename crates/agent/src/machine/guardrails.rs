//! Putting a text, or a call's arguments, through guardrails.

use std::sync::Arc;

use retinue_config::{Agent, Check, Condition, Guardrail, Stage, fingerprint};
use retinue_proto::{
    Code, Failure,
    api::{CheckGuardrailRequest, FinishReason, GuardrailStage},
    mesh::{Conclusion, ruling::Answer},
};
use serde_json::{Value, json};

use super::{Halt, Machine, ending::because, policy::Topic};
use crate::{Question, clip};

/// Stands in the conversation for a blocked message, so that no later turn shows it to a model.
pub(super) const REMOVED: &str = "[This message was blocked by a guardrail.]";

/// What is being screened. Guardrails rewrite it in place.
pub(super) struct Subject {
    stage: Stage,
    topic: Topic,
    /// At the tool stage: all that the tool is known by.
    tool_names: Vec<String>,
    checks_length: bool,
    pub value: Value,
}

/// Why a subject does not pass.
pub(super) struct Block {
    pub failure: Failure,
    /// Whether an extension gave no answer, which says nothing about the subject itself.
    pub is_outage: bool,
}

impl Subject {
    pub fn new(stage: Stage, topic: Topic, value: impl Into<Value>) -> Self {
        Self {
            stage,
            topic: topic.unlogged(),
            tool_names: Vec::new(),
            checks_length: true,
            value: value.into(),
        }
    }

    /// For one of several versions of a text. The same version is asked about only once.
    pub fn version(stage: Stage, topic: &Topic, value: Value) -> Self {
        Self::new(stage, topic.part(fingerprint([value.to_string()])), value)
    }

    pub fn of_tool(self, tool_names: Vec<String>) -> Self {
        Self { tool_names, ..self }
    }

    /// A limit on the length of messages or replies is not meant for a report, a summary or a note.
    pub fn of_any_length(self) -> Self {
        Self {
            checks_length: false,
            ..self
        }
    }

    pub fn text(&self) -> String {
        self.value
            .as_str()
            .map_or_else(|| self.value.to_string(), str::to_owned)
    }
}

impl From<Block> for Halt {
    fn from(block: Block) -> Self {
        Self::End(Conclusion {
            error: Some(block.failure.into()),
            ..because(FinishReason::Guardrail)
        })
    }
}

/// Arguments to screen: as parsed, or as the text that they are if that fails.
pub(super) fn parsed(arguments: &str) -> Value {
    serde_json::from_str(arguments).unwrap_or_else(|_| arguments.into())
}

impl Machine {
    /// Whether any agent whose policy applies has a guardrail on this stage.
    pub(super) fn guards(&self, stage: Stage) -> bool {
        self.policies().any(|policy| policy.guards(stage))
    }

    /// Screens with the guardrails of every agent whose policy applies.
    pub(super) fn screen(&mut self, subject: &mut Subject) -> Result<Option<Block>, Halt> {
        self.screen_by(&self.overseers(), subject)
    }

    /// Each guardrail sees what the one before it left.
    pub(super) fn screen_by(
        &mut self,
        agents: &[Arc<Agent>],
        subject: &mut Subject,
    ) -> Result<Option<Block>, Halt> {
        for agent in agents {
            let guardrails = agent
                .local()
                .map_or(&[][..], |agent| &agent.policy.guardrails);
            for (index, guardrail) in guardrails.iter().enumerate() {
                if !guardrail.applies(subject.stage, &subject.tool_names) {
                    continue;
                }
                let topic = subject
                    .topic
                    .part("guardrail")
                    .part(&agent.name)
                    .part(index);
                let (reason, is_outage) = match self.apply_guardrail(guardrail, topic, subject)? {
                    Finding::Passed => continue,
                    Finding::Blocked(reason) => (reason, false),
                    Finding::Unanswered(reason) => (reason, true),
                };
                let what = match subject.tool_names.first() {
                    Some(tool) => format!("call to `{tool}`"),
                    None => subject.stage.word().to_owned(),
                };
                let reason = clip(guardrail.message.as_ref().unwrap_or(&reason), 1000);
                let failure = Code::GuardrailBlocked
                    .because(format!("a guardrail blocked the {what}: {reason}"));
                return Ok(Some(Block { failure, is_outage }));
            }
        }
        Ok(None)
    }

    fn apply_guardrail(
        &mut self,
        guardrail: &Guardrail,
        topic: Topic,
        subject: &mut Subject,
    ) -> Result<Finding, Halt> {
        let tool_name = subject
            .tool_names
            .first()
            .map_or(String::new(), String::clone);
        match &guardrail.check {
            Check::Length { .. } if !subject.checks_length => {}
            Check::Length {
                max_chars,
                truncate,
            } => {
                for text in texts(&mut subject.value) {
                    match text.char_indices().nth(*max_chars) {
                        Some((end, _)) if *truncate => text.truncate(end),
                        Some(_) => {
                            return Ok(Finding::Blocked(format!(
                                "it is longer than {max_chars} characters"
                            )));
                        }
                        None => {}
                    }
                }
            }
            Check::Pattern {
                regex,
                replacement: Some(replacement),
            } => {
                rewrite_words(&mut subject.value, &mut |text| {
                    regex.replace_all(text, replacement).into_owned()
                });
            }
            Check::Pattern {
                regex,
                replacement: None,
            } => {
                if any_word(&subject.value, &|text| regex.is_match(text)) {
                    return Ok(Finding::Blocked(
                        "it matches a forbidden pattern".to_owned(),
                    ));
                }
            }
            Check::BlockWhen(expression) => {
                let args = if subject.stage == Stage::Tool {
                    subject.value.clone()
                } else {
                    json!({})
                };
                let variables = json!({ "text": subject.text(), "tool": tool_name, "args": args, "agent": self.log.turn.agent });
                match self
                    .evaluate(topic, &Condition::Cel(expression.clone()), variables)?
                    .as_bool()
                {
                    Some(false) => {}
                    Some(true) => {
                        return Ok(Finding::Blocked(
                            "it meets a forbidden condition".to_owned(),
                        ));
                    }
                    None => {
                        return Ok(Finding::Blocked(
                            "its condition cannot be evaluated".to_owned(),
                        ));
                    }
                }
            }
            Check::Extension(function) => {
                let stage = match subject.stage {
                    Stage::Input => GuardrailStage::Input,
                    Stage::Output => GuardrailStage::Output,
                    Stage::Tool => GuardrailStage::Tool,
                };
                let request = |_: &Self| {
                    Question::CheckGuardrail(CheckGuardrailRequest {
                        stage: stage.into(),
                        text: subject.text(),
                        tool_name,
                        ..Default::default()
                    })
                };
                match self.consult(topic, Some(function), request)? {
                    Some(Answer::Refusal(reason)) => return Ok(Finding::Blocked(reason)),
                    Some(Answer::Failure(error)) => {
                        return Ok(Finding::Unanswered(format!(
                            "`{function}` failed: {}",
                            error.message
                        )));
                    }
                    Some(Answer::Text(text)) if subject.value.is_string() => {
                        subject.value = text.into()
                    }
                    Some(Answer::Text(text)) => match serde_json::from_str(&text) {
                        Ok(value) => subject.value = value,
                        Err(_) => {
                            return Ok(Finding::Blocked(format!(
                                "`{function}` gave arguments that are not JSON"
                            )));
                        }
                    },
                    _ => {}
                }
            }
        }
        Ok(Finding::Passed)
    }
}

enum Finding {
    Passed,
    Blocked(String),
    Unanswered(String),
}

/// Every text in a value. Arguments are checked as parsed, so that no escape in their JSON hides
/// anything.
fn texts(value: &mut Value) -> Vec<&mut String> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter_mut().flat_map(texts).collect(),
        Value::Object(keys) => keys.values_mut().flat_map(texts).collect(),
        _ => Vec::new(),
    }
}

/// The same, and keys and numbers too: a card number is one whichever way it is written.
fn rewrite_words(value: &mut Value, rewrite: &mut impl FnMut(&str) -> String) {
    match value {
        Value::String(text) => *text = rewrite(text),
        Value::Number(number) => {
            let digits = number.to_string();
            let rewritten = rewrite(&digits);
            if rewritten != digits {
                *value = rewritten.into();
            }
        }
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| rewrite_words(item, rewrite)),
        Value::Object(fields) => {
            for (key, mut field) in std::mem::take(fields) {
                rewrite_words(&mut field, rewrite);
                fields.insert(rewrite(&key), field);
            }
        }
        _ => {}
    }
}

/// Whether any of those words matches.
fn any_word(value: &Value, matches: &impl Fn(&str) -> bool) -> bool {
    match value {
        Value::String(text) => matches(text),
        Value::Number(number) => matches(&number.to_string()),
        Value::Array(items) => items.iter().any(|item| any_word(item, matches)),
        Value::Object(fields) => fields
            .iter()
            .any(|(key, field)| matches(key) || any_word(field, matches)),
        Value::Null | Value::Bool(_) => false,
    }
}
