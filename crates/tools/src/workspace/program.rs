//! A sandboxed program that works on a copy of the workspace. What it changes there is stored with
//! its result, all or none.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use retinue_agent::{ToolCall, ToolOutput, WorkspaceAccess};
use retinue_mesh::{NewFile, batches};
use retinue_model::{
    CallResult, Code, Failure, PathChange, WorkspaceFile, WorkspacePath, WorkspaceSize, clip,
};
use retinue_proto::limits::MAX_FILE_BYTES;

use super::{
    Attempt, Gone, Workspace,
    scratch::{Found, Scratch},
    version_of,
};
use crate::{blocking, command::Program};

const SIZE_CHECK_PERIOD: Duration = Duration::from_millis(250);
const MAX_PATHS_NAMED: usize = 10;

type Versions = BTreeMap<WorkspacePath, WorkspaceFile>;

impl Workspace<'_> {
    pub async fn run(self, program: Program<'_>, call: &ToolCall) -> Result<ToolOutput, Failure> {
        let (scratch, mut before) = self.lay_out().await?;
        let folder = scratch.path();
        let ended = tokio::select! {
            ended = program.run(Some(&folder), call, self.context) => ended,
            failure = outgrowth(&scratch) => return Err(failure),
        };
        let (ended, said) = match ended {
            Ok(given) => {
                let said = given.text.clone();
                (Ok(given.store(self.files, &self.context.run).await?), said)
            }
            // It was stopped somewhere in the middle of its work.
            Err(failure) if failure.code == Code::ToolTimeout => return Err(failure),
            Err(failure) => {
                let said = failure.message.clone();
                (Err(failure), said)
            }
        };
        if call.workspace == WorkspaceAccess::Read {
            return ended.map(ToolOutput::Result);
        }
        let with_output = |failure: Failure| {
            let cause = format!("{} The command's own result was: {said}", failure.message);
            failure.code.because(cause)
        };
        let copy = scratch.clone();
        let mut survey = blocking(move || copy.survey()).await.map_err(with_output)?;
        // What the command may read from elsewhere is mounted over these.
        let mounted = program.mounted_paths();
        let is_own = |path: &WorkspacePath| {
            !mounted.contains(path) && path.folders().all(|folder| !mounted.contains(&folder))
        };
        survey.files.retain(|found| is_own(&found.path));
        before.retain(|path, _| is_own(path));
        let changes = self.gather(&scratch, survey.files, before).await;
        let changes = changes.map_err(with_output)?;
        let note = note_on(&survey.unusable);
        let result: CallResult = match ended {
            Ok(mut content) => {
                let text = content.take_text();
                content.set_text(text + &note);
                call.succeeded(content)
            }
            Err(failure) => call.failed(failure.code.because(failure.message + &note)),
        };
        if changes.is_empty() {
            return Ok(ToolOutput::Whole(Box::new(result)));
        }
        match self
            .commit(call, changes, result)
            .await
            .map_err(with_output)?
        {
            Attempt::Over(output) => Ok(output),
            Attempt::Overtaken(paths) => {
                let paths: Vec<_> = paths.into_iter().map(String::from).collect();
                Err(with_output(Code::WorkspaceConflict.because(format!(
                    "Another agent changed {} while the command ran, so none of its changes were \
                     kept. Run it again.",
                    some_of(&paths)
                ))))
            }
        }
    }

    /// Starts over if a version is replaced, and gone, before it has been read.
    async fn lay_out(self) -> Result<(Arc<Scratch>, Versions), Failure> {
        let mut gone = Gone::default();
        'copy: loop {
            let scratch = Arc::new(blocking(Scratch::create).await?);
            let versions = self.files_at(None).await?;
            for batch in batches(&versions, |version| version.size) {
                let files: Vec<_> = batch.iter().map(WorkspaceFile::file).collect();
                let contents = self.files.read(&self.context.run, &files).await?;
                if let Some(version) = batch
                    .iter()
                    .find(|version| !contents.contains_key(&version.id))
                {
                    gone.note(version)?;
                    continue 'copy;
                }
                let batch = batch.to_vec();
                let copy = scratch.clone();
                let write =
                    move |version: &WorkspaceFile| copy.write(version, &contents[&version.id]);
                blocking(move || batch.iter().try_for_each(write)).await?;
            }
            let by_path = |version: WorkspaceFile| (version.path.clone(), version);
            return Ok((scratch, versions.into_iter().map(by_path).collect()));
        }
    }

    /// Stores the files that differ from `before`, and says what has changed.
    async fn gather(
        self,
        scratch: &Arc<Scratch>,
        found: Vec<Found>,
        mut before: Versions,
    ) -> Result<Vec<PathChange>, Failure> {
        check_size(&found)?;
        let mut changes = Vec::new();
        for batch in batches(&found, |found| found.size as u32) {
            let copy = scratch.clone();
            let paths: Vec<_> = batch.iter().map(|found| found.path.clone()).collect();
            let read = move |path: &WorkspacePath| {
                Ok(NewFile::new(
                    path.name().to_owned(),
                    copy.read(path)?.into(),
                ))
            };
            let files: Vec<_> = blocking(move || paths.iter().map(read).collect()).await?;
            let mut changed = Vec::new();
            for (found, new) in batch.iter().zip(files) {
                let old = before.remove(&found.path);
                let mut version = version_of(&new.file, &found.path);
                version.is_executable = found.is_executable;
                if old.as_ref() != Some(&version) {
                    changes.push(PathChange {
                        path: found.path.clone(),
                        expected: old.map(|old| old.id),
                        new: Some(version),
                    });
                    changed.push(new);
                }
            }
            self.files.store(&self.context.run, &changed).await?;
        }
        changes.extend(before.into_values().map(|deleted| PathChange {
            path: deleted.path,
            expected: Some(deleted.id),
            new: None,
        }));
        Ok(changes)
    }
}

/// Returns only if the program has written more than it may have even for a while.
async fn outgrowth(scratch: &Arc<Scratch>) -> Failure {
    loop {
        tokio::time::sleep(SIZE_CHECK_PERIOD).await;
        let copy = scratch.clone();
        if let Err(failure) = blocking(move || copy.check_size()).await {
            return failure;
        }
    }
}

fn check_size(found: &[Found]) -> Result<(), Failure> {
    let mut size = WorkspaceSize::default();
    for file in found {
        if file.size > MAX_FILE_BYTES as u64 {
            return Err(Code::QuotaExceeded.because(format!(
                "`{}` is over the limit of {} MiB for a file, so nothing was changed.",
                file.path,
                MAX_FILE_BYTES >> 20
            )));
        }
        size.add(file.size);
    }
    size.check()
}

fn note_on(unusable: &[String]) -> String {
    match unusable {
        [] => String::new(),
        paths => format!(
            "\n[The workspace keeps only plain files with plain names, and so not: {}]",
            some_of(paths)
        ),
    }
}

fn some_of(paths: &[String]) -> String {
    let named = paths.iter().take(MAX_PATHS_NAMED);
    let mut named: Vec<_> = named.map(|path| format!("{:?}", clip(path, 200))).collect();
    if paths.len() > MAX_PATHS_NAMED {
        named.push(format!("and {} more", paths.len() - MAX_PATHS_NAMED));
    }
    named.join(", ")
}
