//! The `chat` span of a model call, after OpenTelemetry's GenAI conventions 1.41.
//!
//! It is a leaf and lives in one process, so it is exported from here. The spans above it come from the log.

use opentelemetry::{Array, Value, trace::Status};
use retinue_agent::{Item, Prompt};
use retinue_mesh::telemetry::{self, Tracing};
use retinue_proto::{
    Failure,
    mesh::{Reply, RunContext},
};
use serde_json::json;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

pub(crate) fn open(tracing: Option<&Tracing>, run: &RunContext, parent: u64, prompt: &Prompt) -> Span {
    let trace = run.trace.as_ref().filter(|trace| trace.sampled);
    let model = prompt.agent.local().and_then(|agent| agent.models.first());
    let (Some(tracing), Some(trace), Some(model)) = (tracing, trace, model) else { return Span::none() };
    let span = tracing::info_span!(
        target: telemetry::TARGET,
        "chat",
        otel.name = format!("chat {}", model.name),
        otel.kind = "client",
        gen_ai.operation.name = "chat",
        gen_ai.provider.name = model.provider.name,
        gen_ai.request.model = model.name,
        gen_ai.request.stream = true,
        gen_ai.conversation.id = Some(run.session_id.as_str()).filter(|id| !id.is_empty()),
    );
    span.set_parent(telemetry::under(trace, parent)).ok();
    if tracing.content {
        span.set_attribute("gen_ai.system_instructions", json!([text_part(&prompt.system)]).to_string());
        span.set_attribute(
            "gen_ai.input.messages",
            json!(prompt.items.iter().flat_map(|item| messages(item)).collect::<Vec<_>>()).to_string(),
        );
    }
    span
}

pub(crate) fn close(span: Span, tracing: Option<&Tracing>, outcome: &Result<Reply, Failure>) {
    let Some(tracing) = tracing.filter(|_| !span.is_none()) else { return };
    let reply = match outcome {
        Ok(reply) => reply,
        Err(failure) => {
            span.set_attribute("error.type", failure.code.name());
            return span.set_status(Status::error(failure.code.name()));
        }
    };
    let reason = if reply.calls.is_empty() { reply.finish_reason().word() } else { "tool_calls" };
    span.set_attribute("gen_ai.response.finish_reasons", Value::Array(Array::String(vec![reason.into()])));
    span.set_attribute("gen_ai.response.model", reply.model.split_once('/').map_or("", |(_, name)| name).to_owned());
    let usage = reply.usage.clone().unwrap_or_default();
    for (key, tokens) in [
        ("gen_ai.usage.input_tokens", usage.input_tokens),
        ("gen_ai.usage.output_tokens", usage.output_tokens),
        ("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens),
    ] {
        tokens.into_iter().for_each(|tokens| span.set_attribute(key, tokens as i64));
    }
    if tracing.content {
        let mut message = assistant(reply);
        message["finish_reason"] = reason.into();
        span.set_attribute("gen_ai.output.messages", json!([message]).to_string());
    }
}

fn text_part(text: &str) -> serde_json::Value {
    json!({ "type": "text", "content": text })
}

fn assistant(reply: &Reply) -> serde_json::Value {
    let text = Some(&reply.text).filter(|text| !text.is_empty()).map(|text| text_part(text));
    let calls = reply
        .calls
        .iter()
        .map(|call| json!({ "type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments }));
    json!({ "role": "assistant", "parts": text.into_iter().chain(calls).collect::<Vec<_>>() })
}

fn messages(item: &Item) -> Vec<serde_json::Value> {
    match item {
        Item::User(text, _) | Item::Note(text) => vec![json!({ "role": "user", "parts": [text_part(text)] })],
        Item::Step { reply, results } => {
            let results = reply.calls.iter().zip(results).map(|(call, result)| {
                json!({ "role": "tool", "parts": [{ "type": "tool_call_response", "id": call.id, "response": result.content }] })
            });
            std::iter::once(assistant(reply)).chain(results).collect()
        }
    }
}
