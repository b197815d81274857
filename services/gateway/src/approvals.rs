//! `ApprovalService`, which the approvals service answers.

use futures::{StreamExt, TryStreamExt, stream};
use retinue_config::Scope;
use retinue_mesh::rpc;
use retinue_proto::{
    Code, Failure,
    api::{approval_service_server::ApprovalService, *},
    mesh::{Caller, ListInboxRequest, ReviewRequest, WatchInboxRequest},
};
use tonic::{Request, Status};

use crate::{Answer, Gateway, Streamed, auth, checks};

impl Gateway {
    pub(crate) async fn review(
        &self,
        caller: Caller,
        decision: DecideApprovalRequest,
        pending_in_session: String,
    ) -> Result<DecideApprovalResponse, Failure> {
        let request = ReviewRequest { caller: Some(caller), decision: Some(decision), pending_in_session };
        Ok(rpc!(self.0.approvals, review, request).await?.decided.unwrap_or_default())
    }
}

#[tonic::async_trait]
impl ApprovalService for Gateway {
    type WatchApprovalsStream = Streamed<WatchApprovalsResponse>;

    async fn list_approvals(&self, request: Request<ListApprovalsRequest>) -> Answer<ListApprovalsResponse> {
        let tenant = auth::caller(request.extensions(), Scope::Approve)?.tenant;
        let filter = request.into_inner();
        checks::optional_ids([("run_id", &filter.run_id), ("page_token", &filter.page_token)])?;
        Ok(rpc!(self.0.approvals, list_inbox, ListInboxRequest { tenant, filter: Some(filter) })
            .await?
            .page
            .unwrap_or_default()
            .into())
    }

    async fn watch_approvals(&self, request: Request<WatchApprovalsRequest>) -> Answer<Self::WatchApprovalsStream> {
        let tenant = auth::caller(request.extensions(), Scope::Approve)?.tenant;
        let changes = rpc!(self.0.approvals, watch_inbox, WatchInboxRequest { tenant }).await?;
        let changes =
            changes.map_ok(|change| WatchApprovalsResponse { approval: change.approval }).map_err(Failure::from);
        // An inbox has no end, so the end of this stream means that its replica has gone.
        let gone =
            stream::once(async { Err(Code::Unavailable.because("the approvals service restarted; watch again")) });
        Ok(self.until_closing(changes.chain(gone)).map_err(Status::from).boxed().into())
    }

    async fn decide_approval(&self, request: Request<DecideApprovalRequest>) -> Answer<DecideApprovalResponse> {
        let caller = auth::caller(request.extensions(), Scope::Approve)?;
        checks::id("approval_id", request.get_ref().approval_id.clone())?;
        Ok(self.review(caller, request.into_inner(), String::new()).await?.into())
    }
}
