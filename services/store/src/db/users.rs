//! What is stored under a user's name, apart from their runs.

use retinue_model::RunContext;

/// Names one user. Each principal has its own.
#[derive(Clone, Copy)]
pub(crate) struct UserKey<'a> {
    pub tenant: &'a str,
    pub owner: &'a str,
    pub name: &'a str,
}

impl<'a> UserKey<'a> {
    pub fn of(run: &'a RunContext) -> Option<Self> {
        Some(Self {
            tenant: run.caller.tenant.as_str(),
            owner: run.caller.principal.as_str(),
            name: run.user.as_ref()?.as_str(),
        })
    }

    /// As `deliveries.user_key` has it. Only the name can hold a space.
    pub(super) fn column(self) -> String {
        format!("{} {} {}", self.tenant, self.owner, self.name)
    }
}
