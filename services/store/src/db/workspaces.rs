//! The files of a workspace, as a prefix of its lead's conversation has left them.

use retinue_model::{Prefix, WorkspaceFile, WorkspacePath};
use serde_json::json;

use super::{
    Database, Error,
    Param::{Int, Text},
    columns::named_row,
    files::id_in,
};

/// A range of paths. No path has a control character, so the first of those ends a range just after
/// a path.
pub(crate) struct Paths {
    first: String,
    end: String,
}

impl Paths {
    pub fn only(path: &WorkspacePath) -> Self {
        Self {
            first: path.to_string(),
            end: format!("{path}\u{1}"),
        }
    }

    /// `0` is the character after `/`.
    pub fn inside(folder: &WorkspacePath) -> Self {
        Self {
            first: format!("{folder}/"),
            end: format!("{folder}0"),
        }
    }

    pub fn after(path: &str) -> Self {
        Self {
            first: format!("{path}\u{1}"),
            end: char::MAX.to_string().repeat(200),
        }
    }

    pub fn all() -> Self {
        Self::after("")
    }
}

named_row! {
    struct VersionRow {
        path: String,
        key: String,
        media_type: String,
        size: i64,
        executable: bool,
    }
}

impl Database {
    /// In the order of their paths.
    pub async fn workspace_files(
        &self,
        lead: &Prefix,
        ranges: &[Paths],
    ) -> Result<Vec<WorkspaceFile>, Error> {
        let sql = "
            SELECT version.path, files.key, media_type, size, executable
            FROM {rows} given CROSS JOIN workspace_files version CROSS JOIN files
            WHERE version.conversation = $2
                AND version.path >= given.value->>0 AND version.path < given.value->>1
                AND version.position + 0 = (
                    SELECT max(position) FROM workspace_files
                    WHERE conversation = $2 AND path = version.path AND position < $3)
                AND files.key = version.file || ''
            ORDER BY version.path || ''";
        let ranges: Vec<_> = ranges
            .iter()
            .map(|range| [&range.first, &range.end])
            .collect();
        let params = [
            Text(&json!(ranges).to_string()),
            Text(lead.conversation.as_str()),
            Int(lead.length.into()),
        ];
        let version = |row: VersionRow| {
            let unreadable = |_| Error::Unreadable("a path of a workspace".to_owned());
            Ok(WorkspaceFile {
                path: WorkspacePath::parse(&row.path).map_err(unreadable)?,
                id: id_in(&row.key),
                media_type: row.media_type,
                size: row.size as u32,
                is_executable: row.executable,
            })
        };
        self.read(sql, &params)
            .await?
            .into_iter()
            .map(version)
            .collect()
    }
}
