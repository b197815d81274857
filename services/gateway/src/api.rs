//! The public API's RPCs, a service to a file. Ownership and limits are enforced here, so that they
//! hold for every protocol.

mod agents;
mod approvals;
mod attachments;
pub(crate) mod checks;
mod feed;
mod files;
mod history;
mod identity;
mod memory;
mod retries;
mod runs;
mod sessions;
mod texts;
mod usage;
mod users;
mod watch;

use std::sync::Arc;

pub(crate) use feed::Tail;
use futures::{Stream, StreamExt, stream::BoxStream};
use http::HeaderMap;
use retinue_mesh::Channel;
use retinue_proto::{
    Failure,
    api::{
        agent_service_server::AgentServiceServer, approval_service_server::ApprovalServiceServer,
        file_service_server::FileServiceServer, identity_service_server::IdentityServiceServer,
        memory_service_server::MemoryServiceServer, run_service_server::RunServiceServer,
        session_service_server::SessionServiceServer, usage_service_server::UsageServiceServer,
        user_service_server::UserServiceServer,
    },
    limits::MAX_BYTES_WITH_FILES,
};
use tonic::{Status, body::Body, codec::CompressionEncoding::Gzip, service::Routes};
use tower::ServiceExt;

use crate::{Gateway, identity::Identity, shutting_down};

type Answer<T> = Result<tonic::Response<T>, Status>;
type Streamed<T> = BoxStream<'static, Result<T, Status>>;

impl Gateway {
    /// They expect the caller's [`Identity`] among a request's extensions.
    pub(crate) fn services(&self) -> Routes {
        // The generated servers share no trait that has these settings.
        macro_rules! with_gzip {
            ($server:ident) => {
                $server::new(self.clone())
                    .accept_compressed(Gzip)
                    .send_compressed(Gzip)
            };
        }
        let runs = with_gzip!(RunServiceServer);
        let files = with_gzip!(FileServiceServer);
        Routes::new(runs.max_decoding_message_size(MAX_BYTES_WITH_FILES))
            .add_service(files.max_decoding_message_size(MAX_BYTES_WITH_FILES))
            .add_service(with_gzip!(ApprovalServiceServer))
            .add_service(with_gzip!(SessionServiceServer))
            .add_service(with_gzip!(AgentServiceServer))
            .add_service(with_gzip!(MemoryServiceServer))
            .add_service(with_gzip!(UserServiceServer))
            .add_service(with_gzip!(UsageServiceServer))
            .add_service(with_gzip!(IdentityServiceServer))
            .prepare()
    }

    /// A stream that ends with an error when the gateway closes, so that its client knows to resume
    /// elsewhere.
    fn until_closing<T: Send + 'static>(
        &self,
        items: impl Stream<Item = Result<T, Failure>> + Send + 'static,
    ) -> BoxStream<'static, Result<T, Failure>> {
        let closing = self.0.closing.clone();
        let items = items.take_until(closing.clone().cancelled_owned());
        let interruption = async move { closing.is_cancelled().then(|| Err(shutting_down())) };
        items
            .chain(futures::stream::once(interruption).filter_map(std::future::ready))
            .boxed()
    }
}

/// Calls the services in memory, as `identity` and with `headers`.
pub(crate) fn channel(services: Routes, identity: Arc<Identity>, headers: HeaderMap) -> Channel {
    retinue_mesh::in_memory(
        services.map_request(move |mut request: http::Request<Body>| {
            request.extensions_mut().insert(identity.clone());
            request.headers_mut().extend(headers.clone());
            retinue_mesh::ask_for_whole_events(request)
        }),
    )
}

/// The field that holds another service's answer.
fn present<T>(field: Option<T>) -> Result<T, Failure> {
    Ok(retinue_model::wire::required::<T, T>(field, "its answer")?)
}
