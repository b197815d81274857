//! Reading a run for somebody, who finds it only if they may see it.

use retinue_ledger::Ledger;
use retinue_model::{Code, Failure, Run, RunContext, RunId, TaskNumber, Tenant, wire};
use retinue_proto::{
    api::ApprovalState,
    mesh::{LoadRunRequest, LoadRunResponse, Viewer},
};

use crate::{Shared, db::Lane, db::RunKey, engine::RowState};

/// On what grounds somebody reads a run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Grounds {
    /// It is theirs, or they may read every run.
    Full,
    /// They have decided one of its approvals, and may see what came of that.
    Decided,
    /// They may decide one that is pending. Somebody else may do so first, so they see only what
    /// has happened so far.
    MayDecide,
}

impl Shared {
    pub async fn load_run(&self, request: LoadRunRequest) -> Result<LoadRunResponse, Failure> {
        let LoadRunRequest {
            tenant,
            run_id,
            viewer,
            include_erased,
        } = request;
        let run_id = RunId::new(run_id);
        let ledger = match self.ledger(&run_id).await {
            Err(failure) if failure.code == Code::RunNotFound && include_erased => {
                Ledger::restore(self.run_even_if_erased(&run_id).await?, [], [])
            }
            found => found?,
        };
        self.authorize(ledger.run(), &Tenant::new(tenant), viewer.as_ref())
            .await?;
        let owner = ledger.context().conversation_owner();
        let context = RunContext {
            registered: Vec::new(),
            ..ledger.context().clone()
        };
        let response = LoadRunResponse {
            context: Some(context.into()),
            run: Some(ledger.describe()),
            lead: ledger.run().conversation.clone().map(Into::into),
            children: wire::all(ledger.report_children(TaskNumber::LEAD)),
            only_this_turn: viewer.is_some_and(|viewer| viewer.principal != owner.as_str()),
        };
        Ok(response)
    }

    pub async fn find_run(&self, key: RunKey<'_>) -> Result<Option<Run>, Failure> {
        self.engine.repairing(|| self.db.run(key)).await
    }

    pub async fn run(&self, run_id: &RunId) -> Result<Run, Failure> {
        self.find_run(RunKey::Id(run_id))
            .await?
            .ok_or_else(|| run_not_found(run_id))
    }

    /// The same, or what is kept of a deleted run for its webhooks and trace.
    pub async fn run_even_if_erased(&self, run_id: &RunId) -> Result<Run, Failure> {
        match self.find_run(RunKey::Id(run_id)).await? {
            Some(run) => Ok(run),
            None => self
                .db
                .run(RunKey::Erased(run_id))
                .await?
                .ok_or_else(|| run_not_found(run_id)),
        }
    }

    /// A run with its tasks and pending approvals.
    pub async fn ledger(&self, run_id: &RunId) -> Result<Ledger, Failure> {
        let mut found = self.db.ledgers(Lane::Shared, &[run_id]).await?.pop();
        if found
            .as_ref()
            .is_some_and(|loaded| loaded.rows == RowState::Damaged)
        {
            self.engine.repair(run_id).await?;
            found = self.db.ledgers(Lane::Shared, &[run_id]).await?.pop();
        }
        found
            .map(|loaded| loaded.ledger)
            .ok_or_else(|| run_not_found(run_id))
    }

    /// Fails as if there were no such run, unless the viewer may read it. Without a viewer, every
    /// run of the tenant may be read.
    pub async fn authorize(
        &self,
        run: &Run,
        tenant: &Tenant,
        viewer: Option<&Viewer>,
    ) -> Result<Grounds, Failure> {
        let caller = &run.context.caller;
        if caller.tenant != *tenant {
            return Err(run_not_found(run.id()));
        }
        let Some(viewer) = viewer.filter(|viewer| viewer.principal != caller.principal.as_str())
        else {
            return Ok(Grounds::Full);
        };
        if !viewer.reviewer {
            return Err(run_not_found(run.id()));
        }
        let approvals = self.db.approval_records(run.id().as_str()).await?;
        let mut decisions = approvals
            .iter()
            .filter_map(|approval| approval.decision.as_ref());
        if decisions.any(|decision| decision.decided_by == viewer.principal) {
            return Ok(Grounds::Decided);
        }
        let may_decide = approvals
            .iter()
            .filter(|approval| approval.state() == ApprovalState::Pending)
            .any(|approval| {
                approval
                    .check_decider(&viewer.principal, &viewer.roles)
                    .is_ok()
            });
        if may_decide {
            Ok(Grounds::MayDecide)
        } else {
            Err(run_not_found(run.id()))
        }
    }
}

pub(crate) fn run_not_found(run_id: &RunId) -> Failure {
    Code::RunNotFound.because(format!("there is no run {run_id}"))
}
