//! The life of one claim in this process, from its assignment until its slot is free.

use opentelemetry::{Context, context::FutureExt};
use retinue_mesh::telemetry;
use std::sync::Arc;

use retinue_model::{
    Assignment, Claim, ClaimStatus, Code, Commit, Conclusion, Failure, Next, RunContext, Trace,
};

use crate::{Shared, claims::Holding, driver::Driver, loading};

/// Thousands of tasks wait for their models at once. So what a task needs only in passing is boxed,
/// and is not part of the future that it waits in.
pub(crate) fn spawn(runner: &Arc<Shared>, assignment: Box<Assignment>) {
    // Registered before the next message is read, which may be news of this claim.
    let holding = Holding::new(runner.clone(), &assignment);
    let slot = Slot {
        runner: runner.clone(),
        claim: assignment.claim.clone(),
        connection: runner.link.connection(),
        is_freed: false,
    };
    runner.drivers.spawn(async move {
        let run = assignment.run.clone();
        let run_id = run.id.as_str();
        let task = assignment.claim.task.0;
        tracing::debug!(run_id, trace_id = trace_id(&run), task, "claimed a task");
        if let Err(failure) = drive(holding, slot, assignment).await {
            // Its lease runs out, which counts as an attempt, so a fault that persists ends the
            // task.
            tracing::error!(
                run_id,
                trace_id = trace_id(&run),
                task,
                "giving up a task: {failure}"
            );
        }
    });
}

/// Tells the store that a slot is free, unless the commit that freed it did.
struct Slot {
    runner: Arc<Shared>,
    claim: Claim,
    connection: u64,
    is_freed: bool,
}

impl Drop for Slot {
    fn drop(&mut self) {
        if !self.is_freed || self.connection != self.runner.link.connection() {
            self.runner.link.report_dropped(self.claim.clone());
        }
    }
}

async fn drive(
    mut holding: Holding,
    mut slot: Slot,
    assignment: Box<Assignment>,
) -> Result<(), Failure> {
    if let Some(predecessor) = holding.predecessor.take() {
        predecessor.await.ok();
    }
    let Some(mut driver) = Box::pin(prepare(&slot.runner, &holding, assignment)).await? else {
        return Ok(());
    };
    match driver.work(&mut holding).await? {
        ClaimStatus::Released => {
            slot.is_freed = true;
            // Before the claim is let go, since the task's next driver waits for that.
            driver.keep_conversation();
            drop(holding);
        }
        ClaimStatus::Lost => {
            drop(holding);
            drop(slot);
            Box::pin(driver.hand_in_late_results()).await;
        }
        ClaimStatus::Cancelled | ClaimStatus::Held => {
            drop(holding);
            drop(slot);
        }
    }
    Ok(())
}

/// `None` if the task's log cannot be read, and its run has been failed for that.
async fn prepare(
    runner: &Arc<Shared>,
    holding: &Holding,
    assignment: Box<Assignment>,
) -> Result<Option<Box<Driver>>, Failure> {
    let run = assignment.run.clone();
    let stop = assignment.stop.clone();
    let parent = match (&runner.resources.tracing, &run.trace) {
        (Some(_), Some(trace)) => {
            telemetry::under(&run, trace.agent_span(assignment.spec.started_by()))
        }
        _ => Context::new(),
    };
    if let (Some(tracing), Some(queued_at)) = (&runner.resources.tracing, assignment.queued_at) {
        tracing.record_wait("queue task", queued_at, &parent);
    }
    match loading::machine(runner, *assignment)
        .with_context(parent)
        .await
    {
        Ok(machine) => Ok(Some(Box::new(Driver::new(
            runner.clone(),
            run,
            holding,
            machine,
        )))),
        Err(failure) if failure.code == Code::DataDamaged => {
            fail_unread(runner, holding.claim.clone(), stop, failure).await?;
            Ok(None)
        }
        Err(failure) => Err(failure),
    }
}

/// A task whose log cannot be read fails its run. It is then claimed to be closed, and ends with
/// nothing written.
async fn fail_unread(
    runner: &Shared,
    claim: Claim,
    stop: Option<Conclusion>,
    failure: Failure,
) -> Result<(), Failure> {
    tracing::error!(run_id = claim.run_id.as_str(), "failing a run: {failure}");
    let mut commit = Commit::empty(claim);
    commit.sequence = 1;
    match stop {
        Some(conclusion) => commit.next = Next::End(Box::new(conclusion.into())),
        None => commit.fail_run = Some(failure),
    }
    runner.link.commit(commit).await?;
    Ok(())
}

/// For log lines, so that an operator can go from one to the run's trace.
pub(crate) fn trace_id(run: &RunContext) -> Option<String> {
    run.trace.as_ref().map(Trace::hex_id)
}
