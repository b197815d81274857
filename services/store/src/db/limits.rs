//! The one row that says who has which share of the providers' limits.

use prost::Message;
use retinue_model::Millis;
use retinue_proto::mesh::StoredLimits;

use super::{
    Database, Error,
    Param::{Bytes, Int},
};

pub(crate) struct LimitsRow {
    pub limits: StoredLimits,
    pub version: i64,
    /// On the database's clock.
    pub now: Millis,
}

impl Database {
    pub async fn provider_limits(&self) -> Result<LimitsRow, Error> {
        let sql = "SELECT data, version, {now} FROM provider_limits WHERE id = 1";
        let row: Option<(Vec<u8>, i64, Millis)> = self.read(sql, &[]).await?.pop();
        let (data, version, now) =
            row.ok_or_else(|| Error::Unreadable("the row of provider limits".to_owned()))?;
        // All of it runs out within minutes, so a damaged row is simply written anew.
        let limits = StoredLimits::decode(&*data).unwrap_or_else(|_| StoredLimits::default());
        Ok(LimitsRow {
            limits,
            version,
            now,
        })
    }

    /// Returns false, and changes nothing, if `version` is no longer current.
    pub async fn save_provider_limits(
        &self,
        limits: &StoredLimits,
        version: i64,
    ) -> Result<bool, Error> {
        let sql = "
            UPDATE provider_limits SET data = $1, version = version + 1
            WHERE id = 1 AND version = $2 RETURNING version";
        let saved: Vec<(i64,)> = self
            .change(sql, &[Bytes(&limits.encode_to_vec()), Int(version)])
            .await?;
        Ok(!saved.is_empty())
    }
}
