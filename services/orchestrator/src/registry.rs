//! The agents that a tenant has registered through the API, beside the configured ones.

use std::collections::BTreeMap;

use retinue_config::{Config, Problem, Problems};
use retinue_mesh::rpc;
use retinue_proto::{
    Code, Failure, api,
    mesh::{LoadAgentsRequest, RegisteredAgent},
};

use crate::Shared;

/// A run carries the definitions that it can reach, so they are kept small and few.
const MAX_DEFINITION_BYTES: usize = 64 * 1024;
const MAX_REGISTERED: usize = 500;

pub(crate) struct Registry<'a> {
    configured: &'a Config,
    definitions: BTreeMap<String, String>,
    /// The configured agents, and the registered ones that are valid.
    pub config: Config,
    /// Why the others are not: the configuration may have changed under them.
    problems: Vec<Problem>,
}

impl Shared {
    pub async fn registry(&self, tenant: &str) -> Result<Registry<'_>, Failure> {
        let stored = rpc!(self.setting.store, load_agents, LoadAgentsRequest { tenant: tenant.to_owned() }).await?;
        Ok(Registry::new(
            self.setting.config(),
            stored.agents.into_iter().map(|agent| (agent.name, agent.definition_json)).collect(),
        ))
    }
}

impl<'a> Registry<'a> {
    fn new(configured: &'a Config, definitions: BTreeMap<String, String>) -> Self {
        let mut problems: Vec<Problem> = Vec::new();
        loop {
            let sound = definitions.iter().filter(|(name, _)| problems.iter().all(|problem| problem.file != **name));
            match configured.with_registered(sound.map(|(name, json)| (name.as_str(), json.as_str()))) {
                Ok(config) => return Self { configured, definitions, config, problems },
                Err(found) => problems.extend(found.0),
            }
        }
    }

    /// The registry after putting or deleting an agent, unless that would break it or another.
    pub fn change(self, name: &str, definition: Option<&str>) -> Result<Self, Failure> {
        let mut definitions = self.definitions;
        match definition {
            Some(json) if json.len() > MAX_DEFINITION_BYTES => {
                return Err(
                    Code::RequestTooLarge.because(format!("a definition may have {MAX_DEFINITION_BYTES} bytes"))
                );
            }
            Some(json) => drop(definitions.insert(name.to_owned(), json.to_owned())),
            None if definitions.remove(name).is_some() => {}
            None => return Err(Code::AgentNotFound.because(format!("no agent named `{name}` is registered"))),
        }
        if definitions.len() > MAX_REGISTERED {
            return Err(
                Code::InvalidArgument.because(format!("a tenant may register {MAX_REGISTERED} agents; delete one"))
            );
        }
        let changed = Self::new(self.configured, definitions);
        let was_sound = |problem: &Problem| self.problems.iter().all(|old| old.file != problem.file);
        changed.refuse(|problem| problem.file == name || was_sound(problem))?;
        Ok(changed)
    }

    /// The registered agents that a run of `lead` can reach.
    pub fn needed_by(&self, lead: &str) -> Result<Vec<RegisteredAgent>, Failure> {
        self.refuse(|problem| problem.file == lead)?;
        if !self.config.agents.contains_key(lead) {
            let known: Vec<_> = self.config.agents.keys().take(50).map(String::as_str).collect();
            return Err(Code::AgentNotFound
                .because(format!("there is no agent `{lead}`; the agents are: {}", known.join(", "))));
        }
        let needed = self
            .config
            .reachable(lead)
            .filter_map(|agent| self.definitions.get_key_value(&agent.name).filter(|_| agent.registered));
        Ok(needed.map(|(name, json)| RegisteredAgent { name: name.clone(), definition_json: json.clone() }).collect())
    }

    fn refuse(&self, matters: impl Fn(&Problem) -> bool) -> Result<(), Failure> {
        let problems: Vec<_> = self.problems.iter().filter(|problem| matters(problem)).take(20).cloned().collect();
        if problems.is_empty() { Ok(()) } else { Err(Code::ConfigInvalid.because(Problems(problems).to_string())) }
    }

    pub fn describe_all(&self) -> Vec<api::Agent> {
        let registered = self.definitions.keys().filter(|name| !self.configured.agents.contains_key(*name));
        self.configured.agents.keys().chain(registered).filter_map(|name| self.describe(name)).collect()
    }

    pub fn describe(&self, name: &str) -> Option<api::Agent> {
        let (agent, definition) = (self.config.agents.get(name), self.definitions.get(name));
        let local = agent.and_then(|agent| agent.local());
        (agent.is_some() || definition.is_some()).then(|| api::Agent {
            name: name.to_owned(),
            description: agent.and_then(|agent| agent.description.clone()).unwrap_or_default(),
            model: local.and_then(|local| local.models.first()).map(|model| model.id.clone()).unwrap_or_default(),
            tools: local.iter().flat_map(|local| &local.tools).map(|tool| tool.name.clone()).collect(),
            subagents: local.map(|local| local.subagents.clone()).unwrap_or_default(),
            handoffs: local.iter().flat_map(|local| &local.handoffs).map(|handoff| handoff.agent.clone()).collect(),
            remote: agent.is_some_and(|agent| agent.remote().is_some()),
            definition_json: definition.cloned().unwrap_or_default(),
        })
    }
}
