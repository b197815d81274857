//! The file that a `script` provider plays.

use std::{fs, path::Path, time::Duration};

use indexmap::IndexMap;
use serde_json::{Value, json};

use crate::{
    document::Node,
    reader::{Item, Reader},
};

/// For each agent, its replies in the order of a turn's steps.
#[derive(Debug, Default)]
pub struct Script(IndexMap<String, Vec<ScriptedReply>>);

/// One reply of a script.
#[derive(Debug)]
pub struct ScriptedReply {
    /// The reply only counts when the user's last message contains this.
    when: Option<String>,
    /// What the model says.
    pub text: String,
    /// Tool names and arguments.
    pub calls: Vec<(String, Value)>,
    /// How long the reply takes to stream.
    pub delay: Duration,
}

impl Script {
    pub(crate) fn read(item: &Item<'_>, folder: &Path) -> Option<Self> {
        let file = item.text()?;
        let text = fs::read_to_string(folder.join(&file)).map_err(|error| {
            item.reject(
                format!("cannot read `{file}`: {error}"),
                "give its path from the configuration's folder",
            );
        });
        let root = Node::parse(&text.ok()?, &file)
            .map_err(|problem| item.adopt(problem.into()))
            .ok()?;
        let reader = Reader::new(file);
        let agents = reader.root(&root).pairs();
        let replies = |item: &Item<'_>| item.list().iter().map(ScriptedReply::read).collect();
        let script = Self(
            agents
                .iter()
                .map(|(agent, item)| ((*agent).to_owned(), replies(item)))
                .collect(),
        );
        reader
            .finish()
            .map(|()| script)
            .map_err(|problems| item.adopt(problems))
            .ok()
    }

    /// The reply for an agent's `step`th step (from 0) after the user's message `input`.
    pub fn reply(&self, agent: &str, input: &str, step: usize) -> Option<&ScriptedReply> {
        let applies = |reply: &&ScriptedReply| {
            reply
                .when
                .as_ref()
                .is_none_or(|words| input.contains(words))
        };
        self.0.get(agent)?.iter().filter(applies).nth(step)
    }
}

impl ScriptedReply {
    fn read(item: &Item<'_>) -> Self {
        let call = |item: &Item<'_>| {
            let mut fields = item.fields();
            let arguments = fields
                .key("args", "Its arguments")
                .get()
                .map_or(json!({}), |item| item.json());
            Some((
                fields.key("tool", "The tool").require("task", Item::text)?,
                arguments,
            ))
        };
        let mut fields = item.fields();
        Self {
            when: fields
                .safety_key("when", "Words that the input must contain")
                .read(Item::text),
            text: fields.key("text", "What the model says").text(),
            calls: fields
                .key("calls", "The calls that it asks for")
                .list()
                .iter()
                .filter_map(call)
                .collect(),
            delay: fields
                .key("delay", "How long it takes")
                .read(Item::duration)
                .unwrap_or_default(),
        }
    }
}
