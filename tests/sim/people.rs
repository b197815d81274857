//! The user who starts, cancels and retries runs, and the reviewer who decides their approvals.

use std::time::Duration;

use retinue_agent::Conversation;
use retinue_ledger::{Command, Ledger};
use retinue_model::{NewRun, Opening, RunId, RunState};
use tokio::time::sleep;

use super::{chance, cluster::Cluster};

const TURNS: u32 = 3;
/// How often people look.
const GLANCE: Duration = Duration::from_millis(100);

/// Returns when the session's last run is over. A turn may be queued behind the one before.
pub async fn hold_a_conversation(cluster: &Cluster) {
    let mut previous = None;
    for turn in 1..=TURNS {
        let mut new = chance::new_run(&mut cluster.dice.rng(), &cluster.team, turn);
        if previous
            .as_ref()
            .is_some_and(|previous| can_be_retried(cluster, previous))
            && !cluster.dice.one_in(4)
        {
            new.context.retry_of = previous.clone();
            new.opening = Opening::retry();
        }
        start(cluster, &new, previous.as_ref()).await;
        let run_id = new.context.id;
        if cluster.dice.one_in(6) {
            sleep(cluster.dice.up_to(5 * GLANCE)).await;
            cluster
                .any_store()
                .apply(&run_id, Command::Cancel)
                .await
                .ok();
        }
        if turn == TURNS || cluster.dice.one_in(2) {
            while !cluster.database.rows().runs[&run_id].run.is_final() {
                sleep(GLANCE).await;
            }
        }
        previous = Some(run_id);
    }
}

fn can_be_retried(cluster: &Cluster, run_id: &RunId) -> bool {
    let rows = cluster.database.rows();
    let run = &rows.runs[run_id].run;
    let (RunState::Done { outcome, .. }, Some(prefix)) = (&run.state, &run.conversation) else {
        return false;
    };
    let mut conversation = Conversation::default();
    for record in rows.log.get(&prefix.conversation).into_iter().flatten() {
        conversation.replay(record.clone());
    }
    outcome.finish_reason().is_retryable() && conversation.can_be_retried(run_id)
}

async fn start(cluster: &Cluster, new: &NewRun, previous: Option<&RunId>) {
    while !cluster.database.rows().runs.contains_key(&new.context.id) {
        let previous = previous.map(|id| cluster.database.rows().runs[id].run.clone());
        let ledger = Ledger::open(new, previous.as_ref(), cluster.clock.now()).unwrap();
        if cluster.any_store().create(ledger).await.is_err() {
            sleep(GLANCE).await;
        }
    }
}

/// Goes on for ever.
pub async fn review(cluster: &Cluster) {
    loop {
        sleep(cluster.dice.up_to(2 * GLANCE)).await;
        if let Some((run_id, decision)) = next_decision(cluster) {
            cluster.any_store().apply(&run_id, decision).await.ok();
        }
    }
}

fn next_decision(cluster: &Cluster) -> Option<(RunId, Command)> {
    let rows = cluster.database.rows();
    let mut rng = cluster.dice.rng();
    let run = rows
        .runs
        .values()
        .find(|run| run.pending().next().is_some())?;
    let request = &rng.choice(Vec::from_iter(run.pending()))?.request;
    let decision = Box::new(chance::decision(&mut rng, request.kind));
    Some((
        run.run.id().clone(),
        Command::Decide {
            approval: request.id.clone(),
            decision,
        },
    ))
}
