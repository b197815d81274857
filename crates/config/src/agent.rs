//! Agents, local and remote.

mod reading;

use std::{sync::Arc, time::Duration};

pub(crate) use reading::Origin;
use serde_json::{Map, Value};

use crate::{
    Action, Condition, Function, Handoff, HttpTarget, InstructionsTemplate, Model, Policy, Schema,
    Selection, Skill, Slot, Tool,
};

/// Events nest a sub-agent's ancestors, and protobuf readers refuse nesting past 64 or 100.
pub(crate) const MAX_DEPTH: u64 = 32;

/// One agent's definition.
#[derive(Debug)]
pub struct Agent {
    /// Its name.
    pub name: String,
    /// What other models read to choose it.
    pub description: Option<String>,
    /// Where it runs.
    pub placement: Placement,
    /// The workers that run it as a sub-agent; `None` is the default pool.
    pub pool: Option<String>,
    /// Whether callers may start it; `None` leaves that to [`Config::entries`].
    pub entry: Option<bool>,
    /// Changes when its definition, or that of one of its tools, does.
    pub fingerprint: String,
    /// Whether it came through the API and not from the file.
    pub registered: bool,
}

/// Where an agent runs.
#[derive(Debug)]
pub enum Placement {
    /// On this deployment's runners.
    Local(Box<LocalAgent>),
    /// In another deployment.
    Remote(Box<RemoteAgent>),
}

/// An agent that another deployment runs.
#[derive(Debug)]
pub struct RemoteAgent {
    /// What the other side speaks.
    pub protocol: Protocol,
    /// Its base URL, with the token and headers.
    pub target: HttpTarget,
    /// How long its stream may be silent.
    pub idle_timeout: Duration,
    /// Bounds a stream that never ends.
    pub timeout: Duration,
}

/// What a remote agent speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    /// Retinue's chat protocol.
    #[default]
    Chat,
    /// A2A 1.0.
    A2a,
}

/// An agent that this deployment's runners drive.
#[derive(Debug, Default)]
pub struct LocalAgent {
    /// Its model, then the fallbacks.
    pub models: Vec<Model>,
    /// The system prompt.
    pub instructions: String,
    /// What follows them, and differs from run to run.
    pub instructions_template: Option<InstructionsTemplate>,
    /// `None` is the provider's default.
    pub temperature: Option<f64>,
    /// The most tokens in one reply.
    pub max_output_tokens: Option<u32>,
    /// How much the model should reason.
    pub reasoning: Option<Reasoning>,
    /// Whether the model must call a tool.
    pub tool_choice: ToolChoice,
    /// Fields in the provider's own form, which are merged into each request.
    pub model_options: Map<String, Value>,
    /// Tools that the provider runs: names, or objects in the provider's own form.
    pub hosted_tools: Vec<Value>,
    /// In tokens. A provider's refusal can lower it for a conversation.
    pub context_window: u32,
    /// Those of the top-level `tools` that it lists.
    pub tools: Vec<Arc<Tool>>,
    /// Tools that an extension or an MCP server describes.
    pub selections: Vec<Selection>,
    /// The skills that it can load.
    pub skills: Vec<Arc<Skill>>,
    /// Its memory slots.
    pub memory: Vec<Slot>,
    /// What binds it and the agents below it.
    pub policy: Policy,
    /// The agents that it can give tasks to.
    pub subagents: Vec<String>,
    /// Takes the place of `subagents`.
    pub catalog: Option<Function>,
    /// How many of its background tasks work at once.
    pub max_background: u32,
    /// Whether background tasks may finish after its answer.
    pub await_background_on_finish: bool,
    /// Levels of tasks in a run that it leads.
    pub max_subagent_depth: u32,
    /// Model calls in a turn.
    pub max_steps: u32,
    /// Calls of one step that are under way at once; `None` is its parent's cap, if any.
    pub tool_concurrency: Option<u32>,
    /// The agents that it can pass the conversation to.
    pub handoffs: Vec<Handoff>,
    /// Handoffs in a run that it leads.
    pub max_handoffs: u32,
    /// Whether it has the tool that asks a person.
    pub ask_question: bool,
    /// Decides approvals before a person does, in a run that it leads.
    pub approve: Option<Condition>,
    /// The schema of its answer.
    pub output: Option<Schema>,
    /// The budget of a run that it leads.
    pub limits: Limits,
    /// How much of one result the model sees.
    pub max_result_chars: u32,
    /// How much of a step's results together the model sees.
    pub max_step_result_chars: u32,
    /// What a turn does when it resumes under a changed definition.
    pub on_drift: DriftPolicy,
    /// Whether it has the tools of the session's workspace.
    pub workspace: bool,
    /// Whether it is offered the tools that a run's caller brings.
    pub caller_tools: bool,
}

/// One budget for a run's whole tree.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// Input and output tokens.
    pub max_tokens: Option<u64>,
    /// At the configured prices.
    pub max_cost_usd: Option<f64>,
    /// Elapsed time, except while queued or waiting for people.
    pub max_duration: Option<Duration>,
}

/// What a turn does when it resumes under a changed definition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DriftPolicy {
    /// It goes on, with an event.
    #[default]
    Warn,
    /// It fails.
    Error,
    /// It goes on.
    Ignore,
}

/// How much a model should reason.
#[derive(Clone, Debug)]
pub enum Reasoning {
    /// An effort, which each format has its own way to ask for.
    Effort(&'static str),
    /// Settings in the provider's own form.
    Verbatim(Value),
}

/// Whether a model must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// It decides.
    #[default]
    Auto,
    /// It must call some tool.
    Required,
    /// It must not call any.
    None,
    /// It must call this one.
    Tool(String),
}

impl ToolChoice {
    /// Whether it leaves the model no way to answer.
    pub fn forces_a_call(&self) -> bool {
        matches!(self, Self::Required | Self::Tool(_))
    }
}

impl Agent {
    /// Whether it can lead a run at all.
    pub fn can_lead(&self) -> bool {
        self.local().is_some() && self.pool.is_none()
    }

    /// `None` if it is remote.
    pub fn local(&self) -> Option<&LocalAgent> {
        match &self.placement {
            Placement::Local(local) => Some(local),
            Placement::Remote(_) => None,
        }
    }

    /// `None` if it is local.
    pub fn remote(&self) -> Option<&RemoteAgent> {
        match &self.placement {
            Placement::Local(_) => None,
            Placement::Remote(remote) => Some(remote),
        }
    }
}

impl LocalAgent {
    /// The most tokens that its model is shown of the text files of one message or step.
    pub fn room_for_text_files(&self) -> u64 {
        u64::from(self.context_window) / 2
    }

    /// The agents that it lists: as sub-agents, behind delegate tools and as targets of handoffs.
    pub(crate) fn listed_agents(&self) -> Vec<&String> {
        let delegates = self.tools.iter().filter_map(|tool| match &tool.action {
            Action::Delegate(delegate) => Some(&delegate.agent),
            _ => None,
        });
        self.subagents
            .iter()
            .chain(delegates)
            .chain(self.handoffs.iter().map(|handoff| &handoff.agent))
            .collect()
    }

    /// Whether it has sub-agents, listed or from a catalog.
    pub fn can_delegate(&self) -> bool {
        !self.subagents.is_empty() || self.catalog.is_some()
    }
}
