//! The tools of a workspace, as a model sees them.

use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};

use crate::builtin_tools::READ_FILE;
use crate::{Action, Tool};

pub(crate) const TOOL_NAMES: [&str; 6] = [
    "list_files",
    READ_FILE,
    "search_files",
    "write_file",
    "edit_file",
    "delete_file",
];

/// What `workspace: true` adds to an agent.
pub static WORKSPACE_TOOLS: LazyLock<[Arc<Tool>; 6]> = LazyLock::new(|| {
    use WorkspaceAction::*;
    [List, Read, Search, Write, Edit, Delete].map(WorkspaceAction::tool)
});

/// What a tool of the workspace does, in the order of their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkspaceAction {
    /// Lists files.
    List,
    /// Shows one.
    Read,
    /// Finds lines.
    Search,
    /// Creates or replaces a file.
    Write,
    /// Replaces some of its text.
    Edit,
    /// Deletes it.
    Delete,
}

impl WorkspaceAction {
    fn tool(self) -> Arc<Tool> {
        let path = text("From the top of the workspace, such as notes/plan.md");
        let folder = text("Only this folder or file; by default, the whole workspace");
        let (description, properties, required): (_, _, &[_]) = match self {
            Self::List => (
                "Lists the files of the workspace, which all agents of this session share.",
                json!({ "path": folder }),
                &[],
            ),
            Self::Read => (
                "Reads a text file, a picture or a PDF of the workspace.",
                with_range(json!({ "path": path })),
                &["path"],
            ),
            Self::Search => (
                "Finds the lines in the workspace's text files that match a regular expression.",
                json!({ "pattern": text("Such as (?i)total \\d+"), "path": folder }),
                &["pattern"],
            ),
            Self::Write => (
                "Creates a file in the workspace, or replaces one that you have read.",
                json!({ "path": path, "content": text("The whole text") }),
                &["path", "content"],
            ),
            Self::Edit => (
                "Replaces a piece of text in a file of the workspace.",
                json!({
                    "path": path,
                    "old_text": text("Exactly as the file has it, and enough to be there once"),
                    "new_text": text("What takes its place"),
                    "replace_all": { "type": "boolean", "description": "Wherever it is" },
                }),
                &["path", "old_text", "new_text"],
            ),
            Self::Delete => (
                "Deletes a file of the workspace that you have read.",
                json!({ "path": path }),
                &["path"],
            ),
        };
        let name = TOOL_NAMES[self as usize];
        Tool::provided(
            name,
            description,
            properties,
            required,
            Action::Workspace(self),
        )
    }
}

pub(crate) fn text(description: &str) -> Value {
    json!({ "type": "string", "description": description })
}

/// Adds the arguments by which a long text is read in parts.
pub(crate) fn with_range(mut properties: Value) -> Value {
    let count = |about| json!({ "type": "integer", "minimum": 0, "description": about });
    properties["line"] = count("The line to start at; the first is 1");
    properties["column"] = count("Where in a very long line to start");
    properties["lines"] = count("At most this many lines");
    properties
}
