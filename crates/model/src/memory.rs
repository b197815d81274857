//! Memory slots, in which agents keep notes across runs.

use crate::{Principal, SessionId, Tenant, User};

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
    /// The runs that this principal starts for one user.
    User(Principal, User),
    /// The runs of one principal.
    Principal(Principal),
    /// Every run of the tenant.
    Tenant,
}

impl SlotOwner {
    /// The principal whose slot, session or user it is.
    pub fn principal(&self) -> Option<&Principal> {
        match self {
            Self::Session(principal, _) | Self::User(principal, _) | Self::Principal(principal) => {
                Some(principal)
            }
            Self::Tenant => None,
        }
    }
}
