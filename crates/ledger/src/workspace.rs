//! Changes to the workspace. Only one run of a session works at a time, so its ledger gives them
//! their order.

use retinue_model::{ChangeOutcome, SignalKind, WorkspaceChange, WorkspaceSize};

use crate::{Ledger, Result};

/// A change that the store has compared with the files as they were.
#[derive(Clone, Debug)]
pub struct CheckedChange {
    /// The change.
    pub change: WorkspaceChange,
    /// How often the run had changed the workspace by then.
    pub earlier_changes: u32,
    /// How full this one leaves it.
    pub size: WorkspaceSize,
}

impl Ledger {
    /// What has become of a change already, whatever the files are like now.
    pub fn foregone_outcome(&self, change: &WorkspaceChange) -> Option<ChangeOutcome> {
        let claim = &change.claim;
        let task = self.lease_of(claim).and(self.task(claim.task));
        let Some(task) = task.filter(|task| task.stop.is_none()) else {
            return Some(ChangeOutcome::ClaimIsOver);
        };
        let call = change.call.as_ref()?;
        (call.number <= task.last_change).then_some(ChangeOutcome::Stored)
    }

    /// `None` if another change came first.
    pub(crate) fn change_workspace(
        &mut self,
        checked: &CheckedChange,
    ) -> Result<Option<ChangeOutcome>> {
        let change = &checked.change;
        if let Some(outcome) = self.foregone_outcome(change) {
            return Ok(Some(outcome));
        }
        if checked.earlier_changes != self.run.workspace.changes {
            return Ok(None);
        }
        self.run.workspace.position = self.run.workspace.position.or(self.last_position());
        self.run.workspace.changes += 1;
        self.run.workspace.size = checked.size;
        for path in &change.paths {
            self.changes
                .workspace
                .insert(path.path.clone(), path.new.clone());
        }
        if let Some(call) = &change.call {
            let task = change.claim.task;
            self.tasks.edit(task)?.last_change = call.number;
            self.signal(task, SignalKind::LateResult(call.result.clone()))?;
        }
        Ok(Some(ChangeOutcome::Stored))
    }
}
