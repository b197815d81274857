//! Guardrails on what a model says.
//!
//! Whatever they may mask is withheld from the log. What they leave of it is logged once they have
//! seen it.

use std::mem;

use retinue_config::{Check, Stage};
use retinue_proto::{
    api::TextDone,
    mesh::{Reply, entry::Kind},
};
use serde_json::Value;

use super::{
    Halt, Machine,
    guardrails::{REMOVED, Subject, parsed},
    output,
    policy::Topic,
    screened_arguments::NO_ARGUMENTS,
};

/// The keys under which providers keep signatures and encrypted reasoning, in which a pattern can
/// match by chance.
const OPAQUE_KEYS: [&str; 5] = [
    "signature",
    "thought_signature",
    "encrypted_content",
    "data",
    "id",
];

impl Machine {
    /// Whether a guardrail may mask some of the next reply.
    pub(super) fn may_mask_reply(&self) -> bool {
        let reached = || {
            self.team
                .config
                .reachable(&self.log.turn.agent)
                .filter_map(|agent| agent.local())
        };
        self.policies().any(|policy| !policy.guardrails.is_empty())
            || (self.team.has_input_guardrails
                && reached().any(|agent| agent.policy.guards(Stage::Input)))
    }

    /// Moves out of a reply, before it is logged, all that guardrails have yet to see.
    pub(super) fn withhold(&mut self, reply: &mut Reply) {
        reply.withheld = !reply.text.is_empty() && self.guards(Stage::Output);
        if reply.withheld {
            self.unscreened
                .hold_reply_text(Some(mem::take(&mut reply.text)));
        }
        for call in &mut reply.calls {
            call.withheld = self.is_guarded(&call.name, &call.arguments);
            if call.withheld {
                self.unscreened.hold_arguments(
                    &call.id,
                    mem::replace(&mut call.arguments, NO_ARGUMENTS.to_owned()),
                );
            }
        }
        if self.is_masked_by_a_pattern(&reply.provider_json) {
            reply.provider_json.clear();
        } else if reply.withheld || reply.calls.iter().any(|call| call.withheld) {
            self.unscreened
                .hold_provider_json(mem::take(&mut reply.provider_json));
        }
    }

    /// Reasoning is signed, so it cannot be rewritten; it can only be left out.
    fn is_masked_by_a_pattern(&self, provider_json: &str) -> bool {
        if provider_json.is_empty() || !self.guards(Stage::Output) {
            return false;
        }
        let content = parsed(provider_json);
        let texts = readable_texts(&content);
        let mut guardrails = self.policies().flat_map(|policy| &policy.guardrails);
        guardrails.any(|guardrail| match &guardrail.check {
            Check::Pattern { regex, .. } => {
                guardrail.stages.contains(&Stage::Output)
                    && texts.iter().any(|text| regex.is_match(text))
            }
            _ => false,
        })
    }

    /// The reply's text as the model wrote it.
    pub(super) fn unscreened_text<'a>(&'a self, reply: &'a Reply) -> &'a str {
        self.unscreened.reply_text().unwrap_or(&reply.text)
    }

    pub(super) fn screen_output(&mut self) -> Result<(), Halt> {
        let turn = &self.log.turn;
        let reply = turn
            .step
            .as_ref()
            .and_then(|step| step.reply.as_ref())
            .or(turn.remote_answer.as_ref());
        let Some(reply) = reply.filter(|reply| reply.withheld) else {
            return Ok(());
        };
        let written = self.unscreened_text(reply);
        // Written out afresh, structured output has no escape to hide behind.
        let structured = self
            .output_schema()
            .and_then(|_| output::parse(written).ok());
        let text = structured.map_or_else(|| written.to_owned(), |value| value.to_string());
        let topic = Topic::of_step(turn.steps);
        let mut subject = Subject::new(Stage::Output, topic.clone(), text.as_str());
        if let Some(block) = self.screen(&mut subject)? {
            return Err(block.into());
        }
        if subject.value != text {
            self.unscreened.drop_provider_json();
        }
        self.record(Kind::OutputScreened(TextDone {
            text: subject.text(),
        }));
        self.unscreened.hold_reply_text(None);
        self.unscreened
            .forget_rulings(topic.part("guardrail.").key());
        Ok(())
    }

    /// A blocked summary ends nothing, since every later turn would need one and end the same way.
    pub(super) fn screen_summary(&mut self, topic: Topic, text: String) -> Result<String, Halt> {
        let mut subject = Subject::new(Stage::Output, topic, text).of_any_length();
        Ok(if self.screen(&mut subject)?.is_some() {
            REMOVED.to_owned()
        } else {
            subject.text()
        })
    }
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
