//! The bytes of files, and the holds that keep them.

use std::ops::Range;

use bytes::Bytes;
use retinue_ledger::Audience;
use retinue_model::{File, FileId, FileOwner, Millis, RunId, User, WorkspaceSize};
use retinue_proto::{api, limits::MAX_FILE_BYTES};
use serde_json::json;

use super::{
    Database, Error, Param,
    Param::{Int, Text},
    UserKey,
    columns::named_row,
    rows::{CHUNK, json_list},
};

/// How long a file is kept that no log names. It outlasts any outage that a task waits out.
const HOLD_MS: Millis = 24 * 3_600_000;
/// Longer than a task takes from storing a file to naming it.
const SHORT_HOLD_MS: Millis = 300_000;

/// What keeps files for a while.
#[derive(Clone)]
pub(crate) struct Holder {
    pub owner: FileOwner,
    /// The run that is about to name them; `None` for an upload.
    pub run_id: Option<RunId>,
    pub user: Option<User>,
}

named_row! {
    struct FileRow {
        key: String,
        name: String,
        media_type: String,
        size: i64,
    }
}

/// As `files.key` has it. Neither a tenant nor a principal has a space.
pub(super) fn file_key(owner: &FileOwner, id: &FileId) -> String {
    format!("{} {} {id}", owner.tenant, owner.principal)
}

pub(super) fn id_in(key: &str) -> FileId {
    FileId::new(key.rsplit(' ').next().unwrap_or(key))
}

fn key_list<'a>(owner: &FileOwner, ids: impl IntoIterator<Item = &'a FileId>) -> String {
    let keys: Vec<_> = ids.into_iter().map(|id| file_key(owner, id)).collect();
    json_list(keys.iter().map(String::as_str))
}

fn is_for(audience: Audience) -> &'static str {
    match audience {
        Audience::Owner => "true",
        Audience::Reviewers => "for_reviewers",
    }
}

fn uploads_of(owner: &FileOwner) -> String {
    format!("upload {} {} ", owner.tenant, owner.principal)
}

impl Holder {
    fn column(&self) -> String {
        match &self.run_id {
            Some(run_id) => run_id.to_string(),
            None => uploads_of(&self.owner) + self.user.as_ref().map_or("", User::as_str),
        }
    }

    fn user_column(&self) -> Option<String> {
        let user = UserKey {
            tenant: self.owner.tenant.as_str(),
            owner: self.owner.principal.as_str(),
            name: self.user.as_ref()?.as_str(),
        };
        Some(user.column())
    }
}

impl From<FileRow> for File {
    fn from(row: FileRow) -> Self {
        Self {
            id: id_in(&row.key),
            name: row.name,
            media_type: row.media_type,
            size: row.size as u32,
            path: None,
        }
    }
}

impl Database {
    /// Those of these files that are stored, without names.
    pub async fn stored_files<'a>(
        &self,
        owner: &FileOwner,
        ids: impl IntoIterator<Item = &'a FileId>,
    ) -> Result<Vec<File>, Error> {
        let sql = "SELECT key, '' AS name, media_type, size FROM files WHERE key {in_list}";
        let rows: Vec<FileRow> = self.read(sql, &[Text(&key_list(owner, ids))]).await?;
        Ok(rows.into_iter().map(File::from).collect())
    }

    /// Stores `new`, which have what their bytes show them to be, and holds `held`. Refused if one
    /// of those is not stored.
    pub async fn hold_files(
        &self,
        holder: &Holder,
        new: &[(File, Bytes)],
        held: &[File],
    ) -> Result<(), Error> {
        // SQLite takes a part of an empty buffer for NULL.
        let mut buffer = vec![0];
        let mut rows = Vec::new();
        for (file, data) in new {
            let key = file_key(&holder.owner, &file.id);
            rows.push(json!([key, file.media_type, data.len(), buffer.len() + 1]));
            buffer.extend_from_slice(data);
        }
        for file in held {
            let key = file_key(&holder.owner, &file.id);
            rows.push(json!([
                key,
                file.media_type,
                null,
                null,
                file.name,
                holder.user_column()
            ]));
        }
        // In the order of their keys, so that two of these never wait for each other.
        let statements = [
            "INSERT INTO files (key, media_type, size, data)
             SELECT value->>0, value->>1, CAST(value->>2 AS bigint),
                 substr($2, CAST(value->>3 AS integer), CAST(value->>2 AS integer))
             FROM (SELECT value FROM {rows} given WHERE value->>2 IS NOT NULL
                 ORDER BY value->>0) added
             WHERE true ON CONFLICT DO NOTHING",
            "INSERT INTO file_holds (holder, file, media_type, name, user_key, expires_at)
             SELECT $3, value->>0, value->>1, value->>4, value->>5, {now} + $4
             FROM {rows} given WHERE value->>2 IS NULL ORDER BY 2
             ON CONFLICT (holder, file) DO UPDATE SET
                 name = excluded.name, media_type = excluded.media_type,
                 expires_at = excluded.expires_at
             WHERE file_holds.expires_at IS NOT NULL",
        ];
        let params = [
            Text(&json!(rows).to_string()),
            Param::Bytes(&buffer),
            Text(&holder.column()),
            Int(HOLD_MS),
        ];
        self.change_together(&statements.map(str::to_owned), &params)
            .await
    }

    /// A file as this holder has it.
    pub async fn held_file(
        &self,
        holder: &Holder,
        id: &FileId,
        audience: Audience,
    ) -> Result<Option<File>, Error> {
        // What a run holds only for a while, a hook may yet keep from its watchers.
        let sql = format!(
            "SELECT key, name, file_holds.media_type, size FROM file_holds CROSS JOIN files
            WHERE holder = $1 AND file = $2 AND key = file AND {}
                AND (expires_at IS NULL OR holder LIKE 'upload %')",
            is_for(audience)
        );
        let params = [holder.column(), file_key(&holder.owner, id)];
        let mut rows: Vec<FileRow> = self
            .read(&sql, &[Text(&params[0]), Text(&params[1])])
            .await?;
        Ok(rows.pop().map(File::from))
    }

    /// The files that a run's log names, in the order of their ids from after this one.
    pub async fn files_of_run(
        &self,
        owner: &FileOwner,
        run_id: &RunId,
        audience: Audience,
        after: &FileId,
        limit: usize,
    ) -> Result<Vec<File>, Error> {
        let sql = format!(
            "SELECT key, name, file_holds.media_type, size FROM file_holds CROSS JOIN files
            WHERE holder = $1 AND file > $2 AND expires_at + 0 IS NULL AND key = file || '' AND {}
            ORDER BY file LIMIT $3",
            is_for(audience)
        );
        let after = file_key(owner, after);
        let params = [Text(run_id.as_str()), Text(&after), Int(limit as i64)];
        let rows: Vec<FileRow> = self.read(&sql, &params).await?;
        Ok(rows.into_iter().map(File::from).collect())
    }

    /// The id and the bytes of each of these files that is stored.
    pub async fn file_contents(
        &self,
        owner: &FileOwner,
        ids: &[FileId],
        part: Option<Range<u32>>,
    ) -> Result<Vec<api::File>, Error> {
        let keys = key_list(owner, ids);
        let rows: Vec<(String, Vec<u8>)> = match part {
            None => {
                let sql = "SELECT key, data FROM files WHERE key {in_list}";
                self.read(sql, &[Text(&keys)]).await?
            }
            Some(part) => {
                let sql = "SELECT key, substr(data, CAST($2 AS integer), CAST($3 AS integer))
                    FROM files WHERE key {in_list}";
                let params = [
                    Text(&keys),
                    Int(i64::from(part.start) + 1),
                    Int(part.len() as i64),
                ];
                self.read(sql, &params).await?
            }
        };
        let file = |(key, data): (String, Vec<u8>)| api::File {
            id: id_in(&key).into(),
            data: data.into(),
            ..api::File::default()
        };
        Ok(rows.into_iter().map(file).collect())
    }

    /// How much an owner has uploaded that no run has used.
    pub async fn unused_uploads(&self, owner: &FileOwner) -> Result<WorkspaceSize, Error> {
        let sql = "
            SELECT count(*), CAST(coalesce(sum(size), 0) AS bigint) FROM file_holds CROSS JOIN files
            WHERE holder >= $1 AND holder < $2 AND key = file || ''";
        let first = uploads_of(owner);
        let end = format!("{}!", first.trim_end());
        let rows: Vec<(i64, i64)> = self.read(sql, &[Text(&first), Text(&end)]).await?;
        let (files, bytes) = rows.first().copied().unwrap_or((0, 0));
        Ok(WorkspaceSize {
            files: files as u32,
            bytes: bytes as u64,
        })
    }

    /// Ends the holds on these files that would expire.
    pub async fn release_files(&self, holder: &Holder, ids: &[FileId]) -> Result<(), Error> {
        let sql = "DELETE FROM file_holds
            WHERE holder = $2 AND file {in_list} AND expires_at + 0 IS NOT NULL";
        let keys = key_list(&holder.owner, ids);
        self.change::<()>(sql, &[Text(&keys), Text(&holder.column())])
            .await
            .map(drop)
    }

    /// Has them expire soon.
    pub async fn shorten_holds(&self, holder: &Holder, ids: &[FileId]) -> Result<(), Error> {
        let sql = "UPDATE file_holds SET expires_at = {now} + $3
            WHERE holder = $2 AND file {in_list} AND expires_at + 0 IS NOT NULL";
        let keys = key_list(&holder.owner, ids);
        let params = [Text(&keys), Text(&holder.column()), Int(SHORT_HOLD_MS)];
        self.change::<()>(sql, &params).await.map(drop)
    }

    /// Ends those on all that is held for a user.
    pub async fn release_files_of(&self, user: UserKey<'_>) -> Result<(), Error> {
        let sql = "DELETE FROM file_holds WHERE user_key = $1";
        self.change::<()>(sql, &[Text(&user.column())])
            .await
            .map(drop)
    }

    pub async fn end_expired_holds(&self) -> Result<(), Error> {
        let expired = "FROM file_holds WHERE expires_at < {now}";
        // A read first, since on SQLite every change waits for the writer.
        if self
            .read_number(&format!("SELECT CAST(1 AS bigint) {expired} LIMIT 1"), &[])
            .await?
            > 0
        {
            self.change::<()>(&format!("DELETE {expired}"), &[]).await?;
        }
        Ok(())
    }

    /// Deletes the files that have lost their last reference.
    pub async fn collect_files(&self) -> Result<(), Error> {
        let released = "
            SELECT id, file, coalesce((SELECT size FROM files WHERE key = file), 0)
            FROM released_files ORDER BY id LIMIT $1";
        let unreferenced = "
            DELETE FROM files WHERE key {in_list}
                AND NOT EXISTS (SELECT 1 FROM file_holds WHERE file = files.key)
                AND NOT EXISTS (SELECT 1 FROM workspace_files WHERE file = files.key)";
        let done = "DELETE FROM released_files
            WHERE id IN (SELECT CAST(value->>0 AS bigint) FROM {rows} given)";
        loop {
            // On SQLite, every commit waits while the bytes are overwritten.
            let mut bytes = 0;
            let has_room = |(_, _, size): &(i64, String, i64)| {
                bytes += *size as usize;
                bytes < MAX_FILE_BYTES
            };
            let rows = self
                .read_while(super::Lane::Shared, released, &[Int(CHUNK)], has_room)
                .await?;
            if rows.is_empty() {
                return Ok(());
            }
            let keys = json_list(rows.iter().map(|(_, key, _)| key.as_str()));
            match self.change::<()>(unreferenced, &[Text(&keys)]).await {
                // One of them has just been given a new reference.
                Err(error) if error.is_refusal() => continue,
                deleted => deleted?,
            };
            let ids: Vec<_> = rows.iter().map(|(id, ..)| [id]).collect();
            self.change::<()>(done, &[Text(&json!(ids).to_string())])
                .await?;
        }
    }
}
