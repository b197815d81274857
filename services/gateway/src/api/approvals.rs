//! `ApprovalService`, which the approvals service answers.

use futures::{StreamExt, TryStreamExt, stream};
use retinue_config::Scope;
use retinue_mesh::call;
use retinue_proto::{
    Code, Failure,
    api::{approval_service_server::ApprovalService, *},
    mesh::{ListInboxRequest, ReviewRequest, WatchInboxRequest},
};
use tonic::{Request, Status};

use super::{Answer, Streamed, checks, present};
use crate::{Gateway, identity::Identity};

/// The scopes that see every approval of the tenant.
const WHOLE_INBOX: &[Scope] = &[Scope::Approve, Scope::Inspect];
const ANY_INBOX: &[Scope] = &[Scope::Run, Scope::Approve, Scope::Inspect];
#[tonic::async_trait]
impl ApprovalService for Gateway {
    type WatchApprovalsStream = Streamed<WatchApprovalsResponse>;

    async fn list_approvals(
        &self,
        request: Request<ListApprovalsRequest>,
    ) -> Answer<ListApprovalsResponse> {
        let identity = Identity::of(request.extensions(), ANY_INBOX)?;
        let tenant = identity.tenant();
        let mut filter = request.into_inner();
        filter.requested_by = identity.whose(filter.requested_by, WHOLE_INBOX)?;
        checks::optional_ids([
            ("run_id", &filter.run_id),
            ("page_token", &filter.page_token),
        ])?;
        let listed = call(self.0.approvals.client().list_inbox(ListInboxRequest {
            tenant,
            filter: Some(filter),
        }))
        .await?;
        let mut page = present(listed.page)?;
        page.approvals = page
            .approvals
            .into_iter()
            .map(|approval| shown_to(&identity, approval))
            .collect();
        Ok(page.into())
    }

    async fn watch_approvals(
        &self,
        request: Request<WatchApprovalsRequest>,
    ) -> Answer<Self::WatchApprovalsStream> {
        let identity = Identity::of(request.extensions(), ANY_INBOX)?;
        let request = WatchInboxRequest {
            tenant: identity.tenant(),
            requested_by: identity.whose(String::new(), WHOLE_INBOX)?,
        };
        let changes = call(self.0.approvals.streaming_client().watch_inbox(request)).await?;
        let watcher = identity.clone();
        let changes = changes
            .map_ok(move |change| WatchApprovalsResponse {
                approval: change.approval.map(|approval| shown_to(&watcher, approval)),
            })
            .map_err(Failure::from);
        // An inbox has no end, so the end of this stream means that its replica has gone.
        let gone = stream::once(async {
            Err(Code::Unavailable.because("the approvals service restarted; watch again"))
        });
        Ok(self
            .until_closing(identity.until_expiry(changes.chain(gone)))
            .map_err(Status::from)
            .boxed()
            .into())
    }

    async fn decide_approval(
        &self,
        request: Request<DecideApprovalRequest>,
    ) -> Answer<DecideApprovalResponse> {
        let identity = Identity::of(request.extensions(), &[Scope::Approve, Scope::Run])?;
        let decision = request.into_inner();
        checks::id("approval_id", decision.approval_id.clone())?;
        checks::optional_ids([("pending_in_session", &decision.pending_in_session)])?;
        let mut request = ReviewRequest {
            pending_in_session: decision.pending_in_session.clone(),
            decision: Some(decision),
            ..ReviewRequest::default()
        };
        if identity.has(Scope::Approve) {
            request.caller = Some(identity.caller.clone());
        } else {
            request.requester = Some(identity.caller.clone());
        }
        let reviewed = call(self.0.approvals.client().review(request)).await?;
        Ok(present(reviewed.decided)?.into())
    }
}

fn shown_to(identity: &Identity, approval: Approval) -> Approval {
    if identity.has(Scope::Inspect) {
        approval
    } else {
        approval.for_reviewer(&identity.caller)
    }
}
