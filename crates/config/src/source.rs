//! Extensions and MCP servers: programs of the user's that serve tools and, for extensions, policy.

use std::{fmt, path::Path, sync::Arc, time::Duration};

use indexmap::IndexMap;
use serde_json::Value;
use url::Url;

use crate::{
    Action, Command, Config, HttpTarget, PATIENCE, Schema, Secret, Tool,
    fields::Fields,
    links::Names,
    reader::{self, Item},
    secret::variable_name,
    survey::{Note, QUALIFIED_PATTERN},
    tool::Settings,
};

/// An extension or an MCP server.
#[derive(Debug)]
pub struct Source {
    /// Its name, which comes before the slash in a tool's or a function's.
    pub name: String,
    /// How it is reached.
    pub transport: Transport,
    settings: Settings,
    tool_settings: IndexMap<String, Settings>,
    fingerprint: String,
}

/// How a source is reached.
#[derive(Debug)]
pub enum Transport {
    /// An extension at this address, with its token.
    Extension(Address, Option<Secret>),
    /// An MCP server.
    Mcp(Arc<McpServer>),
}

/// An MCP server, and how callers share it.
#[derive(Debug)]
pub struct McpServer {
    /// Where it is.
    pub endpoint: McpEndpoint,
    /// Who gets an instance of their own.
    pub isolation: Isolation,
    /// How many of its processes, or HTTP sessions, one Retinue process keeps at most.
    pub max_instances: usize,
    /// How many calls one instance is sent at once.
    pub max_concurrent: usize,
    /// How long an unused instance is kept, unless it is shared.
    pub idle_timeout: Duration,
    /// Whether agents go on without its tools while it cannot list them.
    optional: bool,
    /// Whether what it says of its tools' effects is believed.
    trust_annotations: bool,
}

/// Where an MCP server is.
#[derive(Debug)]
pub enum McpEndpoint {
    /// It is a program, spoken to on stdin and stdout.
    Stdio(Command),
    /// It serves streamable HTTP.
    Http(HttpTarget),
}

/// Who gets an instance of an MCP server to themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// Each user of each principal. A principal's runs without a user count as one more.
    User,
    /// Each principal.
    Principal,
    /// Each session, and each run without one.
    Session,
    /// Nobody: all callers use one instance.
    Shared,
}

/// Where an extension is.
#[derive(Debug)]
pub enum Address {
    /// At this URL.
    Fixed(Url),
    /// In this environment variable.
    Named(String),
}

/// A tool as its source describes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    /// Its name there.
    pub name: String,
    /// What the model reads.
    pub description: String,
    /// What the source says on how to use its tools.
    pub instructions: Option<Arc<str>>,
    /// The schema of its arguments.
    pub input: Value,
    /// Whether the source says that it changes nothing.
    pub read_only: bool,
    /// Whether the source says that a call can be repeated.
    pub idempotent: bool,
}

/// `extension/name`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Function {
    /// The extension.
    pub extension: String,
    /// The function's name there.
    pub name: String,
}

/// `source/tool`, or with `source/*` all of a source's tools.
#[derive(Debug)]
pub struct Selection {
    /// The source.
    pub source: Arc<Source>,
    /// `None` is all of its tools.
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
    let extensions = extensions.iter().map(|(name, item)| {
        read_source(name, item, names, |fields| read_extension(fields, folder))
    });
    let servers = servers
        .iter()
        .map(|(name, item)| read_source(name, item, names, |fields| read_server(fields, folder)));
    let sources = extensions.chain(servers).flatten();
    sources
        .map(|source| (source.name.clone(), Arc::new(source)))
        .collect()
}

fn read_source(
    name: &str,
    item: &Item<'_>,
    names: &Names<'_>,
    read_transport: impl FnOnce(&mut Fields<'_>) -> Option<Transport>,
) -> Option<Source> {
    let mut fields = item.fields();
    let settings = Settings::read(&mut fields, names);
    let tools = fields.safety_key(
        "tools",
        "Settings for single tools, which win over those of the source",
    );
    let mut tool_settings = IndexMap::new();
    for (tool, item) in tools.pairs() {
        item.note(|| Note::NotEmpty);
        if item.is_null() {
            item.reject_as_empty(tool);
        }
        tool_settings.insert(tool.to_owned(), Settings::read(&mut item.fields(), names));
    }
    Some(Source {
        name: name.to_owned(),
        transport: read_transport(&mut fields)?,
        settings,
        tool_settings,
        fingerprint: item.fingerprint([]),
    })
}

fn read_extension(fields: &mut Fields<'_>, folder: &Path) -> Option<Transport> {
    let token = Secret::named(fields, "token", "the bearer token", folder);
    let variable = fields.safety_key(
        "url_env",
        "In place of `url`, the environment variable that holds it",
    );
    let address = match variable.read(variable_name) {
        Some(variable) => Address::Named(variable),
        None => {
            let url = fields.key("url", "Its http or https URL").unless("url_env");
            Address::Fixed(url.require("\"http://127.0.0.1:50051\"", Item::url)?)
        }
    };
    Some(Transport::Extension(address, token))
}

fn read_server(fields: &mut Fields<'_>, folder: &Path) -> Option<Transport> {
    let trust_annotations = fields
        .key(
            "trust_annotations",
            "Believe its readOnlyHint and idempotentHint",
        )
        .flag();
    let optional = fields
        .key(
            "optional",
            "Agents go on without its tools while it cannot list them",
        )
        .flag();
    let choices = [
        ("user", Isolation::User),
        ("principal", Isolation::Principal),
        ("session", Isolation::Session),
        ("shared", Isolation::Shared),
    ];
    let isolation = fields
        .safety_key(
            "isolation",
            "Who gets a process, or an HTTP session, of their own",
        )
        .choice(&choices);
    let max_instances = fields
        .key(
            "max_instances",
            "The most instances that one Retinue process keeps",
        )
        .read_or(64, |item| item.whole(1, 10_000));
    let max_concurrent = fields
        .key(
            "max_concurrent",
            "How many calls one instance is sent at once",
        )
        .read_or(256, |item| item.whole(1, 10_000));
    let idle_timeout = fields
        .key(
            "idle_timeout",
            "How long an unused instance is kept, unless it is shared",
        )
        .read_or(Duration::from_secs(600), Item::duration);
    let endpoint = match fields
        .key("http", "In place of `command`, a streamable HTTP server")
        .get()
    {
        Some(item) => McpEndpoint::Http(HttpTarget::read(&mut item.fields(), folder)?),
        None => {
            let command = fields
                .key("command", "A server on stdin and stdout")
                .unless("http");
            let example = "[PROGRAM]` or `http: { url: URL }";
            let read = |item: &Item<'_>| {
                let command = Command::read(item, folder)?;
                if command.workspace.is_some() {
                    let cause = "an MCP server outlives its calls, so it cannot have a workspace";
                    item.at("workspace").reject(cause, "remove it");
                }
                Some(command)
            };
            McpEndpoint::Stdio(command.require(example, read)?)
        }
    };
    let server = McpServer {
        endpoint,
        isolation,
        max_instances,
        max_concurrent,
        idle_timeout,
        optional,
        trust_annotations,
    };
    Some(Transport::Mcp(Arc::new(server)))
}

impl Source {
    /// Whether it is an extension, and not an MCP server.
    pub fn is_extension(&self) -> bool {
        matches!(self.transport, Transport::Extension(..))
    }

    /// For every call that is not a tool's.
    pub fn timeout(&self) -> Duration {
        self.settings.timeout.unwrap_or(Duration::from_secs(30))
    }

    /// How long a task waits for it to come back, for every call that is not a tool's.
    pub fn patience(&self) -> Duration {
        self.settings.patience.unwrap_or(PATIENCE)
    }

    /// Whether agents go on without its tools while it cannot list them.
    pub fn is_optional(&self) -> bool {
        matches!(&self.transport, Transport::Mcp(server) if server.optional)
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
        let is_trusted = match &self.transport {
            Transport::Extension(..) => true,
            Transport::Mcp(server) => server.trust_annotations,
        };
        let claimed = Settings {
            read_only: Some(is_trusted && listed.read_only),
            idempotent: Some(is_trusted && listed.idempotent),
            ..Settings::default()
        };
        let fingerprint = reader::fingerprint([
            &self.fingerprint,
            &listed.name,
            &listed.description,
            input.json().get(),
        ]);
        let action = Action::Served(self.clone(), listed.name.clone());
        let settings = self.settings_of(&listed.name).or(claimed);
        Ok(Tool {
            source_instructions: listed.instructions,
            ..settings.tool(listed.name, listed.description, input, action, fingerprint)
        })
    }
}

/// Splits `first/rest` and checks that `first` is defined.
fn split(item: &Item<'_>, section: &str, defined: &[&str]) -> Option<(String, String)> {
    item.note(|| Note::Pattern(QUALIFIED_PATTERN));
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
            .key("extension", "The function, as extension/name")
            .require("EXTENSION/NAME", |item| Self::read(item, names))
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
