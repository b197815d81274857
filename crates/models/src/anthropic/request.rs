//! The body of a Messages request.

use std::collections::BTreeSet;

use retinue_config::{Reasoning, ToolChoice};
use retinue_proto::ids;
use serde_json::{Map, Value, json};

use super::messages::{content, messages};
use crate::{
    concessions::Concession,
    history::{self, HistoryItem},
    layout,
    options::without_nulls,
    wire::{Request, items, text},
};

/// The API requires a cap. This one every current model takes, and those that think longest twice
/// as much.
const DEFAULT_MAX_TOKENS: u32 = 32_000;
/// For a model that has refused a higher one.
const MODEST_MAX_TOKENS: u32 = 8192;

pub(crate) fn body(request: &Request<'_>) -> Map<String, Value> {
    let prompt = request.prompt;
    let turns = history::turns(request, ids::is_valid);
    let shown = layout::shown(request);
    let (tools, tool_choice) = tools(request, &turns);
    let (thinking, effort) = thinking(request, &turns, &shown);
    let format = request
        .output_schema()
        .filter(is_enforceable)
        .map(|schema| json!({ "type": "json_schema", "schema": schema }));
    let output_config = without_nulls(json!({ "effort": effort, "format": format }));
    let thinks = thinking
        .as_ref()
        .is_some_and(|thinking| thinking["type"] != "disabled");
    // One cache point after the fixed instructions and tools, which every task of an agent shares,
    // one after a template's text, and one at the end.
    let cached = request.cache_hint(json!({ "type": "ephemeral" }));
    let (fixed, templated) = prompt
        .system
        .split_at(prompt.templated_from.unwrap_or(prompt.system.len()));
    let system: Vec<_> = [fixed, templated]
        .into_iter()
        .filter(|text| !text.trim().is_empty())
        .map(|text| without_nulls(json!({ "type": "text", "text": text, "cache_control": cached })))
        .collect();
    let mut body = without_nulls(json!({
        "model": request.model.name,
        "max_tokens": max_tokens(request, effort),
        "stream": true,
        "system": Some(system).filter(|system| !system.is_empty()),
        "cache_control": cached,
        "tools": Some(tools).filter(|tools| !tools.is_empty()),
        "tool_choice": tool_choice,
        "thinking": thinking,
        "output_config": Some(output_config).filter(|config| !config.is_empty()),
        "temperature": request.temperature().filter(|_| !thinks),
    }));
    body.insert("messages".to_owned(), messages(&turns, &shown).into());
    request.add_model_options(&mut body);
    body
}

/// The `thinking` settings, and the effort.
fn thinking(
    request: &Request<'_>,
    turns: &[HistoryItem<'_>],
    shown: &str,
) -> (Option<Value>, Option<&'static str>) {
    match request.reasoning() {
        None => (None, None),
        Some(Reasoning::Effort("none")) => (Some(json!({ "type": "disabled" })), None),
        // A call cannot be forced on a model that thinks.
        Some(_) if request.tool_choice().forces_a_call() => (None, None),
        Some(Reasoning::Effort(effort)) => {
            let mut settings = json!({ "type": "adaptive" });
            if !request.concedes(Concession::NoReasoningSummary) {
                settings["display"] = "summarized".into();
            }
            let effort = if *effort == "minimal" { "low" } else { effort };
            (Some(settings), Some(effort))
        }
        Some(Reasoning::Verbatim(settings)) => {
            let is_allowed = settings["type"] != "enabled" || may_think(turns, shown);
            (is_allowed.then(|| settings.clone()), None)
        }
    }
}

fn max_tokens(request: &Request<'_>, effort: Option<&str>) -> u32 {
    let usual = match effort {
        Some("xhigh" | "max") => 2 * DEFAULT_MAX_TOKENS,
        _ => DEFAULT_MAX_TOKENS,
    };
    let cap = request.prompt.max_output_tokens.unwrap_or(usual);
    if request.concedes(Concession::NoOutputCap) {
        cap.min(MODEST_MAX_TOKENS)
    } else {
        cap
    }
}

/// A history with calls can be refused unless some tools are declared, so an agent with none
/// declares and forbids them.
fn tools(request: &Request<'_>, turns: &[HistoryItem<'_>]) -> (Vec<Value>, Option<Value>) {
    let own = request.prompt.tools.iter().map(|tool| {
        json!({
            "name": tool.name,
            "description": tool.description,
            "input_schema": tool.input.portable_json(),
        })
    });
    let tools: Vec<_> = own
        .chain(request.hosted_tools(json!({ "type": "web_search_20250305", "name": "web_search" })))
        .collect();
    let calls = turns.iter().flat_map(|turn| {
        if let HistoryItem::Assistant(said) = turn {
            &said.calls[..]
        } else {
            &[]
        }
    });
    let called: BTreeSet<_> = calls.map(|call| &call.name).collect();
    if !tools.is_empty() || called.is_empty() {
        let choice = match request.tool_choice() {
            ToolChoice::Auto => None,
            ToolChoice::Required => Some(json!({ "type": "any" })),
            ToolChoice::None => Some(json!({ "type": "none" })),
            ToolChoice::Tool(name) => Some(json!({ "type": "tool", "name": name })),
        };
        return (tools, choice);
    }
    let retired = |name| {
        json!({
            "name": name,
            "description": "No longer available.",
            "input_schema": { "type": "object" },
        })
    };
    (
        called.into_iter().map(retired).collect(),
        Some(json!({ "type": "none" })),
    )
}

/// With a thinking budget, a turn in the middle of its calls must be this provider's, and have
/// begun with thinking.
fn may_think(turns: &[HistoryItem<'_>], shown: &str) -> bool {
    let steps = turns.iter().rev().map_while(|turn| {
        if let HistoryItem::Assistant(said) = turn {
            Some(said)
        } else {
            None
        }
    });
    let began_thinking = |said| {
        content(said, shown)
            .first()
            .is_some_and(|block| text(&block["type"]).ends_with("thinking"))
    };
    steps.clone().all(|said| said.own) && steps.last().is_none_or(began_thinking)
}

/// Whether a schema keeps to the keywords that the API can enforce. It refuses a request with any
/// other.
fn is_enforceable(schema: &Value) -> bool {
    let Some(keywords) = schema.as_object() else {
        return false;
    };
    let closed = schema["type"] != "object" || schema["additionalProperties"] == false;
    let is_typed = ["type", "anyOf"]
        .iter()
        .any(|keyword| keywords.contains_key(*keyword));
    closed
        && is_typed
        && keywords
            .iter()
            .all(|(keyword, value)| match keyword.as_str() {
                "type" | "required" | "enum" | "const" | "title" | "description" => true,
                "additionalProperties" => *value == false,
                "items" => is_enforceable(value),
                "properties" => value
                    .as_object()
                    .is_some_and(|properties| properties.values().all(is_enforceable)),
                "anyOf" => items(value).iter().all(is_enforceable),
                _ => false,
            })
}
