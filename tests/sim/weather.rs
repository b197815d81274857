//! The one source of chance, and how often it makes things go wrong.

use std::{
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use fastrand::Rng;
use retinue_mesh::lock;
use tokio::time::{Instant, sleep};

pub const LEASE: Duration = Duration::from_secs(2);
/// A storm ends, so that every run can.
const STORM: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weather {
    Calm,
    /// Calm, except that the first wake-up of this kind vanishes.
    CalmBut(WakeUp),
    Stormy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WakeUp {
    /// A store tells a runner that a task which it holds has a signal.
    Signal,
    /// A store tells the others of work that it has no runner for.
    Hint,
}

pub struct Dice {
    rng: Mutex<Rng>,
    pub weather: Weather,
    pub began: Instant,
    has_dropped: AtomicBool,
}

impl Dice {
    pub fn new(seed: u64, weather: Weather) -> Self {
        Self {
            rng: Mutex::new(Rng::with_seed(seed)),
            weather,
            began: Instant::now(),
            has_dropped: AtomicBool::new(false),
        }
    }

    pub fn rng(&self) -> MutexGuard<'_, Rng> {
        lock(&self.rng)
    }

    pub fn one_in(&self, odds: u32) -> bool {
        self.rng().u32(..odds) == 0
    }

    /// Whether a fault strikes, which it does once in `odds` during a storm.
    pub fn strikes(&self, odds: u32) -> bool {
        self.weather == Weather::Stormy && self.began.elapsed() < STORM && self.one_in(odds)
    }

    /// Whether this is the wake-up to drop on purpose.
    pub fn drops(&self, wake_up: WakeUp) -> bool {
        self.weather == Weather::CalmBut(wake_up) && !self.has_dropped.swap(true, Ordering::Relaxed)
    }

    pub fn up_to(&self, longest: Duration) -> Duration {
        Duration::from_millis(self.rng().u64(..=longest.as_millis() as u64))
    }

    /// The time that a message or a query takes. In a storm it can be more than a lease.
    pub async fn travel(&self) {
        let longest = if self.strikes(200) {
            2 * LEASE
        } else {
            Duration::from_millis(1)
        };
        sleep(self.up_to(longest)).await;
    }
}
