//! The orchestrator: it starts and cancels runs, drives each lead and its handoffs, and exports
//! traces.

mod export;
mod launch;
mod registry;
mod spans;

use std::{collections::HashSet, sync::Arc};

use retinue_mesh::{Store, call, core};
use retinue_model::Queue;
use retinue_proto::mesh::{
    orchestrator_service_server::{OrchestratorService, OrchestratorServiceServer},
    *,
};
use retinue_runner::{Resources, Runner};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{Request, Response, Status};

type Answer<T> = Result<Response<T>, Status>;

/// One replica of the orchestrator.
#[derive(Clone)]
pub struct Orchestrator(Arc<Shared>);

struct Shared {
    resources: Resources,
    store: Store,
    runner: Runner,
    /// The configured agents that are entries.
    entries: HashSet<String>,
    sampling: launch::Sampling,
    exports: TaskTracker,
    closing: CancellationToken,
}

impl Orchestrator {
    /// Starts pulling leads, and exporting traces if there is a collector.
    pub fn start(resources: Resources, store: Store, slots: u32) -> Self {
        let exports = TaskTracker::new();
        let closing = CancellationToken::new();
        if let Some(tracing) = resources.tracing.clone() {
            let export = export::run(store.clone(), tracing, closing.clone());
            exports.spawn(core("the exporter of traces", export));
        }
        exports.close();

        let config = resources.config();
        let mut queues: Vec<_> = config
            .agents
            .keys()
            .map(|agent| Queue::leads(agent))
            .collect();
        queues.push(Queue::registered_leads());
        Self(Arc::new(Shared {
            runner: Runner::start(resources.clone(), queues, slots).observed_as("orchestrator"),
            entries: config.entries().into_iter().map(str::to_owned).collect(),
            resources,
            store,
            sampling: launch::Sampling::from_env(),
            exports,
            closing,
        }))
    }

    /// What drives its leads.
    pub fn runner(&self) -> &Runner {
        &self.0.runner
    }

    /// Its gRPC service.
    pub fn into_service(self) -> OrchestratorServiceServer<Self> {
        OrchestratorServiceServer::new(self).max_decoding_message_size(usize::MAX)
    }

    /// Whether it is attached to the store and taking work.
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
            run: call(self.0.store.client().stop_run(StopRunRequest {
                tenant,
                run_id,
                owner,
            }))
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
