//! OpenAI Chat Completions, and the servers that call themselves compatible.

mod calls;
mod content;
mod request;

use std::borrow::Cow;

pub(crate) use request::body;
use retinue_agent::Completion;
use retinue_mesh::web;
use retinue_model::{FinishReason, Usage, clip};
use serde::Deserialize;
use serde_json::{Map, Value, value::RawValue};

use crate::{
    Fault, finish,
    wire::{Format, Received, Request, count, items, text},
};

#[derive(Default)]
pub(crate) struct Chat {
    content: content::Content,
    reasoning: String,
    /// Servers differ on the field that carries reasoning, and want it back in the same one.
    reasoning_field: &'static str,
    reasoning_details: Vec<Value>,
    calls: calls::CallAssembler,
    usage: Option<Usage>,
    cache_write_tokens: u64,
    finish_reason: Option<FinishReason>,
    has_choices: bool,
    complete: bool,
}

#[derive(Deserialize)]
struct Chunk<'a> {
    /// Unparsed, since not every server makes it a string.
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<Value>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    delta: Option<Delta>,
    message: Option<Delta>,
    #[serde(borrow)]
    finish_reason: Option<Cow<'a, str>>,
}

#[derive(Deserialize)]
struct Delta {
    content: Option<Value>,
    refusal: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    reasoning_details: Option<Vec<Value>>,
    tool_calls: Option<Vec<calls::Fragment>>,
}

impl Format for Chat {
    fn request(request: &Request<'_>) -> Result<web::Request, String> {
        request.post("chat/completions")
    }

    fn take(&mut self, data: &str, received: &mut Received) -> Result<bool, Fault> {
        if data.trim() == "[DONE]" {
            self.complete |= self.has_choices;
            return Ok(true);
        }
        let chunk: Chunk<'_> = serde_json::from_str(data).map_err(|error| {
            Fault::garbled(format!(
                "not a Chat Completions chunk: {}",
                clip(&error.to_string(), 200)
            ))
        })?;
        if let Some(error) = &chunk.error {
            return Err(Fault::in_stream(error));
        }
        if let Some(id) = chunk.id {
            received.identify(id.get().trim_matches('"'));
        }
        if let Some(usage) = chunk.usage {
            self.take_usage(&usage);
        }
        let Some(choice) = chunk.choices.into_iter().flatten().next() else {
            return Ok(false);
        };
        self.has_choices = true;
        self.complete |= choice.delta.is_none() && choice.message.is_some();
        if let Some(delta) = choice.delta.or(choice.message) {
            self.take_delta(delta, received);
        }
        if let Some(said) = choice.finish_reason.filter(|said| !said.is_empty()) {
            self.finish_reason = Some(finish::reason(&said, received)?);
            self.complete = true;
        }
        Ok(false)
    }

    fn is_complete(&self) -> bool {
        self.complete
    }

    fn into_completion(self, _: &Request<'_>) -> Completion {
        self.finish()
    }
}

impl Chat {
    fn finish(self) -> Completion {
        let mut attached = Map::new();
        if !self.reasoning_details.is_empty() {
            attached.insert(
                "reasoning_details".to_owned(),
                self.reasoning_details.into(),
            );
        } else if !self.reasoning.is_empty() {
            attached.insert(self.reasoning_field.to_owned(), self.reasoning.into());
        }
        let finish_reason = self.finish_reason.unwrap_or(FinishReason::Stop);
        Completion {
            text: self.content.into_text(finish_reason),
            calls: self.calls.finish(finish_reason),
            finish_reason,
            usage: self.usage,
            cache_write_tokens: self.cache_write_tokens,
            provider_json: json_unless_empty(attached),
            ..Completion::default()
        }
    }

    fn take_usage(&mut self, reported: &Value) {
        let input_tokens = count(&reported["prompt_tokens"]);
        let details = &reported["prompt_tokens_details"];
        let cached = [
            &details["cached_tokens"],
            &reported["num_cached_tokens"],
            &reported["prompt_cache_hit_tokens"],
        ];
        // Gemini and xAI count reasoning only in the total.
        let beyond_input = count(&reported["total_tokens"])
            .zip(input_tokens)
            .and_then(|(total, input)| total.checked_sub(input));
        let usage = Usage {
            input_tokens,
            output_tokens: count(&reported["completion_tokens"]).max(beyond_input),
            cached_tokens: cached.into_iter().find_map(count),
            reasoning_tokens: count(&reported["completion_tokens_details"]["reasoning_tokens"]),
            ..Usage::UNKNOWN
        };
        // No real request is empty: zeros are how some servers say that they do not count.
        if usage.input_tokens.max(usage.output_tokens) > Some(0) {
            self.usage = Some(usage);
            self.cache_write_tokens = count(&details["cache_write_tokens"]).unwrap_or(0);
        }
    }

    fn take_delta(&mut self, delta: Delta, received: &mut Received) {
        let fields = [
            ("reasoning_content", delta.reasoning_content),
            ("reasoning", delta.reasoning),
        ];
        if let Some((field, Some(piece))) = fields
            .into_iter()
            .find(|(_, piece)| piece.as_ref().is_some_and(|piece| !piece.is_empty()))
        {
            self.reasoning_field = field;
            received.reasoning(&mut self.reasoning, &piece);
        }
        for detail in delta.reasoning_details.into_iter().flatten() {
            self.take_reasoning_detail(detail, received);
        }
        match &delta.content {
            Some(Value::String(piece)) => self.content.take(piece, received),
            Some(Value::Array(parts)) => self.take_parts(parts, received),
            _ => {}
        }
        if let Some(piece) = &delta.refusal {
            self.content.take(piece, received);
        }
        for (position, fragment) in delta.tool_calls.into_iter().flatten().enumerate() {
            self.calls.take(fragment, position > 0, received);
        }
    }

    /// Mistral gives its reasoning as a part with parts of its own.
    fn take_parts(&mut self, parts: &[Value], received: &mut Received) {
        for part in parts {
            for thought in items(&part["thinking"]) {
                received.reasoning(&mut String::new(), text(&thought["text"]));
            }
            self.content.take(text(&part["text"]), received);
        }
    }

    /// OpenRouter streams each block in pieces, and wants it back whole.
    fn take_reasoning_detail(&mut self, detail: Value, received: &mut Received) {
        let continues = |open: &&mut Value| {
            open["type"] == detail["type"]
                && open["index"] == detail["index"]
                && detail["type"] != "reasoning.encrypted"
        };
        let Some(Value::Object(open)) = self.reasoning_details.last_mut().filter(continues) else {
            received.count(detail.to_string().len());
            return self.reasoning_details.push(detail);
        };
        for (key, value) in detail.as_object().into_iter().flatten() {
            match (open.get_mut(key), value) {
                (Some(Value::String(whole)), Value::String(piece))
                    if key == "text" || key == "summary" =>
                {
                    received.append(whole, piece)
                }
                (Some(held), _) if !held.is_null() && held != "" => {}
                _ => {
                    received.count(key.len() + value.to_string().len());
                    open.insert(key.clone(), value.clone());
                }
            }
        }
    }
}

fn json_unless_empty(fields: Map<String, Value>) -> String {
    if fields.is_empty() {
        String::new()
    } else {
        Value::Object(fields).to_string()
    }
}

#[cfg(test)]
mod tests;
