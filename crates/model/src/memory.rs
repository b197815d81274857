//! Memory slots, in which agents keep notes across runs.

use crate::{Principal, SessionId, Tenant};

/// One memory slot of one owner.
#[derive(Clone, Debug, PartialEq)]
pub struct MemorySlot {
    /// The owner's tenant.
    pub tenant: Tenant,
    /// Who shares its notes.
    pub owner: SlotOwner,
    /// Its name in the configuration.
    pub name: String,
}

/// Who shares the notes of a [`MemorySlot`].
#[derive(Clone, Debug, PartialEq)]
pub enum SlotOwner {
    /// The runs of one session of this principal.
    Session(Principal, SessionId),
    /// The runs of one principal.
    Principal(Principal),
    /// Every run of the tenant.
    Tenant,
}

impl SlotOwner {
    /// The principal whose slot or session it is.
    pub fn principal(&self) -> Option<&Principal> {
        match self {
            Self::Session(principal, _) | Self::Principal(principal) => Some(principal),
            Self::Tenant => None,
        }
    }
}
