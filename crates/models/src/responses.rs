//! OpenAI Responses, without state on the provider's side.

mod request;

pub(crate) use request::body;
use retinue_agent::{Completion, ProposedCall};
use retinue_mesh::web;
use retinue_model::{FinishReason, Usage};
use serde_json::{Map, Value};

use crate::{
    Fault, finish,
    layout::Assembly,
    wire::{Format, Received, Request, count, items, parse, text},
};

#[derive(Default)]
pub(crate) struct Responses {
    reply: Assembly,
    /// Whether the text must be one JSON value, so that commentary counts as reasoning.
    is_structured: bool,
    /// Whether the message that is arriving is such commentary.
    is_in_commentary: bool,
}

impl Format for Responses {
    fn for_reply_to(request: &Request<'_>) -> Self {
        Self {
            is_structured: request.prompt.output.is_some(),
            ..Self::default()
        }
    }

    fn request(request: &Request<'_>) -> Result<web::Request, String> {
        request.post("responses")
    }

    fn take(&mut self, data: &str, received: &mut Received) -> Result<bool, Fault> {
        if data.trim() == "[DONE]" {
            return Ok(true);
        }
        let mut event = parse(data)?;
        match text(&event["type"]) {
            "response.output_item.added" => {
                self.is_in_commentary = self.is_set_aside(&event["item"]);
            }
            "response.output_text.delta" if self.is_in_commentary => {
                received.reasoning(&mut String::new(), text(&event["delta"]))
            }
            "response.output_text.delta" | "response.refusal.delta" => {
                received.text(&mut self.reply.text, text(&event["delta"]))
            }
            "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" => {
                received.reasoning(&mut String::new(), text(&event["delta"]))
            }
            "response.output_item.done" => self.take_item(event["item"].take(), received),
            "response.completed" | "response.incomplete" | "response.failed" => {
                self.take_end(&event["response"], received)?
            }
            "error" => return Err(Fault::in_stream(&event)),
            "" if event["output"].is_array() => self.take_end(&event, received)?,
            "" if !event["error"].is_null() => return Err(Fault::in_stream(&event)),
            _ => {}
        }
        Ok(self.is_complete())
    }

    fn is_complete(&self) -> bool {
        self.reply.finish_reason.is_some()
    }

    fn into_completion(self, request: &Request<'_>) -> Completion {
        self.reply.into_completion(request)
    }
}

impl Responses {
    fn is_set_aside(&self, item: &Value) -> bool {
        self.is_structured && item["phase"] == "commentary"
    }

    /// Only a finished item is trusted: some servers number no deltas, and only it has the
    /// encrypted reasoning.
    fn take_item(&mut self, item: Value, received: &mut Received) {
        let keep = |keys: &[&str]| {
            keys.iter()
                .filter(|key| item[**key].is_string())
                .map(|key| ((*key).to_owned(), item[*key].clone()))
                .collect::<Map<_, _>>()
        };
        match text(&item["type"]) {
            "message" if self.is_set_aside(&item) && !self.reply.has_open_text() => {
                self.reply.add_opaque(item, received);
            }
            "message" => {
                if !self.reply.has_open_text() {
                    for part in items(&item["content"]) {
                        let said = [text(&part["text"]), text(&part["refusal"])].concat();
                        received.text(&mut self.reply.text, &said);
                    }
                }
                self.reply.end_text(keep(&["id", "phase"]), received);
            }
            "function_call" => {
                let provider_id = text(&item["call_id"]).to_owned();
                let name = text(&item["name"]).to_owned();
                let arguments = if item["arguments"].is_object() {
                    item["arguments"].to_string()
                } else {
                    text(&item["arguments"]).to_owned()
                };
                self.reply.add_call(
                    ProposedCall {
                        provider_id,
                        name,
                        arguments,
                        ..ProposedCall::default()
                    },
                    keep(&["id"]),
                    received,
                );
            }
            // Without its encrypted content it is only a pointer to something that the provider did
            // not store.
            "reasoning" if text(&item["encrypted_content"]).is_empty() => {}
            "" => {}
            _ => self.reply.add_opaque(item, received),
        }
    }

    fn take_end(&mut self, response: &Value, received: &mut Received) -> Result<(), Fault> {
        if response["status"] == "failed" || !response["error"].is_null() {
            return Err(Fault::in_stream(&response["error"]));
        }
        received.identify(text(&response["id"]));
        if self.reply.is_empty() {
            for item in items(&response["output"]) {
                self.take_item(item.clone(), received);
            }
        }
        let usage = &response["usage"];
        self.reply.usage = usage.is_object().then(|| Usage {
            input_tokens: count(&usage["input_tokens"]),
            output_tokens: count(&usage["output_tokens"]),
            cached_tokens: count(&usage["input_tokens_details"]["cached_tokens"]),
            reasoning_tokens: count(&usage["output_tokens_details"]["reasoning_tokens"]),
            ..Usage::UNKNOWN
        });
        self.reply.cache_write_tokens =
            count(&usage["input_tokens_details"]["cache_write_tokens"]).unwrap_or(0);
        let reason = match (
            text(&response["incomplete_details"]["reason"]),
            text(&response["status"]),
        ) {
            ("", "") => FinishReason::Stop,
            ("", "incomplete") => FinishReason::Length,
            ("", said) | (said, _) => finish::reason(said, received)?,
        };
        self.reply.finish_reason = Some(reason);
        Ok(())
    }
}
