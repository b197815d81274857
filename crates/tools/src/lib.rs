//! Calls that leave the process on an agent's behalf: tools, extensions, MCP servers and remote
//! agents.

mod call_context;
mod command;
mod conditions;
mod extension;
mod fault;
mod http;
mod listing;
mod mcp;
mod memory;
mod output;
mod process;
pub mod remote;
mod secrets;

use std::{collections::HashMap, sync::Arc};

pub use call_context::CallContext;
use extension::Extension;
use fault::{Absence, Fault};
use output::within_limit;
use retinue_agent::{CallError, Consult, ConsultRequest, Discovery, ToolCall, ToolOutput};
use retinue_config::{Action, Config, PATIENCE, Tool, Transport};
use retinue_mesh::{Permit, Store};
use retinue_model::{Answer, Code, Dependency, Failure, WaitKind};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The most of a tool's output that is kept. It keeps an event within what gRPC clients accept.
const MAX_OUTPUT_BYTES: usize = 3_500_000;

/// The connections that all the runs of a process share.
pub struct Tools {
    extensions: HashMap<String, Arc<Extension>>,
    servers: HashMap<String, Arc<mcp::Server>>,
    memory: memory::Memory,
    commands: Arc<Semaphore>,
    conditions: conditions::Evaluator,
}

/// What a call has waited for. Dropping it makes room for another.
pub struct Reservation(Reserved);

impl Reservation {
    /// For a call that had nothing to wait for.
    pub const NONE: Self = Self(Reserved::Nothing);
}

enum Reserved {
    Nothing,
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
                    extensions.insert(name.clone(), Arc::new(Extension::new(source.clone())));
                }
                Transport::Mcp(settings) => {
                    servers.insert(
                        name.clone(),
                        Arc::new(mcp::Server::new(
                            source.clone(),
                            settings.clone(),
                            store.clone(),
                        )),
                    );
                }
            }
        }
        Self {
            extensions,
            servers,
            memory: memory::Memory::new(store),
            commands: Arc::new(Semaphore::new(max_commands)),
            conditions: conditions::Evaluator::new(),
        }
    }

    /// Waits for what a call needs before it can be sent.
    pub async fn reserve(
        &self,
        call: &ToolCall,
        context: &CallContext,
    ) -> Result<Reservation, CallError> {
        let reserved = match &call.tool.action {
            Action::Served(source, _) => {
                let reserved = find(&self.servers, &source.name)?
                    .reserve(call, context)
                    .await;
                Reserved::Mcp(
                    reserved
                        .map_err(|fault| fault.awaiting(call.dependency(), call.tool.patience))?,
                )
            }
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
        reservation: Reservation,
        context: &CallContext,
    ) -> Result<ToolOutput, CallError> {
        let permit = context.lease.permit().await;
        let output = match (&call.tool.action, &reservation.0) {
            // Only it knows when its time runs.
            (Action::Served(source, name), Reserved::Mcp(server)) => {
                server.call(&source.name, name, call, context, permit).await
            }
            (_, reserved) => {
                let output = self.output(call, reserved, context, permit);
                match tokio::time::timeout(call.tool.timeout, output).await {
                    Ok(output) => output.map(ToolOutput::from),
                    Err(_) => Err(timed_out(call).into()),
                }
            }
        };
        let fault = match output {
            Ok(output) => return Ok(output),
            Err(fault) => fault,
        };
        // A call that ran out of time may simply be too much for its tool.
        let is_failing = matches!(fault.absence, Some(Absence::Failing(_) | Absence::Busy(..)));
        if fault.was_never_sent() || (is_failing && call.tool.repeatable) {
            return Err(fault.awaiting(call.dependency(), call.tool.patience));
        }
        Err(fault.error.into())
    }

    async fn output(
        &self,
        call: &ToolCall,
        reserved: &Reserved,
        context: &CallContext,
        permit: Permit,
    ) -> Result<String, Fault> {
        match (&call.tool.action, reserved) {
            (Action::Http(target), _) => http::call(target, call, context, permit).await,
            (Action::Command(command), Reserved::Command { .. }) => {
                Ok(command::run(command, call, context, permit).await?)
            }
            (Action::Served(source, name), _) => {
                let extension = find(&self.extensions, &source.name)?;
                Ok(within_limit(
                    extension.call_tool(name, call, context).await?,
                ))
            }
            (Action::Remember(slot, scope), _) => {
                self.memory
                    .remember(slot, *scope, call, context, permit)
                    .await
            }
            (Action::Recall(slot, scope), _) => {
                self.memory
                    .search(slot, *scope, call, context, permit)
                    .await
            }
            (Action::Command(_) | Action::Caller | Action::Delegate(_), _) => Err(Code::Internal
                .because("this call cannot be made from here")
                .into()),
        }
    }

    /// Asks a question.
    pub async fn consult(
        &self,
        consult: &Consult,
        context: &CallContext,
    ) -> Result<Answer, CallError> {
        let (answer, patience) = match &consult.request {
            ConsultRequest::Recall(slot, limit) => {
                let permit = context.lease.permit().await;
                (
                    self.memory
                        .newest(slot, *limit, permit)
                        .await
                        .map(Answer::Text),
                    PATIENCE,
                )
            }
            ConsultRequest::Evaluate(expression, variables) => {
                let value = self
                    .conditions
                    .evaluate(expression.clone(), variables.clone(), &context.run.caller)
                    .await;
                return Ok(value.map_or(Answer::Proceed, |value| Answer::Text(value.to_string())));
            }
            ConsultRequest::Extension(function, request) => {
                let extension = find(&self.extensions, &function.extension)?;
                (
                    extension
                        .consult(&function.name, &consult.key, request, context)
                        .await,
                    extension.patience(),
                )
            }
        };
        answer.map_err(|fault| match consult.request.dependency() {
            Some(dependency) => fault.awaiting(dependency, patience),
            None => fault.error.into(),
        })
    }

    /// Every tool of the sources.
    pub async fn discover(
        &self,
        discovery: &Discovery,
        context: &CallContext,
    ) -> Result<Vec<Arc<Tool>>, CallError> {
        let lists = discovery.sources.iter().map(|source| async {
            let listing = match source.transport {
                Transport::Extension(..) => {
                    find(&self.extensions, &source.name)?.tools(context).await
                }
                Transport::Mcp(_) => {
                    find(&self.servers, &source.name)?
                        .tools(context, discovery.sandboxed)
                        .await
                }
            };
            match listing {
                Err(_) if source.is_optional() => Ok(Vec::new()),
                listing => listing.map_err(|fault| {
                    let list = Dependency::new(WaitKind::ToolList, source.name.as_str());
                    fault.awaiting(list, source.patience())
                }),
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

fn timed_out(call: &ToolCall) -> Failure {
    let limit = call.tool.timeout;
    Code::ToolTimeout.because(format!("No result within {limit:?}.{}", doubt(call)))
}

fn failed(cause: impl Into<String>) -> Failure {
    Code::ToolFailed.because(cause)
}
