//! Which runs a store moves forward.
//!
//! A server's store looks after all of them. One that is started for a single command must leave
//! the others alone: they would go on under that command's configuration, and nobody would be
//! watching.

use std::{collections::BTreeSet, sync::Mutex};

use retinue_mesh::lock;
use retinue_model::{Failure, RunId};

use super::{Among, Engine, requests::Request, sweeper};

/// What a store does without being asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// It hands out the tasks of every run, and deletes old ones.
    Serving,
    /// It hands out the tasks of only those runs that it is asked to start, watch, cancel or decide
    /// for.
    OneCommand,
    /// Nothing: it is only looked at.
    Passive,
}

pub(super) enum Duty {
    AllRuns,
    Adopted {
        run_ids: Mutex<BTreeSet<RunId>>,
        /// Held during an adoption, so that a second one of the same run cannot expire the first
        /// one's claims.
        adopting: tokio::sync::Mutex<()>,
    },
}

impl Duty {
    pub fn new(mode: Mode) -> Self {
        match mode {
            Mode::Serving => Self::AllRuns,
            Mode::OneCommand | Mode::Passive => Self::Adopted {
                run_ids: Mutex::default(),
                adopting: tokio::sync::Mutex::default(),
            },
        }
    }

    pub fn covers(&self, run_id: &RunId) -> bool {
        match self {
            Self::AllRuns => true,
            Self::Adopted { run_ids, .. } => lock(run_ids).contains(run_id),
        }
    }
}

impl Engine {
    /// The runs that this store moves forward.
    pub(crate) fn among(&self) -> Among {
        match &self.duty {
            Duty::AllRuns => Among::All,
            Duty::Adopted { run_ids, .. } => Among::Only(lock(run_ids).iter().cloned().collect()),
        }
    }

    /// Makes a run one that this store moves forward, if it is not already.
    pub(crate) async fn adopt(&self, run_id: &RunId) -> Result<(), Failure> {
        let Duty::Adopted { run_ids, adopting } = &self.duty else {
            return Ok(());
        };
        let _alone = adopting.lock().await;
        if self.options.mode == Mode::Passive || self.duty.covers(run_id) {
            return Ok(());
        }
        sweeper::expire_inherited(self, &Among::Only(vec![run_id.clone()])).await?;
        lock(run_ids).insert(run_id.clone());
        self.send(Request::CheckAllQueues).await;
        self.alarm_set.notify_one();
        self.turn_passed.notify_one();
        Ok(())
    }
}
