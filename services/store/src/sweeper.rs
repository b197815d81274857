//! What nobody asks for: leases that ran out, timers that are due, and queued runs whose turn has
//! come.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::future::join_all;
use retinue_proto::{
    Code, Failure,
    time::{self, Millis},
};
use tokio::{sync::oneshot, time::timeout};

use crate::{Ledger, Mode, Shared, db::Among, job::Request};

const PERIOD: Duration = Duration::from_millis(500);

/// Timers further off than this are left for a later sweep to find.
pub(crate) const HORIZON_MS: Millis = 2 * PERIOD.as_millis() as Millis;

/// How long one good sweep vouches for the database.
pub(crate) const HEALTHY_FOR_MS: Millis = 5000;

/// Also how long processes have to attach after an outage before a task counts as unclaimable.
const UNCLAIMED_PERIOD_MS: Millis = 30_000;

pub(crate) async fn run(store: Arc<Shared>) {
    futures::join!(reap(&store), ring_alarms(&store), pass_turns(&store));
}

/// A process that has the file to itself knows that every claim in it died with the last one. This
/// must end before anything can claim those runs, or it would take a live claim for one of the
/// dead.
pub(crate) async fn expire_inherited(store: &Shared, among: &Among) -> Result<(), Failure> {
    if store.options.embedded && !store.db.is_shared() {
        expire(store, among, true, true).await
    } else {
        Ok(())
    }
}

async fn reap(store: &Shared) {
    let lease = store.options.lease.as_millis() as Millis;
    let (mut healthy_since, mut last_sweep) = (time::now(), time::now());
    let mut next_unclaimed_check = healthy_since + UNCLAIMED_PERIOD_MS;
    // An embedded store's restart is also its runner's, and a task that causes those must run out
    // of attempts.
    let mut blameless = !store.options.embedded;
    loop {
        tokio::time::sleep(PERIOD.min(store.options.lease / 4)).await;
        store.writer.send(Request::Backlog(None)).await;
        let now = time::now();
        let stalled = now - std::mem::replace(&mut last_sweep, now) > lease.max(HORIZON_MS);
        // While the store or its database was away nobody could renew, so holders get a lease's
        // time to come back.
        let swept = if stalled || now - healthy_since < lease {
            store.db.probe().await.map_err(Failure::from)
        } else {
            expire(
                store,
                &store.duty.among(),
                false,
                !blameless || now - healthy_since > 2 * lease,
            )
            .await
        };
        store.healthy_until.store(
            if swept.is_ok() {
                time::now() + HEALTHY_FOR_MS
            } else {
                0
            },
            Ordering::Relaxed,
        );
        if stalled || swept.is_err() {
            (healthy_since, blameless, next_unclaimed_check) =
                (now, true, now + UNCLAIMED_PERIOD_MS);
        } else if now >= next_unclaimed_check {
            next_unclaimed_check = now + UNCLAIMED_PERIOD_MS;
            // Both are left to servers. The purge finds what a crash or a race kept a delivery's
            // end from removing.
            if store.options.mode == Mode::Serving {
                fail_unclaimable(store).await.ok();
                store.db.purge_erased_runs().await.ok();
            }
        }
    }
}

async fn expire(store: &Shared, among: &Among, all: bool, charged: bool) -> Result<(), Failure> {
    let claims = store.db.expired_claims(all, among).await?;
    let expired = apply_each(
        store,
        claims,
        |(claim, _)| &claim.run_id,
        move |ledger, (claim, last_commit), now| ledger.expire(claim, *last_commit, charged, now),
    )
    .await;
    // A run that is left to a newer store says nothing about the health of this one.
    expired.or_else(|failure| {
        if failure.code == Code::NewerFormat {
            Ok(())
        } else {
            Err(failure)
        }
    })
}

async fn fail_unclaimable(store: &Shared) -> Result<(), Failure> {
    let (reply, served) = oneshot::channel();
    store.writer.send(Request::ServedQueues(reply)).await;
    let Ok(served) = served.await else {
        return Ok(());
    };
    apply_each(
        store,
        store.db.unclaimable(&served).await?,
        |claim| &claim.run_id,
        Ledger::give_up_waiting,
    )
    .await
}

async fn ring_alarms(store: &Shared) {
    loop {
        let now = time::now();
        let alarms = store
            .db
            .alarms(now + HORIZON_MS, &store.duty.among())
            .await
            .unwrap_or_default();
        let (due, later): (Vec<_>, Vec<_>) = alarms.into_iter().partition(|(_, at)| *at <= now);
        if due.is_empty()
            || apply_each(
                store,
                due,
                |(run_id, _)| run_id,
                |ledger, _, now| ledger.tick(now),
            )
            .await
            .is_err()
        {
            let next = later
                .first()
                .map_or(PERIOD, |(_, at)| Duration::from_millis((at - now) as u64));
            timeout(next.min(PERIOD), store.alarm_set.notified())
                .await
                .ok();
        }
    }
}

async fn pass_turns(store: &Shared) {
    loop {
        let among = store.duty.among();
        let due = store
            .mending(|| store.db.due_turns(&among))
            .await
            .unwrap_or_default();
        apply_each(
            store,
            due,
            |(run_id, _)| run_id,
            |ledger, (_, previous), now| ledger.take_turn(Some(previous), now),
        )
        .await
        .ok();
        timeout(2 * PERIOD, store.turn_passed.notified()).await.ok();
    }
}

/// Applies a rule for each item, all at once so that they share a flush.
async fn apply_each<T: Send + 'static>(
    store: &Shared,
    items: Vec<T>,
    run_id: fn(&T) -> &String,
    rule: impl Fn(&mut Ledger, &T, Millis) + Copy + Send + 'static,
) -> Result<(), Failure> {
    let apply = |item: T| async move {
        let run_id = run_id(&item).clone();
        store
            .writer
            .apply(&run_id, move |ledger, now| rule(ledger, &item, now))
            .await
    };
    join_all(items.into_iter().map(apply))
        .await
        .into_iter()
        .try_for_each(|outcome| outcome.map(drop))
}
