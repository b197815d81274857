//! The conversation as a model sees it.

use std::sync::Arc;

use retinue_proto::{
    api::{self, Role},
    mesh::{HistoryFilter, Reply},
};

/// A reply and its results are one item, so no view can hold a call without its result.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "items are only ever behind an Arc")]
pub enum Item {
    User(String),
    Step {
        reply: Reply,
        /// One for each of the reply's calls, in call order.
        results: Vec<Shown>,
    },
}

/// A result, after any cut.
#[derive(Clone, Debug, PartialEq)]
pub struct Shown {
    pub content: String,
    pub is_error: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct View {
    pub items: Vec<Arc<Item>>,
    /// Each handoff, with how many items come before it.
    handoffs: Vec<(usize, api::Handoff)>,
}

impl View {
    pub fn push(&mut self, item: Item) {
        self.items.push(Arc::new(item));
    }

    pub fn hand_off(&mut self, handoff: api::Handoff, filter: HistoryFilter) {
        self.handoffs.push((self.items.len(), handoff));
        match filter {
            HistoryFilter::Unspecified => {}
            HistoryFilter::RemoveToolCalls => self.rewrite(|_, item| match &**item {
                Item::User(_) => Some(item.clone()),
                Item::Step { reply, .. } if reply.text.is_empty() => None,
                Item::Step { reply, .. } => {
                    let reply = Reply { text: reply.text.clone(), ..Reply::default() };
                    Some(Arc::new(Item::Step { reply, results: Vec::new() }))
                }
            }),
            HistoryFilter::LastUserMessage => {
                let last = self.items.iter().rposition(|item| matches!(**item, Item::User(_)));
                self.rewrite(|index, item| (Some(index) == last).then(|| item.clone()));
            }
        }
    }

    /// Replaces or drops each item, and moves each handoff to the last item before it that is left.
    fn rewrite(&mut self, keep: impl Fn(usize, &Arc<Item>) -> Option<Arc<Item>>) {
        let mut kept_before = vec![0];
        for (index, item) in std::mem::take(&mut self.items).iter().enumerate() {
            self.items.extend(keep(index, item));
            kept_before.push(self.items.len());
        }
        for (place, _) in &mut self.handoffs {
            *place = kept_before.get(*place).copied().unwrap_or_default();
        }
    }

    pub fn messages(&self) -> Vec<api::Message> {
        let mut messages = Vec::new();
        let mut ends = vec![0];
        for item in &self.items {
            match &**item {
                Item::User(text) => messages.push(message(Role::User, text)),
                Item::Step { reply, results } => {
                    messages.push(assistant_message(reply));
                    messages.extend(reply.calls.iter().zip(results).map(|(call, result)| api::Message {
                        tool_call_id: call.id.clone(),
                        is_error: result.is_error,
                        ..message(Role::Tool, &result.content)
                    }));
                }
            }
            ends.push(messages.len());
        }
        for (place, handoff) in &self.handoffs {
            let last = ends.get(*place).and_then(|end| end.checked_sub(1));
            if let Some(message) = last.and_then(|index| messages.get_mut(index)) {
                message.metadata = Some(api::MessageMetadata { handoff: Some(handoff.clone()) });
            }
        }
        messages
    }

    /// A rough count of tokens, for providers that report none.
    pub fn estimated_tokens(&self) -> u64 {
        let bytes = |item: &Arc<Item>| match &**item {
            Item::User(text) => text.len(),
            Item::Step { reply, results } => {
                reply_bytes(reply) + results.iter().map(|result| result.content.len()).sum::<usize>()
            }
        };
        estimate_tokens(self.items.iter().map(bytes).sum())
    }
}

pub(crate) fn estimate_tokens(bytes: usize) -> u64 {
    bytes.div_ceil(4) as u64
}

pub(crate) fn reply_bytes(reply: &Reply) -> usize {
    reply.text.len() + reply.calls.iter().map(|call| call.name.len() + call.arguments.len()).sum::<usize>()
}

fn message(role: Role, content: &str) -> api::Message {
    api::Message { role: role.into(), content: content.to_owned(), ..api::Message::default() }
}

pub(crate) fn assistant_message(reply: &Reply) -> api::Message {
    let tool_calls = reply.calls.iter().map(|call| api::ToolCall {
        id: call.id.clone(),
        name: call.name.clone(),
        arguments_json: call.arguments.clone(),
    });
    api::Message { tool_calls: tool_calls.collect(), ..message(Role::Assistant, &reply.text) }
}
