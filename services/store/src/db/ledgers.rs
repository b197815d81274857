//! Reading runs whole, with their tasks and pending approvals.

use std::collections::HashMap;

use retinue_proto::{
    Code, FORMAT,
    api::{Approval, ApprovalState, RunState},
    ids,
    mesh::{Caller, Prefix, RunContext, StoredApproval, StoredRun, StoredTask},
    time,
};
use serde_json::json;

use super::{Database, Error, Param::Text, rows::Stored};
use crate::Ledger;

pub(crate) struct Loaded {
    pub ledger: Ledger,
    pub rows: RowState,
}

/// The worst that was found among a run's rows.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RowState {
    #[default]
    Sound,
    /// One could not be read. The ledger has failed the run, and that has yet to be written.
    Damaged,
    /// A newer Retinue wrote one. This one may read the run, but writing it would drop the fields
    /// that it lacks.
    Newer,
}

/// What is known of a run without its `data`.
#[derive(sqlx::FromRow)]
struct RunColumns {
    tenant: String,
    owner: String,
    session_owner: String,
    agent: String,
    session_id: String,
    request_id: String,
    previous_id: String,
    version: i64,
    state: i64,
    session_turn: i64,
    waiting: bool,
    last_event: i64,
    /// Its session's first run, or itself.
    first_id: String,
}

#[derive(Default)]
struct Parts {
    /// The inner `None` is a row that cannot be read.
    run: Option<Option<StoredRun>>,
    tasks: Vec<StoredTask>,
    approvals: Vec<StoredApproval>,
    state: RowState,
}

impl Parts {
    fn decode<T: Stored>(&mut self, data: &[u8]) -> Option<T> {
        let message = T::from_row(data);
        let state = match &message {
            None => RowState::Damaged,
            // Every version encodes a field in the same way, so only unknown ones can account for a
            // difference.
            Some(message) if message.encoded_len() != data.len() => RowState::Newer,
            Some(_) => RowState::Sound,
        };
        self.state = self.state.max(state);
        message
    }

    /// A task or approval that cannot be read gets a stand-in, through which the ledger replaces
    /// its row.
    fn add(&mut self, table: &str, key: String, number: i64, data: &[u8]) {
        match table {
            "run" => self.run = Some(self.decode(data)),
            "task" => {
                let task = self.decode(data);
                self.tasks.push(task.unwrap_or(StoredTask {
                    number: number as u32,
                    ..StoredTask::default()
                }));
            }
            _ => {
                let stand_in = || {
                    let run_id = ids::run_of_approval(&key).unwrap_or_default();
                    let approval = Approval {
                        id: key,
                        run_id,
                        state: ApprovalState::Pending.into(),
                        ..Approval::default()
                    };
                    StoredApproval {
                        approval: Some(approval),
                        ..StoredApproval::default()
                    }
                };
                let approval = self.decode(data).unwrap_or_else(stand_in);
                self.approvals.push(approval);
            }
        }
    }
}

impl Database {
    /// One statement, so that each ledger is a consistent snapshot.
    pub async fn ledgers(&self, run_ids: &[&str]) -> Result<Vec<Loaded>, Error> {
        let sql = "
            SELECT 'run', id, id, version, data FROM runs WHERE id {in_list}
            UNION ALL SELECT 'task', run_id, run_id, number, data FROM tasks WHERE run_id {in_list}
            UNION ALL SELECT 'approval', run_id, id, 0, data FROM approvals WHERE run_id {in_list} AND pending";
        let rows: Vec<(String, String, String, i64, Vec<u8>)> =
            self.read(sql, &[Text(&json!(run_ids).to_string())]).await?;
        let mut runs: HashMap<String, Parts> = HashMap::new();
        for (table, run_id, key, number, data) in rows {
            runs.entry(run_id)
                .or_default()
                .add(&table, key, number, &data);
        }
        let mut loaded = Vec::new();
        for (run_id, parts) in runs {
            let run = match parts.run {
                Some(None) => self.salvage_run(&run_id).await?,
                found => found.flatten(),
            };
            let Some(run) = run else { continue };
            let rows = if run.format > FORMAT {
                RowState::Newer
            } else {
                parts.state
            };
            let mut ledger = Ledger::restore(run, parts.tasks, parts.approvals);
            if rows == RowState::Damaged {
                tracing::error!(run_id, "failing a run whose stored data is damaged");
                ledger.abandon(
                    Code::DataDamaged.because("the run's stored data is damaged; start a new run"),
                    time::now(),
                );
            }
            loaded.push(Loaded { ledger, rows });
        }
        Ok(loaded)
    }

    /// As much of a run as its other columns and the log tell, which is enough for its session to
    /// go on.
    async fn salvage_run(&self, run_id: &str) -> Result<Option<StoredRun>, Error> {
        let sql = "
                        SELECT tenant, coalesce(owner, '') AS owner, coalesce(session_owner, '') AS session_owner, agent,
                   coalesce(session_id, '') AS session_id, coalesce(request_id, '') AS request_id,
                   coalesce(previous_id, '') AS previous_id, version, state, session_turn, waiting,
                   coalesce((SELECT max(last_event) FROM log WHERE run_id = $1), 0) AS last_event,
                   coalesce((SELECT id FROM runs earliest
                             WHERE earliest.tenant = runs.tenant AND earliest.session_owner = runs.session_owner
                               AND earliest.session_id = runs.session_id AND earliest.session_turn = 1), id) AS first_id
            FROM runs WHERE id = $1";
        let Some(columns) = self.read::<RunColumns>(sql, &[Text(run_id)]).await?.pop() else {
            return Ok(None);
        };

        let conversation = ids::conversation(&columns.first_id, 0, 0);
        let sql = "
            SELECT coalesce(max(position) + 1, 0) FROM log CROSS JOIN runs
            WHERE conversation = $1 AND runs.id = log.run_id
              AND runs.session_turn <= (SELECT session_turn FROM runs WHERE id = $2)";
        let length = self
            .read(sql, &[Text(&conversation), Text(run_id)])
            .await?
            .pop()
            .map_or(0, |(length,): (i64,)| length);
        let context = RunContext {
            id: run_id.to_owned(),
            caller: Some(Caller {
                tenant: columns.tenant,
                principal: columns.owner,
                roles: Vec::new(),
            }),
            session_owner: columns.session_owner,
            agent: columns.agent.clone(),
            session_id: columns.session_id,
            request_id: columns.request_id,
            created_at: time::now(),
            ..RunContext::default()
        };
        Ok(Some(StoredRun {
            context: Some(context),
            version: columns.version,
            state: RunState::try_from(columns.state as i32)
                .unwrap_or(RunState::Done)
                .into(),
            lead: (!columns.waiting).then_some(Prefix {
                conversation,
                length: length as u32,
            }),
            turn: columns.session_turn as u32,
            previous_id: columns.previous_id,
            waiting: columns.waiting,
            last_event: columns.last_event as u32,
            agent_name: columns.agent,
            format: FORMAT,
            ..StoredRun::default()
        }))
    }
}
