//! Checking the messages that a conversation starts from. One that a provider refuses would fail
//! every run of its session.

use std::collections::HashSet;

use retinue_model::wire;
use retinue_proto::{
    Failure,
    api::{Message, Role, ToolCall},
    ids,
};
use serde_json::{Map, Value};

use super::checks::invalid;

const MAX_MESSAGES: usize = 10_000;
/// Up to the year 9999, which is all that JSON can write.
const SECONDS: std::ops::Range<i64> = 0..253_402_300_800;

#[derive(Default)]
struct Calls<'a> {
    all: HashSet<&'a str>,
    /// Those of the last assistant message that have no result yet.
    open: HashSet<&'a str>,
}

pub(super) fn check(history: &[Message]) -> Result<(), Failure> {
    if history.len() > MAX_MESSAGES {
        return Err(invalid(format!(
            "`history` may have {MAX_MESSAGES} messages"
        )));
    }
    let mut calls = Calls::default();
    for (index, message) in history.iter().enumerate() {
        let checked = check_message(message).and_then(|()| calls.take(message));
        checked.map_err(|cause| invalid(format!("`history[{index}]` {cause}")))?;
    }
    calls
        .check_answered()
        .map_err(|cause| invalid(format!("the end of `history` {cause}")))
}

fn check_message(message: &Message) -> Result<(), String> {
    let role = message.role();
    let has_attachments = !message.files.is_empty() || !message.images.is_empty();
    let is_empty =
        message.content.trim().is_empty() && !has_attachments && message.tool_calls.is_empty();
    let fault = match role {
        Role::Unspecified => "needs a `role`: ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL or ROLE_NOTE",
        Role::User | Role::Note if is_empty => "is empty; give its `content`, or leave it out",
        _ if role != Role::Assistant && !message.tool_calls.is_empty() => {
            "has `tool_calls`, which only an assistant message can have"
        }
        _ if role != Role::User && !message.images.is_empty() => {
            "has `images`, which only a user message can have"
        }
        Role::Assistant | Role::Note if has_attachments => {
            "has `files`, which only a user or tool message can have"
        }
        _ if message.created_at.is_some_and(|at| {
            !SECONDS.contains(&at.seconds) || !(0..1_000_000_000).contains(&at.nanos)
        }) =>
        {
            "has a `created_at` that is not between the years 1970 and 9999"
        }
        _ => {
            return wire::check_images(&message.images)
                .map_err(|failure| format!("cannot be used: {}", failure.message));
        }
    };
    Err(fault.to_owned())
}

impl<'a> Calls<'a> {
    fn take(&mut self, message: &'a Message) -> Result<(), String> {
        if message.role() == Role::Tool {
            return match self.open.remove(message.tool_call_id.as_str()) {
                true => Ok(()),
                false => Err(
                    "is a result whose `tool_call_id` is not that of an unanswered call \
                    in the assistant message before it"
                        .to_owned(),
                ),
            };
        }
        self.check_answered()?;
        for call in &message.tool_calls {
            check_call(call)?;
            if !self.all.insert(&call.id) {
                return Err(format!(
                    "has a second call with the id {}; give each its own",
                    call.id
                ));
            }
            self.open.insert(&call.id);
        }
        Ok(())
    }

    fn check_answered(&self) -> Result<(), String> {
        match self.open.iter().min() {
            None => Ok(()),
            Some(id) => Err(format!(
                "comes before the result of call {id}; add a tool message with that `tool_call_id`"
            )),
        }
    }
}

fn check_call(call: &ToolCall) -> Result<(), String> {
    let is_id = (1..=256).contains(&call.id.len()) && !call.id.contains(char::is_control);
    if !is_id || ids::tool_name(&call.name) != call.name {
        return Err(
            "has a call without a usable `id` and `name`; a name is 1 to 64 ASCII letters, \
            digits, `_` and `-`"
                .to_owned(),
        );
    }
    let arguments = call.arguments_json.as_str();
    if !arguments.is_empty() && serde_json::from_str::<Map<String, Value>>(arguments).is_err() {
        return Err(format!(
            "has a call {} whose `arguments_json` is not a JSON object",
            call.id
        ));
    }
    Ok(())
}
