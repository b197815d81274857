//! The public API's RPCs, a service to a file. Ownership and limits are enforced here, so that they
//! hold for every protocol.

mod agents;
mod approvals;
mod attachments;
pub(crate) mod checks;
mod files;
mod history;
mod identity;
mod memory;
mod retries;
mod runs;
mod sessions;
mod texts;
mod users;
mod watch;

use std::sync::Arc;

use futures::{Stream, StreamExt, stream::BoxStream};
use http::HeaderMap;
use retinue_mesh::Channel;
use retinue_proto::{
    Failure,
    api::{
        agent_service_server::AgentServiceServer, approval_service_server::ApprovalServiceServer,
        file_service_server::FileServiceServer, identity_service_server::IdentityServiceServer,
        memory_service_server::MemoryServiceServer, run_service_server::RunServiceServer,
        session_service_server::SessionServiceServer, user_service_server::UserServiceServer,
    },
    limits::MAX_BYTES_WITH_FILES,
};
use tonic::{Status, body::Body, service::Routes};
use tower::ServiceExt;

use crate::{Gateway, identity::Identity, shutting_down};

type Answer<T> = Result<tonic::Response<T>, Status>;
type Streamed<T> = BoxStream<'static, Result<T, Status>>;

impl Gateway {
    /// They expect the caller's [`Identity`] among a request's extensions.
    pub(crate) fn services(&self) -> Routes {
        let runs = RunServiceServer::new(self.clone());
        let files = FileServiceServer::new(self.clone());
        Routes::new(runs.max_decoding_message_size(MAX_BYTES_WITH_FILES))
            .add_service(files.max_decoding_message_size(MAX_BYTES_WITH_FILES))
            .add_service(ApprovalServiceServer::new(self.clone()))
            .add_service(SessionServiceServer::new(self.clone()))
            .add_service(AgentServiceServer::new(self.clone()))
            .add_service(MemoryServiceServer::new(self.clone()))
            .add_service(UserServiceServer::new(self.clone()))
            .add_service(IdentityServiceServer::new(self.clone()))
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
            request
        }),
    )
}

/// The field that holds another service's answer.
fn present<T>(field: Option<T>) -> Result<T, Failure> {
    Ok(retinue_model::wire::required::<T, T>(field, "its answer")?)
}
