//! The `retinue` command.

mod approvals;
mod args;
mod ask;
mod capacity;
mod connect;
mod feed;
mod files;
mod follow;
mod health;
mod history;
mod listing;
mod local_link;
mod memory;
mod migrate;
mod operations;
mod project;
#[cfg(target_os = "linux")]
mod reaper;
mod run;
mod runs;
mod serve;
mod services;
mod sessions;
mod terminal;
mod tree;
mod usage;
mod users;

use std::process::ExitCode;

use args::{Cli, Command, Serve};

use connect::Need;
use retinue_config::Problems;
use retinue_proto::{Code, Failure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// What a shell reports for a program whose output nobody reads any more.
const READER_GONE: u8 = 141;

const MAX_OPEN_FILES: u64 = 65_536;

/// Only what is used is ever backed by memory. It is enough to evaluate the deepest condition that
/// may be written.
const STACK_BYTES: usize = 128 << 20;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let Cli { command, json } = Cli::read();
    hide_from_commands();
    let outcome = match command {
        Command::Init { folder } => project::init(&folder, json),
        Command::Check(source) => project::check(&source, json),
        Command::Schema => project::schema(),
        Command::Completions { shell } => project::completions(shell),
        Command::Serve(args) => serve(*args, json),
        Command::Migrate(database) => block_on(migrate::run(database, json)),
        Command::Health(args) => block_on(health::run(args, json)),
        Command::Run(args) => block_on(run::run(*args, json)),
        Command::Chat(args) => block_on(run::chat(*args, json)),
        Command::Runs(group) => block_on(runs::run(group, json)),
        Command::Approvals(group) => block_on(approvals::run(group, json)),
        Command::Sessions(group) => block_on(sessions::run(group, json)),
        Command::Files(group) => block_on(files::run(group, json)),
        Command::Memory(group) => block_on(memory::run(group, json)),
        Command::Users(group) => block_on(users::run(group, json)),
        Command::Usage(args) => block_on(usage::run(*args, json)),
        Command::Mcp(target) => block_on(connect::with_api(
            &target,
            Need::Starting(None),
            async |api| {
                retinue_gateway::serve_mcp_on_stdio(api).await?;
                Ok(ExitCode::SUCCESS)
            },
        )),
    };
    outcome.unwrap_or_else(|error| {
        if error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
        {
            return READER_GONE.into();
        }
        let prefix = if error.is::<Problems>() {
            ""
        } else {
            "error: "
        };
        terminal::note(&format!(
            "{prefix}{}",
            terminal::printable(&error.to_string())
        ));
        if json {
            let (code, message) = error
                .downcast_ref::<Failure>()
                .map_or((None, error.to_string()), |failure| {
                    (Some(failure.code.name()), failure.message.clone())
                });
            let code = code.or(error.is::<Problems>().then_some(Code::ConfigInvalid.name()));
            terminal::print_value(
                &serde_json::json!({ "error": { "code": code, "message": message } }),
            )
            .ok();
        }
        ExitCode::FAILURE
    })
}

fn serve(args: Serve, json: bool) -> anyhow::Result<ExitCode> {
    #[cfg(target_os = "linux")]
    {
        if reaper::inherits_orphans() {
            return reaper::supervise();
        }
        reaper::end_with_reaper()?;
    }
    block_on(serve::serve(args, json))
}

/// Commands and MCP servers run as the same user, who could otherwise read this process's secrets
/// from `/proc`.
fn hide_from_commands() {
    #[cfg(target_os = "linux")]
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable).ok();
}

fn block_on(work: impl Future<Output = anyhow::Result<ExitCode>>) -> anyhow::Result<ExitCode> {
    // Every call in flight is a socket, and the usual soft limit is less than one wide step needs.
    let files = getrlimit(Resource::Nofile);
    let wanted = files
        .maximum
        .unwrap_or(u64::MAX)
        .min(MAX_OPEN_FILES)
        .max(files.current.unwrap_or(u64::MAX));
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: Some(wanted),
            ..files
        },
    )
    .ok();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .thread_stack_size(STACK_BYTES)
        .build()?;
    let outcome = runtime.block_on(work);
    // A read from the terminal cannot be interrupted, and must not keep the process alive.
    runtime.shutdown_timeout(std::time::Duration::from_millis(100));
    outcome
}
