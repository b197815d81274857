//! Guardrails on what the user says, what the model says, and the arguments of calls.

use retinue_config::{Check, Condition, Guardrail, Stage};
use retinue_proto::{
    Code,
    api::{CheckGuardrailRequest, FinishReason, GuardrailStage, TextDone},
    mesh::{Conclusion, InputScreened, entry::Kind, ruling::Answer},
};
use serde_json::{Value, json};

use super::{Halt, Machine, calls::Checked, ending::because, output, policy::Topic};
use crate::{Offered, Question, arguments::Arguments, clip};

/// Stands in the conversation for a blocked message, so that no later turn shows it to a model.
const REMOVED: &str = "[This message was blocked by a guardrail.]";

/// What is being screened: a text, or a call's arguments with the names of its tool.
struct Subject<'a> {
    stage: Stage,
    topic: Topic,
    tool_names: &'a [String],
    value: Value,
}

impl Subject<'_> {
    fn output(topic: Topic, text: String) -> Self {
        Self { stage: Stage::Output, topic, tool_names: &[], value: text.into() }
    }

    fn text(&self) -> String {
        self.value.as_str().map_or_else(|| self.value.to_string(), str::to_owned)
    }
}

impl Machine {
    /// A handoff's target brings guardrails of its own, so this looks again whenever the agents change.
    pub(super) fn screen_input(&mut self) -> Result<(), Halt> {
        let turn = &self.log.turn;
        let has_new_rails = |agent: &&std::sync::Arc<retinue_config::Agent>| {
            !turn.screened_by.contains(&agent.name) && rails(agent).any(|rail| rail.applies(Stage::Input, &[]))
        };
        let agents: Vec<_> = self.overseers().iter().filter(has_new_rails).map(|agent| agent.name.clone()).collect();
        if agents.is_empty() && turn.withheld.is_none() {
            return Ok(());
        }
        let mut subject = Subject {
            stage: Stage::Input,
            topic: Topic::of_turn("input".to_owned()),
            tool_names: &[],
            value: turn.input.as_str().into(),
        };
        let (text, blocked, outcome) =
            match self.screen(&mut subject, |name, _| agents.iter().any(|agent| agent == name)) {
                Ok(()) => (Some(subject.text()).filter(|text| *text != self.log.turn.input), false, Ok(())),
                Err(Halt::Wait) => return Err(Halt::Wait),
                block => (Some(REMOVED.to_owned()), true, block),
            };
        self.record(Kind::InputScreened(InputScreened { text, blocked, agents }));
        outcome
    }

    pub(super) fn screens_output(&self) -> bool {
        self.policies().flat_map(|policy| &policy.guardrails).any(|rail| rail.applies(Stage::Output, &[]))
    }

    pub(super) fn screen_output(&mut self) -> Result<(), Halt> {
        let turn = &self.log.turn;
        let reply = turn.step.as_ref().and_then(|step| step.reply.as_ref()).or(turn.remote_answer.as_ref());
        let Some(reply) = reply.filter(|reply| reply.withheld) else { return Ok(()) };
        // Written out afresh, structured output has no escape to hide behind.
        let structured = self.output_schema().and_then(|_| output::parse(&reply.text).ok());
        let text = structured.map_or_else(|| reply.text.clone(), |value| value.to_string());
        let mut subject = Subject::output(Topic::of_step(turn.steps), text);
        self.screen(&mut subject, |_, _| true)?;
        self.record(Kind::OutputScreened(TextDone { text: subject.text() }));
        Ok(())
    }

    /// A limit on the length of replies is not meant for it. A block ends nothing, or every later turn would end so.
    pub(super) fn screen_summary(&mut self, topic: Topic, text: String) -> Result<String, Halt> {
        let mut subject = Subject::output(topic, text);
        match self.screen(&mut subject, |_, rail| !matches!(rail.check, Check::Length { .. })) {
            Err(Halt::End(_)) => Ok(REMOVED.to_owned()),
            outcome => outcome.map(|()| subject.text()),
        }
    }

    /// Returns whether the arguments were rewritten.
    pub(super) fn screen_arguments(&mut self, checked: &mut Checked<'_>, tool: &Offered) -> Result<bool, Halt> {
        if self.policies().all(|policy| policy.guardrails.is_empty()) {
            return Ok(false);
        }
        let names = tool.aliases();
        let mut subject = Subject {
            stage: Stage::Tool,
            topic: checked.topic("arguments"),
            tool_names: &names,
            value: checked.arguments.value.clone(),
        };
        self.screen(&mut subject, |_, _| true)?;
        let rewritten = subject.value != checked.arguments.value;
        if rewritten {
            checked.arguments = Arguments::check(tool, &subject.text())?;
        }
        Ok(rewritten)
    }

    /// Each guardrail that is chosen, by its agent's name or by itself, sees what the one before it left.
    fn screen(&mut self, subject: &mut Subject<'_>, chosen: impl Fn(&str, &Guardrail) -> bool) -> Result<(), Halt> {
        for agent in &self.overseers() {
            for (index, rail) in rails(agent).enumerate().filter(|(_, rail)| chosen(&agent.name, rail)) {
                let topic = subject.topic.part("guardrail").part(&agent.name).part(index);
                if rail.applies(subject.stage, subject.tool_names)
                    && let Some(reason) = self.apply_guardrail(rail, topic, subject)?
                {
                    let what = subject
                        .tool_names
                        .first()
                        .map_or_else(|| subject.stage.word().to_owned(), |tool| format!("call to `{tool}`"));
                    let cause = format!(
                        "a guardrail blocked the {what}: {}",
                        clip(rail.message.as_ref().unwrap_or(&reason), 1000)
                    );
                    let error = Some(Code::GuardrailBlocked.because(cause).into());
                    return Err(Halt::End(Conclusion { error, ..because(FinishReason::Guardrail) }));
                }
            }
        }
        Ok(())
    }

    /// Rewrites the subject in place, or returns why it is blocked.
    fn apply_guardrail(
        &mut self,
        rail: &Guardrail,
        topic: Topic,
        subject: &mut Subject<'_>,
    ) -> Result<Option<String>, Halt> {
        let tool_name = subject.tool_names.first().cloned().unwrap_or_default();
        Ok(match &rail.check {
            Check::Length { max_chars, truncate } => texts(&mut subject.value).into_iter().find_map(|text| {
                let (end, _) = text.char_indices().nth(*max_chars)?;
                text.truncate(end);
                (!truncate).then(|| format!("it is longer than {max_chars} characters"))
            }),
            Check::Pattern { regex, replacement } => {
                let mut matched = false;
                rewrite_words(&mut subject.value, &mut |text| {
                    matched |= regex.is_match(text);
                    replacement
                        .as_ref()
                        .map_or(text.into(), |replacement| regex.replace_all(text, replacement))
                        .into_owned()
                });
                (matched && replacement.is_none()).then(|| "it matches a forbidden pattern".to_owned())
            }
            Check::BlockWhen(expression) => {
                let args = if subject.stage == Stage::Tool { subject.value.clone() } else { json!({}) };
                let variables =
                    json!({ "text": subject.text(), "tool": tool_name, "args": args, "agent": self.log.turn.agent });
                match self.evaluate(topic, &Condition::Cel(expression.clone()), variables)?.as_bool() {
                    Some(blocks) => blocks.then(|| "it meets a forbidden condition".to_owned()),
                    None => Some("its condition cannot be evaluated".to_owned()),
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
                    Some(Answer::Refusal(reason)) => Some(reason),
                    Some(Answer::Failure(error)) => Some(format!("`{function}` failed: {}", error.message)),
                    Some(Answer::Text(text)) => {
                        let rewritten = if subject.stage == Stage::Tool {
                            serde_json::from_str(&text).ok()
                        } else {
                            Some(text.into())
                        };
                        rewritten
                            .map(|value| subject.value = value)
                            .is_none()
                            .then(|| format!("`{function}` gave arguments that are not JSON"))
                    }
                    _ => None,
                }
            }
        })
    }
}

fn rails(agent: &retinue_config::Agent) -> impl Iterator<Item = &Guardrail> {
    agent.local().into_iter().flat_map(|agent| &agent.policy.guardrails)
}

/// Every text in a value. Arguments are checked as parsed, so that no escape in their JSON hides anything.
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
            Some(rewrite(&digits)).filter(|text| *text != digits).into_iter().for_each(|text| *value = text.into());
        }
        Value::Array(items) => items.iter_mut().for_each(|item| rewrite_words(item, rewrite)),
        Value::Object(fields) => {
            for (key, mut field) in std::mem::take(fields) {
                rewrite_words(&mut field, rewrite);
                fields.insert(rewrite(&key), field);
            }
        }
        _ => {}
    }
}
