//! Putting a text, or a call's arguments, through guardrails.

use std::{
    sync::Arc,
    task::{Poll, ready},
};

use retinue_config::{Agent, Check, Condition, Function, Guardrail, Stage, fingerprint};
use retinue_model::{Answer, Code, Conclusion, Failure, FinishReason, clip};
use retinue_proto::api::{CheckGuardrailRequest, GuardrailStage};
use serde_json::{Value, json};

use crate::{
    ExtensionRequest,
    consult::{self, Key},
    context::Context,
    progress::Halt,
};

/// Stands in the conversation for a blocked message, so that no later turn shows it to a model.
pub(crate) const REMOVED: &str = "[This message was blocked by a guardrail.]";

const MAX_REASON_CHARS: usize = 1000;

/// What is being screened.
pub(crate) struct Subject {
    stage: Stage,
    key: Key,
    /// At the tool stage: all that the tool is known by.
    tool_names: Vec<String>,
    /// If it is the contents of a file.
    file_name: Option<String>,
    checks_length: bool,
    value: Value,
}

/// Why a subject does not pass.
#[derive(Debug)]
pub(crate) struct Block {
    pub failure: Failure,
    /// Whether an extension gave no answer, which says nothing about the subject itself.
    pub is_outage: bool,
}

/// What the guardrails left of a subject, unless they blocked it.
pub(crate) type Screened = Result<Value, Block>;

enum Finding {
    Passed,
    Blocked(String),
    Unanswered(String),
}

impl Subject {
    pub fn new(stage: Stage, key: Key, value: impl Into<Value>) -> Self {
        let key = key.withheld();
        Self {
            stage,
            key,
            tool_names: Vec::new(),
            file_name: None,
            checks_length: true,
            value: value.into(),
        }
    }

    /// For one of several versions of a text. The same version is asked about only once.
    pub fn version(stage: Stage, key: &Key, value: Value) -> Self {
        Self::new(stage, key.part(fingerprint([value.to_string()])), value)
    }

    pub fn of_tool(self, tool_names: Vec<String>) -> Self {
        Self { tool_names, ..self }
    }

    pub fn of_file(self, name: &str) -> Self {
        Self {
            file_name: Some(name.to_owned()),
            ..self.of_any_length()
        }
    }

    /// A limit on the length of messages or replies is not meant for a report, a summary or a note.
    pub fn of_any_length(self) -> Self {
        Self {
            checks_length: false,
            ..self
        }
    }

    /// Screens with the guardrails of every agent whose policy applies.
    pub fn screen(self, cx: &mut Context) -> Poll<Screened> {
        let agents = cx.policies().agents();
        self.screen_by(cx, &agents)
    }

    /// The same for a text whose block ends nothing. A notice then takes its place.
    pub fn screen_or_remove(self, cx: &mut Context) -> Poll<String> {
        self.screen(cx)
            .map(|screened| screened.map_or_else(|_| REMOVED.to_owned(), text_of))
    }

    /// Each guardrail sees what the one before it left.
    pub fn screen_by(mut self, cx: &mut Context, agents: &[Arc<Agent>]) -> Poll<Screened> {
        for agent in agents {
            let Some(local) = agent.local() else { continue };
            for (index, guardrail) in local.policy.guardrails.iter().enumerate() {
                if !guardrail.applies(self.stage, &self.tool_names) {
                    continue;
                }
                let key = self.key.part("guardrail").part(&agent.name).part(index);
                let block = match ready!(self.apply(cx, &guardrail.check, key)) {
                    Finding::Passed => continue,
                    Finding::Blocked(reason) => self.block(guardrail, &reason),
                    Finding::Unanswered(reason) => Block {
                        is_outage: true,
                        ..self.block(guardrail, &reason)
                    },
                };
                return Poll::Ready(Err(block));
            }
        }
        Poll::Ready(Ok(self.value))
    }

    fn block(&self, guardrail: &Guardrail, reason: &str) -> Block {
        let what = match (self.tool_names.first(), &self.file_name) {
            (Some(tool), _) => format!("call to `{tool}`"),
            (None, Some(name)) => format!("file `{name}`"),
            (None, None) => self.stage.word().to_owned(),
        };
        let reason = clip(
            guardrail.message.as_deref().unwrap_or(reason),
            MAX_REASON_CHARS,
        );
        let cause = format!("a guardrail blocked the {what}: {reason}");
        Block {
            failure: Code::GuardrailBlocked.because(cause),
            is_outage: false,
        }
    }

    fn apply(&mut self, cx: &mut Context, check: &Check, key: Key) -> Poll<Finding> {
        match check {
            Check::Length { .. } if !self.checks_length => {}
            Check::Length {
                max_chars,
                truncate,
            } => {
                for text in texts(&mut self.value) {
                    let Some((end, _)) = text.char_indices().nth(*max_chars) else {
                        continue;
                    };
                    if !truncate {
                        return blocked(format!("it is longer than {max_chars} characters"));
                    }
                    text.truncate(end);
                }
            }
            Check::Pattern {
                regex,
                replacement: Some(replacement),
            } => {
                let mut mask = |text: &str| regex.replace_all(text, replacement).into_owned();
                rewrite_words(&mut self.value, &mut mask);
            }
            Check::Pattern {
                regex,
                replacement: None,
            } => {
                if any_word(&self.value, &|text| regex.is_match(text)) {
                    return blocked("it matches a forbidden pattern");
                }
            }
            Check::BlockWhen(expression) => {
                let variables = json!({
                    "text": text_of(self.value.clone()),
                    "tool": self.tool_name(),
                    "args": if self.stage == Stage::Tool { self.value.clone() } else { json!({}) },
                    "agent": cx.agent_name(),
                });
                let condition = Condition::Cel(expression.clone());
                match ready!(consult::evaluate(cx, key, &condition, variables)).as_bool() {
                    Some(false) => {}
                    Some(true) => return blocked("it meets a forbidden condition"),
                    None => return blocked("its condition cannot be evaluated"),
                }
            }
            Check::Extension(function) => return self.ask(cx, function, key),
        }
        Poll::Ready(Finding::Passed)
    }

    fn ask(&mut self, cx: &mut Context, function: &Function, key: Key) -> Poll<Finding> {
        let stage = match self.stage {
            Stage::Input => GuardrailStage::Input,
            Stage::Output => GuardrailStage::Output,
            Stage::Tool => GuardrailStage::Tool,
        };
        let answer = ready!(consult::ask_extension(cx, key, function, |_| {
            ExtensionRequest::CheckGuardrail(CheckGuardrailRequest {
                stage: stage.into(),
                text: text_of(self.value.clone()),
                tool_name: self.tool_name().to_owned(),
                ..Default::default()
            })
        }));
        match answer {
            Answer::Refused(reason) => return blocked(reason),
            Answer::Failed(failure) => {
                let reason = format!("`{function}` failed: {}", failure.message);
                return Poll::Ready(Finding::Unanswered(reason));
            }
            Answer::Text(text) if self.value.is_string() => self.value = text.into(),
            Answer::Text(text) => match serde_json::from_str(&text) {
                Ok(value) => self.value = value,
                Err(_) => return blocked(format!("`{function}` gave arguments that are not JSON")),
            },
            _ => {}
        }
        Poll::Ready(Finding::Passed)
    }

    fn tool_name(&self) -> &str {
        self.tool_names.first().map_or("", String::as_str)
    }
}

impl From<Block> for Halt {
    fn from(block: Block) -> Self {
        Self::End(Conclusion::with_error(
            FinishReason::Guardrail,
            block.failure,
        ))
    }
}

fn blocked(reason: impl Into<String>) -> Poll<Finding> {
    Poll::Ready(Finding::Blocked(reason.into()))
}

/// JSON to screen: as parsed, or as the text that it is if that fails.
pub(crate) fn parsed(json: &str) -> Value {
    serde_json::from_str(json).unwrap_or_else(|_| json.into())
}

/// The reverse of [`parsed`].
pub(crate) fn text_of(value: Value) -> String {
    match value {
        Value::String(text) => text,
        value => value.to_string(),
    }
}

/// Every text in a value. Arguments are checked as parsed, so that no escape hides anything.
fn texts(value: &mut Value) -> Vec<&mut String> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter_mut().flat_map(texts).collect(),
        Value::Object(fields) => fields.values_mut().flat_map(texts).collect(),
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
        Value::Array(items) => {
            for item in items {
                rewrite_words(item, rewrite);
            }
        }
        Value::Object(fields) => {
            for (key, mut field) in std::mem::take(fields) {
                rewrite_words(&mut field, rewrite);
                fields.insert(rewrite(&key), field);
            }
        }
        Value::Null | Value::Bool(_) => {}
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn an_extension_that_fails_blocks_and_counts_as_an_outage() {
        let mut cx =
            context(json!({ "guardrails": [{ "on": ["output"], "extension": "code/f" }] }));
        let screen =
            |cx: &mut Context| Subject::new(Stage::Output, Key::of_step(1), "text").screen(cx);
        assert!(screen(&mut cx).is_pending());

        answer_the_one_consult(
            &mut cx,
            Answer::Failed(Code::ExtensionFailed.because("down")),
        );
        assert!(ready(screen(&mut cx)).unwrap_err().is_outage);
    }

    #[test]
    fn keys_and_numbers_are_rewritten_like_text() {
        let mut value = json!({ "4111": [4111, 7, "no 4111"] });
        rewrite_words(&mut value, &mut |text| text.replace("4111", "#"));
        assert_eq!(value, json!({ "#": ["#", 7, "no #"] }));
    }
}
