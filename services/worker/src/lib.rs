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
    pub fn start(setting: Setting, slots: u32) -> Self {
        Self(Runner::start(setting, queue::task, slots))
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
    async fn get_load(&self, _: Request<GetLoadRequest>) -> Result<Response<GetLoadResponse>, Status> {
        Ok(GetLoadResponse { slots: self.0.slots(), busy: self.0.busy(), queues: self.0.queues().to_vec() }.into())
    }
}
