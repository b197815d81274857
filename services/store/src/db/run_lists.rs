//! Listing runs, newest first.
//!
//! Neither planner knows which filter is the narrowest, so each is left only one index that gives
//! the order. `|| ''` and `+ 0` keep a column's own index out of the choice.

use std::collections::BTreeMap;

use retinue_mesh::sha256_hex;
use retinue_model::{FinishReason, Millis, Run, RunId};
use retinue_proto::{
    api::{ListRunsRequest, RunState},
    page, time,
};
use serde_json::json;

use super::{
    Database, Error,
    Param::{Int, Text},
    rows::{Page, Params, newest_first},
};

/// How far the time in a run's id can be from the time at which the store accepted it.
const ID_SLACK_MS: Millis = 120_000;
const LABEL_DIGITS: usize = 32;

/// Which of a session's runs are listed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Turns {
    /// All, and those without a session too.
    All,
    Latest,
}

/// What the filters that were given are called in a query. Its first four parameters are the
/// tenant, the id that it ends before, the limit and the id that it begins with.
struct Terms {
    agent: Option<String>,
    owner: Option<String>,
    session: Option<String>,
    user: Option<String>,
    request: Option<String>,
    state: Option<String>,
    finish_reason: Option<String>,
    since: Option<String>,
    until: Option<String>,
    labels: Vec<String>,
}

/// The rows that a query reads, in their order.
struct Scan {
    table: &'static str,
    /// SQLite would take the tenant's index, which is narrower, and read past the runs of
    /// everybody else.
    sqlite_index: Option<&'static str>,
    range: String,
}

/// As `run_labels` has them.
pub(super) fn labels(
    tenant: &str,
    metadata: &BTreeMap<String, String>,
) -> impl Iterator<Item = String> {
    metadata.iter().map(move |(key, value)| {
        let mut label = sha256_hex(json!([tenant, key, value]).to_string().as_bytes());
        label.truncate(LABEL_DIGITS);
        label
    })
}

impl Database {
    pub async fn runs(
        &self,
        tenant: &str,
        filter: &ListRunsRequest,
        turns: Turns,
    ) -> Result<Page<Run>, Error> {
        let size = page::size(filter.page_size);
        let since = filter.since.map(time::millis);
        let until = filter.until.map(time::millis);
        let boundary = |at: Millis| String::from(RunId::boundary(at));
        let first = boundary(since.map_or(0, |since| since.saturating_sub(ID_SLACK_MS)));
        let mut end = until.map_or("~".to_owned(), |until| {
            boundary(until.saturating_add(ID_SLACK_MS))
        });
        if !filter.page_token.is_empty() {
            end = end.min(filter.page_token.clone());
        }
        let labels = self
            .rarest_first(labels(tenant, &filter.metadata).collect())
            .await?;
        let mut params = Params(vec![
            Text(tenant),
            Text(&end),
            Int(size as i64 + 1),
            Text(&first),
        ]);
        let literal = |number: i32| (number != 0).then(|| number.to_string());
        let terms = Terms {
            agent: params.bind_given(&filter.agent),
            owner: params.bind_given(&filter.principal),
            session: params.bind_given(&filter.session_id),
            user: params.bind_given(&filter.user),
            request: params.bind_given(&filter.request_id),
            state: literal(filter.state().into()),
            finish_reason: literal(filter.finish_reason().into()),
            since: since.map(|since| params.bind_number(since)),
            until: until.map(|until| params.bind_number(until)),
            labels: labels.iter().map(|label| params.bind(label)).collect(),
        };
        let scan = terms.narrowest_scan(filter);
        let table = match (self, scan.sqlite_index) {
            (Self::Sqlite(_), Some(index)) => format!("runs INDEXED BY {index}"),
            _ => scan.table.to_owned(),
        };
        let mut conditions = terms.conditions(turns);
        conditions.push(scan.range);
        let conditions = conditions.join(" AND ");
        let sql = format!("SELECT id, data FROM {table} WHERE {conditions} LIMIT $3");
        self.page_of_runs(&sql, &params.0, size).await
    }

    /// A scan goes by the first label. Counting stops where one is plainly common.
    async fn rarest_first(&self, labels: Vec<String>) -> Result<Vec<String>, Error> {
        if labels.len() < 2 {
            return Ok(labels);
        }
        let sql = "SELECT count(*) FROM (SELECT 1 FROM run_labels WHERE label = $1 LIMIT 5000) few";
        let mut counted = Vec::new();
        for label in labels {
            counted.push((self.read_number(sql, &[Text(&label)]).await?, label));
        }
        counted.sort();
        Ok(counted.into_iter().map(|(_, label)| label).collect())
    }
}

impl Terms {
    fn conditions(&self, turns: Turns) -> Vec<String> {
        let mut conditions = Vec::new();
        for (test, value) in [
            ("agent || '' =", &self.agent),
            ("owner || '' =", &self.owner),
            ("state + 0 =", &self.state),
            ("session_id || '' =", &self.session),
            ("end_user || '' =", &self.user),
            ("finish_reason + 0 =", &self.finish_reason),
            ("created_at >=", &self.since),
            ("created_at <", &self.until),
        ] {
            if let Some(value) = value {
                conditions.push(format!("{test} {value}"));
            }
        }
        for label in &self.labels {
            conditions.push(format!(
                "(SELECT 1 FROM run_labels WHERE label = {label} AND run_id = runs.id) = 1"
            ));
        }
        if turns == Turns::Latest {
            let later = "SELECT 1 FROM runs later WHERE later.previous_id = runs.id";
            conditions.push(format!("session_id || '' <> '' AND NOT EXISTS ({later})"));
        }
        conditions
    }

    fn narrowest_scan(&self, filter: &ListRunsRequest) -> Scan {
        let whose = match &self.owner {
            Some(owner) => format!("tenant = $1 AND owner = {owner}"),
            None => "tenant = $1".to_owned(),
        };
        let sorted = "id || '' < $2 ORDER BY id || '' DESC";
        let unfinished = self.state.as_ref();
        let unfinished = unfinished.filter(|_| filter.state() != RunState::Done);
        let rare_reason = self.finish_reason.as_ref();
        let rare_reason = rare_reason.filter(|_| filter.finish_reason() != FinishReason::Stop);
        let mut table = "runs";
        let mut sqlite_index = None;
        let range = if let Some(request) = &self.request {
            format!("tenant = $1 AND request_id = {request} AND {sorted}")
        } else if let Some(session) = &self.session {
            let owners = format!(
                "SELECT owner FROM runs WHERE {whose} AND session_id = {session} AND \
                 session_turn = 1"
            );
            format!(
                "tenant = $1 AND session_owner IN ({owners}) AND session_id = {session} AND \
                 {sorted}"
            )
        } else if let Some(user) = &self.user {
            format!("tenant = $1 AND {}", newest_first("end_user", user, "$4"))
        } else if let Some(state) = unfinished {
            sqlite_index = self.owner.as_ref().and(Some("runs_unfinished_by_owner"));
            let range = newest_first("state", state, "$4");
            format!("{whose} AND state <> {{done}} AND {range}")
        } else if let Some(label) = self.labels.first() {
            table = "run_labels labelled CROSS JOIN runs";
            format!(
                "id = labelled.run_id || '' AND tenant || '' = $1 AND labelled.label = {label}
                 AND labelled.run_id >= $4 AND labelled.run_id < $2 ORDER BY labelled.run_id DESC"
            )
        } else if let Some(reason) = rare_reason {
            sqlite_index = Some("runs_by_finish_reason");
            let range = newest_first("finish_reason", reason, "$4");
            format!("tenant = $1 AND finish_reason > 1 AND {range}")
        } else if let Some(agent) = &self.agent {
            sqlite_index = self.owner.as_ref().and(Some("runs_by_owner_agent"));
            format!("{whose} AND {}", newest_first("agent", agent, "$4"))
        } else if let Some(owner) = &self.owner {
            format!("tenant = $1 AND {}", newest_first("owner", owner, "$4"))
        } else {
            newest_first("tenant", "$1", "$4")
        };
        Scan {
            table,
            sqlite_index,
            range,
        }
    }
}
