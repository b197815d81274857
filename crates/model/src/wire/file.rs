//! Files and workspaces.

use retinue_proto::{api, mesh};

use super::{Malformed, all, each, non_empty, optional, or_empty, required};
use crate::{
    ChangeOutcome, ChangingCall, File, FileId, FileOwner, PathChange, Principal, Sighting, Tenant,
    Workspace, WorkspaceChange, WorkspaceFile, WorkspacePath, WorkspaceSize,
};

impl From<File> for api::File {
    fn from(file: File) -> Self {
        Self {
            id: file.id.into(),
            name: file.name,
            media_type: file.media_type,
            size: file.size,
            path: or_empty(file.path),
            ..Self::default()
        }
    }
}

impl From<api::File> for File {
    fn from(file: api::File) -> Self {
        Self {
            id: FileId::new(file.id),
            name: file.name,
            media_type: file.media_type,
            size: file.size,
            path: non_empty(file.path).map(WorkspacePath::stored),
        }
    }
}

impl From<FileOwner> for mesh::FileOwner {
    fn from(owner: FileOwner) -> Self {
        Self {
            tenant: owner.tenant.into(),
            principal: owner.principal.into(),
        }
    }
}

impl From<mesh::FileOwner> for FileOwner {
    fn from(owner: mesh::FileOwner) -> Self {
        Self {
            tenant: Tenant::new(owner.tenant),
            principal: Principal::new(owner.principal),
        }
    }
}

impl From<WorkspaceFile> for mesh::WorkspaceFile {
    fn from(version: WorkspaceFile) -> Self {
        Self {
            file: Some(version.file().into()),
            executable: version.is_executable,
        }
    }
}

impl TryFrom<mesh::WorkspaceFile> for WorkspaceFile {
    type Error = Malformed;

    fn try_from(version: mesh::WorkspaceFile) -> Result<Self, Malformed> {
        let file: api::File = required(version.file, "the file")?;
        Ok(Self {
            path: path(&file.path)?,
            id: FileId::new(file.id),
            media_type: file.media_type,
            size: file.size,
            is_executable: version.executable,
        })
    }
}

/// A worker writes files to such a path, so it is checked again.
fn path(text: &str) -> Result<WorkspacePath, Malformed> {
    WorkspacePath::parse(text).map_err(|_| Malformed("a path inside the workspace"))
}

impl From<Sighting> for mesh::Sighting {
    fn from(sighting: Sighting) -> Self {
        Self {
            path: sighting.path.into(),
            file_id: sighting.id.into(),
        }
    }
}

impl From<mesh::Sighting> for Sighting {
    fn from(sighting: mesh::Sighting) -> Self {
        Self {
            path: WorkspacePath::stored(sighting.path),
            id: FileId::new(sighting.file_id),
        }
    }
}

impl From<Workspace> for mesh::Workspace {
    fn from(workspace: Workspace) -> Self {
        Self {
            files: workspace.size.files,
            bytes: workspace.size.bytes,
            changes: workspace.changes,
            position: workspace.position,
        }
    }
}

impl From<mesh::Workspace> for Workspace {
    fn from(workspace: mesh::Workspace) -> Self {
        Self {
            size: WorkspaceSize {
                files: workspace.files,
                bytes: workspace.bytes,
            },
            changes: workspace.changes,
            position: workspace.position,
        }
    }
}

impl From<PathChange> for mesh::PathChange {
    fn from(change: PathChange) -> Self {
        Self {
            path: change.path.into(),
            expected: or_empty(change.expected),
            new: change.new.map(Into::into),
        }
    }
}

impl TryFrom<mesh::PathChange> for PathChange {
    type Error = Malformed;

    fn try_from(change: mesh::PathChange) -> Result<Self, Malformed> {
        Ok(Self {
            path: path(&change.path)?,
            expected: non_empty(change.expected).map(FileId::new),
            new: optional(change.new)?,
        })
    }
}

impl From<WorkspaceChange> for mesh::ChangeWorkspaceRequest {
    fn from(change: WorkspaceChange) -> Self {
        Self {
            claim: Some(change.claim.into()),
            changes: all(change.paths),
            call_number: change.call.as_ref().map_or(0, |call| call.number),
            result: change.call.map(|call| call.result.into()),
        }
    }
}

impl TryFrom<mesh::ChangeWorkspaceRequest> for WorkspaceChange {
    type Error = Malformed;

    fn try_from(request: mesh::ChangeWorkspaceRequest) -> Result<Self, Malformed> {
        Ok(Self {
            claim: required(request.claim, "the claim")?,
            paths: each(request.changes)?,
            call: request.result.map(|result| ChangingCall {
                number: request.call_number,
                result: result.into(),
            }),
        })
    }
}

impl From<ChangeOutcome> for mesh::ChangeWorkspaceResponse {
    fn from(outcome: ChangeOutcome) -> Self {
        let mut response = Self::default();
        match outcome {
            ChangeOutcome::Stored => {}
            ChangeOutcome::Conflict(paths) => response.conflicts = all(paths),
            ChangeOutcome::ClaimIsOver => response.claim_is_over = true,
        }
        response
    }
}

impl From<mesh::ChangeWorkspaceResponse> for ChangeOutcome {
    fn from(response: mesh::ChangeWorkspaceResponse) -> Self {
        if response.claim_is_over {
            Self::ClaimIsOver
        } else if response.conflicts.is_empty() {
            Self::Stored
        } else {
            let paths = response.conflicts.into_iter().map(WorkspacePath::stored);
            Self::Conflict(paths.collect())
        }
    }
}
