//! What a runner needs of the store.

use futures::{StreamExt, future::BoxFuture, stream::BoxStream};
use retinue_mesh::{Store, call, history::Log};
use retinue_model::{Claim, ClaimNews, Failure, ProcessId, wire};
use retinue_proto::mesh::{AttachRequest, AttachResponse, RenewLeasesRequest};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

/// What a runner sends on its stream. They are boxed so that an empty channel takes little memory.
pub type Requests = mpsc::Receiver<Box<AttachRequest>>;

/// The replicas of the store, as a runner sees them.
#[tonic::async_trait]
pub trait StoreLink: Log + Send {
    /// Opens a stream to a replica, after passing over `skip` in the order that `process` prefers.
    async fn attach(
        &self,
        process: ProcessId,
        skip: usize,
        requests: Requests,
    ) -> Result<Attachment, Failure>;

    /// Extends leases, and returns the claims that are over. It does not use the stream, so it
    /// never queues behind commits.
    async fn renew(&self, claims: Vec<Claim>, lease_ms: u32) -> Result<Vec<ClaimNews>, Failure>;
}

/// An open stream to one replica.
pub struct Attachment {
    /// Replies, assignments and news. It ends when the connection does.
    pub responses: BoxStream<'static, AttachResponse>,
    /// Returns once a new replica should have this stream.
    pub displaced: BoxFuture<'static, ()>,
}

#[tonic::async_trait]
impl StoreLink for Store {
    async fn attach(
        &self,
        process: ProcessId,
        skip: usize,
        requests: Requests,
    ) -> Result<Attachment, Failure> {
        let (address, mut replica) = self.preferred(process.0, skip)?;
        let requests = ReceiverStream::new(requests).map(unbox);
        let responses = replica.attach(requests).await?.into_inner();
        let store = self.clone();
        Ok(Attachment {
            responses: tokio_stream::StreamExt::map_while(responses, Result::ok).boxed(),
            displaced: Box::pin(
                async move { store.until_not_preferred(process.0, &address).await },
            ),
        })
    }

    async fn renew(&self, claims: Vec<Claim>, lease_ms: u32) -> Result<Vec<ClaimNews>, Failure> {
        let request = RenewLeasesRequest {
            claims: wire::all(claims),
            lease_ms,
        };
        let ended = call(self.client().renew_leases(request)).await?.ended;
        Ok(wire::each(ended)?)
    }
}

#[expect(clippy::boxed_local, reason = "the channel holds boxes")]
fn unbox(request: Box<AttachRequest>) -> AttachRequest {
    *request
}
