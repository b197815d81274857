//! Watching a tenant's approvals.

use std::{collections::HashSet, time::Duration};

use async_stream::try_stream;
use futures::Stream;
use retinue_mesh::{Feed, Store, rpc};
use retinue_proto::{
    Code, Failure,
    api::{Approval, ApprovalState, ListApprovalsRequest},
    mesh::{FindApprovalsRequest, Subject, follow_response::Kind},
};

use crate::review::load;

/// Reading a large inbox again is costly, and only makes up for a replica that is out of reach.
const REREAD_AFTER: Duration = Duration::from_secs(30);

/// Every pending approval once, and each again once it is settled.
pub(crate) fn watch(
    store: Store,
    feed: &Feed,
    tenant: String,
) -> impl Stream<Item = Result<Approval, Failure>> + use<> {
    let mut news = feed.subscribe(Subject::Inbox, &tenant);
    try_stream! {
        let mut announced = HashSet::new();
        loop {
            let mut vanished = announced.clone();
            let mut filter = ListApprovalsRequest { page_size: 1000, ..ListApprovalsRequest::default() };
            loop {
                let request = FindApprovalsRequest { tenant: tenant.clone(), filter: Some(filter.clone()) };
                let page = rpc!(store, find_approvals, request).await?.page.unwrap_or_default();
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
                let pending = approval.state() == ApprovalState::Pending;
                if if pending { announced.insert(approval.id.clone()) } else { announced.remove(&approval.id) } { yield *approval;
                }
            }
        }
    }
}

/// An approval that was deleted with its session counts as withdrawn.
async fn settled(store: &Store, tenant: &str, id: String) -> Result<Approval, Failure> {
    match load(store, tenant, &id).await {
        Err(failure) if failure.code == Code::ApprovalNotFound => {
            Ok(Approval { id, state: ApprovalState::Withdrawn.into(), ..Approval::default() })
        }
        loaded => Ok(loaded?.approval.unwrap_or_default()),
    }
}
