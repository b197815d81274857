//! The worker: it pulls sub-agent tasks while it has free slots, and keeps no state of its own.

use retinue_model::{DEFAULT_POOL, Queue};
use retinue_proto::mesh::{
    GetLoadRequest, GetLoadResponse,
    worker_service_server::{WorkerService, WorkerServiceServer},
};
use retinue_runner::{Resources, Runner};
use tonic::{Request, Response, Status};

/// One worker.
#[derive(Clone)]
pub struct Worker(Runner);

impl Worker {
    /// Works for the agents of `pools`, or with `None` for all.
    pub fn start(resources: Resources, pools: Option<&[String]>, slots: u32) -> Self {
        let mut queues = Vec::new();
        for agent in resources.config().agents.values() {
            queues.push(Queue::tasks(
                agent.pool.as_deref().unwrap_or(DEFAULT_POOL),
                &agent.name,
            ));
        }
        queues.push(Queue::registered_tasks(DEFAULT_POOL));
        if let Some(pools) = pools {
            queues.retain(|queue| pools.iter().any(|pool| queue.pool() == Some(pool)));
        }
        Self(Runner::start(resources, queues, slots).observed_as("worker"))
    }

    /// Whether it is attached to the store and taking work.
    pub fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    /// What drives its tasks.
    pub fn runner(&self) -> &Runner {
        &self.0
    }

    /// Its gRPC service.
    pub fn into_service(self) -> WorkerServiceServer<Self> {
        WorkerServiceServer::new(self)
    }

    /// Stops claiming, lets the calls under way finish, and hands every task back.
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
        let queues = self.0.queues().iter().cloned().map(String::from).collect();
        Ok(GetLoadResponse {
            slots: self.0.slots(),
            busy: self.0.busy(),
            queues,
        }
        .into())
    }
}
