//! Making a stored conversation valid for the provider at hand, whoever and whatever made it.

use std::{borrow::Cow, collections::HashSet};

use retinue_agent::{Item, ShownResult};
use retinue_model::{CallId, Reply, RequestedCall};
use retinue_proto::ids;
use serde_json::{Map, Value, value::RawValue};

use crate::{
    attachments::{self, Attachment, Carrier},
    wire::Request,
};

/// Said for the user wherever the model would have nothing to answer. Many providers refuse that.
pub(crate) const GO_ON: &str = "Continue.";

pub(crate) enum HistoryItem<'a> {
    /// Its text, and its other parts.
    User(&'a str, Vec<Attachment<'a>>),
    /// Ours, though it is sent in the user's role.
    Note(&'a str),
    Assistant(AssistantMessage<'a>),
}

/// A reply, with the results of its calls.
pub(crate) struct AssistantMessage<'a> {
    pub reply: &'a Reply,
    /// Whether it came from this model, which alone may see its ids and attachments again.
    pub own: bool,
    pub calls: Vec<Call<'a>>,
}

pub(crate) struct Call<'a> {
    pub id: Cow<'a, str>,
    /// A model can make up a name that its own provider would refuse to read back.
    pub name: Cow<'a, str>,
    /// Always an object, since many servers refuse anything else. The call's result says what was
    /// wrong.
    pub arguments: &'a str,
    pub provider_json: &'a str,
    pub result: &'a ShownResult,
    /// Those of the result.
    pub attachments: Vec<Attachment<'a>>,
}

/// The conversation in turns that start and end with the user's side. Each depends only on what
/// came before it, so a request's prefix never changes. `usable` says which of the provider's own
/// ids it accepts back.
pub(crate) fn turns<'a>(request: &Request<'a>, usable: fn(&str) -> bool) -> Vec<HistoryItem<'a>> {
    let mut turns = Vec::new();
    let mut taken = HashSet::new();
    let mut needs_user = true;
    for item in &request.prompt.items {
        let (reply, results) = match &**item {
            Item::User(message) if message.is_blank() => continue,
            Item::User(message) => {
                let attachments = attachments::of(message.attachments(), Carrier::Message, request);
                turns.push(HistoryItem::User(message.text(), attachments));
                needs_user = false;
                continue;
            }
            Item::Note(text) => {
                turns.push(HistoryItem::Note(text));
                needs_user = false;
                continue;
            }
            Item::Step { reply, results, .. } => (reply, results),
        };
        let own = reply.model == request.model.id;
        let goes_on = own && reply.unfinished;
        if reply.text.trim().is_empty() && reply.calls.is_empty() && !goes_on {
            continue;
        }
        if needs_user {
            turns.push(HistoryItem::Note(GO_ON));
        }
        let call = |(call, result): (&'a RequestedCall, &'a ShownResult)| {
            let kept = own
                && !call.provider_id.is_empty()
                && usable(&call.provider_id)
                && taken.insert(&call.provider_id);
            Call {
                id: if kept {
                    call.provider_id.as_str().into()
                } else {
                    portable_id(&call.id).into()
                },
                name: ids::tool_name(&call.name),
                arguments: if is_object(&call.arguments) {
                    &call.arguments
                } else {
                    "{}"
                },
                provider_json: &call.provider_json,
                result,
                attachments: attachments::of(
                    result.content.attachments(),
                    Carrier::Result,
                    request,
                ),
            }
        };
        turns.push(HistoryItem::Assistant(AssistantMessage {
            reply,
            own,
            calls: reply.calls.iter().zip(results).map(call).collect(),
        }));
        needs_user = reply.calls.is_empty() && !goes_on;
    }
    turns.extend(needs_user.then_some(HistoryItem::Note(GO_ON)));
    turns
}

/// Nine letters and digits, which is all that the strictest servers take.
fn portable_id(id: &CallId) -> String {
    const DIGITS: &[u8; 62] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    let digest = ids::digest(0, [id.as_str()]);
    let digit = |place| char::from(DIGITS[(digest / 62_u64.pow(place) % 62) as usize]);
    (0..9).map(digit).collect()
}

/// Fields that a provider attached, if it is the one being asked.
pub(crate) fn attached(json: &str, own: bool) -> Map<String, Value> {
    if own && !json.is_empty() {
        serde_json::from_str(json).unwrap_or_default()
    } else {
        Map::new()
    }
}

pub(crate) fn is_object(text: &str) -> bool {
    // Only a full parse refuses the nesting that providers refuse, and few texts have the brackets
    // for that.
    let is_shallow = || {
        text.bytes().filter(|byte| b"{[".contains(byte)).count() < 128
            || serde_json::from_str::<Value>(text).is_ok()
    };
    text.trim_end().ends_with('}')
        && serde_json::from_str::<&RawValue>(text).is_ok()
        && is_shallow()
}
