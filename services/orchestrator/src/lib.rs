//! The orchestrator: it starts and cancels runs, drives each lead and its handoffs, and exports
//! finished traces.

mod export;
mod launch;
mod registry;
mod spans;

use std::{collections::HashSet, sync::Arc};

use retinue_mesh::{core, rpc};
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
    /// The configured agents that are entries.
    entries: HashSet<String>,
    sampling: launch::Sampling,
    exports: TaskTracker,
    closing: CancellationToken,
}

impl Orchestrator {
    pub fn start(setting: Setting, slots: u32) -> Self {
        let (exports, closing) = (TaskTracker::new(), CancellationToken::new());
        if let Some(tracing) = setting.tracing.clone() {
            exports.spawn(core(
                "the exporter of traces",
                export::run(setting.store.clone(), tracing, closing.clone()),
            ));
        }
        exports.close();
        let leads = setting
            .config()
            .agents
            .keys()
            .map(String::as_str)
            .chain([queue::REGISTERED])
            .map(queue::lead);
        let runner = Runner::start(setting.clone(), leads, slots).observed_as("orchestrator");
        let entries = setting
            .config()
            .entries()
            .into_iter()
            .map(str::to_owned)
            .collect();
        Self(Arc::new(Shared {
            setting,
            runner,
            entries,
            sampling: launch::Sampling::from_env(),
            exports,
            closing,
        }))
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
        Ok(LaunchResponse {
            run: Some(self.0.runner.start_run(run).await?),
        }
        .into())
    }

    async fn abort(&self, request: Request<AbortRequest>) -> Answer<AbortResponse> {
        let AbortRequest {
            tenant,
            run_id,
            owner,
        } = request.into_inner();
        Ok(AbortResponse {
            run: rpc!(
                self.0.setting.store,
                stop_run,
                StopRunRequest {
                    tenant,
                    run_id,
                    owner
                }
            )
            .await?
            .run,
        }
        .into())
    }

    async fn describe_agents(
        &self,
        request: Request<DescribeAgentsRequest>,
    ) -> Answer<DescribeAgentsResponse> {
        let DescribeAgentsRequest {
            tenant,
            rights,
            only_reachable,
        } = request.into_inner();
        let registry = self.0.registry(&tenant).await?;
        let rights = rights.unwrap_or_default();
        let agents = if only_reachable {
            registry.describe_reachable(&rights)
        } else {
            registry.describe_all(&rights)
        };
        Ok(DescribeAgentsResponse { agents }.into())
    }

    async fn register_agent(
        &self,
        request: Request<RegisterAgentRequest>,
    ) -> Answer<RegisterAgentResponse> {
        let RegisterAgentRequest {
            tenant,
            name,
            definition_json,
        } = request.into_inner();
        Ok(RegisterAgentResponse {
            agent: self
                .0
                .register(&tenant, &name, definition_json.as_deref())
                .await?,
        }
        .into())
    }
}
