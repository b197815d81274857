//! Webhooks and traces that have yet to go out.

use retinue_model::{Delivery, wire::Stored};
use retinue_proto::mesh::Destination;
use serde_json::json;

use super::{
    Database, Error,
    Param::{Int, Text},
    rows::{AmongRuns, KeyedRow},
};
use crate::engine::Among;

impl Database {
    pub async fn claim_deliveries(
        &self,
        to: Destination,
        limit: u32,
        lease_ms: u32,
        among: &Among,
    ) -> Result<Vec<Delivery>, Error> {
        let among = AmongRuns::from(among);
        let sql = "
            UPDATE deliveries SET due_at = {now} + $3 WHERE id IN (
                SELECT id FROM deliveries WHERE destination = $1 AND due_at <= {now} {among}
                ORDER BY due_at LIMIT $2 {skip_locked})
            RETURNING id, data";
        let sql = among.fill(sql, "run_id");
        let params = among.with(&[
            Int(i32::from(to).into()),
            Int(limit.into()),
            Int(lease_ms.into()),
        ]);
        let mut deliveries = Vec::new();
        for (id, data) in self.change::<KeyedRow>(&sql, &params).await? {
            match Delivery::from_row(&data) {
                Ok(delivery) if delivery.id == id => deliveries.push(delivery),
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
            "DELETE FROM deliveries WHERE id {in_list}",
            &[Text(&json!(ids).to_string())],
        )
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
