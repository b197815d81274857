//! The words by which a provider's error is known, where no status or field tells it.

use retinue_model::clip;
use serde_json::Value;

/// Words in lower case, of which any one is enough.
#[derive(Clone, Copy)]
pub(crate) struct Signs(pub &'static [&'static str]);

/// What an error says, in lower case.
#[derive(Clone, Debug, Default)]
pub(crate) struct Wording(String);

impl Wording {
    pub fn of(error: &Value) -> Self {
        let mut wording = Self::default();
        wording.add(error);
        wording
    }

    /// What an error quotes of the request or of the model's text could hold any sign.
    fn add(&mut self, part: &Value) {
        const QUOTES: [&str; 4] = ["failed_generation", "input", "body", "flagged_input"];
        match part {
            Value::String(text) => self.0 += &format!("{}\n", clip(text, 1000).to_lowercase()),
            Value::Array(items) => items.iter().for_each(|item| self.add(item)),
            Value::Object(fields) => {
                for (_, field) in fields
                    .iter()
                    .filter(|(key, _)| !QUOTES.contains(&key.as_str()))
                {
                    self.add(field);
                }
            }
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    pub fn has(&self, Signs(signs): Signs) -> bool {
        signs.iter().any(|sign| self.0.contains(sign))
    }
}

/// A 429 that no short wait will mend: OpenAI's quota, Anthropic's and xAI's limits on spending,
/// and daily quotas at Gemini and OpenRouter.
pub(super) const LASTING_LIMIT: Signs = Signs(&[
    "insufficient_quota",
    "spend limit",
    "spending limit",
    "extra usage is required",
    "perday",
    "per-day",
]);

pub(super) const RATE_LIMIT: Signs = Signs(&["rate_limit", "rate limit", "too_many_requests"]);

pub(super) const OUTAGE: Signs = Signs(&[
    "overloaded",
    "server_error",
    "api_error",
    "internal",
    "unavailable",
    "timeout",
    "timed out",
    "try again",
]);

pub(super) const OVERFLOW: Signs = Signs(&[
    "context_length_exceeded",
    "exceed_context_size",
    "prompt_too_long",
    "maximum context length",
    "max context length",
    "maximum prompt length",
    "model's context length",
    "exceeds the context window",
    "exceed context limit",
    "exceeds the maximum number of tokens",
    "input tokens exceed",
    "prompt is too long",
    "input is too long",
    "reduce the length of the messages",
]);

/// OpenAI says this in a 429, of a request that is above its limit for a whole minute.
pub(super) const TOO_LARGE: Signs = Signs(&["request too large", "request_too_large"]);

pub(super) const FILTER: Signs = Signs(&[
    "content_filter",
    "content_policy",
    "content policy",
    "content management policy",
    "policy_violation",
    "bio_policy",
    "cyber_policy",
    "invalid_prompt",
    "was flagged",
    "prohibited_content",
    "data_inspection_failed",
    "content exists risk",
]);

/// llama.cpp and Ollama refuse a picture or a PDF with a 500, and OpenRouter with a 404.
pub(super) const UNREADABLE_MEDIA: Signs = Signs(&[
    "image input",
    "failed to load image",
    "file input",
    "unsupported content",
]);

/// Groq gives a 400 when its model has written a call or an answer badly. Another try may do.
pub(super) const BAD_GENERATION: Signs = Signs(&[
    "tool_use_failed",
    "json_validate_failed",
    "output_parse_failed",
]);
