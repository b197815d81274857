//! What effects act on: providers, tools, extensions and remote agents.

use std::sync::Arc;

use retinue_agent::{
    CallError, Completion, Consult, Discovery, ModelFailure, Prompt, RemoteCall, RemoteReply,
    ToolCall, ToolOutput,
};
use retinue_config::{Config, Tool};
use retinue_mesh::{Files, Store};
use retinue_model::Answer;
use retinue_models::{Caller, Listener, Models};
use retinue_tools::{CallContext, Reservation, Tools, remote};

/// One method for each kind of [`retinue_agent::Effect`]. Each must take a permit from the
/// context's lease before it sends anything, and dropping its future must stop it.
#[tonic::async_trait]
pub trait World: Send + Sync {
    /// Asks the agent's model, with its retries and fallbacks.
    async fn ask_model(
        &self,
        prompt: &Prompt,
        context: &CallContext,
        listener: &dyn Listener,
    ) -> Result<Completion, CallError<ModelFailure>>;

    /// Waits for what a call needs before it can be sent.
    async fn reserve(
        &self,
        call: &ToolCall,
        context: &CallContext,
    ) -> Result<Reservation, CallError>;

    /// Calls a tool.
    async fn call_tool(
        &self,
        call: &ToolCall,
        reservation: Reservation,
        context: &CallContext,
    ) -> Result<ToolOutput, CallError>;

    /// Sends one request to a remote agent.
    async fn call_remote(&self, call: &RemoteCall, context: &CallContext) -> RemoteReply;

    /// Asks an extension or the memory.
    async fn consult(&self, consult: &Consult, context: &CallContext) -> Result<Answer, CallError>;

    /// The process is about to end.
    async fn leave(&self) {}

    /// Asks sources which tools they have.
    async fn discover(
        &self,
        discovery: &Discovery,
        context: &CallContext,
    ) -> Result<Vec<Arc<Tool>>, CallError>;
}

pub(crate) struct RealWorld {
    models: Models,
    tools: Tools,
    files: Files,
}

impl RealWorld {
    pub fn new(config: &Config, store: Store, max_commands: usize) -> Self {
        let files = Files::new(store.clone());
        let models = Models::new(config, files.clone());
        models.share_limits(store.clone());
        Self {
            models,
            tools: Tools::new(config, store, files.clone(), max_commands),
            files,
        }
    }
}

#[tonic::async_trait]
impl World for RealWorld {
    async fn leave(&self) {
        self.models.give_up_shares().await;
    }

    async fn ask_model(
        &self,
        prompt: &Prompt,
        context: &CallContext,
        listener: &dyn Listener,
    ) -> Result<Completion, CallError<ModelFailure>> {
        let caller = Caller {
            run: &context.run,
            lease: &context.lease,
            listener,
        };
        self.models.complete(prompt, &caller).await
    }

    async fn reserve(
        &self,
        call: &ToolCall,
        context: &CallContext,
    ) -> Result<Reservation, CallError> {
        self.tools.reserve(call, context).await
    }

    async fn call_tool(
        &self,
        call: &ToolCall,
        reservation: Reservation,
        context: &CallContext,
    ) -> Result<ToolOutput, CallError> {
        self.tools.call(call, reservation, context).await
    }

    async fn call_remote(&self, call: &RemoteCall, context: &CallContext) -> RemoteReply {
        remote::call(call, context, &self.files).await
    }

    async fn consult(&self, consult: &Consult, context: &CallContext) -> Result<Answer, CallError> {
        self.tools.consult(consult, context).await
    }

    async fn discover(
        &self,
        discovery: &Discovery,
        context: &CallContext,
    ) -> Result<Vec<Arc<Tool>>, CallError> {
        self.tools.discover(discovery, context).await
    }
}
