//! Handoffs from one agent to another.

use serde_json::json;

use crate::{Condition, Function, Schema, links::Names, reader::Item};

#[derive(Clone, Debug)]
pub struct Handoff {
    pub agent: String,
    pub tool_name: String,
    pub description: Option<String>,
    pub input: Schema,
    pub filter: Option<HistoryFilter>,
    pub enabled: Option<Condition>,
    pub on_handoff: Option<Function>,
}

#[derive(Clone, Debug)]
pub enum HistoryFilter {
    RemoveToolCalls,
    LastUserMessage,
    Extension(Function),
}

impl Handoff {
    pub(crate) fn read(item: &Item<'_>, names: &Names<'_>) -> Option<Self> {
        let target = |item: &Item<'_>| item.reference("agents", &names.agents);
        let handoff = if item.is_map() {
            let mut fields = item.fields();
            let agent = fields.require("agent", "NAME", target);
            let usual = Self::to(agent.clone().unwrap_or_default());
            Self {
                tool_name: fields
                    .read("tool_name", Item::text)
                    .unwrap_or(usual.tool_name),
                description: fields.read("description", Item::text),
                input: fields
                    .read("input", Schema::read_input)
                    .unwrap_or(usual.input),
                filter: fields.read("input_filter", |item| HistoryFilter::read(item, names)),
                enabled: fields.read("enabled", |item| {
                    Condition::read(item, names, &["input", "session_id"], &[])
                }),
                on_handoff: fields.read("on_handoff", |item| Function::read(item, names)),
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
        if item.is_map() {
            return Function::read_wrapped(item, names).map(Self::Extension);
        }
        item.choice(&[
            ("remove_tool_calls", Self::RemoveToolCalls),
            ("last_user_message", Self::LastUserMessage),
        ])
    }
}
