//! How far a step or a call gets in one poll.

use std::task::Poll;

use retinue_config::Mismatch;
use retinue_model::{Conclusion, Failure};

use crate::results::Refusal;

/// `Pending` means that something is under way, and that the next poll looks again. So
/// `ready!(..)?` reads as "wait for this, and pass on its failure".
pub(crate) type Progress<T> = Poll<Result<T, Halt>>;

/// Why a call or a step goes no further.
#[derive(Debug)]
pub(crate) enum Halt {
    /// For a call, its error result; for a step, the turn's failure.
    Refuse(Refusal),
    /// The turn ends.
    End(Conclusion),
}

pub(crate) fn done<T>(value: T) -> Progress<T> {
    Poll::Ready(Ok(value))
}

pub(crate) fn halt<T>(reason: impl Into<Halt>) -> Progress<T> {
    Poll::Ready(Err(reason.into()))
}

impl Halt {
    /// How the turn ends if this reaches it.
    pub fn into_conclusion(self) -> Conclusion {
        match self {
            Self::Refuse(refusal) => Conclusion::failed(refusal.failure),
            Self::End(conclusion) => conclusion,
        }
    }
}

impl From<Conclusion> for Halt {
    fn from(conclusion: Conclusion) -> Self {
        Self::End(conclusion)
    }
}

impl From<Refusal> for Halt {
    fn from(refusal: Refusal) -> Self {
        Self::Refuse(refusal)
    }
}

impl From<Failure> for Halt {
    fn from(failure: Failure) -> Self {
        Self::Refuse(failure.into())
    }
}

impl From<Mismatch> for Halt {
    fn from(mismatch: Mismatch) -> Self {
        Self::Refuse(mismatch.into())
    }
}
