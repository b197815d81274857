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

    pub fn all() -> Self {
        Self {
            first: String::new(),
            end: char::MAX.to_string().repeat(200),
        }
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

/// Of the conversation `$2`, as its first `$3` records have left it.
const IS_CURRENT: &str = "
    version.conversation = $2 AND files.key = version.file || ''
    AND version.position + 0 = (
        SELECT max(position) FROM workspace_files
        WHERE conversation = $2 AND path = version.path AND position < $3)";

impl Database {
    /// In the order of their paths.
    pub async fn workspace_files(
        &self,
        lead: &Prefix,
        ranges: &[Paths],
    ) -> Result<Vec<WorkspaceFile>, Error> {
        let sql = format!(
            "SELECT version.path, files.key, media_type, size, executable
            FROM {{rows}} given CROSS JOIN workspace_files version CROSS JOIN files
            WHERE {IS_CURRENT}
                AND version.path >= given.value->>0 AND version.path < given.value->>1
            ORDER BY version.path || ''"
        );
        let ranges: Vec<_> = ranges
            .iter()
            .map(|range| [&range.first, &range.end])
            .collect();
        self.read_versions(&sql, &json!(ranges).to_string(), lead)
            .await
    }

    /// The first few whose paths follow this one.
    pub async fn workspace_page(
        &self,
        lead: &Prefix,
        after: &str,
        limit: usize,
    ) -> Result<Vec<WorkspaceFile>, Error> {
        let sql = format!(
            "SELECT version.path, files.key, media_type, size, executable
            FROM workspace_files version CROSS JOIN files
            WHERE {IS_CURRENT} AND version.path > $1
            ORDER BY version.path LIMIT {limit}"
        );
        self.read_versions(&sql, after, lead).await
    }

    async fn read_versions(
        &self,
        sql: &str,
        paths: &str,
        lead: &Prefix,
    ) -> Result<Vec<WorkspaceFile>, Error> {
        let params = [
            Text(paths),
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
