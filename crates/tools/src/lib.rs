//! Calls that leave the process on an agent's behalf: tools, extensions, MCP servers and remote
//! agents.

mod call_context;
mod command;
mod conditions;
mod extension;
mod fault;
mod given;
mod http;
mod listing;
mod mcp;
mod memory;
mod output;
mod process;
mod reading;
pub mod remote;
mod secrets;
mod skills;
mod text_files;
mod workspace;

use std::{collections::HashMap, sync::Arc};

pub use call_context::CallContext;
use command::Program;
use extension::Extension;
use fault::{Absence, Fault};
use given::Given;
use output::within_limit;
use retinue_agent::{
    CallError, Consult, ConsultRequest, Discovery, ToolCall, ToolOutput, WorkspaceAccess,
};
use retinue_config::{Action, Config, PATIENCE, Tool, Transport};
use retinue_mesh::{Files, Permit, Store, spawn_core};
use retinue_model::{Answer, Code, Dependency, Failure, WaitKind};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use workspace::Workspace;

/// The most of a tool's output that is kept. It keeps an event within what gRPC clients accept.
const MAX_OUTPUT_BYTES: usize = 3_500_000;

/// The connections that all the runs of a process share.
pub struct Tools {
    extensions: HashMap<String, Arc<Extension>>,
    servers: HashMap<String, Arc<mcp::Server>>,
    memory: memory::Memory,
    files: Files,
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
    pub fn new(config: &Config, store: Store, files: Files, max_commands: usize) -> Self {
        spawn_core(
            "the removal of abandoned workspaces",
            workspace::keep_removing_abandoned(),
        );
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
            files,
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
        let output = self.output(call, &reservation.0, context).await;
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

    /// Each kind is a future of its own, so that none takes the memory of the largest.
    async fn output(
        &self,
        call: &ToolCall,
        reserved: &Reserved,
        context: &CallContext,
    ) -> Result<ToolOutput, Fault> {
        let files = &self.files;
        let given = match (&call.tool.action, reserved) {
            // Only it knows when its time runs.
            (Action::Served(source, name), Reserved::Mcp(server)) => {
                return server.call(&source.name, name, call, context, files).await;
            }
            (Action::Workspace(action), _) => {
                return Ok(Box::pin(Workspace { files, context }.call(*action, call)).await?);
            }
            (Action::Command(command), Reserved::Command { .. }) => {
                let program = Program {
                    command,
                    stdin: &call.arguments,
                };
                return Ok(Box::pin(self.run(program, call, context)).await?);
            }
            (Action::RunSkillScript(skills), Reserved::Command { .. }) => {
                let (command, stdin) = skills::script(skills, call)?;
                let program = Program {
                    command: &command,
                    stdin: &stdin,
                };
                return Ok(Box::pin(self.run(program, call, context)).await?);
            }
            (Action::ReadSkillFile(skills), _) => skills::read(skills, call).await?,
            _ => {
                let permit = context.lease.permit().await;
                let sent =
                    tokio::time::timeout(call.tool.timeout, self.send(call, context, permit));
                sent.await.map_err(|_| timed_out(call))??
            }
        };
        Ok(ToolOutput::Result(given.store(files, &context.run).await?))
    }

    async fn run(
        &self,
        program: Program<'_>,
        call: &ToolCall,
        context: &CallContext,
    ) -> Result<ToolOutput, Failure> {
        let files = &self.files;
        if call.workspace != WorkspaceAccess::None {
            return Workspace { files, context }.run(program, call).await;
        }
        let given = program.run(None, call, context).await?;
        given
            .store(files, &context.run)
            .await
            .map(ToolOutput::Result)
    }

    async fn send(
        &self,
        call: &ToolCall,
        context: &CallContext,
        permit: Permit,
    ) -> Result<Given, Fault> {
        match &call.tool.action {
            Action::Http(target) => http::call(target, call, context, permit).await,
            Action::Served(source, name) => {
                find(&self.extensions, &source.name)?
                    .call_tool(name, call, context)
                    .await
            }
            Action::Remember(slot, scope) => Ok(self
                .memory
                .remember(slot, *scope, call, context, permit)
                .await?
                .into()),
            Action::Recall(slot, scope) => Ok(self
                .memory
                .search(slot, *scope, call, context, permit)
                .await?
                .into()),
            _ => Err(Code::Internal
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
            ConsultRequest::Keep(path, keepsake) => {
                let files = &self.files;
                Box::pin(Workspace { files, context }.keep(path, keepsake)).await?;
                return Ok(Answer::Proceed);
            }
            ConsultRequest::ReadText(file) => {
                let text = Box::pin(text_files::read(&self.files, &context.run, file)).await?;
                return Ok(Answer::Text(text));
            }
            ConsultRequest::StoreCopy(file, text) => {
                let store = text_files::store_copy(&self.files, &context.run, file, text);
                return Ok(Answer::File(Box::new(Box::pin(store).await?)));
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
    if call.is_repeatable() {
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

/// Does work on a thread that may block.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|error| Code::Internal.because(error.to_string()))?
}
