//! Anthropic Messages.

mod messages;
mod request;

pub(crate) use request::body;
use retinue_agent::{Completion, ProposedCall};
use retinue_mesh::web;
use retinue_model::Usage;
use serde_json::{Map, Value, json};

use crate::{
    Fault, finish,
    layout::Assembly,
    wire::{Format, Received, Request, count, items, parse, text},
};

/// The last version that takes `temperature`; a provider's `headers` can name another.
const VERSION: &str = "2023-06-01";

#[derive(Default)]
pub(crate) struct Messages {
    reply: Assembly,
    /// The block that is arriving, and its input so far as JSON text.
    open: Option<(Value, String)>,
    /// Counts are running totals, and each event repeats only some of them.
    counts: Map<String, Value>,
}

impl Format for Messages {
    fn request(request: &Request<'_>) -> Result<web::Request, String> {
        // Anthropic's own SDKs take a base URL without the version, so people write it both ways.
        let path = if request
            .api
            .base_url
            .path()
            .trim_end_matches('/')
            .ends_with("/v1")
        {
            "messages"
        } else {
            "v1/messages"
        };
        let post = request.post(path)?;
        Ok(post.header("anthropic-version", VERSION))
    }

    fn take(&mut self, data: &str, received: &mut Received) -> Result<bool, Fault> {
        let mut event = parse(data)?;
        match text(&event["type"]) {
            "message_start" => {
                received.identify(text(&event["message"]["id"]));
                self.take_counts(&event["message"]["usage"]);
            }
            "content_block_start" => self.start_block(event["content_block"].take(), received),
            "content_block_delta" => self.extend_block(&event["delta"], received),
            "content_block_stop" => self.end_block(received),
            "message_delta" => self.take_end(&event["delta"], &event["usage"], received)?,
            "message_stop" => return Ok(true),
            "message" => {
                received.identify(text(&event["id"]));
                for block in items(&event["content"]) {
                    self.start_block(block.clone(), received);
                }
                self.take_end(&event, &event["usage"], received)?;
            }
            _ if !event["error"].is_null() => return Err(Fault::in_stream(&event["error"])),
            _ => {}
        }
        Ok(false)
    }

    fn is_complete(&self) -> bool {
        self.reply.finish_reason.is_some()
    }

    fn into_completion(mut self, request: &Request<'_>) -> Completion {
        let counts = Value::Object(self.counts);
        let read = count(&counts["cache_read_input_tokens"]);
        let written = count(&counts["cache_creation_input_tokens"]);
        self.reply.usage = count(&counts["input_tokens"]).map(|uncached| Usage {
            input_tokens: Some(
                uncached
                    .saturating_add(read.unwrap_or(0))
                    .saturating_add(written.unwrap_or(0)),
            ),
            output_tokens: count(&counts["output_tokens"]),
            cached_tokens: read,
            reasoning_tokens: count(&counts["output_tokens_details"]["thinking_tokens"]),
            ..Usage::UNKNOWN
        });
        self.reply.cache_write_tokens = written.unwrap_or(0);
        self.reply.into_completion(request)
    }
}

impl Messages {
    fn take_counts(&mut self, usage: &Value) {
        for key in [
            "input_tokens",
            "output_tokens",
            "cache_read_input_tokens",
            "cache_creation_input_tokens",
            "output_tokens_details",
        ] {
            self.counts.extend(
                usage
                    .get(key)
                    .filter(|count| !count.is_null())
                    .map(|count| (key.to_owned(), count.clone())),
            );
        }
    }

    /// Blocks come one after another, though some servers stop them all at the end.
    fn start_block(&mut self, block: Value, received: &mut Received) {
        self.end_block(received);
        if block["type"] == "text" {
            received.text(&mut self.reply.text, text(&block["text"]));
        }
        self.open = block.is_object().then(|| (block, String::new()));
    }

    fn extend_block(&mut self, delta: &Value, received: &mut Received) {
        let Some((block, input)) = &mut self.open else {
            return;
        };
        match text(&delta["type"]) {
            "text_delta" => received.text(&mut self.reply.text, text(&delta["text"])),
            "thinking_delta" => match &mut block["thinking"] {
                Value::String(whole) => received.reasoning(whole, text(&delta["thinking"])),
                absent => *absent = delta["thinking"].clone(),
            },
            "signature_delta" => block["signature"] = delta["signature"].clone(),
            "input_json_delta" => received.append(input, text(&delta["partial_json"])),
            "citations_delta" => {
                received.count(delta.to_string().len());
                match &mut block["citations"] {
                    Value::Array(citations) => citations.push(delta["citation"].clone()),
                    absent => *absent = json!([delta["citation"]]),
                }
            }
            _ => {}
        }
    }

    fn end_block(&mut self, received: &mut Received) {
        let Some((mut block, mut input)) = self.open.take() else {
            return;
        };
        match text(&block["type"]) {
            "text" => {
                let citations = Some(block["citations"].take())
                    .filter(|citations| !items(citations).is_empty());
                self.reply.end_text(
                    citations
                        .map(|citations| ("citations".to_owned(), citations))
                        .into_iter()
                        .collect(),
                    received,
                );
            }
            "tool_use" => {
                if input.is_empty()
                    && block["input"]
                        .as_object()
                        .is_some_and(|whole| !whole.is_empty())
                {
                    input = block["input"].to_string();
                }
                let provider_id = text(&block["id"]).to_owned();
                let name = text(&block["name"]).to_owned();
                self.reply.add_call(
                    ProposedCall {
                        provider_id,
                        name,
                        arguments: input,
                        ..ProposedCall::default()
                    },
                    Map::new(),
                    received,
                );
            }
            // Cut off before its signature, it could never be sent back.
            "thinking" if text(&block["signature"]).is_empty() => {}
            _ => {
                if let Ok(whole) = serde_json::from_str(&input) {
                    block["input"] = whole;
                }
                self.reply.add_opaque(block, received);
            }
        }
    }

    fn take_end(
        &mut self,
        end: &Value,
        usage: &Value,
        received: &mut Received,
    ) -> Result<(), Fault> {
        self.take_counts(usage);
        let reason = match text(&end["stop_reason"]) {
            "" => return Ok(()),
            said => finish::reason(said, received)?,
        };
        self.end_block(received);
        self.reply.finish_reason = Some(reason);
        self.reply.unfinished = end["stop_reason"] == "pause_turn";
        Ok(())
    }
}
