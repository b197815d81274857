//! Agreeing with the other processes on pauses, and on who may use how much of each limit.
//!
//! It goes on in the background while models are being called, so no call waits for the store
//! except the first after a quiet time, and that only if its provider has limits.

use std::{collections::HashMap, sync::Arc, sync::OnceLock, time::Duration};

use retinue_mesh::{Store, call};
use retinue_model::Failure;
use retinue_proto::mesh::{LimitDemand, ModelPause, ShareLimitsRequest};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use crate::gate::{Gate, Share};

const PERIOD: Duration = Duration::from_millis(500);
/// A burst of refusals is one piece of news.
const SHORTEST_PERIOD: Duration = Duration::from_millis(50);

/// How long after its last call a process keeps a share, and how long it listens for pauses.
const KEEPS_SHARE_FOR: Duration = Duration::from_mins(1);
const LISTENS_FOR: Duration = Duration::from_secs(5);

/// A process with calls waiting counts for this many that only might need their share.
const WEIGHT_OF_A_BACKLOG: u32 = 50;

/// The gates of one process, by provider.
pub(crate) struct Gates {
    pub by_provider: HashMap<String, Gate>,
    /// A model is being called.
    pub used: Notify,
    /// A model has been paused, or a call waits for a first share.
    pub urgent: Notify,
    pub store: OnceLock<Store>,
    pub process: u64,
}

pub(crate) async fn keep_sharing(gates: Arc<Gates>, store: Store) {
    let mut was_answered = true;
    loop {
        gates.used.notified().await;
        let mut last_used = Instant::now();
        let mut has_share = true;
        while has_share || last_used.elapsed() < LISTENS_FOR {
            let request = request(&gates);
            has_share = !request.demands.is_empty();
            // Without an answer its shares run out, and the next round asks again.
            let is_answered = matches!(
                timeout(LISTENS_FOR, exchange(&gates, &store, request)).await,
                Ok(Ok(()))
            );
            if was_answered && !is_answered && has_share {
                tracing::warn!(
                    "cannot get a share of providers' rate limits from the store; calls wait"
                );
            }
            was_answered = is_answered;
            sleep(SHORTEST_PERIOD).await;
            timeout(PERIOD - SHORTEST_PERIOD, gates.urgent.notified())
                .await
                .ok();
            if timeout(Duration::ZERO, gates.used.notified()).await.is_ok() {
                last_used = Instant::now();
            }
        }
    }
}

pub(crate) async fn leave(gates: &Gates) {
    let quotas = gates
        .by_provider
        .values()
        .filter_map(|gate| gate.quota.as_ref());
    let shares = quotas.filter(|quota| quota.give_up()).count();
    if let Some(store) = gates.store.get().filter(|_| shares > 0) {
        timeout(PERIOD, exchange(gates, store, request(gates)))
            .await
            .ok();
    }
}

fn request(gates: &Gates) -> ShareLimitsRequest {
    let mut request = ShareLimitsRequest {
        process: gates.process,
        ..Default::default()
    };
    for (provider, gate) in &gates.by_provider {
        for (model, remaining) in gate.take_new_pauses() {
            request.pauses.push(ModelPause {
                model,
                remaining_ms: remaining.as_millis() as u32,
            });
        }
        if let Some(quota) = gate
            .quota
            .as_ref()
            .filter(|quota| quota.was_used_within(KEEPS_SHARE_FOR))
        {
            let weight = if quota.was_short_within(2 * PERIOD) {
                WEIGHT_OF_A_BACKLOG
            } else {
                1
            };
            request.demands.push(LimitDemand {
                provider: provider.clone(),
                weight,
            });
        }
    }
    request
}

async fn exchange(
    gates: &Gates,
    store: &Store,
    request: ShareLimitsRequest,
) -> Result<(), Failure> {
    let asked_at = Instant::now();
    let response = call(store.client().share_limits(request)).await?;
    for share in response.shares {
        if let Some(Gate {
            quota: Some(quota), ..
        }) = gates.by_provider.get(&share.provider)
        {
            let until = asked_at + Duration::from_millis(share.valid_ms.into());
            quota.set_share(Share {
                fraction: share.fraction,
                holders: share.holders,
                until,
            });
        }
    }
    for ModelPause {
        model,
        remaining_ms,
    } in response.pauses
    {
        if let Some(gate) = model
            .split_once('/')
            .and_then(|(provider, _)| gates.by_provider.get(provider))
        {
            gate.pause(&model, Duration::from_millis(remaining_ms.into()));
        }
    }
    Ok(())
}
