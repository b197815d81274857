//! A tenant's registered agents.

use prost::Message;
use retinue_proto::mesh::{LoadAgentsResponse, RegisteredAgent};

use super::{
    Database, Error,
    Param::{Bytes, Int, Text},
    rows::KeyedRow,
};

impl Database {
    /// The version is read first, so a change in between makes it too old and never too new.
    pub async fn agents(&self, tenant: &str) -> Result<LoadAgentsResponse, Error> {
        let version = self
            .read(
                "SELECT version FROM registries WHERE tenant = $1",
                &[Text(tenant)],
            )
            .await?
            .pop();
        let rows = self
            .read(
                "SELECT name, data FROM agents WHERE tenant = $1 ORDER BY name",
                &[Text(tenant)],
            )
            .await?;
        // A damaged row becomes a definition that fails its checks, and can be replaced or deleted.
        let decode = |(name, data): KeyedRow| RegisteredAgent {
            name,
            ..RegisteredAgent::decode(&*data).unwrap_or_default()
        };
        Ok(LoadAgentsResponse {
            agents: rows.into_iter().map(decode).collect(),
            version: version.map_or(0, |(version,)| version),
        })
    }

    /// An empty definition deletes the agent. Returns false, and changes nothing, if `version` is
    /// no longer current.
    pub async fn save_agent(
        &self,
        tenant: &str,
        agent: &RegisteredAgent,
        version: Option<i64>,
    ) -> Result<bool, Error> {
        // Another version makes the new one NULL, which fails the transaction.
        let check = "
            INSERT INTO registries VALUES ($1, 1) ON CONFLICT (tenant) DO UPDATE
            SET version = CASE WHEN $3 < 0 OR registries.version = $3
                THEN registries.version + 1 END";
        let change = if agent.definition_json.is_empty() {
            "DELETE FROM agents WHERE tenant = $1 AND name = $2"
        } else {
            "INSERT INTO agents VALUES ($1, $2, $4) ON CONFLICT (tenant, name) DO UPDATE SET \
             data = excluded.data"
        };
        let data = agent.encode_to_vec();
        let params = [
            Text(tenant),
            Text(&agent.name),
            Int(version.unwrap_or(-1)),
            Bytes(&data),
        ];
        match self
            .change_together(&[check.to_owned(), change.to_owned()], &params)
            .await
        {
            Err(error) if error.is_refusal() => Ok(false),
            saved => saved.map(|()| true),
        }
    }
}
