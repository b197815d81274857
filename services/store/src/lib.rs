//! The store: sessions, logs, the task queue, leases and approvals. It is the only service that
//! speaks SQL.

mod admission;
mod cache;
mod census;
mod db;
mod duty;
mod followers;
mod hints;
mod job;
pub mod ledger;
mod links;
mod reading;
mod retention;
mod service;
mod sessions;
mod streams;
mod sweeper;
mod writer;

use std::{
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering},
    },
    time::Duration,
};

pub use db::OpenError;
pub use duty::Mode;
pub use ledger::Ledger;
use retinue_mesh::spawn_core;
use retinue_proto::{Failure, mesh::store_service_server::StoreServiceServer, queue, time};
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;

#[derive(Clone, Debug)]
pub struct Options {
    /// How long to wait after an outage before taking tasks from their holders.
    pub lease: Duration,
    /// Whether the processes that run agents are this one, and so died with it.
    pub embedded: bool,
    pub mode: Mode,
    /// How long finished runs are kept; `None` is for ever.
    pub retention: Option<Duration>,
    /// How long the records of deleted runs' approvals are kept; `None` is for ever.
    pub decision_retention: Option<Duration>,
    /// How many of a tenant's runs may be queued or running.
    pub max_active_runs: usize,
    /// Ends the store's streams and background work.
    pub closing: CancellationToken,
}

/// One replica of the store.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    db: db::Database,
    options: Options,
    duty: duty::Duty,
    replica: u64,
    /// Until when the last sweep vouches for the database, so that one which hangs counts like one
    /// which fails.
    healthy_until: AtomicI64,
    writer: job::Queue,
    /// Follows `closing` once the writer has stopped, so that no claim is made that its holder
    /// never hears of.
    closed: CancellationToken,
    admission: admission::Admission,
    followers: followers::Followers,
    hints: mpsc::Sender<hints::Hint>,
    /// A run has a timer that is due before the next sweep.
    alarm_set: Notify,
    /// A run of a session has ended or been queued.
    turn_passed: Notify,
    delivery_added: Notify,
}

impl Store {
    /// Connects, migrates and starts the background work.
    pub async fn open(url: &str, options: Options) -> Result<Self, OpenError> {
        let db = db::Database::open(url, options.mode).await?;
        let (writer, requests) = job::Queue::new();
        let (hints, outgoing_hints) = mpsc::channel(4096);
        let shared = Arc::new(Shared {
            db,
            duty: duty::Duty::new(options.mode),
            options,
            replica: fastrand::u64(..),
            healthy_until: AtomicI64::new(time::now() + sweeper::HEALTHY_FOR_MS),
            writer,
            closed: CancellationToken::new(),
            admission: admission::Admission::default(),
            followers: followers::Followers::default(),
            hints,
            alarm_set: Notify::new(),
            turn_passed: Notify::new(),
            delivery_added: Notify::new(),
        });
        spawn_core(
            "the store's writer",
            writer::Writer::new(shared.clone()).run(requests),
        );
        match shared.options.mode {
            Mode::Passive => return Ok(Self(shared)),
            Mode::OneCommand => {}
            Mode::Serving => {
                // After a failure, those claims run out by themselves.
                sweeper::expire_inherited(&shared, &db::Among::All)
                    .await
                    .ok();
                shared.spawn("the store's census", census::run(shared.clone()));
                shared.spawn("retention", retention::run(shared.clone()));
                let store = shared.clone();
                shared.spawn("the scrubbing of deleted text", async move {
                    store.db.keep_scrubbing().await
                });
            }
        }
        shared.spawn("the store's sweeper", sweeper::run(shared.clone()));
        if shared.db.is_shared() {
            shared.spawn(
                "the sender of hints",
                hints::send(shared.clone(), outgoing_hints),
            );
            shared.spawn("the receiver of hints", hints::receive(shared.clone()));
        }
        Ok(Self(shared))
    }

    /// Call it last before the process ends, so that no deleted text stays in the database's files.
    pub async fn scrub(&self) {
        self.0.db.finish_scrubbing().await;
    }

    pub fn is_ready(&self) -> bool {
        time::now() < self.0.healthy_until.load(Ordering::Relaxed)
    }

    /// How many tasks of a pool are running or could be: what its workers are scaled by.
    pub async fn demand(&self, pool: &str) -> Result<i64, Failure> {
        Ok(self
            .0
            .db
            .census()
            .await?
            .iter()
            .filter(|(name, ..)| queue::pool_of(name) == Some(pool))
            .map(|(_, _, count, _)| count)
            .sum())
    }

    pub fn into_service(self) -> StoreServiceServer<Self> {
        StoreServiceServer::new(self).max_decoding_message_size(usize::MAX)
    }
}

impl Shared {
    fn spawn(&self, name: &'static str, work: impl Future<Output = ()> + Send + 'static) {
        spawn_core(
            name,
            self.options.closing.clone().run_until_cancelled_owned(work),
        );
    }
}
