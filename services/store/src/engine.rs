//! The part of the store that moves runs forward: it applies commands, hands out tasks, and acts on
//! leases and timers. It reaches the database only through [`Storage`], so a simulation can run it.

mod backlog;
mod batch;
mod cache;
mod duty;
mod followers;
mod health;
mod hints;
mod links;
mod requests;
mod storage;
mod streams;
mod sweeper;
mod writer;

use std::{
    collections::HashMap,
    mem,
    sync::{Arc, Mutex},
};

pub use duty::Mode;
pub use requests::Written;
use requests::{Request, Waiter, Work};
use retinue_ledger::{Command, Ledger};
use retinue_mesh::{Clock, lock, spawn_core};
use retinue_model::{Code, Failure, RunContext, RunId};
use retinue_proto::mesh::Destination;
pub use storage::*;
pub use streams::Outgoing;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::Options;

/// Senders wait when this many requests are queued, which pushes back on the streams that they
/// read.
const MAX_QUEUED_REQUESTS: usize = 8192;
const MAX_QUEUED_HINTS: usize = 4096;

/// One replica's writer and sweeper, and the streams that are attached to it.
pub struct Engine {
    storage: Arc<dyn Storage>,
    options: Options,
    clock: Clock,
    duty: duty::Duty,
    writer: mpsc::Sender<Request>,
    /// Follows `closing` once the writer has stopped, so that every claim reaches its holder.
    closed: CancellationToken,
    health: health::Health,
    followers: followers::Followers,
    hints: mpsc::Sender<hints::Hint>,
    /// A run has a timer that is due before the next sweep.
    alarm_set: Notify,
    /// A run of a session has ended or been queued.
    turn_passed: Notify,
    webhook_added: Notify,
    trace_added: Notify,
    milestone_added: Notify,
    /// Unfinished runs under a spending cap that have begun a step since they were looked at.
    spenders: Mutex<HashMap<RunId, Arc<RunContext>>>,
    spender_added: Notify,
}

impl Engine {
    /// Starts the background work, which ends with `options.closing`.
    pub async fn start(storage: Arc<dyn Storage>, options: Options, clock: Clock) -> Arc<Self> {
        let (writer, requests) = mpsc::channel(MAX_QUEUED_REQUESTS);
        let (hints, outgoing_hints) = mpsc::channel(MAX_QUEUED_HINTS);
        let engine = Arc::new(Self {
            storage,
            duty: duty::Duty::new(options.mode),
            health: health::Health::new(options.lease, clock.now()),
            options,
            clock,
            writer,
            closed: CancellationToken::new(),

            followers: followers::Followers::default(),
            hints,
            alarm_set: Notify::new(),
            turn_passed: Notify::new(),
            webhook_added: Notify::new(),
            trace_added: Notify::new(),
            milestone_added: Notify::new(),
            spenders: Mutex::default(),
            spender_added: Notify::new(),
        });
        spawn_core(
            "the store's writer",
            writer::Writer::new(engine.clone()).run(requests),
        );
        match engine.options.mode {
            Mode::Passive => return engine,
            Mode::OneCommand => {}
            // After a failure, those claims run out by themselves.
            Mode::Serving => sweeper::expire_inherited(&engine, &Among::All)
                .await
                .unwrap_or(()),
        }
        engine.spawn("the store's sweeper", sweeper::run(engine.clone()));
        if engine.storage.is_shared() {
            engine.spawn(
                "the store's hints",
                hints::exchange(engine.clone(), outgoing_hints),
            );
        }
        engine
    }

    /// Stores a new run. Returns false if another with its id, request key or turn came first.
    pub async fn create(&self, ledger: Ledger) -> Result<bool, Failure> {
        let (reply, created) = oneshot::channel();
        let run_id = ledger.run().id().clone();
        self.send(Request::Work(run_id, Work::create(ledger, reply)))
            .await;
        created.await.map_err(|_| shutting_down())?
    }

    /// Applies a command and waits until that is on disk. `None` if there is no such run.
    pub async fn apply(
        &self,
        run_id: &RunId,
        command: Command,
    ) -> Result<Option<Written>, Failure> {
        let (reply, written) = oneshot::channel();
        self.send(Request::Work(
            run_id.clone(),
            Work::command(command, Waiter::Caller(reply)),
        ))
        .await;
        written.await.map_err(|_| shutting_down())?
    }

    /// Repeats a read after failing each run whose damaged row stood in its way.
    pub(crate) async fn repairing<T, F>(&self, read: impl Fn() -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, StorageError>>,
    {
        let mut repaired = None;
        loop {
            match read().await {
                Err(StorageError::DamagedRun(run_id)) if repaired.as_ref() != Some(&run_id) => {
                    self.repair(&run_id).await?;
                    repaired = Some(run_id);
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    /// Has the writer load a damaged run, which it then writes as failed.
    pub(crate) async fn repair(&self, run_id: &RunId) -> Result<(), Failure> {
        self.send(Request::Refresh(run_id.clone())).await;
        self.apply(run_id, Command::Tick).await?;
        Ok(())
    }

    /// Returns when this replica has queued something for a destination.
    pub(crate) async fn delivery_added(&self, to: Destination) {
        self.news_for(to).notified().await;
    }

    fn news_for(&self, destination: Destination) -> &Notify {
        match destination {
            Destination::Collector => &self.trace_added,
            Destination::Webhook | Destination::Unspecified => &self.webhook_added,
        }
    }

    /// Returns when this replica has added to the feed of all runs, at any time after this call.
    pub(crate) fn milestone_added(&self) -> impl Future<Output = ()> {
        self.milestone_added.notified()
    }

    /// Waits for unfinished runs under a spending cap that have begun a step.
    pub(crate) async fn runs_taking_steps(&self) -> Vec<Arc<RunContext>> {
        self.spender_added.notified().await;
        mem::take(&mut *lock(&self.spenders))
            .into_values()
            .collect()
    }

    pub(crate) fn is_healthy(&self) -> bool {
        self.health.is_good(self.clock.now())
    }

    /// Runs background work until the store closes.
    pub(crate) fn spawn(
        &self,
        name: &'static str,
        work: impl Future<Output = ()> + Send + 'static,
    ) {
        spawn_core(
            name,
            self.options.closing.clone().run_until_cancelled_owned(work),
        );
    }

    /// Only fails once the store is closing, and whoever waits for a reply then hears of that.
    async fn send(&self, request: Request) {
        self.writer.send(request).await.ok();
    }
}

fn shutting_down() -> Failure {
    Code::Unavailable.because("the store is shutting down")
}
