//! Watching a tenant's approvals.

use std::{collections::HashSet, time::Duration};

use async_stream::try_stream;
use futures::Stream;
use retinue_mesh::{Feed, Store, call};
use retinue_model::wire;
use retinue_proto::{
    Code, Failure,
    api::{Approval, ApprovalState, ListApprovalsRequest, ListApprovalsResponse},
    mesh::{FindApprovalsRequest, Subject, follow_response::Kind},
};

use crate::review::load;

/// Reading a large inbox again is costly, and only makes up for a replica that is out of reach.
const REREAD_AFTER: Duration = Duration::from_secs(30);

/// Every pending approval once, and each again once it is settled. With `requested_by`, only that
/// principal's.
pub(crate) fn watch(
    store: Store,
    feed: &Feed,
    tenant: String,
    requested_by: String,
) -> impl Stream<Item = Result<Approval, Failure>> + use<> {
    let mut news = feed.subscribe(Subject::Inbox, &tenant);
    try_stream! {
        let mut announced = HashSet::new();
        loop {
            let mut vanished = announced.clone();
            let mut filter = ListApprovalsRequest {
                page_size: 1000,
                requested_by: requested_by.clone(),
                ..Default::default()
            };
            loop {
                let request = FindApprovalsRequest {
                    tenant: tenant.clone(),
                    filter: Some(filter.clone()),
                };
                let found = call(store.client().find_approvals(request)).await?;
                let page: ListApprovalsResponse = wire::required(found.page, "the page")?;
                for approval in page.approvals {
                    vanished.remove(&approval.id);
                    if announced.insert(approval.id.clone()) {
                        yield approval;
                    }
                }
                if page.next_page_token.is_empty() {
                    break;
                }
                filter.page_token = page.next_page_token;
            }
            for id in vanished {
                announced.remove(&id);
                yield settled(&store, &tenant, id).await?;
            }

            while let Kind::Approval(approval) = news.next(REREAD_AFTER).await {
                if !requested_by.is_empty() && approval.requested_by != requested_by {
                    continue;
                }
                let is_news = match approval.state() {
                    ApprovalState::Pending => announced.insert(approval.id.clone()),
                    _ => announced.remove(&approval.id),
                };
                if is_news {
                    yield *approval;
                }
            }
        }
    }
}

/// An approval whose record is gone counts as withdrawn.
async fn settled(store: &Store, tenant: &str, id: String) -> Result<Approval, Failure> {
    match load(store, tenant, &id).await {
        Err(failure) if failure.code == Code::ApprovalNotFound => Ok(Approval {
            id,
            state: ApprovalState::Withdrawn.into(),
            ..Approval::default()
        }),
        loaded => Ok(wire::required(loaded?.approval, "the approval")?),
    }
}
