//! Finding runs and sessions.

use retinue_model::{Caller, Run, RunContext, RunId, Session, Tenant};
use retinue_proto::{api::ListSessionsRequest, page};

use super::{
    Database, Error,
    Param::{Int, Text},
    rows::{KeyedRow, Page, Params, decode_run},
};

/// Names one session. Each principal has its own ids.
#[derive(Clone, Copy)]
pub(crate) struct SessionKey<'a> {
    pub tenant: &'a str,
    pub owner: &'a str,
    pub id: &'a str,
}

impl<'a> SessionKey<'a> {
    pub fn new(tenant: &'a Tenant, session: &'a Session) -> Self {
        Self {
            tenant: tenant.as_str(),
            owner: session.owner.as_str(),
            id: session.id.as_str(),
        }
    }

    pub fn of(run: &'a RunContext) -> Option<Self> {
        Some(Self::new(&run.caller.tenant, run.session.as_ref()?))
    }
}

/// Ways to find one run.
#[derive(Clone, Copy)]
pub(crate) enum RunKey<'a> {
    Id(&'a RunId),
    /// A deleted run whose webhooks or trace have yet to go out.
    Erased(&'a RunId),
    /// The run that a caller started with this request id.
    Request(&'a Caller, &'a str),
    /// A session's latest run, which may be queued.
    LastOfSession(SessionKey<'a>),
    /// A session's latest run that is not queued.
    CurrentOfSession(SessionKey<'a>),
}

impl Database {
    pub async fn run(&self, key: RunKey<'_>) -> Result<Option<Run>, Error> {
        let latest = |condition: &str| {
            format!(
                "runs WHERE tenant = $1 AND session_owner = $2 AND session_id = $3 {condition}
                 ORDER BY session_turn DESC LIMIT 1"
            )
        };
        let (source, params) = match key {
            RunKey::Id(id) => ("runs WHERE id = $1".to_owned(), vec![id.as_str()]),
            RunKey::Erased(id) => ("erased_runs WHERE id = $1".to_owned(), vec![id.as_str()]),
            RunKey::Request(caller, request_id) => (
                "runs WHERE tenant = $1 AND request_id = $2 AND owner || '' = $3".to_owned(),
                vec![
                    caller.tenant.as_str(),
                    request_id,
                    caller.principal.as_str(),
                ],
            ),
            RunKey::LastOfSession(key) => (latest(""), vec![key.tenant, key.owner, key.id]),
            RunKey::CurrentOfSession(key) => (
                latest("AND NOT waiting"),
                vec![key.tenant, key.owner, key.id],
            ),
        };
        let params: Vec<_> = params.into_iter().map(Text).collect();
        let row: Option<KeyedRow> = self
            .read(&format!("SELECT id, data FROM {source}"), &params)
            .await?
            .pop();
        row.map(|(id, data)| decode_run(&id, &data)).transpose()
    }

    /// The latest run of each session, in the order of session ids and then of owners. A page's key
    /// holds both.
    pub async fn sessions(
        &self,
        tenant: &str,
        filter: &ListSessionsRequest,
    ) -> Result<Page<Run>, Error> {
        let size = page::size(filter.page_size);
        let (after_id, after_owner) = filter
            .page_token
            .split_once(' ')
            .unwrap_or((&filter.page_token, "~"));
        let mut params = Params(vec![Text(tenant), Text(after_id), Int(size as i64 + 1)]);
        let owner = params.bind_given(&filter.principal);
        let (rows, owner_column) = match params.bind_given(&filter.user) {
            // A session's first run lacks the user if that was named later.
            Some(user) => (format!("end_user = {user}"), "session_owner"),
            None => ("session_turn = 1".to_owned(), "owner"),
        };
        let rest = match owner {
            Some(owner) => format!("{owner_column} = {owner} AND session_id > $2"),
            None => format!(
                "(session_id, {owner_column}) > ($2, {})",
                params.bind(after_owner)
            ),
        };
        let sql = format!(
            "SELECT latest.id, latest.data
             FROM (SELECT DISTINCT session_id, {owner_column} AS owner FROM runs
                   WHERE tenant = $1 AND session_id IS NOT NULL AND {rows} AND {rest}
                   ORDER BY 1, 2 LIMIT $3) listed
             CROSS JOIN runs latest
             WHERE latest.id = (SELECT id FROM runs
                                WHERE tenant = $1 AND session_owner = listed.owner
                                    AND session_id = listed.session_id
                                ORDER BY session_turn DESC LIMIT 1)
             ORDER BY listed.session_id, listed.owner"
        );
        let mut page = self.page_of_runs(&sql, &params.0, size).await?;
        let last = page
            .items
            .last()
            .and_then(|run| SessionKey::of(&run.context));
        page.next = page
            .next
            .and(last)
            .map(|last| format!("{} {}", last.id, last.owner));
        Ok(page)
    }

    /// Up to two of the principals who have a session of this id.
    pub async fn owners_of_session(
        &self,
        tenant: &str,
        session_id: &str,
    ) -> Result<Vec<String>, Error> {
        let sql = "SELECT owner FROM runs WHERE tenant = $1 AND session_id = $2 AND session_turn \
            = 1 ORDER BY owner LIMIT 2";
        let rows: Vec<(String,)> = self.read(sql, &[Text(tenant), Text(session_id)]).await?;
        Ok(rows.into_iter().map(|(owner,)| owner).collect())
    }

    /// Latest first.
    pub async fn unfinished_runs_of(
        &self,
        session: SessionKey<'_>,
        up_to_turn: u32,
    ) -> Result<Vec<RunId>, Error> {
        let sql = "
            SELECT id FROM runs
            WHERE tenant = $1 AND session_owner = $2 AND session_id = $3 AND session_turn <= $4
              AND state + 0 <> {done}
            ORDER BY session_turn DESC";
        let params = [
            Text(session.tenant),
            Text(session.owner),
            Text(session.id),
            Int(up_to_turn.into()),
        ];
        let rows: Vec<(String,)> = self.read(sql, &params).await?;
        Ok(rows.into_iter().map(|(id,)| RunId::new(id)).collect())
    }

    /// How many of a tenant's runs are queued or running, counting no further than `limit`.
    pub async fn active_runs(&self, tenant: &Tenant, limit: usize) -> Result<usize, Error> {
        // The first condition lets it use the index of unfinished runs.
        let sql = "
            SELECT count(*) FROM (
                SELECT 1 FROM runs WHERE tenant = $1 AND state <> {done} AND state < {paused}
                LIMIT $2) active";
        Ok(self
            .read_number(sql, &[Text(tenant.as_str()), Int(limit as i64)])
            .await? as usize)
    }
}
