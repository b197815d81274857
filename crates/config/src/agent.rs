//! Agents, local and remote.

use std::{sync::Arc, time::Duration};

use serde_json::Value;

use crate::{
    Action, Condition, Config, Function, Handoff, HttpTarget, Model, Policy, Schema, Selection,
    Skill, Slot, Tool,
    links::Names,
    reader::{Fields, Item},
};

/// Events nest a sub-agent's ancestors, and protobuf readers refuse nesting past 64 or 100.
pub(crate) const MAX_DEPTH: u64 = 32;

#[derive(Debug)]
pub struct Agent {
    pub name: String,
    pub description: Option<String>,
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

#[derive(Debug)]
pub enum Placement {
    Local(Box<LocalAgent>),
    Remote(Box<RemoteAgent>),
}

#[derive(Debug)]
pub struct RemoteAgent {
    pub protocol: Protocol,
    pub target: HttpTarget,
    pub idle_timeout: Duration,
    /// Bounds a stream that never ends.
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    Chat,
    A2a,
}

#[derive(Debug, Default)]
pub struct LocalAgent {
    /// Its model, then the fallbacks.
    pub models: Vec<Model>,
    pub instructions: String,
    pub temperature: Option<f64>,
    pub max_output_tokens: Option<u32>,
    pub reasoning: Option<Reasoning>,
    /// Tools that the provider runs: names, or objects in the provider's own form.
    pub hosted_tools: Vec<Value>,
    /// In tokens. A provider's refusal can lower it for a conversation.
    pub context_window: u32,
    pub tools: Vec<Arc<Tool>>,
    /// Tools that an extension or an MCP server describes.
    pub selections: Vec<Selection>,
    pub skills: Vec<Arc<Skill>>,
    pub memory: Vec<Slot>,
    pub policy: Policy,
    pub subagents: Vec<String>,
    /// Takes the place of `subagents`.
    pub catalog: Option<Function>,
    pub max_background: u32,
    pub await_background_on_finish: bool,
    pub max_subagent_depth: u32,
    pub max_steps: u32,
    pub tool_concurrency: Option<u32>,
    pub handoffs: Vec<Handoff>,
    pub max_handoffs: u32,
    pub ask_question: bool,
    pub approve: Option<Condition>,
    pub output: Option<Schema>,
    pub limits: Limits,
    pub max_result_chars: u32,
    pub max_step_result_chars: u32,
    pub on_drift: DriftPolicy,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub max_tokens: Option<u64>,
    pub max_cost_usd: Option<f64>,
    pub max_duration: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DriftPolicy {
    #[default]
    Warn,
    Error,
    Ignore,
}

#[derive(Clone, Debug)]
pub enum Reasoning {
    /// An effort, which each format has its own way to ask for.
    Effort(&'static str),
    /// Settings in the provider's own form.
    Verbatim(Value),
}

impl Agent {
    /// Always gives an agent, so that one mistake in it does not hide or cause others.
    pub(crate) fn read(
        name: &str,
        item: &Item<'_>,
        config: &Config,
        names: &Names<'_>,
        registered: bool,
    ) -> Self {
        let mut fields = item.fields();
        let description = fields
            .read("description", Item::text)
            .filter(|text| !text.trim().is_empty());
        let pool = fields.read("pool", |item| {
            if registered {
                item.reject(
                    "a registered agent cannot choose its machines",
                    "define the agent in the configuration file",
                );
            }
            item.text().inspect(|pool| item.check_name(pool))
        });
        let placement = match fields.get("remote") {
            Some(remote) if registered => {
                remote.reject(
                    "a registered agent cannot be remote",
                    "define it in the configuration file",
                );
                None
            }
            Some(remote) => {
                RemoteAgent::read(&remote, config).map(|remote| Placement::Remote(Box::new(remote)))
            }
            None => Some(Placement::Local(Box::new(LocalAgent::read(
                &mut fields,
                config,
                names,
            )))),
        };
        let placement = placement.unwrap_or(Placement::Local(Box::default()));
        let entry = fields.read("entry", Item::flag);
        if entry == Some(true) && (pool.is_some() || matches!(placement, Placement::Remote(_))) {
            item.at("entry").reject(
                "a remote agent, or one with a `pool`, can only be a sub-agent",
                "remove `entry`",
            );
        }
        let mut agent = Self {
            name: name.to_owned(),
            description,
            placement,
            pool,
            entry,
            fingerprint: String::new(),
            registered,
        };
        if registered
            && agent
                .local()
                .is_some_and(|local| local.hosted_tools.iter().any(Value::is_object))
        {
            // Such an object can name any server for the provider to call.
            item.at("hosted_tools").reject(
                "a registered agent can only name hosted tools",
                "write `web_search`, or define the agent in the configuration file",
            );
        }
        if registered && agent.local().is_some_and(|local| local.approve.is_some()) {
            // It could lift any approval that an operator has put on a tool.
            item.at("approve").reject(
                "a registered agent cannot have an `approve` rule",
                "define the agent in the configuration file",
            );
        }
        let tools = agent
            .local()
            .into_iter()
            .flat_map(|local| &local.tools)
            .map(|tool| tool.fingerprint.as_str());
        agent.fingerprint = item.fingerprint(tools.chain(config.model_override.as_deref()));
        agent
    }

    /// Whether it can lead a run at all.
    pub fn can_lead(&self) -> bool {
        self.local().is_some() && self.pool.is_none()
    }

    pub fn local(&self) -> Option<&LocalAgent> {
        match &self.placement {
            Placement::Local(local) => Some(local),
            Placement::Remote(_) => None,
        }
    }

    pub fn remote(&self) -> Option<&RemoteAgent> {
        match &self.placement {
            Placement::Local(_) => None,
            Placement::Remote(remote) => Some(remote),
        }
    }
}

impl RemoteAgent {
    fn read(item: &Item<'_>, config: &Config) -> Option<Self> {
        let mut fields = item.fields();
        let idle_timeout = fields
            .read("idle_timeout", Item::duration)
            .unwrap_or(Duration::from_secs(300));
        let timeout = fields
            .read("timeout", Item::duration)
            .unwrap_or(Duration::from_secs(3600));
        let protocol = fields.read("protocol", |item| {
            item.choice(&[("chat", Protocol::Chat), ("a2a", Protocol::A2a)])
        });
        Some(Self {
            protocol: protocol.unwrap_or_default(),
            target: HttpTarget::read(&mut fields, &config.folder)?,
            idle_timeout,
            timeout,
        })
    }
}

impl LocalAgent {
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

    pub fn can_delegate(&self) -> bool {
        !self.subagents.is_empty() || self.catalog.is_some()
    }

    fn read(fields: &mut Fields<'_>, config: &Config, names: &Names<'_>) -> Self {
        let mut options = fields.get("subagent_options").map(|item| item.fields());
        let (selections, tools): (Vec<_>, Vec<_>) = fields
            .list("tools")
            .into_iter()
            .partition(|item| item.json().as_str().is_some_and(|name| name.contains('/')));
        let tool = |item: &Item<'_>| {
            config
                .tools
                .get(&item.reference("tools", &names.tools)?)
                .cloned()
        };
        let skill_names: Vec<_> = config.skills.keys().map(String::as_str).collect();
        let skill = |item: &Item<'_>| {
            config
                .skills
                .get(&item.reference("skill_folders", &skill_names)?)
                .cloned()
        };
        let (subagents, catalog) = match fields.get("subagents") {
            Some(item) if item.is_map() => (
                Vec::new(),
                item.fields().require("catalog", "EXTENSION/NAME", |item| {
                    Function::read(item, names)
                }),
            ),
            listed => (listed.map(|item| item.list()).unwrap_or_default(), None),
        };
        let drift = [
            ("warn", DriftPolicy::Warn),
            ("error", DriftPolicy::Error),
            ("ignore", DriftPolicy::Ignore),
        ];
        let approval_variables = ["tool", "args", "agent", "subagent_path"];
        Self {
            models: read_models(fields, config),
            instructions: fields.read("instructions", Item::text).unwrap_or_default(),
            temperature: fields.read("temperature", Item::amount),
            max_output_tokens: fields.read("max_output_tokens", Item::count),
            reasoning: fields.read("reasoning", Reasoning::read),
            hosted_tools: fields
                .list("hosted_tools")
                .iter()
                .filter_map(read_hosted_tool)
                .collect(),
            context_window: fields
                .read("context_window", |item| item.whole(1000, 1_000_000_000))
                .unwrap_or(200_000),
            tools: tools.iter().filter_map(tool).collect(),
            selections: selections
                .iter()
                .filter_map(|item| Selection::read(item, config, names))
                .collect(),
            skills: fields.list("skills").iter().filter_map(skill).collect(),
            memory: fields
                .named("memory")
                .iter()
                .map(|(name, item)| Slot::read(name, item))
                .collect(),
            policy: Policy::read(fields, names),
            subagents: subagents
                .iter()
                .filter_map(|item| item.reference("agents", &names.agents))
                .collect(),
            catalog,
            max_background: options
                .as_mut()
                .and_then(|options| options.read("max_concurrent", Item::count))
                .unwrap_or(3),
            await_background_on_finish: options
                .as_mut()
                .is_some_and(|options| options.flag("await_background_on_finish")),
            max_subagent_depth: fields
                .read("max_subagent_depth", |item| item.whole(0, MAX_DEPTH))
                .unwrap_or(1),
            max_steps: fields.read("max_steps", Item::count).unwrap_or(10),
            tool_concurrency: fields.read("tool_concurrency", Item::count),
            handoffs: fields
                .list("handoffs")
                .iter()
                .filter_map(|item| Handoff::read(item, names))
                .collect(),
            max_handoffs: fields
                .read("max_handoffs", |item| item.whole(0, 1_000_000))
                .unwrap_or(5),
            ask_question: fields.flag("ask_question"),
            approve: fields.read("approve", |item| {
                Condition::read(item, names, &approval_variables, &[])
            }),
            output: fields.read("output", Schema::read),
            limits: fields
                .get("limits")
                .map(|item| Limits::read(&item))
                .unwrap_or_default(),
            max_result_chars: fields
                .read("max_result_chars", Item::count)
                .unwrap_or(100_000),
            max_step_result_chars: fields
                .read("max_step_result_chars", Item::count)
                .unwrap_or(400_000),
            on_drift: fields
                .read("on_agent_drift", |item| item.choice(&drift))
                .unwrap_or_default(),
        }
    }
}

impl Reasoning {
    fn read(item: &Item<'_>) -> Option<Self> {
        if item.is_map() {
            return Some(Self::Verbatim(item.json()));
        }
        item.choice(
            &["none", "minimal", "low", "medium", "high", "xhigh", "max"]
                .map(|effort| (effort, Self::Effort(effort))),
        )
    }
}

fn read_hosted_tool(item: &Item<'_>) -> Option<Value> {
    if item.is_map() {
        Some(item.json())
    } else {
        item.choice(&[("web_search", item.json())])
    }
}

fn read_models(fields: &mut Fields<'_>, config: &Config) -> Vec<Model> {
    let own = |item: &Item<'_>| {
        Model::resolve(
            config.model_override.as_deref().or(item.str())?,
            item,
            config,
        )
    };
    let fallback = |item: &Item<'_>| {
        let model = Model::resolve(item.str()?, item, config)?;
        if model.is_scripted() {
            item.reject(
                "a script cannot stand in for a model that failed",
                "name a real model, or remove it",
            );
        }
        Some(model)
    };
    let own = fields.require("model", "openai/gpt-5-mini", own);
    own.into_iter()
        .chain(fields.list("fallback_models").iter().filter_map(fallback))
        .collect()
}

impl Limits {
    fn read(item: &Item<'_>) -> Self {
        let mut fields = item.fields();
        Self {
            max_tokens: fields.read("max_tokens", |item| item.whole(1, 1_000_000_000_000)),
            max_cost_usd: fields.read("max_cost_usd", Item::amount),
            max_duration: fields.read("max_duration", Item::duration),
        }
    }
}
