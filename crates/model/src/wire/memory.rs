//! Memory slots. The contracts call one a `Shelf`, and write its owner as text.

use retinue_proto::{api::MemoryScope, mesh};

use super::{Malformed, non_empty, or_empty};
use crate::{MemorySlot, Principal, SessionId, SlotOwner, Tenant, User};

/// What the written owner of a session's slots starts with.
pub const SESSION_OWNER_PREFIX: &str = "session:";
/// The same for a user's.
pub const USER_OWNER_PREFIX: &str = "user:";
const PRINCIPAL: &str = "principal:";
const TENANT: &str = "tenant";

/// How a slot's owner is written, in messages and in the `owner` column.
pub fn owner_column(owner: &SlotOwner) -> String {
    match owner {
        SlotOwner::Session(_, session) => format!("{SESSION_OWNER_PREFIX}{session}"),
        SlotOwner::User(_, user) => format!("{USER_OWNER_PREFIX}{user}"),
        SlotOwner::Principal(principal) => format!("{PRINCIPAL}{principal}"),
        SlotOwner::Tenant => TENANT.to_owned(),
    }
}

/// What every written owner of a scope starts with; `None` if no scope is named.
pub fn owner_prefix(scope: MemoryScope) -> Option<&'static str> {
    match scope {
        MemoryScope::Unspecified => None,
        MemoryScope::Session => Some(SESSION_OWNER_PREFIX),
        MemoryScope::User => Some(USER_OWNER_PREFIX),
        MemoryScope::Principal => Some(PRINCIPAL),
        MemoryScope::Tenant => Some(TENANT),
    }
}

/// The scope of a written owner.
pub fn scope_of_owner(owner: &str) -> MemoryScope {
    if owner.starts_with(SESSION_OWNER_PREFIX) {
        MemoryScope::Session
    } else if owner.starts_with(USER_OWNER_PREFIX) {
        MemoryScope::User
    } else if owner.starts_with(PRINCIPAL) {
        MemoryScope::Principal
    } else {
        MemoryScope::Tenant
    }
}

/// The session of a written owner, for that scope.
pub fn session_of_owner(owner: &str) -> Option<SessionId> {
    owner.strip_prefix(SESSION_OWNER_PREFIX).map(SessionId::new)
}

/// The user of a written owner, for that scope.
pub fn user_of_owner(owner: &str) -> Option<User> {
    owner.strip_prefix(USER_OWNER_PREFIX).map(User::new)
}

impl From<MemorySlot> for mesh::Shelf {
    fn from(slot: MemorySlot) -> Self {
        Self {
            tenant: slot.tenant.into(),
            owner: owner_column(&slot.owner),
            slot: slot.name,
            principal: or_empty(slot.owner.principal().cloned()),
        }
    }
}

impl TryFrom<mesh::Shelf> for MemorySlot {
    type Error = Malformed;

    fn try_from(shelf: mesh::Shelf) -> Result<Self, Malformed> {
        let owner = if let Some(session) = session_of_owner(&shelf.owner) {
            let principal = non_empty(shelf.principal).ok_or(Malformed("the session's owner"))?;
            SlotOwner::Session(Principal::new(principal), session)
        } else if let Some(user) = user_of_owner(&shelf.owner) {
            let principal = non_empty(shelf.principal).ok_or(Malformed("the user's principal"))?;
            SlotOwner::User(Principal::new(principal), user)
        } else if let Some(principal) = shelf.owner.strip_prefix(PRINCIPAL) {
            SlotOwner::Principal(Principal::new(principal))
        } else {
            SlotOwner::Tenant
        };
        Ok(Self {
            tenant: Tenant::new(shelf.tenant),
            owner,
            name: shelf.slot,
        })
    }
}
