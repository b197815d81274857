//! The commands that call the public API.

use std::{num::NonZeroUsize, path::PathBuf};

use clap::{ArgGroup, Args, Subcommand, ValueEnum, builder::NonEmptyStringValueParser};
use retinue_model::wire::or_empty;
use retinue_proto::api::{MemoryScope, RunState, StreamRunRequest};
use url::Url;

use super::{Authority, Engine, Filter, Source, server};

/// A server, or else the project in this folder.
#[derive(Args)]
#[command(next_help_heading = "Where")]
pub struct Target {
    /// Call this server, with the key in RETINUE_API_KEY, and not the project's own database
    #[arg(long, global = true, env = "RETINUE_SERVER", value_name = "URL", value_parser = server)]
    pub server: Option<Url>,
    #[command(flatten)]
    pub authority: Authority,
    #[command(flatten)]
    pub source: Source,
    #[command(flatten)]
    pub engine: Engine,
}

impl Target {
    /// The flags that take a later command to the same place. A database's password is left to be
    /// given again.
    pub fn flags(&self) -> String {
        let own = [
            (
                "-c",
                self.source
                    .config
                    .as_ref()
                    .map(|path| path.display().to_string()),
            ),
            (
                "--database-schema",
                self.engine
                    .database
                    .schema
                    .as_ref()
                    .map(|schema| schema.as_str().to_owned()),
            ),
            ("--model", self.source.model.clone()),
            (
                "--database",
                self.engine.database.url.clone().map(|url| {
                    if url.starts_with("sqlite:") {
                        url
                    } else {
                        "URL".to_owned()
                    }
                }),
            ),
        ];
        let flags = self.server.as_ref().map_or(own.into(), |server| {
            vec![("--server", Some(server.origin().ascii_serialization()))]
        });
        let word = |(flag, value): (&str, Option<String>)| {
            Some(format!(" {flag} {}", shlex::try_quote(&value?).ok()?))
        };
        flags.into_iter().filter_map(word).collect()
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum IfBusy {
    Queue,
    Interrupt,
}

/// Who a run is for.
#[derive(Args)]
pub struct Labels {
    /// The end user that it is for
    #[arg(long, env = "RETINUE_USER", value_name = "NAME")]
    user: Option<String>,
    /// A label for conditions, templates and extensions, which a session keeps. May be repeated
    #[arg(long, env = "RETINUE_METADATA", value_name = "KEY=VALUE", value_parser = key_and_value)]
    metadata: Vec<(String, String)>,
}

impl Labels {
    /// A request with these, and nothing else.
    pub fn request(&self) -> StreamRunRequest {
        StreamRunRequest {
            user: or_empty(self.user.clone()),
            metadata: self.metadata.iter().cloned().collect(),
            ..StreamRunRequest::default()
        }
    }
}

pub(super) fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.to_owned(), value.to_owned())),
        _ => Err("write it as KEY=VALUE, such as plan=gold"),
    }
}

#[derive(Args)]
pub struct Run {
    /// The agent to run
    pub agent: String,
    /// The user's message; without it, or with `-`, stdin is read
    pub prompt: Option<String>,
    /// Continue this session, or create it
    #[arg(long, env = "RETINUE_SESSION", value_name = "ID")]
    pub session: Option<String>,
    /// If the session has an unfinished run: wait for it, or cancel it [default: refuse]
    #[arg(long, env = "RETINUE_IF_BUSY")]
    pub if_busy: Option<IfBusy>,
    /// Send this picture with the message. May be repeated
    #[arg(long, env = "RETINUE_IMAGE", value_name = "FILE")]
    pub image: Vec<PathBuf>,
    /// Send this PDF, text file or picture with the message. May be repeated
    #[arg(long, env = "RETINUE_FILE", value_name = "FILE")]
    pub file: Vec<PathBuf>,
    /// Start from these messages: JSON, as `sessions show --json` prints them
    #[arg(long, env = "RETINUE_HISTORY", value_name = "FILE")]
    pub history: Option<PathBuf>,
    /// Makes the command safe to repeat: the same id gives the same run
    #[arg(long, env = "RETINUE_REQUEST_ID", value_name = "ID")]
    pub request_id: Option<String>,
    #[command(flatten)]
    pub labels: Labels,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Args)]
pub struct Chat {
    /// The agent to talk with
    pub agent: String,
    /// Continue this session, or create it [default: a new one]
    #[arg(long, env = "RETINUE_SESSION", value_name = "ID")]
    pub session: Option<String>,
    #[command(flatten)]
    pub labels: Labels,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Args)]
pub struct Limit {
    /// List at most this many
    #[arg(
        long,
        env = "RETINUE_LIMIT",
        default_value = "50",
        value_name = "COUNT"
    )]
    pub limit: NonZeroUsize,
}

// No variable stands in for this flag, which also chooses whose data a deletion takes.
#[derive(Args)]
pub struct Whose {
    /// The principal that it belongs to. Reading another's takes the `inspect` scope, and deleting
    /// it `admin`
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    principal: Option<String>,
}

impl Whose {
    /// As requests name it: empty if it is not given.
    pub fn principal(&self) -> String {
        self.principal.clone().unwrap_or_default()
    }
}

// Nor for this one.
#[derive(Args)]
pub struct OfUser {
    /// Only those of this user
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    user: Option<String>,
}

impl OfUser {
    /// As requests name it: empty if it is not given.
    pub fn user(&self) -> String {
        or_empty(self.user.clone())
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum State {
    Queued,
    Running,
    Paused,
    Done,
}

impl From<State> for RunState {
    fn from(state: State) -> Self {
        match state {
            State::Queued => Self::Queued,
            State::Running => Self::Running,
            State::Paused => Self::Paused,
            State::Done => Self::Done,
        }
    }
}

#[derive(Subcommand)]
pub enum RunsAction {
    /// List runs, newest first
    List {
        /// Only those started with this agent
        #[arg(long, env = "RETINUE_AGENT")]
        agent: Option<String>,
        /// Only those in this state
        #[arg(long, env = "RETINUE_STATE")]
        state: Option<State>,
        /// Only those of this session
        #[arg(long, env = "RETINUE_SESSION", value_name = "ID")]
        session: Option<String>,
        #[command(flatten)]
        filter: Box<Filter>,
        #[command(flatten)]
        of_user: OfUser,
        #[command(flatten)]
        whose: Whose,
        #[command(flatten)]
        limit: Limit,
    },
    /// Show a run as it stands
    Show { id: String },
    /// Follow a run from its start until it is done or paused. Ctrl-C only stops watching
    Watch { id: String },
    /// Print a line whenever any run starts, pauses, resumes or ends
    Feed(Feed),
    /// Stop a run's whole tree
    Cancel { id: String },
    /// Go on with a run that failed, was cancelled or reached its budget, as a new run
    Retry { id: String },
}

#[derive(Args)]
pub struct Feed {
    /// Go on after the line that had this cursor [default: begin now]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub cursor: Option<String>,
    /// Only runs that were started with this agent
    #[arg(long, env = "RETINUE_AGENT")]
    pub agent: Option<String>,
    #[command(flatten)]
    pub of_user: OfUser,
    #[command(flatten)]
    pub whose: Whose,
}

#[derive(Subcommand)]
pub enum ApprovalsAction {
    /// List the pending approvals, those of the oldest run first
    List {
        /// Only those of this run
        #[arg(long, env = "RETINUE_RUN", value_name = "ID")]
        run: Option<String>,
        /// Also list those that are settled
        #[arg(long, env = "RETINUE_ALL")]
        all: bool,
        #[command(flatten)]
        limit: Limit,
    },
    /// Show an approval in full
    Show { id: String },
    /// Print each approval as it is raised or settled
    Watch,
    /// Decide an approval. Without --server, its run then goes on here
    Decide(Decide),
}

// No variable stands in for these flags: a verdict must never come from the environment.
#[derive(Args)]
#[command(group = ArgGroup::new("verdict").required(true))]
pub struct Decide {
    pub id: String,
    /// Let the call run
    #[arg(long, group = "verdict")]
    pub approve: bool,
    /// Refuse it; the agent reads the note
    #[arg(long, group = "verdict")]
    pub reject: bool,
    /// Answer a question, or supply a call's result
    #[arg(long, group = "verdict", value_name = "TEXT")]
    pub answer: Option<String>,
    /// With --approve: run the call with these arguments in place of the model's
    #[arg(long, conflicts_with_all = ["reject", "answer"], value_name = "JSON")]
    pub args: Option<String>,
    /// A note for the record
    #[arg(long, value_name = "TEXT")]
    pub note: Option<String>,
}

#[derive(Subcommand)]
pub enum SessionsAction {
    /// List sessions by their ids, or with a filter on their latest runs the newest first
    List {
        #[command(flatten)]
        filter: Box<Filter>,
        #[command(flatten)]
        of_user: OfUser,
        #[command(flatten)]
        whose: Whose,
        #[command(flatten)]
        limit: Limit,
    },
    /// Show a session's messages
    Show {
        id: String,
        #[command(flatten)]
        whose: Whose,
    },
    /// Copy one of your sessions, with its files, workspace and memory
    Fork {
        id: String,
        /// The id of the copy [default: a new one]
        new_id: Option<String>,
        /// Copy only what came before this run
        #[arg(long, value_name = "RUN", value_parser = NonEmptyStringValueParser::new())]
        before: Option<String>,
    },
    /// Cancel a session's runs, and delete all that they stored
    Delete {
        id: String,
        #[command(flatten)]
        whose: Whose,
    },
}

#[derive(Subcommand)]
pub enum FilesAction {
    /// List the files of a run's messages and results, then those of its workspace
    List {
        run: String,
        #[command(flatten)]
        limit: Limit,
    },
    /// Write one of them to stdout
    Get {
        run: String,
        /// Its id, or its path in the workspace
        file: String,
        /// Write it to this new file instead
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

#[derive(Subcommand)]
pub enum UsersAction {
    /// Cancel a user's runs, and delete their runs, sessions and memory
    Delete {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
        #[command(flatten)]
        whose: Whose,
    },
}

#[derive(Subcommand)]
pub enum MemoryAction {
    /// List notes by principal, and each one's oldest first
    List {
        #[command(flatten)]
        notes: Notes,
        #[command(flatten)]
        limit: Limit,
    },
    /// Delete one note by its id, or those of yours or of --principal that match
    #[command(
        group = ArgGroup::new("which")
            .required(true)
            .multiple(true)
            .args(["id", "slot", "scope", "session", "user", "all"])
    )]
    Delete {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        id: Option<String>,
        #[command(flatten)]
        notes: Notes,
        /// All of that principal's notes
        #[arg(long)]
        all: bool,
    },
}

// No variables stand in for these flags, for the same reason as in `Whose`.
#[derive(Args)]
pub struct Notes {
    /// Only those of this slot
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub slot: Option<String>,
    /// Only those of this scope
    #[arg(long)]
    scope: Option<SharedBy>,
    /// Only those of this session
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    pub session: Option<String>,
    #[command(flatten)]
    pub of_user: OfUser,
    #[command(flatten)]
    pub whose: Whose,
}

#[derive(Clone, Copy, ValueEnum)]
enum SharedBy {
    Session,
    User,
    Principal,
    Tenant,
}

impl Notes {
    pub fn scope(&self) -> MemoryScope {
        match self.scope {
            None => MemoryScope::Unspecified,
            Some(SharedBy::Session) => MemoryScope::Session,
            Some(SharedBy::User) => MemoryScope::User,
            Some(SharedBy::Principal) => MemoryScope::Principal,
            Some(SharedBy::Tenant) => MemoryScope::Tenant,
        }
    }
}
