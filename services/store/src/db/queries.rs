//! Every query but the batch write, once for both databases.

use std::collections::HashMap;

use prost::Message;
use retinue_proto::{
    api::{ListApprovalsRequest, ListRunsRequest, RunState},
    mesh::{
        Claim, Delivery, Destination, Memory, Prefix, Record, RegisteredAgent, Shelf, StoredApproval, StoredRun,
        StoredTask,
    },
    page, queue,
    time::Millis,
};
use serde_json::json;

use super::{
    Database, Error,
    Param::{self, Bytes, Int, Text},
};
use crate::Ledger;

/// How long a task waits for any process that knows its agent. Long enough for a rollout or a scale-up from zero.
pub(crate) const CLAIM_DEADLINE_MS: i64 = 10 * 60 * 1000;

/// The most rows that one sweep or one page of the log takes.
const CHUNK: i64 = 512;

/// A search reads this many of a slot's newest items.
const SEARCHED_MEMORIES: i64 = 5000;

/// Ways to find one run in a tenant.
pub(crate) enum RunKey<'a> {
    Id(&'a str),
    Request(&'a str),
    /// A session's latest run, which may be queued.
    LastOfSession(&'a str),
    /// A session's latest run that is not queued.
    CurrentOfSession(&'a str),
}

/// Rows in order, and whether more may follow.
pub(crate) struct Page<T> {
    pub items: Vec<T>,
    pub more: bool,
}

impl Database {
    /// Reads `data` columns until the page is full. The query must allow one row more than `size`.
    async fn page<T: Message + Default>(&self, sql: &str, params: &[Param<'_>], size: usize) -> Result<Page<T>, Error> {
        let mut bytes = 0;
        let mut rows = self
            .read_while(sql, params, |(data,): &(Vec<u8>,)| {
                bytes += data.len();
                bytes < page::MAX_BYTES
            })
            .await?;
        let more = rows.len() > size || bytes >= page::MAX_BYTES;
        rows.truncate(size);
        Ok(Page { items: decode_all(rows)?, more })
    }

    async fn one<T: Message + Default>(&self, sql: &str, params: &[Param<'_>]) -> Result<Option<T>, Error> {
        Ok(decode_all(self.read(sql, params).await?)?.pop())
    }

    /// One statement, so that each ledger is a consistent snapshot.
    pub async fn ledgers(&self, run_ids: &[&str]) -> Result<Vec<Ledger>, Error> {
        let sql = "
            SELECT 'run', id, data FROM runs WHERE id {in_list}
            UNION ALL SELECT 'task', run_id, data FROM tasks WHERE run_id {in_list}
            UNION ALL SELECT 'approval', run_id, data FROM approvals WHERE run_id {in_list} AND pending";
        let rows: Vec<(String, String, Vec<u8>)> = self.read(sql, &[Text(&json!(run_ids).to_string())]).await?;
        type Parts = (Option<StoredRun>, Vec<StoredTask>, Vec<StoredApproval>);
        let mut parts: HashMap<String, Parts> = HashMap::new();
        for (table, run_id, data) in rows {
            let (run, tasks, approvals) = parts.entry(run_id).or_default();
            match table.as_str() {
                "run" => *run = Some(Message::decode(&*data)?),
                "task" => tasks.push(Message::decode(&*data)?),
                _ => approvals.push(Message::decode(&*data)?),
            }
        }
        Ok(parts
            .into_values()
            .filter_map(|(run, tasks, approvals)| Some(Ledger::restore(run?, tasks, approvals)))
            .collect())
    }

    pub async fn run(&self, tenant: &str, key: RunKey<'_>) -> Result<Option<StoredRun>, Error> {
        let (condition, value) = match key {
            RunKey::Id(id) => ("id = $2", id),
            RunKey::Request(id) => ("request_id = $2", id),
            RunKey::LastOfSession(id) => ("session_id = $2 ORDER BY turn DESC LIMIT 1", id),
            RunKey::CurrentOfSession(id) => ("session_id = $2 AND NOT waiting ORDER BY turn DESC LIMIT 1", id),
        };
        self.one(&format!("SELECT data FROM runs WHERE tenant = $1 AND {condition}"), &[Text(tenant), Text(value)])
            .await
    }

    /// Newest first.
    pub async fn runs<'a>(&self, tenant: &'a str, filter: &'a ListRunsRequest) -> Result<Page<StoredRun>, Error> {
        let size = page::size(filter.page_size);
        let before = if filter.page_token.is_empty() { "~" } else { &filter.page_token };
        let mut params = vec![Text(tenant), Text(before), Int(size as i64 + 1)];
        let mut bind = |value: &'a String| {
            (!value.is_empty()).then(|| {
                params.push(Text(value));
                format!("${}", params.len())
            })
        };
        let [agent, session, request] = [&filter.agent, &filter.session_id, &filter.request_id].map(&mut bind);
        let state = (filter.state() != RunState::Unspecified).then(|| filter.state.to_string());

        // Neither planner knows which filter is the narrowest, so each is left only one index that gives the order.
        // `|| ''` and `+ 0` keep a column's own index out of the choice.
        let mut sql = "SELECT data FROM runs WHERE ".to_owned();
        for (column, value) in
            [("agent || ''", &agent), ("state + 0", &state), ("session_id", &session), ("request_id", &request)]
        {
            sql.extend(value.iter().map(|value| format!("{column} = {value} AND ")));
        }
        sql += &match (state.filter(|_| filter.state() != RunState::Done), agent) {
            _ if session.or(request).is_some() => "tenant = $1 AND id || '' < $2 ORDER BY id || '' DESC".to_owned(),
            (Some(state), _) => format!("tenant = $1 AND state <> 4 AND {}", newest_first("state", &state)),
            (None, Some(agent)) => format!("tenant = $1 AND {}", newest_first("agent", &agent)),
            (None, None) => newest_first("tenant", "$1"),
        };
        self.page(&(sql + " LIMIT $3"), &params, size).await
    }

    /// The latest run of each session, in the order of session ids. It hops from one to the next, however long each is.
    pub async fn sessions(&self, tenant: &str, after: &str, size: usize) -> Result<Page<StoredRun>, Error> {
        let sql = "
            WITH RECURSIVE hops (session, hop) AS (
                SELECT (SELECT min(session_id) FROM runs WHERE tenant = $1 AND session_id > $2), 1
                UNION ALL SELECT (SELECT min(session_id) FROM runs WHERE tenant = $1 AND session_id > session), hop + 1
                FROM hops WHERE session IS NOT NULL AND hop < $3)
            SELECT (SELECT data FROM runs WHERE tenant = $1 AND session_id = session ORDER BY turn DESC LIMIT 1)
            FROM hops WHERE session IS NOT NULL ORDER BY hop";
        self.page(sql, &[Text(tenant), Text(after), Int(size as i64 + 1)], size).await
    }

    pub async fn unfinished_runs_of(&self, tenant: &str, session_id: &str) -> Result<Vec<(String, i64)>, Error> {
        let sql = "SELECT id, turn FROM runs WHERE tenant = $1 AND session_id = $2 AND state <> 4 ORDER BY turn DESC";
        self.read(sql, &[Text(tenant), Text(session_id)]).await
    }

    /// Refused if a later run has joined the session meanwhile. Does nothing if its last run is gone, since a
    /// session of that name is then a new one.
    pub async fn erase_session(&self, tenant: &str, session_id: &str, last_run_id: &str) -> Result<(), Error> {
        let last_turn = "(SELECT turn FROM runs WHERE id = $3)";
        let runs = format!("FROM runs WHERE tenant = $1 AND session_id = $2 AND turn <= {last_turn}");
        let parts = ["log", "approvals", "deliveries"]
            .map(|table| format!("DELETE FROM {table} WHERE run_id IN (SELECT id {runs})"));
        let memories =
            format!("DELETE FROM memories WHERE tenant = $1 AND owner = 'session:' || $2 AND {last_turn} > 0");
        let statements = [&parts[..], &[memories, format!("DELETE {runs}")]].concat();
        self.change_together(&statements, &[Text(tenant), Text(session_id), Text(last_run_id)]).await
    }

    /// Finished runs with ids in a range, oldest first, leaving out those that a later run of their session follows.
    pub async fn last_finished_runs(&self, after: &str, before: &str, size: usize) -> Result<Page<StoredRun>, Error> {
        let sql = "
            SELECT data FROM runs
            WHERE id > $1 AND id < $2 AND state = 4 AND NOT waiting
                AND NOT EXISTS (SELECT 1 FROM runs later WHERE later.previous_id = runs.id)
            ORDER BY id LIMIT $3";
        self.page(sql, &[Text(after), Text(before), Int(size as i64 + 1)], size).await
    }

    /// Only for finished runs that have no session.
    pub async fn erase_runs(&self, run_ids: &[&str]) -> Result<(), Error> {
        let statements = [("log", "run_id"), ("approvals", "run_id"), ("deliveries", "run_id"), ("runs", "id")];
        let statements = statements.map(|(table, column)| format!("DELETE FROM {table} WHERE {column} {{in_list}}"));
        self.change_together(&statements, &[Text(&json!(run_ids).to_string())]).await
    }

    /// For each queue and stage that is runnable or claimed: how many tasks, and the longest wait in milliseconds.
    pub async fn census(&self) -> Result<Vec<(String, i64, i64, i64)>, Error> {
        let of = |stage| {
            format!(
                "SELECT queue, stage, count(*), {{now}} - min(since) FROM tasks WHERE stage = {stage} GROUP BY queue, stage"
            )
        };
        self.read(&format!("{} UNION ALL {}", of(1), of(2)), &[]).await
    }

    /// How many of a tenant's runs are queued or running, counting no further than `limit`.
    pub async fn active_runs(&self, tenant: &str, limit: usize) -> Result<usize, Error> {
        let sql =
            "SELECT count(*) FROM (SELECT 1 FROM runs WHERE tenant = $1 AND state <> 4 AND state < 3 LIMIT $2) active";
        Ok(self.read(sql, &[Text(tenant), Int(limit as i64)]).await?.pop().map_or(0, |(count,): (i64,)| count as usize))
    }

    pub async fn pending_approvals(&self) -> Result<i64, Error> {
        Ok(self.read("SELECT count(*) FROM approvals WHERE pending", &[]).await?.pop().map_or(0, |(count,)| count))
    }

    pub async fn records_of_run(&self, run_id: &str, after_event: u32) -> Result<Vec<Record>, Error> {
        let sql = "SELECT data FROM log WHERE run_id = $1 AND last_event > $2 ORDER BY last_event LIMIT $3";
        Ok(self.page(sql, &[Text(run_id), Int(after_event.into()), Int(CHUNK)], usize::MAX).await?.items)
    }

    /// The records with events of as many runs as fit a page. The last run may be cut short.
    pub async fn records_of_runs(&self, run_ids: &[&str]) -> Result<HashMap<String, Vec<Record>>, Error> {
        let sql = "SELECT run_id, data FROM log WHERE run_id {in_list} AND last_event > 0 ORDER BY run_id, last_event";
        let (mut bytes, mut records) = (0, HashMap::<_, Vec<_>>::new());
        let has_room = |(_, data): &(String, Vec<u8>)| {
            bytes += data.len();
            bytes < page::MAX_BYTES
        };
        for (run_id, data) in self.read_while(sql, &[Text(&json!(run_ids).to_string())], has_room).await? {
            records.entry(run_id).or_default().push(Message::decode(&*data)?);
        }
        Ok(records)
    }

    pub async fn records_of(&self, prefix: &Prefix, skip: u32) -> Result<Vec<Record>, Error> {
        let sql = "SELECT data FROM log WHERE conversation = $1 AND position >= $2 AND position < $3 ORDER BY position LIMIT $4";
        let params = [Text(&prefix.conversation), Int(skip.into()), Int(prefix.length.into()), Int(CHUNK)];
        Ok(self.page(sql, &params, usize::MAX).await?.items)
    }

    pub async fn approval(&self, tenant: &str, id: &str) -> Result<Option<StoredApproval>, Error> {
        self.one("SELECT data FROM approvals WHERE tenant = $1 AND id = $2", &[Text(tenant), Text(id)]).await
    }

    pub async fn approvals(&self, tenant: &str, filter: &ListApprovalsRequest) -> Result<Page<StoredApproval>, Error> {
        let size = page::size(filter.page_size);
        let mut params = vec![Text(tenant), Text(&filter.page_token), Int(size as i64 + 1)];
        let pending = if filter.include_settled { "" } else { "pending AND" };
        let rest = if filter.run_id.is_empty() {
            oldest_first("tenant", "$1")
        } else {
            params.push(Text(&filter.run_id));
            format!("tenant || '' = $1 AND {}", oldest_first("run_id", "$4"))
        };
        self.page(&format!("SELECT data FROM approvals WHERE {pending} {rest} LIMIT $3"), &params, size).await
    }

    pub async fn agents(&self, tenant: &str) -> Result<Vec<RegisteredAgent>, Error> {
        decode_all(self.read("SELECT data FROM agents WHERE tenant = $1 ORDER BY name", &[Text(tenant)]).await?)
    }

    pub async fn save_agent(&self, tenant: &str, agent: &RegisteredAgent) -> Result<(), Error> {
        let key = [Text(tenant), Text(&agent.name)];
        if agent.definition_json.is_empty() {
            return self.change::<()>("DELETE FROM agents WHERE tenant = $1 AND name = $2", &key).await.map(drop);
        }
        let sql =
            "INSERT INTO agents VALUES ($1, $2, $3) ON CONFLICT (tenant, name) DO UPDATE SET data = excluded.data";
        self.change::<()>(sql, &[key[0], key[1], Bytes(&agent.encode_to_vec())]).await.map(drop)
    }

    pub async fn remember(&self, shelf: &Shelf, id: &str, memory: &Memory) -> Result<(), Error> {
        let sql = "INSERT INTO memories VALUES ($1, $2, $3, $4, {now}, $5) ON CONFLICT DO NOTHING";
        let data = memory.encode_to_vec();
        self.change::<()>(sql, &[Text(id), Text(&shelf.tenant), Text(&shelf.owner), Text(&shelf.slot), Bytes(&data)])
            .await
            .map(drop)
    }

    /// The newest `limit` items that contain each word of `query`.
    pub async fn recall(&self, shelf: &Shelf, query: &str, limit: usize) -> Result<Vec<Memory>, Error> {
        let sql = "SELECT data FROM memories WHERE tenant = $1 AND owner = $2 AND slot = $3 ORDER BY created_at DESC, id DESC LIMIT $4";
        let query = query.to_lowercase();
        let scanned = if query.trim().is_empty() { limit as i64 } else { SEARCHED_MEMORIES };
        let newest: Vec<Memory> = decode_all(
            self.read(sql, &[Text(&shelf.tenant), Text(&shelf.owner), Text(&shelf.slot), Int(scanned)]).await?,
        )?;
        let matches = |memory: &Memory| {
            let text = memory.text.to_lowercase();
            query.split_whitespace().all(|word| text.contains(word))
        };
        Ok(newest.into_iter().filter(matches).take(limit).collect())
    }

    pub async fn oldest_runnable(&self, queues: &[String], limit: usize) -> Result<Vec<Claim>, Error> {
        let sql =
            "SELECT run_id, number, epoch FROM tasks WHERE stage = 1 AND queue {in_list} ORDER BY run_id LIMIT $2";
        Ok(self
            .read(sql, &[Text(&json!(queues).to_string()), Int(limit as i64)])
            .await?
            .into_iter()
            .map(claim)
            .collect())
    }

    /// Extends leases, and returns the claims that are over with whether each was cancelled.
    pub async fn renew(&self, claims: &[Claim], lease_ms: u32) -> Result<Vec<(Claim, bool)>, Error> {
        let claims =
            json!(claims.iter().map(|claim| (&claim.run_id, claim.task, claim.epoch)).collect::<Vec<_>>()).to_string();
        // A locked row is being committed, and a commit renews its lease too.
        let renew = "
            UPDATE tasks SET deadline = {now} + $2 WHERE (run_id, number) IN (
                SELECT run_id, number FROM tasks
                WHERE (run_id, number, epoch) IN (SELECT * FROM {claims} held) AND stage + 0 = 2 {skip_locked})";
        self.change::<()>(renew, &[Text(&claims), Int(lease_ms.into())]).await?;
        let ended = "
            SELECT held.run_id, held.number, held.epoch, coalesce(tasks.queue, $2)
            FROM {claims} held LEFT JOIN tasks ON tasks.run_id = held.run_id AND tasks.number = held.number
            WHERE tasks.epoch IS DISTINCT FROM held.epoch";
        let rows: Vec<(String, i64, i64, String)> = self.change(ended, &[Text(&claims), Text(queue::CLOSING)]).await?;
        Ok(rows
            .into_iter()
            .map(|(run_id, task, epoch, queue)| (claim((run_id, task, epoch)), queue == queue::CLOSING))
            .collect())
    }

    /// Fails if the claims cannot be read.
    pub async fn probe(&self) -> Result<(), Error> {
        self.read::<(i64,)>("SELECT number FROM tasks WHERE stage = 2 LIMIT 1", &[]).await.map(drop)
    }

    /// Claims whose leases have run out, or with `all` every claim, each with the number of its last commit.
    pub async fn expired_claims(&self, all: bool) -> Result<Vec<(Claim, u32)>, Error> {
        let sql = "SELECT run_id, data FROM tasks WHERE stage = 2 AND ($1 = 1 OR deadline < {now})";
        let expired = |(run_id, data): (String, Vec<u8>)| {
            let task = StoredTask::decode(&*data)?;
            Ok((Claim { run_id, task: task.number, epoch: task.epoch }, task.last_commit))
        };
        self.read(sql, &[Int(all.into())]).await?.into_iter().map(expired).collect()
    }

    /// Runnable tasks that no store has seen a capable process for. Those in `served` queues only wait for a slot.
    pub async fn unclaimable(&self, served: &[String]) -> Result<Vec<Claim>, Error> {
        let extend = "
            UPDATE tasks SET deadline = {now} + $2 WHERE (run_id, number) IN (
                SELECT run_id, number FROM tasks
                WHERE stage = 1 AND queue {in_list} AND deadline < {now} + $2 / 2 {skip_locked})";
        self.change::<()>(extend, &[Text(&json!(served).to_string()), Int(CLAIM_DEADLINE_MS)]).await?;
        let overdue = "SELECT run_id, number, epoch FROM tasks WHERE stage = 1 AND deadline < {now} LIMIT $1";
        Ok(self.read(overdue, &[Int(CHUNK)]).await?.into_iter().map(claim).collect())
    }

    /// Runs that have something to do by `until`, soonest first.
    pub async fn alarms(&self, until: Millis) -> Result<Vec<(String, Millis)>, Error> {
        let sql = "SELECT id, wake_at FROM runs WHERE wake_at <= $1 ORDER BY wake_at LIMIT $2";
        self.read(sql, &[Int(until), Int(CHUNK)]).await
    }

    /// Each queued run whose turn has come, with the run before it.
    pub async fn due_turns(&self) -> Result<Vec<(String, StoredRun)>, Error> {
        let sql = "
            SELECT queued.id, previous.data FROM runs queued CROSS JOIN runs previous
            WHERE queued.waiting AND previous.id = queued.previous_id AND previous.state = 4 AND NOT previous.waiting
            ORDER BY queued.id LIMIT $1";
        let rows: Vec<(String, Vec<u8>)> = self.read(sql, &[Int(CHUNK)]).await?;
        rows.into_iter().map(|(id, data)| Ok((id, Message::decode(&*data)?))).collect()
    }

    pub async fn claim_deliveries(&self, to: Destination, limit: u32, lease_ms: u32) -> Result<Vec<Delivery>, Error> {
        let sql = "
            UPDATE deliveries SET due_at = {now} + $3 WHERE id IN (
                SELECT id FROM deliveries WHERE destination = $1 AND due_at <= {now} ORDER BY due_at LIMIT $2 {skip_locked})
            RETURNING data";
        decode_all(self.change(sql, &[Int(i32::from(to).into()), Int(limit.into()), Int(lease_ms.into())]).await?)
    }

    pub async fn settle_deliveries(&self, ids: &[String], retry_after_ms: Option<u32>) -> Result<(), Error> {
        let ids = json!(ids).to_string();
        let settled = match retry_after_ms {
            None => self.change::<()>("DELETE FROM deliveries WHERE id {in_list}", &[Text(&ids)]).await,
            Some(wait) => {
                self.change(
                    "UPDATE deliveries SET due_at = {now} + $2 WHERE id {in_list}",
                    &[Text(&ids), Int(wait.into())],
                )
                .await
            }
        };
        settled.map(drop)
    }

    /// PostgreSQL only.
    pub async fn notify(&self, channel: &str, payload: &str) -> Result<(), Error> {
        self.read::<()>("SELECT pg_notify($1, $2)", &[Text(channel), Text(payload)]).await.map(drop)
    }
}

/// The rows with `column = value` and an id before `$2`. With a plain `=`, PostgreSQL may take the order from the
/// primary key, and then reads the whole table to find a rare value.
fn newest_first(column: &str, value: &str) -> String {
    format!("{column} >= {value} AND ({column}, id) < ({value}, $2) ORDER BY {column} DESC, id DESC")
}

/// As [`newest_first`], for the ids after `$2`.
fn oldest_first(column: &str, value: &str) -> String {
    format!("{column} <= {value} AND ({column}, id) > ({value}, $2) ORDER BY {column}, id")
}

fn claim((run_id, task, epoch): (String, i64, i64)) -> Claim {
    Claim { run_id, task: task as u32, epoch: epoch as u32 }
}

fn decode_all<T: Message + Default>(rows: Vec<(Vec<u8>,)>) -> Result<Vec<T>, Error> {
    rows.into_iter().map(|(data,)| Ok(T::decode(&*data)?)).collect()
}
