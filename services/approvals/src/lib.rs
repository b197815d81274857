//! The approvals service: the inbox, who may decide what, and webhooks. It never runs a tool.

mod inbox;
mod review;
mod signing;
mod webhooks;

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use retinue_config::Config;
use retinue_mesh::{Feed, Store, call, spawn_core};
use retinue_proto::mesh::{
    review_service_server::{ReviewService, ReviewServiceServer},
    *,
};
pub use signing::check_secrets;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

type Answer<T> = Result<Response<T>, Status>;

/// One replica of the approvals service.
#[derive(Clone)]
pub struct Approvals {
    store: Store,
    feed: Feed,
    closing: CancellationToken,
}

impl Approvals {
    /// Also starts sending the configured webhooks, until `closing`.
    pub fn start(config: &Config, store: Store, closing: CancellationToken) -> Self {
        spawn_core(
            "the sender of webhooks",
            webhooks::run(
                config.webhooks.clone().into_iter().collect(),
                store.clone(),
                closing.clone(),
            ),
        );
        Self::without_webhooks(store, closing)
    }

    /// For a command that only reads.
    pub fn without_webhooks(store: Store, closing: CancellationToken) -> Self {
        Self {
            feed: Feed::new(&store),
            store,
            closing,
        }
    }

    /// Whether it can reach the store.
    pub fn is_ready(&self) -> bool {
        self.feed.is_connected()
    }

    /// Its gRPC service.
    pub fn into_service(self) -> ReviewServiceServer<Self> {
        ReviewServiceServer::new(self).max_decoding_message_size(usize::MAX)
    }
}

#[tonic::async_trait]
impl ReviewService for Approvals {
    type WatchInboxStream = BoxStream<'static, Result<WatchInboxResponse, Status>>;

    async fn list_inbox(&self, request: Request<ListInboxRequest>) -> Answer<ListInboxResponse> {
        let ListInboxRequest { tenant, filter } = request.into_inner();
        Ok(ListInboxResponse {
            page: call(
                self.store
                    .client()
                    .find_approvals(FindApprovalsRequest { tenant, filter }),
            )
            .await?
            .page,
        }
        .into())
    }

    async fn watch_inbox(
        &self,
        request: Request<WatchInboxRequest>,
    ) -> Answer<Self::WatchInboxStream> {
        let WatchInboxRequest {
            tenant,
            requested_by,
        } = request.into_inner();
        let changes = inbox::watch(self.store.clone(), &self.feed, tenant, requested_by);
        let responses = changes
            .map_ok(|approval| WatchInboxResponse {
                approval: Some(approval),
            })
            .map_err(Status::from);
        Ok(responses
            .take_until(self.closing.clone().cancelled_owned())
            .boxed()
            .into())
    }

    async fn review(&self, request: Request<ReviewRequest>) -> Answer<ReviewResponse> {
        Ok(ReviewResponse {
            decided: Some(review::decide(&self.store, request.into_inner()).await?),
        }
        .into())
    }
}
