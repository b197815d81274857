//! The store: sessions, logs, the task queue, leases and approvals. It is the only service that
//! speaks SQL.

mod admission;
mod caps;
mod census;
mod db;
pub mod engine;
mod events;
mod feed;
mod files;
mod forks;
mod limits;
mod metrics;
mod reading;
mod retention;
mod service;
mod sessions;
mod usage;
mod users;
mod workspaces;

use std::{sync::Arc, time::Duration};

pub use db::{Location, OpenError, Schema};
pub use engine::Mode;
use engine::{Engine, Outgoing};
use futures::Stream;
use retinue_mesh::Clock;
use retinue_proto::{
    Failure,
    mesh::{AttachRequest, AttachResponse, store_service_server::StoreServiceServer},
};
use tokio_util::sync::CancellationToken;

/// How a store behaves.
#[derive(Clone, Debug)]
pub struct Options {
    /// How long to wait after an outage before taking tasks from their holders.
    pub lease: Duration,
    /// Where agents run.
    pub runners: Runners,
    /// What it does without being asked.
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

/// Where the agents of a store's runs are run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runners {
    /// In the store's own process, so they died with the last one.
    InThisProcess,
    /// In other processes.
    Elsewhere,
}

/// One replica of the store.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    db: Arc<db::Database>,
    engine: Arc<Engine>,
    options: Options,
    admission: admission::Admission,
    workspace_locks: workspaces::Locks,
    /// Lets one large write of files through at a time, since each is copied several times over.
    large_write: tokio::sync::Mutex<()>,
    /// Adding up usage can take seconds, and must leave connections for everything else.
    summing: tokio::sync::Semaphore,
}

/// Creates the tables, or brings them and their rows up to date.
pub async fn migrate(location: Location<'_>) -> Result<(), OpenError> {
    db::Database::open(location, Mode::Serving).await.map(drop)
}

impl Store {
    /// Connects, migrates and starts the background work.
    pub async fn open(location: Location<'_>, options: Options) -> Result<Self, OpenError> {
        let db = Arc::new(db::Database::open(location, options.mode).await?);
        let engine = Engine::start(db.clone(), options.clone(), Clock::System).await;
        let store = Arc::new(Shared {
            db,
            engine,
            options,
            admission: Default::default(),
            workspace_locks: workspaces::Locks::new(),
            large_write: Default::default(),
            summing: tokio::sync::Semaphore::new(2),
        });
        if store.options.mode != Mode::Passive {
            store.engine.spawn(
                "the deletion of unused files",
                files::keep_collecting(store.clone()),
            );
            store
                .engine
                .spawn("spending caps", caps::enforce(store.clone()));
        }
        if store.options.mode == Mode::Serving {
            let engine = &store.engine;
            let db = store.db.clone();
            engine.spawn("the store's census", census::run(store.clone()));
            engine.spawn("the upkeep of the feed", feed::keep_up(store.clone()));
            engine.spawn("retention", retention::run(store.clone()));
            engine.spawn("the purge of deleted runs", retention::purge(store.clone()));
            engine.spawn("the scrubbing of deleted text", async move {
                db.keep_scrubbing().await
            });
        }
        Ok(Self(store))
    }

    /// Call it last before the process ends, so that no deleted text stays in the database's files.
    pub async fn scrub(&self) {
        self.0.db.finish_scrubbing().await;
    }

    /// Whether the database has answered lately.
    pub fn is_ready(&self) -> bool {
        self.0.engine.is_healthy()
    }

    /// How many tasks of a pool are running or could be: what its workers are scaled by.
    pub async fn demand(&self, pool: &str) -> Result<i64, Failure> {
        let loads = self.0.db.queue_loads().await?;
        let of_pool = loads.iter().filter(|load| load.queue.pool() == Some(pool));
        Ok(of_pool.map(|load| load.tasks).sum())
    }

    /// Serves a runner's stream, until either side ends it.
    pub fn attach_runner(
        &self,
        requests: impl Stream<Item = AttachRequest> + Send + 'static,
    ) -> Outgoing<AttachResponse> {
        let store = self.0.clone();
        let start = move |new| {
            let store = store.clone();
            async move { store.start(new).await }
        };
        self.0.engine.clone().attach(requests, start)
    }

    /// Its gRPC service.
    pub fn into_service(self) -> StoreServiceServer<Self> {
        StoreServiceServer::new(self).max_decoding_message_size(usize::MAX)
    }
}
