//! The time of day, which a simulation replaces.

use retinue_proto::time::{self, Millis};
use tokio::time::Instant;

/// Where the store's engine and the runners get the time that they write down.
#[derive(Clone, Copy, Debug)]
pub enum Clock {
    /// The machine's clock.
    System,
    /// The runtime's clock, counted from this instant. It stands still when Tokio's time is paused.
    Runtime(Instant),
}

impl Clock {
    /// The time now.
    pub fn now(self) -> Millis {
        match self {
            Self::System => time::now(),
            Self::Runtime(origin) => origin.elapsed().as_millis() as Millis,
        }
    }
}

/// Sleeps until `at`, or for ever without one.
pub async fn sleep_until_some(at: Option<Instant>) {
    match at {
        Some(at) => tokio::time::sleep_until(at).await,
        None => std::future::pending().await,
    }
}
