//! Deleting runs and sessions.
//!
//! Two things outlast a run. Its approvals stay as records without content. And while a webhook or
//! its trace has yet to go out, its row waits in `erased_runs`, where only they can find it; for a
//! trace its log waits too. Once only a trace without content is left, both are cut down to their
//! outline.

use prost::Message;
use retinue_model::{
    Run, RunId,
    wire::{self, Stored},
};
use retinue_proto::{
    api::Event,
    mesh::{Record, StoredRun},
};
use serde_json::json;

use super::{
    Database, Error,
    Param::{Bytes, Int, Text},
    SessionKey,
    rows::{CHUNK, KeyedRow, Page},
};

/// Deliveries have no index by run. The ids of those that tell of a run's end are the run's, `_`,
/// and a webhook's name or, for its trace, nothing.
fn has_unsent_delivery(run_id: &str) -> String {
    format!("EXISTS ({})", deliveries_of(run_id))
}

fn deliveries_of(run_id: &str) -> String {
    format!(
        "SELECT 1 FROM deliveries WHERE deliveries.id > {run_id} AND deliveries.id < {run_id} || \
         '~'"
    )
}

fn has_unsent_webhook(run_id: &str) -> String {
    format!(
        "EXISTS ({} AND deliveries.id <> {run_id} || '_')",
        deliveries_of(run_id)
    )
}

fn has_unsent_trace(run_id: &str) -> String {
    format!("EXISTS (SELECT 1 FROM deliveries WHERE deliveries.id = {run_id} || '_')")
}

/// The statements that delete the runs which meet `condition`.
fn erase(condition: &str) -> Vec<String> {
    let runs = format!("FROM runs WHERE {condition}");
    vec![
        format!(
            "INSERT INTO erased_runs (id, data) SELECT id, data {runs} AND {} ON CONFLICT DO \
             NOTHING",
            has_unsent_delivery("runs.id")
        ),
        format!(
            "DELETE FROM log WHERE run_id IN (SELECT id {runs} AND NOT {})",
            has_unsent_trace("runs.id")
        ),
        format!("UPDATE approvals SET data = record WHERE run_id IN (SELECT id {runs})"),
        format!("DELETE FROM file_holds WHERE holder IN (SELECT id {runs})"),
        format!("DELETE FROM workspace_files WHERE run_id IN (SELECT id {runs})"),
        format!("DELETE FROM run_labels WHERE run_id IN (SELECT id {runs})"),
        format!("DELETE {runs}"),
    ]
}

impl Database {
    /// Refused if a later run has joined the session meanwhile. Does nothing if its last run is
    /// gone, since a session of that name is then a new one.
    pub async fn erase_session(
        &self,
        session: SessionKey<'_>,
        last_run_id: &RunId,
    ) -> Result<(), Error> {
        let last_turn = "(SELECT session_turn FROM runs WHERE id = $4)";
        let mut statements = vec![format!(
            "DELETE FROM memories WHERE tenant = $1 AND principal = $2 AND owner = $5 AND \
             {last_turn} > 0"
        )];
        let runs = format!(
            "tenant = $1 AND session_owner = $2 AND session_id = $3 AND session_turn <= {last_turn}"
        );
        statements.extend(erase(&runs));
        let slot_owner = format!("{}{}", wire::SESSION_OWNER_PREFIX, session.id);
        let params = [
            session.tenant,
            session.owner,
            session.id,
            last_run_id.as_str(),
            &slot_owner,
        ]
        .map(Text);
        self.change_together(&statements, &params).await
    }

    /// Only for finished runs that have no session. Those that they retried go with them.
    pub async fn erase_runs(&self, run_ids: &[&str]) -> Result<(), Error> {
        let with_retried = "id IN (
            WITH RECURSIVE chain (id, previous_id) AS (
                SELECT id, previous_id FROM runs WHERE id {in_list}
                UNION ALL
                SELECT retried.id, retried.previous_id FROM chain CROSS JOIN runs retried
                WHERE retried.id = chain.previous_id)
            SELECT id FROM chain)";
        self.change_together(&erase(with_retried), &[Text(&json!(run_ids).to_string())])
            .await
    }

    /// Deletes what was kept of erased runs and no delivery needs. Returns whether there was any.
    pub async fn purge_erased_runs(&self) -> Result<bool, Error> {
        let deleted = self.delete_delivered_runs().await?;
        let reduced = self.reduce_traced_runs().await?;
        if deleted || reduced {
            self.scrub().await;
        }
        Ok(deleted || reduced)
    }

    async fn reduce_traced_runs(&self) -> Result<bool, Error> {
        let due = format!(
            "SELECT id, data FROM erased_runs WHERE NOT reduced AND NOT {} LIMIT $1",
            has_unsent_webhook("erased_runs.id")
        );
        let mut found_any = false;
        loop {
            let rows: Vec<KeyedRow> = self.read(&due, &[Int(CHUNK)]).await?;
            if rows.is_empty() {
                return Ok(found_any);
            }
            found_any = true;
            for (run_id, data) in rows {
                match Run::from_row(&data) {
                    Ok(run) if has_content(&run) => {
                        let sql = "UPDATE erased_runs SET reduced = true WHERE id = $1";
                        self.change::<()>(sql, &[Text(&run_id)]).await?;
                    }
                    Ok(run) => {
                        self.reduce_to_outline(&run_id, StoredRun::from(&run))
                            .await?
                    }
                    Err(_) => {
                        self.reduce_to_outline(&run_id, StoredRun::default())
                            .await?
                    }
                }
            }
        }
    }

    /// One record takes the place of the run's log.
    async fn reduce_to_outline(&self, run_id: &str, run: StoredRun) -> Result<(), Error> {
        let mut outline = Record {
            first_event: 1,
            ..Record::default()
        };
        loop {
            let records = match self
                .records_of_run(run_id, outline.notices.len() as u32)
                .await
            {
                Err(Error::Unreadable(_)) => break,
                records => records?,
            };
            let known = outline.notices.len();
            let events = records
                .iter()
                .flat_map(|record| record.events(&RunId::new(run_id)));
            outline.notices.extend(
                events
                    .filter(|event| event.number as usize > known)
                    .map(Event::outline),
            );
            if outline.notices.len() == known {
                break;
            }
        }
        let statements = [
            "UPDATE erased_runs SET data = $2, reduced = true WHERE id = $1",
            "DELETE FROM log WHERE run_id = $1",
            "INSERT INTO log (conversation, position, run_id, last_event, data)
             SELECT id, 0, id, $3, $4 FROM erased_runs WHERE id = $1",
        ];
        let run = run.outline().encode_to_vec();
        let params = [
            Text(run_id),
            Bytes(&run),
            Int(outline.notices.len() as i64),
            Bytes(&outline.encode_to_vec()),
        ];
        self.change_together(&statements.map(str::to_owned), &params)
            .await
    }

    async fn delete_delivered_runs(&self) -> Result<bool, Error> {
        let unsent = has_unsent_delivery("erased_runs.id");
        let due = format!(
            "SELECT id FROM erased_runs
             WHERE NOT {unsent} OR (NOT {} AND EXISTS (SELECT 1 FROM log
                 WHERE run_id = erased_runs.id)) LIMIT $1",
            has_unsent_trace("erased_runs.id")
        );
        let statements = [
            "DELETE FROM log WHERE run_id {in_list}".to_owned(),
            format!("DELETE FROM erased_runs WHERE id {{in_list}} AND NOT {unsent}"),
        ];
        let mut found_any = false;
        loop {
            let rows: Vec<(String,)> = self.read(&due, &[Int(CHUNK)]).await?;
            if rows.is_empty() {
                return Ok(found_any);
            }
            found_any = true;
            let run_ids: Vec<_> = rows.into_iter().map(|(id,)| id).collect();
            self.change_together(&statements, &[Text(&json!(run_ids).to_string())])
                .await?;
        }
    }

    /// Finished runs with ids in a range, oldest first, leaving out those that a retry or a later
    /// run of their session follows.
    pub async fn last_finished_runs(
        &self,
        after: &str,
        before: &str,
        size: usize,
    ) -> Result<Page<Run>, Error> {
        let sql = "
            SELECT id, data FROM runs
            WHERE id > $1 AND id < $2 AND state = {done} AND NOT waiting
              AND NOT EXISTS (SELECT 1 FROM runs later WHERE later.previous_id = runs.id)
            ORDER BY id LIMIT $3";
        self.page_of_runs(
            sql,
            &[Text(after), Text(before), Int(size as i64 + 1)],
            size,
        )
        .await
    }

    /// Gives up on the webhooks and traces of deleted runs whose ids come before `before`.
    pub async fn drop_deliveries_of_erased_runs(&self, before: &str) -> Result<(), Error> {
        let sql = "DELETE FROM deliveries WHERE id IN (
            SELECT id FROM deliveries
            WHERE run_id < $1 AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.id = run_id)
            ORDER BY id {for_update})";
        self.change::<()>(sql, &[Text(before)]).await?;
        self.purge_erased_runs().await.map(drop)
    }

    /// Deletes some of the records of deleted runs' approvals whose ids come before `before`.
    /// Returns how many.
    pub async fn erase_decisions(&self, before: &str) -> Result<usize, Error> {
        let sql = "
            DELETE FROM approvals WHERE id IN (
                SELECT id FROM approvals WHERE id < $1 AND NOT EXISTS (SELECT 1 FROM runs
                    WHERE runs.id = run_id)
                ORDER BY id LIMIT $2)
            RETURNING id";
        Ok(self
            .change::<(String,)>(sql, &[Text(before), Int(CHUNK)])
            .await?
            .len())
    }
}

fn has_content(run: &Run) -> bool {
    run.context
        .trace
        .as_ref()
        .is_some_and(|trace| trace.has_content)
}
