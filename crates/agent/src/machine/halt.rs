//! Why a call or a step does not go straight on.

use retinue_config::Mismatch;
use retinue_proto::{Failure, mesh::Conclusion};

use crate::results::Refusal;

#[derive(Debug)]
pub(super) enum Halt {
    /// Something is under way, and the next poll looks again.
    Wait,
    /// For a call, its error result; for a step, the turn's failure.
    Refuse(Refusal),
    /// The turn ends.
    End(Conclusion),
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
