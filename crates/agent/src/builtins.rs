//! The tools that Retinue itself provides. Each is one file, which says what it is called, when it
//! is offered, what its schema is and what it does.

mod agent_await;
mod agent_cancel;
mod agent_status;
mod ask_question;
mod load_skill;
mod task;

use retinue_config::{LocalAgent, Schema};
use retinue_model::CallResult;
use retinue_proto::api::CatalogEntry;
use serde_json::{Value, json};
use std::sync::Arc;

use crate::{
    Offered, arguments::CheckedCall, context::Context, progress::Progress, tasks::Tasks,
    team::ToolKind,
};

/// In the order that a model sees them.
static ALL: [&Builtin; 6] = [
    &task::TOOL,
    &agent_status::TOOL,
    &agent_await::TOOL,
    &agent_cancel::TOOL,
    &ask_question::TOOL,
    &load_skill::TOOL,
];

#[derive(Debug)]
pub(crate) struct Builtin {
    name: &'static str,
    description: &'static str,
    /// `None` for an agent that does not have the tool.
    define: fn(&Abilities<'_>) -> Option<Definition>,
    pub availability: Availability,
    pub result_source: ResultSource,
    pub call: fn(&mut Context, &mut Tasks, &CheckedCall<'_>) -> Progress<CallResult>,
}

/// The sections of the system prompt for those of `tools` that are built in. Their order is fixed,
/// whenever a tool was added, since a change would void the provider's cache.
pub(crate) fn instructions(tools: &[Arc<Offered>]) -> impl Iterator<Item = &str> {
    let offered = ALL
        .iter()
        .filter_map(|builtin| tools.iter().find(|tool| tool.name == builtin.name));
    offered.filter_map(|tool| tool.instructions.as_deref())
}

/// What decides which built-in tools an agent has.
pub(crate) struct Abilities<'a> {
    pub agent: &'a LocalAgent,
    /// Those of its definition, or those that its catalog lists.
    pub subagents: &'a [CatalogEntry],
}

/// What differs from one agent to the next.
struct Definition {
    input: Schema,
    /// A section of the system prompt.
    instructions: Option<String>,
}

/// Where in a tree a tool may be called.
#[derive(Debug)]
pub(crate) enum Availability {
    Always,
    /// Only where another level of sub-agents is allowed.
    WhereDelegationIsAllowed,
}

/// Who wrote a tool's result, which decides the guardrails that it meets after a handoff.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ResultSource {
    /// Retinue, or the operator.
    Own,
    /// A person or another agent.
    Relayed,
}

impl From<Schema> for Definition {
    fn from(input: Schema) -> Self {
        Self {
            input,
            instructions: None,
        }
    }
}

pub(crate) fn offered_to(abilities: &Abilities<'_>) -> Vec<Offered> {
    let offer = |builtin: &'static Builtin| {
        let Definition {
            input,
            instructions,
        } = (builtin.define)(abilities)?;
        Some(Offered {
            name: builtin.name.to_owned(),
            description: builtin.description.to_owned(),
            input,
            instructions,
            kind: ToolKind::Builtin(builtin),
        })
    };
    ALL.into_iter().filter_map(offer).collect()
}

fn schema(properties: Value, required: &[&str]) -> Schema {
    Schema::builtin(&json!({ "type": "object", "properties": properties, "required": required }))
}

/// One line of a list in the system prompt.
fn list_item(name: &str, description: &str) -> String {
    format!("- {name}: {}\n", description.trim().replace('\n', " "))
}
