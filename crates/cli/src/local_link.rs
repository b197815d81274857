//! The way from a runner to the store in its own process.

use futures::StreamExt;
use retinue_mesh::history::Log;
use retinue_model::{Claim, ClaimNews, Failure, LogRange, ProcessId, Record};
use retinue_runner::{Attachment, Requests, StoreLink};
use tokio_stream::wrappers::ReceiverStream;

/// Hands over the messages of the runner's stream as they are, which spares encoding every commit.
/// The rarer calls take the usual channel.
pub struct LocalLink {
    pub store: retinue_store::Store,
    pub channel: retinue_mesh::Store,
}

#[tonic::async_trait]
impl StoreLink for LocalLink {
    async fn attach(
        &self,
        _: ProcessId,
        _: usize,
        requests: Requests,
    ) -> Result<Attachment, Failure> {
        let requests = ReceiverStream::new(requests);
        Ok(Attachment {
            responses: self.store.attach_runner(requests.map(|request| *request)),
            displaced: Box::pin(std::future::pending()),
        })
    }

    async fn renew(&self, claims: Vec<Claim>, lease_ms: u32) -> Result<Vec<ClaimNews>, Failure> {
        self.channel.renew(claims, lease_ms).await
    }
}

#[tonic::async_trait]
impl Log for LocalLink {
    async fn read_page(&self, range: &LogRange, skip: u32) -> Result<Vec<Record>, Failure> {
        self.channel.read_page(range, skip).await
    }
}
