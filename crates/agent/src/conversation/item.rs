//! The items of a model's view, and the messages that clients and extensions see them as.

use std::collections::HashMap;

use retinue_model::{
    CallId, CaughtFile, Content, File, FileKind, Part, Pruning, Replacement, Reply, RequestedCall,
    estimate_tokens,
    wire::{self, CarriesContent},
};
use retinue_proto::{
    api::{self, Role},
    time,
};

use super::stamp::Times;

/// A reply and its results are one item, so no view can hold a call without its result.
#[derive(Clone, Debug, PartialEq)]
#[allow(
    clippy::large_enum_variant,
    reason = "most items are steps, and each is allocated alone"
)]
pub enum Item {
    /// A message from the user, or from the delegating agent.
    User(Content),
    /// Sent in the user's role, but not the user's: a summary, a request for a repair, or a
    /// notice of what was left out.
    Note(String),
    /// A step that has ended.
    Step {
        /// The agent that took it; `None` if a filter wrote it.
        author: Option<String>,
        /// What its model said.
        reply: Reply,
        /// One for each of the reply's calls, in call order.
        results: Vec<ShownResult>,
    },
}

/// A result as the model sees it, after any cut.
#[derive(Clone, Debug, PartialEq)]
pub struct ShownResult {
    /// The result.
    pub content: Content,
    /// Whether the call failed.
    pub is_error: bool,
    /// Whether some of it came from a decision on the call.
    pub has_persons_words: bool,
    pub(crate) worth: Worth,
    /// How many bytes at the end of its text survive a cut.
    pub(crate) footer_bytes: usize,
    /// What it was before it was pruned, for a summary.
    pub(crate) unpruned: Option<Content>,
}

/// How much would be lost with a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Worth {
    /// A call can fetch it again.
    Replaceable,
    /// A sub-agent's work. A summary can stand for it.
    Finding,
    /// A person's words or a skill, which count word for word.
    Lasting,
}

impl ShownResult {
    /// A result that a call can fetch again.
    pub fn new(content: Content, is_error: bool) -> Self {
        Self {
            content,
            is_error,
            has_persons_words: false,
            worth: Worth::Replaceable,
            footer_bytes: 0,
            unpruned: None,
        }
    }

    pub(crate) fn whole(&self) -> &Content {
        self.unpruned.as_ref().unwrap_or(&self.content)
    }

    pub(crate) fn is_cut_by(&self, pruning: Pruning, keep_chars: usize) -> bool {
        (pruning == Pruning::Unspecified || self.worth == Worth::Replaceable)
            && self.content.text().chars().nth(keep_chars).is_some()
    }

    pub(super) fn prune(&mut self, keep_chars: usize) {
        let whole = self.unpruned.get_or_insert_with(|| self.content.clone());
        self.content = whole.clone();
        self.content.cut(keep_chars, self.footer_bytes);
    }
}

/// One of an item's texts.
#[derive(Clone, Copy)]
pub(crate) enum ItemText<'a> {
    /// What the user wrote.
    Message(&'a str),
    /// A summary, a request for a repair, or a result that a decision has added to.
    Note(&'a str),
    Reply(&'a str),
    Arguments(&'a str),
    Result {
        tool: &'a str,
        text: &'a str,
    },
}

impl Item {
    pub(crate) fn results(&self) -> &[ShownResult] {
        match self {
            Self::Step { results, .. } => results,
            Self::User(_) | Self::Note(_) => &[],
        }
    }

    pub(super) fn results_mut(&mut self) -> &mut [ShownResult] {
        match self {
            Self::Step { results, .. } => results,
            Self::User(_) | Self::Note(_) => &mut [],
        }
    }

    /// The user's message, or the results.
    pub(crate) fn contents(&self) -> impl DoubleEndedIterator<Item = &Content> {
        let message = match self {
            Self::User(message) => Some(message),
            Self::Step { .. } | Self::Note(_) => None,
        };
        let results = self.results().iter().map(|result| &result.content);
        message.into_iter().chain(results)
    }

    /// Those that a message has in itself, and not as files.
    pub(crate) fn pictures(&self) -> impl Iterator<Item = &Part> {
        let parts = self.contents().flat_map(Content::attachments);
        parts.filter(|part| matches!(part, Part::Image(_)))
    }

    /// The files whose contents the model is to see.
    pub fn shown_files(&self) -> impl Iterator<Item = &File> {
        let parts = self.contents().flat_map(Content::attachments);
        parts.filter_map(|part| match part {
            Part::File(file) => Some(file),
            _ => None,
        })
    }

    /// Those of them that are text.
    pub fn shown_texts(&self) -> impl Iterator<Item = &File> {
        self.shown_files()
            .filter(|file| file.kind() == FileKind::Text)
    }

    pub(crate) fn has_files(&self) -> bool {
        self.contents().flat_map(Content::files).next().is_some()
    }

    /// The files that come with one of its [`Item::texts`].
    pub(crate) fn files_with_text(&self, part: usize) -> Vec<File> {
        let content = match self {
            Self::User(message) => Some(message),
            Self::Step { results, .. } if part > 0 && part.is_multiple_of(2) => {
                results.get(part / 2 - 1).map(|result| &result.content)
            }
            Self::Step { .. } | Self::Note(_) => None,
        };
        content
            .into_iter()
            .flat_map(Content::files)
            .cloned()
            .collect()
    }

    pub(super) fn mask_files(&mut self, caught_files: &[CaughtFile]) {
        if let Self::User(message) = self {
            message.mask_files(caught_files);
        }
        for result in self.results_mut() {
            result.content.mask_files(caught_files);
            if let Some(unpruned) = &mut result.unpruned {
                unpruned.mask_files(caught_files);
            }
        }
    }

    /// In the order that a [`Replacement`] numbers them.
    pub(crate) fn texts(&self) -> Vec<ItemText<'_>> {
        let (reply, results) = match self {
            Self::User(message) => return vec![ItemText::Message(message.text())],
            Self::Note(text) => return vec![ItemText::Note(text)],
            Self::Step { reply, results, .. } => (reply, results),
        };
        let mut texts = vec![ItemText::Reply(&reply.text)];
        for (call, result) in reply.calls.iter().zip(results) {
            let text = result.content.text();
            texts.push(ItemText::Arguments(&call.arguments));
            texts.push(match result.has_persons_words {
                true => ItemText::Note(text),
                false => ItemText::Result {
                    tool: &call.name,
                    text,
                },
            });
        }
        texts
    }

    pub(super) fn replace(
        &mut self,
        Replacement {
            part,
            text,
            blocked,
            ..
        }: Replacement,
    ) {
        let rewrite = |content: &mut Content, text: String| match blocked {
            true => *content = text.into(),
            false => content.set_text(text),
        };
        let (reply, results) = match self {
            Self::User(message) => return rewrite(message, text),
            Self::Note(note) => return *note = text,
            Self::Step { reply, results, .. } => (reply, results),
        };
        // The model's reasoning is in there, and may quote the old text.
        reply.provider_json.clear();
        let Some(of_calls) = (part as usize).checked_sub(1) else {
            reply.text = text;
            return;
        };
        let index = of_calls / 2;
        if of_calls % 2 == 1 {
            if let Some(result) = results.get_mut(index) {
                rewrite(&mut result.content, text);
                result.unpruned = None;
            }
        } else if let Some(call) = reply.calls.get_mut(index) {
            call.arguments = text;
        }
    }

    pub(crate) fn estimated_tokens(&self) -> u64 {
        match self {
            Self::User(message) => message.estimated_tokens(),
            Self::Note(text) => estimate_tokens(text.len()),
            Self::Step { reply, results, .. } => {
                let of_results = results
                    .iter()
                    .map(|result| result.content.estimated_tokens());
                estimate_tokens(reply.bytes()) + of_results.sum::<u64>()
            }
        }
    }

    pub(super) fn add_messages(&self, messages: &mut Vec<api::Message>) {
        match self {
            Self::User(content) => messages.push(message(Role::User, content.clone())),
            Self::Note(text) => messages.push(message(Role::Note, text.as_str())),
            Self::Step { reply, results, .. } => {
                messages.push(assistant_message(reply));
                for (call, result) in reply.calls.iter().zip(results) {
                    messages.push(api::Message {
                        tool_call_id: call.id.to_string(),
                        is_error: result.is_error,
                        ..message(Role::Tool, result.content.clone())
                    });
                }
            }
        }
    }
}

/// Items from the messages that a filter kept. If it cut between a call and its result, neither
/// half stays.
pub(crate) fn items_of(messages: Vec<api::Message>) -> Vec<Item> {
    let mut kept_calls = 0;
    let items = timed_items(messages, |_| {
        kept_calls += 1;
        CallId::new(format!("call_kept_{kept_calls}"))
    });
    items.into_iter().map(|(item, _)| item).collect()
}

/// The items of a history that has been checked, each with the times that its messages have.
pub(super) fn imported_items(messages: Vec<api::Message>) -> Vec<(Item, Times)> {
    timed_items(messages, CallId::new)
}

/// `call_id` gives our id for a call, from the one that its message has.
fn timed_items(
    messages: Vec<api::Message>,
    mut call_id: impl FnMut(String) -> CallId,
) -> Vec<(Item, Times)> {
    let (answers, said): (Vec<_>, Vec<_>) = messages
        .into_iter()
        .partition(|message| message.role() == Role::Tool);
    let mut answers: HashMap<_, _> = answers
        .into_iter()
        .map(|answer| (answer.tool_call_id.clone(), answer))
        .collect();
    let mut items = Vec::new();
    for mut message in said {
        let answer_to = |call: &api::ToolCall| answers.get(&call.id)?.created_at;
        let times = Times {
            at: message.created_at.map(time::millis),
            closed_at: message
                .tool_calls
                .iter()
                .filter_map(answer_to)
                .map(time::millis)
                .max(),
        };
        let item = match message.role() {
            Role::Note => Item::Note(message.content),
            Role::Assistant => step_of(message, &mut answers, &mut call_id),
            _ => Item::User(message.take_content()),
        };
        if item.estimated_tokens() > 0 {
            items.push((item, times));
        }
    }
    items
}

fn step_of(
    message: api::Message,
    answers: &mut HashMap<String, api::Message>,
    call_id: &mut impl FnMut(String) -> CallId,
) -> Item {
    let mut reply = Reply {
        text: message.content,
        ..Reply::default()
    };
    let mut results = Vec::new();
    for call in message.tool_calls {
        let Some(answer) = answers.remove(&call.id) else {
            continue;
        };
        reply.calls.push(RequestedCall {
            id: call_id(call.id),
            provider_id: String::new(),
            name: call.name,
            arguments: call.arguments_json,
            provider_json: String::new(),
            withheld: false,
        });
        let content = Content::with_files(answer.content, wire::all(answer.files));
        results.push(ShownResult::new(content, answer.is_error));
    }
    Item::Step {
        author: None,
        reply,
        results,
    }
}

pub(crate) fn message(role: Role, content: impl Into<Content>) -> api::Message {
    api::Message {
        role: role.into(),
        ..api::Message::carrying(content.into())
    }
}

pub(crate) fn assistant_message(reply: &Reply) -> api::Message {
    let tool_calls = reply.calls.iter().map(|call| api::ToolCall {
        id: call.id.to_string(),
        name: call.name.clone(),
        arguments_json: call.arguments.clone(),
    });
    let text = if reply.withheld { "" } else { &reply.text };
    api::Message {
        tool_calls: tool_calls.collect(),
        ..message(Role::Assistant, text)
    }
}
