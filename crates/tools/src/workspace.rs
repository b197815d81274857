//! Calls that work on a session's workspace.

mod changing;
mod looking;
mod program;
mod scratch;

use bytes::Bytes;
use retinue_agent::{Keepsake, ToolCall, ToolOutput};
use retinue_config::WorkspaceAction;
use retinue_mesh::{Files, NewFile};
use retinue_model::{
    CallResult, ChangeOutcome, ChangingCall, Code, Failure, File, FileId, PathChange,
    WorkspaceChange, WorkspaceFile, WorkspacePath,
};
pub(crate) use scratch::keep_removing_abandoned;

use crate::CallContext;

/// The workspace of the run that a call is made in.
#[derive(Clone, Copy)]
pub(crate) struct Workspace<'a> {
    pub files: &'a Files,
    pub context: &'a CallContext,
}

/// What came of a call's change, unless it was refused.
enum Attempt {
    Over(ToolOutput),
    /// These paths had been changed by somebody else.
    Overtaken(Vec<WorkspacePath>),
}

/// The last version whose bytes could not be read.
#[derive(Default)]
struct Gone(Option<FileId>);

impl Gone {
    /// One that is still listed after that was not replaced, but is lost.
    fn note(&mut self, version: &WorkspaceFile) -> Result<(), Failure> {
        if self.0.replace(version.id.clone()).as_ref() == Some(&version.id) {
            let cause = format!("The store has lost the contents of `{}`.", version.path);
            return Err(Code::DataDamaged.because(cause));
        }
        Ok(())
    }
}

impl Workspace<'_> {
    pub async fn call(
        self,
        action: WorkspaceAction,
        call: &ToolCall,
    ) -> Result<ToolOutput, Failure> {
        let output = match action {
            WorkspaceAction::List => self.list(call).await.map(ToolOutput::from),
            WorkspaceAction::Search => self.search(call).await.map(ToolOutput::from),
            WorkspaceAction::Read => self.read(call).await,
            WorkspaceAction::Write => self.write(call).await,
            WorkspaceAction::Edit => self.edit(call).await,
            WorkspaceAction::Delete => self.delete(call).await,
        };
        output.map_err(|failure| match failure.code {
            Code::InvalidArgument => Code::ToolArgumentsInvalid.because(failure.message),
            _ => failure,
        })
    }

    /// Creates a file for the agent loop, unless one is at this path already.
    pub async fn keep(self, path: &WorkspacePath, keepsake: &Keepsake) -> Result<(), Failure> {
        let version = match keepsake {
            Keepsake::Text(text) => self.store(path, text.clone()).await?,
            Keepsake::File(file) => version_of(file, path),
        };
        let change = WorkspaceChange {
            claim: self.context.claim.clone(),
            paths: vec![PathChange {
                path: path.clone(),
                expected: None,
                new: Some(version),
            }],
            call: None,
        };
        self.files.change_workspace(change).await.map(drop)
    }

    /// The file at `path`, or those in that folder; all without one.
    async fn files_at(self, path: Option<&WorkspacePath>) -> Result<Vec<WorkspaceFile>, Failure> {
        self.files.workspace(&self.context.run.id, path).await
    }

    async fn find(self, path: &WorkspacePath) -> Result<Option<WorkspaceFile>, Failure> {
        match self.files_at(Some(path)).await?.into_iter().next() {
            Some(inside) if inside.path != *path => Err(Code::InvalidArgument.because(format!(
                "`{path}` is a folder; list_files shows what is in it."
            ))),
            found => Ok(found),
        }
    }

    /// A file with its bytes. A version that has just been replaced may be gone already.
    async fn open(self, path: &WorkspacePath) -> Result<(WorkspaceFile, Bytes), Failure> {
        let mut gone = Gone::default();
        loop {
            let version = self.find(path).await?.ok_or_else(|| not_found(path))?;
            let mut contents = self
                .files
                .read(&self.context.run, &[version.file()])
                .await?;
            if let Some(data) = contents.remove(&version.id) {
                return Ok((version, data));
            }
            gone.note(&version)?;
        }
    }

    async fn store(self, path: &WorkspacePath, text: String) -> Result<WorkspaceFile, Failure> {
        let new = NewFile::examine(path.name().to_owned(), text.into()).await?;
        let version = version_of(&new.file, path);
        self.files.store(&self.context.run, &[new]).await?;
        Ok(version)
    }

    /// Stores the changes and the result in one write.
    async fn commit(
        self,
        call: &ToolCall,
        paths: Vec<PathChange>,
        result: CallResult,
    ) -> Result<Attempt, Failure> {
        let change = WorkspaceChange {
            claim: self.context.claim.clone(),
            paths,
            call: Some(ChangingCall {
                number: call.number,
                result: result.clone(),
            }),
        };
        Ok(match self.files.change_workspace(change).await? {
            ChangeOutcome::Stored => Attempt::Over(ToolOutput::Whole(Box::new(result))),
            ChangeOutcome::ClaimIsOver => Attempt::Over(ToolOutput::Lost),
            ChangeOutcome::Conflict(paths) => Attempt::Overtaken(paths),
        })
    }
}

fn version_of(file: &File, path: &WorkspacePath) -> WorkspaceFile {
    WorkspaceFile {
        path: path.clone(),
        id: file.id.clone(),
        media_type: file.media_type.clone(),
        size: file.size,
        is_executable: false,
    }
}

fn not_found(path: &WorkspacePath) -> Failure {
    Code::FileNotFound.because(format!(
        "The workspace has no file `{path}`; list_files shows what it has."
    ))
}
