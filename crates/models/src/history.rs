//! Making stored calls valid for the provider at hand, whoever made them.

use std::{borrow::Cow, collections::HashSet};

use retinue_config::Model;
use retinue_proto::mesh::{Reply, RequestedCall};
use serde_json::{Map, Value, value::RawValue};

/// Whether a reply came from this model's provider, which alone may see its ids and attachments again.
pub(crate) fn is_own(reply: &Reply, model: &Model) -> bool {
    reply.model.split_once('/').is_some_and(|(provider, _)| provider == model.provider.name)
}

/// Fields that a provider attached, if it is the one being asked.
pub(crate) fn attached(json: &str, own: bool) -> Map<String, Value> {
    if own && !json.is_empty() { serde_json::from_str(json).unwrap_or_default() } else { Map::new() }
}

/// Chooses each call's id by what came before it alone, so that a request's prefix never changes.
#[derive(Default)]
pub(crate) struct CallIds<'a>(HashSet<&'a str>);

impl<'a> CallIds<'a> {
    pub fn of(&mut self, reply: &'a Reply, own: bool) -> Vec<&'a str> {
        let id = |call: &'a RequestedCall| {
            let usable = own && !call.provider_id.is_empty() && self.0.insert(&call.provider_id);
            if usable { call.provider_id.as_str() } else { &call.id }
        };
        reply.calls.iter().map(id).collect()
    }
}

/// A model can make up a name that its own provider would refuse to read back.
pub(crate) fn tool_name(call: &RequestedCall) -> Cow<'_, str> {
    let allowed = |character: char| character.is_ascii_alphanumeric() || "_-".contains(character);
    match call.name.as_str() {
        "" => "unnamed".into(),
        name if name.len() <= 64 && name.chars().all(allowed) => name.into(),
        name => name.chars().take(64).map(|character| if allowed(character) { character } else { '_' }).collect(),
    }
}

/// Many servers refuse a history with arguments that are not a JSON object. The call's result says what was wrong.
pub(crate) fn arguments(call: &RequestedCall) -> &str {
    if is_object(&call.arguments) { &call.arguments } else { "{}" }
}

pub(crate) fn is_object(text: &str) -> bool {
    text.trim_end().ends_with('}') && serde_json::from_str::<&RawValue>(text).is_ok()
}
