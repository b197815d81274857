//! Why a request has no answer, and whether that is worth waiting out.

use std::time::Duration;

use retinue_agent::{CallError, Outage, Reach};
use retinue_model::{Dependency, Failure};

/// An error, with what it shows of the server. `E` is plain text until its code is known.
#[derive(Clone, Debug)]
pub(crate) struct Fault<E = Failure> {
    pub error: E,
    /// `None` if the server has answered, or the fault is in the configuration.
    pub absence: Option<Absence>,
}

/// How a server is away. The words are ours, and never the server's.
#[derive(Clone, Debug)]
pub(crate) enum Absence {
    /// Nothing was sent.
    Unreachable(String),
    /// The request may have been carried out.
    Failing(String),
    /// The same, and the server has said how long to wait.
    Busy(String, Duration),
    /// The same, and its time ran out.
    Silent,
}

impl<E> Fault<E> {
    pub fn away(error: E, absence: Absence) -> Self {
        Self {
            error,
            absence: Some(absence),
        }
    }

    pub fn map<F>(self, convert: impl FnOnce(E) -> F) -> Fault<F> {
        Fault {
            error: convert(self.error),
            absence: self.absence,
        }
    }

    pub fn was_never_sent(&self) -> bool {
        matches!(self.absence, Some(Absence::Unreachable(_)))
    }
}

impl Fault {
    /// For a request that is safe to repeat.
    pub fn awaiting(self, dependency: Dependency, patience: Duration) -> CallError {
        let outage = self.absence.map(|absence| {
            let mut retry_after = None;
            let (reach, reason) = match absence {
                Absence::Busy(reason, wait) => {
                    retry_after = Some(wait);
                    (Reach::Failing, reason)
                }
                Absence::Unreachable(reason) => (Reach::Unreachable, reason),
                Absence::Failing(reason) => (Reach::Failing, reason),
                Absence::Silent => (Reach::Failing, "it did not answer in time".to_owned()),
            };
            Box::new(Outage {
                dependency,
                reason,
                reach,
                patience,
                retry_after,
                last_served: None,
            })
        });
        CallError {
            failure: self.error,
            outage,
        }
    }
}

impl<E> From<E> for Fault<E> {
    fn from(error: E) -> Self {
        Self {
            error,
            absence: None,
        }
    }
}

impl Absence {
    /// A plain 500 is left out: it mostly says that this request made the server fail, which is
    /// for the model to hear.
    pub fn of_status(status: u16, retry_after: Option<Duration>) -> Option<Self> {
        let reason = format!("HTTP {status}");
        matches!(status, 429 | 502..=504).then_some(match retry_after {
            Some(wait) => Self::Busy(reason, wait),
            None => Self::Failing(reason),
        })
    }

    pub fn broken() -> Self {
        Self::Failing("the connection broke".to_owned())
    }
}
