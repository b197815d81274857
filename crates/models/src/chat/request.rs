//! The body of a Chat Completions request.

use std::borrow::Cow;

use retinue_config::{Reasoning, ToolChoice};
use serde::Serialize;
use serde_json::{Map, Value, json, value::RawValue};

use crate::{
    attachments::Attachment,
    concessions::Concession,
    history::{self, AssistantMessage, HistoryItem},
    options::without_nulls,
    wire::Request,
};

#[derive(Serialize)]
pub(crate) struct Body<'a> {
    model: &'a str,
    messages: Vec<Message<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Function<Declared<'a>>>,
    stream: bool,
    #[serde(flatten)]
    options: Map<String, Value>,
}

#[derive(Serialize)]
#[serde(tag = "role", rename_all = "lowercase")]
enum Message<'a> {
    System {
        content: &'a str,
    },
    User {
        content: Cow<'a, str>,
    },
    #[serde(rename = "user")]
    UserWithParts {
        content: Vec<Value>,
    },
    Assistant {
        content: Option<&'a str>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tool_calls: Vec<Call<'a>>,
        #[serde(flatten)]
        attached: Map<String, Value>,
    },
    Tool {
        tool_call_id: Cow<'a, str>,
        content: Cow<'a, str>,
    },
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct Function<T> {
    function: T,
}

#[derive(Serialize)]
struct Declared<'a> {
    name: &'a str,
    description: &'a str,
    parameters: &'a RawValue,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct Call<'a> {
    id: Cow<'a, str>,
    function: Called<'a>,
    #[serde(flatten)]
    attached: Map<String, Value>,
}

#[derive(Serialize)]
struct Called<'a> {
    name: Cow<'a, str>,
    arguments: &'a str,
}

pub(crate) fn body<'a>(request: &Request<'a>) -> Body<'a> {
    let prompt = request.prompt;
    let tools = prompt.tools.iter().map(|tool| Function {
        function: Declared {
            name: &tool.name,
            description: &tool.description,
            parameters: tool.input.portable_json(),
        },
    });
    let mut messages = Vec::from_iter((!prompt.system.is_empty()).then_some(Message::System {
        content: &prompt.system,
    }));
    add_turns(&mut messages, request);
    Body {
        model: &request.model.name,
        messages,
        tools: tools.collect(),
        stream: true,

        options: options(request),
    }
}

/// Many chat templates want the user and the assistant to speak strictly in turn, and count neither
/// calls nor results.
fn add_turns<'a>(messages: &mut Vec<Message<'a>>, request: &Request<'a>) {
    let mut awaits_answer = false;
    for turn in history::turns(request, |_| true) {
        let follows_results = matches!(messages.last(), Some(Message::Tool { .. }));
        match turn {
            HistoryItem::User(text, attachments) => {
                if follows_results || awaits_answer {
                    messages.push(no_answer());
                }
                add_user(messages, text, &attachments.iter().collect::<Vec<_>>());
                awaits_answer = true;
            }
            HistoryItem::Note(text) => {
                if follows_results {
                    messages.push(no_answer());
                }
                add_user(messages, text, &[]);
            }
            HistoryItem::Assistant(said) => {
                add_step(messages, &said, request);
                awaits_answer = add_media_of_results(messages, &said);
            }
        }
    }
}

/// A result can only be text here, so pictures and PDFs follow in the user's role. Returns whether
/// there were any.
fn add_media_of_results(messages: &mut Vec<Message<'_>>, said: &AssistantMessage<'_>) -> bool {
    let with_media = said
        .calls
        .iter()
        .filter(|call| texts_of(&call.attachments).is_none());
    let attachments: Vec<_> = with_media.flat_map(|call| &call.attachments).collect();
    if attachments.is_empty() {
        return false;
    }
    messages.push(aside("[The files of these results follow.]"));
    add_user(
        messages,
        "[From the results above, and not from the user:]",
        &attachments,
    );
    true
}

/// `None` unless all of them are text, which many servers take only as one string.
fn texts_of<'a, 'b: 'a>(
    attachments: impl IntoIterator<Item = &'a Attachment<'b>>,
) -> Option<Vec<&'a str>> {
    let text = |attachment: &'a Attachment<'b>| match attachment {
        Attachment::Text(text) => Some(text.as_str()),
        _ => None,
    };
    attachments.into_iter().map(text).collect()
}

fn joined<'a>(text: &'a str, more: &[&str]) -> Cow<'a, str> {
    match (text, more) {
        (_, []) => text.into(),
        ("", _) => more.join("\n\n").into(),
        _ => format!("{text}\n\n{}", more.join("\n\n")).into(),
    }
}

fn no_answer() -> Message<'static> {
    aside("[No answer was given here.]")
}

fn aside(text: &'static str) -> Message<'static> {
    Message::Assistant {
        content: Some(text),
        tool_calls: Vec::new(),
        attached: Map::new(),
    }
}

/// It joins a message in the user's role that comes just before it.
fn add_user<'a>(messages: &mut Vec<Message<'a>>, text: &'a str, attachments: &[&Attachment<'_>]) {
    let plain = texts_of(attachments.iter().copied()).map(|more| joined(text, &more));
    let parts = || {
        let text = (!text.is_empty()).then(|| text_part(text));
        text.into_iter()
            .chain(attachments.iter().copied().map(part))
    };
    match (messages.last_mut(), plain) {
        (Some(Message::User { content }), Some(plain)) => content.to_mut().extend(["\n\n", &plain]),
        (Some(Message::User { content }), None) => {
            let content = [text_part(content)].into_iter().chain(parts()).collect();
            messages.pop();
            messages.push(Message::UserWithParts { content });
        }
        (Some(Message::UserWithParts { content }), _) => content.extend(parts()),
        (_, Some(content)) => messages.push(Message::User { content }),
        (_, None) => messages.push(Message::UserWithParts {
            content: parts().collect(),
        }),
    }
}

fn text_part(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}

fn part(attachment: &Attachment<'_>) -> Value {
    let picture = |url: &str| json!({ "type": "image_url", "image_url": { "url": url } });
    match attachment {
        Attachment::Text(text) => text_part(text),
        Attachment::PictureAt(url) => picture(url),
        Attachment::Picture(data) => picture(&data.data_url()),
        Attachment::Pdf { name, data } => {
            json!({ "type": "file", "file": { "filename": name, "file_data": data.data_url() } })
        }
    }
}

fn add_step<'a>(
    messages: &mut Vec<Message<'a>>,
    said: &AssistantMessage<'a>,
    request: &Request<'_>,
) {
    let calls = said.calls.iter().map(|call| Call {
        id: call.id.clone(),
        function: Called {
            name: call.name.clone(),
            arguments: call.arguments,
        },
        attached: history::attached(call.provider_json, said.own),
    });
    let mut tool_calls: Vec<_> = calls.collect();
    if let Some(first) = tool_calls
        .first_mut()
        .filter(|_| request.model.provider.name == "gemini" || request.is_at("googleapis.com"))
    {
        // Gemini refuses a step without its signature, and documents this value for steps that it
        // did not make.
        let unsigned =
            json!({ "google": { "thought_signature": "skip_thought_signature_validator" } });
        first.attached.entry("extra_content").or_insert(unsigned);
    }
    let content = Some(said.reply.text.as_str()).filter(|text| !text.is_empty());
    let attached = reasoning_of(said, request);
    messages.push(Message::Assistant {
        content,
        tool_calls,
        attached,
    });
    for call in &said.calls {
        let more =
            texts_of(&call.attachments).unwrap_or_else(|| vec!["[Its files follow the results.]"]);
        messages.push(Message::Tool {
            tool_call_id: call.id.clone(),
            content: joined(call.result.content.text(), &more),
        });
    }
}

fn reasoning_of(said: &AssistantMessage<'_>, request: &Request<'_>) -> Map<String, Value> {
    if request.concedes(Concession::NoReplayedReasoning) {
        return Map::new();
    }
    let mut fields = history::attached(&said.reply.provider_json, said.own);
    if request.concedes(Concession::EmptyReasoningContent) && !said.calls.is_empty() {
        fields.entry("reasoning_content").or_insert("".into());
    }
    fields
}

fn options(request: &Request<'_>) -> Map<String, Value> {
    let is_openai = request.is_at("openai.com") || request.is_at("azure.com");
    let limit_key = if is_openai != request.concedes(Concession::OtherNameForOutputCap) {
        "max_completion_tokens"
    } else {
        "max_tokens"
    };
    let is_openrouter =
        request.model.provider.name == "openrouter" || request.is_at("openrouter.ai");
    let is_claude_on_openrouter = is_openrouter && request.model.name.starts_with("anthropic/");
    // Elsewhere a response format is a grammar for the whole reply, which leaves no way to call a
    // tool.
    let schema = request
        .output_schema()
        .filter(|_| is_openai || request.prompt.tools.is_empty());
    let tool_choice = match request.tool_choice() {
        ToolChoice::Auto => Value::Null,
        ToolChoice::Required => "required".into(),
        ToolChoice::None => "none".into(),
        ToolChoice::Tool(name) => json!({ "type": "function", "function": { "name": name } }),
    };
    let asks_for_usage = !request.concedes(Concession::NoStreamOptions);
    let cached = request.cache_hint(json!({ "type": "ephemeral" }));
    let mut options = without_nulls(json!({
        "stream_options": asks_for_usage.then(|| json!({ "include_usage": true })),
        "tool_choice": tool_choice,
        "temperature": request.temperature(),
        // OpenAI's reasoning models refuse the old name, and many other servers know no other.
        (limit_key): request.output_cap(),
        "response_format": schema.map(|schema| json!({
            "type": "json_schema",
            "json_schema": { "name": "answer", "schema": schema, "strict": false },
        })),
        // Anthropic's models cache only when asked to.
        "cache_control": cached.filter(|_| is_claude_on_openrouter),
    }));
    match request.reasoning() {
        Some(Reasoning::Effort(effort)) => {
            options.insert("reasoning_effort".to_owned(), (*effort).into());
        }
        Some(Reasoning::Verbatim(settings)) => {
            options.insert("reasoning".to_owned(), settings.clone());
        }
        None => {}
    }
    // This format has no hosted tools, only fields of the request that switch them on.
    if !request.prompt.hosted_tools.is_empty() {
        options.extend(
            request
                .hosted_tools(json!({ "web_search_options": {} }))
                .into_iter()
                .flat_map(without_nulls),
        );
    }
    request.add_model_options(&mut options);
    options
}
