//! Spending caps: a run does not start once one is reached, and a run at work takes no more steps.
//!
//! A cap spans many runs and stores, so no commit can check it. Instead the store looks at a run's
//! caps just after that run has begun a step, and cuts the step short. Calls that were under way
//! when the cap was reached are paid for in full.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use futures::future::join_all;
use retinue_ledger::Command;
use retinue_model::{CapPeriod, CapSubject, Code, Cost, Failure, Millis, RunContext, SpendingCap};
use retinue_proto::time;
use tokio::time::{Instant, sleep};

use crate::{
    Shared,
    db::{Database, Person, Spender},
    engine::StorageError,
};

/// What each spender has spent since a first day, so that runs which share a cap share its query.
#[derive(Default)]
pub(crate) struct Totals(HashMap<(Spender, String), Cost>);

impl Shared {
    /// Fails if a new run would be over one of its caps.
    pub async fn check_caps(&self, run: &RunContext) -> Result<(), Failure> {
        let reached = self.db.reached_cap(run, &mut Totals::default()).await?;
        reached.map_or(Ok(()), Err)
    }
}

impl Database {
    /// The error for the first of a run's caps that is reached.
    pub async fn reached_cap(
        &self,
        run: &RunContext,
        totals: &mut Totals,
    ) -> Result<Option<Failure>, StorageError> {
        for cap in &run.caps {
            let key = (spender(cap, run), first_day(cap.period(), time::now()));
            let spent = match totals.0.entry(key) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(unknown) => {
                    let (spender, first_day) = unknown.key();
                    let spent = self.spent_since(spender, first_day).await?;
                    *unknown.insert(spent)
                }
            };
            if let Some(limit) = reached_limit(cap, spent) {
                return Ok(Some(refusal(cap, &limit)));
            }
        }
        Ok(None)
    }
}

/// If this fails or the store ends, a run is looked at again at its next step.
pub(crate) async fn enforce(store: Arc<Shared>) {
    loop {
        let spenders = store.engine.runs_taking_steps().await;
        let began = Instant::now();
        let mut totals = Totals::default();
        let mut stops = Vec::new();
        for run in &spenders {
            if let Ok(Some(failure)) = store.db.reached_cap(run, &mut totals).await {
                stops.push(store.engine.apply(&run.id, Command::StopAtCap(failure)));
            }
        }
        let worked = began.elapsed();
        join_all(stops).await;
        // Under load, more runs then share each query.
        sleep(worked).await;
    }
}

fn spender(cap: &SpendingCap, run: &RunContext) -> Spender {
    let person = (cap.subject() == CapSubject::User).then(|| Person {
        principal: run.caller.principal.to_string(),
        user: run.user_label().to_owned(),
        is_own_user: run.is_own_user,
    });
    Spender {
        tenant: run.caller.tenant.to_string(),
        person,
    }
}

fn first_day(period: CapPeriod, now: Millis) -> String {
    let mut day = time::date(now);
    if period == CapPeriod::Month {
        day.replace_range("2027-01-".len().., "01");
    }
    day
}

fn reached_limit(cap: &SpendingCap, spent: Cost) -> Option<String> {
    if let Some(tokens) = cap.max_tokens
        && spent.tokens >= tokens
    {
        return Some(format!("{tokens} tokens"));
    }
    let usd = cap.max_cost_usd?;
    (spent.usd >= usd).then(|| format!("${usd}"))
}

fn refusal(cap: &SpendingCap, limit: &str) -> Failure {
    let who = match cap.subject() {
        CapSubject::User => "user",
        CapSubject::Tenant | CapSubject::Unspecified => "tenant",
    };
    let period = match cap.period() {
        CapPeriod::Month => "month",
        CapPeriod::Day | CapPeriod::Unspecified => "day",
    };
    Code::SpendingCapReached.because(format!(
        "the {who} has reached the spending cap `{}` of {limit} a {period}; wait for the next \
         {period} in UTC, or raise the cap",
        cap.name
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_begins_in_utc() {
        let last_moment = time::millis("2027-02-28T23:59:59.999Z".parse().unwrap());
        assert_eq!(first_day(CapPeriod::Day, last_moment), "2027-02-28");
        assert_eq!(first_day(CapPeriod::Month, last_moment), "2027-02-01");
        assert_eq!(first_day(CapPeriod::Month, last_moment + 1), "2027-03-01");
    }
}
