//! The tools that each agent can be offered, built once from a configuration.

use std::{collections::HashMap, sync::Arc};

use indexmap::IndexMap;
use retinue_config::{
    Action, Agent, Config, Handoff, LocalAgent, Schema, Skill, Stage, Tool, WORKSPACE_TOOLS,
};
use retinue_proto::{api::CatalogEntry, ids};

use crate::{
    builtins::{self, Abilities, Availability, Builtin, ResultSource},
    context::Scope,
};

/// A configuration's agents, ready to run.
#[derive(Debug)]
pub struct Team {
    /// The configuration.
    pub config: Config,
    members: HashMap<String, Arc<Member>>,
    /// Whether any agent has an input guardrail. Most teams have none, and need not look for one.
    pub(crate) has_input_guardrails: bool,
}

/// An agent, with every tool that it might be offered.
#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub agent: Arc<Agent>,
    pub tools: IndexMap<String, Arc<Offered>>,
    /// What its `instructions_template` gave.
    pub instructions_for_turn: String,
    /// The sections of its system prompt with its MCP servers' instructions and its memory slots.
    pub notes: Vec<String>,
}

/// A tool as a model sees it.
#[derive(Debug)]
pub struct Offered {
    /// The name that the model calls it by.
    pub name: String,
    /// What it is for.
    pub description: String,
    /// The schema of its arguments.
    pub input: Schema,
    /// A section that it adds to the system prompt.
    pub(crate) instructions: Option<String>,
    pub(crate) kind: ToolKind,
}

#[derive(Debug)]
pub(crate) enum ToolKind {
    Own(Arc<Tool>),
    Builtin(&'static Builtin),
    Transfer(Box<Handoff>),
}

impl Team {
    /// Works out what each agent is offered.
    pub fn new(config: Config) -> Self {
        let mut members = HashMap::new();
        for (name, agent) in &config.agents {
            members.insert(name.clone(), Arc::new(Member::new(agent, &config)));
        }
        let mut locals = config.agents.values().filter_map(|agent| agent.local());
        let has_input_guardrails = locals.any(|agent| agent.policy.guards(Stage::Input));
        Self {
            config,
            members,
            has_input_guardrails,
        }
    }

    pub(crate) fn member(&self, name: &str) -> Option<&Arc<Member>> {
        self.members.get(name)
    }

    pub(crate) fn local(&self, name: &str) -> Option<&LocalAgent> {
        self.member(name)?.agent.local()
    }

    pub(crate) fn is_remote(&self, name: &str) -> bool {
        self.member(name)
            .is_some_and(|member| member.agent.remote().is_some())
    }

    /// Empty for an agent that this process does not know, which never takes a step here.
    pub(crate) fn fingerprint(&self, name: &str) -> String {
        self.member(name)
            .map_or_else(String::new, |member| member.agent.fingerprint.clone())
    }
}

impl Member {
    fn new(agent: &Arc<Agent>, config: &Config) -> Self {
        let mut member = Self {
            agent: agent.clone(),
            tools: IndexMap::new(),
            instructions_for_turn: String::new(),
            notes: Vec::new(),
        };
        let Some(local) = agent.local() else {
            return member;
        };
        let description_of = |name: &String| {
            let description = config
                .agents
                .get(name)
                .and_then(|agent| agent.description.as_deref());
            description.unwrap_or("").to_owned()
        };
        for tool in &local.tools {
            let mut offered = Offered::own(tool.name.clone(), tool);
            if let Action::Delegate(delegate) = &tool.action
                && offered.description.is_empty()
            {
                offered.description = description_of(&delegate.agent);
            }
            member.add(offered);
        }
        if local.workspace {
            for tool in WORKSPACE_TOOLS.iter() {
                member.add(Offered::own(tool.name.clone(), tool));
            }
        }
        let entry = |name: &String| CatalogEntry {
            name: name.clone(),
            description: description_of(name),
        };
        member.add_builtins(&local.subagents.iter().map(entry).collect::<Vec<_>>());
        for handoff in &local.handoffs {
            let description = handoff.description.clone();
            member.add(Offered {
                name: handoff.tool_name.clone(),
                description: description.unwrap_or_else(|| description_of(&handoff.agent)),
                input: handoff.input.clone(),
                instructions: None,
                kind: ToolKind::Transfer(Box::new(handoff.clone())),
            });
        }
        for tool in Skill::tools(&local.skills) {
            member.add_found(&tool);
        }
        member
    }

    /// Adds each built-in tool that an agent with these sub-agents has, or replaces it.
    pub fn add_builtins(&mut self, subagents: &[CatalogEntry]) {
        let agent = self.agent.clone();
        let Some(agent) = agent.local() else { return };
        for offered in builtins::offered_to(&Abilities { agent, subagents }) {
            self.add(offered);
        }
    }

    /// Adds a tool whose name nobody has checked, under the first name that providers accept and
    /// that is free.
    pub fn add_found(&mut self, tool: &Arc<Tool>) {
        let source = match &tool.action {
            Action::Served(source, _) => source.name.as_str(),
            _ => "",
        };
        let digest = ids::digest(0, [source, &tool.name]) as u32;
        let candidates = [
            tool.name.clone(),
            format!("{source}_{}", tool.name),
            format!("{digest:08x}_{}", tool.name),
        ];
        let mut names = candidates
            .iter()
            .map(|name| ids::tool_name(name).into_owned());
        if let Some(name) = names.find(|name| !self.tools.contains_key(name)) {
            self.add(Offered::own(name, tool));
        }
    }

    fn add(&mut self, tool: Offered) {
        self.tools.insert(tool.name.clone(), Arc::new(tool));
    }

    pub fn is_transfer(&self, tool_name: &str) -> bool {
        self.tools
            .get(tool_name)
            .is_some_and(|tool| tool.is_transfer())
    }

    /// The definition behind a name, unless that is a built-in tool or a transfer.
    pub fn own_tool(&self, name: &str) -> Option<&Arc<Tool>> {
        self.tools.get(name)?.definition()
    }
}

impl Offered {
    fn own(name: String, tool: &Arc<Tool>) -> Self {
        Self {
            name,
            description: tool.description.clone(),
            input: tool.input.clone(),
            instructions: None,
            kind: ToolKind::Own(tool.clone()),
        }
    }

    /// Every name that a rule may know it by, so that none misses a tool that was renamed.
    pub(crate) fn aliases(&self) -> Vec<String> {
        let mut names = vec![self.name.clone()];
        if let Some(Action::Served(source, own_name)) = self.definition().map(|tool| &tool.action) {
            names.push(own_name.clone());
            names.push(format!("{}/{own_name}", source.name));
        }
        names
    }

    pub(crate) fn definition(&self) -> Option<&Arc<Tool>> {
        match &self.kind {
            ToolKind::Own(tool) => Some(tool),
            ToolKind::Builtin(_) | ToolKind::Transfer(_) => None,
        }
    }

    /// Empty for a tool that no configuration can change.
    pub(crate) fn fingerprint(&self) -> &str {
        self.definition().map_or("", |tool| &tool.fingerprint)
    }

    pub(crate) fn is_transfer(&self) -> bool {
        matches!(self.kind, ToolKind::Transfer(_))
    }

    /// Whether a task at this place in its tree may call it.
    pub(crate) fn is_available(&self, scope: &Scope) -> bool {
        match &self.kind {
            ToolKind::Own(_) => true,
            ToolKind::Builtin(builtin) => match builtin.availability {
                Availability::Always => true,
                Availability::WhereDelegationIsAllowed => scope.may_delegate(),
            },
            ToolKind::Transfer(_) => scope.is_lead(),
        }
    }

    /// Whether its result is what a person or another agent said.
    pub(crate) fn relays_words(&self) -> bool {
        match &self.kind {
            ToolKind::Own(tool) => {
                matches!(
                    tool.action,
                    Action::Delegate(_) | Action::Caller | Action::Recall(..)
                )
            }
            ToolKind::Builtin(builtin) => builtin.result_source == ResultSource::Relayed,
            ToolKind::Transfer(_) => false,
        }
    }
}
