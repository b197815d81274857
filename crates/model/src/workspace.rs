//! The files that a session's agents share.

use std::fmt;

use crate::{CallId, CallResult, Claim, Code, Failure, File, FileId, MAX_NAME_BYTES, clip};

/// The most files in a workspace.
pub const MAX_WORKSPACE_FILES: u32 = 10_000;
/// The most that they may hold together.
pub const MAX_WORKSPACE_BYTES: u64 = 256 << 20;

const MAX_PATH_BYTES: usize = 512;

/// A path that stays inside a workspace, in its one spelling.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkspacePath(String);

/// One version of a file in a workspace.
#[derive(Clone, Debug, PartialEq)]
pub struct WorkspaceFile {
    /// Its path.
    pub path: WorkspacePath,
    /// Names its bytes.
    pub id: FileId,
    /// What those show it to be.
    pub media_type: String,
    /// In bytes.
    pub size: u32,
    /// Whether it can be run as a program.
    pub is_executable: bool,
}

/// A file of the workspace, as an agent knows it.
#[derive(Clone, Debug, PartialEq)]
pub struct Sighting {
    /// Its path.
    pub path: WorkspacePath,
    /// Names the bytes that it had.
    pub id: FileId,
}

/// How full a workspace is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WorkspaceSize {
    /// How many files it has.
    pub files: u32,
    /// Their bytes together.
    pub bytes: u64,
}

/// What a run knows of its session's workspace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Workspace {
    /// How full it is.
    pub size: WorkspaceSize,
    /// How often this run has changed it.
    pub changes: u32,
    /// Once it has: the place in the lead's conversation that its versions of files are stored
    /// under. So a prefix of the conversation also names a state of the workspace.
    pub position: Option<u32>,
}

/// What becomes of one path.
#[derive(Clone, Debug, PartialEq)]
pub struct PathChange {
    /// The path.
    pub path: WorkspacePath,
    /// The file that must be there; `None` if there must be none.
    pub expected: Option<FileId>,
    /// What takes its place; `None` deletes it.
    pub new: Option<WorkspaceFile>,
}

/// A change to a workspace, of which all is stored or none.
#[derive(Clone, Debug, PartialEq)]
pub struct WorkspaceChange {
    /// The claim of the task that makes it.
    pub claim: Claim,
    /// One for each path.
    pub paths: Vec<PathChange>,
    /// The call that makes it.
    pub call: Option<ChangingCall>,
}

/// A call whose result is stored with its change to the workspace.
#[derive(Clone, Debug, PartialEq)]
pub struct ChangingCall {
    /// Its place in its turn. A task's calls change the workspace in this order.
    pub number: u32,
    /// Its result.
    pub result: CallResult,
}

/// What became of a [`WorkspaceChange`].
#[derive(Clone, Debug, PartialEq)]
pub enum ChangeOutcome {
    /// It is stored.
    Stored,
    /// These paths were not as it expected.
    Conflict(Vec<WorkspacePath>),
    /// Its task has been stopped, or taken from its process.
    ClaimIsOver,
}

impl WorkspacePath {
    /// Checks a path that a model, a program or a caller has written.
    pub fn parse(written: &str) -> Result<Self, Failure> {
        let is_name = |part: &&str| !matches!(*part, "" | ".");
        let names: Vec<_> = written.split('/').filter(is_name).collect();
        let fault = if written.starts_with('/') || names.contains(&"..") {
            "leaves the workspace"
        } else if names.is_empty() {
            "names no file"
        } else if written.contains(|letter: char| letter.is_control() || letter == '\\') {
            "has a control character or a backslash"
        } else if written.len() > MAX_PATH_BYTES
            || names.iter().any(|name| name.len() > MAX_NAME_BYTES)
        {
            "is too long"
        } else {
            return Ok(Self(names.join("/")));
        };
        Err(Code::InvalidArgument.because(format!(
            "the path {:?} {fault}; write one from the top of the workspace, such as \
             notes/plan.md, in at most {MAX_PATH_BYTES} bytes",
            clip(written, 200)
        )))
    }

    /// For a path that was checked before it was stored.
    pub(crate) fn stored(path: String) -> Self {
        Self(path)
    }

    /// Where a file of a message or a result is kept. Two files of one name get different paths.
    pub(crate) fn of_attachment(file: &File) -> Self {
        let name = file.name.replace(['/', '\\'], "_");
        let folder = format!("attachments/{}", file.id.short());
        match Self::parse(&format!("{folder}/{name}")) {
            Ok(path) if path.name() == name => path,
            _ => Self(format!("{folder}/file")),
        }
    }

    /// Where a result that is too long for the model is kept.
    pub fn of_result(call: &CallId) -> Self {
        Self(format!("results/{call}.txt"))
    }

    /// As it is stored and shown.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Its last part.
    pub fn name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or(&self.0)
    }

    /// The folders that it is in, outermost first.
    pub fn folders(&self) -> impl Iterator<Item = Self> {
        let ends = self.0.match_indices('/');
        ends.map(|(end, _)| Self(self.0[..end].to_owned()))
    }
}

impl fmt::Display for WorkspacePath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl From<WorkspacePath> for String {
    fn from(path: WorkspacePath) -> Self {
        path.0
    }
}

impl WorkspaceFile {
    /// As a message would have it.
    pub fn file(&self) -> File {
        File {
            id: self.id.clone(),
            name: self.path.name().to_owned(),
            media_type: self.media_type.clone(),
            size: self.size,
            path: Some(self.path.clone()),
        }
    }

    /// What an agent knows once it has read or written this.
    pub fn sighting(&self) -> Sighting {
        Sighting {
            path: self.path.clone(),
            id: self.id.clone(),
        }
    }
}

impl WorkspaceSize {
    /// With one more file.
    pub fn add(&mut self, bytes: u64) {
        self.files += 1;
        self.bytes = self.bytes.saturating_add(bytes);
    }

    /// With one fewer.
    pub fn remove(&mut self, bytes: u64) {
        self.files = self.files.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(bytes);
    }

    /// Fails if a workspace may not be this full.
    pub fn check(self) -> Result<(), Failure> {
        let limit = if self.files > MAX_WORKSPACE_FILES {
            format!("{MAX_WORKSPACE_FILES} files")
        } else if self.bytes > MAX_WORKSPACE_BYTES {
            format!("{} MiB", MAX_WORKSPACE_BYTES >> 20)
        } else {
            return Ok(());
        };
        Err(Code::QuotaExceeded.because(format!(
            "The workspace would be over its limit of {limit}, so nothing was changed. \
             Delete files that are no longer needed."
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_has_one_spelling_and_stays_inside() {
        assert_eq!(WorkspacePath::parse("./a//b/").unwrap().as_str(), "a/b");
        let long = "x".repeat(256);
        for path in [
            "",
            ".",
            "/etc/passwd",
            "../a",
            "a/../../b",
            "a\\..\\b",
            "a\nb",
            &long,
        ] {
            assert!(WorkspacePath::parse(path).is_err(), "{path}");
        }
    }
}
