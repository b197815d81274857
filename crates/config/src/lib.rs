//! Definitions of providers, tools and agents, read from `retinue.yaml` and checked as a whole.

mod agent;
mod auth;
mod condition;
mod document;
mod links;
mod problem;
mod provider;
mod reader;
mod schema;
mod script;
mod secret;
mod tool;
mod webhook;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use agent::{Agent, DriftPolicy, Handoff, HistoryFilter, Limits, LocalAgent, Placement, RemoteAgent};
pub use auth::{ApiKey, Auth, Scope};
pub use condition::Condition;
use document::Node;
use indexmap::IndexMap;
pub use problem::{Problem, Problems};
pub use provider::{Api, HttpApi, Model, Price, Provider};
use reader::Reader;
pub use schema::{Mismatch, Schema};
pub use script::{Script, ScriptedReply};
pub use secret::Secret;
pub use tool::{Action, Command, Delegate, Gate, HttpTarget, Tool};
pub use webhook::Webhook;

/// The tools that an agent with `subagents` is given.
pub const TASK_TOOLS: [&str; 4] = ["task", "agent_status", "agent_await", "agent_cancel"];

/// The tool that an agent with `ask_question` is given.
pub const QUESTION_TOOL: &str = "ask_question";

/// A whole configuration, in which every name resolves.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub providers: IndexMap<String, Arc<Provider>>,
    pub tools: IndexMap<String, Arc<Tool>>,
    pub agents: IndexMap<String, Arc<Agent>>,
    pub webhooks: IndexMap<String, Webhook>,
    pub auth: Auth,
    prices: IndexMap<String, Price>,
    /// Relative paths are relative to the file, wherever the process was started.
    folder: PathBuf,
    model_override: Option<String>,
}

impl Config {
    /// Reads a file. With `model`, every agent uses that `provider/model` in place of its own.
    pub fn load(path: &Path, model: Option<&str>) -> Result<Self, Problems> {
        let text = fs::read_to_string(path).map_err(|error| {
            let fix = "name a UTF-8 configuration file with -c FILE";
            Problem::new(path.display().to_string(), None, format!("cannot read the file: {error}"), fix)
        })?;
        Self::parse(&text, path, model)
    }

    /// Reads text as if it were the file at `path`.
    pub fn parse(text: &str, path: &Path, model: Option<&str>) -> Result<Self, Problems> {
        let file = path.display().to_string();
        let root = Node::parse(text, &file)?;
        let reader = Reader::new(file);
        let folder = std::path::absolute(path).ok().and_then(|path| path.parent().map(Path::to_owned));
        let mut config =
            Self { folder: folder.unwrap_or_default(), model_override: model.map(str::to_owned), ..Self::default() };

        let mut top = reader.root(&root).fields();
        config.providers = provider::read_all(top.get("providers"), &config.folder);
        config.prices = provider::read_prices(top.get("prices"));
        config.auth = top.get("auth").map(|item| Auth::read(&item, &config.folder)).unwrap_or_default();
        for (name, item) in top.named("webhooks") {
            config.webhooks.extend(Webhook::read(&item, &config.folder).map(|webhook| (name.to_owned(), webhook)));
        }
        let tools = top.named("tools");
        let agents = top.named("agents");
        let names = links::Names {
            tools: tools.iter().map(|(name, _)| *name).collect(),
            agents: agents.iter().map(|(name, _)| *name).collect(),
        };
        for (name, item) in &tools {
            config
                .tools
                .extend(Tool::read(name, item, &config, &names).map(|tool| (tool.name.clone(), Arc::new(tool))));
        }
        config.add_agents(&agents, &names, false);
        drop(top);
        reader.finish().map(|()| config)
    }

    /// This configuration with agents that were registered through the API, as `(name, JSON)`.
    ///
    /// A problem's `file` is the name of its agent.
    pub fn with_registered<'a>(&self, agents: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self, Problems> {
        let parse = |(name, json): (&'a str, &str)| Ok((name, Node::parse(json, name)?, Reader::new(name.to_owned())));
        let sources = agents.into_iter().map(parse).collect::<Result<Vec<_>, Problem>>()?;
        let items: Vec<_> = sources.iter().map(|(name, node, reader)| (*name, reader.root(node))).collect();
        for (name, item) in &items {
            item.check_name(name);
            if self.agents.contains_key(*name) {
                item.reject("a configured agent has this name", "choose another name");
            }
        }
        let configured = self.agents.keys().map(String::as_str);
        let names = links::Names {
            tools: self.tools.keys().map(String::as_str).collect(),
            agents: configured.chain(items.iter().map(|(name, _)| *name)).collect(),
        };
        let mut config = self.clone();
        config.add_agents(&items, &names, true);
        let problems: Vec<_> =
            sources.iter().filter_map(|(.., reader)| reader.finish().err()).flat_map(|found| found.0).collect();
        if problems.is_empty() { Ok(config) } else { Err(Problems(problems)) }
    }

    fn add_agents(&mut self, items: &[(&str, reader::Item<'_>)], names: &links::Names<'_>, registered: bool) {
        for (name, item) in items {
            let agent = Agent::read(name, item, self, names, registered);
            self.agents.insert(agent.name.clone(), Arc::new(agent));
        }
        for (name, item) in items {
            links::check(self, name, item);
        }
    }
}

#[cfg(test)]
mod tests;
