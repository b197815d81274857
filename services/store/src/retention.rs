//! Deleting what finished long ago.
//!
//! A session's later runs need the log of its earlier ones, so a session goes whole, by the age of
//! its last run.

use std::{sync::Arc, time::Duration};

use retinue_model::{ApprovalId, Failure, Millis, RunId};
use retinue_proto::time;
use tokio::time::{Instant, sleep};

use crate::{Shared, db::SessionKey};

/// Small, because on SQLite every commit waits while one batch is deleted.
const BATCH: usize = 100;

const LONGEST_REST: Duration = Duration::from_secs(600);

const PURGE_PERIOD: Duration = Duration::from_secs(30);

/// Finds what a crash or a race kept the end of a deleted run's last delivery from removing.
pub(crate) async fn purge(store: Arc<Shared>) {
    loop {
        sleep(PURGE_PERIOD).await;
        store.db.purge_erased_runs().await.ok();
    }
}

pub(crate) async fn run(store: Arc<Shared>) {
    let Some(shortest) = store
        .options
        .retention
        .into_iter()
        .chain(store.options.decision_retention)
        .min()
    else {
        return;
    };
    let cutoff = |retention: Duration| time::now() - retention.as_millis() as Millis;
    loop {
        // A failure is logged where it happens, and the next pass starts over.
        if let Some(retention) = store.options.retention {
            delete_runs(&store, cutoff(retention)).await.ok();
        }
        if let Some(retention) = store.options.decision_retention {
            delete_decisions(&store, cutoff(retention)).await.ok();
        }

        sleep((shortest / 4).min(LONGEST_REST)).await;
    }
}

async fn delete_decisions(store: &Shared, cutoff: Millis) -> Result<(), Failure> {
    let before = String::from(ApprovalId::boundary(cutoff));
    loop {
        let began = Instant::now();
        if store.db.erase_decisions(&before).await? == 0 {
            return Ok(());
        }
        sleep(2 * began.elapsed()).await;
    }
}

async fn delete_runs(store: &Shared, cutoff: Millis) -> Result<(), Failure> {
    let before = String::from(RunId::boundary(cutoff));
    let mut after = String::new();
    loop {
        let began = Instant::now();
        let page = store
            .engine
            .repairing(|| store.db.last_finished_runs(&after, &before, BATCH))
            .await?;
        let mut runs = page.items;
        runs.retain(|run| run.finished_at().is_some_and(|at| at < cutoff));
        let mut without_session = Vec::new();
        for last in &runs {
            let Some(session) = SessionKey::of(&last.context) else {
                without_session.push(last.id().as_str());
                continue;
            };
            match store.db.erase_session(session, last.id()).await {
                // The session has just been given another run.
                Err(error) if error.is_refusal() => {}
                erased => erased?,
            }
        }
        if !without_session.is_empty() {
            store.db.erase_runs(&without_session).await?;
        }
        if !runs.is_empty() {
            tracing::debug!(
                count = runs.len(),
                "deleted runs and sessions that are past retention"
            );
            store.db.collect_files().await?;
            store.db.scrub().await;
        }
        match page.next {
            Some(last) => after = last,
            None => return Ok(store.db.drop_deliveries_of_erased_runs(&before).await?),
        }
        // Resting twice as long as it worked leaves the database to the queue most of the time.
        sleep(2 * began.elapsed()).await;
    }
}
