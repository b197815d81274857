//! What nobody asks for: leases that ran out, timers that are due, and queued runs whose turn has
//! come.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use retinue_ledger::{Blame, Command};
use retinue_model::{Code, Failure, Millis, RunId};
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use super::{
    Among, DueTurn, Engine, Leases, Mode, OpenClaim,
    health::{self, Beginning, Steady},
    requests::Request,
};
use crate::Runners;

const PERIOD: Duration = Duration::from_millis(500);

/// Timers further off than this are left for a later sweep to find.
pub(super) const HORIZON_MS: Millis = 2 * PERIOD.as_millis() as Millis;

/// Also how long processes have to attach after an outage before a task counts as unclaimable.
const UNCLAIMED_PERIOD_MS: Millis = 30_000;

pub(super) async fn run(engine: Arc<Engine>) {
    futures::join!(
        health::keep_probing(&engine),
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
    let claims = engine.storage.open_claims(Leases::Any, among).await?;
    expire(engine, claims, Blame::Task).await
}

/// How often leases, and the database that keeps them, are looked at.
pub(super) fn lease_period(engine: &Engine) -> Duration {
    PERIOD.min(engine.options.lease / 4)
}

async fn watch_leases(engine: &Engine) {
    let mut last_unclaimed_check = engine.clock.now();
    loop {
        sleep(lease_period(engine)).await;
        engine.send(Request::CheckAllQueues).await;
        // A failure is logged where it happens, and the next pass finds the same tasks.
        expire_lapsed(engine).await.ok();
        let now = engine.clock.now();
        if let Some(steady) = engine.health.steady(now)
            && now - steady.since.max(last_unclaimed_check) >= UNCLAIMED_PERIOD_MS
            && engine.options.mode == Mode::Serving
        {
            last_unclaimed_check = now;
            fail_unclaimable(engine).await.ok();
        }
    }
}

async fn expire_lapsed(engine: &Engine) -> Result<(), Failure> {
    let asked_at = engine.clock.now();
    let claims = engine
        .storage
        .open_claims(Leases::Expired, &engine.among())
        .await?;
    // Judged after the query, which may itself have waited out an outage.
    let Some(Steady { since, began_with }) = engine.health.steady(engine.clock.now()) else {
        return Ok(());
    };
    // While the store or its database was away nobody could renew, so holders get a lease's time to
    // come back.
    let lease = engine.options.lease.as_millis() as Millis;
    let steady_for = asked_at - since;
    if steady_for < lease {
        return Ok(());
    }
    // An embedded store restarts with its runner, and a task that causes that must be given up.
    let died_with_runner =
        began_with == Beginning::Start && engine.options.runners == Runners::InThisProcess;
    let blame = if steady_for > 2 * lease || died_with_runner {
        Blame::Task
    } else {
        Blame::Store
    };
    expire(engine, claims, blame).await
}

async fn expire(engine: &Engine, claims: Vec<OpenClaim>, blame: Blame) -> Result<(), Failure> {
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
        // A run that is left to a newer store is no failure of this one.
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
    let passed = due.into_iter().map(|turn| pass_turn(engine, turn));
    join_all(passed).await.into_iter().collect()
}

/// A run that is stopped still takes its turn, to pass the conversation on.
async fn pass_turn(engine: &Engine, turn: DueTurn) -> Result<(), Failure> {
    if let Some(failure) = turn.reached_cap {
        engine
            .apply(&turn.run_id, Command::StopAtCap(failure))
            .await?;
    }
    let previous = Box::new(turn.previous);
    engine
        .apply(&turn.run_id, Command::TakeTurn { previous })
        .await?;
    Ok(())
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
