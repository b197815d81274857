//! Extensions and MCP servers: programs of the user's that serve tools and, for extensions, policy.

use std::{fmt, path::Path, sync::Arc, time::Duration};

use indexmap::IndexMap;
use serde_json::Value;
use url::Url;

use crate::{
    Action, Command, Config, HttpTarget, Schema, Secret, Tool,
    links::Names,
    reader::{self, Fields, Item},
    secret::variable_name,
    tool::Settings,
};

#[derive(Debug)]
pub struct Source {
    pub name: String,
    pub transport: Transport,
    /// Whether its own word that a tool is read-only or idempotent is taken.
    trusted: bool,
    settings: Settings,
    tool_settings: IndexMap<String, Settings>,
    fingerprint: String,
}

#[derive(Debug)]
pub enum Transport {
    Extension(Address, Option<Secret>),
    Mcp(Arc<McpServer>),
}

/// An MCP server, and how callers share it.
#[derive(Debug)]
pub struct McpServer {
    pub endpoint: McpEndpoint,
    pub isolation: Isolation,
    /// How many of its processes, or HTTP sessions, one Retinue process keeps at most.
    pub max_instances: usize,
    /// How long an unused instance is kept, unless it is shared.
    pub idle_timeout: Duration,
}

#[derive(Debug)]
pub enum McpEndpoint {
    Stdio(Command),
    Http(HttpTarget),
}

/// Who gets an instance of an MCP server to themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    Principal,
    Session,
    Shared,
}

#[derive(Debug)]
pub enum Address {
    Fixed(Url),
    /// In this environment variable.
    Named(String),
}

/// A tool as its source describes it.
#[derive(Debug)]
pub struct Listed {
    pub name: String,
    pub description: String,
    pub input: Value,
    pub read_only: bool,
    pub idempotent: bool,
}

/// `extension/name`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Function {
    pub extension: String,
    pub name: String,
}

/// `source/tool`, or with `source/*` all of a source's tools.
#[derive(Debug)]
pub struct Selection {
    pub source: Arc<Source>,
    pub tool: Option<String>,
}

pub(crate) fn read_all(
    extensions: &[(&str, Item<'_>)],
    servers: &[(&str, Item<'_>)],
    folder: &Path,
    names: &Names<'_>,
) -> IndexMap<String, Arc<Source>> {
    for (name, item) in servers
        .iter()
        .filter(|(name, _)| names.extensions.contains(name))
    {
        item.reject(format!("an extension is named `{name}` too"), "rename one");
    }
    let read = |(name, item): &(&str, Item<'_>), is_extension: bool| {
        let mut fields = item.fields();
        let own_settings = |(tool, item): (&str, Item<'_>)| {
            if item.is_null() {
                item.reject_as_empty(tool);
            }
            (tool.to_owned(), Settings::read(&mut item.fields(), names))
        };
        let source = Source {
            name: (*name).to_owned(),
            trusted: is_extension || fields.flag("trust_annotations"),
            settings: Settings::read(&mut fields, names),
            tool_settings: fields
                .get_with_value("tools")
                .iter()
                .flat_map(Item::pairs)
                .map(own_settings)
                .collect(),
            fingerprint: item.fingerprint([]),
            transport: if is_extension {
                read_extension(&mut fields, folder)
            } else {
                read_server(&mut fields, folder)
            }?,
        };
        Some((source.name.clone(), Arc::new(source)))
    };
    extensions
        .iter()
        .filter_map(|entry| read(entry, true))
        .chain(servers.iter().filter_map(|entry| read(entry, false)))
        .collect()
}

fn read_extension(fields: &mut Fields<'_>, folder: &Path) -> Option<Transport> {
    let token = Secret::named(fields, "token", folder);
    let address = match fields.read("url_env", variable_name) {
        Some(variable) => Address::Named(variable),
        None => Address::Fixed(fields.require("url", "\"http://127.0.0.1:50051\"", Item::url)?),
    };
    Some(Transport::Extension(address, token))
}

fn read_server(fields: &mut Fields<'_>, folder: &Path) -> Option<Transport> {
    let choices = [
        ("principal", Isolation::Principal),
        ("session", Isolation::Session),
        ("shared", Isolation::Shared),
    ];
    let isolation = fields
        .read("isolation", |item| item.choice(&choices))
        .unwrap_or(Isolation::Principal);
    let max_instances = fields
        .read("max_instances", |item| item.whole(1, 10_000))
        .unwrap_or(64);
    let idle_timeout = fields
        .read("idle_timeout", Item::duration)
        .unwrap_or(Duration::from_secs(600));
    let endpoint = match fields.get("http") {
        Some(item) => McpEndpoint::Http(HttpTarget::read(&mut item.fields(), folder)?),
        None => {
            let example = "[PROGRAM]` or `http: { url: URL }";
            McpEndpoint::Stdio(
                fields.require("command", example, |item| Command::read(item, folder))?,
            )
        }
    };
    Some(Transport::Mcp(Arc::new(McpServer {
        endpoint,
        isolation,
        max_instances,
        idle_timeout,
    })))
}

impl Source {
    pub fn is_extension(&self) -> bool {
        matches!(self.transport, Transport::Extension(..))
    }

    /// For every call that is not a tool's.
    pub fn timeout(&self) -> Duration {
        self.settings.timeout.unwrap_or(Duration::from_secs(30))
    }

    pub(crate) fn settings_of(&self, tool: &str) -> Settings {
        self.tool_settings
            .get(tool)
            .cloned()
            .unwrap_or_default()
            .or(self.settings.clone())
    }

    /// A misspelt name under `tools` would leave the real tool without its approval, so it is an
    /// error.
    pub fn check_settings(&self, listed: &[Listed]) -> Result<(), String> {
        match self
            .tool_settings
            .keys()
            .find(|name| listed.iter().all(|tool| tool.name != **name))
        {
            Some(name) => {
                let hint =
                    crate::problem::suggest(name, listed.iter().map(|tool| tool.name.as_str()))
                        .unwrap_or_default();
                Err(format!(
                    "the configuration has settings for `{name}`, which it does not list; {hint}"
                ))
            }
            None => Ok(()),
        }
    }

    /// Fails if the tool's schema is not usable.
    pub fn adopt(self: &Arc<Self>, listed: Listed) -> Result<Tool, String> {
        let input = Schema::compile_input(listed.input)?;
        let claimed = Settings {
            read_only: Some(self.trusted && listed.read_only),
            idempotent: Some(self.trusted && listed.idempotent),
            ..Settings::default()
        };
        let fingerprint = reader::fingerprint([
            &self.fingerprint,
            &listed.name,
            &listed.description,
            input.json().get(),
        ]);
        let action = Action::Served(self.clone(), listed.name.clone());
        Ok(self.settings_of(&listed.name).or(claimed).tool(
            listed.name,
            listed.description,
            input,
            action,
            fingerprint,
        ))
    }
}

/// Splits `first/rest` and checks that `first` is defined.
fn split(item: &Item<'_>, section: &str, defined: &[&str]) -> Option<(String, String)> {
    let text = item.str()?;
    let Some((first, rest)) = text.split_once('/').filter(|(_, rest)| !rest.is_empty()) else {
        item.reject(
            format!("`{text}` does not say whose it is"),
            format!("write `NAME/{text}`, with a name from `{section}`"),
        );
        return None;
    };
    item.check_defined(first, section, defined)
        .then(|| (first.to_owned(), rest.to_owned()))
}

impl Function {
    pub(crate) fn read(item: &Item<'_>, names: &Names<'_>) -> Option<Self> {
        split(item, "extensions", &names.extensions)
            .map(|(extension, name)| Self { extension, name })
    }

    /// `{ extension: … }`, where plain text would mean something else.
    pub(crate) fn read_wrapped(item: &Item<'_>, names: &Names<'_>) -> Option<Self> {
        item.fields()
            .require("extension", "EXTENSION/NAME", |item| {
                Self::read(item, names)
            })
    }
}

impl fmt::Display for Function {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.extension, self.name)
    }
}

impl Selection {
    pub(crate) fn read(item: &Item<'_>, config: &Config, names: &Names<'_>) -> Option<Self> {
        let (source, tool) = split(
            item,
            "extensions` or `mcp_servers",
            &[&names.extensions[..], &names.mcp_servers].concat(),
        )?;
        Some(Self {
            source: config.sources.get(&source)?.clone(),
            tool: Some(tool).filter(|tool| tool != "*"),
        })
    }
}
