//! How agents refer to one another, and the checks that need all of them.

use std::collections::HashSet;

use indexmap::IndexSet;

use crate::{
    Agent, Config, LocalAgent, Model, ToolChoice, builtin_tools, problem::suggest, reader::Item,
};

/// The names that the file defines, including those whose definitions have mistakes.
pub(crate) struct Names<'a> {
    pub tools: Vec<&'a str>,
    pub agents: Vec<&'a str>,
    pub extensions: Vec<&'a str>,
    pub mcp_servers: Vec<&'a str>,
}

impl Config {
    /// `lead` and every agent that can come to work in one of its runs.
    pub fn reachable<'a>(&'a self, lead: &'a str) -> impl Iterator<Item = &'a Agent> {
        self.reachable_from([lead])
    }

    /// The same for several leads.
    pub fn reachable_from<'a>(
        &'a self,
        leads: impl IntoIterator<Item = &'a str>,
    ) -> impl Iterator<Item = &'a Agent> {
        self.walk(leads.into_iter().collect(), LocalAgent::listed_agents)
    }

    /// Whether a chain of handoffs leads from `lead` to `target`.
    pub fn hands_off_to(&self, lead: &str, target: &str) -> bool {
        let mut agents = self.walk([lead].into(), |agent| {
            agent
                .handoffs
                .iter()
                .map(|handoff| &handoff.agent)
                .collect()
        });
        agents.any(|agent| agent.name == target)
    }

    fn walk<'a>(
        &'a self,
        mut seen: IndexSet<&'a str>,
        edges: fn(&LocalAgent) -> Vec<&String>,
    ) -> impl Iterator<Item = &'a Agent> {
        let mut next = 0;
        while let Some(name) = seen.get_index(next) {
            let agent = self.agents.get(*name).and_then(|agent| agent.local());
            seen.extend(
                agent
                    .map(edges)
                    .unwrap_or_default()
                    .into_iter()
                    .map(String::as_str),
            );
            next += 1;
        }
        seen.into_iter()
            .filter_map(|name| self.agents.get(name))
            .map(AsRef::as_ref)
    }
}

pub(crate) fn check(config: &Config, name: &str, item: &Item<'_>) {
    let Some(agent) = config.agents.get(name).and_then(|agent| agent.local()) else {
        return;
    };
    check_subagents(config, agent, &item.at("subagents"));
    check_handoffs(config, name, agent, &item.at("handoffs"));
    check_tool_names(agent, item);
    check_tool_choice(agent, &item.at("tool_choice"));
    if agent.limits.max_cost_usd.is_some() {
        let models = config
            .reachable(name)
            .filter_map(Agent::local)
            .flat_map(|agent| &agent.models);
        require_prices(models, &item.at("limits").at("max_cost_usd"), "");
    }
    let mut caps = config.spending_caps.iter();
    if let Some(cap) = caps.find(|cap| cap.max_cost_usd.is_some())
        && !item.is_stored()
    {
        let models = agent.models.iter().filter(|model| !model.is_scripted());
        let consequence = format!(", so the spending cap `{}` cannot count its cost", cap.name);
        require_prices(models, &item.at("model"), &consequence);
    }
}

fn require_prices<'a>(
    models: impl Iterator<Item = &'a Model>,
    place: &Item<'_>,
    consequence: &str,
) {
    let unpriced = models.filter(|model| model.price.is_none());
    for id in unpriced.map(|model| &model.id).collect::<IndexSet<_>>() {
        let fix = format!(
            "add `{id}: {{ input: …, output: … }}` under `prices`, in dollars for a million tokens"
        );
        place.reject(format!("`{id}` has no price{consequence}"), fix);
    }
}

fn check_subagents(config: &Config, agent: &LocalAgent, place: &Item<'_>) {
    let mut listed = HashSet::new();
    for subagent in agent
        .subagents
        .iter()
        .filter_map(|name| config.agents.get(name))
    {
        let name = &subagent.name;
        if !listed.insert(name) {
            place.reject(format!("`{name}` is listed twice"), "remove one");
        } else if subagent.description.is_none() {
            let fix =
                format!("add `description:` to `{name}`; the lead's model reads it to choose");
            place.reject(format!("sub-agent `{name}` has no description"), fix);
        }
    }
}

fn check_handoffs(config: &Config, own_name: &str, agent: &LocalAgent, place: &Item<'_>) {
    let mut listed = HashSet::new();
    for handoff in &agent.handoffs {
        let name = &handoff.agent;
        let Some(target) = config.agents.get(name) else {
            continue;
        };
        if name == own_name {
            place.reject(
                format!("`{name}` hands off to itself"),
                "remove it from its own `handoffs`",
            );
        } else if !listed.insert(name) {
            place.reject(format!("`{name}` is listed twice"), "remove one");
        } else if target.remote().is_some() {
            place.reject(
                format!("`{name}` is remote and cannot take a conversation over"),
                "list it under `subagents`",
            );
        } else if target.pool.is_some() {
            place.reject(
                format!("`{name}` has a `pool`, but a handoff's target runs in an orchestrator"),
                "list it under `subagents`",
            );
        } else if handoff.description.is_none() && target.description.is_none() {
            let fix = format!(
                "add `description:` to `{name}` or to this handoff; the model reads it to choose"
            );
            place.reject(format!("handoff target `{name}` has no description"), fix);
        }
    }
}

fn check_tool_names(agent: &LocalAgent, item: &Item<'_>) {
    let given = |name: &str| {
        let mut of_memory = agent.memory.iter().flat_map(|slot| &slot.tools);
        if of_memory.any(|tool| tool.name == name) {
            return Some("memory");
        }
        builtin_tools::key_that_brings(name, agent)
    };
    let mut targets = HashSet::new();
    let transfers = agent
        .handoffs
        .iter()
        .filter(|handoff| targets.insert(&handoff.agent));
    let tools = agent.tools.iter().map(|tool| (&tool.name, "tools"));
    let mut taken = HashSet::new();
    for (name, key) in tools.chain(transfers.map(|handoff| (&handoff.tool_name, "handoffs"))) {
        if let Some(source) = given(name) {
            item.at(key).reject(
                format!("`{name}` is the name of a tool that `{source}` adds"),
                "rename your tool",
            );
        } else if !taken.insert(name) {
            item.at(key).reject(
                format!("two tools are named `{name}`"),
                "remove one, or set the handoff's `tool_name`",
            );
        }
    }
}

impl LocalAgent {
    /// The names of the tools that its definition gives it, apart from the built-in ones.
    fn tool_names(&self) -> impl Iterator<Item = &str> {
        let of_memory = self.memory.iter().flat_map(|slot| &slot.tools);
        let tools = self.tools.iter().chain(of_memory).map(|tool| &tool.name);
        let transfers = self.handoffs.iter().map(|handoff| &handoff.tool_name);
        tools.chain(transfers).map(String::as_str)
    }

    /// Whether its definition gives it a tool of this name.
    pub fn has_tool(&self, name: &str) -> bool {
        self.tool_names().any(|own| own == name)
            || builtin_tools::key_that_brings(name, self).is_some()
    }
}

fn check_tool_choice(agent: &LocalAgent, place: &Item<'_>) {
    let ToolChoice::Tool(name) = &agent.tool_choice else {
        return;
    };
    // What a source serves is known only once it has been asked.
    if !agent.has_tool(name) && agent.selections.is_empty() {
        let hint = suggest(name, agent.tool_names().chain(["auto", "required", "none"]));
        let usual = "write auto, required, none or the name of one of its tools";
        place.reject(
            format!("the agent has no tool `{name}`"),
            hint.unwrap_or_else(|| usual.to_owned()),
        );
    }
}
