//! Fills in the columns that older rows lack. Only their `data` has the values, and SQL cannot read
//! that.
//!
//! Each step takes the rows that are still NULL. So it can be cut short, and several stores can do
//! it at once.

use prost::Message;
use retinue_model::{Run, RunContext, Spending, User, wire::Stored};
use retinue_proto::mesh::StoredRun;
use serde_json::json;

use super::{
    Database, Error,
    Param::{Bytes, Int, Text},
    approvals::{self, record_of},
    columns::Table,
    rows::CHUNK,
    rows::KeyedRow,
    rows::json_list,
    run_lists::labels,
    usage::SpendingRow,
};

/// Fewer than runs, because each is written again whole, with its arguments.
const APPROVALS_AT_ONCE: i64 = 64;

/// In `runs.finish_reason`, so that a row which cannot tell is read only once.
const UNKNOWN_REASON: i32 = -1;

impl Database {
    pub(super) async fn upgrade(&self) -> Result<(), Error> {
        let mut upgraded = 0;
        while let count @ 1.. = self.upgrade_runs().await? {
            if upgraded == 0 {
                tracing::info!(
                    "upgrading the stored runs; no request is served until that is done"
                );
            }
            upgraded += count;
        }
        while self.upgrade_approvals().await? > 0 {}
        while self.upgrade_memories().await? > 0 {}
        while self.label_runs().await? > 0 {}
        while self.book_runs().await? > 0 {}
        Ok(())
    }

    /// A run goes to whoever started it, and a session to whoever started its first run. An OIDC
    /// token, whose principal has a colon, is also its own user.
    async fn upgrade_runs(&self) -> Result<usize, Error> {
        let sql = "
            SELECT id, data, (SELECT data FROM runs earliest
                              WHERE earliest.tenant = runs.tenant
                                  AND earliest.session_id = runs.session_id
                                AND earliest.session_turn = 1 AND runs.session_turn > 1 LIMIT 1)
            FROM runs WHERE owner IS NULL ORDER BY id LIMIT $1";
        let rows: Vec<(String, Vec<u8>, Option<Vec<u8>>)> = self.read(sql, &[Int(CHUNK)]).await?;
        let mut owners = Vec::new();
        for (id, data, first_of_session) in &rows {
            let run = decode_run(data);
            let first = first_of_session.as_deref().and_then(decode_run);
            let owner = run
                .as_ref()
                .or(first.as_ref())
                .map_or("", principal_of)
                .to_owned();
            let session_owner = first
                .as_ref()
                .map_or(owner.as_str(), principal_of)
                .to_owned();
            if let Some(run) = run.filter(|_| session_owner != owner) {
                self.name_session_owner(id, run, &session_owner).await?;
            }
            owners.push((id, owner, session_owner));
        }
        if !owners.is_empty() {
            // `|| ''` has the rows found by their ids, and not through the index of all that are
            // left.
            let sql = "
                UPDATE runs SET owner = value->>1, session_owner = CASE WHEN session_id IS NOT NULL
                    THEN value->>2 END,
                    end_user = CASE WHEN value->>1 LIKE '%:%' THEN value->>1 END
                FROM {rows} given WHERE id = value->>0 AND owner || '' IS NULL";
            self.change::<()>(sql, &[Text(&json!(owners).to_string())])
                .await?;
        }
        Ok(rows.len())
    }

    /// Gives runs what lists filter them by.
    async fn label_runs(&self) -> Result<usize, Error> {
        let sql = "SELECT id, data FROM runs
            WHERE created_at IS NULL OR (state = {done} AND finish_reason = 0)
            ORDER BY id LIMIT $1";
        let rows: Vec<KeyedRow> = self.read(sql, &[Int(CHUNK)]).await?;
        let mut columns = Vec::new();
        let mut labelled = Vec::new();
        for (id, data) in &rows {
            let Ok(run) = Run::from_row(data) else {
                columns.push((id, 0, UNKNOWN_REASON));
                continue;
            };
            let context = &run.context;
            let reason = match i32::from(run.finish_reason()) {
                0 if run.is_done() => UNKNOWN_REASON,
                reason => reason,
            };
            columns.push((id, context.created_at, reason));
            let of_run = labels(context.caller.tenant.as_str(), &context.metadata);
            labelled.extend(of_run.map(|label| (id, label)));
        }
        if !labelled.is_empty() {
            let sql = "
                INSERT INTO run_labels (run_id, label)
                SELECT value->>0, value->>1 FROM {rows} given WHERE true ON CONFLICT DO NOTHING";
            self.change::<()>(sql, &[Text(&json!(labelled).to_string())])
                .await?;
        }
        if !columns.is_empty() {
            let sql = "
                UPDATE runs SET created_at = CAST(value->>1 AS bigint),
                    finish_reason = coalesce(nullif(finish_reason, 0), CAST(value->>2 AS bigint))
                FROM {rows} given WHERE id = value->>0";
            self.change::<()>(sql, &[Text(&json!(columns).to_string())])
                .await?;
        }
        Ok(rows.len())
    }

    /// Adds what older runs have used. That counts for their lead, on the day that they began.
    async fn book_runs(&self) -> Result<usize, Error> {
        let sql = "
            SELECT unbooked.id, runs.data, runs.end_user FROM unbooked_runs unbooked
            LEFT JOIN runs ON runs.id = unbooked.id ORDER BY unbooked.id LIMIT $1";
        let rows: Vec<(String, Option<Vec<u8>>, Option<String>)> =
            self.read(sql, &[Int(CHUNK)]).await?;
        let mut calls = Vec::new();
        for (_, data, user) in &rows {
            let Some(Ok(run)) = data.as_deref().map(Run::from_row) else {
                continue;
            };
            let context = RunContext {
                user: user.clone().map(User::new),
                ..RunContext::clone(&run.context)
            };
            for (model, usage) in run.usage.by_model {
                let call = Spending::as_reported(context.agent.clone(), model, usage);
                calls.push((context.clone(), call));
            }
        }
        let mut spending = Table::default();
        for (run, call) in &calls {
            spending.push(&SpendingRow::new(run, call, run.created_at));
        }
        if !rows.is_empty() {
            let run_ids: Vec<_> = rows.iter().map(|(id, ..)| id.as_str()).collect();
            self.book_older_runs(&run_ids, spending).await?;
        }
        Ok(rows.len())
    }

    async fn name_session_owner(
        &self,
        id: &str,
        mut run: StoredRun,
        owner: &str,
    ) -> Result<(), Error> {
        if let Some(context) = &mut run.context {
            owner.clone_into(&mut context.session_owner);
        }
        let sql = "UPDATE runs SET data = $2 WHERE id = $1 AND owner IS NULL";
        self.change::<()>(sql, &[Text(id), Bytes(&run.encode_to_vec())])
            .await
            .map(drop)
    }

    async fn upgrade_approvals(&self) -> Result<usize, Error> {
        let sql = "
            SELECT id, data, (SELECT data FROM runs WHERE runs.id = run_id)
            FROM approvals WHERE requester IS NULL ORDER BY id LIMIT $1";
        let rows: Vec<(String, Vec<u8>, Option<Vec<u8>>)> =
            self.read(sql, &[Int(APPROVALS_AT_ONCE)]).await?;
        let mut changes = Vec::new();
        let mut messages = Vec::new();
        for (id, data, run) in &rows {
            let run = run.as_deref().and_then(decode_run);
            let requester = run.as_ref().map_or("", principal_of).to_owned();
            let (data, record) = match approvals::decode(data) {
                Some(mut stored) => {
                    if let Some(approval) = &mut stored.approval {
                        approval.requested_by.clone_from(&requester);
                    }
                    (stored.encode_to_vec(), record_of(&stored).encode_to_vec())
                }
                None => (data.clone(), Vec::new()),
            };
            let start = messages.len() + 1;
            changes.push((
                id,
                requester,
                start,
                data.len(),
                start + data.len(),
                record.len(),
            ));
            messages.extend(data);
            messages.extend(record);
        }
        if !changes.is_empty() {
            let sql = "
                UPDATE approvals
                SET requester = value->>1,
                    data = substr($2, CAST(value->>2 AS integer), CAST(value->>3 AS integer)),
                    record = substr($2, CAST(value->>4 AS integer), CAST(value->>5 AS integer))
                FROM {rows} given WHERE id = value->>0 AND requester || '' IS NULL";
            self.change::<()>(sql, &[Text(&json!(changes).to_string()), Bytes(&messages)])
                .await?;
        }
        Ok(rows.len())
    }

    async fn upgrade_memories(&self) -> Result<usize, Error> {
        let sql = "SELECT id FROM memories WHERE principal IS NULL ORDER BY id LIMIT $1";
        let rows: Vec<(String,)> = self.read(sql, &[Int(CHUNK)]).await?;
        if rows.is_empty() {
            return Ok(0);
        }
        let ids = json_list(rows.iter().map(|(id,)| id.as_str()));
        let sql = "
            UPDATE memories SET principal = CASE
                WHEN owner LIKE 'principal:%' THEN substr(owner, length('principal:') + 1)
                WHEN owner LIKE 'session:%' THEN coalesce((
                    SELECT runs.owner FROM runs
                    WHERE runs.tenant = memories.tenant AND session_turn = 1
                      AND session_id = substr(memories.owner, length('session:') + 1)
                    ORDER BY runs.id || '' LIMIT 1), '')
                ELSE '' END
            WHERE id {in_list} AND principal || '' IS NULL";
        self.change::<()>(sql, &[Text(&ids)]).await?;
        Ok(rows.len())
    }
}

/// Rows are upgraded as messages, so that nothing but their owner changes.
fn decode_run(data: &[u8]) -> Option<StoredRun> {
    StoredRun::decode(data)
        .ok()
        .filter(|run| run.context.is_some())
}

fn principal_of(run: &StoredRun) -> &str {
    let caller = run
        .context
        .as_ref()
        .and_then(|context| context.caller.as_ref());
    caller.map_or("", |caller| &caller.principal)
}
