//! Whether the database works, and since when it has.

use std::{sync::Mutex, time::Duration};

use retinue_mesh::lock;
use retinue_model::{Failure, Millis};
use tokio::time::sleep;

use super::{Engine, sweeper};

/// How long one good probe vouches for the database, so that one which hangs counts as down.
const HEALTHY_FOR_MS: Millis = 5000;

/// A probe that is this late proves nothing even under a short lease: timers are not that exact.
const SHORTEST_GAP_MS: Millis = 500;

pub(super) struct Health {
    state: Mutex<State>,
    /// A longer time between two good probes may have kept a lease from being renewed.
    longest_gap: Millis,
}

#[derive(Clone, Copy)]
enum State {
    Up { steady: Steady, last_probe: Millis },
    Down,
}

/// A stretch of time in which leases could always be renewed.
#[derive(Clone, Copy)]
pub(super) struct Steady {
    pub since: Millis,
    pub began_with: Beginning,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Beginning {
    Start,
    Recovery,
}

impl Health {
    pub fn new(lease: Duration, now: Millis) -> Self {
        let steady = Steady {
            since: now,
            began_with: Beginning::Start,
        };
        Self {
            state: Mutex::new(State::Up {
                steady,
                last_probe: now,
            }),
            longest_gap: (lease.as_millis() as Millis / 2).max(SHORTEST_GAP_MS),
        }
    }

    pub fn is_good(&self, now: Millis) -> bool {
        match *lock(&self.state) {
            State::Up { last_probe, .. } => now - last_probe < HEALTHY_FOR_MS,
            State::Down => false,
        }
    }

    /// The stretch that reaches up to now, if there is one.
    pub fn steady(&self, now: Millis) -> Option<Steady> {
        match *lock(&self.state) {
            State::Up { steady, last_probe } if now - last_probe <= self.longest_gap => {
                Some(steady)
            }
            _ => None,
        }
    }

    fn note_answer(&self, now: Millis) {
        let recovered = Steady {
            since: now,
            began_with: Beginning::Recovery,
        };
        let steady = self.steady(now).unwrap_or(recovered);
        let before = std::mem::replace(
            &mut *lock(&self.state),
            State::Up {
                steady,
                last_probe: now,
            },
        );
        if let State::Down = before {
            tracing::info!(
                "the database answers again; no task is taken from its holder for a lease"
            );
        }
    }
}

pub(super) async fn keep_probing(engine: &Engine) {
    loop {
        sleep(sweeper::lease_period(engine)).await;
        match engine.storage.probe().await.map_err(Failure::from) {
            Ok(()) => engine.health.note_answer(engine.clock.now()),
            Err(_) => *lock(&engine.health.state) = State::Down,
        }
    }
}
