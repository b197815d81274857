//! Calls that leave the process on an agent's behalf: tools, extensions, MCP servers and remote
//! agents.

mod command;
mod conditions;
mod extension;
mod http;
mod listing;
mod mcp;
mod memory;
mod process;
pub mod remote;
mod secrets;
mod site;

use std::{collections::HashMap, sync::Arc};

use extension::Extension;
use retinue_agent::{Consult, Question, ToolCall};
use retinue_config::{Action, Config, Source, Tool, Transport};
use retinue_mesh::Store;
use retinue_proto::{
    Code, Failure,
    mesh::{CallResult, Ruling, ruling::Answer},
};
pub use site::Site;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The most of a tool's output that is kept. It keeps an event within what gRPC clients accept.
const MAX_OUTPUT_BYTES: usize = 3_500_000;

/// The connections that all the runs of a process share.
pub struct Tools {
    extensions: HashMap<String, Extension>,
    servers: HashMap<String, mcp::Server>,
    store: Store,
    commands: Arc<Semaphore>,
    conditions: conditions::Evaluator,
}

/// What a call has waited for. Dropping it makes room for another.
pub struct Reservation(Reserved);

enum Reserved {
    Command { _place: OwnedSemaphorePermit },
    Mcp(mcp::Reservation),
}

impl Tools {
    /// Nothing is started or connected until it is first needed. At most `max_commands` programs
    /// run at once.
    pub fn new(config: &Config, store: Store, max_commands: usize) -> Self {
        let mut extensions = HashMap::new();
        let mut servers = HashMap::new();
        for (name, source) in &config.sources {
            match &source.transport {
                Transport::Extension(..) => {
                    extensions.insert(name.clone(), Extension::new(source.clone()));
                }
                Transport::Mcp(settings) => {
                    servers.insert(
                        name.clone(),
                        mcp::Server::new(source.clone(), settings.clone()),
                    );
                }
            }
        }
        Self {
            extensions,
            servers,
            store,
            commands: Arc::new(Semaphore::new(max_commands)),
            conditions: conditions::Evaluator::new(),
        }
    }

    /// Waits for what a call needs before it can be sent.
    pub async fn reserve(&self, call: &ToolCall, site: &Site) -> Result<Reservation, Failure> {
        let reserved = match &call.tool.action {
            Action::Served(source, _) => Reserved::Mcp(
                find(&self.servers, &source.name)?
                    .reserve(call, site)
                    .await?,
            ),
            _ => {
                let place = self.commands.clone().acquire_owned().await;
                Reserved::Command {
                    _place: place.map_err(|error| Code::Internal.because(error.to_string()))?,
                }
            }
        };
        Ok(Reservation(reserved))
    }

    /// Runs one call. Dropping the future stops it.
    pub async fn call(
        &self,
        call: &ToolCall,
        reservation: Option<Reservation>,
        site: Site,
    ) -> CallResult {
        let site = site.of_call(Some(&call.id));
        let permit = site.lease.permit().await;
        let output = async {
            match (
                &call.tool.action,
                reservation.as_ref().map(|reservation| &reservation.0),
            ) {
                (Action::Http(target), _) => http::call(target, call, &site, permit).await,
                (Action::Command(command), Some(Reserved::Command { .. })) => {
                    command::run(command, call, &site, permit).await
                }
                (Action::Served(source, name), Some(Reserved::Mcp(server))) => server
                    .call(&source.name, name, call, &site, permit)
                    .await
                    .map(within_limit),
                (Action::Served(source, name), _) => find(&self.extensions, &source.name)?
                    .call_tool(name, call, &site)
                    .await
                    .map(within_limit),
                (Action::Remember(slot, scope), _) => {
                    memory::remember(&self.store, slot, *scope, call, &site, permit).await
                }
                (Action::Recall(slot, scope), _) => {
                    memory::search(&self.store, slot, *scope, call, &site).await
                }
                (Action::Command(_) | Action::Caller | Action::Delegate(_), _) => {
                    Err(Code::Internal.because("this call cannot be made from here"))
                }
            }
        };
        let output = tokio::time::timeout(call.tool.timeout, output)
            .await
            .unwrap_or_else(|_| {
                Err(Code::ToolTimeout.because(format!(
                    "No result within {:?}.{}",
                    call.tool.timeout,
                    doubt(call)
                )))
            });
        call.result(output)
    }

    /// Asks a question. A failure to get an answer is stored as the ruling, and the agent loop
    /// fails closed on it.
    pub async fn consult(&self, consult: &Consult, site: Site) -> Ruling {
        let site = site.of_call(consult.call_id.as_deref());
        let answer = async {
            match (&consult.question, &consult.function) {
                (Question::Recall(request), _) => Ok(Some(Answer::Text(
                    memory::recall(&self.store, request.clone()).await?,
                ))),
                (Question::Evaluate(expression, variables), _) => {
                    let value = self
                        .conditions
                        .evaluate(expression.clone(), variables.clone(), &site.run)
                        .await;
                    Ok(value.map(|value| Answer::Text(value.to_string())))
                }
                (_, Some(function)) => {
                    find(&self.extensions, &function.extension)?
                        .consult(&function.name, consult, &site)
                        .await
                }
                (_, None) => Err(Code::Internal.because("a question for nobody")),
            }
        };
        consult.ruling(
            answer
                .await
                .unwrap_or_else(|failure| Some(Answer::Failure(failure.into()))),
        )
    }

    /// Every tool of the sources. `sandboxed` says that a server which is started for this must be
    /// in a sandbox.
    pub async fn discover(
        &self,
        sources: &[Arc<Source>],
        sandboxed: bool,
        site: &Site,
    ) -> Result<Vec<Arc<Tool>>, Failure> {
        let lists = sources.iter().map(|source| async {
            match source.transport {
                Transport::Extension(..) => find(&self.extensions, &source.name)?.tools(site).await,
                Transport::Mcp(_) => {
                    find(&self.servers, &source.name)?
                        .tools(site, sandboxed)
                        .await
                }
            }
        });
        Ok(futures::future::try_join_all(lists).await?.concat())
    }
}

fn find<'a, T>(sources: &'a HashMap<String, T>, name: &str) -> Result<&'a T, Failure> {
    sources
        .get(name)
        .ok_or_else(|| Code::Internal.because(format!("`{name}` is not configured")))
}

/// Warns the model off repeating a call that may have been carried out.
fn doubt(call: &ToolCall) -> &'static str {
    if call.tool.repeatable {
        ""
    } else {
        " The call may have taken effect."
    }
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
    if whole {
        text
    } else {
        format!("{text}\n[Output cut at {MAX_OUTPUT_BYTES} bytes.]")
    }
}
