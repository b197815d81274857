//! Which agents callers may start. Starting any other would go around the rules of the agent that
//! lists it.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use crate::{Agent, Config, LocalAgent, Permission};

/// Who leads a team.
enum Lead<'a> {
    Known(&'a Agent),
    /// It is not the first in the file, but starting that one would go around its rule.
    ByItsRule(&'a Agent),
    /// A team must not lose its lead, so both count.
    Either(&'a Agent, &'a Agent),
}

impl<'a> Lead<'a> {
    fn agents(self) -> Vec<&'a Agent> {
        match self {
            Self::Known(lead) | Self::ByItsRule(lead) => vec![lead],
            Self::Either(first, other) => vec![first, other],
        }
    }

    fn doubt(self) -> Option<String> {
        match self {
            Self::Known(_) => None,
            Self::ByItsRule(lead) => Some(format!(
                "`{}` is taken for its team's lead, since it has a rule about its teammates' \
                 tools; give it \
                 `entry: true` if it is, and `entry: false` if it is not",
                lead.name
            )),
            Self::Either(first, other) => Some(format!(
                "either `{}` or `{}` may be meant as their team's lead, so both are entries; \
                 give the lead `entry: true`",
                first.name, other.name
            )),
        }
    }
}

impl Config {
    /// The names of the entries, in the order of their definitions. What a tenant registers changes
    /// nothing for the configured agents.
    pub fn entries(&self) -> Vec<&str> {
        let mut entries: HashSet<_> = self
            .leads()
            .into_iter()
            .flat_map(Lead::agents)
            .map(|lead| &lead.name)
            .collect();
        entries.extend(
            self.agents
                .values()
                .filter(|agent| agent.entry == Some(true))
                .map(|agent| &agent.name),
        );
        let agents = self
            .agents
            .values()
            .filter(|agent| entries.contains(&agent.name) && agent.can_lead());
        agents.map(|agent| agent.name.as_str()).collect()
    }

    /// Warnings about entries that were guessed, each with its fix.
    pub fn doubts_about_entries(&self) -> Vec<String> {
        self.leads().into_iter().filter_map(Lead::doubt).collect()
    }

    fn leads(&self) -> Vec<Lead<'_>> {
        let mut leads = Vec::new();
        for registered in [false, true] {
            let agents = self
                .agents
                .values()
                .map(AsRef::as_ref)
                .filter(|agent| agent.registered == registered);
            leads.extend(
                self.teams_among(&agents.collect::<Vec<_>>())
                    .iter()
                    .filter_map(|team| lead_of(team)),
            );
        }
        leads
    }

    /// The groups that nobody outside lists: single agents, and teams whose members all reach one
    /// another.
    fn teams_among<'a>(&'a self, agents: &[&'a Agent]) -> Vec<Vec<&'a Agent>> {
        let listed: HashSet<_> = agents
            .iter()
            .flat_map(|agent| others_listed_by(agent))
            .collect();
        let mut tops = agents.to_vec();
        tops.retain(|agent| !listed.contains(&agent.name));
        let led: HashSet<_> = self
            .reachable_from(tops.iter().map(|top| top.name.as_str()))
            .map(|agent| &agent.name)
            .collect();
        let mut teams: Vec<_> = tops.into_iter().map(|top| vec![top]).collect();

        // Whoever is left is in a team that hands back, or works for one.
        let mut rest = agents.to_vec();
        rest.retain(|agent| !led.contains(&agent.name));
        let reach: HashMap<_, HashSet<_>> = rest
            .iter()
            .map(|agent| {
                (
                    &agent.name,
                    self.reachable(&agent.name)
                        .map(|other| &other.name)
                        .collect(),
                )
            })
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
                teams.push(team);
            }
        }
        teams
    }
}

/// The agents that a registered definition lists, whether or not the rest of it is valid.
/// `None` if it is not even JSON.
pub fn agents_listed_in(definition_json: &str) -> Option<Vec<String>> {
    let definition = serde_json::from_str::<Value>(definition_json).ok()?;
    let items = ["subagents", "handoffs"]
        .into_iter()
        .filter_map(|key| definition[key].as_array())
        .flatten();
    let names = items.filter_map(|item| item.as_str().or(item["agent"].as_str()));
    Some(names.map(str::to_owned).collect())
}

fn others_listed_by(agent: &Agent) -> impl Iterator<Item = &String> {
    agent
        .local()
        .into_iter()
        .flat_map(LocalAgent::listed_agents)
        .filter(|name| **name != agent.name)
}

/// In a team whose members all reach one another, nothing says outright which is the lead.
///
/// A rule about tools that only its teammates have gives it away. Otherwise it is the first in the
/// file, unless another looks more like one: it lists more of the team, or it has rules and the
/// first has none. One of those two signs leaves it open, until either says that it is an entry.
fn lead_of<'a>(team: &[&'a Agent]) -> Option<Lead<'a>> {
    let mut candidates = team.to_vec();
    candidates.retain(|agent| agent.entry != Some(false) && agent.can_lead());
    let first = *candidates.first()?;
    if let Some(&lead) = candidates
        .iter()
        .find(|agent| restricts_only_others(agent, team))
    {
        let is_certain = lead.name == first.name || lead.entry.is_some();
        return Some(if is_certain {
            Lead::Known(lead)
        } else {
            Lead::ByItsRule(lead)
        });
    }
    let names: HashSet<_> = team.iter().map(|member| &member.name).collect();
    let teammates = |agent: &Agent| {
        others_listed_by(agent)
            .filter(|name| names.contains(name))
            .collect::<HashSet<_>>()
            .len()
    };
    let mut likeliest = first;
    for candidate in candidates {
        if (teammates(candidate), has_rules(candidate))
            > (teammates(likeliest), has_rules(likeliest))
        {
            likeliest = candidate;
        }
    }
    let has_both_signs =
        teammates(likeliest) > teammates(first) && has_rules(likeliest) && !has_rules(first);
    Some(
        if likeliest.name == first.name || has_both_signs || likeliest.entry.is_some() {
            Lead::Known(likeliest)
        } else if first.entry.is_some() {
            Lead::Known(first)
        } else {
            Lead::Either(first, likeliest)
        },
    )
}

/// Whether starting one of its teammates would go around anything.
fn has_rules(agent: &Agent) -> bool {
    let Some(local) = agent.local() else {
        return false;
    };
    let limits = local.limits;
    let has_budget = limits.max_tokens.is_some()
        || limits.max_cost_usd.is_some()
        || limits.max_duration.is_some();
    let guards_handoffs = local
        .handoffs
        .iter()
        .any(|handoff| handoff.enabled.is_some() || handoff.on_handoff.is_some());
    !local.policy.is_empty() || local.approve.is_some() || has_budget || guards_handoffs
}

fn restricts_only_others(agent: &Agent, team: &[&Agent]) -> bool {
    let Some(local) = agent.local() else {
        return false;
    };
    let tools_of = |agent: &LocalAgent| {
        agent
            .tools
            .iter()
            .map(|tool| tool.name.clone())
            .collect::<Vec<_>>()
    };
    let own = tools_of(local);
    let all: Vec<_> = team
        .iter()
        .filter_map(|member| member.local())
        .flat_map(tools_of)
        .collect();
    let mut restrictions = local
        .policy
        .rules
        .iter()
        .filter(|rule| rule.action != Permission::Allow);
    // A pattern such as `*` also covers the agent's own transfer tools, so it gives nothing away.
    let transfers: Vec<_> = local
        .handoffs
        .iter()
        .map(|handoff| handoff.tool_name.clone())
        .collect();
    restrictions.any(|rule| rule.covers(&all) && !rule.covers(&own) && !rule.covers(&transfers))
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
        Config::parse(
            &json!({ "tools": tools, "agents": agents }).to_string(),
            Path::new("test"),
            None,
        )
        .unwrap()
    }

    #[test]
    fn an_agent_that_another_lists_is_no_entry_unless_it_says_so() {
        let config = config(json!({
            "top": {
                "subagents": ["top", "clerk", "both"],
                "handoffs": ["desk"],
                "tools": ["consult"],
            },
            "clerk": {}, "desk": {}, "lead": {},
            "both": { "entry": true }, "alone": {}, "hidden": { "entry": false },
        }));
        assert_eq!(config.entries(), ["top", "both", "alone"]);
    }

    #[test]
    fn a_team_that_hands_back_keeps_its_lead() {
        let back = json!({ "handoffs": ["lead"] });
        let clerk = json!({ "handoffs": ["lead"], "tools": ["pay"] });
        let strict =
            json!({ "handoffs": ["a"], "permissions": [{ "tool": "pay", "action": "ask" }] });
        let to_a = json!({ "handoffs": ["a"] });
        let careful = |targets: &[&str]| json!({ "handoffs": targets, "sandbox": true });
        for (agents, entries) in [
            (
                json!({ "lead": { "handoffs": ["a", "b"] }, "a": back, "b": back }),
                &["lead"][..],
            ),
            (json!({ "lead": strict, "a": clerk }), &["lead"]),
            (json!({ "a": clerk, "lead": strict }), &["lead"]),
            (
                json!({ "lead": { "handoffs": ["a"] }, "a": back }),
                &["lead"],
            ),
            (
                json!({
                    "lead": strict,
                    "a": { "handoffs": ["lead", "b"], "tools": ["pay"] },
                    "b": to_a,
                }),
                &["lead"],
            ),
            (
                json!({
                    "b": to_a,
                    "a": { "handoffs": ["lead", "b"], "tools": ["pay"] },
                    "lead": strict,
                }),
                &["lead"],
            ),
            (
                json!({ "lead": careful(&["a"]), "a": careful(&["lead"]) }),
                &["lead"],
            ),
            (
                json!({ "a": back, "b": back, "lead": careful(&["a", "b"]) }),
                &["lead"],
            ),
            (
                json!({ "lead": to_a, "a": { "handoffs": ["lead"], "entry": true } }),
                &["lead", "a"],
            ),
            (
                json!({ "a": { "handoffs": ["lead"], "entry": false }, "lead": to_a }),
                &["lead"],
            ),
            (
                json!({
                    "a": { "handoffs": ["b"] },
                    "b": { "handoffs": ["a"] },
                    "lead": { "handoffs": ["a"] },
                }),
                &["lead"],
            ),
        ] {
            assert_eq!(config(agents.clone()).entries(), entries, "{agents}");
        }
    }

    #[test]
    fn a_lead_that_is_guessed_is_reported_until_it_says_so() {
        let strict =
            json!({ "handoffs": ["a"], "permissions": [{ "tool": "pay", "action": "deny" }] });
        for (lead, entries, doubt) in [
            (
                json!({ "handoffs": ["a"], "sandbox": true }),
                &["a", "lead"][..],
                "either `a` or `lead`",
            ),
            (strict, &["lead"], "`lead` is taken for"),
        ] {
            let mut agents =
                json!({ "a": { "handoffs": ["lead"], "tools": ["pay"] }, "lead": lead });
            let unsure = config(agents.clone());
            assert_eq!(unsure.entries(), entries);
            assert!(unsure.doubts_about_entries()[0].starts_with(doubt));
            agents["lead"]["entry"] = true.into();
            let sure = config(agents);
            assert_eq!(
                (sure.entries(), sure.doubts_about_entries()),
                (vec!["lead"], Vec::new())
            );
        }
    }

    #[test]
    fn a_registered_agent_takes_no_entry_from_the_configuration() {
        let own = [
            (
                "wrapper",
                r#"{"model": "ollama/m", "subagents": ["lead", "inner"]}"#,
            ),
            ("inner", r#"{"model": "ollama/m", "description": "x"}"#),
        ];
        assert_eq!(
            config(json!({ "lead": {} }))
                .with_registered(own)
                .unwrap()
                .entries(),
            ["lead", "wrapper"]
        );
    }
}
