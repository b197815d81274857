//! Reading runs whole, with their tasks and pending approvals.

use std::collections::HashMap;

use retinue_ledger::{Command, Ledger};
use retinue_model::{
    Approval, ApprovalId, ApprovalKind, ApprovalRequest, CallId, Caller, Conclusion, Opening,
    Prefix, Principal, RequestKey, Run, RunContext, RunId, RunState, Session, SessionId, Task,
    TaskNumber, Tenant, User, Withholding,
    wire::{self, Stored},
};
use retinue_proto::{FORMAT, time};

use super::{Database, Error, Lane, Param::Text, columns::named_row, rows::json_list};
use crate::engine::{Loaded, RowState};

named_row! {
    /// A row of `runs`, `tasks` or `approvals`.
    struct AnyRow {
        run_id: String,
        task_number: Option<i64>,
        approval_id: Option<String>,
        data: Vec<u8>,
    }
}

/// What has been read of one run.
#[derive(Default)]
struct RunRows {
    run: OwnRow,
    tasks: Vec<Task>,
    unreadable_tasks: Vec<TaskNumber>,
    approvals: Vec<Approval>,
    state: RowState,
}

#[derive(Default)]
enum OwnRow {
    #[default]
    Missing,
    Unreadable,
    Read(Box<Run>),
}

named_row! {
    /// What is known of a run without its `data`.
    struct RunColumns {
        tenant: String,
        owner: String,
        session_owner: Option<String>,
        agent: String,
        session_id: Option<String>,
        request_id: Option<String>,
        previous_id: Option<String>,
        version: i64,
        end_user: Option<String>,
        is_done: bool,
        session_turn: i64,
        waiting: bool,
        last_event: i64,
        /// Its session's first run, or itself.
        first_id: String,
    }
}

impl RunRows {
    fn add(&mut self, row: AnyRow) {
        if let Some(number) = row.task_number {
            match self.decode(&row.data) {
                Some(task) => self.tasks.push(task),
                None => self.unreadable_tasks.push(TaskNumber(number as u32)),
            }
        } else if let Some(id) = row.approval_id {
            let approval = self.decode(&row.data).unwrap_or_else(|| blank_approval(id));
            self.approvals.push(approval);
        } else {
            self.run = self
                .decode(&row.data)
                .map(Box::new)
                .map_or(OwnRow::Unreadable, OwnRow::Read);
        }
    }

    fn decode<T: Stored>(&mut self, data: &[u8]) -> Option<T> {
        let decoded = wire::decode_row::<T>(data).and_then(|row| {
            let is_newer = T::has_unknown_fields(&row, data);
            Ok((row.try_into()?, is_newer))
        });
        let found = match &decoded {
            Err(_) => RowState::Damaged,
            Ok((_, true)) => RowState::Newer,
            Ok((_, false)) => RowState::Sound,
        };
        self.state = self.state.max(found);
        decoded.ok().map(|(value, _)| value)
    }

    fn into_loaded(self, run: Run) -> Loaded {
        let mut rows = if run.format > FORMAT {
            RowState::Newer
        } else {
            self.state
        };
        let mut ledger = Ledger::restore(run, self.tasks, self.approvals);
        if ledger.check().is_err() {
            rows = rows.max(RowState::Damaged);
        }
        if rows == RowState::Damaged {
            let run_id = ledger.run().id().as_str();
            tracing::error!(run_id, "failing a run whose stored data is damaged");
            let command = Command::FailDamaged {
                unreadable_tasks: self.unreadable_tasks,
            };
            // Whether it succeeds or finds more that is wrong, the run has failed.
            ledger.apply(&command, time::now()).ok();
        }
        Loaded { ledger, rows }
    }
}

/// Stands in for an approval that cannot be read, so that the ledger withdraws it.
fn blank_approval(id: String) -> Approval {
    Approval {
        request: ApprovalRequest::new(ApprovalId::new(id), ApprovalKind::Tool, CallId::new("")),
        task: TaskNumber::LEAD,
        call_path: Vec::new(),
        withholding: Withholding::default(),
        created_at: time::now(),
        settlement: None,
    }
}

impl Database {
    /// One statement, so that each ledger is a consistent snapshot.
    pub async fn ledgers(&self, lane: Lane, run_ids: &[&RunId]) -> Result<Vec<Loaded>, Error> {
        let sql = "
            SELECT id AS run_id, CAST(NULL AS bigint) AS task_number,
                   CAST(NULL AS text) AS approval_id, data
            FROM runs WHERE id {in_list}
            UNION ALL SELECT run_id, number, NULL, data FROM tasks WHERE run_id {in_list}
            UNION ALL SELECT run_id, NULL, id, data FROM approvals WHERE run_id {in_list}
                AND pending";
        let run_ids = json_list(run_ids.iter().map(|id| id.as_str()));
        let mut runs: HashMap<String, RunRows> = HashMap::new();
        for row in self.read_on::<AnyRow>(lane, sql, &[Text(&run_ids)]).await? {
            runs.entry(row.run_id.clone()).or_default().add(row);
        }
        let mut loaded = Vec::new();
        for (run_id, mut rows) in runs {
            let run = match std::mem::take(&mut rows.run) {
                OwnRow::Missing => None,
                OwnRow::Unreadable => self.salvage_run(RunId::new(run_id)).await?,
                OwnRow::Read(run) => Some(*run),
            };
            loaded.extend(run.map(|run| rows.into_loaded(run)));
        }
        Ok(loaded)
    }

    /// As much of a run as its other columns and the log tell, which lets its session go on.
    async fn salvage_run(&self, run_id: RunId) -> Result<Option<Run>, Error> {
        let sql = "
            SELECT tenant, coalesce(owner, '') AS owner, session_owner, agent, session_id,
                   request_id, previous_id, version, end_user,
                   state = {done} AS is_done, session_turn, waiting,
                   coalesce((SELECT max(last_event) FROM log WHERE run_id = $1), 0) AS last_event,
                   coalesce((SELECT id FROM runs earliest
                             WHERE earliest.tenant = runs.tenant
                               AND earliest.session_owner = runs.session_owner
                               AND earliest.session_id = runs.session_id
                               AND earliest.session_turn = 1), id) AS first_id
            FROM runs WHERE id = $1";
        let Some(columns) = self
            .read::<RunColumns>(sql, &[Text(run_id.as_str())])
            .await?
            .pop()
        else {
            return Ok(None);
        };
        let conversation = RunId::new(columns.first_id).lead_conversation();
        let sql = "
            SELECT coalesce(max(position) + 1, 0) FROM log CROSS JOIN runs
            WHERE conversation = $1 AND runs.id = log.run_id
              AND runs.session_turn <= (SELECT session_turn FROM runs WHERE id = $2)";
        let params = [Text(conversation.as_str()), Text(run_id.as_str())];
        let length = self.read_number(sql, &params).await? as u32;

        let caller = Caller {
            tenant: Tenant::new(columns.tenant),
            principal: Principal::new(columns.owner),
            roles: Vec::new(),
        };
        let mut context = RunContext::new(run_id, caller, columns.agent);
        context.created_at = time::now();
        context.user = columns.end_user.map(User::new);
        context.request = columns.request_id.map(|id| RequestKey { id, digest: None });
        if let (Some(owner), Some(id)) = (columns.session_owner, columns.session_id) {
            context.session = Some(Session {
                owner: Principal::new(owner),
                id: SessionId::new(id),
            });
        }
        let mut run = Run::queued(context, Opening::default(), FORMAT);
        run.version = columns.version;
        run.turn = columns.session_turn as u32;
        run.previous = columns.previous_id.map(RunId::new);
        run.conversation = (!columns.waiting).then_some(Prefix {
            conversation,
            length,
        });
        run.last_event = columns.last_event as u32;
        if columns.is_done {
            // The ledger puts the real failure in place of this.
            let outcome = Box::new(Conclusion::aborted().into());
            run.state = RunState::Done {
                outcome,
                at: time::now(),
            };
        }
        Ok(Some(run))
    }
}
