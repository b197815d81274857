//! Working through what the store has queued to send out: webhooks and traces.

use std::time::Duration;

use backon::BackoffBuilder;
use retinue_model::{Delivery, Millis};
use retinue_proto::{
    mesh::{AwaitDeliveriesRequest, ClaimDeliveriesRequest, Destination, SettleDeliveriesRequest},
    time,
};
use tokio_util::sync::CancellationToken;

use crate::{Backoff, Store, call};

/// An attempt must end within this, or the delivery may be handed out again meanwhile.
pub const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);

const LEASE: Duration = ATTEMPT_TIMEOUT.saturating_add(Duration::from_secs(2));
const SHORTEST_DELAY_MS: Millis = 500;
const LONGEST_DELAY_MS: Millis = 15 * 60 * 1000;

/// Waits for deliveries that are due. Once `closing`, it takes only those that are there, and then
/// gives `None`.
pub async fn next(
    store: &Store,
    to: Destination,
    limit: u32,
    closing: &CancellationToken,
) -> Option<Vec<Delivery>> {
    loop {
        let is_last_look = closing.is_cancelled();
        let deliveries = claim(store, to, limit).await;
        if !deliveries.is_empty() {
            return Some(deliveries);
        }
        if is_last_look {
            return None;
        }
        closing
            .run_until_cancelled(until_one_is_added(store, to))
            .await;
    }
}

async fn until_one_is_added(store: &Store, to: Destination) {
    for delay in Backoff::SLOW.build() {
        if call(store.client().await_deliveries(AwaitDeliveriesRequest {
            destination: to.into(),
        }))
        .await
        .is_ok()
        {
            return;
        }
        tokio::time::sleep(delay).await;
    }
}

/// There are none if the store is out of reach. One that cannot be read is left to a newer process.
async fn claim(store: &Store, to: Destination, limit: u32) -> Vec<Delivery> {
    let lease_ms = LEASE.as_millis() as u32;
    let request = ClaimDeliveriesRequest {
        destination: to.into(),
        limit,
        lease_ms,
        follows_cursors: true,
    };
    let Ok(claimed) = call(store.client().claim_deliveries(request)).await else {
        return Vec::new();
    };
    claimed
        .deliveries
        .into_iter()
        .filter_map(|delivery| delivery.try_into().ok())
        .collect()
}

/// The wait after a failure. It is half the time since the first, which gives an exponential
/// backoff that outlives any process without counting attempts.
pub fn backoff(failing_since: Millis) -> Duration {
    let delay_ms = ((time::now() - failing_since) / 2).clamp(SHORTEST_DELAY_MS, LONGEST_DELAY_MS);
    // Stretched at random, so that those which failed together do not stay together.
    Duration::from_millis(delay_ms as u64).mul_f64(1.0 + fastrand::f64() / 2.0)
}

/// As settlements carry a wait.
pub fn wait_ms(wait: Duration) -> u32 {
    wait.as_millis().try_into().unwrap_or(u32::MAX)
}

/// If this fails, the deliveries come round again when their claims run out.
pub async fn settle(store: &Store, settlement: SettleDeliveriesRequest) {
    call(store.client().settle_deliveries(settlement))
        .await
        .ok();
}
