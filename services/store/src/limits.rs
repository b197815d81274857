//! Dividing providers' rate limits among processes, and passing on the pauses that providers ask
//! for.
//!
//! A process is given only what the others have let go of, so the shares never add up to more than
//! the whole. Each asks twice a second, and so comes to its due within a second.

use backon::BackoffBuilder;
use retinue_mesh::Backoff;
use retinue_model::{Code, Failure, Millis};
use retinue_proto::mesh::{
    LimitDemand, LimitHolder, LimitShare, ModelPause, ShareLimitsRequest, ShareLimitsResponse,
    StoredLimits,
};

use crate::Shared;

/// How long a share lasts, and how little of that may be left before it is written again.
const SHARE_MS: Millis = 8000;
const RENEWED_BELOW_MS: Millis = 5000;

const ATTEMPTS: usize = 5;

impl Shared {
    pub async fn share_limits(
        &self,
        request: &ShareLimitsRequest,
    ) -> Result<ShareLimitsResponse, Failure> {
        for delay in Backoff::QUICK.at_most(ATTEMPTS).build() {
            let stored = self.db.provider_limits().await?;
            let mut limits = stored.limits.clone();
            let response = apply(&mut limits, request, stored.now);
            if limits == stored.limits
                || self
                    .db
                    .save_provider_limits(&limits, stored.version)
                    .await?
            {
                return Ok(response);
            }
            tokio::time::sleep(delay).await;
        }
        Err(Code::Unavailable.because("many processes are asking for their shares at once"))
    }
}

fn apply(
    limits: &mut StoredLimits,
    request: &ShareLimitsRequest,
    now: Millis,
) -> ShareLimitsResponse {
    limits.paused_until.retain(|_, until| *until > now);
    for pause in &request.pauses {
        let until = limits
            .paused_until
            .entry(pause.model.clone())
            .or_insert(now);
        *until = (now + Millis::from(pause.remaining_ms)).max(*until);
    }
    let is_wanted = |holder: &LimitHolder| {
        holder.process != request.process
            || request
                .demands
                .iter()
                .any(|demand| demand.provider == holder.provider)
    };
    limits
        .holders
        .retain(|holder| holder.until > now && is_wanted(holder));

    let shares = request
        .demands
        .iter()
        .map(|demand| give_share(&mut limits.holders, request.process, demand, now));
    let shares = shares.collect();
    let pauses = limits.paused_until.iter().map(|(model, until)| ModelPause {
        model: model.clone(),
        remaining_ms: (until - now) as u32,
    });
    ShareLimitsResponse {
        shares,
        pauses: pauses.collect(),
    }
}

fn give_share(
    holders: &mut Vec<LimitHolder>,
    process: u64,
    demand: &LimitDemand,
    now: Millis,
) -> LimitShare {
    let mut count = 1;
    let mut weights = f64::from(demand.weight);
    let mut left = 1.0;
    let mut own = None;
    for (index, holder) in holders
        .iter()
        .enumerate()
        .filter(|(_, holder)| holder.provider == demand.provider)
    {
        if holder.process == process {
            own = Some(index);
        } else {
            count += 1;
            weights += f64::from(holder.weight);
            left -= holder.fraction;
        }
    }
    // In millionths, so that rounding errors do not pass for changes that must be written.
    let due = f64::from(demand.weight) / weights.max(1.0);
    let fraction = (due.min(left + 1e-9).max(0.0) * 1e6).floor() / 1e6;
    let own = match own {
        Some(index) => &mut holders[index],
        None => holders.push_mut(LimitHolder {
            process,
            provider: demand.provider.clone(),
            ..Default::default()
        }),
    };
    own.weight = demand.weight;
    own.fraction = fraction;
    if own.until < now + RENEWED_BELOW_MS {
        own.until = now + SHARE_MS;
    }
    LimitShare {
        provider: demand.provider.clone(),
        fraction,
        holders: count,
        valid_ms: (own.until - now) as u32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(limits: &mut StoredLimits, process: u64, weight: u32, now: Millis) -> f64 {
        let demands = vec![LimitDemand {
            provider: "p".into(),
            weight,
        }];
        let request = ShareLimitsRequest {
            process,
            demands,
            pauses: Vec::new(),
        };
        apply(limits, &request, now).shares[0].fraction
    }

    #[test]
    fn a_newcomer_gets_only_what_the_others_have_let_go_of() {
        let mut limits = StoredLimits::default();
        assert_eq!(ask(&mut limits, 1, 1, 0), 1.0);
        assert_eq!(ask(&mut limits, 2, 3, 0), 0.0);
        assert_eq!(ask(&mut limits, 1, 1, 500), 0.25);
        assert_eq!(ask(&mut limits, 2, 3, 500), 0.75);

        let settled = limits.clone();
        ask(&mut limits, 1, 1, 1000);
        assert_eq!(limits, settled, "there is nothing to write");
        assert_eq!(ask(&mut limits, 2, 3, SHARE_MS), 1.0, "the first has died");
    }
}
