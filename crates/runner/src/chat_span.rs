//! The `chat` span of a model call, after OpenTelemetry's GenAI conventions 1.41.
//!
//! It lives in one process, so it is exported from there. The spans above it come from the log.

use opentelemetry::{
    Array, Value,
    trace::{Status, TraceContextExt},
};
use retinue_agent::{Completion, Item, Offered, Prompt};
use retinue_config::{Api, Model};
use retinue_mesh::{
    span,
    telemetry::{self, Detail, content},
};
use retinue_model::{Failure, RunContext, Usage};
use serde_json::json;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// For each of the input, the output and the tools, so that the whole span fits one request.
const MAX_LIST_BYTES: usize = 800_000;

pub(crate) struct ChatSpan {
    span: Span,
    detail: Detail,
    /// The one that answered, or else the first that was asked.
    model: Option<Model>,
}

impl ChatSpan {
    pub fn open(run: &RunContext, prompt: &Prompt, detail: Detail) -> Self {
        let Some(model) = prompt.agent.local().and_then(|agent| agent.models.first()) else {
            return Self {
                span: Span::none(),
                detail,
                model: None,
            };
        };
        let span = span!(
            "chat",
            otel.kind = "client",
            gen_ai.operation.name = "chat",
            gen_ai.request.stream = true,
        );
        let model = (!span.is_disabled()).then(|| model.clone());
        let chat = Self {
            span,
            detail,
            model,
        };
        if chat.span.is_disabled() {
            return chat;
        }
        for attribute in telemetry::attributes_of(run) {
            chat.span.set_attribute(attribute.key, attribute.value);
        }
        if detail == Detail::Content {
            chat.record_input(prompt);
        }
        chat
    }

    fn record_input(&self, prompt: &Prompt) {
        let span = &self.span;
        let instructions = json!([text_part(&prompt.system)]);
        span.set_attribute("gen_ai.system_instructions", instructions.to_string());

        let newest_first = prompt
            .items
            .iter()
            .rev()
            .flat_map(|item| messages(item).into_iter().rev());
        let mut input = as_many_as_fit(newest_first);
        input.reverse();
        span.set_attribute("gen_ai.input.messages", json_list(&input));

        if !prompt.tools.is_empty() {
            let tools = as_many_as_fit(prompt.tools.iter().map(|tool| definition(tool)));
            span.set_attribute("gen_ai.tool.definitions", json_list(&tools));
        }
    }

    pub fn span(&self) -> &Span {
        &self.span
    }

    pub fn close(mut self, prompt: &Prompt, outcome: Result<&Completion, &Failure>) {
        if self.span.is_disabled() {
            return;
        }
        match outcome {
            Ok(completion) => {
                let mut models = prompt
                    .agent
                    .local()
                    .into_iter()
                    .flat_map(|agent| &agent.models);
                if let Some(model) = models.find(|model| model.id == completion.model) {
                    self.model = Some(model.clone());
                }
                self.describe(prompt, completion);
            }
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

        if !completion.response_id.is_empty() {
            span.set_attribute("gen_ai.response.id", completion.response_id.clone());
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
            span.set_attribute(
                "gen_ai.output.messages",
                json_list(&as_many_as_fit([message])),
            );
        }
    }
}

/// Not before, since an attribute that is set twice is there twice.
impl Drop for ChatSpan {
    fn drop(&mut self) {
        let Some(model) = &self.model else { return };
        let span = &self.span;
        span.context()
            .span()
            .update_name(format!("chat {}", model.name));
        span.set_attribute("gen_ai.provider.name", model.provider.name.clone());
        span.set_attribute("gen_ai.request.model", model.name.clone());
        if let Api::Http(api) = &model.provider.api
            && let Some(host) = api.base_url.host_str()
            && let Some(port) = api.base_url.port_or_known_default()
        {
            span.set_attribute("server.address", host.to_owned());
            span.set_attribute("server.port", i64::from(port));
        }
    }
}

/// The first of them, as JSON.
fn as_many_as_fit(values: impl IntoIterator<Item = serde_json::Value>) -> Vec<String> {
    let mut fitting = Vec::new();
    let mut bytes = 0;
    for value in values {
        let json = value.to_string();
        bytes += json.len();
        if bytes > MAX_LIST_BYTES {
            break;
        }
        fitting.push(json);
    }
    fitting
}

fn json_list(items: &[String]) -> String {
    format!("[{}]", items.join(","))
}

fn definition(tool: &Offered) -> serde_json::Value {
    json!({
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.input.json(),
    })
}

fn messages(item: &Item) -> Vec<serde_json::Value> {
    let user = |text| vec![json!({ "role": "user", "parts": [text_part(text)] })];
    match item {
        Item::User(message) => user(message.text()),
        Item::Note(text) => user(text),
        Item::Step { reply, results, .. } => {
            let calls = reply.calls.iter();
            let calls = calls.map(|call| call_part(call.id.as_str(), &call.name, &call.arguments));
            let mut messages = vec![assistant(&reply.text, calls)];
            for (call, result) in reply.calls.iter().zip(results) {
                let part = json!({
                    "type": "tool_call_response",
                    "id": call.id.as_str(),
                    "response": content(result.content.text()),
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
    json!({ "type": "text", "content": content(text) })
}

fn call_part(id: &str, name: &str, arguments: &str) -> serde_json::Value {
    json!({ "type": "tool_call", "id": id, "name": name, "arguments": content(arguments) })
}
