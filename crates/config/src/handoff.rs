//! Handoffs from one agent to another.

use serde_json::json;

use crate::{Condition, Function, Schema, links::Names, reader::Item};

/// An agent that another can pass the conversation to.
#[derive(Clone, Debug)]
pub struct Handoff {
    /// The target.
    pub agent: String,
    /// The name of the transfer tool.
    pub tool_name: String,
    /// The tool's description; `None` is the target's.
    pub description: Option<String>,
    /// The schema of the tool's arguments.
    pub input: Schema,
    /// What the target sees; `None` is everything.
    pub filter: Option<HistoryFilter>,
    /// Whether the tool is offered; `None` is always.
    pub enabled: Option<Condition>,
    /// A hook for this handoff alone.
    pub on_handoff: Option<Function>,
}

/// What a handoff's target sees of the conversation.
#[derive(Clone, Debug)]
pub enum HistoryFilter {
    /// All but the calls and their results.
    RemoveToolCalls,
    /// Only the user's last message.
    LastUserMessage,
    /// What this function returns.
    Extension(Function),
}

impl Handoff {
    pub(crate) fn read(item: &Item<'_>, names: &Names<'_>) -> Option<Self> {
        let target = |item: &Item<'_>| item.reference("agents", &names.agents);
        let handoff = if item.takes_map() {
            let mut fields = item.fields();
            let agent = fields
                .key("agent", "The target, which cannot be remote")
                .require("NAME", target);
            let usual = Self::to(agent.clone().unwrap_or_default());
            Self {
                tool_name: fields
                    .key(
                        "tool_name",
                        "The transfer tool's name; transfer_to_<agent> by default",
                    )
                    .read(Item::text)
                    .unwrap_or(usual.tool_name),
                description: fields
                    .key(
                        "description",
                        "The tool's description; the target's by default",
                    )
                    .read(Item::text),
                input: fields
                    .safety_key(
                        "input",
                        "A JSON Schema for the arguments; an optional `reason` by default",
                    )
                    .read(Schema::read_input)
                    .unwrap_or(usual.input),
                filter: fields
                    .safety_key(
                        "input_filter",
                        "What the target sees; everything by default",
                    )
                    .read(|item| HistoryFilter::read(item, names)),
                enabled: fields
                    .safety_key(
                        "enabled",
                        "Whether the tool is offered, from `input` and `session_id`",
                    )
                    .read(|item| Condition::read(item, names, &["input", "session_id"], &[])),
                on_handoff: fields
                    .safety_key(
                        "on_handoff",
                        "A hook for this handoff alone, as extension/name",
                    )
                    .read(|item| Function::read(item, names)),
                agent: agent?,
            }
        } else {
            Self::to(target(item)?)
        };
        item.check_name(&handoff.tool_name);
        Some(handoff)
    }

    fn to(agent: String) -> Self {
        let reason =
            json!({ "type": "string", "description": "Why the conversation is passed on" });
        let input =
            Schema::builtin(&json!({ "type": "object", "properties": { "reason": reason } }));
        let tool_name = format!("transfer_to_{agent}");
        Self {
            agent,
            tool_name,
            description: None,
            input,
            filter: None,
            enabled: None,
            on_handoff: None,
        }
    }
}

impl HistoryFilter {
    fn read(item: &Item<'_>, names: &Names<'_>) -> Option<Self> {
        if item.takes_map() {
            return Function::read_wrapped(item, names).map(Self::Extension);
        }
        item.choice(&[
            ("remove_tool_calls", Self::RemoveToolCalls),
            ("last_user_message", Self::LastUserMessage),
        ])
    }
}
