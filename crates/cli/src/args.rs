//! The command line.

mod client;
mod database;
mod filter;
mod usage;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{
    ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum,
    builder::FalseyValueParser, error::ErrorKind, parser::ValueSource, value_parser,
};
use retinue_config::{Config, Problems};
use retinue_mesh::{Tls, Trust};
use secrecy::SecretString;
use url::Url;

pub use client::{
    ApprovalsAction, Chat, Decide, Feed, FilesAction, IfBusy, MemoryAction, Notes, Run, RunsAction,
    SessionsAction, Target, UsersAction,
};
pub use database::Database;
pub use filter::Filter;
pub use usage::Usage;

const EXIT_STATUS: &str =
    "Exit status: 0 done, 1 failed, 2 wrong usage, 3 paused for approval, 130 cancelled.";

/// Runs teams of LLM agents durably.
#[derive(Parser)]
#[command(name = "retinue", version, after_help = EXIT_STATUS)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print JSON, one value to a line
    #[arg(long, global = true, env = "RETINUE_JSON", value_parser = FalseyValueParser::new())]
    pub json: bool,
}

impl Cli {
    /// Reads the command line and the environment, or exits with a usage error.
    pub fn read() -> Self {
        let matches = Self::command().get_matches();
        let mut cli = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        if let Some(target) = cli
            .command
            .target_mut()
            .filter(|target| target.server.is_some())
        {
            match uses_server(&matches) {
                Ok(true) => {}
                Ok(false) => target.server = None,
                Err(cause) => Self::command()
                    .error(ErrorKind::ArgumentConflict, cause)
                    .exit(),
            }
        }
        cli
    }
}

/// Whether a command that has a server goes there. A variable that names one must not take it away
/// from the database or configuration that it was given.
fn uses_server(matches: &ArgMatches) -> Result<bool, &'static str> {
    use ValueSource::{CommandLine, EnvVariable};
    let innermost = std::iter::successors(Some(matches), |outer| Some(outer.subcommand()?.1))
        .last()
        .unwrap_or(matches);
    match ["server", "database", "config"].map(|name| innermost.value_source(name)) {
        [Some(CommandLine), Some(CommandLine), _] => {
            Err("--server and --database name two places; give one of them")
        }
        [Some(CommandLine), ..] => Ok(true),
        [_, Some(CommandLine), _] | [_, _, Some(CommandLine)] => Ok(false),
        [_, Some(EnvVariable), _] | [_, _, Some(EnvVariable)] => Err(
            "RETINUE_SERVER is set beside RETINUE_DATABASE or RETINUE_CONFIG; choose with \
             --server, --database or -c",
        ),
        _ => Ok(true),
    }
}

impl Command {
    fn target_mut(&mut self) -> Option<&mut Target> {
        match self {
            Self::Run(run) => Some(&mut run.target),
            Self::Usage(usage) => Some(&mut usage.target),
            Self::Chat(chat) => Some(&mut chat.target),
            Self::Runs(Group { target, .. })
            | Self::Approvals(Group { target, .. })
            | Self::Sessions(Group { target, .. })
            | Self::Memory(Group { target, .. })
            | Self::Files(Group { target, .. })
            | Self::Users(Group { target, .. })
            | Self::Mcp(target) => Some(target),
            Self::Init { .. }
            | Self::Check(_)
            | Self::Serve(_)
            | Self::Health(_)
            | Self::Migrate(_)
            | Self::Schema
            | Self::Completions { .. } => None,
        }
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Write a small working project into a folder
    Init {
        /// The folder, which is created if need be
        #[arg(default_value = ".")]
        folder: PathBuf,
    },
    /// Check a configuration and list every mistake in it
    Check(Source),
    /// Run an agent once: the live tree on stderr, the answer on stdout
    #[command(after_help = EXIT_STATUS)]
    Run(Box<Run>),
    /// Talk with an agent, a line at a time
    Chat(Box<Chat>),
    /// Serve the API and the console: all five services in one process, or one of them with --role
    Serve(Box<Serve>),
    /// Create the database's tables, or bring them up to date
    Migrate(Database),
    /// Ask the server on this machine whether it is ready, for a container's health check
    Health(Health),
    /// List, show, watch or cancel runs
    Runs(Group<RunsAction>),
    /// List, show, watch or decide what waits for a person
    Approvals(Group<ApprovalsAction>),
    /// List, show or delete sessions
    Sessions(Group<SessionsAction>),
    /// List and download a run's files
    Files(Group<FilesAction>),
    /// List or delete the notes in the agents' memory
    Memory(Group<MemoryAction>),
    /// Delete all that is stored about a user
    Users(Group<UsersAction>),
    /// Add up tokens and cost
    Usage(Box<Usage>),
    /// Offer the agents as MCP tools, on stdin and stdout
    Mcp(Box<Target>),
    /// Print the JSON Schema of the configuration
    Schema,
    /// Print a script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Group<A: Subcommand> {
    #[command(subcommand)]
    pub action: A,
    #[command(flatten)]
    pub target: Box<Target>,
}

#[derive(Args)]
pub struct Source {
    /// The configuration file [default: retinue.yaml]
    #[arg(
        short,
        long,
        global = true,
        env = "RETINUE_CONFIG",
        value_name = "FILE"
    )]
    config: Option<PathBuf>,
    /// Use this model for every agent, such as openai/gpt-6.1-terra
    #[arg(
        long,
        global = true,
        env = "RETINUE_MODEL",
        value_name = "PROVIDER/MODEL"
    )]
    pub model: Option<String>,
}

impl Source {
    pub fn path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new("retinue.yaml"))
    }

    pub fn load(&self) -> Result<Config, Problems> {
        Config::load(self.path(), self.model.as_deref())
    }

    /// For roles that run no agent, and can do without a file.
    pub fn load_if_present(&self) -> Result<Config, Problems> {
        if self.config.is_none() && !self.path().exists() {
            Ok(Config::default())
        } else {
            self.load()
        }
    }
}

/// What a process needs to hold state and do work.
#[derive(Args)]
pub struct Engine {
    #[command(flatten)]
    pub database: Database,
    /// How soon the work of a process that died is taken over
    #[arg(
        long,
        global = true,
        env = "RETINUE_LEASE",
        default_value = "10s",
        value_name = "DURATION",
        value_parser = lease
    )]
    pub lease: Duration,
    /// How long model calls and tools under way get to finish when the process is told to stop
    #[arg(
        long,
        global = true,
        env = "RETINUE_DRAIN",
        default_value = "130s",
        value_name = "DURATION",
        value_parser = humantime::parse_duration
    )]
    pub drain: Duration,
    /// How many tasks a worker, and how many leads an orchestrator, works on at once
    #[arg(
        long,
        global = true,
        env = "RETINUE_SLOTS",
        default_value_t = 5000,
        value_parser = value_parser!(u32).range(1..=30_000)
    )]
    pub slots: u32,
    /// Take fewer tasks to stay within this much memory; by default, the container's or machine's
    #[arg(
        long,
        global = true,
        env = "RETINUE_MAX_MEMORY_MIB",
        value_name = "MIB",
        value_parser = value_parser!(u64).range(1..=1 << 32)
    )]
    pub max_memory_mib: Option<u64>,
    /// How many `command` tools one process runs at once; the others wait
    #[arg(
        long,
        global = true,
        env = "RETINUE_MAX_COMMANDS",
        default_value_t = 256,
        value_name = "COUNT",
        value_parser = value_parser!(u32).range(1..=30_000)
    )]
    pub max_commands: u32,
    /// How many of a tenant's runs may be queued or running before more are refused
    #[arg(
        long,
        global = true,
        env = "RETINUE_MAX_ACTIVE_RUNS",
        default_value_t = 20_000,
        value_name = "COUNT",
        value_parser = value_parser!(u32).range(1..)
    )]
    pub max_active_runs: u32,
    /// Delete runs, and whole sessions, this long after they ended [default: keep them]
    #[arg(
        long,
        global = true,
        env = "RETINUE_RETAIN",
        value_name = "DURATION",
        value_parser = retention
    )]
    pub retain: Option<Duration>,
    /// Delete the records that deleted runs leave of their approvals, at this age [default: keep
    /// them]
    #[arg(
        long,
        global = true,
        env = "RETINUE_RETAIN_DECISIONS",
        value_name = "DURATION",
        value_parser = retention
    )]
    pub retain_decisions: Option<Duration>,
}

#[derive(Args)]
pub struct Authority {
    /// Trust this PEM certificate authority, in place of the system's, for other Retinue processes
    #[arg(long, global = true, env = "RETINUE_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
}

impl Authority {
    pub fn with_token(&self, token: Option<SecretString>) -> anyhow::Result<Trust> {
        let authority = self
            .tls_ca
            .as_deref()
            .map(Tls::read_authority)
            .transpose()
            .map_err(anyhow::Error::msg)?;
        Ok(Trust { token, authority })
    }
}

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub source: Source,
    /// The address for gRPC and HTTP
    #[arg(
        long,
        env = "RETINUE_LISTEN",
        default_value = "127.0.0.1:7700",
        value_name = "ADDR"
    )]
    pub listen: String,
    #[command(flatten)]
    pub engine: Engine,
    /// Run only this service
    #[arg(long, env = "RETINUE_ROLE")]
    pub role: Option<Role>,
    /// With --role worker: the pool of agents to work for. May be repeated
    #[arg(
        long,
        env = "RETINUE_POOL",
        value_name = "NAME",
        value_delimiter = ',',
        default_value = "default"
    )]
    pub pool: Vec<String>,
    /// Serve TLS with this PEM certificate chain. A renewed file is taken up without a restart
    #[arg(
        long,
        env = "RETINUE_TLS_CERT",
        value_name = "FILE",
        requires = "tls_key"
    )]
    pub tls_cert: Option<PathBuf>,
    /// The PEM private key of --tls-cert
    #[arg(
        long,
        env = "RETINUE_TLS_KEY",
        value_name = "FILE",
        requires = "tls_cert"
    )]
    pub tls_key: Option<PathBuf>,
    #[command(flatten)]
    pub authority: Authority,
    /// How log lines on stderr are written
    #[arg(
        long,
        env = "RETINUE_LOG_FORMAT",
        default_value = "text",
        value_parser = ["text", "json"]
    )]
    pub log_format: String,
    /// The least important lines to log: error, warn, info or debug
    #[arg(
        long,
        env = "RETINUE_LOG_LEVEL",
        default_value = "info",
        value_name = "LEVEL"
    )]
    pub log_level: tracing::Level,
    /// With --role: the store service. May be repeated, and may resolve to many addresses
    #[arg(
        long,
        env = "RETINUE_STORE",
        value_name = "URL",
        value_delimiter = ',',
        value_parser = server
    )]
    pub store: Vec<Url>,
    /// With --role gateway: the orchestrator service, likewise
    #[arg(
        long,
        env = "RETINUE_ORCHESTRATOR",
        value_name = "URL",
        value_delimiter = ',',
        value_parser = server
    )]
    pub orchestrator: Vec<Url>,
    /// With --role gateway: the approvals service, likewise
    #[arg(
        long,
        env = "RETINUE_APPROVALS",
        value_name = "URL",
        value_delimiter = ',',
        value_parser = server
    )]
    pub approvals: Vec<Url>,
}

#[derive(Args)]
pub struct Health {
    /// The address that the server listens on
    #[arg(
        long,
        env = "RETINUE_LISTEN",
        default_value = "127.0.0.1:7700",
        value_name = "ADDR"
    )]
    pub listen: String,
    /// The server's certificate, if it serves TLS
    #[arg(long, env = "RETINUE_TLS_CERT", value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// Ask only whether it is up, whatever its store and database do
    #[arg(long)]
    pub live: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Role {
    Gateway,
    Orchestrator,
    Worker,
    Approvals,
    Store,
}

impl Role {
    pub fn name(self) -> String {
        self.to_possible_value()
            .map(|value| value.get_name().to_owned())
            .unwrap_or_default()
    }
}

fn lease(text: &str) -> Result<Duration, String> {
    let usable = Duration::from_millis(200)..=Duration::from_secs(3600);
    let parsed = humantime::parse_duration(text)
        .ok()
        .filter(|lease| usable.contains(lease));
    parsed.ok_or_else(|| "give a duration from 200ms to 1h, such as 10s".to_owned())
}

fn server(text: &str) -> Result<Url, String> {
    let parsed = Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"));
    parsed.ok_or_else(|| "write it like http://127.0.0.1:7700".to_owned())
}

fn retention(text: &str) -> Result<Duration, String> {
    let usable = Duration::from_secs(1)..=Duration::from_secs(100 * 365 * 24 * 3600);
    humantime::parse_duration(text)
        .ok()
        .filter(|age| usable.contains(age))
        .ok_or_else(|| "give a duration such as 30d".to_owned())
}
