//! The orchestrator: it starts and cancels runs, drives each lead and its handoffs, and exports finished traces.

mod export;
mod launch;
mod registry;
mod spans;

use std::sync::Arc;

use retinue_mesh::rpc;
use retinue_proto::{
    mesh::{
        orchestrator_service_server::{OrchestratorService, OrchestratorServiceServer},
        *,
    },
    queue,
};
use retinue_runner::{Runner, Setting};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{Request, Response, Status};

type Answer<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub struct Orchestrator(Arc<Shared>);

struct Shared {
    setting: Setting,
    runner: Runner,
    sampling: launch::Sampling,
    exports: TaskTracker,
    closing: CancellationToken,
}

impl Orchestrator {
    pub fn start(setting: Setting, slots: u32) -> Self {
        let (exports, closing) = (TaskTracker::new(), CancellationToken::new());
        if let Some(tracing) = setting.tracing.clone() {
            exports.spawn(export::run(setting.store.clone(), tracing, closing.clone()));
        }
        exports.close();
        let leads = setting.config().agents.keys().map(String::as_str).chain([queue::REGISTERED]).map(queue::lead);
        let runner = Runner::start(setting.clone(), leads, slots).observed_as("orchestrator");
        Self(Arc::new(Shared { setting, runner, sampling: launch::Sampling::from_env(), exports, closing }))
    }

    pub fn into_service(self) -> OrchestratorServiceServer<Self> {
        OrchestratorServiceServer::new(self).max_decoding_message_size(usize::MAX)
    }

    pub fn is_ready(&self) -> bool {
        self.0.runner.is_ready()
    }

    /// Hands every lead back, then exports the traces that are ready.
    pub async fn drain(&self) {
        self.0.runner.drain().await;
        self.0.closing.cancel();
        self.0.exports.wait().await;
    }
}

#[tonic::async_trait]
impl OrchestratorService for Orchestrator {
    async fn launch(&self, request: Request<LaunchRequest>) -> Answer<LaunchResponse> {
        let run = self.0.prepare(request.into_inner()).await?;
        Ok(LaunchResponse { run: Some(self.0.runner.start_run(run).await?) }.into())
    }

    async fn abort(&self, request: Request<AbortRequest>) -> Answer<AbortResponse> {
        let AbortRequest { tenant, run_id } = request.into_inner();
        Ok(AbortResponse { run: rpc!(self.0.setting.store, stop_run, StopRunRequest { tenant, run_id }).await?.run }
            .into())
    }

    async fn describe_agents(&self, request: Request<DescribeAgentsRequest>) -> Answer<DescribeAgentsResponse> {
        Ok(DescribeAgentsResponse { agents: self.0.registry(&request.get_ref().tenant).await?.describe_all() }.into())
    }

    async fn register_agent(&self, request: Request<RegisterAgentRequest>) -> Answer<RegisterAgentResponse> {
        let RegisterAgentRequest { tenant, name, definition_json } = request.into_inner();
        let changed = self.0.registry(&tenant).await?.change(&name, definition_json.as_deref())?;
        let agent = RegisteredAgent { name, definition_json: definition_json.unwrap_or_default() };
        let described = changed.describe(&agent.name);
        rpc!(self.0.setting.store, save_agent, SaveAgentRequest { tenant, agent: Some(agent) }).await?;
        Ok(RegisterAgentResponse { agent: described }.into())
    }
}
