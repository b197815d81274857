//! Memory slots: what a lead keeps from one run to the next.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::{Action, Schema, Tool, reader::Item, tool::Settings};

/// A place where an agent keeps notes from run to run.
#[derive(Debug)]
pub struct Slot {
    /// Its name.
    pub name: String,
    /// What it is for, as the model reads it.
    pub description: String,
    /// Who shares its notes.
    pub scope: MemoryScope,
    /// How many of the newest items go in the prompt.
    pub shown: u32,
    /// The tools that add a note and search the notes.
    pub tools: [Arc<Tool>; 2],
}

/// Who shares a slot's items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryScope {
    /// The runs of one session.
    Session,
    /// The runs that one principal starts for one user.
    User,
    /// The runs of one principal.
    Principal,
    /// All of a tenant's runs.
    Tenant,
}

impl Slot {
    pub(crate) fn read(name: &str, item: &Item<'_>) -> Self {
        let mut fields = item.fields();
        let scopes = [
            ("session", MemoryScope::Session),
            ("user", MemoryScope::User),
            ("principal", MemoryScope::Principal),
            ("tenant", MemoryScope::Tenant),
        ];
        let scope = fields.key("scope", "Who shares the notes").choice(&scopes);
        let description = fields
            .key(
                "description",
                "Added to the descriptions of the slot's tools",
            )
            .text();
        let shown = fields
            .key(
                "items",
                "How many of the newest notes go in the system prompt",
            )
            .read_or(20, |item| item.whole(0, 100));
        let tool = |verb: &str, does: &str, input: Value, action: Action| {
            let settings = Settings {
                read_only: Some(verb == "recall"),
                idempotent: Some(true),
                ..Settings::default()
            };
            let described = format!("{does} your memory of {name}. {description}")
                .trim_end()
                .to_owned();
            Arc::new(settings.tool(
                format!("{verb}_{name}"),
                described,
                Schema::builtin(&input),
                action,
                String::new(),
            ))
        };
        let text = json!({
            "type": "object",
            "properties": { "text": { "type": "string", "minLength": 1, "maxLength": 4000 } },
            "required": ["text"],
        });
        let words = json!({ "type": "string", "description": "Words that an item must contain" });
        let query = json!({ "type": "object", "properties": { "query": words } });
        let tools = [
            tool(
                "remember",
                "Adds a lasting fact to",
                text,
                Action::Remember(name.to_owned(), scope),
            ),
            tool(
                "recall",
                "Searches",
                query,
                Action::Recall(name.to_owned(), scope),
            ),
        ];
        item.check_name(&tools[0].name);
        Self {
            name: name.to_owned(),
            description,
            scope,
            shown,
            tools,
        }
    }
}
