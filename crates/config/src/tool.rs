//! Tools that operators define.

use std::{path::Path, sync::Arc, time::Duration};

use serde_json::{Value, json};
use url::Url;

use crate::{
    Command, Condition, Config, Credentials, Function, Headers, LocalAgent, MemoryScope, PATIENCE,
    Schema, Secret, Skill, Source, WorkspaceAction, agent::MAX_DEPTH, fields::Fields, links::Names,
    reader::Item, survey::Note,
};

/// Something that a model can call.
#[derive(Debug)]
pub struct Tool {
    /// Its name.
    pub name: String,
    /// What the model reads.
    pub description: String,
    /// What its MCP server says on how to use its tools.
    pub source_instructions: Option<Arc<str>>,
    /// The schema of its arguments.
    pub input: Schema,
    /// What a call does.
    pub action: Action,
    /// When a call waits for a person.
    pub gate: Gate,
    /// A reviewer needs one of these; empty means any reviewer.
    pub approval_roles: Vec<String>,
    /// Whether the principal that started a run may approve its calls.
    pub self_approval: bool,
    /// How long an approval may stay pending.
    pub approval_expiry: Option<Duration>,
    /// Whether it changes nothing.
    pub read_only: bool,
    /// Whether a call may be sent again when nobody knows what became of it.
    pub repeatable: bool,
    /// How long a call may take.
    pub timeout: Duration,
    /// How long a task waits for its server to come back.
    pub patience: Duration,
    /// Changes when its definition does.
    pub fingerprint: String,
}

/// What a call to a tool does.
#[derive(Debug)]
pub enum Action {
    /// POSTs its arguments.
    Http(HttpTarget),
    /// Runs a program with its arguments on stdin.
    Command(Command),
    /// An extension or an MCP server runs it, under its own name for it.
    Served(Arc<Source>, String),
    /// The client runs it and supplies the result.
    Caller,
    /// Runs an agent as a sub-agent.
    Delegate(Delegate),
    /// Adds a note to this memory slot.
    Remember(String, MemoryScope),
    /// Searches this memory slot.
    Recall(String, MemoryScope),
    /// Works on the session's workspace.
    Workspace(WorkspaceAction),
    /// Reads a file of one of these skills.
    ReadSkillFile(Vec<Arc<Skill>>),
    /// Runs one in a sandbox.
    RunSkillScript(Vec<Arc<Skill>>),
}

/// An HTTP endpoint.
#[derive(Clone, Debug)]
pub struct HttpTarget {
    /// Its URL.
    pub url: Url,
    /// Where its bearer token is kept.
    pub token: Option<Secret>,
    /// Its other headers.
    pub headers: Headers,
}

/// An agent behind a tool.
#[derive(Debug)]
pub struct Delegate {
    /// The agent.
    pub agent: String,
    /// Whether it starts from the calling agent's conversation.
    pub full_history: bool,
    /// Its steps for one call; `None` is the agent's own limit.
    pub max_steps: Option<u32>,
    /// A caller at this depth or deeper is refused.
    pub max_depth: u32,
}

/// When a call needs approval.
#[derive(Clone, Debug)]
pub enum Gate {
    /// Never.
    Never,
    /// For every call.
    Always,
    /// Until a person has approved one call in this conversation.
    Once,
    /// If this holds.
    When(Condition),
}

/// What any kind of tool can be given. A source's settings stand behind those of each of its tools.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub gate: Option<Gate>,
    pub approval_roles: Option<Vec<String>>,
    pub self_approval: Option<bool>,
    pub approval_expiry: Option<Duration>,
    pub read_only: Option<bool>,
    pub idempotent: Option<bool>,
    pub timeout: Option<Duration>,
    pub patience: Option<Duration>,
}

impl Settings {
    pub fn read(fields: &mut Fields<'_>, names: &Names<'_>) -> Self {
        let about_gate = "When a call waits for a person: never, always, once, or a condition over \
            `tool` and `args`; never by default, but always if the tool says who must approve";
        Self {
            gate: fields
                .safety_key("needs_approval", about_gate)
                .read(|item| Gate::read(item, names)),
            approval_roles: fields
                .safety_key(
                    "approval_roles",
                    "A reviewer needs one of these roles; by default, none",
                )
                .get()
                .map(|item| item.texts()),
            self_approval: fields
                .safety_key(
                    "self_approval",
                    "Whether whoever started the run may approve; true by default",
                )
                .read(Item::flag),
            approval_expiry: fields
                .safety_key(
                    "approval_expires",
                    "How long an approval may stay pending before it is rejected",
                )
                .read(Item::duration),
            read_only: fields
                .safety_key(
                    "read_only",
                    "It changes nothing, so it runs in plan mode and may be sent again",
                )
                .read(Item::flag),
            idempotent: fields
                .safety_key(
                    "idempotent",
                    "A call may be sent again after a crash without asking",
                )
                .read(Item::flag),
            timeout: fields
                .key("timeout", "How long a call may take; 2m by default")
                .read(Item::duration),
            patience: fields
                .key(
                    "patience",
                    "How long a task waits out an outage; 30m by default",
                )
                .read(Item::duration_or_zero),
        }
    }

    pub fn or(self, behind: Self) -> Self {
        // A source's `never` is for its tools in general, and not for one that names its reviewers.
        let names_reviewers = self.self_approval == Some(false)
            || self
                .approval_roles
                .as_ref()
                .is_some_and(|roles| !roles.is_empty());
        let general_gate = behind
            .gate
            .filter(|gate| !(names_reviewers && matches!(gate, Gate::Never)));
        Self {
            gate: self.gate.or(general_gate),
            approval_roles: self.approval_roles.or(behind.approval_roles),
            self_approval: self.self_approval.or(behind.self_approval),
            approval_expiry: self.approval_expiry.or(behind.approval_expiry),
            read_only: self.read_only.or(behind.read_only),
            idempotent: self.idempotent.or(behind.idempotent),
            timeout: self.timeout.or(behind.timeout),
            patience: self.patience.or(behind.patience),
        }
    }

    pub fn tool(
        self,
        name: String,
        description: String,
        input: Schema,
        action: Action,
        fingerprint: String,
    ) -> Tool {
        let read_only = self.read_only.unwrap_or(false);
        let approval_roles = self.approval_roles.unwrap_or_default();
        let self_approval = self.self_approval.unwrap_or(true);
        // Saying who must approve says that somebody must. A caller tool's roles hold for whoever
        // supplies its result.
        let names_reviewers =
            !self_approval || (!approval_roles.is_empty() && !matches!(action, Action::Caller));
        Tool {
            name,
            description,
            source_instructions: None,
            input,
            action,
            gate: self.gate.unwrap_or(if names_reviewers {
                Gate::Always
            } else {
                Gate::Never
            }),
            approval_roles,
            self_approval,
            approval_expiry: self.approval_expiry,
            read_only,
            repeatable: read_only || self.idempotent.unwrap_or(false),
            timeout: self.timeout.unwrap_or(Duration::from_secs(120)),
            patience: self.patience.unwrap_or(PATIENCE),
            fingerprint,
        }
    }
}

impl Tool {
    /// One of Retinue's own for files. What it changes is stored with its result, so it is safe to
    /// repeat.
    pub(crate) fn provided(
        name: &str,
        description: &str,
        properties: Value,
        required: &[&str],
        action: Action,
    ) -> Arc<Self> {
        use WorkspaceAction::{List, Read, Search};
        let only_reads = matches!(
            action,
            Action::Workspace(List | Read | Search) | Action::ReadSkillFile(_)
        );
        let settings = Settings {
            read_only: Some(only_reads),
            idempotent: Some(true),
            ..Settings::default()
        };
        let input = json!({ "type": "object", "properties": properties, "required": required });
        Arc::new(settings.tool(
            name.to_owned(),
            description.to_owned(),
            Schema::builtin(&input),
            action,
            String::new(),
        ))
    }

    /// Whether its calls by this agent work in the workspace.
    pub fn uses_workspace(&self, agent: &LocalAgent) -> bool {
        match &self.action {
            Action::Workspace(_) => true,
            Action::RunSkillScript(_) => agent.workspace,
            // What an agent has written could take the place of a module that the program loads,
            // and so get at its secrets.
            Action::Command(command) => {
                let has_secrets = !command.env.is_empty() || !command.readable.is_empty();
                command
                    .workspace
                    .unwrap_or(agent.workspace && command.sandbox && !has_secrets)
            }
            _ => false,
        }
    }

    pub(crate) fn read(
        name: &str,
        item: &Item<'_>,
        config: &Config,
        names: &Names<'_>,
    ) -> Option<Self> {
        let mut fields = item.fields();
        let description = fields.key("description", "What the model reads").text();
        let input = fields
            .safety_key(
                "input",
                "A JSON Schema for the arguments; any object by default",
            )
            .read(Schema::read_input);
        let settings = Settings::read(&mut fields, names);
        let action = Action::read(item, &mut fields, config, names)?;
        let input = input.unwrap_or_else(|| match &action {
            Action::Delegate(_) => Delegate::input(),
            _ => Schema::any_object(),
        });
        let settings = match &action {
            Action::Served(source, own_name) => settings.or(source.settings_of(own_name)),
            _ => settings,
        };
        Some(settings.tool(
            name.to_owned(),
            description,
            input,
            action,
            item.fingerprint([]),
        ))
    }
}

impl Action {
    /// Whether it is one of Retinue's own for files.
    pub fn is_provided(&self) -> bool {
        matches!(
            self,
            Self::Workspace(_) | Self::ReadSkillFile(_) | Self::RunSkillScript(_)
        )
    }

    /// Whether a call may have to wait, for a place or for its server to start, before it can be
    /// sent.
    pub fn needs_reservation(&self) -> bool {
        match self {
            Self::Command(_) | Self::RunSkillScript(_) => true,
            Self::Served(source, _) => !source.is_extension(),
            _ => false,
        }
    }

    fn read(
        tool: &Item<'_>,
        fields: &mut Fields<'_>,
        config: &Config,
        names: &Names<'_>,
    ) -> Option<Self> {
        let served = |function: Function| {
            Some(Self::Served(
                config.sources.get(&function.extension)?.clone(),
                function.name,
            ))
        };
        let written = [
            fields
                .key(
                    "http",
                    "POSTs the arguments as JSON; the response's body is the result",
                )
                .get()
                .map(|item| HttpTarget::read(&mut item.fields(), &config.folder).map(Self::Http)),
            fields
                .key(
                    "command",
                    "Runs a program with the arguments on stdin; its stdout is the result",
                )
                .get()
                .map(|item| Command::read(&item, &config.folder).map(Self::Command)),
            fields
                .key("extension", "Calls an extension's tool, as extension/name")
                .get()
                .map(|item| Function::read(&item, names).and_then(served)),
            fields
                .key("caller", "The client runs it and supplies the result")
                .flag()
                .then_some(Some(Self::Caller)),
            fields
                .key(
                    "delegate",
                    "Runs an agent as a sub-agent: its name, or settings",
                )
                .get()
                .map(|item| Delegate::read(&item, names).map(Self::Delegate)),
        ];
        tool.exactly_one(
            ["http", "command", "extension", "caller: true", "delegate"],
            written,
        )
    }
}

impl HttpTarget {
    /// Its headers and its token as they are now, or a sentence that says why they cannot be had.
    pub fn credentials(&self) -> Result<Credentials, String> {
        let mut credentials = self.headers.reveal()?;
        if let Some(token) = &self.token {
            credentials.add_bearer(token)?;
        }
        Ok(credentials)
    }

    pub(crate) fn read(fields: &mut Fields<'_>, folder: &Path) -> Option<Self> {
        let token = Secret::named(fields, "token", "the bearer token", folder);
        let headers = Headers::read(fields, folder);
        Some(Self {
            url: fields
                .key("url", "The http or https URL")
                .require("\"https://example.com/path\"", Item::url)?,
            token,
            headers,
        })
    }
}

impl Delegate {
    fn read(item: &Item<'_>, names: &Names<'_>) -> Option<Self> {
        const USUAL_DEPTH: u32 = 3;
        let agent = |item: &Item<'_>| item.reference("agents", &names.agents);
        if !item.takes_map() {
            return Some(Self {
                agent: agent(item)?,
                full_history: false,
                max_steps: None,
                max_depth: USUAL_DEPTH,
            });
        }
        let mut fields = item.fields();
        Some(Self {
            full_history: fields
                .key(
                    "context",
                    "full-history starts it from the calling agent's conversation",
                )
                .choice(&[("none", false), ("full-history", true)]),
            max_steps: fields
                .safety_key(
                    "max_steps",
                    "Its steps for this call; the agent's by default",
                )
                .read(Item::count),
            max_depth: fields
                .safety_key(
                    "max_depth",
                    "An agent at this depth or deeper is refused; the lead is at 0",
                )
                .read_or(USUAL_DEPTH, |item| item.whole(1, MAX_DEPTH)),
            agent: fields.key("agent", "The agent").require("NAME", agent)?,
        })
    }

    fn input() -> Schema {
        let prompt = json!({ "type": "string", "description": "What the agent should do" });
        let properties = json!({ "prompt": prompt });
        let schema = json!({ "type": "object", "properties": properties, "required": ["prompt"] });
        Schema::builtin(&schema)
    }
}

impl Gate {
    fn read(item: &Item<'_>, names: &Names<'_>) -> Option<Self> {
        let words = ["never", "always", "once"];
        item.note(|| Note::Keyword("examples", json!(words)));
        match item.json().as_str() {
            Some("never") => Some(Self::Never),
            Some("always") => Some(Self::Always),
            Some("once") => Some(Self::Once),
            _ => Condition::read(item, names, &["tool", "args"], &words).map(Self::When),
        }
    }
}
