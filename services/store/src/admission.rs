//! The limit on a tenant's active runs: those that are queued or running. A paused run costs
//! nothing, and is free.
//!
//! Counting at every start would be slow. So a replica counts once a second, adds its own starts in
//! between, and counts again before it refuses. Several replicas can together overshoot by what
//! they start in that second.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use retinue_mesh::lock;
use retinue_model::{Code, Failure, Tenant};

use crate::Shared;

const COUNT_HOLDS_FOR: Duration = Duration::from_secs(1);

/// Under overload every start is refused, and they must not each cost a count.
const REFUSAL_HOLDS_FOR: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Admission(Mutex<HashMap<Tenant, Arc<tokio::sync::Mutex<Tally>>>>);

#[derive(Default)]
struct Tally {
    counted_at: Option<Instant>,
    was_full: bool,
    at_most: usize,
    /// Has a clone for each start that is admitted and may not be stored yet.
    starting: Place,
}

/// Held until the run is stored, or refused for another reason.
pub(crate) type Place = Arc<()>;

impl Admission {
    fn tally(&self, tenant: &Tenant) -> Arc<tokio::sync::Mutex<Tally>> {
        let mut tallies = lock(&self.0);
        tallies
            .get(tenant)
            .cloned()
            .unwrap_or_else(|| tallies.entry(tenant.to_owned()).or_default().clone())
    }
}

impl Shared {
    pub async fn admit(&self, tenant: &Tenant) -> Result<Place, Failure> {
        let limit = self.options.max_active_runs;
        let tally = self.admission.tally(tenant);
        let mut tally = tally.lock().await;
        let holds_for = if tally.was_full {
            REFUSAL_HOLDS_FOR
        } else if tally.at_most < limit {
            COUNT_HOLDS_FOR
        } else {
            Duration::ZERO
        };
        if tally.counted_at.is_none_or(|at| at.elapsed() >= holds_for) {
            let starting = Arc::strong_count(&tally.starting) - 1;
            tally.at_most = starting + self.db.active_runs(tenant, limit).await?;
            tally.counted_at = Some(Instant::now());
            tally.was_full = tally.at_most >= limit;
        }
        if tally.was_full {
            let cause = format!(
                "the tenant is at its limit of {limit} active runs (--max-active-runs); try \
                 again later"
            );
            return Err(Code::ResourceExhausted.because(cause));
        }
        tally.at_most += 1;
        Ok(tally.starting.clone())
    }
}
