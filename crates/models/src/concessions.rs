//! Going on without an optional part of a request that a provider has refused.
//!
//! Which model takes what changes too often for a table, so the refusal itself is asked.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use retinue_agent::Ground;
use retinue_mesh::lock;
use tokio::time::Instant;

use crate::{
    fault::{Fault, Signs},
    wire::Request,
};

/// After this a model is offered everything again, since it or the account may have changed.
const REMEMBERED_FOR: Duration = Duration::from_hours(1);

/// One change to a request that leaves the conversation as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Concession {
    /// Calls that came without `reasoning_content` get an empty one.
    EmptyReasoningContent,
    NoReplayedReasoning,
    NoCacheHints,
    NoToolChoice,
    NoTemperature,
    NoReasoningSummary,
    NoReasoning,
    NoOutputSchema,
    NoStreamOptions,
    OtherNameForOutputCap,
    NoOutputCap,
}

/// What a refusal is about.
#[derive(PartialEq)]
enum Subject {
    Settings,
    Messages,
}

/// The smaller change comes first, where a refusal could mean two.
const REMEDIES: [(Concession, Subject, Signs); 11] = {
    use Concession::*;
    use Subject::*;
    [
        (
            EmptyReasoningContent,
            Messages,
            Signs(&["reasoning_content"]),
        ),
        (
            NoReplayedReasoning,
            Messages,
            Signs(&["reasoning_content", "'reasoning'", "reasoning_details"]),
        ),
        (
            NoCacheHints,
            Messages,
            Signs(&["cache_control", "prompt_cache_key"]),
        ),
        (
            NoToolChoice,
            Settings,
            Signs(&["tool_choice", "tool choice"]),
        ),
        (NoTemperature, Settings, Signs(&["temperature"])),
        (NoReasoningSummary, Settings, Signs(&["summar", "display"])),
        (
            NoReasoning,
            Settings,
            Signs(&["reasoning", "thinking", "effort", "encrypted content"]),
        ),
        (
            NoOutputSchema,
            Settings,
            Signs(&["schema", "response_format", ".format", "grammar"]),
        ),
        (
            NoStreamOptions,
            Settings,
            Signs(&["stream_options", "include_usage"]),
        ),
        (
            OtherNameForOutputCap,
            Settings,
            Signs(&["max_completion_tokens"]),
        ),
        (
            NoOutputCap,
            Settings,
            Signs(&["max_tokens", "max_completion_tokens", "max_output_tokens"]),
        ),
    ]
};

/// A refusal of one message may speak of thinking, and is no reason to stop all thinking.
const POINTS_AT_A_MESSAGE: Signs =
    Signs(&["messages.", "messages[", "input[", "item ", "signature"]);

impl Concession {
    /// What the next request does differently.
    pub fn words(self) -> &'static str {
        match self {
            Self::EmptyReasoningContent => "with an empty `reasoning_content` on earlier calls",
            Self::NoReplayedReasoning => "without the reasoning of earlier steps",
            Self::NoCacheHints => "without asking for caching",
            Self::NoToolChoice => "without `tool_choice`",
            Self::NoTemperature => "without `temperature`",
            Self::NoReasoningSummary => "without summaries of its reasoning",
            Self::NoReasoning => "without `reasoning`",
            Self::NoOutputSchema => "without having the provider enforce `output`",
            Self::NoStreamOptions => "without `stream_options`",
            Self::OtherNameForOutputCap => "with the other name for `max_output_tokens`",
            Self::NoOutputCap => "without `max_output_tokens`",
        }
    }

    /// One that the refusal names, and that changes this request.
    pub fn to(fault: &Fault, request: &Request<'_>) -> Option<Self> {
        let objection = fault.objection.as_ref()?;
        if objection.ground != Ground::Invalid {
            return None;
        }
        let is_about_a_message = objection.wording.has(POINTS_AT_A_MESSAGE);
        let refused = request.body().ok()?;
        REMEDIES
            .into_iter()
            .find_map(|(concession, subject, signs)| {
                let is_named = objection.wording.has(signs)
                    && (subject == Subject::Messages || !is_about_a_message);
                let changed = Request {
                    concessions: request.concessions.with(concession),
                    ..*request
                };
                let helps = is_named && changed.body().is_ok_and(|body| body != refused);
                helps.then_some(concession)
            })
    }
}

/// A set of concessions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Concessions(u16);

impl Concessions {
    pub fn with(self, concession: Concession) -> Self {
        Self(self.0 | 1 << concession as u16)
    }

    pub fn has(self, concession: Concession) -> bool {
        self == self.with(concession)
    }
}

/// The concessions that have worked. A model may refuse one agent's value or schema and take
/// another's, so each agent has its own.
#[derive(Default)]
pub(crate) struct KnownConcessions(Mutex<HashMap<String, (Concessions, Instant)>>);

impl KnownConcessions {
    pub fn get(&self, request: &Request<'_>) -> Concessions {
        let known = lock(&self.0);
        if known.is_empty() {
            return Concessions::default();
        }
        match known.get(&key(request)) {
            Some((concessions, since)) if since.elapsed() < REMEMBERED_FOR => *concessions,
            _ => Concessions::default(),
        }
    }

    pub fn remember(&self, request: &Request<'_>) {
        let mut known = lock(&self.0);
        known.retain(|_, (_, since)| since.elapsed() < REMEMBERED_FOR);
        known.insert(key(request), (request.concessions, Instant::now()));
    }
}

fn key(request: &Request<'_>) -> String {
    format!("{} {}", request.prompt.agent.fingerprint, request.model.id)
}
