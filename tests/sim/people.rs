//! The user who starts and cancels runs, and the reviewer who decides their approvals.

use std::time::Duration;

use retinue_ledger::{Command, Ledger};
use retinue_model::{NewRun, RunId};
use tokio::time::sleep;

use super::{chance, cluster::Cluster};

const TURNS: u32 = 3;
/// How often people look.
const GLANCE: Duration = Duration::from_millis(100);

/// Returns when the session's last run is over. A turn may be queued behind the one before.
pub async fn hold_a_conversation(cluster: &Cluster) {
    let mut previous = None;
    for turn in 1..=TURNS {
        let new = chance::new_run(&mut cluster.dice.rng(), &cluster.team, turn);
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
