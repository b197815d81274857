//! The body of a Chat Completions request.

use std::borrow::Cow;

use retinue_agent::{Item, Prompt};
use retinue_config::{HttpApi, Model};
use serde::Serialize;
use serde_json::{Map, Value, value::RawValue};

use crate::history::{self, CallIds};

#[derive(Serialize)]
struct Body<'a> {
    model: &'a str,
    messages: Vec<Message<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Function<Declared<'a>>>,
    stream: bool,
    stream_options: StreamOptions,
    #[serde(flatten)]
    options: Map<String, Value>,
}

#[derive(Serialize)]
struct StreamOptions {
    include_usage: bool,
}

#[derive(Serialize)]
#[serde(tag = "role", rename_all = "lowercase")]
enum Message<'a> {
    System {
        content: &'a str,
    },
    User {
        content: &'a str,
    },
    Assistant {
        content: Option<&'a str>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tool_calls: Vec<Call<'a>>,
        #[serde(flatten)]
        attached: Map<String, Value>,
    },
    Tool {
        tool_call_id: &'a str,
        content: &'a str,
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
    id: &'a str,
    function: Called<'a>,
    #[serde(flatten)]
    attached: Map<String, Value>,
}

#[derive(Serialize)]
struct Called<'a> {
    name: Cow<'a, str>,
    arguments: &'a str,
}

pub(super) fn body(api: &HttpApi, model: &Model, prompt: &Prompt) -> serde_json::Result<Vec<u8>> {
    let tools = prompt.tools.iter().map(|tool| Function {
        function: Declared { name: &tool.name, description: &tool.description, parameters: tool.input.json() },
    });
    serde_json::to_vec(&Body {
        model: &model.name,
        messages: messages(model, prompt),
        tools: tools.collect(),
        stream: true,
        stream_options: StreamOptions { include_usage: true },
        options: options(api, prompt),
    })
}

fn messages<'a>(model: &Model, prompt: &'a Prompt) -> Vec<Message<'a>> {
    let mut messages =
        Vec::from_iter((!prompt.system.is_empty()).then_some(Message::System { content: &prompt.system }));
    let mut call_ids = CallIds::default();
    for item in &prompt.items {
        match &**item {
            Item::User(text) => messages.push(Message::User { content: text }),
            Item::Step { reply, .. } if reply.text.is_empty() && reply.calls.is_empty() => {}
            Item::Step { reply, results } => {
                let own = history::is_own(reply, model);
                let ids = call_ids.of(reply, own);
                let tool_calls = reply.calls.iter().zip(&ids).map(|(call, id)| Call {
                    id,
                    function: Called { name: history::tool_name(call), arguments: history::arguments(call) },
                    attached: history::attached(&call.provider_json, own),
                });
                messages.push(Message::Assistant {
                    content: Some(reply.text.as_str()).filter(|text| !text.is_empty()),
                    tool_calls: tool_calls.collect(),
                    attached: history::attached(&reply.provider_json, own),
                });
                messages.extend(
                    ids.iter()
                        .zip(results)
                        .map(|(id, result)| Message::Tool { tool_call_id: id, content: &result.content }),
                );
            }
        }
    }
    messages
}

fn options(api: &HttpApi, prompt: &Prompt) -> Map<String, Value> {
    let Some(agent) = prompt.agent.local() else { return Map::new() };
    // OpenAI's reasoning models refuse the old name, and many other servers know no other.
    let is_openai =
        api.base_url.host_str().is_some_and(|host| host.ends_with("openai.com") || host.ends_with("azure.com"));
    let output_cap = if is_openai { "max_completion_tokens" } else { "max_tokens" };
    let options =
        [("temperature", agent.temperature.map(Value::from)), (output_cap, agent.max_output_tokens.map(Value::from))];
    options.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}
