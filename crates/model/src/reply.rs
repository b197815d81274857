//! A model's reply, and the results of the calls that it asks for.

use crate::{CallId, Content, Failure, File, FinishReason, Sighting, Usage};

/// How much of a failed call's message is kept.
pub const MAX_ERROR_CHARS: usize = 16_000;

/// A model's completed reply.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    /// The `provider/model` that gave it.
    pub model: String,
    /// Its text.
    pub text: String,
    /// The calls that it asks for.
    pub calls: Vec<RequestedCall>,
    /// Why the model stopped.
    pub finish_reason: FinishReason,
    /// What the call used.
    pub usage: Option<Usage>,
    /// What the provider attached and needs back, as JSON that only its adapter reads.
    pub provider_json: String,
    /// Whether its text is kept from everybody until the guardrails have seen it.
    pub withheld: bool,
    /// Whether the provider paused its own tools' work, and must be asked again to go on.
    pub unfinished: bool,
    /// How many of its input tokens were written to a cache that charges for that.
    pub cache_write_tokens: u64,
    /// Whether the provider ran tools of its own, so that its input tokens are a sum over several
    /// readings.
    pub used_hosted_tools: bool,
    /// The files of a remote agent's answer.
    pub files: Vec<File>,
}

/// A call in a reply.
#[derive(Clone, Debug, PartialEq)]
pub struct RequestedCall {
    /// Our id for it.
    pub id: CallId,
    /// The provider's id, which may be empty or reused.
    pub provider_id: String,
    /// The tool's name.
    pub name: String,
    /// The arguments, as the model wrote them.
    pub arguments: String,
    /// Extra fields that the provider put on the call, as JSON.
    pub provider_json: String,
    /// Whether its arguments are left out until the guardrails have seen them.
    pub withheld: bool,
}

/// The result of a call.
#[derive(Clone, Debug, PartialEq)]
pub struct CallResult {
    /// The call.
    pub call_id: CallId,
    /// The tool.
    pub tool_name: String,
    /// What the model reads.
    pub content: Content,
    /// Set if the call failed.
    pub error: Option<Failure>,
    /// How many bytes at the end of its text survive a cut.
    pub footer_bytes: u32,
    /// Whether its pieces were each cut already, so that only the step's cap applies.
    pub capped: bool,
    /// A file of the workspace that the call has shown to its agent, or written for it.
    pub sighting: Option<Box<Sighting>>,
}

impl Reply {
    /// The size of what the model wrote.
    pub fn bytes(&self) -> usize {
        let calls = self
            .calls
            .iter()
            .map(|call| call.name.len() + call.arguments.len());
        self.text.len() + calls.sum::<usize>()
    }
}

impl CallResult {
    /// The result of a call that succeeded.
    pub fn success(call_id: &CallId, tool_name: &str, content: impl Into<Content>) -> Self {
        Self {
            call_id: call_id.clone(),
            tool_name: tool_name.to_owned(),
            content: content.into(),
            error: None,
            footer_bytes: 0,
            capped: false,
            sighting: None,
        }
    }
}
