//! Reading a workspace, and checking a change against what it has.

use std::collections::{BTreeMap, BTreeSet};

use retinue_ledger::{Applied, CheckedChange, Command};
use retinue_model::{
    ChangeOutcome, Code, Failure, FileOwner, PathChange, Run, RunId, WorkspaceChange,
    WorkspaceFile, WorkspacePath, WorkspaceSize,
};
use retinue_proto::ids;
use tokio::sync::Mutex;

use crate::{
    Shared,
    db::{Holder, Paths},
};

const LOCKS: usize = 256;

/// Lets a run's changes take turns in this replica. Without that they would all be checked at once,
/// and all but one again.
pub(crate) struct Locks(Vec<Mutex<()>>);

impl Locks {
    pub fn new() -> Self {
        Self((0..LOCKS).map(|_| Mutex::new(())).collect())
    }

    fn of(&self, run_id: &RunId) -> &Mutex<()> {
        &self.0[ids::digest(0, [run_id.as_str()]) as usize % LOCKS]
    }
}

/// Why a change cannot be made.
enum Obstacle {
    Conflict(Vec<WorkspacePath>),
    Refusal(Failure),
}

impl Shared {
    /// As the run has left them so far.
    pub async fn workspace_of(
        &self,
        run: &Run,
        ranges: &[Paths],
    ) -> Result<Vec<WorkspaceFile>, Failure> {
        match &run.conversation {
            Some(lead) => Ok(self.db.workspace_files(lead, ranges).await?),
            None => Ok(Vec::new()),
        }
    }

    /// The file at `path`, or those in that folder; all if it is empty.
    pub async fn read_workspace(
        &self,
        run_id: &RunId,
        path: &str,
    ) -> Result<Vec<WorkspaceFile>, Failure> {
        let run = self.run(run_id).await?;
        if path.is_empty() {
            return self.workspace_of(&run, &[Paths::all()]).await;
        }
        let path = WorkspacePath::parse(path)?;
        self.workspace_of(&run, &[Paths::only(&path), Paths::inside(&path)])
            .await
    }

    pub async fn change_workspace(
        &self,
        change: WorkspaceChange,
    ) -> Result<ChangeOutcome, Failure> {
        let run_id = &change.claim.run_id;
        let turn = self.workspace_locks.of(run_id).lock().await;
        let run = loop {
            // The run comes first: the ledger refuses the change if it has had another since.
            let run = self.run(run_id).await?;
            let around = self
                .workspace_of(&run, &surroundings(&change.paths))
                .await?;
            let size = match check(&change.paths, around, run.workspace.size) {
                Ok(size) => size,
                Err(obstacle) => return self.refuse(&change, obstacle).await,
            };
            let command = Command::ChangeWorkspace(Box::new(CheckedChange {
                change: change.clone(),
                earlier_changes: run.workspace.changes,
                size,
            }));
            let written = self.engine.apply(run_id, command).await?;
            match written.map(|written| written.applied) {
                Some(Applied::WorkspaceChanged(None)) => {}
                Some(Applied::WorkspaceChanged(Some(ChangeOutcome::Stored))) => break run,
                _ => return Ok(ChangeOutcome::ClaimIsOver),
            }
        };
        drop(turn);
        let holder = Holder {
            owner: FileOwner::of(&run.context),
            run_id: Some(run_id.clone()),
            user: None,
        };
        let versions = change.paths.into_iter().filter_map(|path| path.new);
        let kept: Vec<_> = versions.map(|version| version.id).collect();
        // The workspace keeps them now, but another task may be about to name the same bytes.
        self.db.shorten_holds(&holder, &kept).await.ok();
        Ok(ChangeOutcome::Stored)
    }

    /// What stands in a change's way may be that very change, if it has been sent twice.
    async fn refuse(
        &self,
        change: &WorkspaceChange,
        obstacle: Obstacle,
    ) -> Result<ChangeOutcome, Failure> {
        let ledger = self.ledger(&change.claim.run_id).await?;
        match (ledger.foregone_outcome(change), obstacle) {
            (Some(outcome), _) => Ok(outcome),
            (None, Obstacle::Conflict(paths)) => Ok(ChangeOutcome::Conflict(paths)),
            (None, Obstacle::Refusal(failure)) => Err(failure),
        }
    }
}

/// The paths that change, with any that could make a folder of a new file or a file of its folder.
fn surroundings(changes: &[PathChange]) -> Vec<Paths> {
    let mut ranges = Vec::new();
    let mut exact = BTreeSet::new();
    for change in changes {
        exact.insert(change.path.clone());
        if change.expected.is_none() {
            exact.extend(change.path.folders());
            ranges.push(Paths::inside(&change.path));
        }
    }
    ranges.extend(exact.iter().map(Paths::only));
    ranges
}

/// How full the changes leave the workspace. `around` has the files in their [`surroundings`].
fn check(
    changes: &[PathChange],
    around: Vec<WorkspaceFile>,
    mut size: WorkspaceSize,
) -> Result<WorkspaceSize, Obstacle> {
    let by_path = |file: WorkspaceFile| (file.path.clone(), file);
    let mut files: BTreeMap<_, _> = around.into_iter().map(by_path).collect();
    let mut conflicts = Vec::new();
    for change in changes {
        let old = files.remove(&change.path);
        if old.as_ref().map(|old| &old.id) != change.expected.as_ref() {
            conflicts.push(change.path.clone());
        }
        if let Some(old) = old {
            size.remove(old.size.into());
        }
        if let Some(new) = &change.new {
            size.add(new.size.into());
            files.insert(change.path.clone(), new.clone());
        }
    }
    if !conflicts.is_empty() {
        return Err(Obstacle::Conflict(conflicts));
    }
    for path in files.keys() {
        if let Some(folder) = path.folders().find(|folder| files.contains_key(folder)) {
            return Err(Obstacle::Refusal(Code::InvalidArgument.because(format!(
                "`{folder}` cannot be both a file and the folder of `{path}`; choose another path"
            ))));
        }
    }
    size.check().map_err(Obstacle::Refusal)?;
    Ok(size)
}
