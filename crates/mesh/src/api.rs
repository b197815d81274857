//! The public API as its callers in this program see it: the command line, and the edges for other
//! protocols.

use retinue_model::wire;
use retinue_proto::{
    Failure, WHOLE_EVENTS,
    api::RetryRunRequest,
    api::{
        Approval, CancelRunRequest, GetIdentityRequest, GetRunRequest, ListApprovalsRequest,
        ListRunsRequest, Run, StartRunRequest, agent_service_client::AgentServiceClient,
        approval_service_client::ApprovalServiceClient, file_service_client::FileServiceClient,
        identity_service_client::IdentityServiceClient, memory_service_client::MemoryServiceClient,
        run_service_client::RunServiceClient, session_service_client::SessionServiceClient,
        usage_service_client::UsageServiceClient, user_service_client::UserServiceClient,
    },
};
use tonic::{Response, Status};
use tower::ServiceExt;

use crate::Channel;

/// A client of the public API, in this process or at a server.
#[derive(Clone)]
pub struct Api(Channel);

/// A call's reply, or its failure with the code that it had at the server.
pub fn call<T>(
    reply: impl Future<Output = Result<Response<T>, Status>>,
) -> impl Future<Output = Result<T, Failure>> {
    // Boxed at once, or every future that may make a call would be as large as one that does.
    let reply = Box::pin(reply);
    async { Ok(reply.await?.into_inner()) }
}

/// For a caller that sets no limit on the size of a message.
pub fn ask_for_whole_events<B>(mut request: http::Request<B>) -> http::Request<B> {
    request
        .headers_mut()
        .insert(WHOLE_EVENTS, http::HeaderValue::from_static("true"));
    request
}

/// The items of one or more pages.
pub struct Listed<T> {
    /// In the order of the pages.
    pub items: Vec<T>,
    /// Whether the limit left any out.
    pub more: bool,
}

/// Reads pages until there are `limit` items. `page` takes a size and a token, and gives the next
/// token.
pub async fn pages<T, F>(
    limit: usize,
    page: impl Fn(u32, String) -> F,
) -> Result<Listed<T>, Failure>
where
    F: Future<Output = Result<(Vec<T>, String), Failure>>,
{
    let mut items = Vec::new();
    let mut token = String::new();
    loop {
        let (found, next) = page((limit - items.len()).min(1000) as u32, token).await?;
        items.extend(found);
        if next.is_empty() || items.len() >= limit {
            return Ok(Listed {
                items,
                more: !next.is_empty(),
            });
        }
        token = next;
    }
}

impl Api {
    /// The channel carries the caller's credential.
    pub fn new(channel: Channel) -> Self {
        Self(Channel::new(channel.map_request(ask_for_whole_events)))
    }

    /// `RunService`.
    pub fn runs(&self) -> RunServiceClient<Channel> {
        RunServiceClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    /// `ApprovalService`.
    pub fn approvals(&self) -> ApprovalServiceClient<Channel> {
        ApprovalServiceClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    /// `SessionService`.
    pub fn sessions(&self) -> SessionServiceClient<Channel> {
        SessionServiceClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    /// `AgentService`.
    pub fn agents(&self) -> AgentServiceClient<Channel> {
        AgentServiceClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    /// `MemoryService`.
    pub fn memory(&self) -> MemoryServiceClient<Channel> {
        MemoryServiceClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    /// `FileService`.
    pub fn files(&self) -> FileServiceClient<Channel> {
        FileServiceClient::new(self.0.clone())
    }

    /// `UserService`.
    pub fn users(&self) -> UserServiceClient<Channel> {
        UserServiceClient::new(self.0.clone())
    }

    /// `UsageService`.
    pub fn usage(&self) -> UsageServiceClient<Channel> {
        UsageServiceClient::new(self.0.clone())
    }

    /// The principal that the server takes this caller for.
    pub async fn principal(&self) -> Result<String, Failure> {
        Ok(
            call(IdentityServiceClient::new(self.0.clone()).get_identity(GetIdentityRequest {}))
                .await?
                .principal,
        )
    }

    /// All of a run's approvals, the settled ones too.
    pub async fn approvals_of(&self, run_id: &str) -> Result<Vec<Approval>, Failure> {
        let filter = ListApprovalsRequest {
            run_id: run_id.to_owned(),
            include_settled: true,
            ..Default::default()
        };
        Ok(self.list_approvals(filter, usize::MAX).await?.items)
    }

    /// Up to `limit` approvals, from as many pages as that takes.
    pub async fn list_approvals(
        &self,
        filter: ListApprovalsRequest,
        limit: usize,
    ) -> Result<Listed<Approval>, Failure> {
        pages(limit, |page_size, page_token| {
            let mut client = self.approvals();
            let request = ListApprovalsRequest {
                page_size,
                page_token,
                ..filter.clone()
            };
            async move {
                call(client.list_approvals(request))
                    .await
                    .map(|page| (page.approvals, page.next_page_token))
            }
        })
        .await
    }

    /// Up to `limit` runs, from as many pages as that takes.
    pub async fn list_runs(
        &self,
        filter: ListRunsRequest,
        limit: usize,
    ) -> Result<Listed<Run>, Failure> {
        pages(limit, |page_size, page_token| {
            let mut client = self.runs();
            let request = ListRunsRequest {
                page_size,
                page_token,
                ..filter.clone()
            };
            async move {
                call(client.list_runs(request))
                    .await
                    .map(|page| (page.runs, page.next_page_token))
            }
        })
        .await
    }

    /// A run as it stands, without its messages.
    pub async fn run(&self, run_id: &str) -> Result<Run, Failure> {
        let request = GetRunRequest {
            run_id: run_id.to_owned(),
            include_messages: false,
        };
        the_run(call(self.runs().get_run(request)).await?.run)
    }

    /// Returns as soon as the run is stored.
    pub async fn start(&self, request: StartRunRequest) -> Result<Run, Failure> {
        the_run(call(self.runs().start_run(request)).await?.run)
    }

    /// Returns the new run as soon as it is stored.
    pub async fn retry(&self, run_id: &str) -> Result<Run, Failure> {
        let request = RetryRunRequest {
            run_id: run_id.to_owned(),
        };
        the_run(call(self.runs().retry_run(request)).await?.run)
    }

    /// Returns the run as it stands afterwards.
    pub async fn cancel(&self, run_id: &str) -> Result<Run, Failure> {
        let request = CancelRunRequest {
            run_id: run_id.to_owned(),
        };
        the_run(call(self.runs().cancel_run(request)).await?.run)
    }
}

fn the_run(field: Option<Run>) -> Result<Run, Failure> {
    Ok(wire::required(field, "the run")?)
}
