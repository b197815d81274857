//! Stand-ins for Responses and Messages that refuse what the real APIs are documented to refuse.

use std::collections::HashSet;

use retinue_proto::ids;
use serde_json::{Value, json};

use super::{Answer, Hit, items, text};

macro_rules! require {
    ($condition:expr, $($fault:tt)*) => {
        if !$condition {
            return Err(format!($($fault)*));
        }
    };
}

/// A block of a reply, in either format.
#[derive(Clone)]
pub enum Block {
    Thinking(&'static str),
    Text(&'static str),
    Call(&'static str, Value),
    /// The work of a hosted tool, after which the provider pauses.
    Search,
    /// The result of the search that the request has left open, if there is one.
    Found,
}

pub fn check_responses(hit: &Hit) -> Result<(), String> {
    let body = &hit.body;
    require!(
        hit.path == "/responses"
            && body["store"] == false
            && body["max_output_tokens"]
                .as_u64()
                .is_none_or(|cap| cap >= 16),
        "bad settings"
    );
    for tool in items(&body["tools"])
        .iter()
        .filter(|tool| tool["type"] == "function")
    {
        require!(
            tool["strict"] == false && ids::is_valid(text(&tool["name"])),
            "a tool that strict mode refuses: {tool}"
        );
    }
    let input = items(&body["input"]);
    let mut open = HashSet::new();
    for (index, item) in input.iter().enumerate() {
        let follows_reasoning = input[..index]
            .iter()
            .rev()
            .take_while(|item| item["role"] != "user" && item["type"] != "function_call_output");
        let follows_reasoning = { follows_reasoning }.any(|item| item["type"] == "reasoning");
        match item["type"].as_str() {
            Some("reasoning") => {
                require!(
                    item["encrypted_content"] == "sealed",
                    "reasoning that is not stored or not ours: {item}"
                );
                require!(
                    input
                        .get(index + 1)
                        .is_some_and(|next| next["id"].is_string()),
                    "reasoning without its following item"
                );
            }
            Some("function_call") => {
                require!(
                    (1..=64).contains(&text(&item["call_id"]).len())
                        && open.insert(&item["call_id"]),
                    "a bad call id: {item}"
                );
                require!(
                    item["id"].is_null() || follows_reasoning,
                    "a call without its reasoning: {item}"
                );
            }
            Some("function_call_output") => {
                require!(
                    open.remove(&item["call_id"]),
                    "an output without its call: {item}"
                )
            }
            Some("message") => {
                let kinds: &[&str] = if item["role"] == "user" {
                    &["input_text", "input_image", "input_file"]
                } else {
                    &["output_text"]
                };
                require!(
                    items(&item["content"])
                        .iter()
                        .all(|part| kinds.contains(&text(&part["type"]))),
                    "a part of the wrong kind: {item}"
                );
            }
            _ => return Err(format!("an unknown item: {item}")),
        }
    }
    require!(open.is_empty(), "calls without outputs");
    let last = input.last().ok_or("no input")?;
    require!(
        last["role"] == "user" || last["type"] == "function_call_output",
        "a prefill"
    );
    Ok(())
}

pub fn responses(blocks: &[Block]) -> Answer {
    let events = blocks.iter().flat_map(|block| {
        let id = fastrand::u32(..);
        let (delta, item) = match block {
            Block::Thinking(thought) => (
                json!({ "type": "response.reasoning_summary_text.delta", "delta": thought }),
                json!({
                    "type": "reasoning",
                    "id": format!("rs_{id}"),
                    "summary": [{ "type": "summary_text", "text": thought }],
                    "encrypted_content": "sealed",
                }),
            ),
            Block::Text(said) => (
                json!({ "type": "response.output_text.delta", "delta": said }),
                json!({
                    "type": "message",
                    "id": format!("msg_{id}"),
                    "phase": "commentary",
                    "content": [{ "type": "output_text", "text": said }],
                }),
            ),
            Block::Call(name, arguments) => (
                json!({
                    "type": "response.function_call_arguments.delta",
                    "delta": arguments.to_string(),
                }),
                json!({
                    "type": "function_call",
                    "id": format!("fc_{id}"),
                    "call_id": format!("resp.{id}"),
                    "name": name,
                    "arguments": arguments.to_string(),
                }),
            ),
            Block::Search | Block::Found => unreachable!("only Messages pauses"),
        };
        [
            delta,
            json!({ "type": "response.output_item.done", "item": item }),
        ]
    });
    let usage = json!({
        "input_tokens": 10,
        "output_tokens": 5,
        "input_tokens_details": { "cached_tokens": 4 },
    });
    Answer::events(events.chain([json!({
        "type": "response.completed",
        "response": { "status": "completed", "usage": usage },
    })]))
}

/// A signature covers the system prompt and the tools, as it does on the newest models.
fn signature(body: &Value) -> String {
    format!(
        "sig-{:x}",
        ids::digest(
            0,
            [
                body["system"].to_string().as_str(),
                &body["tools"].to_string()
            ]
        )
    )
}

pub fn check_messages(hit: &Hit) -> Result<(), String> {
    let body = &hit.body;
    let messages = items(&hit.body["messages"]);
    require!(
        hit.path == "/v1/messages"
            && !hit.header("anthropic-version").is_empty()
            && body["max_tokens"].is_u64(),
        "bad settings"
    );
    require!(
        body["thinking"].is_null() || body["temperature"].is_null(),
        "temperature with thinking"
    );
    require!(
        body.to_string().matches("cache_control").count() <= 4,
        "too many cache points"
    );
    let mut open = Vec::new();
    let mut ids = HashSet::new();
    for (index, message) in messages.iter().enumerate() {
        let blocks = items(&message["content"]);
        require!(
            message["role"] == ["user", "assistant"][index % 2] && !blocks.is_empty(),
            "out of turn or empty: {message}"
        );
        let answered: Vec<_> = blocks
            .iter()
            .take_while(|block| block["type"] == "tool_result")
            .map(|block| &block["tool_use_id"])
            .collect();
        require!(
            answered == std::mem::take(&mut open),
            "results must come first and match the calls: {message}"
        );
        for block in &blocks[answered.len()..] {
            match text(&block["type"]) {
                "text" => require!(!text(&block["text"]).trim().is_empty(), "blank text"),
                "thinking" => require!(
                    block["signature"] == signature(body),
                    "an invalid signature: {block}"
                ),
                "tool_use" => {
                    require!(
                        ids::is_valid(text(&block["id"]))
                            && ids.insert(&block["id"])
                            && block["input"].is_object(),
                        "a bad call: {block}"
                    );
                    require!(body["tools"].is_array(), "calls without tools");
                    open.push(&block["id"]);
                }
                "image" | "document" | "server_tool_use" | "web_search_tool_result" => {}
                _ => return Err(format!("an unknown block: {block}")),
            }
        }
    }
    let last = messages.last().ok_or("no messages")?;
    let ends_in_a_search = items(&last["content"]).last().is_some_and(|block| {
        ["server_tool_use", "web_search_tool_result"].contains(&text(&block["type"]))
    });
    require!(
        open.is_empty() && (last["role"] == "user" || ends_in_a_search),
        "a prefill"
    );
    open_search(body)?;
    let in_tool_turn = last["content"][0]["type"] == "tool_result";
    require!(
        body["thinking"]["type"] != "enabled"
            || !in_tool_turn
            || messages[messages.len() - 2]["content"][0]["type"] == "thinking",
        "no thinking before the calls"
    );
    Ok(())
}

/// A search must have its result before the user speaks again, and a result its search.
fn open_search(body: &Value) -> Result<Option<&Value>, String> {
    let mut open = Vec::new();
    for message in items(&body["messages"]) {
        for block in items(&message["content"]) {
            match text(&block["type"]) {
                "server_tool_use" => open.push(&block["id"]),
                "web_search_tool_result" => {
                    require!(
                        open.pop() == Some(&block["tool_use_id"]),
                        "a result without its search"
                    )
                }
                "text" | "image" | "document" if message["role"] == "user" => {
                    require!(open.is_empty(), "a search without its result")
                }
                _ => {}
            }
        }
    }
    Ok(open.pop())
}

pub fn messages(hit: &Hit, blocks: &[Block]) -> Answer {
    let search = open_search(&hit.body).unwrap();
    let given = blocks
        .iter()
        .filter(|block| search.is_some() || !matches!(block, Block::Found));
    let content = given.enumerate().flat_map(|(index, block)| {
        let (start, deltas) = match block {
            Block::Thinking(thought) => (
                json!({ "type": "thinking", "thinking": "", "signature": "" }),
                vec![
                    json!({ "type": "thinking_delta", "thinking": thought }),
                    json!({ "type": "signature_delta", "signature": signature(&hit.body) }),
                ],
            ),
            Block::Text(said) => (
                json!({ "type": "text", "text": "" }),
                vec![json!({
                    "type": "text_delta",
                    "text": said,
                })],
            ),
            Block::Call(name, arguments) => (
                json!({
                    "type": "tool_use",
                    "id": format!("toolu_{}", fastrand::u32(..)),
                    "name": name,
                    "input": {},
                }),
                vec![json!({ "type": "input_json_delta", "partial_json": arguments.to_string() })],
            ),
            Block::Found => (
                json!({ "type": "web_search_tool_result", "tool_use_id": search, "content": [] }),
                Vec::new(),
            ),
            Block::Search => (
                json!({
                    "type": "server_tool_use",
                    "id": format!("srvtoolu_{}", fastrand::u32(..)),
                    "name": "web_search",
                    "input": {},
                }),
                vec![json!({ "type": "input_json_delta", "partial_json": r#"{"query":"news"}"# })],
            ),
        };
        let deltas = deltas.into_iter().map(move |delta| {
            json!({
                "type": "content_block_delta",
                "index": index,
                "delta": delta,
            })
        });
        let start = json!({
            "type": "content_block_start",
            "index": index,
            "content_block": start,
        });
        [start].into_iter().chain(deltas).chain([json!({
            "type": "content_block_stop",
            "index": index,
        })])
    });
    let stop_reason = match blocks.last() {
        Some(Block::Call(..)) => "tool_use",
        Some(Block::Search) => "pause_turn",
        _ => "end_turn",
    };
    let usage = json!({
        "input_tokens": 3,
        "cache_read_input_tokens": 4,
        "cache_creation_input_tokens": 3,
        "output_tokens": 1,
    });
    let end = json!({
        "type": "message_delta",
        "delta": { "stop_reason": stop_reason },
        "usage": { "output_tokens": 5, "input_tokens": null },
    });
    let start = [
        json!({ "type": "message_start", "message": { "usage": usage } }),
        json!({ "type": "ping" }),
    ];
    Answer::events(
        start
            .into_iter()
            .chain(content)
            .chain([end, json!({ "type": "message_stop" })]),
    )
}
