//! Who may start an agent, and who may decide an approval.

use crate::{
    Code, Failure,
    api::{Approval, Decision},
    mesh::{Caller, StartRights},
};

/// The role of a local operator, which stands for every other.
pub const ALL_ROLES: &str = "*";

/// Whoever uses a command without a server, or a server without authentication.
pub const LOCAL_PRINCIPAL: &str = "local";

impl StartRights {
    /// Whether the caller may start this agent.
    pub fn allow(&self, agent: &str, is_entry: bool) -> bool {
        self.names(agent) && (is_entry || !self.entries_only)
    }

    /// Whether the caller's own list of agents, if they have one, has this agent.
    pub fn names(&self, agent: &str) -> bool {
        !self.limited || self.agents.iter().any(|named| named == agent)
    }
}

impl Approval {
    /// The approval's own demands on whoever decides it, beyond their scope.
    pub fn check_decider(&self, principal: &str, roles: &[String]) -> Result<(), Failure> {
        if self.open_to_requester && self.requested_by == principal {
            return Ok(());
        }
        if !self.roles.is_empty()
            && !roles
                .iter()
                .any(|role| role == ALL_ROLES || self.roles.contains(role))
        {
            let cause = format!(
                "deciding this takes one of the roles: {}",
                self.roles.join(", ")
            );
            return Err(Code::PermissionDenied.because(cause));
        }
        if self.excludes_requester && self.requested_by == principal {
            let cause = format!("`{principal}` started this run, so somebody else must decide");
            return Err(Code::PermissionDenied.because(cause));
        }
        Ok(())
    }

    /// As it is shown to a reviewer who may not read every run.
    pub fn for_reviewer(self, reviewer: &Caller) -> Self {
        let has_decided = self
            .decision
            .as_ref()
            .is_some_and(|decision| decision.decided_by == reviewer.principal);
        let may_decide = self
            .check_decider(&reviewer.principal, &reviewer.roles)
            .is_ok();
        if may_decide
            || has_decided
            || self.content_erased
            || self.requested_by == reviewer.principal
        {
            return self;
        }
        Self {
            content_erased: false,
            content_hidden: true,
            expires_at: self.expires_at,
            ..self.without_content()
        }
    }

    /// What is kept once its run is deleted. Fields are named one by one, so that a new one is not
    /// kept by mistake.
    pub fn without_content(&self) -> Self {
        let decision = self.decision.as_ref().map(|decision| Decision {
            approved: decision.approved,
            decided_by: decision.decided_by.clone(),
            decided_at: decision.decided_at,
            ..Decision::default()
        });
        Self {
            id: self.id.clone(),
            run_id: self.run_id.clone(),
            kind: self.kind,
            state: self.state,
            agent: self.agent.clone(),
            subagent_path: self.subagent_path.clone(),
            tool_call_id: self.tool_call_id.clone(),
            tool_name: self.tool_name.clone(),
            roles: self.roles.clone(),
            requested_by: self.requested_by.clone(),
            excludes_requester: self.excludes_requester,
            created_at: self.created_at,
            decision,
            content_erased: true,
            ..Self::default()
        }
    }
}
