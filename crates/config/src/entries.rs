//! Which agents callers may start. Starting any other would go around the rules of the agent that lists it.

use std::collections::{HashMap, HashSet};

use crate::{Agent, Config, LocalAgent, Permission};

impl Config {
    /// The names of the entries, in the order of their definitions. What a tenant registers changes nothing for the
    /// configured agents.
    pub fn entries(&self) -> Vec<&str> {
        let mut entries = HashSet::new();
        for registered in [false, true] {
            let agents = self.agents.values().map(AsRef::as_ref).filter(|agent| agent.registered == registered);
            entries.extend(self.entries_among(&agents.collect::<Vec<_>>()));
        }
        self.agents.keys().map(String::as_str).filter(|name| entries.contains(name)).collect()
    }

    fn entries_among<'a>(&'a self, agents: &[&'a Agent]) -> Vec<&'a str> {
        let listed: HashSet<_> = agents.iter().flat_map(|agent| others_listed_by(agent)).collect();
        let mut tops = agents.to_vec();
        tops.retain(|agent| agent.entry == Some(true) || !listed.contains(&agent.name));
        let led: HashSet<_> =
            self.reachable_from(tops.iter().map(|top| top.name.as_str())).map(|agent| &agent.name).collect();

        // Whoever is left is in a team that hands back, or works for one.
        let mut rest = agents.to_vec();
        rest.retain(|agent| !led.contains(&agent.name));
        let reach: HashMap<_, HashSet<_>> = rest
            .iter()
            .map(|agent| (&agent.name, self.reachable(&agent.name).map(|other| &other.name).collect()))
            .collect();
        let reaches = |from: &Agent, to: &Agent| reach[&from.name].contains(&to.name);
        let mut seen = HashSet::new();
        for agent in &rest {
            if seen.contains(&agent.name) {
                continue;
            }
            let mut team = rest.clone();
            team.retain(|other| reaches(other, agent));
            if team.iter().all(|member| reaches(agent, member)) {
                seen.extend(team.iter().map(|member| &member.name));
                tops.extend(leads_of(&team));
            }
        }
        tops.retain(|agent| agent.entry != Some(false) && agent.can_lead());
        tops.into_iter().map(|agent| agent.name.as_str()).collect()
    }
}

fn others_listed_by(agent: &Agent) -> impl Iterator<Item = &String> {
    agent.local().into_iter().flat_map(LocalAgent::listed_agents).filter(|name| **name != agent.name)
}

/// In a team whose members all reach one another, nothing says outright which is the lead.
///
/// A lead lists the most of the others and, among equals, is one that has a policy. The first in the file is usually
/// meant too, so it counts unless starting it would go around a lead's rule on one of its tools.
fn leads_of<'a>(team: &[&'a Agent]) -> Vec<&'a Agent> {
    let names: HashSet<_> = team.iter().map(|member| &member.name).collect();
    let rank = |agent: &Agent| {
        let teammates: HashSet<_> = others_listed_by(agent).filter(|name| names.contains(name)).collect();
        (teammates.len(), agent.local().is_some_and(|local| !local.policy.is_empty()))
    };
    let mut candidates = team.to_vec();
    candidates.retain(|agent| agent.entry != Some(false) && agent.can_lead());
    let highest = candidates.iter().map(|agent| rank(agent)).max();
    let mut leads = candidates.clone();
    leads.retain(|agent| Some(rank(agent)) == highest);
    if let Some(first) = candidates.first()
        && !leads.iter().any(|lead| restricts_tools_of(lead, first))
    {
        leads.push(first);
    }
    leads
}

fn restricts_tools_of(lead: &Agent, member: &Agent) -> bool {
    let (Some(lead), Some(member)) = (lead.local(), member.local()) else { return false };
    let tools: Vec<_> = member.tools.iter().map(|tool| tool.name.clone()).collect();
    lead.policy.rules.iter().any(|rule| rule.action != Permission::Allow && rule.covers(&tools))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::{Value, json};

    use super::*;

    fn config(mut agents: Value) -> Config {
        for agent in agents.as_object_mut().unwrap().values_mut() {
            agent["model"] = "ollama/m".into();
            agent["description"] = "An agent".into();
        }
        let tools = json!({ "pay": { "command": ["true"] }, "consult": { "delegate": "lead" } });
        Config::parse(&json!({ "tools": tools, "agents": agents }).to_string(), Path::new("test"), None).unwrap()
    }

    #[test]
    fn an_agent_that_another_lists_is_no_entry_unless_it_says_so() {
        let config = config(json!({
            "top": { "subagents": ["top", "clerk", "both"], "handoffs": ["desk"], "tools": ["consult"] },
            "clerk": {}, "desk": {}, "lead": {}, "both": { "entry": true }, "alone": {}, "hidden": { "entry": false },
        }));
        assert_eq!(config.entries(), ["top", "both", "alone"]);
    }

    #[test]
    fn a_team_that_hands_back_keeps_its_lead() {
        let back = json!({ "handoffs": ["lead"] });
        let clerk = json!({ "handoffs": ["lead"], "tools": ["pay"] });
        let strict = json!({ "handoffs": ["a"], "permissions": [{ "tool": "pay", "action": "ask" }] });
        for (agents, entries) in [
            (json!({ "lead": { "handoffs": ["a", "b"] }, "a": back, "b": back }), &["lead"][..]),
            (json!({ "lead": strict, "a": clerk }), &["lead"]),
            (json!({ "a": clerk, "lead": strict }), &["lead"]),
            (json!({ "a": back, "lead": { "handoffs": ["a"], "entry": true } }), &["lead"]),
            (json!({ "a": { "handoffs": ["lead"], "entry": false }, "lead": { "handoffs": ["a"] } }), &["lead"]),
            (json!({ "a": back, "lead": { "handoffs": ["a"], "subagents": ["b"] }, "b": {} }), &["a", "lead"]),
            (json!({ "lead": { "handoffs": ["a"] }, "a": { "handoffs": ["lead"], "sandbox": true } }), &["lead", "a"]),
            (
                json!({ "a": { "handoffs": ["b"] }, "b": { "handoffs": ["a"] }, "lead": { "handoffs": ["a"] } }),
                &["lead"],
            ),
        ] {
            assert_eq!(config(agents.clone()).entries(), entries, "{agents}");
        }
    }

    #[test]
    fn a_registered_agent_takes_no_entry_from_the_configuration() {
        let own = [
            ("wrapper", r#"{"model": "ollama/m", "subagents": ["lead", "inner"]}"#),
            ("inner", r#"{"model": "ollama/m", "description": "x"}"#),
        ];
        assert_eq!(config(json!({ "lead": {} })).with_registered(own).unwrap().entries(), ["lead", "wrapper"]);
    }
}
