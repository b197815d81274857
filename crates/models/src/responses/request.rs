//! The body of a Responses request.

use retinue_config::{Reasoning, ToolChoice};
use serde_json::{Map, Value, json};

use crate::{
    attachments::Attachment,
    concessions::Concession,
    history::{self, AssistantMessage, HistoryItem},
    layout::{self, Block},
    options::without_nulls,
    wire::Request,
};

/// The API refuses a lower cap.
const MIN_OUTPUT_TOKENS: u32 = 16;

pub(crate) fn body(request: &Request<'_>) -> Map<String, Value> {
    let prompt = request.prompt;
    // Strict mode, which is the default here, refuses ordinary schemas.
    let functions = prompt.tools.iter().map(|tool| {
        json!({
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.input.portable_json(),
            "strict": false,
        })
    });
    let tools: Vec<_> = functions
        .chain(request.hosted_tools(json!({ "type": "web_search" })))
        .collect();
    let reasoning = request.reasoning().map(|reasoning| match reasoning {
        Reasoning::Effort("none") => json!({ "effort": "none" }),
        Reasoning::Effort(effort) if request.concedes(Concession::NoReasoningSummary) => {
            json!({ "effort": effort })
        }
        Reasoning::Effort(effort) => json!({ "effort": effort, "summary": "auto" }),
        Reasoning::Verbatim(settings) => settings.clone(),
    });
    let format = request.output_schema().map(|schema| {
        json!({
            "format": {
                "type": "json_schema",
                "name": "answer",
                "schema": schema,
                "strict": false,
            },
        })
    });
    let tool_choice = match request.tool_choice() {
        ToolChoice::Auto => Value::Null,
        ToolChoice::Required => "required".into(),
        ToolChoice::None => "none".into(),
        ToolChoice::Tool(name) => json!({ "type": "function", "name": name }),
    };
    let mut body = without_nulls(json!({
        "model": request.model.name,
        "tool_choice": tool_choice,
        "tools": Some(tools).filter(|tools| !tools.is_empty()),
        "stream": true,
        "store": false,
        "include": reasoning.as_ref().map(|_| ["reasoning.encrypted_content"]),
        "reasoning": reasoning,
        "text": format,
        "prompt_cache_key": request.cache_hint(prompt.conversation.as_str()),
        "temperature": request.temperature(),
        "max_output_tokens": request.output_cap().map(|cap| cap.max(MIN_OUTPUT_TOKENS)),
    }));
    // As a message, because the newest models put `instructions` last and never cache them.
    let system = Some(&prompt.system)
        .filter(|system| !system.is_empty())
        .map(|system| json!({ "type": "message", "role": "system", "content": system }));
    let turns = history::turns(request, |id| id.len() <= 64);
    let messages = system.into_iter().chain(turns.iter().flat_map(input));
    body.insert("input".to_owned(), messages.collect());
    request.add_model_options(&mut body);
    body
}

fn input(turn: &HistoryItem<'_>) -> Vec<Value> {
    match turn {
        HistoryItem::User(text, attachments) => {
            vec![json!({ "type": "message", "role": "user", "content": parts(text, attachments) })]
        }
        HistoryItem::Note(text) => input(&HistoryItem::User(text, Vec::new())),
        HistoryItem::Assistant(said) => {
            let results = said.calls.iter().map(|call| {
                let text = call.result.content.text();
                let output = match &call.attachments[..] {
                    [] => Value::from(text),
                    attachments => parts(text, attachments),
                };
                json!({ "type": "function_call_output", "call_id": call.id, "output": output })
            });
            output(said).into_iter().chain(results).collect()
        }
    }
}

fn text_part(text: &str) -> Value {
    json!({ "type": "input_text", "text": text })
}

fn parts(text: &str, attachments: &[Attachment<'_>]) -> Value {
    let text = (!text.is_empty() || attachments.is_empty()).then(|| text_part(text));
    text.into_iter()
        .chain(attachments.iter().map(part))
        .collect()
}

fn part(attachment: &Attachment<'_>) -> Value {
    let picture = |url: &str| json!({ "type": "input_image", "image_url": url, "detail": "auto" });
    match attachment {
        Attachment::Text(text) => text_part(text),
        Attachment::PictureAt(url) => picture(url),
        Attachment::Picture(data) => picture(&data.data_url()),
        Attachment::Pdf { name, data } => {
            json!({ "type": "input_file", "filename": name, "file_data": data.data_url() })
        }
    }
}

fn output(said: &AssistantMessage<'_>) -> Vec<Value> {
    let blocks = layout::blocks(said, None);
    // An item's id ties it to the reasoning before it, so ids go back with that reasoning or not at
    // all.
    let tied = blocks
        .iter()
        .any(|block| matches!(block, Block::Opaque(item) if item["type"] == "reasoning"));
    let item = |block| match block {
        Block::Text("", _) => None,
        Block::Text(text, fields) => Some(
            without_nulls(match fields.get("id").filter(|_| tied) {
                Some(id) => json!({
                    "type": "message", "role": "assistant", "id": id,
                    "status": "completed", "phase": fields.get("phase"),
                    "content": [{ "type": "output_text", "text": text, "annotations": [] }],
                }),
                None => json!({
                    "type": "message",
                    "role": "assistant",
                    "content": text,
                    "phase": fields.get("phase"),
                }),
            })
            .into(),
        ),
        Block::Call(call, fields) => {
            let id = fields.get("id").filter(|_| tied);
            Some(
                without_nulls(json!({
                    "type": "function_call",
                    "id": id,
                    "call_id": call.id,
                    "name": call.name,
                    "arguments": call.arguments,
                }))
                .into(),
            )
        }
        Block::Opaque(mut item) => {
            if !tied && item["type"] == "message" {
                item.as_object_mut()?.remove("id");
            }
            Some(item)
        }
    };
    let mut items: Vec<Value> = blocks.into_iter().filter_map(item).collect();
    // Reasoning is refused without the item that followed it.
    while items.pop_if(|item| item["type"] == "reasoning").is_some() {}
    items
}
