//! Reading a run for somebody, who finds it only if they may see it.

use retinue_proto::{
    Code, Failure,
    api::ApprovalState,
    mesh::{StoredRun, Viewer},
};

use crate::{
    Ledger, Shared,
    db::{self, RowState, RunKey},
    job::Request,
    sessions::bare,
};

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
    /// Repeats a read after failing each run whose damaged row stood in its way.
    pub async fn mending<T, F>(&self, read: impl Fn() -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, db::Error>>,
    {
        let mut mended = None;
        loop {
            match read().await {
                Err(db::Error::DamagedRun(run_id)) if mended.as_ref() != Some(&run_id) => {
                    self.mend(&run_id).await?;
                    mended = Some(run_id);
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    /// The writer writes a damaged run as soon as it loads it.
    async fn mend(&self, run_id: &str) -> Result<(), Failure> {
        self.writer.send(Request::Refresh(run_id.to_owned())).await;
        self.writer.apply(run_id, |_, _| ()).await.map(drop)
    }

    pub async fn find_run(&self, key: RunKey<'_>) -> Result<Option<StoredRun>, Failure> {
        self.mending(|| self.db.run(key)).await
    }

    pub async fn run_row(&self, run_id: &str) -> Result<Ledger, Failure> {
        self.find_run(RunKey::Id(run_id))
            .await?
            .map(bare)
            .ok_or_else(|| run_not_found(run_id))
    }

    /// The same, or what is kept of a deleted run for its webhooks and trace.
    pub async fn any_run_row(&self, run_id: &str) -> Result<Ledger, Failure> {
        let mut found = self.find_run(RunKey::Id(run_id)).await?;
        if found.is_none() {
            found = self.db.run(RunKey::Erased(run_id)).await?;
        }
        found.map(bare).ok_or_else(|| run_not_found(run_id))
    }

    /// A run with its tasks and pending approvals.
    pub async fn ledger(&self, run_id: &str) -> Result<Ledger, Failure> {
        let mut found = self.db.ledgers(&[run_id]).await?.pop();
        if found
            .as_ref()
            .is_some_and(|loaded| loaded.rows == RowState::Damaged)
        {
            self.mend(run_id).await?;
            found = self.db.ledgers(&[run_id]).await?.pop();
        }
        found
            .map(|loaded| loaded.ledger)
            .ok_or_else(|| run_not_found(run_id))
    }

    /// Fails as if there were no such run, unless the viewer may read it. `None` may read all of
    /// the tenant's.
    pub async fn authorize(
        &self,
        run: &Ledger,
        tenant: &str,
        viewer: Option<&Viewer>,
    ) -> Result<Grounds, Failure> {
        if run.tenant() != tenant {
            return Err(run_not_found(run.id()));
        }
        let Some(viewer) = viewer.filter(|viewer| viewer.principal != run.context().principal())
        else {
            return Ok(Grounds::Full);
        };
        let approvals = if viewer.reviewer {
            self.db.approval_records(run.id()).await?
        } else {
            Vec::new()
        };
        let mut decisions = approvals
            .iter()
            .filter_map(|approval| approval.decision.as_ref());
        if decisions.any(|decision| decision.decided_by == viewer.principal) {
            return Ok(Grounds::Decided);
        }
        let mut pending = approvals
            .iter()
            .filter(|approval| approval.state() == ApprovalState::Pending);
        if pending.any(|approval| {
            approval
                .check_decider(&viewer.principal, &viewer.roles)
                .is_ok()
        }) {
            return Ok(Grounds::MayDecide);
        }
        Err(run_not_found(run.id()))
    }
}

pub(crate) fn run_not_found(run_id: &str) -> Failure {
    Code::RunNotFound.because(format!("there is no run {run_id}"))
}
