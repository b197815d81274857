//! Where a memory slot's items are kept.

use crate::{api::MemoryScope, mesh::Shelf};

const SESSION: &str = "session:";
const PRINCIPAL: &str = "principal:";
const TENANT: &str = "tenant";

impl Shelf {
    /// The `owner` of a session's shelves.
    pub fn owner_of_session(session_id: &str) -> String {
        format!("{SESSION}{session_id}")
    }

    pub fn owner_of_principal(principal: &str) -> String {
        format!("{PRINCIPAL}{principal}")
    }

    /// What every `owner` of a scope starts with.
    pub fn owner_prefix(scope: MemoryScope) -> &'static str {
        match scope {
            MemoryScope::Unspecified => "",
            MemoryScope::Session => SESSION,
            MemoryScope::Principal => PRINCIPAL,
            MemoryScope::Tenant => TENANT,
        }
    }

    pub fn scope(&self) -> MemoryScope {
        let scopes = [MemoryScope::Session, MemoryScope::Principal];
        scopes
            .into_iter()
            .find(|scope| self.owner.starts_with(Self::owner_prefix(*scope)))
            .unwrap_or(MemoryScope::Tenant)
    }

    /// Its session, for that scope.
    pub fn session_id(&self) -> Option<&str> {
        self.owner.strip_prefix(SESSION)
    }
}
