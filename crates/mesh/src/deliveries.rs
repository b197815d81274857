//! Working through what the store has queued to send out: webhooks and traces.

use std::time::Duration;

use retinue_proto::{
    mesh::{
        AwaitDeliveriesRequest, ClaimDeliveriesRequest, Delivery, Destination,
        SettleDeliveriesRequest,
    },
    time,
};
use tokio_util::sync::CancellationToken;

use crate::{Store, rpc};

/// An attempt must end within this, or the delivery may be handed out again meanwhile.
pub const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);

/// Waits for deliveries that are due. Once `closing`, it takes only those that are there, and then
/// gives `None`.
pub async fn next(
    store: &Store,
    to: Destination,
    limit: u32,
    closing: &CancellationToken,
) -> Option<Vec<Delivery>> {
    let lease_ms = (ATTEMPT_TIMEOUT + Duration::from_secs(2)).as_millis() as u32;
    loop {
        let last_look = closing.is_cancelled();
        let claimed = rpc!(
            store,
            claim_deliveries,
            ClaimDeliveriesRequest {
                destination: to.into(),
                limit,
                lease_ms
            }
        )
        .await;
        match claimed
            .map(|claimed| claimed.deliveries)
            .unwrap_or_default()
        {
            deliveries if !deliveries.is_empty() => return Some(deliveries),
            _ if last_look => return None,
            _ => {}
        }
        if let Some(Err(_)) = closing
            .run_until_cancelled(rpc!(store, await_deliveries, AwaitDeliveriesRequest {}))
            .await
        {
            closing
                .run_until_cancelled(tokio::time::sleep(Duration::from_secs(1)))
                .await;
        }
    }
}

/// Deletes deliveries that succeeded, or puts failed ones off. If this fails, they come round
/// again.
pub async fn settle(store: &Store, deliveries: &[Delivery], succeeded: bool) {
    let Some(newest) = deliveries.iter().map(|delivery| delivery.created_at).max() else {
        return;
    };
    // Waiting for half its age again gives an exponential backoff without counting attempts.
    let retry_after_ms =
        (!succeeded).then(|| ((time::now() - newest) / 2).clamp(500, 15 * 60 * 1000) as u32);
    let ids = deliveries
        .iter()
        .map(|delivery| delivery.id.clone())
        .collect();
    rpc!(
        store,
        settle_deliveries,
        SettleDeliveriesRequest {
            ids,
            retry_after_ms
        }
    )
    .await
    .ok();
}
