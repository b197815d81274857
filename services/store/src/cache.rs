//! The ledgers that this store wrote last, so that a busy run is written without being read.
//!
//! An entry may be stale, since another store may have written the run since. That is safe: a write
//! from a stale ledger is refused by its version, and is then made again from a fresh one.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use retinue_proto::api::RunState;

use crate::Ledger;

const IDLE_RUN: Duration = Duration::from_secs(30);

/// Long enough to answer a follower that subscribed just as the run ended or paused.
const SETTLED_RUN: Duration = Duration::from_millis(500);

pub(crate) struct Cache {
    entries: HashMap<String, (Box<Ledger>, Instant)>,
    last_purge: Instant,
}

impl Cache {
    pub fn new() -> Self {
        Self {
            entries: HashMap::new(),
            last_purge: Instant::now(),
        }
    }

    pub fn get(&self, run_id: &str) -> Option<&Ledger> {
        self.entries.get(run_id).map(|(ledger, _)| &**ledger)
    }

    pub fn take(&mut self, run_id: &str) -> Option<Box<Ledger>> {
        self.entries.remove(run_id).map(|(ledger, _)| ledger)
    }

    pub fn put(&mut self, run_id: String, ledger: Box<Ledger>) {
        let life = if ledger.is_final() || ledger.stored().state() == RunState::Paused {
            SETTLED_RUN
        } else {
            IDLE_RUN
        };
        self.entries.insert(run_id, (ledger, Instant::now() + life));
    }

    pub fn purge(&mut self) {
        let now = Instant::now();
        if now > self.last_purge + SETTLED_RUN / 2 {
            self.entries.retain(|_, (_, until)| *until > now);
            self.last_purge = now;
        }
    }
}
