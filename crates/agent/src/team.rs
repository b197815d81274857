//! The tools that each agent can be offered, built once from a configuration.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use indexmap::IndexMap;
use retinue_config::{
    Action, Agent, Config, Handoff, LocalAgent, QUESTION_TOOL, SKILL_TOOL, Schema, Stage,
    TASK_TOOLS, Tool,
};
use retinue_proto::{api::CatalogEntry, ids};
use serde_json::{Value, json};

#[derive(Debug)]
pub struct Team {
    pub config: Config,
    members: HashMap<String, Arc<Member>>,
    /// Whether any agent has one. Most teams have none, and their calls are spared the search.
    pub(crate) has_input_guardrails: bool,
}

/// An agent, with every tool that it might be offered.
#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub agent: Arc<Agent>,
    pub tools: IndexMap<String, Arc<Offered>>,
    /// The part of its system prompt that lists its sub-agents.
    pub subagents_block: String,
    pub skills_block: String,
    pub memory_block: String,
}

/// A tool as a model sees it.
#[derive(Debug)]
pub struct Offered {
    pub name: String,
    pub description: String,
    pub input: Schema,
    pub(crate) role: Role,
}

#[derive(Debug)]
pub(crate) enum Role {
    Own(Arc<Tool>),
    Task,
    Status,
    Await,
    Cancel,
    Question,
    Skill,
    Transfer(Box<Handoff>),
}

impl Team {
    pub fn new(config: Config) -> Self {
        let member = |(name, agent): (&String, &Arc<Agent>)| {
            (name.clone(), Arc::new(Member::new(agent, &config)))
        };
        let mut locals = config.agents.values().filter_map(|agent| agent.local());
        let has_input_guardrails = locals.any(|agent| agent.policy.guards(Stage::Input));
        Self {
            members: config.agents.iter().map(member).collect(),
            has_input_guardrails,
            config,
        }
    }

    pub(crate) fn member(&self, name: &str) -> Option<&Arc<Member>> {
        self.members.get(name)
    }

    pub(crate) fn local(&self, name: &str) -> Option<&LocalAgent> {
        self.member(name)?.agent.local()
    }
}

impl Member {
    fn new(agent: &Arc<Agent>, config: &Config) -> Self {
        let (subagents_block, skills_block, memory_block) = Default::default();
        let mut member = Self {
            agent: agent.clone(),
            tools: IndexMap::new(),
            subagents_block,
            skills_block,
            memory_block,
        };
        let Some(local) = agent.local() else {
            return member;
        };
        let description = |name: &String| {
            config
                .agents
                .get(name)
                .and_then(|agent| agent.description.clone())
                .unwrap_or_default()
        };

        for tool in &local.tools {
            let fallback = if let Action::Delegate(delegate) = &tool.action {
                description(&delegate.agent)
            } else {
                String::new()
            };
            member.add(own_tool(tool.name.clone(), tool, fallback));
        }
        let entry = |name: &String| CatalogEntry {
            name: name.clone(),
            description: description(name),
        };
        member.add_subagents(&local.subagents.iter().map(entry).collect::<Vec<_>>());
        if local.ask_question {
            member.add(QUESTION.clone());
        }
        if !local.skills.is_empty() {
            let names: Vec<_> = local.skills.iter().map(|skill| &skill.name).collect();
            let properties = json!({ "name": { "type": "string", "enum": names } });
            member.add(builtin(
                SKILL_TOOL,
                Role::Skill,
                "Returns the instructions of a skill.",
                properties,
                &["name"],
            ));
            let lines = listing(
                local
                    .skills
                    .iter()
                    .map(|skill| (&skill.name, &skill.description)),
            );
            member.skills_block = format!(
                "## Available skills\n{lines}\nWhen one fits the work, read it with `{SKILL_TOOL}` first."
            );
        }
        for handoff in &local.handoffs {
            member.add(Arc::new(Offered {
                name: handoff.tool_name.clone(),
                description: handoff
                    .description
                    .clone()
                    .unwrap_or_else(|| description(&handoff.agent)),
                input: handoff.input.clone(),
                role: Role::Transfer(Box::new(handoff.clone())),
            }));
        }
        member
    }

    pub fn is_transfer(&self, tool_name: &str) -> bool {
        self.tools
            .get(tool_name)
            .is_some_and(|tool| matches!(tool.role, Role::Transfer(_)))
    }

    fn add(&mut self, tool: Arc<Offered>) {
        self.tools.insert(tool.name.clone(), tool);
    }

    pub fn add_subagents(&mut self, subagents: &[CatalogEntry]) {
        if subagents.is_empty() {
            return;
        }
        self.add(task_tool(
            &subagents
                .iter()
                .map(|entry| &entry.name)
                .collect::<Vec<_>>(),
        ));
        BACKGROUND_TOOLS
            .iter()
            .for_each(|tool| self.add(tool.clone()));
        let lines = listing(
            subagents
                .iter()
                .map(|entry| (&entry.name, &entry.description)),
        );
        self.subagents_block = format!("## Available sub-agents\n{lines}\n{DELEGATION_RULES}");
    }

    /// Adds a tool whose name nobody has checked, under the first name that providers accept and
    /// that is free.
    pub fn add_found(&mut self, tool: &Arc<Tool>) {
        let source = if let Action::Served(source, _) = &tool.action {
            source.name.as_str()
        } else {
            ""
        };
        let hashed = format!(
            "{:08x}_{}",
            ids::digest(0, [source, &tool.name]) as u32,
            tool.name
        );
        let candidates = [tool.name.clone(), format!("{source}_{}", tool.name), hashed]
            .map(|name| ids::tool_name(&name).into_owned());
        if let Some(name) = candidates
            .into_iter()
            .find(|name| !self.tools.contains_key(name))
        {
            self.add(own_tool(name, tool, String::new()));
        }
    }
}

impl Offered {
    /// Every name that a rule may know the tool by, so that none misses it because it was renamed
    /// for the model.
    pub(crate) fn aliases(&self) -> Vec<String> {
        let mut names = vec![self.name.clone()];
        if let Role::Own(tool) = &self.role
            && let Action::Served(source, own_name) = &tool.action
        {
            names.extend([own_name.clone(), format!("{}/{own_name}", source.name)]);
        }
        names
    }

    pub(crate) fn definition(&self) -> Option<&Arc<Tool>> {
        if let Role::Own(tool) = &self.role {
            Some(tool)
        } else {
            None
        }
    }
}

fn listing<'a>(entries: impl Iterator<Item = (&'a String, &'a String)>) -> String {
    entries
        .map(|(name, description)| format!("- {name}: {}\n", description.trim().replace('\n', " ")))
        .collect()
}

const DELEGATION_RULES: &str = "Give a sub-agent work with the `task` tool. It sees only the prompt you give it, \
    so put in everything that it needs. Tasks that you start in one reply run in parallel. A finished task can be \
    resumed or forked by its taskId. Await background tasks with `agent_await` before you answer, or their results \
    are lost.";

fn own_tool(name: String, tool: &Arc<Tool>, fallback_description: String) -> Arc<Offered> {
    let description = if tool.description.is_empty() {
        fallback_description
    } else {
        tool.description.clone()
    };
    Arc::new(Offered {
        name,
        description,
        input: tool.input.clone(),
        role: Role::Own(tool.clone()),
    })
}

fn builtin(
    name: &str,
    role: Role,
    description: &str,
    properties: Value,
    required: &[&str],
) -> Arc<Offered> {
    let input = Schema::builtin(
        &json!({ "type": "object", "properties": properties, "required": required }),
    );
    Arc::new(Offered {
        name: name.to_owned(),
        description: description.to_owned(),
        input,
        role,
    })
}

fn task_tool(subagents: &[&String]) -> Arc<Offered> {
    let properties = json!({
        "agent": { "type": "string", "enum": subagents },
        "prompt": { "type": "string", "description": "Everything that the sub-agent needs to know" },
        "description": { "type": "string", "description": "A label of 3 to 5 words" },
        "background": { "type": "boolean", "description": "Return at once and let it work meanwhile" },
        "taskId": { "type": "string", "description": "An earlier task to resume or fork" },
        "mode": { "type": "string", "enum": ["new", "resume", "fork"] },
    });
    let description = "Gives a task to a sub-agent and returns its answer. With a taskId, continues that task's \
        conversation; with mode `fork`, continues a copy of it.";
    builtin(
        TASK_TOOLS[0],
        Role::Task,
        description,
        properties,
        &["agent", "prompt"],
    )
}

static BACKGROUND_TOOLS: LazyLock<[Arc<Offered>; 3]> = LazyLock::new(|| {
    let [_, status, wait, cancel] = TASK_TOOLS;
    let one_task = json!({ "taskId": { "type": "string" } });
    let awaited = json!({
        "taskId": { "type": "string" },
        "taskIds": { "type": "array", "items": { "type": "string" } },
        "timeoutMs": { "type": "integer", "minimum": 0, "description": "Stop waiting after this long; the tasks go on" },
    });
    [
        builtin(
            status,
            Role::Status,
            "Reports on one task, or on all background tasks.",
            one_task.clone(),
            &[],
        ),
        builtin(
            wait,
            Role::Await,
            "Waits for background tasks to end and returns their results.",
            awaited,
            &[],
        ),
        builtin(
            cancel,
            Role::Cancel,
            "Cancels a background task.",
            one_task,
            &["taskId"],
        ),
    ]
});

static QUESTION: LazyLock<Arc<Offered>> = LazyLock::new(|| {
    let properties = json!({
        "question": { "type": "string" },
        "options": { "type": "array", "items": { "type": "string" }, "description": "Answers to choose from" },
        "allowFreeText": { "type": "boolean", "description": "False if the answer must be one of the options" },
    });
    builtin(
        QUESTION_TOOL,
        Role::Question,
        "Asks the user a question and waits for the answer.",
        properties,
        &["question"],
    )
});
