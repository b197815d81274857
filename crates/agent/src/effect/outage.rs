//! How an effect fails, and whether that may pass.

use std::time::Duration;

use retinue_model::{Dependency, Failure};

/// Why an effect has no result.
#[derive(Clone, Debug)]
pub struct CallError<F = Failure> {
    /// What stands if the task does not wait, or gives up.
    pub failure: F,
    /// Set if the cause may pass, and the effect is safe to repeat.
    pub outage: Option<Box<Outage>>,
}

/// Something that a task needs is away.
#[derive(Clone, Debug)]
pub struct Outage {
    /// What.
    pub dependency: Dependency,
    /// How that showed. It goes into events past every hook, so it never quotes a tool.
    pub reason: String,
    /// How far the attempt got.
    pub reach: Reach,
    /// How long it is worth waiting for.
    pub patience: Duration,
    /// How long it has asked to be left alone.
    pub retry_after: Option<Duration>,
    /// Set if the task only waits its turn under a rate limit: how long ago another got through.
    pub last_served: Option<Duration>,
}

/// How far an attempt got before it failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Nothing took the connection, as when an address is wrong.
    Unreachable,
    /// Something is there, and does not work now.
    Failing,
}

impl<F: From<Failure>> From<Failure> for CallError<F> {
    fn from(failure: Failure) -> Self {
        Self {
            failure: failure.into(),
            outage: None,
        }
    }
}
