//! The tools that each agent can be offered, built once from a configuration.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use indexmap::IndexMap;
use retinue_config::{Agent, Config, Handoff, LocalAgent, QUESTION_TOOL, Schema, TASK_TOOLS, Tool};
use serde_json::{Value, json};

#[derive(Debug)]
pub struct Team {
    pub config: Config,
    members: HashMap<String, Arc<Member>>,
}

/// An agent, with every tool that it might be offered.
#[derive(Debug)]
pub(crate) struct Member {
    pub agent: Arc<Agent>,
    pub tools: IndexMap<String, Arc<Offered>>,
    /// The part of its system prompt that lists its sub-agents.
    pub subagents_block: String,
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
    Transfer(Handoff),
}

impl Team {
    pub fn new(config: Config) -> Self {
        let member = |(name, agent): (&String, &Arc<Agent>)| (name.clone(), Arc::new(Member::new(agent, &config)));
        Self { members: config.agents.iter().map(member).collect(), config }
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
        let mut member = Self { agent: agent.clone(), tools: IndexMap::new(), subagents_block: String::new() };
        let Some(local) = agent.local() else { return member };
        let description = |name: &String| config.agents.get(name).and_then(|agent| agent.description.clone());

        let mut tools: Vec<_> = local.tools.iter().map(|tool| own_tool(tool, description)).collect();
        if !local.subagents.is_empty() {
            tools.push(task_tool(&local.subagents));
            tools.extend(BACKGROUND_TOOLS.iter().cloned());
            let line =
                |name| format!("- {name}: {}\n", description(name).unwrap_or_default().trim().replace('\n', " "));
            let lines: String = local.subagents.iter().map(line).collect();
            member.subagents_block = format!("## Available sub-agents\n{lines}\n{DELEGATION_RULES}");
        }
        tools.extend(local.ask_question.then(|| QUESTION.clone()));
        tools.extend(local.handoffs.iter().map(|handoff| {
            Arc::new(Offered {
                name: handoff.tool_name.clone(),
                description: handoff.description.clone().or_else(|| description(&handoff.agent)).unwrap_or_default(),
                input: handoff.input.clone(),
                role: Role::Transfer(handoff.clone()),
            })
        }));
        member.tools = tools.into_iter().map(|tool| (tool.name.clone(), tool)).collect();
        member
    }
}

const DELEGATION_RULES: &str = "Give a sub-agent work with the `task` tool. It sees only the prompt you give it, \
    so put in everything that it needs. Tasks that you start in one reply run in parallel. A finished task can be \
    resumed or forked by its taskId. Await background tasks with `agent_await` before you answer, or their results \
    are lost.";

fn own_tool(tool: &Arc<Tool>, agent_description: impl Fn(&String) -> Option<String>) -> Arc<Offered> {
    let description = match &tool.action {
        retinue_config::Action::Delegate(delegate) if tool.description.is_empty() => {
            agent_description(&delegate.agent).unwrap_or_default()
        }
        _ => tool.description.clone(),
    };
    Arc::new(Offered { name: tool.name.clone(), description, input: tool.input.clone(), role: Role::Own(tool.clone()) })
}

fn builtin(name: &str, role: Role, description: &str, properties: Value, required: &[&str]) -> Arc<Offered> {
    let input = Schema::builtin(&json!({ "type": "object", "properties": properties, "required": required }));
    Arc::new(Offered { name: name.to_owned(), description: description.to_owned(), input, role })
}

fn task_tool(subagents: &[String]) -> Arc<Offered> {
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
    builtin(TASK_TOOLS[0], Role::Task, description, properties, &["agent", "prompt"])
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
        builtin(status, Role::Status, "Reports on one task, or on all background tasks.", one_task.clone(), &[]),
        builtin(wait, Role::Await, "Waits for background tasks to end and returns their results.", awaited, &[]),
        builtin(cancel, Role::Cancel, "Cancels a background task.", one_task, &["taskId"]),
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
