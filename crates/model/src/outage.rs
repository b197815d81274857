//! Waiting for something outside that is away.

use retinue_proto::{
    api::{self, WaitKind},
    time::{self, Millis},
};

/// What a task can wait for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Dependency {
    /// Its kind.
    pub kind: WaitKind,
    /// Its name among those of its kind.
    pub name: String,
}

/// A task has begun to wait out an outage.
#[derive(Clone, Debug, PartialEq)]
pub struct WaitBegan {
    /// What is away.
    pub dependency: Dependency,
    /// How that showed.
    pub reason: String,
    /// Since when.
    pub since: Millis,
    /// When the task will give up.
    pub until: Millis,
}

/// That wait is over.
#[derive(Clone, Debug, PartialEq)]
pub struct WaitEnded {
    /// What was away.
    pub dependency: Dependency,
    /// False if the task gave up, or has no more use for it.
    pub answered: bool,
}

impl Dependency {
    /// Names one.
    pub fn new(kind: WaitKind, name: impl Into<String>) -> Self {
        Self {
            kind,
            name: name.into(),
        }
    }
}

impl From<WaitBegan> for api::Wait {
    fn from(began: WaitBegan) -> Self {
        Self {
            kind: began.dependency.kind.into(),
            name: began.dependency.name,
            reason: began.reason,
            since: Some(time::timestamp(began.since)),
            until: Some(time::timestamp(began.until)),
            subagent: None,
        }
    }
}

impl From<api::Wait> for WaitBegan {
    fn from(wait: api::Wait) -> Self {
        Self {
            dependency: Dependency::new(wait.kind(), wait.name),
            reason: wait.reason,
            since: wait.since.map_or(0, time::millis),
            until: wait.until.map_or(0, time::millis),
        }
    }
}

impl From<WaitEnded> for api::WaitDone {
    fn from(ended: WaitEnded) -> Self {
        Self {
            kind: ended.dependency.kind.into(),
            name: ended.dependency.name,
            answered: ended.answered,
        }
    }
}

impl From<api::WaitDone> for WaitEnded {
    fn from(done: api::WaitDone) -> Self {
        Self {
            answered: done.answered,
            dependency: Dependency::new(done.kind(), done.name),
        }
    }
}
