//! The agents that a tenant has registered through the API, beside the configured ones.

use std::collections::{BTreeMap, HashSet};

use retinue_config::{Config, Problem, Problems};
use retinue_mesh::call;
use retinue_proto::{
    Code, Failure, api,
    mesh::{LoadAgentsRequest, RegisteredAgent, SaveAgentRequest, StartRights},
};

use crate::Shared;

/// A run carries the definitions that it can reach, so they are kept small and few.
const MAX_DEFINITION_BYTES: usize = 64 * 1024;
const MAX_REGISTERED: usize = 500;
/// Each failed attempt means that another change succeeded.
const CHANGE_ATTEMPTS: u32 = 100;

pub(crate) struct Registry<'a> {
    configured: &'a Config,
    definitions: BTreeMap<String, String>,
    version: i64,
    /// The configured agents, and the registered ones that are valid.
    pub config: Config,
    /// Why the others are not: the configuration may have changed under them.
    problems: Vec<Problem>,
}

impl Shared {
    pub async fn registry(&self, tenant: &str) -> Result<Registry<'_>, Failure> {
        let stored = call(self.store.client().load_agents(LoadAgentsRequest {
            tenant: tenant.to_owned(),
        }))
        .await?;
        let definitions = stored
            .agents
            .into_iter()
            .map(|agent| (agent.name, agent.definition_json))
            .collect();
        Ok(Registry::new(
            self.resources.config(),
            definitions,
            stored.version,
            None,
        ))
    }

    /// Puts an agent, or without a definition deletes it. The change is stored only if the agents
    /// that it was checked against are still the tenant's, and is otherwise checked again.
    pub async fn register(
        &self,
        tenant: &str,
        name: &str,
        definition: Option<&str>,
    ) -> Result<Option<api::Agent>, Failure> {
        for attempt in 0..CHANGE_ATTEMPTS {
            let changed = match self.registry(tenant).await?.change(name, definition) {
                // What overtook the deletion may have been its own first try, whose reply was lost.
                Err(failure) if failure.code == Code::AgentNotFound && attempt > 0 => {
                    return Ok(None);
                }
                changed => changed?,
            };
            let agent = RegisteredAgent {
                name: name.to_owned(),
                definition_json: definition.unwrap_or("").to_owned(),
            };
            let request = SaveAgentRequest {
                tenant: tenant.to_owned(),
                agent: Some(agent),
                version: Some(changed.version),
            };
            if !call(self.store.client().save_agent(request))
                .await?
                .overtaken
            {
                let agents = changed.describe_all(&StartRights::default());
                return Ok(agents.into_iter().find(|agent| agent.name == name));
            }
        }
        Err(Code::ResourceExhausted.because("too many agents are being changed at once; try again"))
    }
}

impl<'a> Registry<'a> {
    /// `new` names the agent that is being put, if one is.
    fn new(
        configured: &'a Config,
        definitions: BTreeMap<String, String>,
        version: i64,
        new: Option<&str>,
    ) -> Self {
        let mut problems: Vec<Problem> = Vec::new();
        loop {
            let sound = definitions
                .iter()
                .filter(|(name, _)| problems.iter().all(|problem| problem.file != **name));
            match configured.with_new_registered(
                sound.map(|(name, json)| (name.as_str(), json.as_str())),
                new,
            ) {
                Ok(config) => {
                    return Self {
                        configured,
                        definitions,
                        version,
                        config,
                        problems,
                    };
                }
                Err(found) => problems.extend(found.0),
            }
        }
    }

    /// The registry after putting or deleting an agent, unless that would break it or another.
    fn change(self, name: &str, definition: Option<&str>) -> Result<Self, Failure> {
        let mut definitions = self.definitions;
        match definition {
            Some(json) if json.len() > MAX_DEFINITION_BYTES => {
                return Err(Code::RequestTooLarge.because(format!(
                    "a definition may have {MAX_DEFINITION_BYTES} bytes"
                )));
            }
            Some(json) => drop(definitions.insert(name.to_owned(), json.to_owned())),
            None if definitions.remove(name).is_some() => {}
            None => {
                return Err(
                    Code::AgentNotFound.because(format!("no agent named `{name}` is registered"))
                );
            }
        }
        if definitions.len() > MAX_REGISTERED {
            return Err(Code::InvalidArgument.because(format!(
                "a tenant may register {MAX_REGISTERED} agents; delete one"
            )));
        }
        let changed = Self::new(self.configured, definitions, self.version, Some(name));
        let was_sound =
            |problem: &Problem| self.problems.iter().all(|old| old.file != problem.file);
        changed.refuse(|problem| problem.file == name || was_sound(problem))?;
        Ok(changed)
    }

    /// The registered agents that a run of `lead` can reach, if these rights allow starting it.
    pub fn needed_by(
        &self,
        lead: &str,
        rights: &StartRights,
    ) -> Result<Vec<RegisteredAgent>, Failure> {
        if rights.names(lead) {
            self.refuse(|problem| problem.file == lead)?;
        }
        let entries = self.entries();
        if !self.config.agents.contains_key(lead) || !rights.allow(lead, entries.contains(lead)) {
            let agents = self.describe_all(rights);
            let known: Vec<_> = agents
                .iter()
                .filter(|agent| agent.startable)
                .take(50)
                .map(|agent| agent.name.as_str())
                .collect();
            let cause = format!(
                "there is no agent `{lead}` that this caller may start; the agents are: {}",
                known.join(", ")
            );
            return Err(Code::AgentNotFound.because(cause));
        }
        let needed = self.config.reachable(lead).filter_map(|agent| {
            self.definitions
                .get_key_value(&agent.name)
                .filter(|_| agent.registered)
        });
        Ok(needed
            .map(|(name, json)| RegisteredAgent {
                name: name.clone(),
                definition_json: json.clone(),
            })
            .collect())
    }

    fn refuse(&self, matters: impl Fn(&Problem) -> bool) -> Result<(), Failure> {
        let problems: Vec<_> = self
            .problems
            .iter()
            .filter(|problem| matters(problem))
            .take(20)
            .cloned()
            .collect();
        if problems.is_empty() {
            Ok(())
        } else {
            Err(Code::ConfigInvalid.because(Problems(problems).to_string()))
        }
    }

    /// An agent whose lead has stopped being valid is still that lead's.
    fn entries(&self) -> HashSet<&str> {
        let mut entries: HashSet<_> = self.config.entries().into_iter().collect();
        for (name, json) in &self.definitions {
            if self.problems.iter().all(|problem| problem.file != *name) {
                continue;
            }
            // A damaged definition may have listed any of them.
            let listed = retinue_config::agents_listed_in(json);
            for listed in listed.unwrap_or_else(|| self.definitions.keys().cloned().collect()) {
                if self
                    .config
                    .agents
                    .get(&listed)
                    .is_some_and(|agent| agent.registered && agent.entry.is_none())
                {
                    entries.remove(listed.as_str());
                }
            }
        }
        entries
    }

    /// The agents that these rights can start, and those that work for them. The latter's
    /// definitions are left out.
    pub fn describe_reachable(&self, rights: &StartRights) -> Vec<api::Agent> {
        let mut agents = self.describe_all(rights);
        let leads = agents
            .iter()
            .filter(|agent| agent.startable)
            .map(|agent| agent.name.as_str());
        let reachable: HashSet<_> = self
            .config
            .reachable_from(leads)
            .map(|agent| agent.name.clone())
            .collect();
        agents.retain(|agent| reachable.contains(&agent.name));
        for agent in agents.iter_mut().filter(|agent| !agent.startable) {
            agent.definition_json.clear();
        }
        agents
    }

    pub fn describe_all(&self, rights: &StartRights) -> Vec<api::Agent> {
        let entries = self.entries();
        let registered = self
            .definitions
            .keys()
            .filter(|name| !self.configured.agents.contains_key(*name));
        let mut agents: Vec<_> = self
            .configured
            .agents
            .keys()
            .chain(registered)
            .map(|name| self.describe(name))
            .collect();
        for agent in &mut agents {
            let can_lead = self
                .config
                .agents
                .get(&agent.name)
                .is_some_and(|agent| agent.can_lead());
            agent.entry = entries.contains(agent.name.as_str());
            agent.startable = can_lead && rights.allow(&agent.name, agent.entry);
        }
        agents
    }

    fn describe(&self, name: &str) -> api::Agent {
        let agent = self.config.agents.get(name);
        let definition = self.definitions.get(name);
        let local = agent.and_then(|agent| agent.local());
        api::Agent {
            name: name.to_owned(),
            description: agent
                .and_then(|agent| agent.description.clone())
                .unwrap_or_default(),
            model: local
                .and_then(|local| local.models.first())
                .map(|model| model.id.clone())
                .unwrap_or_default(),
            tools: local
                .iter()
                .flat_map(|local| &local.tools)
                .map(|tool| tool.name.clone())
                .collect(),
            subagents: local
                .map(|local| local.subagents.clone())
                .unwrap_or_default(),
            handoffs: local
                .iter()
                .flat_map(|local| &local.handoffs)
                .map(|handoff| handoff.agent.clone())
                .collect(),
            remote: agent.is_some_and(|agent| agent.remote().is_some()),
            definition_json: definition.cloned().unwrap_or_default(),
            ..api::Agent::default()
        }
    }
}
