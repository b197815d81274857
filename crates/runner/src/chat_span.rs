//! The `chat` span of a model call, after OpenTelemetry's GenAI conventions 1.41.
//!
//! It lives in one process, so it is exported from there. The spans above it come from the log.

use opentelemetry::{Array, Value, trace::Status};
use retinue_agent::{Completion, Item, Prompt};
use retinue_mesh::{span, telemetry::Detail};
use retinue_model::{Failure, RunContext, Usage};
use serde_json::json;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

pub(crate) struct ChatSpan {
    span: Span,
    detail: Detail,
}

impl ChatSpan {
    pub fn open(run: &RunContext, prompt: &Prompt, detail: Detail) -> Self {
        let Some(model) = prompt.agent.local().and_then(|agent| agent.models.first()) else {
            return Self {
                span: Span::none(),
                detail,
            };
        };
        let span = span!(
            "chat",
            otel.name = format!("chat {}", model.name),
            otel.kind = "client",
            gen_ai.operation.name = "chat",
            gen_ai.provider.name = model.provider.name,
            gen_ai.request.model = model.name,
            gen_ai.request.stream = true,
            gen_ai.conversation.id = run.session.as_ref().map(|session| session.id.as_str()),
            user.id = run.user.as_ref().map(|user| user.as_str()),
        );
        if detail == Detail::Content && !span.is_disabled() {
            let instructions = json!([text_part(&prompt.system)]);
            span.set_attribute("gen_ai.system_instructions", instructions.to_string());
            let input: Vec<_> = prompt
                .items
                .iter()
                .flat_map(|item| messages(item))
                .collect();
            span.set_attribute("gen_ai.input.messages", json!(input).to_string());
        }
        Self { span, detail }
    }

    pub fn span(&self) -> &Span {
        &self.span
    }

    pub fn close(self, prompt: &Prompt, outcome: Result<&Completion, &Failure>) {
        if self.span.is_disabled() {
            return;
        }
        match outcome {
            Ok(completion) => self.describe(prompt, completion),
            Err(failure) => {
                self.span.set_attribute("error.type", failure.code.name());
                self.span.set_status(Status::error(failure.code.name()));
            }
        }
    }

    fn describe(&self, prompt: &Prompt, completion: &Completion) {
        let span = &self.span;
        let reason = if completion.calls.is_empty() {
            completion.finish_reason.word()
        } else {
            "tool_calls"
        };
        let reasons = Value::Array(Array::String(vec![reason.into()]));
        span.set_attribute("gen_ai.response.finish_reasons", reasons);
        if let Some((_, name)) = completion.model.split_once('/') {
            span.set_attribute("gen_ai.response.model", name.to_owned());
        }

        let usage = completion.usage.unwrap_or(Usage::UNKNOWN);
        for (key, tokens) in [
            ("gen_ai.usage.input_tokens", usage.input_tokens),
            ("gen_ai.usage.output_tokens", usage.output_tokens),
            ("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens),
        ] {
            if let Some(tokens) = tokens {
                span.set_attribute(key, tokens as i64);
            }
        }

        if self.detail == Detail::Content && !prompt.may_be_masked {
            let calls = completion.calls.iter();
            let calls = calls.map(|call| call_part(&call.provider_id, &call.name, &call.arguments));
            let mut message = assistant(&completion.text, calls);
            message["finish_reason"] = reason.into();
            span.set_attribute("gen_ai.output.messages", json!([message]).to_string());
        }
    }
}

fn messages(item: &Item) -> Vec<serde_json::Value> {
    let user = |text| vec![json!({ "role": "user", "parts": [text_part(text)] })];
    match item {
        Item::User(content) => user(content.text()),
        Item::Note(text) => user(text),
        Item::Step { reply, results, .. } => {
            let calls = reply.calls.iter();
            let calls = calls.map(|call| call_part(call.id.as_str(), &call.name, &call.arguments));
            let mut messages = vec![assistant(&reply.text, calls)];
            for (call, result) in reply.calls.iter().zip(results) {
                let part = json!({
                    "type": "tool_call_response",
                    "id": call.id.as_str(),
                    "response": result.content.text(),
                });
                messages.push(json!({ "role": "tool", "parts": [part] }));
            }
            messages
        }
    }
}

fn assistant(text: &str, calls: impl Iterator<Item = serde_json::Value>) -> serde_json::Value {
    let mut parts = Vec::new();
    if !text.is_empty() {
        parts.push(text_part(text));
    }
    parts.extend(calls);
    json!({ "role": "assistant", "parts": parts })
}

fn text_part(text: &str) -> serde_json::Value {
    json!({ "type": "text", "content": text })
}

fn call_part(id: &str, name: &str, arguments: &str) -> serde_json::Value {
    json!({ "type": "tool_call", "id": id, "name": name, "arguments": arguments })
}
