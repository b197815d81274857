//! How long work may wait when nothing has gone wrong.
//!
//! The limits are well under the period of the store's sweeps, so only a wake-up can meet them.

use std::{collections::BTreeMap, sync::Mutex};

use retinue_mesh::lock;
use retinue_model::{Epoch, Millis, RunId, RunState, Task, TaskNumber, TaskState};

use super::{
    database::{Rows, RunRows},
    weather::Weather,
};

/// Room for a few dozen messages.
const AT_ONCE_MS: Millis = 100;
/// The store may defer a signal and the runner its commit, each by 150 ms.
const SIGNAL_MS: Millis = 300 + AT_ONCE_MS;

pub struct Promptness {
    weather: Weather,
    waiting_since: Mutex<BTreeMap<(RunId, Work), Millis>>,
}

/// Something that the rows say is to be done.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Work {
    Claim(TaskNumber, Epoch),
    Signal(u32),
    Alarm(Millis),
    Turn,
}

impl Promptness {
    pub fn new(weather: Weather) -> Self {
        Self {
            weather,
            waiting_since: Mutex::default(),
        }
    }

    pub fn check(&self, rows: &Rows, now: Millis) -> Result<(), String> {
        for (run_id, rows) in &rows.runs {
            if rows.run.state == RunState::Paused && rows.pending().next().is_none() {
                return Err(format!("run {run_id} is paused for nothing"));
            }
            if rows.run.state == RunState::Running && is_stuck(rows) {
                return Err(format!(
                    "run {run_id} cannot go on, and is not paused: {rows:?}"
                ));
            }
        }
        if self.weather == Weather::Stormy {
            return Ok(());
        }
        let mut waiting_since = lock(&self.waiting_since);
        let before = std::mem::take(&mut *waiting_since);
        for key in work_in(rows, now) {
            let since = before.get(&key).copied().unwrap_or(now);
            let (what, waited, limit) = match key.1 {
                Work::Claim(..) => ("a runnable task", now - since, AT_ONCE_MS),
                Work::Signal(_) => ("an unread signal", now - since, SIGNAL_MS),
                Work::Alarm(at) => ("a timer that is due", now - at.max(since), AT_ONCE_MS),
                Work::Turn => ("a run whose turn has come", now - since, AT_ONCE_MS),
            };
            if waited > limit {
                let tasks = &rows.runs[&key.0].tasks;
                return Err(format!(
                    "{what} has waited {waited} ms at {now}: {key:?} in {tasks:?}"
                ));
            }
            waiting_since.insert(key, since);
        }
        Ok(())
    }
}

fn work_in(rows: &Rows, now: Millis) -> Vec<(RunId, Work)> {
    let mut work = Vec::new();
    for (claim, row) in rows.tasks() {
        if row.task.state == TaskState::Runnable {
            work.push((claim.run_id.clone(), Work::Claim(claim.task, claim.epoch)));
        }
        let tasks = &rows.runs[&claim.run_id].tasks;
        let parent = row.task.parent.and_then(|parent| tasks.get(&parent));
        let is_awaited = parent.is_some_and(|parent| listens_for(&parent.task, claim.task));
        for signal in row
            .task
            .inbox
            .iter()
            .chain(row.task.end().filter(|_| is_awaited))
        {
            work.push((claim.run_id.clone(), Work::Signal(signal.number)));
        }
    }
    for (run_id, rows) in &rows.runs {
        if let Some(at) = rows.wake_at.filter(|at| *at <= now) {
            work.push((run_id.clone(), Work::Alarm(at)));
        }
    }
    work.extend(
        rows.due_turns()
            .into_iter()
            .map(|turn| (turn.run_id, Work::Turn)),
    );
    work
}

/// A parked parent sleeps through the end of a child that it is not waiting for.
fn listens_for(parent: &Task, child: TaskNumber) -> bool {
    parent.stop.is_none()
        && parent
            .wait()
            .is_none_or(|wait| wait.children.contains(&child))
}

fn is_stuck(rows: &RunRows) -> bool {
    let goes_on = |task: &Task| match &task.state {
        TaskState::Runnable | TaskState::Claimed(_) => true,
        TaskState::Parked(wait) => wait.wake_at.is_some(),
        TaskState::HeldBack | TaskState::Ended(_) => false,
    };
    !rows.tasks.values().any(|row| goes_on(&row.task)) && !rows.ledger().has_deferred_wake_up()
}
