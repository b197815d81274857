//! Calls that leave the process on an agent's behalf: tools, extensions, MCP servers and remote agents.

mod command;
mod extension;
mod http;
mod mcp;
mod memory;
mod process;
pub mod remote;
mod site;
mod sources;

use std::{collections::HashMap, sync::Arc};

use retinue_agent::{Consult, Question, ToolCall};
use retinue_config::{Action, Config, Source, Tool};
use retinue_mesh::Store;
use retinue_proto::{
    Code, Failure,
    mesh::{CallResult, Ruling, ruling::Answer},
};
pub use site::Site;
use tokio::sync::Semaphore;

/// The most of a tool's output that is kept. It keeps an event within what gRPC clients accept.
const MAX_OUTPUT_BYTES: usize = 3_500_000;

/// Programs that run at once in one process; a wide step would otherwise start thousands.
const MAX_COMMANDS: usize = 256;

/// The connections that all the runs of a process share.
pub struct Tools {
    sources: HashMap<String, sources::Connection>,
    store: Store,
    commands: Semaphore,
}

impl Tools {
    /// Nothing is started or connected until it is first needed.
    pub fn new(config: &Config, store: Store) -> Self {
        let sources =
            config.sources.iter().map(|(name, source)| (name.clone(), sources::Connection::new(source.clone())));
        Self { sources: sources.collect(), store, commands: Semaphore::new(MAX_COMMANDS) }
    }

    /// Runs one call. Dropping the future stops it.
    pub async fn call(&self, call: &ToolCall, site: Site) -> CallResult {
        let site = site.of_call(Some(&call.id));
        let _place = if let Action::Command(_) = call.tool.action { self.commands.acquire().await.ok() } else { None };
        let output = async {
            match &call.tool.action {
                Action::Http(target) => http::call(target, call, &site).await,
                Action::Command(command) => command::run(command, call, &site).await,
                Action::Served(source, name) => {
                    self.source(&source.name)?.call(name, call, &site).await.map(within_limit)
                }
                Action::Remember(slot, scope) => memory::remember(&self.store, slot, *scope, call, &site).await,
                Action::Recall(slot, scope) => memory::search(&self.store, slot, *scope, call, &site).await,
                Action::Caller | Action::Delegate(_) => {
                    Err(Code::Internal.because("the agent loop runs this kind of tool"))
                }
            }
        };
        let output = tokio::time::timeout(call.tool.timeout, output).await.unwrap_or_else(|_| {
            Err(Code::ToolTimeout.because(format!("No result within {:?}.{}", call.tool.timeout, doubt(call))))
        });
        call.result(output)
    }

    /// Asks a question. No answer is an answer too, and the agent loop fails closed on it.
    pub async fn consult(&self, consult: &Consult, site: Site) -> Ruling {
        let site = site.of_call(consult.call_id.as_deref());
        let answer = async {
            match (&consult.question, &consult.function) {
                (Question::Recall(request), _) => {
                    Ok(Some(Answer::Text(memory::recall(&self.store, request.clone()).await?)))
                }
                (_, Some(function)) => self.source(&function.extension)?.consult(&function.name, consult, &site).await,
                (_, None) => Err(Code::Internal.because("a question for nobody")),
            }
        };
        consult.ruling(answer.await.unwrap_or_else(|failure| Some(Answer::Failure(failure.into()))))
    }

    /// Every tool of the sources.
    pub async fn discover(&self, sources: &[Arc<Source>]) -> Result<Vec<Arc<Tool>>, Failure> {
        let lists = sources.iter().map(|source| async { self.source(&source.name)?.tools().await });
        Ok(futures::future::try_join_all(lists).await?.concat())
    }

    fn source(&self, name: &str) -> Result<&sources::Connection, Failure> {
        self.sources.get(name).ok_or_else(|| Code::Internal.because(format!("`{name}` is not configured")))
    }
}

/// Warns the model off repeating a call that may have been carried out.
fn doubt(call: &ToolCall) -> &'static str {
    if call.tool.repeatable { "" } else { " The call may have taken effect." }
}

fn failed(cause: impl Into<String>) -> Failure {
    Code::ToolFailed.because(cause)
}

fn within_limit(mut text: String) -> String {
    let whole = text.len() <= MAX_OUTPUT_BYTES;
    text.truncate(text.floor_char_boundary(MAX_OUTPUT_BYTES));
    noting_cut(text, whole)
}

/// The call did succeed, so too much output is cut and not refused.
fn noting_cut(text: String, whole: bool) -> String {
    if whole { text } else { format!("{text}\n[Output cut at {MAX_OUTPUT_BYTES} bytes.]") }
}
