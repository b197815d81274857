//! Rows in memory, written only from what a ledger says has changed, and by way of protobuf.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
};

use futures::{StreamExt, stream::BoxStream};
use prost::Message;
use retinue_ledger::{Changes, Deadline, Ledger};
use retinue_mesh::{Clock, lock};
use retinue_model::{
    Approval, ApprovalId, Claim, ClaimNews, ClaimStatus, ConversationId, Millis, Queue, Record,
    Run, RunId, Task, TaskNumber, TaskState,
    wire::{self, Stored},
};
use retinue_proto::{api::Event, mesh};
use retinue_store::engine::{
    Alarm, Among, DueTurn, Leases, Loaded, OpenClaim, RowState, Storage, StorageError,
    time_allowed_ms,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;

use super::{
    checks::Witness,
    promptness::Promptness,
    weather::{Dice, WakeUp},
};

type Result<T> = std::result::Result<T, StorageError>;

pub struct Database {
    rows: Mutex<Rows>,
    listeners: Mutex<Vec<mpsc::UnboundedSender<String>>>,
    promptness: Promptness,
    witness: Arc<Witness>,
    clock: Clock,
}

#[derive(Default)]
pub struct Rows {
    pub runs: BTreeMap<RunId, RunRows>,
    pub log: BTreeMap<ConversationId, Vec<Record>>,
}

#[derive(Debug)]
pub struct RunRows {
    pub run: Run,
    pub wake_at: Option<Millis>,
    pub tasks: BTreeMap<TaskNumber, TaskRow>,
    /// The settled ones too.
    pub approvals: BTreeMap<ApprovalId, Approval>,
    pub events: Vec<Event>,
}

#[derive(Debug)]
pub struct TaskRow {
    pub task: Task,
    deadline: Millis,
}

/// One store's way to the database.
pub struct Connection {
    pub database: Arc<Database>,
    pub dice: Arc<Dice>,
    /// The store's death.
    pub dead: CancellationToken,
}

impl Database {
    pub fn new(promptness: Promptness, witness: Arc<Witness>, clock: Clock) -> Self {
        Self {
            rows: Mutex::default(),
            listeners: Mutex::default(),
            promptness,
            witness,
            clock,
        }
    }

    pub fn rows(&self) -> MutexGuard<'_, Rows> {
        lock(&self.rows)
    }

    pub fn check_promptness(&self) {
        if let Err(finding) = self.promptness.check(&self.rows(), self.clock.now()) {
            self.witness.report(finding);
        }
    }

    /// Returns false if another store has written the run since this ledger was read.
    fn write(&self, ledger: &Ledger, changes: &Changes) -> bool {
        let run = ledger.run();
        let Rows { runs, log } = &mut *self.rows();
        if runs.get(run.id()).map_or(0, |stored| stored.run.version) + 1 != run.version {
            return false;
        }
        let stored = runs
            .entry(run.id().clone())
            .or_insert_with(|| RunRows::new(run));
        stored.run = self.reread(run, mesh::StoredRun::from(run));
        stored.wake_at = ledger.wake_at();
        for (number, deadline) in &changes.tasks {
            let before = stored.tasks.remove(number);
            let Some(task) = ledger.task(*number) else {
                continue;
            };
            let deadline = match (deadline, before) {
                (Deadline::Keep, Some(before)) => before.deadline,
                _ => self.clock.now() + time_allowed_ms(task),
            };
            let task = self.reread(task, mesh::StoredTask::from(task.clone()));
            stored.tasks.insert(*number, TaskRow { task, deadline });
        }
        for (id, approval) in &changes.approvals {
            let approval = self.reread(approval, wire::encode_approval(approval, &run.context));
            stored.approvals.insert(id.clone(), approval);
        }
        for row in &changes.log {
            let record = self.reread(&row.record, mesh::Record::from(row.record.clone()));
            stored.events.extend(wire::describe_events(run, &record));
            if !record.entries.is_empty() {
                let records = log.entry(row.conversation.clone()).or_default();
                let is_next = records.len() == row.position as usize;
                self.witness
                    .require(is_next, "a conversation has one writer and no gaps");
                records.push(record);
            }
        }
        true
    }

    /// What another process would make of a row, which must be what its writer had.
    fn reread<T: Stored + PartialEq + std::fmt::Debug>(&self, value: &T, row: T::Row) -> T {
        let read = T::from_row(&row.encode_to_vec()).unwrap();
        if read != *value {
            self.witness
                .report(format!("{value:#?} was read back as {read:#?}"));
        }
        read
    }
}

impl Rows {
    /// Every task, those of the oldest runs first.
    pub fn tasks(&self) -> impl Iterator<Item = (Claim, &TaskRow)> {
        self.runs.iter().flat_map(|(run_id, rows)| {
            rows.tasks.values().map(|row| {
                let claim = Claim {
                    run_id: run_id.clone(),
                    task: row.task.number,
                    epoch: row.task.epoch,
                };
                (claim, row)
            })
        })
    }

    pub fn due_turns(&self) -> Vec<DueTurn> {
        let due = self
            .runs
            .values()
            .filter(|rows| rows.run.awaits_turn())
            .filter_map(|rows| {
                let previous = &self.runs[rows.run.previous.as_ref()?].run;
                let turn = DueTurn {
                    reached_cap: None,
                    run_id: rows.run.id().clone(),
                    previous: previous.clone(),
                };
                previous.is_final().then_some(turn)
            });
        due.collect()
    }
}

impl RunRows {
    fn new(run: &Run) -> Self {
        Self {
            run: run.clone(),
            wake_at: None,
            tasks: BTreeMap::new(),
            approvals: BTreeMap::new(),
            events: Vec::new(),
        }
    }

    pub fn pending(&self) -> impl Iterator<Item = &Approval> {
        self.approvals
            .values()
            .filter(|approval| approval.settlement.is_none())
    }

    pub fn ledger(&self) -> Ledger {
        let tasks = self.tasks.values().map(|row| row.task.clone());
        Ledger::restore(self.run.clone(), tasks, self.pending().cloned())
    }
}

impl Connection {
    /// Either the query or its answer can be late or lost.
    async fn query<T>(&self, query: impl FnOnce(&Database) -> T) -> Result<T> {
        self.travel().await?;
        let answer = query(&self.database);
        self.travel().await?;
        Ok(answer)
    }

    async fn travel(&self) -> Result<()> {
        self.dice.travel().await;
        if self.dead.is_cancelled() || self.dice.strikes(200) {
            return Err(StorageError::Silent);
        }
        Ok(())
    }
}

#[tonic::async_trait]
impl Storage for Connection {
    fn is_shared(&self) -> bool {
        true
    }

    async fn write(&self, runs: &[(&Ledger, &Changes)]) -> Result<Vec<RunId>> {
        self.query(|database| {
            // Before, for what this write settles, and after, for what it begins.
            database.check_promptness();
            let overtaken = runs
                .iter()
                .filter(|(ledger, changes)| !database.write(ledger, changes));
            let overtaken = overtaken
                .map(|(ledger, _)| ledger.run().id().clone())
                .collect();
            database.check_promptness();
            overtaken
        })
        .await
    }

    async fn load(&self, run_ids: &[&RunId]) -> Result<Vec<Loaded>> {
        self.query(|database| {
            let rows = database.rows();
            let found = run_ids.iter().filter_map(|id| rows.runs.get(*id));
            let load = |rows: &RunRows| {
                let ledger = rows.ledger();
                database
                    .witness
                    .require(ledger.check().is_ok(), "a run's rows are consistent");
                Loaded {
                    ledger,
                    rows: RowState::Sound,
                }
            };
            found.map(load).collect()
        })
        .await
    }

    async fn runnable(
        &self,
        queues: &[Queue],
        after: Option<&RunId>,
        limit: usize,
        _: &Among,
    ) -> Result<Vec<(RunId, Queue)>> {
        self.query(|database| {
            let rows = database.rows();
            let runnable = rows.tasks().filter(|(claim, TaskRow { task, .. })| {
                task.state == TaskState::Runnable
                    && queues.contains(&task.spec.queue)
                    && Some(&claim.run_id) > after
            });
            runnable
                .map(|(claim, row)| (claim.run_id, row.task.spec.queue.clone()))
                .take(limit)
                .collect()
        })
        .await
    }

    async fn renew(&self, claims: &[Claim], lease_ms: u32) -> Result<Vec<ClaimNews>> {
        self.query(|database| {
            let mut rows = database.rows();
            let mut ended = Vec::new();
            for claim in claims {
                let run = rows.runs.get_mut(&claim.run_id);
                let status = match run.and_then(|run| run.tasks.get_mut(&claim.task)) {
                    Some(row) if row.task.epoch == claim.epoch => {
                        if row.task.lease().is_some() {
                            row.deadline = database.clock.now() + Millis::from(lease_ms);
                        }
                        continue;
                    }
                    Some(row) if !row.task.spec.queue.is_closing() => ClaimStatus::Lost,
                    _ => ClaimStatus::Cancelled,
                };
                ended.push(ClaimNews {
                    claim: claim.clone(),
                    update: status.into(),
                });
            }
            ended
        })
        .await
    }

    async fn probe(&self) -> Result<()> {
        self.query(|_| ()).await
    }

    async fn open_claims(&self, leases: Leases, _: &Among) -> Result<Vec<OpenClaim>> {
        self.query(|database| {
            let rows = database.rows();
            let open = rows.tasks().filter_map(|(claim, row)| {
                let last_commit = row.task.lease()?.last_commit;
                let is_wanted = leases == Leases::Any || row.deadline < database.clock.now();
                is_wanted.then_some(OpenClaim { claim, last_commit })
            });
            open.collect()
        })
        .await
    }

    /// Every queue here has runners.
    async fn unclaimable(&self, _: &[Queue]) -> Result<Vec<Claim>> {
        self.query(|_| Vec::new()).await
    }

    async fn alarms(&self, until: Millis, _: &Among) -> Result<Vec<Alarm>> {
        self.query(|database| {
            let mut alarms = Vec::new();
            for (run_id, rows) in &database.rows().runs {
                if let Some(at) = rows.wake_at.filter(|at| *at <= until) {
                    alarms.push(Alarm {
                        run_id: run_id.clone(),
                        at,
                    });
                }
            }
            alarms.sort_by_key(|alarm| alarm.at);
            alarms
        })
        .await
    }

    async fn due_turns(&self, _: &Among) -> Result<Vec<DueTurn>> {
        self.query(|database| database.rows().due_turns()).await
    }

    async fn notify(&self, payload: &str) -> Result<()> {
        if self.dice.strikes(4) || self.dice.drops(WakeUp::Hint) {
            return Ok(());
        }
        self.query(|database| {
            lock(&database.listeners).retain(|listener| listener.send(payload.to_owned()).is_ok());
        })
        .await
    }

    async fn listen(&self) -> Result<BoxStream<'static, String>> {
        let (listener, payloads) = mpsc::unbounded_channel();
        self.query(|database| lock(&database.listeners).push(listener))
            .await?;
        Ok(UnboundedReceiverStream::new(payloads).boxed())
    }
}
