//! Webhooks and traces that have yet to go out.

use retinue_model::{Delivery, DeliveryKind, wire::Stored};
use retinue_proto::mesh::{Destination, TraceProgress};
use serde_json::json;

use super::{
    Database, Error,
    Param::{Int, Text},
    columns::named_row,
    rows::AmongRuns,
};
use crate::engine::Among;

named_row! {
    struct ClaimedRow {
        id: String,
        data: Vec<u8>,
        sent_event: i64,
        shown_event: i64,
        failing_since: Option<i64>,
    }
}

named_row! {
    /// What one webhook has yet to be sent.
    pub(crate) struct WebhookBacklog {
        webhook: String,
        deliveries: i64,
        oldest_ms: i64,
    }
}

impl Database {
    pub async fn webhook_backlogs(&self) -> Result<Vec<WebhookBacklog>, Error> {
        let sql = "
            SELECT webhook, count(*) AS deliveries,
                   {now} - min(coalesce(queued_at, due_at)) AS oldest_ms
            FROM deliveries WHERE destination = $1 GROUP BY webhook";
        self.read(sql, &[Int(Destination::Webhook as i64)]).await
    }

    pub async fn claim_deliveries(
        &self,
        to: Destination,
        limit: u32,
        lease_ms: u32,
        among: &Among,
    ) -> Result<Vec<Delivery>, Error> {
        let among = AmongRuns::from(among);
        let sql = "
            UPDATE deliveries SET due_at = {now} + $3, stage = 1 WHERE id IN (
                SELECT id FROM deliveries WHERE destination = $1 AND due_at <= {now} {among}
                ORDER BY due_at LIMIT $2 {skip_locked})
            RETURNING id, data, sent_event, shown_event, failing_since";
        let sql = among.fill(sql, "run_id");
        let params = among.with(&[
            Int(i32::from(to).into()),
            Int(limit.into()),
            Int(lease_ms.into()),
        ]);
        let mut deliveries = Vec::new();
        for row in self.change::<ClaimedRow>(&sql, &params).await? {
            let id = row.id;
            match Delivery::from_row(&row.data) {
                Ok(mut delivery) if delivery.id == id => {
                    if let DeliveryKind::Trace(cursor) = &mut delivery.kind {
                        cursor.sent_event = row.sent_event as u32;
                        cursor.shown_event = row.shown_event as u32;
                        cursor.failing_since = row.failing_since;
                    }
                    deliveries.push(delivery);
                }
                _ => {
                    tracing::error!("dropping delivery {id}, whose stored row is damaged");
                    self.delete_deliveries(&[id]).await?;
                }
            }
        }
        Ok(deliveries)
    }

    pub async fn delete_deliveries(&self, ids: &[String]) -> Result<(), Error> {
        self.change::<()>(
            "DELETE FROM deliveries WHERE id IN (
                SELECT id FROM deliveries WHERE id {in_list} ORDER BY id {for_update})",
            &[Text(&json!(ids).to_string())],
        )
        .await
        .map(drop)
    }

    /// A trace that has caught up is due at once if a commit has come since it was claimed.
    pub async fn note_trace_progress(&self, traces: &[TraceProgress]) -> Result<(), Error> {
        let mut rows = Vec::new();
        for trace in traces {
            if let Some(cursor) = trace.cursor {
                rows.push(json!([
                    trace.id,
                    cursor.sent_event,
                    cursor.shown_event,
                    cursor.failing_since,
                    trace.due_after_ms,
                    u8::from(trace.caught_up),
                ]));
            }
        }
        // The rows are locked in the order that commits take them in.
        let sql = "
            UPDATE deliveries
            SET sent_event = given.sent, shown_event = given.shown, failing_since = given.failing,
                due_at = {now} + CASE WHEN caught_up = 1 AND stage = 0 THEN 0 ELSE wait END,
                stage = CASE WHEN caught_up = 1 AND stage = 1 THEN 2 ELSE stage END
            FROM (SELECT value->>0 AS id, CAST(value->>1 AS bigint) AS sent,
                         CAST(value->>2 AS bigint) AS shown, CAST(value->>3 AS bigint) AS failing,
                         CAST(value->>4 AS bigint) AS wait, CAST(value->>5 AS bigint) AS caught_up
                  FROM {rows} listed) given
            WHERE deliveries.id = given.id AND sent_event <= given.sent AND (
                SELECT count(*) FROM (
                    SELECT 1 FROM deliveries WHERE id IN (SELECT value->>0 FROM {rows} listed)
                    ORDER BY id {for_update}) locked) > 0";
        self.change::<()>(sql, &[Text(&json!(rows).to_string())])
            .await
            .map(drop)
    }

    pub async fn put_off_deliveries(&self, ids: &[String], wait_ms: u32) -> Result<(), Error> {
        let sql = "UPDATE deliveries SET due_at = {now} + $2 WHERE id {in_list}";
        self.change::<()>(sql, &[Text(&json!(ids).to_string()), Int(wait_ms.into())])
            .await
            .map(drop)
    }
}
