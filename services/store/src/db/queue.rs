//! The task queue, its leases, and the runs that have something due.

use retinue_proto::{
    mesh::{Claim, StoredRun, StoredTask},
    queue,
    time::Millis,
};
use serde_json::json;

use super::{
    Database, Error,
    Param::{self, Int, Text},
    rows::{CHUNK, Stored, decode_run},
};

/// How long a task waits for any process that knows its agent. Long enough for a rollout or a
/// scale-up from zero.
pub(crate) const CLAIM_DEADLINE_MS: i64 = 10 * 60 * 1000;

/// The runs that a query looks at.
pub(crate) enum Among {
    All,
    /// Their ids, as a JSON array.
    Only(String),
}

impl Among {
    pub fn only<'a>(run_ids: impl IntoIterator<Item = &'a String>) -> Self {
        Self::Only(json!(Vec::from_iter(run_ids)).to_string())
    }

    /// A further condition on the column that holds a run's id.
    pub(super) fn and(&self, column: &str) -> String {
        match self {
            Self::All => String::new(),
            Self::Only(_) => format!("AND {column} {{in_runs}}"),
        }
    }

    /// A query's own parameters, of which it may have three, and the one that [`Among::and`] needs.
    pub(super) fn with<'a>(&'a self, own: &[Param<'a>]) -> Vec<Param<'a>> {
        let mut params = own.to_vec();
        if let Self::Only(run_ids) = self {
            params.resize(3, Int(0));
            params.push(Text(run_ids));
        }
        params
    }
}

impl Database {
    /// For each queue and stage that is runnable or claimed: how many tasks, and the longest wait
    /// in milliseconds.
    pub async fn census(&self) -> Result<Vec<(String, i64, i64, i64)>, Error> {
        let of = |stage| {
            format!(
                "SELECT queue, stage, count(*), {{now}} - min(since) FROM tasks WHERE stage = {stage} GROUP BY queue, stage"
            )
        };
        self.read(&format!("{} UNION ALL {}", of(1), of(2)), &[])
            .await
    }

    pub async fn oldest_runnable(
        &self,
        queues: &[String],
        limit: usize,
        among: &Among,
    ) -> Result<Vec<Claim>, Error> {
        let sql = format!(
            "SELECT run_id, number, epoch FROM tasks WHERE stage = 1 AND queue {{in_list}} {} ORDER BY run_id LIMIT $2",
            among.and("run_id")
        );
        let queues = json!(queues).to_string();
        let rows = self
            .read(&sql, &among.with(&[Text(&queues), Int(limit as i64)]))
            .await?;
        Ok(rows.into_iter().map(claim).collect())
    }

    /// Extends leases, and returns the claims that are over with whether each was cancelled.
    pub async fn renew(
        &self,
        claims: &[Claim],
        lease_ms: u32,
    ) -> Result<Vec<(Claim, bool)>, Error> {
        let claims = json!(
            claims
                .iter()
                .map(|claim| (&claim.run_id, claim.task, claim.epoch))
                .collect::<Vec<_>>()
        )
        .to_string();
        // A locked row is being committed, and a commit renews its lease too.
        let renew = "
            UPDATE tasks SET deadline = {now} + $2 WHERE (run_id, number) IN (
                SELECT run_id, number FROM tasks
                WHERE (run_id, number, epoch) IN (SELECT * FROM {claims} held) AND stage + 0 = 2 {skip_locked})";
        self.change::<()>(renew, &[Text(&claims), Int(lease_ms.into())])
            .await?;
        let ended = "
            SELECT held.run_id, held.number, held.epoch, coalesce(tasks.queue, $2)
            FROM {claims} held LEFT JOIN tasks ON tasks.run_id = held.run_id AND tasks.number = held.number
            WHERE tasks.epoch IS DISTINCT FROM held.epoch";
        let rows: Vec<(String, i64, i64, String)> = self
            .change(ended, &[Text(&claims), Text(queue::CLOSING)])
            .await?;
        Ok(rows
            .into_iter()
            .map(|(run_id, task, epoch, queue)| {
                (claim((run_id, task, epoch)), queue == queue::CLOSING)
            })
            .collect())
    }

    /// Fails if the claims cannot be read.
    pub async fn probe(&self) -> Result<(), Error> {
        self.read::<(i64,)>("SELECT number FROM tasks WHERE stage = 2 LIMIT 1", &[])
            .await
            .map(drop)
    }

    /// Claims whose leases have run out, or with `all` every claim, each with the number of its
    /// last commit.
    pub async fn expired_claims(
        &self,
        all: bool,
        among: &Among,
    ) -> Result<Vec<(Claim, u32)>, Error> {
        let sql = format!(
            "SELECT run_id, number, epoch, data FROM tasks WHERE stage = 2 AND ($1 = 1 OR deadline < {{now}}) {}",
            among.and("run_id")
        );
        let expired = |(run_id, task, epoch, data): (String, i64, i64, Vec<u8>)| {
            // A damaged row is dealt with when its run is loaded.
            let last_commit = StoredTask::from_row(&data).map_or(u32::MAX, |task| task.last_commit);
            (claim((run_id, task, epoch)), last_commit)
        };
        Ok(self
            .read(&sql, &among.with(&[Int(all.into())]))
            .await?
            .into_iter()
            .map(expired)
            .collect())
    }

    /// Runnable tasks that no store has seen a capable process for. Those in `served` queues only
    /// wait for a slot.
    pub async fn unclaimable(&self, served: &[String]) -> Result<Vec<Claim>, Error> {
        let extend = "
            UPDATE tasks SET deadline = {now} + $2 WHERE (run_id, number) IN (
                SELECT run_id, number FROM tasks
                WHERE stage = 1 AND queue {in_list} AND deadline < {now} + $2 / 2 {skip_locked})";
        self.change::<()>(
            extend,
            &[Text(&json!(served).to_string()), Int(CLAIM_DEADLINE_MS)],
        )
        .await?;
        let overdue =
            "SELECT run_id, number, epoch FROM tasks WHERE stage = 1 AND deadline < {now} LIMIT $1";
        Ok(self
            .read(overdue, &[Int(CHUNK)])
            .await?
            .into_iter()
            .map(claim)
            .collect())
    }

    /// Runs that have something to do by `until`, soonest first.
    pub async fn alarms(
        &self,
        until: Millis,
        among: &Among,
    ) -> Result<Vec<(String, Millis)>, Error> {
        let sql = format!(
            "SELECT id, wake_at FROM runs WHERE wake_at <= $1 {} ORDER BY wake_at LIMIT $2",
            among.and("id")
        );
        self.read(&sql, &among.with(&[Int(until), Int(CHUNK)]))
            .await
    }

    /// Each queued run whose turn has come, with the run before it.
    pub async fn due_turns(&self, among: &Among) -> Result<Vec<(String, StoredRun)>, Error> {
        let sql = format!(
            "SELECT queued.id, previous.id, previous.data FROM runs queued CROSS JOIN runs previous
             WHERE queued.waiting AND previous.id = queued.previous_id AND previous.state = 4 AND NOT previous.waiting {}
             ORDER BY queued.id LIMIT $1",
            among.and("queued.id")
        );
        let rows: Vec<(String, String, Vec<u8>)> =
            self.read(&sql, &among.with(&[Int(CHUNK)])).await?;
        rows.into_iter()
            .map(|(id, previous_id, data)| Ok((id, decode_run(&previous_id, &data)?)))
            .collect()
    }
}

fn claim((run_id, task, epoch): (String, i64, i64)) -> Claim {
    Claim {
        run_id,
        task: task as u32,
        epoch: epoch as u32,
    }
}
