//! The conversation as a model sees it.

use std::{collections::HashMap, sync::Arc};

use retinue_proto::{
    api::{self, Role},
    mesh::{HistoryFilter, Replacement, Reply, RequestedCall},
};

use crate::{coverage::Coverage, results};

const TOKENS_PER_IMAGE: u64 = 1500;

/// A reply and its results are one item, so no view can hold a call without its result.
#[derive(Clone, Debug, PartialEq)]
#[allow(
    clippy::large_enum_variant,
    reason = "most items are steps, and each has its own allocation"
)]
pub enum Item {
    User(String, Vec<api::Image>),
    /// Sent in the user's role, but not the user's: a summary if it comes first, or else a request
    /// for a repair.
    Note(String),
    Step {
        /// The agent that took it; empty if a filter wrote it.
        author: String,
        reply: Reply,
        /// One for each of the reply's calls, in call order.
        results: Vec<Shown>,
    },
}

/// A result, after any cut.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shown {
    pub content: String,
    pub is_error: bool,
    /// Whether some of it came from a decision on the call.
    pub has_persons_words: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct View {
    pub items: Vec<Arc<Item>>,
    /// Each handoff, with how many items come before it.
    handoffs: Vec<(usize, api::Handoff)>,
    /// How often earlier items have been rewritten.
    pub generation: u32,
    /// What a provider last counted: how many items, and their tokens with the system prompt and
    /// tools.
    pub measured: Option<(usize, u64)>,
    pub coverage: Coverage,
}

impl View {
    pub fn push(&mut self, item: Item) {
        self.items.push(Arc::new(item));
    }

    pub fn hand_off(
        &mut self,
        handoff: api::Handoff,
        filter: HistoryFilter,
        kept: Vec<api::Message>,
    ) {
        self.coverage.suspend(self.items.len());
        self.handoffs.push((self.items.len(), handoff));
        match filter {
            HistoryFilter::Unspecified => self.measured = None,
            HistoryFilter::Extension => {
                self.rewrite(|_, _| None);
                self.items = items_of(kept).into_iter().map(Arc::new).collect();
                self.handoffs
                    .last_mut()
                    .into_iter()
                    .for_each(|(place, _)| *place = self.items.len());
            }
            HistoryFilter::RemoveToolCalls => self.rewrite(|_, item| match &**item {
                Item::User(..) | Item::Note(_) => Some(item.clone()),
                Item::Step { reply, .. } if reply.text.is_empty() => None,
                Item::Step { author, reply, .. } => {
                    let reply = Reply {
                        text: reply.text.clone(),
                        ..Reply::default()
                    };
                    Some(Arc::new(Item::Step {
                        author: author.clone(),
                        reply,
                        results: Vec::new(),
                    }))
                }
            }),
            HistoryFilter::LastUserMessage => {
                let last = self.last_user_message();
                self.rewrite(|index, item| (Some(index) == last).then(|| item.clone()));
            }
        }
    }

    pub fn keep_last_turn(&mut self) {
        let start = self.last_user_message().unwrap_or(usize::MAX);
        self.rewrite(|index, item| (index >= start).then(|| item.clone()));
    }

    /// Puts what guardrails made of some texts in their place.
    pub fn replace(&mut self, replacements: Vec<Replacement>) {
        if replacements.is_empty() {
            return;
        }
        self.generation += 1;
        self.measured = None;
        for replacement in replacements {
            if let Some(item) = self.items.get_mut(replacement.item as usize) {
                Arc::make_mut(item).replace(replacement);
            }
        }
    }

    pub fn last_user_message(&self) -> Option<usize> {
        self.items
            .iter()
            .rposition(|item| matches!(**item, Item::User(..)))
    }

    /// How many items at the start another summary would leave as they are.
    pub fn irreducible(&self) -> usize {
        let summary = usize::from(
            self.items
                .first()
                .is_some_and(|item| matches!(**item, Item::Note(_))),
        );
        summary + usize::from(self.last_user_message() == Some(summary))
    }

    pub fn replace_last_user_message(&mut self, text: &str, keep_images: bool) {
        let last = self.last_user_message();
        self.rewrite(|index, item| match &**item {
            Item::User(_, images) if Some(index) == last => Some(Arc::new(Item::User(
                text.to_owned(),
                if keep_images {
                    images.clone()
                } else {
                    Vec::new()
                },
            ))),
            _ => Some(item.clone()),
        });
    }

    /// Puts one message in place of the first `count` items. What the user last asked for is too
    /// important to survive only in a model's words, so it stays.
    pub fn summarise(&mut self, count: usize, summary: String) {
        let request = self.last_user_message();
        // A summary is covered only by the guards that covered all which it stands for.
        let mut coverage = self.coverage.clone();
        let kept = usize::from(request.is_some_and(|request| request < count));
        coverage.remap(|covered| {
            if covered < count {
                0
            } else {
                1 + kept + (covered - count)
            }
        });
        self.rewrite(|index, item| {
            (index >= count || Some(index) == request).then(|| item.clone())
        });
        self.items.insert(0, Arc::new(Item::Note(summary)));
        self.coverage = coverage;
        self.handoffs.iter_mut().for_each(|(place, _)| *place += 1);
    }

    /// Cuts the results in the first `count` items.
    pub fn prune(&mut self, count: usize, keep_chars: usize) {
        let shorten = |shown: &Shown| Shown {
            content: results::cut(&shown.content, 0, keep_chars),
            ..*shown
        };
        self.rewrite(|index, item| match &**item {
            Item::Step {
                author,
                reply,
                results,
            } if index < count => Some(Arc::new(Item::Step {
                author: author.clone(),
                reply: reply.clone(),
                results: results.iter().map(shorten).collect(),
            })),
            _ => Some(item.clone()),
        });
    }

    /// Replaces or drops each item, and moves each handoff to the last item before it that is left.
    fn rewrite(&mut self, keep: impl Fn(usize, &Arc<Item>) -> Option<Arc<Item>>) {
        (self.generation, self.measured) = (self.generation + 1, None);
        let mut kept_before = vec![0];
        for (index, item) in std::mem::take(&mut self.items).iter().enumerate() {
            self.items.extend(keep(index, item));
            kept_before.push(self.items.len());
        }
        for (place, _) in &mut self.handoffs {
            *place = kept_before.get(*place).copied().unwrap_or_default();
        }
        self.coverage
            .remap(|covered| kept_before.get(covered).copied().unwrap_or(0));
    }

    pub fn messages(&self) -> Vec<api::Message> {
        let mut messages = Vec::new();
        let mut ends = vec![0];
        for item in &self.items {
            match &**item {
                Item::User(text, images) => messages.push(api::Message {
                    images: images.clone(),
                    ..message(Role::User, text)
                }),
                Item::Note(text) => messages.push(message(Role::User, text)),
                Item::Step { reply, results, .. } => {
                    messages.push(assistant_message(reply));
                    messages.extend(reply.calls.iter().zip(results).map(|(call, result)| {
                        api::Message {
                            tool_call_id: call.id.clone(),
                            is_error: result.is_error,
                            ..message(Role::Tool, &result.content)
                        }
                    }));
                }
            }
            ends.push(messages.len());
        }
        for (place, handoff) in &self.handoffs {
            let last = ends.get(*place).and_then(|end| end.checked_sub(1));
            if let Some(message) = last.and_then(|index| messages.get_mut(index)) {
                message.metadata = Some(api::MessageMetadata {
                    handoff: Some(handoff.clone()),
                });
            }
        }
        messages
    }

    /// The provider's last count, and an estimate for what has come since.
    pub fn tokens(&self) -> u64 {
        let (counted, tokens) = self.measured.unwrap_or_default();
        tokens.saturating_add(
            self.items
                .iter()
                .skip(counted)
                .map(|item| item.estimated_tokens())
                .sum(),
        )
    }
}

/// One of an item's texts.
#[derive(Clone, Copy)]
pub(crate) enum Part<'a> {
    /// What the user wrote.
    Message(&'a str),
    /// A summary, a request for a repair, or a result that a decision has added to.
    Note(&'a str),
    Reply(&'a str),
    Arguments(&'a str),
    Result {
        tool: &'a str,
        content: &'a str,
    },
}

impl Item {
    /// Its texts, in the order that a [`Replacement`] numbers them.
    pub(crate) fn parts(&self) -> Vec<Part<'_>> {
        match self {
            Self::User(text, _) => vec![Part::Message(text)],
            Self::Note(text) => vec![Part::Note(text)],
            Self::Step { reply, results, .. } => {
                let mut parts = vec![Part::Reply(&reply.text)];
                for (call, result) in reply.calls.iter().zip(results) {
                    parts.push(Part::Arguments(&call.arguments));
                    parts.push(if result.has_persons_words {
                        Part::Note(&result.content)
                    } else {
                        Part::Result {
                            tool: &call.name,
                            content: &result.content,
                        }
                    });
                }
                parts
            }
        }
    }

    fn replace(
        &mut self,
        Replacement {
            part,
            text,
            blocked,
            ..
        }: Replacement,
    ) {
        let place = match self {
            Self::User(message, images) => {
                images.retain(|_| !blocked);
                Some(message)
            }
            Self::Note(note) => Some(note),
            Self::Step { reply, results, .. } => {
                // The model's reasoning is in there, and may quote the old text.
                reply.provider_json.clear();
                let call = (part as usize).saturating_sub(1) / 2;
                match part {
                    0 => Some(&mut reply.text),
                    odd if odd % 2 == 1 => {
                        reply.calls.get_mut(call).map(|call| &mut call.arguments)
                    }
                    _ => results.get_mut(call).map(|result| &mut result.content),
                }
            }
        };
        if let Some(place) = place {
            *place = text;
        }
    }

    pub(crate) fn estimated_tokens(&self) -> u64 {
        match self {
            Self::User(text, images) => {
                estimate_tokens(text.len()) + TOKENS_PER_IMAGE * images.len() as u64
            }
            Self::Note(text) => estimate_tokens(text.len()),
            Self::Step { reply, results, .. } => estimate_tokens(
                reply_bytes(reply)
                    + results
                        .iter()
                        .map(|result| result.content.len())
                        .sum::<usize>(),
            ),
        }
    }
}

/// Items from the messages of a user's filter. It may have cut between a call and its result;
/// neither half stays.
pub(crate) fn items_of(messages: Vec<api::Message>) -> Vec<Item> {
    let (answers, said): (Vec<_>, Vec<_>) = messages
        .into_iter()
        .partition(|message| message.role() == Role::Tool);
    let mut answers: HashMap<_, _> = answers
        .into_iter()
        .map(|answer| {
            (
                answer.tool_call_id,
                Shown {
                    content: answer.content,
                    is_error: answer.is_error,
                    has_persons_words: false,
                },
            )
        })
        .collect();
    let mut kept_calls = 0;
    let item = |message: api::Message| {
        if message.role() != Role::Assistant {
            return Some(Item::User(message.content, message.images))
                .filter(|item| item.estimated_tokens() > 0);
        }
        let pair = |call: api::ToolCall| {
            let result = answers.remove(&call.id)?;
            kept_calls += 1;
            let id = format!("call_kept_{kept_calls}");
            Some((
                RequestedCall {
                    id,
                    name: call.name,
                    arguments: call.arguments_json,
                    ..RequestedCall::default()
                },
                result,
            ))
        };
        let (calls, results): (Vec<_>, Vec<_>) =
            message.tool_calls.into_iter().filter_map(pair).unzip();
        let reply = Reply {
            text: message.content,
            calls,
            ..Reply::default()
        };
        (reply_bytes(&reply) > 0).then_some(Item::Step {
            author: String::new(),
            reply,
            results,
        })
    };
    said.into_iter().filter_map(item).collect()
}

pub(crate) fn estimate_tokens(bytes: usize) -> u64 {
    bytes.div_ceil(4) as u64
}

pub(crate) fn reply_bytes(reply: &Reply) -> usize {
    reply.text.len()
        + reply
            .calls
            .iter()
            .map(|call| call.name.len() + call.arguments.len())
            .sum::<usize>()
}

pub(crate) fn message(role: Role, content: &str) -> api::Message {
    api::Message {
        role: role.into(),
        content: content.to_owned(),
        ..api::Message::default()
    }
}

pub(crate) fn assistant_message(reply: &Reply) -> api::Message {
    let tool_calls = reply.calls.iter().map(|call| api::ToolCall {
        id: call.id.clone(),
        name: call.name.clone(),
        arguments_json: call.arguments.clone(),
    });
    api::Message {
        tool_calls: tool_calls.collect(),
        ..message(
            Role::Assistant,
            if reply.withheld { "" } else { &reply.text },
        )
    }
}
