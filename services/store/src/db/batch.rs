//! The rows that one flush writes, laid out for `sql/write_*.sql`.
//!
//! Each table's rows travel as one JSON array of arrays, and all their messages share one buffer.
//! Both databases can unpack that in a fixed statement, whatever the size of the batch.

use prost::Message;
use retinue_ledger::{Audience, Changes, Deadline, HeldFile, Ledger};
use retinue_model::{
    Approval, Delivery, Dependency, FileOwner, Millis, Run, RunId, Task, User, wire,
};
use retinue_proto::{api, mesh, time};

use super::{
    UserKey,
    approvals::record_of,
    columns::{Blob, Column, JsonRow, Table, json_rows},
    files::file_key,
    rows::storable,
    run_lists::labels,
    usage::SpendingRow,
};
use crate::engine::time_allowed_ms;

json_rows! {
    RunRow {
        id: &'a str,
        version: i64,
        state: i32,
        waiting: bool,
        wake_at: Option<Millis>,
        tenant: &'a str,
        agent: &'a str,
        session_id: Option<&'a str>,
        session_turn: u32,
        previous_id: Option<&'a str>,
        request_id: Option<&'a str>,
        owner: &'a str,
        session_owner: Option<&'a str>,
        end_user: Option<&'a str>,
        created_at: Millis,
        finish_reason: i32,
        data: Blob,
    }
    TaskRow {
        run_id: &'a str,
        number: u32,
        stage: i32,
        epoch: u32,
        queue: &'a str,
        time_allowed: Option<Millis>,
        waits_for: Option<String>,
        data: Blob,
    }
    RemovedTaskRow {
        run_id: &'a str,
        number: u32,
    }
    RecordRow {
        run_id: &'a str,
        conversation: &'a str,
        position: u32,
        last_event: u32,
        data: Blob,
    }
    ApprovalRow {
        run_id: &'a str,
        id: &'a str,
        tenant: &'a str,
        pending: bool,
        requester: &'a str,
        record: Blob,
        data: Blob,
    }
    DeliveryRow {
        run_id: &'a str,
        id: &'a str,
        destination: i32,
        webhook: &'a str,
        user_key: Option<String>,
        data: Blob,
    }
    FileRow {
        run_id: &'a str,
        file: String,
        name: &'a str,
        media_type: &'a str,
        position: Option<i64>,
        for_reviewers: Option<bool>,
    }
    VersionRow {
        run_id: &'a str,
        conversation: &'a str,
        path: &'a str,
        position: u32,
        file: Option<String>,
        executable: bool,
    }
    LabelRow {
        run_id: &'a str,
        label: String,
    }
    MilestoneRow {
        run_id: &'a str,
        tenant: &'a str,
        owner: &'a str,
        kind: i32,
        event: u32,
        at: Millis,
    }
}

/// The placeholder by which the SQL names each table of a batch, in the order of their parameters.
pub(super) const TABLES: [(&str, &[Column]); 11] = [
    ("{runs}", RunRow::COLUMNS),
    ("{tasks}", TaskRow::COLUMNS),
    ("{removed_tasks}", RemovedTaskRow::COLUMNS),
    ("{records}", RecordRow::COLUMNS),
    ("{approvals}", ApprovalRow::COLUMNS),
    ("{deliveries}", DeliveryRow::COLUMNS),
    ("{files}", FileRow::COLUMNS),
    ("{versions}", VersionRow::COLUMNS),
    ("{labels}", LabelRow::COLUMNS),
    ("{milestones}", MilestoneRow::COLUMNS),
    ("{spending}", SpendingRow::COLUMNS),
];

/// The parameter that has all their bytes.
pub(super) const BLOBS: usize = TABLES.len() + 1;

#[derive(Default)]
pub(super) struct Batch<'a> {
    runs: Table<RunRow<'a>>,
    tasks: Table<TaskRow<'a>>,
    removed_tasks: Table<RemovedTaskRow<'a>>,
    records: Table<RecordRow<'a>>,
    approvals: Table<ApprovalRow<'a>>,
    deliveries: Table<DeliveryRow<'a>>,
    files: Table<FileRow<'a>>,
    versions: Table<VersionRow<'a>>,
    labels: Table<LabelRow<'a>>,
    milestones: Table<MilestoneRow<'a>>,
    spending: Table<SpendingRow<'a>>,
    messages: Vec<u8>,
}

/// The tables that a batch has rows for.
#[derive(Clone, Copy)]
pub(super) enum Tables {
    /// Those, the log, the feed and usage.
    RunsAndTasks,
    All,
}

/// The parameters of a batch's statement.
pub(super) struct Encoded {
    pub tables: [String; 11],
    pub messages: Vec<u8>,
}

impl<'a> Batch<'a> {
    pub fn rows(&self) -> u64 {
        let tasks = self.tasks.rows + self.removed_tasks.rows;
        let of_all_runs = self.milestones.rows + self.spending.rows;
        self.runs.rows + tasks + self.records.rows + of_all_runs + self.rare_rows()
    }

    pub fn tables(&self) -> Tables {
        match self.rare_rows() {
            0 => Tables::RunsAndTasks,
            _ => Tables::All,
        }
    }

    fn rare_rows(&self) -> u64 {
        let of_files = self.files.rows + self.versions.rows;
        self.approvals.rows + self.deliveries.rows + of_files + self.labels.rows
    }

    pub fn add(&mut self, ledger: &'a Ledger, changes: &'a Changes) {
        let run = ledger.run();
        let run_id = run.id().as_str();
        self.add_run(run, ledger.wake_at());
        for (number, deadline) in &changes.tasks {
            match ledger.task(*number) {
                Some(task) => self.add_task(run_id, task, *deadline),
                None => self.removed_tasks.push(&RemovedTaskRow {
                    run_id,
                    number: number.0,
                }),
            }
        }
        for row in &changes.log {
            let data = self.store(&mesh::Record::from(row.record.clone()));
            self.records.push(&RecordRow {
                run_id,
                conversation: row.conversation.as_str(),
                position: row.position,
                last_event: row.last_event.unwrap_or(0),
                data,
            });
        }
        for milestone in &changes.milestones {
            self.milestones.push(&MilestoneRow {
                run_id,
                tenant: run.context.caller.tenant.as_str(),
                owner: run.context.caller.principal.as_str(),
                kind: milestone.kind.into(),
                event: milestone.event,
                at: milestone.at,
            });
        }
        for call in &changes.spending {
            self.spending
                .push(&SpendingRow::new(&run.context, call, time::now()));
        }
        for approval in changes.approvals.values() {
            self.add_approval(run, approval);
        }
        for delivery in &changes.deliveries {
            self.add_delivery(run, delivery);
        }
        if !changes.files.is_empty() || !changes.workspace.is_empty() {
            self.add_files(run, changes);
        }
        if run.version == 1 {
            for label in labels(run.context.caller.tenant.as_str(), &run.context.metadata) {
                self.labels.push(&LabelRow { run_id, label });
            }
        }
    }

    fn add_files(&mut self, run: &'a Run, changes: &'a Changes) {
        let run_id = run.id().as_str();
        let owner = FileOwner::of(&run.context);
        for HeldFile {
            file,
            position,
            audience,
        } in changes.files.values()
        {
            self.files.push(&FileRow {
                run_id,
                file: file_key(&owner, &file.id),
                name: &file.name,
                media_type: &file.media_type,
                position: position.map(i64::from),
                for_reviewers: audience.map(|audience| audience == Audience::Reviewers),
            });
        }
        let Some(lead) = &run.conversation else {
            return;
        };
        for (path, version) in &changes.workspace {
            let version = version.as_ref();
            self.versions.push(&VersionRow {
                run_id,
                conversation: lead.conversation.as_str(),
                path: path.as_str(),
                position: run.workspace.position.unwrap_or(0),
                file: version.map(|version| file_key(&owner, &version.id)),
                executable: version.is_some_and(|version| version.is_executable),
            });
        }
    }

    fn add_run(&mut self, run: &'a Run, wake_at: Option<Millis>) {
        let context = &run.context;
        let data = self.store(&mesh::StoredRun::from(run));
        self.runs.push(&RunRow {
            id: context.id.as_str(),
            version: run.version,
            state: api::RunState::from(&run.state).into(),
            waiting: run.awaits_turn(),
            wake_at,
            tenant: context.caller.tenant.as_str(),
            agent: &context.agent,
            session_id: context.session.as_ref().map(|session| session.id.as_str()),
            session_turn: run.turn,
            previous_id: run.previous.as_ref().map(RunId::as_str),
            request_id: context.request.as_ref().map(|request| request.id.as_str()),
            owner: context.caller.principal.as_str(),
            session_owner: context
                .session
                .as_ref()
                .map(|session| session.owner.as_str()),
            end_user: context.user.as_ref().map(User::as_str),
            created_at: context.created_at,
            finish_reason: run.finish_reason().into(),
            data,
        });
    }

    fn add_task(&mut self, run_id: &'a str, task: &'a Task, deadline: Deadline) {
        let data = self.store(&mesh::StoredTask::from(task.clone()));
        self.tasks.push(&TaskRow {
            run_id,
            number: task.number.0,
            stage: mesh::Stage::from(&task.state).into(),
            epoch: task.epoch.0,
            queue: task.spec.queue.as_str(),
            time_allowed: (deadline == Deadline::Restart).then(|| time_allowed_ms(task)),
            waits_for: task.waits.first().map(|wait| {
                let Dependency { kind, name } = &wait.dependency;
                format!("{} {}", kind.word(), storable(name))
            }),
            data,
        });
    }

    fn add_approval(&mut self, run: &'a Run, approval: &'a Approval) {
        let stored = wire::encode_approval(approval, &run.context);
        let record = self.store(&record_of(&stored));
        let data = self.store(&stored);
        self.approvals.push(&ApprovalRow {
            run_id: run.id().as_str(),
            id: approval.request.id.as_str(),
            tenant: run.context.caller.tenant.as_str(),
            pending: approval.settlement.is_none(),
            requester: run.context.caller.principal.as_str(),
            record,
            data,
        });
    }

    fn add_delivery(&mut self, run: &Run, delivery: &'a Delivery) {
        let data = self.store(&mesh::Delivery::from(delivery.clone()));
        self.deliveries.push(&DeliveryRow {
            run_id: delivery.run_id.as_str(),
            id: &delivery.id,
            destination: mesh::Destination::from(&delivery.kind).into(),
            webhook: delivery.webhook().unwrap_or(""),
            user_key: UserKey::of(&run.context).map(UserKey::column),
            data,
        });
    }

    fn store(&mut self, message: &impl Message) -> Blob {
        let offset = self.messages.len();
        message
            .encode(&mut self.messages)
            .expect("a vector grows as needed");
        Blob {
            offset,
            length: self.messages.len() - offset,
        }
    }

    pub fn finish(self) -> Encoded {
        let tables = [
            self.runs.finish(),
            self.tasks.finish(),
            self.removed_tasks.finish(),
            self.records.finish(),
            self.approvals.finish(),
            self.deliveries.finish(),
            self.files.finish(),
            self.versions.finish(),
            self.labels.finish(),
            self.milestones.finish(),
            self.spending.finish(),
        ];
        Encoded {
            tables,
            messages: self.messages,
        }
    }
}
