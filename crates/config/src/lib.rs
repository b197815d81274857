//! Definitions of providers, tools and agents, read from `retinue.yaml` and checked as a whole.

mod agent;
mod auth;
pub mod builtin_tools;
mod command;
mod condition;
mod document;
mod entries;
mod guardrail;
mod handoff;
mod links;
mod markdown;
mod memory;
mod policy;
mod problem;
mod provider;
mod reader;
mod schema;
mod script;
mod secret;
mod source;
mod tool;
mod webhook;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use agent::{
    Agent, DriftPolicy, Limits, LocalAgent, Placement, Protocol, Reasoning, RemoteAgent,
};
pub use auth::{ApiKey, Auth, Issuer, Scope, Tenancy};
pub use command::Command;
pub use condition::{Condition, Expression};
use document::Node;
pub use entries::agents_listed_in;
pub use guardrail::{Check, Guardrail, Stage};
pub use handoff::{Handoff, HistoryFilter};
use indexmap::IndexMap;
pub use markdown::Skill;
pub use memory::{MemoryScope, Slot};
pub use policy::{Hook, Mode, Permission, Policy, Rule};
pub use problem::{Problem, Problems};
pub use provider::{Api, Format, HttpApi, Model, Price, Provider};
use reader::Reader;
pub use reader::fingerprint;
pub use schema::{Mismatch, Schema};
pub use script::{Script, ScriptedReply};
pub use secret::Secret;
pub use source::{
    Address, Function, Isolation, Listed, McpEndpoint, McpServer, Selection, Source, Transport,
};
pub use tool::{Action, Delegate, Gate, HttpTarget, Tool};
pub use webhook::Webhook;

/// A whole configuration, in which every name resolves.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub providers: IndexMap<String, Arc<Provider>>,
    pub tools: IndexMap<String, Arc<Tool>>,
    pub agents: IndexMap<String, Arc<Agent>>,
    /// Extensions and MCP servers.
    pub sources: IndexMap<String, Arc<Source>>,
    pub webhooks: IndexMap<String, Webhook>,
    pub auth: Auth,
    skills: IndexMap<String, Arc<Skill>>,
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
            Problem::new(
                path.display().to_string(),
                None,
                format!("cannot read the file: {error}"),
                fix,
            )
        })?;
        Self::parse(&text, path, model)
    }

    /// Reads text as if it were the file at `path`.
    pub fn parse(text: &str, path: &Path, model: Option<&str>) -> Result<Self, Problems> {
        let file = path.display().to_string();
        let root = Node::parse(text, &file)?;
        let reader = Reader::new(file);
        let folder = std::path::absolute(path)
            .ok()
            .and_then(|path| path.parent().map(Path::to_owned));
        let mut config = Self {
            folder: folder.unwrap_or_default(),
            model_override: model.map(str::to_owned),
            ..Self::default()
        };

        if reader.root(&root).is_null() {
            reader.root(&root).reject(
                "the file is empty",
                "define `agents`; `retinue init` writes an example",
            );
        }
        let mut top = reader.root(&root).fields();
        config.providers = provider::read_all(top.get("providers"), &config.folder);
        config.prices = provider::read_prices(top.get("prices"));
        config.auth = top
            .get("auth")
            .map(|item| Auth::read(&item, &config.folder))
            .unwrap_or_default();
        for (name, item) in top.named("webhooks") {
            config.webhooks.extend(
                Webhook::read(&item, &config.folder).map(|webhook| (name.to_owned(), webhook)),
            );
        }
        config.skills = markdown::read_skills(&top.list("skill_folders"), &config.folder);
        let files = markdown::read_agents(&top.list("agent_folders"), &config.folder);
        let (extensions, servers) = (top.named("extensions"), top.named("mcp_servers"));
        let (tools, mut agents) = (top.named("tools"), top.named("agents"));
        for file in &files {
            let item = file.reader.root(&file.node);
            item.check_name(&file.name);
            if agents.iter().any(|(name, _)| *name == file.name) {
                item.reject(
                    format!("agent `{}` is defined twice", file.name),
                    "rename or remove one",
                );
            }
            agents.push((&file.name, item));
        }
        let [tool_names, agent_names, extension_names, server_names] =
            [&tools, &agents, &extensions, &servers]
                .map(|section| section.iter().map(|(name, _)| *name).collect());
        let names = links::Names {
            tools: tool_names,
            agents: agent_names,
            extensions: extension_names,
            mcp_servers: server_names,
        };

        config.sources = source::read_all(&extensions, &servers, &config.folder, &names);
        for (name, item) in &tools {
            config.tools.extend(
                Tool::read(name, item, &config, &names)
                    .map(|tool| (tool.name.clone(), Arc::new(tool))),
            );
        }
        config.add_agents(&agents, &names, false);
        drop(top);
        reader::finish_all(
            [&reader]
                .into_iter()
                .chain(files.iter().map(|file| &file.reader)),
        )
        .map(|()| config)
    }

    /// This configuration with agents that came through the API or from a catalog, as `(name,
    /// JSON)`.
    ///
    /// A problem's `file` is the name of its agent.
    pub fn with_registered<'a>(
        &self,
        agents: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, Problems> {
        self.with_new_registered(agents, None)
    }

    /// The same, where the agent named `new` is offered for the first time and must meet all of
    /// today's checks.
    pub fn with_new_registered<'a>(
        &self,
        agents: impl IntoIterator<Item = (&'a str, &'a str)>,
        new: Option<&str>,
    ) -> Result<Self, Problems> {
        let parse = |(name, json): (&'a str, &str)| {
            let reader = if new == Some(name) {
                Reader::new(name.to_owned())
            } else {
                Reader::of_stored(name.to_owned())
            };
            Ok((name, Node::parse(json, name)?, reader))
        };
        let sources = agents
            .into_iter()
            .map(parse)
            .collect::<Result<Vec<_>, Problem>>()?;
        let items: Vec<_> = sources
            .iter()
            .map(|(name, node, reader)| (*name, reader.root(node)))
            .collect();
        for (name, item) in &items {
            item.check_name(name);
            if self
                .agents
                .get(*name)
                .is_some_and(|agent| !agent.registered)
            {
                item.reject("a configured agent has this name", "choose another name");
            }
        }
        let configured = self.agents.keys().map(String::as_str);
        let sources_that = |extend: bool| {
            self.sources
                .values()
                .filter(|source| source.is_extension() == extend)
                .map(|source| source.name.as_str())
                .collect()
        };
        let names = links::Names {
            extensions: sources_that(true),
            mcp_servers: sources_that(false),
            tools: self.tools.keys().map(String::as_str).collect(),
            agents: configured
                .chain(items.iter().map(|(name, _)| *name))
                .collect(),
        };
        let mut config = self.clone();
        config.add_agents(&items, &names, true);
        reader::finish_all(sources.iter().map(|(.., reader)| reader)).map(|()| config)
    }

    fn add_agents(
        &mut self,
        items: &[(&str, reader::Item<'_>)],
        names: &links::Names<'_>,
        registered: bool,
    ) {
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
