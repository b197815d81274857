//! What the engine needs of a database.

use std::sync::atomic::{AtomicI64, Ordering};

use futures::stream::BoxStream;
use retinue_ledger::{Changes, Ledger};
use retinue_model::{Claim, ClaimNews, Code, Failure, Millis, Queue, Run, RunId, Task};
use retinue_proto::time;
use sqlx::error::ErrorKind;

/// How long a task waits for any process that knows its agent. It covers a rollout, or a scale-up
/// from zero.
pub const CLAIM_DEADLINE_MS: Millis = 10 * 60 * 1000;

const WARNING_PERIOD_MS: Millis = 5000;

type Result<T> = std::result::Result<T, StorageError>;

/// The rows of runs, and the queue. Deadlines are on the database's own clock.
#[tonic::async_trait]
pub trait Storage: Send + Sync + 'static {
    /// Whether other stores may be using the same database.
    fn is_shared(&self) -> bool;

    /// Writes with one flush. Returns the runs that were left out because another store had written
    /// them first.
    async fn write(&self, runs: &[(&Ledger, &Changes)]) -> Result<Vec<RunId>>;

    /// Reads a consistent snapshot of each of these runs that exists.
    async fn load(&self, run_ids: &[&RunId]) -> Result<Vec<Loaded>>;

    /// The run and the queue of runnable tasks, in the order of the runs' ids from after this one.
    async fn runnable(
        &self,
        queues: &[Queue],
        after: Option<&RunId>,
        limit: usize,
        among: &Among,
    ) -> Result<Vec<(RunId, Queue)>>;

    /// Extends leases, and returns the claims that are over.
    async fn renew(&self, claims: &[Claim], lease_ms: u32) -> Result<Vec<ClaimNews>>;

    /// Fails unless a lease could be renewed now.
    async fn probe(&self) -> Result<()>;

    /// The claims that have not been given up or taken away.
    async fn open_claims(&self, leases: Leases, among: &Among) -> Result<Vec<OpenClaim>>;

    /// Runnable tasks that no store has seen a capable process for in [`CLAIM_DEADLINE_MS`]. Those
    /// in `served` queues only wait for a slot, and get that long again.
    async fn unclaimable(&self, served: &[Queue]) -> Result<Vec<Claim>>;

    /// Runs that have something to do by `until`, soonest first.
    async fn alarms(&self, until: Millis, among: &Among) -> Result<Vec<Alarm>>;

    /// Queued runs whose turn has come.
    async fn due_turns(&self, among: &Among) -> Result<Vec<DueTurn>>;

    /// Sends text to every store that listens, this one included. It may be lost.
    async fn notify(&self, payload: &str) -> Result<()>;

    /// What stores send from now on, until the connection breaks.
    async fn listen(&self) -> Result<BoxStream<'static, String>>;
}

/// The runs that a query looks at.
#[derive(Clone, Debug)]
pub enum Among {
    /// Every run.
    All,
    /// Only these.
    Only(Vec<RunId>),
}

/// Which claims to list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leases {
    /// Those whose lease has run out.
    Expired,
    /// All, however long they still have.
    Any,
}

/// A claim as its row shows it.
#[derive(Clone, Debug)]
pub struct OpenClaim {
    /// The claim.
    pub claim: Claim,
    /// The sequence number of its last commit.
    pub last_commit: u32,
}

/// A run's earliest timer.
#[derive(Clone, Debug)]
pub struct Alarm {
    /// The run.
    pub run_id: RunId,
    /// When it is due.
    pub at: Millis,
}

/// A queued run whose turn has come.
#[derive(Clone, Debug)]
pub struct DueTurn {
    /// The run.
    pub run_id: RunId,
    /// The run before it.
    pub previous: Run,
    /// The spending cap that has been reached while it waited, so that it must not begin.
    pub reached_cap: Option<Failure>,
}

/// A run as it was read.
#[derive(Debug)]
pub struct Loaded {
    /// The run.
    pub ledger: Ledger,
    /// The worst that was found among its rows.
    pub rows: RowState,
}

/// How far a run's rows can be used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum RowState {
    /// Fully.
    #[default]
    Sound,
    /// One could not be read. The ledger has failed the run, and that has yet to be written.
    Damaged,
    /// A newer Retinue wrote one. This one may read the run, but writing it would drop fields.
    Newer,
}

/// Why a query failed.
#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    /// The database said so.
    #[error(transparent)]
    Sql(#[from] sqlx::Error),
    /// A run's own row cannot be read. Loading its ledger gives one to write in its place.
    #[error("the stored row of run {0} is damaged")]
    DamagedRun(RunId),
    /// Another row, which this names, cannot be read.
    #[error("{0} cannot be read: it is damaged, or a newer Retinue wrote it")]
    Unreadable(String),
    /// The database did not answer. A write may or may not have happened.
    #[error("no answer in time")]
    Silent,
    /// The query was not sent, because others had all the connections.
    #[error("no connection was free in time")]
    Busy,
    /// The query was not sent, because the last probe failed.
    #[error("it is out of reach, or takes no writes")]
    Down,
}

/// How long a task has when its deadline restarts: its lease, or else the wait for a claim.
pub fn time_allowed_ms(task: &Task) -> Millis {
    task.lease()
        .map_or(CLAIM_DEADLINE_MS, |lease| lease.duration_ms.into())
}

impl StorageError {
    /// Whether the database refused these very rows, as opposed to being away, full or busy.
    pub fn is_refusal(&self) -> bool {
        match self {
            Self::Sql(sqlx::Error::Database(error)) => error.kind() != ErrorKind::Other,
            _ => false,
        }
    }
}

impl From<StorageError> for Failure {
    fn from(error: StorageError) -> Self {
        let failure = match &error {
            StorageError::DamagedRun(_) | StorageError::Unreadable(_) => {
                Code::DataDamaged.because(error.to_string())
            }
            _ if error.is_refusal() => {
                Code::Internal.because(format!("the database failed: {error}"))
            }
            _ => Code::Unavailable.because(format!("the database failed: {error}")),
        };
        // An outage fails every query, and one line in a few seconds says as much as all of them.
        static LAST_LOGGED: AtomicI64 = AtomicI64::new(0);
        let period = time::now() / WARNING_PERIOD_MS;
        if LAST_LOGGED.swap(period, Ordering::Relaxed) != period {
            tracing::warn!("{}", failure.message);
        }
        failure
    }
}
