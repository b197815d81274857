//! Reading the log.

use std::collections::HashMap;

use retinue_model::{Prefix, Record, wire::Stored};
use serde_json::json;

use super::{
    Database, Error,
    Param::{self, Int, Text},
    rows::{CHUNK, KeyedRow},
};

impl Database {
    pub async fn records_of_run(
        &self,
        run_id: &str,
        after_event: u32,
    ) -> Result<Vec<Record>, Error> {
        let sql = "SELECT run_id, data FROM log WHERE run_id = $1 AND last_event > $2 ORDER BY \
            last_event LIMIT $3";
        self.records(sql, &[Text(run_id), Int(after_event.into()), Int(CHUNK)])
            .await
    }

    pub async fn records_of(&self, prefix: &Prefix, skip: u32) -> Result<Vec<Record>, Error> {
        let sql = "
            SELECT run_id, data FROM log WHERE conversation = $1 AND position >= $2
                AND position < $3
            ORDER BY position LIMIT $4";
        self.records(
            sql,
            &[
                Text(prefix.conversation.as_str()),
                Int(skip.into()),
                Int(prefix.length.into()),
                Int(CHUNK),
            ],
        )
        .await
    }

    /// The records with events after a number, of as many runs as fit a page. The last run may be
    /// cut short, and records that cannot be read are left out.
    pub async fn records_of_runs(
        &self,
        after_events: &[(&str, u32)],
    ) -> Result<HashMap<String, Vec<Record>>, Error> {
        let sql = "
            SELECT run_id, data FROM {rows} given CROSS JOIN log
            WHERE run_id = value->>0 AND last_event > CAST(value->>1 AS bigint)
            ORDER BY run_id || '', last_event";
        let rows = self
            .page(sql, &[Text(&json!(after_events).to_string())], usize::MAX)
            .await?;
        let mut records = HashMap::<_, Vec<_>>::new();
        for (run_id, data) in rows.items {
            records
                .entry(run_id)
                .or_default()
                .extend(Record::from_row(&data));
        }
        Ok(records)
    }

    async fn records(&self, sql: &str, params: &[Param<'_>]) -> Result<Vec<Record>, Error> {
        let decode = |(run_id, data): KeyedRow| {
            Record::from_row(&data)
                .map_err(|_| Error::Unreadable(format!("a log entry of run {run_id}")))
        };
        self.page(sql, params, usize::MAX)
            .await?
            .items
            .into_iter()
            .map(decode)
            .collect()
    }
}
