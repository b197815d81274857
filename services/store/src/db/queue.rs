//! The engine's [`Storage`] in SQL: batches, the task queue, its leases, and what is due.

use futures::{StreamExt, stream::BoxStream};
use retinue_ledger::{Changes, Ledger};
use retinue_model::{
    Claim, ClaimNews, ClaimStatus, Epoch, Millis, Queue, RunId, Task, TaskNumber, wire::Stored,
};
use retinue_proto::mesh::Stage;
use serde_json::json;

use super::{
    Database, Error, Lane,
    Param::{Bytes, Int, Text},
    batch::Batch,
    columns::named_row,
    rows::{AmongRuns, CHUNK, decode_run, json_list},
};
use crate::{
    caps::Totals,
    engine::{Alarm, Among, CLAIM_DEADLINE_MS, DueTurn, Leases, Loaded, OpenClaim, Storage},
    metrics,
};

/// How many tasks of one queue are at one stage.
pub(crate) struct QueueLoad {
    pub queue: Queue,
    pub is_running: bool,
    pub tasks: i64,
    pub longest_wait_ms: Millis,
}

named_row! {
    struct ClaimRow {
        run_id: String,
        number: i64,
        epoch: i64,
    }
}

impl From<ClaimRow> for Claim {
    fn from(row: ClaimRow) -> Self {
        claim(row.run_id, row.number, row.epoch)
    }
}

fn claim(run_id: String, number: i64, epoch: i64) -> Claim {
    Claim {
        run_id: RunId::new(run_id),
        task: TaskNumber(number as u32),
        epoch: Epoch(epoch as u32),
    }
}

impl Database {
    /// Of the tasks that are runnable or claimed.
    pub async fn queue_loads(&self) -> Result<Vec<QueueLoad>, Error> {
        named_row! {
            struct Row {
                queue: String,
                stage: i64,
                tasks: i64,
                longest_wait_ms: i64,
            }
        }
        // Each stage has an index of its own.
        let sql = "
            SELECT queue, stage, count(*) AS tasks, {now} - min(since) AS longest_wait_ms
            FROM tasks WHERE stage = {runnable} GROUP BY queue, stage
            UNION ALL
            SELECT queue, stage, count(*), {now} - min(since)
            FROM tasks WHERE stage = {claimed} GROUP BY queue, stage";
        let load = |row: Row| QueueLoad {
            queue: Queue::new(row.queue),
            is_running: row.stage == Stage::Claimed as i64,
            tasks: row.tasks,
            longest_wait_ms: row.longest_wait_ms,
        };
        Ok(self.read(sql, &[]).await?.into_iter().map(load).collect())
    }

    /// How many tasks wait out each outage, which is named by its kind, a space and its name.
    pub async fn waiting_tasks(&self) -> Result<Vec<(String, i64)>, Error> {
        let sql =
            "SELECT waits_for, count(*) FROM tasks WHERE waits_for IS NOT NULL GROUP BY waits_for";
        self.read(sql, &[]).await
    }
}

#[tonic::async_trait]
impl Storage for Database {
    fn is_shared(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }

    async fn write(&self, runs: &[(&Ledger, &Changes)]) -> Result<Vec<RunId>, Error> {
        let mut batch = Batch::default();
        for (ledger, changes) in runs {
            batch.add(ledger, changes);
        }
        metrics::count_statement(batch.rows());
        let tables = batch.tables();
        let encoded = batch.finish();
        let mut params: Vec<_> = encoded.tables.iter().map(|table| Text(table)).collect();
        params.push(Bytes(&encoded.messages));
        match self {
            Self::Postgres(db) => db.write(tables, &params).await,
            Self::Sqlite(db) => db.write(tables, &params).await.map(|()| Vec::new()),
        }
    }

    async fn load(&self, run_ids: &[&RunId]) -> Result<Vec<Loaded>, Error> {
        self.ledgers(Lane::Writer, run_ids).await
    }

    async fn runnable(
        &self,
        queues: &[Queue],
        after: Option<&RunId>,
        limit: usize,
        among: &Among,
    ) -> Result<Vec<(RunId, Queue)>, Error> {
        let among = AmongRuns::from(among);
        let sql = "
            SELECT run_id, queue FROM tasks
            WHERE stage = {runnable} AND run_id > $3 AND queue {in_list} {among}
            ORDER BY run_id LIMIT $2";
        let queues = json_list(queues.iter().map(Queue::as_str));
        let after = after.map_or("", RunId::as_str);
        let params = among.with(&[Text(&queues), Int(limit as i64), Text(after)]);
        let rows: Vec<(String, String)> = self
            .read_on(Lane::Writer, &among.fill(sql, "run_id"), &params)
            .await?;
        Ok(rows
            .into_iter()
            .map(|(run_id, queue)| (RunId::new(run_id), Queue::new(queue)))
            .collect())
    }

    async fn renew(&self, claims: &[Claim], lease_ms: u32) -> Result<Vec<ClaimNews>, Error> {
        named_row! {
            struct Row {
                run_id: String,
                number: i64,
                epoch: i64,
                queue: Option<String>,
            }
        }
        let as_row = |claim: &Claim| json!([claim.run_id.as_str(), claim.task.0, claim.epoch.0]);
        let claims = json!(claims.iter().map(as_row).collect::<Vec<_>>()).to_string();
        // A locked row is being committed, and a commit renews its lease too.
        let renew = "
            UPDATE tasks SET deadline = {now} + $2 WHERE (run_id, number) IN (
                SELECT run_id, number FROM tasks
                WHERE (run_id, number, epoch) IN (SELECT * FROM {claims} held)
                  AND stage + 0 = {claimed} {skip_locked})";
        self.change_on::<()>(Lane::Leases, renew, &[Text(&claims), Int(lease_ms.into())])
            .await?;
        let ended = "
            SELECT held.run_id, held.number, held.epoch, tasks.queue
            FROM {claims} held
            LEFT JOIN tasks ON tasks.run_id = held.run_id AND tasks.number = held.number
            WHERE tasks.epoch IS DISTINCT FROM held.epoch";
        let news = |row: Row| {
            let goes_on = row
                .queue
                .is_some_and(|queue| !Queue::new(queue).is_closing());
            let status = if goes_on {
                ClaimStatus::Lost
            } else {
                ClaimStatus::Cancelled
            };
            ClaimNews {
                claim: claim(row.run_id, row.number, row.epoch),
                update: status.into(),
            }
        };
        Ok(self
            .change_on(Lane::Leases, ended, &[Text(&claims)])
            .await?
            .into_iter()
            .map(news)
            .collect())
    }

    async fn probe(&self) -> Result<(), Error> {
        if let Self::Postgres(postgres) = self {
            return postgres.probe().await;
        }
        self.read::<(i64,)>(
            "SELECT number FROM tasks WHERE stage = {claimed} LIMIT 1",
            &[],
        )
        .await?;
        Ok(())
    }

    async fn open_claims(&self, leases: Leases, among: &Among) -> Result<Vec<OpenClaim>, Error> {
        named_row! {
            struct Row {
                run_id: String,
                number: i64,
                epoch: i64,
                data: Vec<u8>,
            }
        }
        let among = AmongRuns::from(among);
        let sql = "SELECT run_id, number, epoch, data FROM tasks WHERE stage = {claimed} {among}";
        let mut sql = among.fill(sql, "run_id");
        if leases == Leases::Expired {
            sql += " AND deadline < {now}";
        }
        let open_claim = |row: Row| {
            // A damaged row fails its run as soon as the command for this claim loads it.
            let task = Task::from_row(&row.data).ok();
            let lease = task.as_ref().and_then(Task::lease);
            let last_commit = lease.map_or(0, |lease| lease.last_commit);
            OpenClaim {
                claim: claim(row.run_id, row.number, row.epoch),
                last_commit,
            }
        };
        Ok(self
            .read_on(Lane::Leases, &sql, &among.with(&[]))
            .await?
            .into_iter()
            .map(open_claim)
            .collect())
    }

    async fn unclaimable(&self, served: &[Queue]) -> Result<Vec<Claim>, Error> {
        let extend = "
            UPDATE tasks SET deadline = {now} + $2 WHERE (run_id, number) IN (
                SELECT run_id, number FROM tasks
                WHERE stage = {runnable} AND queue {in_list} AND deadline < {now} + $2 / 2
                {skip_locked})";
        let served = json_list(served.iter().map(Queue::as_str));
        self.change::<()>(extend, &[Text(&served), Int(CLAIM_DEADLINE_MS)])
            .await?;
        let overdue = "
            SELECT run_id, number, epoch FROM tasks
            WHERE stage = {runnable} AND deadline < {now} LIMIT $1";
        let rows: Vec<ClaimRow> = self.read(overdue, &[Int(CHUNK)]).await?;
        Ok(rows.into_iter().map(Claim::from).collect())
    }

    async fn alarms(&self, until: Millis, among: &Among) -> Result<Vec<Alarm>, Error> {
        let among = AmongRuns::from(among);
        let sql =
            "SELECT id, wake_at FROM runs WHERE wake_at <= $1 {among} ORDER BY wake_at LIMIT $2";
        let params = among.with(&[Int(until), Int(CHUNK)]);
        let rows: Vec<(String, Millis)> = self.read(&among.fill(sql, "id"), &params).await?;
        Ok(rows
            .into_iter()
            .map(|(id, at)| Alarm {
                run_id: RunId::new(id),
                at,
            })
            .collect())
    }

    async fn due_turns(&self, among: &Among) -> Result<Vec<DueTurn>, Error> {
        named_row! {
            struct Row {
                id: String,
                data: Vec<u8>,
                previous_id: String,
                previous_data: Vec<u8>,
            }
        }
        let among = AmongRuns::from(among);
        let sql = "
            SELECT queued.id, queued.data,
                   previous.id AS previous_id, previous.data AS previous_data
            FROM runs queued CROSS JOIN runs previous
            WHERE queued.waiting AND previous.id = queued.previous_id
              AND previous.state = {done} AND NOT previous.waiting {among}
            ORDER BY queued.id LIMIT $1";
        let rows: Vec<Row> = self
            .read(&among.fill(sql, "queued.id"), &among.with(&[Int(CHUNK)]))
            .await?;
        let mut totals = Totals::default();
        let mut due = Vec::new();
        for row in rows {
            let queued = decode_run(&row.id, &row.data)?;
            due.push(DueTurn {
                run_id: RunId::new(row.id),
                previous: decode_run(&row.previous_id, &row.previous_data)?,
                reached_cap: self.reached_cap(&queued.context, &mut totals).await?,
            });
        }
        Ok(due)
    }

    async fn notify(&self, payload: &str) -> Result<(), Error> {
        match self {
            Self::Postgres(postgres) => postgres.notify(payload).await,
            Self::Sqlite(_) => Ok(()),
        }
    }

    async fn listen(&self) -> Result<BoxStream<'static, String>, Error> {
        match self {
            Self::Postgres(postgres) => postgres.listen().await,
            Self::Sqlite(_) => Ok(futures::stream::pending().boxed()),
        }
    }
}
