//! The public API as its callers in this program see it: the command line, and the edges for other protocols.

use retinue_proto::{
    Failure,
    api::{
        GetRunRequest, Run, agent_service_client::AgentServiceClient, approval_service_client::ApprovalServiceClient,
        run_service_client::RunServiceClient, session_service_client::SessionServiceClient,
    },
};
use tonic::{Response, Status};

use crate::Channel;

#[derive(Clone)]
pub struct Api(Channel);

/// A call's reply, or its failure with the code that it had at the server.
pub async fn call<T>(reply: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Failure> {
    Ok(reply.await?.into_inner())
}

impl Api {
    pub fn new(channel: Channel) -> Self {
        Self(channel)
    }

    pub fn runs(&self) -> RunServiceClient<Channel> {
        RunServiceClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn approvals(&self) -> ApprovalServiceClient<Channel> {
        ApprovalServiceClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn sessions(&self) -> SessionServiceClient<Channel> {
        SessionServiceClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn agents(&self) -> AgentServiceClient<Channel> {
        AgentServiceClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    pub async fn run(&self, run_id: &str) -> Result<Run, Failure> {
        let request = GetRunRequest { run_id: run_id.to_owned(), include_messages: false };
        Ok(call(self.runs().get_run(request)).await?.run.unwrap_or_default())
    }
}
