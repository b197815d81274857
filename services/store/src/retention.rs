//! Deleting what finished long ago.
//!
//! A session's later runs need the log of its earlier ones, so a session goes whole, by the age of
//! its last run.

use std::{sync::Arc, time::Duration};

use retinue_proto::{
    Failure, ids,
    time::{self, Millis},
};
use tokio::time::{Instant, sleep};

use crate::{Ledger, Shared, db::SessionKey, sessions::bare};

/// Small, because on SQLite every commit waits while one batch is deleted.
const BATCH: usize = 100;

const LONGEST_REST: Duration = Duration::from_secs(600);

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
    let before = ids::approvals_before(cutoff);
    loop {
        let began = Instant::now();
        if store.db.erase_decisions(&before).await? == 0 {
            return Ok(());
        }
        sleep(2 * began.elapsed()).await;
    }
}

async fn delete_runs(store: &Shared, cutoff: Millis) -> Result<(), Failure> {
    let (mut after, before) = (String::new(), ids::runs_before(cutoff));
    loop {
        let began = Instant::now();
        let page = store
            .mending(|| store.db.last_finished_runs(&after, &before, BATCH))
            .await?;
        let runs: Vec<_> = page.items.into_iter().map(bare).collect();
        let (alone, in_sessions): (Vec<_>, Vec<_>) = runs
            .iter()
            .filter(|run| run.stored().finished_at < cutoff)
            .partition(|run| run.context().session_id.is_empty());
        let deletes = !alone.is_empty() || !in_sessions.is_empty();
        if !alone.is_empty() {
            store
                .db
                .erase_runs(&alone.into_iter().map(Ledger::id).collect::<Vec<_>>())
                .await?;
        }
        for last in in_sessions {
            match store
                .db
                .erase_session(SessionKey::of(last.context()), last.id())
                .await
            {
                // The session has just been given another run.
                Err(error) if error.is_refusal() => {}
                erased => erased?,
            }
        }
        if deletes {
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
