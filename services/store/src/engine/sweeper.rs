//! What nobody asks for: leases that ran out, timers that are due, and queued runs whose turn has
//! come.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::future::join_all;
use retinue_ledger::{Blame, Command};
use retinue_model::{Code, Failure, Millis, RunId};
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use super::{Among, DueTurn, Engine, Leases, Mode, OpenClaim, requests::Request};
use crate::Runners;

const PERIOD: Duration = Duration::from_millis(500);

/// Timers further off than this are left for a later sweep to find.
pub(super) const HORIZON_MS: Millis = 2 * PERIOD.as_millis() as Millis;

/// How long one good sweep vouches for the database.
pub(super) const HEALTHY_FOR_MS: Millis = 5000;

/// Also how long processes have to attach after an outage before a task counts as unclaimable.
const UNCLAIMED_PERIOD_MS: Millis = 30_000;

pub(super) async fn run(engine: Arc<Engine>) {
    futures::join!(
        watch_leases(&engine),
        ring_alarms(&engine),
        pass_turns(&engine)
    );
}

/// A process that has the file to itself knows that every claim in it died with the last one. This
/// must end before anything can claim those runs, or it would take a live claim for a dead one.
pub(super) async fn expire_inherited(engine: &Engine, among: &Among) -> Result<(), Failure> {
    if engine.options.runners == Runners::Elsewhere || engine.storage.is_shared() {
        return Ok(());
    }
    expire(engine, among, Leases::Any, Blame::Task).await
}

async fn watch_leases(engine: &Engine) {
    let lease = engine.options.lease.as_millis() as Millis;
    let mut last_sweep = engine.clock.now();
    let mut healthy_since = last_sweep;
    let mut next_unclaimed_check = last_sweep + UNCLAIMED_PERIOD_MS;
    // An embedded store restarts with its runner, and a task that causes that must be given up.
    let mut blame_after_gap = match engine.options.runners {
        Runners::InThisProcess => Blame::Task,
        Runners::Elsewhere => Blame::Store,
    };
    loop {
        sleep(PERIOD.min(engine.options.lease / 4)).await;
        engine.send(Request::CheckAllQueues).await;
        let now = engine.clock.now();
        let has_stalled = now - last_sweep > lease.max(HORIZON_MS);
        last_sweep = now;

        // While the store or its database was away nobody could renew, so holders get a lease's
        // time to come back.
        let healthy_for = now - healthy_since;
        let swept = if has_stalled || healthy_for < lease {
            engine.storage.probe().await.map_err(Failure::from)
        } else {
            let blame = if healthy_for > 2 * lease {
                Blame::Task
            } else {
                blame_after_gap
            };
            expire(engine, &engine.among(), Leases::Expired, blame).await
        };
        let healthy_until = if swept.is_ok() {
            engine.clock.now() + HEALTHY_FOR_MS
        } else {
            0
        };
        let was_healthy = engine.healthy_until.swap(healthy_until, Ordering::Relaxed) != 0;
        if swept.is_ok() && !was_healthy {
            tracing::info!(
                "the database answers again; no task is taken from its holder for a lease"
            );
        }

        if has_stalled || swept.is_err() {
            healthy_since = now;
            blame_after_gap = Blame::Store;
            next_unclaimed_check = now + UNCLAIMED_PERIOD_MS;
        } else if now >= next_unclaimed_check && engine.options.mode == Mode::Serving {
            next_unclaimed_check = now + UNCLAIMED_PERIOD_MS;
            fail_unclaimable(engine).await.ok();
        }
    }
}

async fn expire(
    engine: &Engine,
    among: &Among,
    leases: Leases,
    blame: Blame,
) -> Result<(), Failure> {
    let claims = engine.storage.open_claims(leases, among).await?;
    let commands = claims.into_iter().map(|OpenClaim { claim, last_commit }| {
        (
            claim.run_id.clone(),
            Command::ExpireLease {
                claim,
                last_commit,
                blame,
            },
        )
    });
    match apply_all(engine, commands).await {
        // A run that is left to a newer store says nothing about the health of this one.
        Err(failure) if failure.code == Code::NewerFormat => Ok(()),
        outcome => outcome,
    }
}

async fn fail_unclaimable(engine: &Engine) -> Result<(), Failure> {
    let (reply, served) = oneshot::channel();
    engine.send(Request::ServedQueues(reply)).await;
    let Ok(served) = served.await else {
        return Ok(());
    };
    let overdue = engine.storage.unclaimable(&served).await?;
    let commands = overdue.into_iter().map(|claim| {
        let run_id = claim.run_id.as_str();
        tracing::warn!(
            run_id,
            task = claim.task.0,
            "no process has offered to run a task"
        );
        (claim.run_id.clone(), Command::GiveUpWaiting(claim))
    });
    apply_all(engine, commands).await
}

async fn ring_alarms(engine: &Engine) {
    loop {
        let pause = ring_due_alarms(engine).await.unwrap_or(PERIOD);
        if !pause.is_zero() {
            timeout(pause, engine.alarm_set.notified()).await.ok();
        }
    }
}

/// Returns how long to wait before looking again.
async fn ring_due_alarms(engine: &Engine) -> Result<Duration, Failure> {
    let now = engine.clock.now();
    let alarms = engine
        .storage
        .alarms(now + HORIZON_MS, &engine.among())
        .await?;
    let (due, later): (Vec<_>, Vec<_>) = alarms.into_iter().partition(|alarm| alarm.at <= now);
    if !due.is_empty() {
        let ticks = due.into_iter().map(|alarm| (alarm.run_id, Command::Tick));
        if apply_all(engine, ticks).await.is_ok() {
            return Ok(Duration::ZERO);
        }
    }
    let until_next = later
        .first()
        .map(|alarm| Duration::from_millis((alarm.at - now) as u64));
    Ok(until_next.map_or(PERIOD, |wait| wait.min(PERIOD)))
}

async fn pass_turns(engine: &Engine) {
    loop {
        // A failure is logged where it happens, and the next pass finds the same runs.
        pass_due_turns(engine).await.ok();
        timeout(2 * PERIOD, engine.turn_passed.notified())
            .await
            .ok();
    }
}

async fn pass_due_turns(engine: &Engine) -> Result<(), Failure> {
    let among = engine.among();
    let due = engine
        .repairing(|| engine.storage.due_turns(&among))
        .await?;
    let commands = due.into_iter().map(|DueTurn { run_id, previous }| {
        (
            run_id,
            Command::TakeTurn {
                previous: Box::new(previous),
            },
        )
    });
    apply_all(engine, commands).await
}

/// Applies them all at once, so that they share a flush.
async fn apply_all(
    engine: &Engine,
    commands: impl Iterator<Item = (RunId, Command)>,
) -> Result<(), Failure> {
    let applied =
        commands.map(|(run_id, command)| async move { engine.apply(&run_id, command).await });
    for outcome in join_all(applied).await {
        outcome?;
    }
    Ok(())
}
