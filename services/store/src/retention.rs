//! Deleting what finished long ago.
//!
//! A session's later runs need the log of its earlier ones, so a session goes whole, by the age of its last run.

use std::{sync::Arc, time::Duration};

use retinue_proto::{
    Failure, ids,
    time::{self, Millis},
};
use tokio::time::{Instant, sleep};

use crate::{Ledger, Shared, sessions::bare};

/// Small, because on SQLite every commit waits while one batch is deleted.
const BATCH: usize = 100;

const LONGEST_REST: Duration = Duration::from_secs(600);

pub(crate) async fn run(store: Arc<Shared>) {
    let Some(retention) = store.options.retention else { return };
    loop {
        // A failure is logged where it happens, and the next pass starts over.
        pass(&store, time::now() - retention.as_millis() as Millis).await.ok();
        sleep((retention / 4).min(LONGEST_REST)).await;
    }
}

async fn pass(store: &Shared, cutoff: Millis) -> Result<(), Failure> {
    let (mut after, before) = (String::new(), ids::runs_before(cutoff));
    loop {
        let began = Instant::now();
        let page = store.db.last_finished_runs(&after, &before, BATCH).await?;
        let runs: Vec<_> = page.items.into_iter().map(bare).collect();
        let (alone, in_sessions): (Vec<_>, Vec<_>) = runs
            .iter()
            .filter(|run| run.stored().finished_at < cutoff)
            .partition(|run| run.context().session_id.is_empty());
        if !alone.is_empty() {
            store.db.erase_runs(&alone.into_iter().map(Ledger::id).collect::<Vec<_>>()).await?;
        }
        for last in in_sessions {
            match store.db.erase_session(last.tenant(), &last.context().session_id, last.id()).await {
                // The session has just been given another run.
                Err(error) if error.is_refusal() => {}
                erased => erased?,
            }
        }
        match runs.last().filter(|_| page.more) {
            Some(last) => last.id().clone_into(&mut after),
            None => return Ok(()),
        }
        // Resting twice as long as it worked leaves the database to the queue most of the time.
        sleep(2 * began.elapsed()).await;
    }
}
