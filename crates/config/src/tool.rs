//! Tools that operators define.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use url::Url;

use crate::{
    Condition, Config, Schema, Secret,
    agent::MAX_DEPTH,
    links::Names,
    reader::{Fields, Item},
    secret::variable_name,
};

#[derive(Debug)]
pub struct Tool {
    pub name: String,
    pub description: String,
    pub input: Schema,
    pub action: Action,
    pub gate: Gate,
    /// A reviewer needs one of these; empty means any reviewer.
    pub approval_roles: Vec<String>,
    pub approval_expiry: Option<Duration>,
    /// Whether a call may be sent again when nobody knows what became of it.
    pub repeatable: bool,
    pub timeout: Duration,
    pub fingerprint: String,
}

#[derive(Debug)]
pub enum Action {
    Http(HttpTarget),
    Command(Command),
    /// The client runs it and supplies the result.
    Caller,
    Delegate(Delegate),
}

#[derive(Clone, Debug)]
pub struct HttpTarget {
    pub url: Url,
    pub token: Option<Secret>,
    pub headers: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Command {
    pub program: String,
    pub arguments: Vec<String>,
    pub folder: PathBuf,
    /// The variables that it is given from this process's environment.
    pub env: Vec<String>,
}

#[derive(Debug)]
pub struct Delegate {
    pub agent: String,
    pub full_history: bool,
    pub max_steps: Option<u32>,
    pub max_depth: u32,
}

/// When a call needs approval.
#[derive(Debug)]
pub enum Gate {
    Never,
    Always,
    Once,
    When(Condition),
}

impl Tool {
    pub(crate) fn read(name: &str, item: &Item<'_>, config: &Config, names: &Names<'_>) -> Option<Self> {
        let mut fields = item.fields();
        let description = fields.read("description", Item::text).unwrap_or_default();
        let input = fields.read("input", Schema::read_input);
        let gate = fields.read("needs_approval", Gate::read).unwrap_or(Gate::Never);
        let approval_roles = fields.texts("approval_roles");
        let approval_expiry = fields.read("approval_expires", Item::duration);
        let repeatable = fields.flag("idempotent") | fields.flag("read_only");
        let timeout = fields.read("timeout", Item::duration).unwrap_or(Duration::from_secs(120));
        let action = Action::read(item, &mut fields, &config.folder, names)?;
        let input = match (&action, input) {
            (_, Some(schema)) => schema,
            (Action::Delegate(_), None) => Delegate::input(),
            (_, None) => Schema::any_object(),
        };
        Some(Self {
            name: name.to_owned(),
            description,
            input,
            action,
            gate,
            approval_roles,
            approval_expiry,
            repeatable,
            timeout,
            fingerprint: item.fingerprint([]),
        })
    }
}

impl Action {
    fn read(tool: &Item<'_>, fields: &mut Fields<'_>, folder: &Path, names: &Names<'_>) -> Option<Self> {
        let http = |item: Item<'_>| HttpTarget::read(&mut item.fields(), folder).map(Self::Http);
        let written = [
            fields.get("http").map(http),
            fields.get("command").map(|item| Command::read(&item, folder).map(Self::Command)),
            fields.flag("caller").then_some(Some(Self::Caller)),
            fields.get("delegate").map(|item| Delegate::read(&item, names).map(Self::Delegate)),
        ];
        let mut written = written.into_iter().flatten();
        let (Some(action), None) = (written.next(), written.next()) else {
            let fix = "give it exactly one of `http`, `command`, `caller: true` and `delegate`";
            tool.reject("it is not clear how this tool runs", fix);
            return None;
        };
        action
    }
}

impl HttpTarget {
    pub(crate) fn read(fields: &mut Fields<'_>, folder: &Path) -> Option<Self> {
        let (token, headers) = (Secret::named(fields, "token", folder), fields.headers());
        Some(Self { url: fields.require("url", "\"https://example.com/path\"", Item::url)?, token, headers })
    }
}

impl Command {
    fn read(item: &Item<'_>, folder: &Path) -> Option<Self> {
        let (words, env) = if item.is_map() {
            let mut fields = item.fields();
            let env = fields.list("env").iter().filter_map(variable_name).collect();
            (fields.require("run", "[program, argument]", |item| Some(item.clone()))?, env)
        } else {
            (item.clone(), Vec::new())
        };
        if words.json().as_array().is_none_or(Vec::is_empty) {
            words.reject(
                "expected a program and its arguments",
                "write a list, such as [python3, tool.py]; no shell is used",
            );
            return None;
        }
        let mut words = words.texts().into_iter();
        Some(Self { program: words.next()?, arguments: words.collect(), folder: folder.to_owned(), env })
    }
}

impl Delegate {
    fn read(item: &Item<'_>, names: &Names<'_>) -> Option<Self> {
        let agent = |item: &Item<'_>| item.reference("agents", &names.agents);
        let plain = |agent| Self { agent, full_history: false, max_steps: None, max_depth: 3 };
        if !item.is_map() {
            return agent(item).map(plain);
        }
        let mut fields = item.fields();
        let full_history = fields.read("context", |item| item.choice(&[("none", false), ("full-history", true)]));
        let max_steps = fields.read("max_steps", Item::count);
        let max_depth = fields.read("max_depth", |item| item.whole(1, MAX_DEPTH));
        let usual = plain(fields.require("agent", "NAME", agent)?);
        Some(Self {
            full_history: full_history.unwrap_or(usual.full_history),
            max_depth: max_depth.unwrap_or(usual.max_depth),
            max_steps,
            ..usual
        })
    }

    fn input() -> Schema {
        let prompt = serde_json::json!({ "type": "string", "description": "What the agent should do" });
        Schema::builtin(
            &serde_json::json!({ "type": "object", "properties": { "prompt": prompt }, "required": ["prompt"] }),
        )
    }
}

impl Gate {
    fn read(item: &Item<'_>) -> Option<Self> {
        match item.json().as_str() {
            Some("never") => Some(Self::Never),
            Some("always") => Some(Self::Always),
            Some("once") => Some(Self::Once),
            _ => {
                Condition::read(item, &["args", "principal", "metadata"], &["never", "always", "once"]).map(Self::When)
            }
        }
    }
}
