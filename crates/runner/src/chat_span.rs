//! The `chat` span of a model call, after OpenTelemetry's GenAI conventions 1.41.
//!
//! It is a leaf and lives in one process, so it is exported from here. The spans above it come from
//! the log.

use opentelemetry::{
    Array, KeyValue, Value,
    trace::{Span as _, SpanBuilder, SpanKind, Status},
};
use opentelemetry_sdk::trace::Span;
use retinue_agent::{Item, Prompt};
use retinue_mesh::telemetry::{self, Tracing};
use retinue_proto::{
    Failure,
    mesh::{Reply, RunContext},
};
use serde_json::json;

/// Boxed, so that a call which is not traced carries no room for one.
pub(crate) fn open(
    tracing: Option<&Tracing>,
    run: &RunContext,
    parent: u64,
    prompt: &Prompt,
) -> Option<Box<Span>> {
    let (tracing, trace) = (tracing?, run.trace.as_ref().filter(|trace| trace.sampled)?);
    let model = prompt.agent.local()?.models.first()?;
    let mut attributes = Vec::with_capacity(12);
    attributes.extend([
        KeyValue::new("gen_ai.operation.name", "chat"),
        KeyValue::new("gen_ai.provider.name", model.provider.name.clone()),
        KeyValue::new("gen_ai.request.model", model.name.clone()),
        KeyValue::new("gen_ai.request.stream", true),
    ]);
    if !run.session_id.is_empty() {
        attributes.push(KeyValue::new(
            "gen_ai.conversation.id",
            run.session_id.clone(),
        ));
    }
    if tracing.content {
        let input = json!(
            prompt
                .items
                .iter()
                .flat_map(|item| messages(item))
                .collect::<Vec<_>>()
        );
        attributes.push(KeyValue::new(
            "gen_ai.system_instructions",
            json!([text_part(&prompt.system)]).to_string(),
        ));
        attributes.push(KeyValue::new("gen_ai.input.messages", input.to_string()));
    }
    let span = SpanBuilder::from_name(format!("chat {}", model.name))
        .with_kind(SpanKind::Client)
        .with_attributes(attributes);
    Some(Box::new(span.start_with_context(
        &tracing.tracer,
        &telemetry::under(trace, parent),
    )))
}

pub(crate) fn close(
    span: Option<Box<Span>>,
    tracing: Option<&Tracing>,
    prompt: &Prompt,
    outcome: &Result<Reply, Failure>,
) {
    let (Some(mut span), Some(tracing)) = (span, tracing) else {
        return;
    };
    let mut set = |key: &'static str, value: Value| span.set_attribute(KeyValue::new(key, value));
    let reply = match outcome {
        Ok(reply) => reply,
        Err(failure) => {
            set("error.type", failure.code.name().into());
            return span.set_status(Status::error(failure.code.name()));
        }
    };
    let reason = if reply.calls.is_empty() {
        reply.finish_reason().word()
    } else {
        "tool_calls"
    };
    set(
        "gen_ai.response.finish_reasons",
        Value::Array(Array::String(vec![reason.into()])),
    );
    set(
        "gen_ai.response.model",
        reply
            .model
            .split_once('/')
            .map_or("", |(_, name)| name)
            .to_owned()
            .into(),
    );
    let usage = reply.usage.clone().unwrap_or_default();
    for (key, tokens) in [
        ("gen_ai.usage.input_tokens", usage.input_tokens),
        ("gen_ai.usage.output_tokens", usage.output_tokens),
        ("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens),
    ] {
        tokens
            .into_iter()
            .for_each(|tokens| set(key, (tokens as i64).into()));
    }
    if tracing.content && !prompt.may_be_masked {
        let mut message = assistant(reply);
        message["finish_reason"] = reason.into();
        set(
            "gen_ai.output.messages",
            json!([message]).to_string().into(),
        );
    }
}

fn text_part(text: &str) -> serde_json::Value {
    json!({ "type": "text", "content": text })
}

fn assistant(reply: &Reply) -> serde_json::Value {
    let text = Some(&reply.text)
        .filter(|text| !text.is_empty())
        .map(|text| text_part(text));
    let calls = reply
        .calls
        .iter()
        .map(|call| json!({ "type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments }));
    json!({ "role": "assistant", "parts": text.into_iter().chain(calls).collect::<Vec<_>>() })
}

fn messages(item: &Item) -> Vec<serde_json::Value> {
    match item {
        Item::User(text, _) | Item::Note(text) => {
            vec![json!({ "role": "user", "parts": [text_part(text)] })]
        }
        Item::Step { reply, results, .. } => {
            let results = reply.calls.iter().zip(results).map(|(call, result)| {
                json!({ "role": "tool", "parts": [{ "type": "tool_call_response", "id": call.id, "response": result.content }] })
            });
            std::iter::once(assistant(reply)).chain(results).collect()
        }
    }
}
