//! The `messages` of a Messages request.

use std::collections::HashSet;

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{
    attachments::{Attachment, Encoded},
    history::{self, AssistantMessage, Call, HistoryItem},
    layout::{self, Block},
    options::without_nulls,
    wire::text,
};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    User,
    Assistant,
}

/// Blocks of one role are merged, which puts a step's results first in the user's message.
pub(super) fn messages(turns: &[HistoryItem<'_>], shown: &str) -> Vec<Value> {
    let mut blocks = blocks(turns, shown);
    drop_results_without_calls(&mut blocks);
    // Only a hosted tool's work can be left for the model to go on with. All else is a prefill.
    let is_prefill = |(role, block): &(Role, Value)| {
        *role == Role::Assistant && hosted_call(block).or(hosted_result(block)).is_none()
    };
    if blocks.last().is_some_and(is_prefill) {
        let go_on = text_block(history::GO_ON, Map::new());
        blocks.extend(go_on.map(|block| (Role::User, block)));
    }
    drop_calls_without_results(&mut blocks);

    let mut messages = Vec::new();
    for run in blocks.chunk_by_mut(|(first, _), (second, _)| first == second) {
        let mut message = json!({ "role": run[0].0 });
        message["content"] = run.iter_mut().map(|(_, block)| block.take()).collect();
        messages.push(message);
    }
    messages
}

fn blocks(turns: &[HistoryItem<'_>], shown: &str) -> Vec<(Role, Value)> {
    let mut blocks = Vec::new();
    for turn in turns {
        match turn {
            HistoryItem::User(text, attachments) => {
                let parts = attachments.iter().filter_map(part);
                let parts = parts.chain(text_block(text, Map::new()));
                blocks.extend(parts.map(|block| (Role::User, block)));
            }
            HistoryItem::Note(text) => {
                blocks.extend(text_block(text, Map::new()).map(|block| (Role::User, block)));
            }
            HistoryItem::Assistant(said) => {
                let content = content(said, shown).into_iter();
                blocks.extend(content.map(|block| (Role::Assistant, block)));
                blocks.extend(said.calls.iter().map(|call| (Role::User, result(call))));
            }
        }
    }
    blocks
}

/// The id, if this is a call that the provider runs itself.
fn hosted_call(block: &Value) -> Option<&str> {
    let id = block["id"].as_str();
    id.filter(|_| text(&block["type"]).ends_with("_tool_use"))
}

/// The call's id, if this is the result of one.
fn hosted_result(block: &Value) -> Option<&str> {
    let id = block["tool_use_id"].as_str();
    id.filter(|_| text(&block["type"]).ends_with("_tool_result"))
}

/// A paused call gets its result in the next reply, and only one of the two may have kept its
/// blocks.
fn drop_results_without_calls(blocks: &mut Vec<(Role, Value)>) {
    let mut called = HashSet::new();
    blocks.retain(|(_, block)| {
        called.extend(hosted_call(block).map(str::to_owned));
        hosted_result(block).is_none_or(|id| called.contains(id))
    });
}

/// A call may still be open while only results follow it, but not once the user has spoken.
fn drop_calls_without_results(blocks: &mut Vec<(Role, Value)>) {
    let results = blocks.iter().filter_map(|(_, block)| hosted_result(block));
    let answered: HashSet<_> = results.map(str::to_owned).collect();
    let is_speech =
        |(role, block): &(Role, Value)| *role == Role::User && block["type"] != "tool_result";
    let last_speech = blocks.iter().rposition(is_speech).unwrap_or(0);
    let is_unanswered = |(_, block): &mut (Role, Value)| {
        hosted_call(block).is_some_and(|id| !answered.contains(id))
    };
    blocks
        .extract_if(..last_speech, is_unanswered)
        .for_each(drop);
}

fn result(call: &Call<'_>) -> Value {
    let text = call.result.content.text();
    let content = if call.attachments.is_empty() {
        (!text.trim().is_empty()).then(|| Value::from(text))
    } else {
        let parts = call.attachments.iter().filter_map(part);
        Some(
            text_block(text, Map::new())
                .into_iter()
                .chain(parts)
                .collect(),
        )
    };
    let block = json!({
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": content,
        "is_error": call.result.is_error,
    });
    without_nulls(block).into()
}

pub(super) fn content(said: &AssistantMessage<'_>, shown: &str) -> Vec<Value> {
    let block = |block| match block {
        Block::Text(text, fields) => text_block(text, fields),
        Block::Call(call, _) => {
            let input: Value = serde_json::from_str(call.arguments).unwrap_or_else(|_| json!({}));
            Some(json!({ "type": "tool_use", "id": call.id, "name": call.name, "input": input }))
        }
        Block::Opaque(block) => Some(block),
    };
    layout::blocks(said, Some(shown))
        .into_iter()
        .filter_map(block)
        .collect()
}

/// Blank text is refused.
fn text_block(text: &str, mut fields: Map<String, Value>) -> Option<Value> {
    fields.extend([
        ("type".to_owned(), "text".into()),
        ("text".to_owned(), text.into()),
    ]);
    (!text.trim().is_empty()).then(|| fields.into())
}

fn part(attachment: &Attachment<'_>) -> Option<Value> {
    Some(match attachment {
        Attachment::Text(text) => return text_block(text, Map::new()),
        Attachment::PictureAt(url) => {
            json!({ "type": "image", "source": { "type": "url", "url": url } })
        }
        Attachment::Picture(data) => json!({ "type": "image", "source": source(data) }),
        Attachment::Pdf { data, .. } => json!({ "type": "document", "source": source(data) }),
    })
}

fn source(data: &Encoded<'_>) -> Value {
    json!({ "type": "base64", "media_type": data.media_type, "data": data.base64 })
}
