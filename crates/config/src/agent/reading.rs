//! Reading an agent's definition.

use std::time::Duration;

use serde_json::{Map, Value, json};

use super::{
    Agent, DriftPolicy, Limits, LocalAgent, MAX_DEPTH, Placement, Protocol, Reasoning, RemoteAgent,
    ToolChoice,
};
use crate::{
    Condition, Config, Function, Handoff, HttpTarget, InstructionsTemplate, Model, Policy, Schema,
    Selection, Slot, fields::Fields, links::Names, reader::Item, survey::Note,
};

const MAX_BACKGROUND: u32 = 3;

/// Where a definition comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    File,
    /// The API or a catalog, which can only name what the file defines.
    Registration,
}

impl Agent {
    /// Always gives an agent, so that one mistake in it does not hide or cause others.
    pub(crate) fn read(
        name: &str,
        item: &Item<'_>,
        config: &Config,
        names: &Names<'_>,
        origin: Origin,
    ) -> Self {
        let mut fields = item.fields();
        let description = fields
            .key("description", "What other models read to choose this agent")
            .read(Item::text)
            .filter(|text| !text.trim().is_empty());
        let pool = fields
            .safety_key(
                "pool",
                "The workers that run it; it can then only be a sub-agent",
            )
            .read(Item::name);
        item.note(|| {
            let is_remote =
                json!({ "required": ["remote"], "properties": { "remote": { "type": "object" } } });
            Note::Keyword("if", is_remote)
        });
        item.note(|| {
            let keys = ["description", "pool", "remote", "entry"];
            Note::Keyword("then", json!({ "propertyNames": { "enum": keys } }))
        });
        let remote = fields.key(
            "remote",
            "Makes it a sub-agent that another deployment runs",
        );
        let placement = match remote.get() {
            Some(remote) if origin == Origin::Registration => {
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
                origin,
            )))),
        };
        let placement = placement.unwrap_or(Placement::Local(Box::default()));
        let about = "Whether callers without the admin scope may start it; \
            by default, if no other agent lists it";
        let entry = fields.safety_key("entry", about).read(Item::flag);
        let registered = origin == Origin::Registration;
        let mut agent = Self {
            name: name.to_owned(),
            description,
            placement,
            pool,
            entry,
            fingerprint: String::new(),
            registered,
        };
        if entry == Some(true) && !agent.can_lead() {
            item.at("entry").reject(
                "a remote agent, or one with a `pool`, can only be a sub-agent",
                "remove `entry`",
            );
        }
        if registered {
            agent.check_reach(item);
        }
        let tools = agent
            .local()
            .into_iter()
            .flat_map(|local| &local.tools)
            .map(|tool| tool.fingerprint.as_str());
        agent.fingerprint = item.fingerprint(tools.chain(config.model_override.as_deref()));
        agent
    }

    /// Refuses what only an operator may give an agent.
    fn check_reach(&self, item: &Item<'_>) {
        let fix = "define the agent in the configuration file";
        if self.pool.is_some() {
            item.at("pool")
                .reject("a registered agent cannot choose its machines", fix);
        }
        let Some(local) = self.local() else { return };
        // Such an object can name any server for the provider to call.
        if local.hosted_tools.iter().any(Value::is_object) {
            item.at("hosted_tools").reject(
                "a registered agent can only name hosted tools",
                format!("write `web_search`, or {fix}"),
            );
        }
        // They can choose a dearer tier, or another place to send the conversation.
        if !local.model_options.is_empty() {
            item.at("model_options")
                .reject("a registered agent cannot have `model_options`", fix);
        }
        // It could lift any approval that an operator has put on a tool.
        if local.approve.is_some() {
            item.at("approve")
                .reject("a registered agent cannot have an `approve` rule", fix);
        }
    }
}

impl RemoteAgent {
    fn read(item: &Item<'_>, config: &Config) -> Option<Self> {
        let mut fields = item.fields();
        let idle_timeout = fields
            .key("idle_timeout", "How long the stream may be silent")
            .read_or(Duration::from_secs(300), Item::duration);
        let timeout = fields
            .key("timeout", "How long one request may take")
            .read_or(Duration::from_secs(3600), Item::duration);
        let protocol = fields
            .key("protocol", "What the other side speaks")
            .choice(&[("chat", Protocol::Chat), ("a2a", Protocol::A2a)]);
        Some(Self {
            protocol,
            target: HttpTarget::read(&mut fields, &config.folder)?,
            idle_timeout,
            timeout,
        })
    }
}

impl LocalAgent {
    fn read(fields: &mut Fields<'_>, config: &Config, names: &Names<'_>, origin: Origin) -> Self {
        let mut agent = Self::default();
        agent.read_model_keys(fields, config);
        let about = "A MiniJinja template, or an extension, for instructions that differ by run";
        agent.instructions_template = fields
            .key("instructions_template", about)
            .read(|item| InstructionsTemplate::read(item, names, origin));
        agent.read_tool_keys(fields, config, names);
        agent.read_team_keys(fields, names);
        agent.read_control_keys(fields, names);
        agent
    }

    fn read_model_keys(&mut self, fields: &mut Fields<'_>, config: &Config) {
        self.models = read_models(fields, config);
        self.instructions = fields.key("instructions", "The system prompt").text();
        self.temperature = fields
            .key(
                "temperature",
                "The sampling temperature; the provider's by default",
            )
            .read(Item::amount);
        self.max_output_tokens = fields
            .key(
                "max_output_tokens",
                "The most tokens in one reply; the provider's by default",
            )
            .read(Item::count);
        self.reasoning = fields
            .key(
                "reasoning",
                "An effort, or an object in the provider's own form",
            )
            .read(Reasoning::read);
        let about = "auto, none, or for its first step of a turn required or a tool's name; \
            auto by default";
        let tool_choice = fields.key("tool_choice", about).read(ToolChoice::read);
        self.tool_choice = tool_choice.unwrap_or(ToolChoice::Auto);
        let about = "Fields in the provider's own form, merged into each request";
        if let Some(item) = fields.key("model_options", about).get() {
            self.model_options = read_model_options(&item);
        }
        self.context_window = fields
            .key(
                "context_window",
                "Tokens; a conversation over 80% of this is shortened",
            )
            .read_or(200_000, |item| item.whole(1000, 1_000_000_000));
        self.output = fields
            .safety_key("output", "A JSON Schema for the answer")
            .read(Schema::read);
    }

    fn read_tool_keys(&mut self, fields: &mut Fields<'_>, config: &Config, names: &Names<'_>) {
        let tools = fields.key(
            "tools",
            "Names from `tools`, and served tools as source/name or source/*",
        );
        for item in tools.list() {
            if item.json().as_str().is_some_and(|name| name.contains('/')) {
                self.selections
                    .extend(Selection::read(&item, config, names));
            } else if let Some(name) = item.reference("tools", &names.tools) {
                self.tools.extend(config.tools.get(&name).cloned());
            }
        }
        let hosted = fields.key(
            "hosted_tools",
            "Tools that the provider runs: web_search, or objects in its own form",
        );
        self.hosted_tools = hosted.list().iter().filter_map(read_hosted_tool).collect();
        let skill_names: Vec<_> = config.skills.keys().map(String::as_str).collect();
        for item in fields
            .key("skills", "Names of skills from `skill_folders`")
            .list()
        {
            if let Some(name) = item.reference("skill_folders", &skill_names) {
                self.skills.extend(config.skills.get(&name).cloned());
            }
        }
        let memory = fields.key("memory", "Slots that keep notes from run to run, by name");
        self.memory = memory
            .named()
            .iter()
            .map(|(name, item)| Slot::read(name, item))
            .collect();
        self.workspace = fields
            .key(
                "workspace",
                "Adds the tools for the files that a session's agents share",
            )
            .flag();
        self.caller_tools = fields
            .key(
                "caller_tools",
                "Whether it is offered the tools that a start brings",
            )
            .flag();
        self.ask_question = fields
            .key("ask_question", "Adds the tool that asks a person")
            .flag();
        let about =
            "Calls of one step that are under way at once; the parent's, or no cap, by default";
        self.tool_concurrency = fields.key("tool_concurrency", about).read(Item::count);
        self.max_result_chars = fields
            .key("max_result_chars", "How much of one result the model sees")
            .read_or(100_000, Item::count);
        self.max_step_result_chars = fields
            .key(
                "max_step_result_chars",
                "How much of a step's results together the model sees",
            )
            .read_or(400_000, Item::count);
    }

    fn read_team_keys(&mut self, fields: &mut Fields<'_>, names: &Names<'_>) {
        let subagents = fields.key(
            "subagents",
            "Agents that it can give tasks to, or a catalog that lists them",
        );
        match subagents.get() {
            Some(item) if item.takes_map() => {
                self.catalog = item
                    .fields()
                    .key("catalog", "The function that lists them, as extension/name")
                    .require("EXTENSION/NAME", |item| Function::read(item, names));
            }
            Some(item) => {
                let agent = |item: &Item<'_>| item.reference("agents", &names.agents);
                self.subagents = item.list().iter().filter_map(agent).collect();
            }
            None => {}
        }
        self.max_background = MAX_BACKGROUND;
        if let Some(item) = fields
            .key("subagent_options", "Settings for background tasks")
            .get()
        {
            let mut options = item.fields();
            self.max_background = options
                .key("max_concurrent", "Its background tasks at work at once")
                .read_or(MAX_BACKGROUND, Item::count);
            self.await_background_on_finish = options
                .key(
                    "await_background_on_finish",
                    "Let background tasks finish after its answer",
                )
                .flag();
        }
        self.max_subagent_depth = fields
            .safety_key("max_subagent_depth", "Levels of tasks; lead only")
            .read_or(1, |item| item.whole(0, MAX_DEPTH));
        let handoffs = fields
            .key("handoffs", "Agents that it can pass the conversation to")
            .list();
        self.handoffs = handoffs
            .iter()
            .filter_map(|item| Handoff::read(item, names))
            .collect();
        self.max_handoffs = fields
            .safety_key("max_handoffs", "Handoffs in a run; lead only")
            .read_or(5, |item| item.whole(0, 1_000_000));
    }

    fn read_control_keys(&mut self, fields: &mut Fields<'_>, names: &Names<'_>) {
        self.policy = Policy::read(fields, names);
        let about = "Decides approvals before a person does, \
            from `tool`, `args`, `agent` and `subagent_path`; lead only";
        let variables = ["tool", "args", "agent", "subagent_path"];
        self.approve = fields
            .key("approve", about)
            .read(|item| Condition::read(item, names, &variables, &[]));
        self.max_steps = fields
            .safety_key("max_steps", "Model calls in a turn")
            .read_or(10, Item::count);
        let limits = fields.safety_key("limits", "One budget for the run's whole tree; lead only");
        if let Some(item) = limits.get() {
            self.limits = Limits::read(&item);
        }
        let policies = [
            ("warn", DriftPolicy::Warn),
            ("error", DriftPolicy::Error),
            ("ignore", DriftPolicy::Ignore),
        ];
        self.on_drift = fields
            .safety_key(
                "on_agent_drift",
                "What a turn does when it resumes after its definition changed",
            )
            .choice(&policies);
    }
}

impl Reasoning {
    fn read(item: &Item<'_>) -> Option<Self> {
        if item.takes_map() {
            return Some(Self::Verbatim(item.json()));
        }
        item.choice(
            &["none", "minimal", "low", "medium", "high", "xhigh", "max"]
                .map(|effort| (effort, Self::Effort(effort))),
        )
    }
}

impl ToolChoice {
    fn read(item: &Item<'_>) -> Option<Self> {
        item.note(|| Note::Keyword("examples", json!(["auto", "required", "none"])));
        Some(match item.str()? {
            "auto" => Self::Auto,
            "required" => Self::Required,
            "none" => Self::None,
            name => Self::Tool(name.to_owned()),
        })
    }
}

fn read_model_options(item: &Item<'_>) -> Map<String, Value> {
    /// With another value for one of these, the log would not hold what the model was asked, or its
    /// reply could not be read.
    const RESERVED: [&str; 12] = [
        "model",
        "messages",
        "input",
        "system",
        "instructions",
        "tools",
        "tool_choice",
        "stream",
        "n",
        "background",
        "conversation",
        "previous_response_id",
    ];
    item.note(|| Note::Map);
    let Value::Object(options) = item.json() else {
        item.reject("not a map", "write it like `{ top_p: 0.9 }`");
        return Map::new();
    };
    for key in RESERVED.iter().filter(|key| options.contains_key(**key)) {
        item.at(key)
            .reject(format!("Retinue sets `{key}` itself"), "remove it");
    }
    options
}

fn read_hosted_tool(item: &Item<'_>) -> Option<Value> {
    if item.takes_map() {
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
    let own = fields
        .key("model", "The model, as provider/model")
        .unless("remote")
        .require("openai/gpt-6.1-terra", own);
    own.into_iter()
        .chain(
            fields
                .key(
                    "fallback_models",
                    "Models that are tried in order when `model` fails",
                )
                .list()
                .iter()
                .filter_map(fallback),
        )
        .collect()
}

impl Limits {
    fn read(item: &Item<'_>) -> Self {
        let mut fields = item.fields();
        Self {
            max_tokens: fields
                .safety_key("max_tokens", "Input and output tokens")
                .read(|item| item.whole(1, 1_000_000_000_000)),
            max_cost_usd: fields
                .safety_key("max_cost_usd", "US dollars at the configured `prices`")
                .read(Item::amount),
            max_duration: fields
                .safety_key(
                    "max_duration",
                    "Elapsed time, except while queued or waiting for people",
                )
                .read(Item::duration),
        }
    }
}
