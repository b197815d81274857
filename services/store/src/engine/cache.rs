//! The ledgers that this store wrote last, so that a busy run is written without being read.
//!
//! An entry may be stale, since another store may have written the run since. That is safe: a write
//! from a stale ledger is refused by its version, and is then made again from a fresh one.

use std::{collections::HashMap, time::Duration};

use retinue_ledger::Ledger;
use retinue_model::{RunId, RunState};
use tokio::time::Instant;

use super::backlog::is_in_line;

const RUN_AT_WORK: Duration = Duration::from_secs(30);

/// Long enough to answer a follower that subscribed just as the run ended or paused.
const RUN_AT_REST: Duration = Duration::from_millis(500);

pub(super) struct Cache {
    entries: HashMap<RunId, Entry>,
    last_purge: Instant,
}

struct Entry {
    ledger: Box<Ledger>,
    until: Instant,
}

impl Cache {
    pub fn new() -> Self {
        Self {
            entries: HashMap::new(),
            last_purge: Instant::now(),
        }
    }

    pub fn get(&self, run_id: &str) -> Option<&Ledger> {
        self.entries.get(run_id).map(|entry| &*entry.ledger)
    }

    pub fn take(&mut self, run_id: &RunId) -> Option<Box<Ledger>> {
        self.entries.remove(run_id).map(|entry| entry.ledger)
    }

    /// Forgets a ledger that has no runnable task in a line of the backlog where one is expected.
    /// With nothing to claim it would never be written, so no version check would find it stale.
    pub fn doubt(&mut self, run_id: &RunId, line: &str) {
        let has_task = |ledger: &Ledger| {
            ledger
                .runnable()
                .any(|task| is_in_line(&task.spec.queue, line))
        };
        if !self.get(run_id.as_str()).is_some_and(has_task) {
            self.entries.remove(run_id);
        }
    }

    pub fn put(&mut self, run_id: RunId, ledger: Box<Ledger>) {
        let is_at_rest = ledger.run().is_final() || ledger.run().state == RunState::Paused;
        let life = if is_at_rest { RUN_AT_REST } else { RUN_AT_WORK };
        self.entries.insert(
            run_id,
            Entry {
                ledger,
                until: Instant::now() + life,
            },
        );
    }

    pub fn purge(&mut self) {
        let now = Instant::now();
        if now > self.last_purge + RUN_AT_REST / 2 {
            self.entries.retain(|_, entry| entry.until > now);
            self.last_purge = now;
        }
    }
}
