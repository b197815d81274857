//! Whose hooks, rules, guardrails and mode bind a task.

use std::sync::Arc;

use indexmap::IndexSet;
use retinue_config::{Agent, Function, Hook, Mode, Policy, Stage};
use retinue_model::PermissionMode;

use crate::context::Scope;

/// The policies of the agents above a task, of its own agent, and of a handoff's target.
#[derive(Clone, Copy)]
pub(crate) struct Policies<'a> {
    scope: &'a Scope,
    current_agent: &'a str,
}

impl<'a> Policies<'a> {
    pub fn new(scope: &'a Scope, current_agent: &'a str) -> Self {
        Self {
            scope,
            current_agent,
        }
    }

    /// Outermost first, and some perhaps twice.
    pub fn agent_names(self) -> impl Iterator<Item = &'a str> {
        let spec = &self.scope.spec;
        let ancestors = spec.ancestors.iter().map(String::as_str);
        ancestors.chain([spec.agent.as_str(), self.current_agent])
    }

    /// In the same order.
    pub fn all(self) -> impl Iterator<Item = &'a Policy> {
        let agents = self
            .agent_names()
            .filter_map(|name| self.scope.team.local(name));
        agents.map(|agent| &agent.policy)
    }

    /// The agents that have any policy, outermost first and each once.
    pub fn agents(self) -> Vec<Arc<Agent>> {
        let mut agents: Vec<Arc<Agent>> = Vec::new();
        for member in self
            .agent_names()
            .filter_map(|name| self.scope.team.member(name))
        {
            let has_policy = member
                .agent
                .local()
                .is_some_and(|local| !local.policy.is_empty());
            if has_policy && agents.iter().all(|known| known.name != member.agent.name) {
                agents.push(member.agent.clone());
            }
        }
        agents
    }

    /// Whether any has a guardrail on this stage.
    pub fn have_guardrail(self, stage: Stage) -> bool {
        self.all().any(|policy| policy.guards(stage))
    }

    pub fn hooks(self, wanted: Hook) -> IndexSet<Function> {
        hooks_in(self.all(), wanted)
    }

    pub fn have_hook(self, wanted: Hook) -> bool {
        self.all()
            .flat_map(|policy| &policy.hooks)
            .any(|(hook, _)| *hook == wanted)
    }

    /// Whether every program that the task starts runs in a sandbox.
    pub fn require_sandbox(self) -> bool {
        self.all().any(|policy| policy.sandbox)
    }

    /// Whether an agent or the run's caller has set this mode.
    pub fn are_in_mode(self, mode: Mode) -> bool {
        let of_caller = match self.scope.run.permission_mode {
            PermissionMode::Unspecified => None,
            PermissionMode::Plan => Some(Mode::Plan),
            PermissionMode::DontAsk => Some(Mode::DontAsk),
        };
        of_caller == Some(mode) || self.all().any(|policy| policy.mode == Some(mode))
    }
}

pub(crate) fn hooks_in<'a>(
    policies: impl Iterator<Item = &'a Policy>,
    wanted: Hook,
) -> IndexSet<Function> {
    let hooks = policies.flat_map(|policy| &policy.hooks);
    hooks
        .filter(|(hook, _)| *hook == wanted)
        .map(|(_, function)| function.clone())
        .collect()
}

pub(crate) fn guards_input(agent: &Agent) -> bool {
    agent
        .local()
        .is_some_and(|local| local.policy.guards(Stage::Input))
}
