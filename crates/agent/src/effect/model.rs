//! A call to a model.

use std::sync::Arc;

use retinue_config::{Agent, Schema, ToolChoice};
use retinue_model::{ConversationId, Failure, FinishReason, Usage};

use crate::{Item, Offered};

/// Everything that a model is shown for one step.
#[derive(Debug)]
pub struct Prompt {
    /// The agent, with its models and their settings.
    pub agent: Arc<Agent>,
    /// The system prompt.
    pub system: String,
    /// Where in it the part that all runs share ends, if a template's text follows.
    pub templated_from: Option<usize>,
    /// The conversation.
    pub items: Vec<Arc<Item>>,
    /// Roughly how many tokens all of this is.
    pub estimated_tokens: u64,
    /// The tools on offer.
    pub tools: Vec<Arc<Offered>>,
    /// Whether it must call one.
    pub tool_choice: ToolChoice,
    /// The provider's own tools that it may use.
    pub hosted_tools: Vec<serde_json::Value>,
    /// For providers that route by it, so that its requests meet their cache.
    pub conversation: ConversationId,
    /// Raised whenever earlier items are rewritten, which voids what a provider signed about them.
    pub generation: u32,
    /// Whether it asks for a summary, and not for a step.
    pub is_for_summary: bool,
    /// Whether the reply may reach watchers as it is written.
    pub streamed: bool,
    /// Whether guardrails may mask some of the reply, so that nothing may record it as it comes.
    pub may_be_masked: bool,
    /// Whether the task is waiting out an outage, so that one attempt at each model is enough.
    pub is_trial: bool,
    /// The most that the model may write.
    pub max_output_tokens: Option<u32>,
    /// The schema that the final answer must match.
    pub output: Option<Schema>,
    /// The step's number in the turn, from 1.
    pub step: u32,
    /// How many steps this agent took earlier in the turn.
    pub own_steps: u32,
}

impl Prompt {
    /// How many tokens to allow for the reply before it has come.
    pub fn longest_likely_reply(&self) -> u64 {
        self.max_output_tokens.unwrap_or(4096).into()
    }
}

/// How a model call stands with its provider, which decides what it costs if it never ends.
#[derive(Debug)]
pub enum ModelProgress {
    /// No request is out: the call waits for its turn, or the last request was refused.
    Unsent,
    /// A request is going out.
    Sent {
        /// The `provider/model`.
        model: String,
    },
    /// A long reply is coming.
    Writing {
        /// How much of it has come.
        output_bytes: usize,
    },
    /// The provider took a request, and never finished its reply.
    Broken {
        /// The `provider/model`.
        model: String,
        /// How much of the reply had come.
        output_bytes: usize,
    },
}

/// Why a model call has no reply.
#[derive(Clone, Debug)]
pub struct ModelFailure {
    /// What stands if nothing can be done about it.
    pub failure: Failure,
    /// Set if a provider objected to the request itself, so that another might do.
    pub objection: Option<Objection>,
}

/// A provider's objection to a request.
#[derive(Clone, Debug)]
pub struct Objection {
    /// The `provider/model` that made it.
    pub model: String,
    /// What it objects to.
    pub ground: Ground,
}

/// What a provider has against a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ground {
    /// It has more tokens than the model's context window.
    Overflow,
    /// It is over a limit on a request's size.
    TooLarge,
    /// Something in it is against the provider's policy.
    Filter,
    /// Anything else, such as a picture that cannot be read.
    Invalid,
}

impl From<Failure> for ModelFailure {
    fn from(failure: Failure) -> Self {
        Self {
            failure,
            objection: None,
        }
    }
}

/// A model's whole reply, as its provider gave it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Completion {
    /// The `provider/model` that gave it.
    pub model: String,
    /// The provider's id for it, or empty.
    pub response_id: String,
    /// Its text.
    pub text: String,
    /// The calls that it asks for.
    pub calls: Vec<ProposedCall>,
    /// Why the model stopped.
    pub finish_reason: FinishReason,
    /// What the provider reported.
    pub usage: Option<Usage>,
    /// What the provider attached and needs back, as JSON that only its adapter reads.
    pub provider_json: String,
    /// Whether the provider paused its own tools' work, and must be asked again to go on.
    pub unfinished: bool,
    /// How many of its input tokens were written to a cache that charges for that.
    pub cache_write_tokens: u64,
    /// Whether the provider ran tools of its own, so that its input tokens are a sum over several
    /// readings.
    pub used_hosted_tools: bool,
}

/// A call in a [`Completion`], before it has an id of ours.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProposedCall {
    /// The provider's id, which may be empty or reused.
    pub provider_id: String,
    /// The tool's name.
    pub name: String,
    /// The arguments, as the model wrote them.
    pub arguments: String,
    /// Extra fields that the provider put on the call, as JSON.
    pub provider_json: String,
}
