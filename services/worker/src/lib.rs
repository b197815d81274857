//! The worker: it pulls sub-agent tasks while it has free slots, and keeps no state of its own.

use retinue_proto::{
    mesh::{
        GetLoadRequest, GetLoadResponse,
        worker_service_server::{WorkerService, WorkerServiceServer},
    },
    queue,
};
use retinue_runner::{Runner, Setting};
use tonic::{Request, Response, Status};

#[derive(Clone)]
pub struct Worker(Runner);

impl Worker {
    /// Works for the agents of `pools`, or with `None` for all.
    pub fn start(setting: Setting, pools: Option<&[String]>, slots: u32) -> Self {
        let agents = setting.config().agents.values().map(|agent| {
            (
                agent.pool.as_deref().unwrap_or(queue::DEFAULT_POOL),
                agent.name.as_str(),
            )
        });
        let ours = agents
            .chain([(queue::DEFAULT_POOL, queue::REGISTERED)])
            .filter(|(pool, _)| pools.is_none_or(|pools| pools.iter().any(|ours| ours == pool)));
        let queues: Vec<_> = ours.map(|(pool, agent)| queue::task(pool, agent)).collect();
        Self(Runner::start(setting, queues, slots).observed_as("worker"))
    }

    pub fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    pub fn into_service(self) -> WorkerServiceServer<Self> {
        WorkerServiceServer::new(self)
    }

    /// Stops claiming, lets the tools under way finish, and hands every task back.
    pub async fn drain(&self) {
        self.0.drain().await;
    }
}

#[tonic::async_trait]
impl WorkerService for Worker {
    async fn get_load(
        &self,
        _: Request<GetLoadRequest>,
    ) -> Result<Response<GetLoadResponse>, Status> {
        Ok(GetLoadResponse {
            slots: self.0.slots(),
            busy: self.0.busy(),
            queues: self.0.queues().to_vec(),
        }
        .into())
    }
}
