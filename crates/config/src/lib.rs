//! Definitions of providers, tools and agents, read from `retinue.yaml` and checked as a whole.

mod agent;
mod auth;
pub mod builtin_tools;
mod caller_tools;
mod command;
mod condition;
mod document;
mod entries;
mod fields;
mod guardrail;
mod handoff;
mod headers;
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
mod skill;
mod source;
mod spending_cap;
mod survey;
mod template;
mod tool;
mod webhook;
mod workspace;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use agent::Origin;
pub use agent::{
    Agent, DriftPolicy, Limits, LocalAgent, Placement, Protocol, Reasoning, RemoteAgent, ToolChoice,
};
pub use auth::{ApiKey, Auth, Issuer, Scope, Tenancy};
pub use command::Command;
pub use condition::{Condition, Expression};
use document::Node;
pub use entries::agents_listed_in;
use fields::Fields;
pub use guardrail::{Check, Guardrail, Stage};
pub use handoff::{Handoff, HistoryFilter};
pub use headers::{Credentials, Headers};
use indexmap::IndexMap;
pub use memory::{MemoryScope, Slot};
pub use policy::{Hook, Mode, Permission, Policy, Rule};
pub use problem::{Problem, Problems};
pub use provider::{Api, Format, HttpApi, Model, Price, Provider};
use reader::Reader;
pub use reader::fingerprint;
use retinue_model::SpendingCap;
pub use schema::{Mismatch, Schema};
pub use script::{Script, ScriptedReply};
pub use secret::Secret;
pub use skill::{Launcher, Skill, SkillFile};
pub use source::{
    Address, Function, Isolation, Listed, McpEndpoint, McpServer, Selection, Source, Transport,
};
pub use survey::json_schema;
pub use template::{InstructionsTemplate, MAX_INSTRUCTIONS_BYTES, Template, TemplateValues};
pub use tool::{Action, Delegate, Gate, HttpTarget, Tool};
pub use webhook::Webhook;
pub use workspace::{WORKSPACE_TOOLS, WorkspaceAction};

/// How long a task waits out an outage, unless the configuration says otherwise.
pub const PATIENCE: std::time::Duration = std::time::Duration::from_mins(30);

/// A whole configuration, in which every name resolves.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// By name, the built-in ones included.
    pub providers: IndexMap<String, Arc<Provider>>,
    /// By name.
    pub tools: IndexMap<String, Arc<Tool>>,
    /// By name.
    pub agents: IndexMap<String, Arc<Agent>>,
    /// Extensions and MCP servers.
    pub sources: IndexMap<String, Arc<Source>>,
    /// By name.
    pub webhooks: IndexMap<String, Webhook>,
    /// What tenants and users may spend.
    pub spending_caps: Vec<SpendingCap>,
    /// Who may call.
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
        let document = Node::parse(text, &file)?;
        Self::read(&Reader::new(file), &document, path, model)
    }

    fn read(
        reader: &Reader,
        document: &Node,
        path: &Path,
        model: Option<&str>,
    ) -> Result<Self, Problems> {
        let mut folder = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        folder.pop();
        let mut config = Self {
            folder,
            model_override: model.map(str::to_owned),
            ..Self::default()
        };
        let root = reader.root(document);
        if root.is_null() {
            root.reject(
                "the file is empty",
                "define `agents`; `retinue init` writes an example",
            );
        }
        let mut top = root.fields();
        config.read_settings(&mut top);
        let folders = top
            .key("agent_folders", "Folders whose Markdown files are agents")
            .list();
        let files = markdown::read_agents(&folders, &config.folder);
        let extensions = top
            .key(
                "extensions",
                "gRPC servers for tools, hooks and decisions, by name",
            )
            .named();
        let servers = top
            .key(
                "mcp_servers",
                "MCP servers whose tools agents can call, by name",
            )
            .named();
        let tools = top.key("tools", "Tools, by name").named();
        let mut agents = top.key("agents", "Agents, by name").named();
        drop(top);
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
        let names = links::Names {
            tools: names_in(&tools),
            agents: names_in(&agents),
            extensions: names_in(&extensions),
            mcp_servers: names_in(&servers),
        };
        config.sources = source::read_all(&extensions, &servers, &config.folder, &names);
        for (name, item) in &tools {
            if let Some(tool) = Tool::read(name, item, &config, &names) {
                config.tools.insert(tool.name.clone(), Arc::new(tool));
            }
        }
        config.add_agents(&agents, &names, Origin::File);
        reader::finish_all(
            [reader]
                .into_iter()
                .chain(files.iter().map(|file| &file.reader)),
        )?;
        Ok(config)
    }

    /// The sections that name no tool or agent.
    fn read_settings(&mut self, top: &mut Fields<'_>) {
        let providers = top.key(
            "providers",
            "Model providers, by name, beside the built-in ones",
        );
        self.providers = provider::read_all(&providers.named(), &self.folder);
        for (model, item) in top.key("prices", "Prices, by provider/model").pairs() {
            self.prices.insert(model.to_owned(), Price::read(&item));
        }
        let auth = top.safety_key(
            "auth",
            "Who may call; without keys or issuers, only this machine",
        );
        if let Some(item) = auth.get() {
            self.auth = Auth::read(&item, &self.folder);
        }
        let webhooks = top.key(
            "webhooks",
            "Endpoints that hear of approvals and finished runs, by name",
        );
        for (name, item) in webhooks.named() {
            if let Some(webhook) = Webhook::read(&item, &self.folder) {
                self.webhooks.insert(name.to_owned(), webhook);
            }
        }
        let caps = top.safety_key(
            "spending_caps",
            "What tenants and users may spend in a day or a month, by name",
        );
        for (name, item) in caps.named() {
            self.spending_caps.extend(spending_cap::read(name, &item));
        }
        let folders = top.key(
            "skill_folders",
            "Folders whose subfolders with a SKILL.md are skills",
        );
        self.skills = markdown::read_skills(&folders.list(), &self.folder);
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
        let (extensions, mcp_servers) = self
            .sources
            .keys()
            .map(String::as_str)
            .partition(|name| self.sources[*name].is_extension());
        let names = links::Names {
            extensions,
            mcp_servers,
            tools: self.tools.keys().map(String::as_str).collect(),
            agents: configured
                .chain(items.iter().map(|(name, _)| *name))
                .collect(),
        };
        let mut config = self.clone();
        config.add_agents(&items, &names, Origin::Registration);
        reader::finish_all(sources.iter().map(|(.., reader)| reader)).map(|()| config)
    }

    fn add_agents(
        &mut self,
        items: &[(&str, reader::Item<'_>)],
        names: &links::Names<'_>,
        origin: Origin,
    ) {
        for (name, item) in items {
            let agent = Agent::read(name, item, self, names, origin);
            self.agents.insert(agent.name.clone(), Arc::new(agent));
        }
        for (name, item) in items {
            links::check(self, name, item);
        }
    }
}

fn names_in<'a>(section: &[(&'a str, reader::Item<'_>)]) -> Vec<&'a str> {
    section.iter().map(|(name, _)| *name).collect()
}

#[cfg(test)]
mod tests;
