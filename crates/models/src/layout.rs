//! Replies that are a list of blocks, some of which only their provider can read.
//!
//! Text and calls are stored once, in the reply. The layout beside them keeps their order and the
//! other blocks.

use retinue_agent::{Completion, ProposedCall};
use retinue_model::{FinishReason, Usage};
use retinue_proto::ids;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    history::{AssistantMessage, Call},
    wire::{Received, Request, text},
};

type Fields = Map<String, Value>;

#[derive(Default, Serialize, Deserialize)]
struct Layout {
    /// What the provider had been shown. It signs blocks together with that, and refuses them under
    /// anything else.
    shown: String,
    parts: Vec<Segment>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Segment {
    Text { bytes: usize, fields: Fields },
    Call { fields: Fields },
    Opaque(Value),
}

impl Segment {
    fn is_of_hosted_tool(&self) -> bool {
        let Self::Opaque(block) = self else {
            return false;
        };
        let kind = text(&block["type"]);
        ["_call", "_tool_use", "_tool_result"]
            .iter()
            .any(|ending| kind.ends_with(ending))
    }
}

/// One block of a reply, to send back.
pub(crate) enum Block<'a> {
    Text(&'a str, Fields),
    Call(&'a Call<'a>, Fields),
    Opaque(Value),
}

/// A reply as its blocks arrive.
#[derive(Default)]
pub(crate) struct Assembly {
    pub text: String,
    /// How much of the text belongs to blocks that have ended.
    placed_bytes: usize,
    calls: Vec<ProposedCall>,
    parts: Vec<Segment>,
    pub usage: Option<Usage>,
    pub cache_write_tokens: u64,
    pub finish_reason: Option<FinishReason>,
    pub unfinished: bool,
}

impl Assembly {
    pub fn has_open_text(&self) -> bool {
        self.text.len() > self.placed_bytes
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn end_text(&mut self, fields: Fields, received: &mut Received) {
        let bytes = self.text.len() - std::mem::replace(&mut self.placed_bytes, self.text.len());
        self.add(Segment::Text { bytes, fields }, received);
    }

    pub fn add_call(&mut self, call: ProposedCall, fields: Fields, received: &mut Received) {
        received.count(call.provider_id.len() + call.name.len() + call.arguments.len());
        self.calls.push(call);
        self.add(Segment::Call { fields }, received);
    }

    pub fn add_opaque(&mut self, block: Value, received: &mut Received) {
        self.add(Segment::Opaque(block), received);
    }

    fn add(&mut self, part: Segment, received: &mut Received) {
        received.count(serde_json::to_string(&part).map_or(0, |json| json.len()));
        self.parts.push(part);
    }

    pub fn into_completion(mut self, request: &Request<'_>) -> Completion {
        let finish_reason = self.finish_reason.unwrap_or(FinishReason::Stop);
        // No arguments mean none are needed, unless the reply was cut off before they began.
        let whole = self
            .calls
            .len()
            .saturating_sub(usize::from(finish_reason != FinishReason::Stop));
        for call in self.calls[..whole]
            .iter_mut()
            .filter(|call| call.arguments.trim().is_empty())
        {
            "{}".clone_into(&mut call.arguments);
        }
        let used_hosted_tools = self.parts.iter().any(Segment::is_of_hosted_tool);
        let layout = Layout {
            shown: shown(request),
            parts: self.parts,
        };
        Completion {
            text: self.text,
            calls: self.calls,
            finish_reason,
            usage: self.usage,
            cache_write_tokens: self.cache_write_tokens,
            provider_json: serde_json::to_string(&layout).unwrap_or_default(),
            unfinished: self.unfinished,
            used_hosted_tools,
            ..Completion::default()
        }
    }
}

/// A digest of all that comes before a conversation's items, and of how often those were rewritten.
pub(crate) fn shown(request: &Request<'_>) -> String {
    let prompt = request.prompt;
    let tools = prompt
        .tools
        .iter()
        .flat_map(|tool| [&tool.name, &tool.description, tool.input.json().get()]);
    let hosted = serde_json::to_string(&prompt.hosted_tools).unwrap_or_default();
    let fixed = [request.model.name.as_str(), &prompt.system, &hosted];
    let digest = ids::digest(ids::digest(prompt.generation.into(), fixed), tools);
    format!("{digest:x}")
}

/// A reply's blocks as they came if they can go back so, or else just its text and calls.
///
/// With `shown`, opaque blocks count only if the provider made them under that same digest.
pub(crate) fn blocks<'a>(said: &'a AssistantMessage<'a>, shown: Option<&str>) -> Vec<Block<'a>> {
    let layout = said
        .own
        .then(|| serde_json::from_str::<Layout>(&said.reply.provider_json).ok())
        .flatten();
    let layout = layout.filter(|layout| shown.is_none_or(|shown| shown == layout.shown));
    layout
        .and_then(|layout| arrange(said, layout.parts))
        .unwrap_or_else(|| {
            let calls = said
                .calls
                .iter()
                .map(|call| Block::Call(call, Fields::new()));
            [Block::Text(&said.reply.text, Fields::new())]
                .into_iter()
                .chain(calls)
                .collect()
        })
}

fn arrange<'a>(said: &'a AssistantMessage<'a>, parts: Vec<Segment>) -> Option<Vec<Block<'a>>> {
    let mut text = said.reply.text.as_str();
    let mut calls = said.calls.iter();
    // After a guardrail has rewritten the text, all of it goes where the first of it was.
    let intact = parts
        .iter()
        .map(|part| {
            if let Segment::Text { bytes, .. } = part {
                *bytes
            } else {
                0
            }
        })
        .sum::<usize>()
        == text.len();
    let block = |part| match part {
        Segment::Text { bytes, fields } => {
            let (own, rest) = text
                .split_at_checked(bytes)
                .filter(|_| intact)
                .unwrap_or((text, ""));
            text = rest;
            Some(Block::Text(own, fields))
        }
        Segment::Call { fields } => Some(Block::Call(calls.next()?, fields)),
        Segment::Opaque(block) => Some(Block::Opaque(block)),
    };
    let blocks: Option<Vec<_>> = parts.into_iter().map(block).collect();
    blocks.filter(|_| text.is_empty() && calls.next().is_none())
}
