//! `ApprovalService`, which the approvals service answers.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use retinue_config::Scope;
use retinue_mesh::rpc;
use retinue_proto::{
    Code, Failure,
    api::{approval_service_server::ApprovalService, *},
    mesh::{ListInboxRequest, ReviewRequest, WatchInboxRequest},
    time,
};
use tonic::{Request, Status};

use crate::{Answer, Gateway, Streamed, checks, identity::Identity};

/// The scopes that see every approval of the tenant.
const WHOLE_INBOX: &[Scope] = &[Scope::Approve, Scope::Inspect];
const ANY_INBOX: &[Scope] = &[Scope::Run, Scope::Approve, Scope::Inspect];
/// A watch lasts at most this long, which also keeps a far-off expiry within the reach of timers.
const LONGEST_WATCH: Duration = Duration::from_secs(365 * 24 * 3600);

impl Gateway {
    pub(crate) async fn review(
        &self,
        identity: &Identity,
        decision: DecideApprovalRequest,
        pending_in_session: String,
    ) -> Result<DecideApprovalResponse, Failure> {
        let mut request = ReviewRequest { decision: Some(decision), pending_in_session, ..ReviewRequest::default() };
        if identity.has(Scope::Approve) {
            request.caller = Some(identity.caller.clone());
        } else {
            request.requester = Some(identity.caller.clone());
        }
        Ok(rpc!(self.0.approvals, review, request).await?.decided.unwrap_or_default())
    }
}

#[tonic::async_trait]
impl ApprovalService for Gateway {
    type WatchApprovalsStream = Streamed<WatchApprovalsResponse>;

    async fn list_approvals(&self, request: Request<ListApprovalsRequest>) -> Answer<ListApprovalsResponse> {
        let identity = Identity::of(request.extensions(), ANY_INBOX)?;
        let tenant = identity.tenant();
        let mut filter = request.into_inner();
        filter.requested_by = identity.whose(filter.requested_by, WHOLE_INBOX)?;
        checks::optional_ids([("run_id", &filter.run_id), ("page_token", &filter.page_token)])?;
        Ok(rpc!(self.0.approvals, list_inbox, ListInboxRequest { tenant, filter: Some(filter) })
            .await?
            .page
            .unwrap_or_default()
            .into())
    }

    async fn watch_approvals(&self, request: Request<WatchApprovalsRequest>) -> Answer<Self::WatchApprovalsStream> {
        let identity = Identity::of(request.extensions(), ANY_INBOX)?;
        let request =
            WatchInboxRequest { tenant: identity.tenant(), requested_by: identity.whose(String::new(), WHOLE_INBOX)? };
        let changes = rpc!(self.0.approvals, watch_inbox, request).await?;
        let changes =
            changes.map_ok(|change| WatchApprovalsResponse { approval: change.approval }).map_err(Failure::from);
        // An inbox has no end, so the end of this stream means that its replica has gone.
        let gone =
            stream::once(async { Err(Code::Unavailable.because("the approvals service restarted; watch again")) });
        // For the same reason, a watch that began under a valid token would otherwise outlast it for ever.
        let left = identity
            .expires_at
            .map_or(LONGEST_WATCH, |at| Duration::from_millis(at.saturating_sub(time::now()).max(0) as u64));
        let expired = stream::once(async move {
            tokio::time::sleep(left.min(LONGEST_WATCH)).await;
            Err(Code::Unauthenticated.because("the token has expired; watch again with a new one"))
        });
        Ok(self.until_closing(stream::select(changes.chain(gone), expired)).map_err(Status::from).boxed().into())
    }

    async fn decide_approval(&self, request: Request<DecideApprovalRequest>) -> Answer<DecideApprovalResponse> {
        let identity = Identity::of(request.extensions(), &[Scope::Approve, Scope::Run])?;
        checks::id("approval_id", request.get_ref().approval_id.clone())?;
        Ok(self.review(&identity, request.into_inner(), String::new()).await?.into())
    }
}
