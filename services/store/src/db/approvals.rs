//! Finding approvals.

use prost::Message;
use retinue_proto::{
    api::{Approval, ListApprovalsRequest},
    mesh::StoredApproval,
    page,
};

use super::{
    Database, Error,
    Param::{Int, Text},
    rows::{KeyedRow, Page, Params, newest_first, oldest_first},
};

/// What the `record` column holds.
pub(super) fn record_of(stored: &StoredApproval) -> StoredApproval {
    StoredApproval {
        approval: stored.approval.as_ref().map(Approval::without_content),
        ..StoredApproval::default()
    }
}

/// Lists pass approvals on as they are stored, and those of deleted runs are only records.
pub(super) fn decode(data: &[u8]) -> Option<StoredApproval> {
    StoredApproval::decode(data)
        .ok()
        .filter(|stored| stored.approval.is_some())
}

impl Database {
    pub async fn approval(&self, tenant: &str, id: &str) -> Result<Option<StoredApproval>, Error> {
        let sql = "SELECT id, data FROM approvals WHERE tenant || '' = $1 AND id = $2";
        let checked = |(id, data): KeyedRow| {
            decode(&data).ok_or_else(|| Error::Unreadable(format!("approval {id}")))
        };
        self.read(sql, &[Text(tenant), Text(id)])
            .await?
            .pop()
            .map(checked)
            .transpose()
    }

    /// In the order of their runs.
    pub async fn approvals(
        &self,
        tenant: &str,
        filter: &ListApprovalsRequest,
    ) -> Result<Page<Approval>, Error> {
        let size = page::size(filter.page_size);
        let ordered = |column: &str, value: &str| match filter.newest_first {
            true => newest_first(column, value, "''"),
            false => oldest_first(column, value),
        };
        let from = if filter.newest_first && filter.page_token.is_empty() {
            "~"
        } else {
            &filter.page_token
        };
        let mut params = Params(vec![Text(tenant), Text(from), Int(size as i64 + 1)]);
        let pending = if filter.include_settled {
            ""
        } else {
            "pending AND"
        };
        let rest = match (
            params.bind_given(&filter.run_id),
            params.bind_given(&filter.requested_by),
        ) {
            (None, None) => ordered("tenant", "$1"),
            (None, Some(requester)) => {
                format!("tenant = $1 AND {}", ordered("requester", &requester))
            }
            (Some(run), None) => format!("tenant || '' = $1 AND {}", ordered("run_id", &run)),
            (Some(run), Some(requester)) => {
                format!(
                    "tenant || '' = $1 AND requester || '' = {requester} AND {}",
                    ordered("run_id", &run)
                )
            }
        };
        let sql = format!("SELECT id, data FROM approvals WHERE {pending} {rest} LIMIT $3");
        let rows = self.page(&sql, &params.0, size).await?;
        Ok(Page {
            items: readable(rows.items),
            next: rows.next,
        })
    }

    /// All of a run's approvals, without their content.
    pub async fn approval_records(&self, run_id: &str) -> Result<Vec<Approval>, Error> {
        Ok(readable(
            self.read(
                "SELECT id, record FROM approvals WHERE run_id = $1",
                &[Text(run_id)],
            )
            .await?,
        ))
    }

    pub async fn pending_approvals(&self) -> Result<i64, Error> {
        self.read_number("SELECT count(*) FROM approvals WHERE pending", &[])
            .await
    }
}

fn readable(rows: Vec<KeyedRow>) -> Vec<Approval> {
    let mut approvals = Vec::new();
    for (id, data) in rows {
        match decode(&data) {
            Some(stored) => approvals.extend(stored.approval),
            None => tracing::error!("leaving out approval {id}, whose stored row is damaged"),
        }
    }
    approvals
}
