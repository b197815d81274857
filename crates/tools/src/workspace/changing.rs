//! `write_file`, `edit_file` and `delete_file`.
//!
//! An agent replaces or deletes only the version that it knows, so nobody's work is lost unseen.

use retinue_agent::{ToolCall, ToolOutput};
use retinue_model::{CallResult, Code, Failure, PathChange, WorkspaceFile, WorkspacePath};
use retinue_proto::limits::MAX_FILE_BYTES;
use serde::Deserialize;

use super::{Attempt, Workspace, not_found};
use crate::reading::arguments;
use crate::reading::invalid;

#[derive(Deserialize)]
struct Write {
    path: String,
    content: String,
}

#[derive(Deserialize)]
struct Edit {
    path: String,
    old_text: String,
    new_text: String,
    #[serde(default)]
    replace_all: bool,
}

#[derive(Deserialize)]
struct Delete {
    path: String,
}

impl Workspace<'_> {
    pub(super) async fn write(self, call: &ToolCall) -> Result<ToolOutput, Failure> {
        let Write { path, content } = arguments(call)?;
        let path = WorkspacePath::parse(&path)?;
        let old = self.find(&path).await?;
        if let Some(old) = &old {
            check_is_known(old, call)?;
        }
        let mut new = self.store(&path, content).await?;
        new.is_executable = old.as_ref().is_some_and(|old| old.is_executable);
        let result = CallResult {
            sighting: Some(Box::new(new.sighting())),
            ..call.succeeded(format!("Wrote {path} ({} bytes).", new.size))
        };
        let change = PathChange {
            path,
            expected: old.map(|old| old.id),
            new: Some(new),
        };
        self.commit_once(call, change, result).await
    }

    /// An edit names the text that it replaces, so it can be made to any version that has that.
    pub(super) async fn edit(self, call: &ToolCall) -> Result<ToolOutput, Failure> {
        let edit: Edit = arguments(call)?;
        let path = WorkspacePath::parse(&edit.path)?;
        loop {
            let (old, data) = self.open(&path).await?;
            let text = str::from_utf8(&data).map_err(|_| {
                invalid(format!(
                    "`{path}` is not UTF-8 text, so it can only be replaced whole."
                ))
            })?;
            let mut new = self.store(&path, edit.apply(text)?).await?;
            new.is_executable = old.is_executable;
            let knows_the_rest = call.seen.as_ref() == Some(&old.id);
            let result = CallResult {
                sighting: knows_the_rest.then(|| Box::new(new.sighting())),
                ..call.succeeded(format!("Edited {path}."))
            };
            let change = PathChange {
                path: path.clone(),
                expected: Some(old.id),
                new: Some(new),
            };
            if let Attempt::Over(output) = self.commit(call, vec![change], result).await? {
                return Ok(output);
            }
        }
    }

    pub(super) async fn delete(self, call: &ToolCall) -> Result<ToolOutput, Failure> {
        let Delete { path } = arguments(call)?;
        let path = WorkspacePath::parse(&path)?;
        let old = self.find(&path).await?.ok_or_else(|| not_found(&path))?;
        check_is_known(&old, call)?;
        let result = call.succeeded(format!("Deleted {path}."));
        let change = PathChange {
            path,
            expected: Some(old.id),
            new: None,
        };
        self.commit_once(call, change, result).await
    }

    async fn commit_once(
        self,
        call: &ToolCall,
        change: PathChange,
        result: CallResult,
    ) -> Result<ToolOutput, Failure> {
        let path = change.path.clone();
        match self.commit(call, vec![change], result).await? {
            Attempt::Over(output) => Ok(output),
            Attempt::Overtaken(_) => Err(conflict(&path, "has just been changed by another agent")),
        }
    }
}

impl Edit {
    fn apply(&self, text: &str) -> Result<String, Failure> {
        let mut old = self.old_text.clone();
        let mut new = self.new_text.clone();
        // Models write line ends in one way, whatever the file has.
        if text.contains("\r\n") && !old.contains('\r') && !new.contains('\r') {
            let with_returns = old.replace('\n', "\r\n");
            if text.contains(&with_returns) {
                old = with_returns;
                new = new.replace('\n', "\r\n");
            }
        }
        let count = if old.is_empty() {
            0
        } else {
            text.matches(&old).count()
        };
        if count == 0 {
            let cause = "The file does not have `old_text`. Read it, and copy the text exactly.";
            return Err(invalid(cause.to_owned()));
        }
        if count > 1 && !self.replace_all {
            return Err(invalid(format!(
                "The file has `old_text` {count} times. Give more of the text around it, or set \
                 `replace_all`."
            )));
        }
        if text.len() - count * old.len() + count * new.len() > MAX_FILE_BYTES {
            return Err(Code::QuotaExceeded.because(format!(
                "The file would be over the limit of {} MiB, so it was not changed.",
                MAX_FILE_BYTES >> 20
            )));
        }
        Ok(text.replace(&old, &new))
    }
}

fn check_is_known(version: &WorkspaceFile, call: &ToolCall) -> Result<(), Failure> {
    match &call.seen {
        Some(seen) if *seen == version.id => Ok(()),
        Some(_) => Err(conflict(&version.path, "has changed since you read it")),
        None => Err(conflict(&version.path, "exists, and you have not read it")),
    }
}

fn conflict(path: &WorkspacePath, what: &str) -> Failure {
    Code::WorkspaceConflict.because(format!("`{path}` {what}, so it was left as it is."))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edit(text: &str, old: &str, new: &str) -> Result<String, Failure> {
        let edit = Edit {
            path: String::new(),
            old_text: old.to_owned(),
            new_text: new.to_owned(),
            replace_all: false,
        };
        edit.apply(text)
    }

    #[test]
    fn an_edit_keeps_a_files_line_ends_and_needs_one_place() {
        assert_eq!(edit("a\r\nb\r\n", "a\nb", "x\ny").unwrap(), "x\r\ny\r\n");
        for old in ["", "a", "c"] {
            assert!(edit("a a", old, "b").is_err(), "{old}");
        }
    }
}
