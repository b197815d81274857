//! The `retinue` command.

mod args;
mod ask;
mod init;
mod operations;
mod run;
mod serve;
mod services;
mod terminal;
mod tree;

use std::process::ExitCode;

use args::{Cli, Command};
use clap::Parser;
use retinue_config::Problems;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const MAX_OPEN_FILES: u64 = 65_536;

/// Only what is used is ever backed by memory. It is enough to evaluate the deepest condition that may be written.
const STACK_BYTES: usize = 128 << 20;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Check(source) => check(&source),
        Command::Init { folder } => init::init(&folder),
        Command::Serve(args) => block_on(serve::serve(*args)),
        Command::Run(args) => block_on(run::run(*args)),
    };
    outcome.unwrap_or_else(|error| {
        let prefix = if error.is::<Problems>() { "" } else { "error: " };
        terminal::note(&format!("{prefix}{}", terminal::printable(&error.to_string())));
        ExitCode::FAILURE
    })
}

fn block_on(work: impl Future<Output = anyhow::Result<ExitCode>>) -> anyhow::Result<ExitCode> {
    // Every call in flight is a socket, and the usual soft limit is less than one wide step needs.
    let files = getrlimit(Resource::Nofile);
    let wanted = files.maximum.unwrap_or(u64::MAX).min(MAX_OPEN_FILES).max(files.current.unwrap_or(u64::MAX));
    setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..files }).ok();
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(STACK_BYTES).build()?;
    let outcome = runtime.block_on(work);
    // A read from the terminal cannot be interrupted, and must not keep the process alive.
    runtime.shutdown_timeout(std::time::Duration::from_millis(100));
    outcome
}

fn check(source: &args::Source) -> anyhow::Result<ExitCode> {
    let config = source.load()?;
    let (agents, tools) = (config.agents.len(), config.tools.len());
    terminal::print(&format!("{} is valid: {agents} agent(s), {tools} tool(s)", source.path().display()))?;
    Ok(ExitCode::SUCCESS)
}
