//! SQLite, owned by one process.

use std::{
    fs::{File, TryLockError},
    path::Path,
    sync::LazyLock,
};

use sqlx::{
    ConnectOptions, Executor, SqlStr, SqliteConnection, SqlitePool,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};
use tokio::sync::Mutex;

use super::{
    Error, OpenError, Param,
    batch::{BLOBS, Tables},
    columns::{Kind, Unpacking},
    fill,
    migrations::{Script, migration_failed, migrator, scripts},
    query,
    scrub::scrub_if_unmarked,
    sqlite_files, usage,
};

const MIGRATIONS: &[Script] = scripts!(
    "sqlite":
    "0001_schema",
    "0002_owners",
    "0003_limits",
    "0004_users",
    "0005_files",
    "0006_filters",
    "0007_usage",
    "0008_feed",
    "0009_deliveries",
    "0010_waits",
);

pub(super) const UNPACKING: Unpacking = Unpacking {
    rows: |parameter| format!("jsonb_each(${parameter})"),
    item: |kind, index| match kind {
        Kind::Text | Kind::Integer | Kind::Boolean => format!("value->>{index}"),
        Kind::Blob => format!("substr(${BLOBS}, value->>{index}, value->>{})", index + 1),
    },
};

static WRITE_RUNS_AND_TASKS: LazyLock<SqlStr> = LazyLock::new(|| write_script(""));
static WRITE_ALL_TABLES: LazyLock<SqlStr> =
    LazyLock::new(|| write_script(include_str!("../../sql/write_sqlite_rest.sql")));

pub(crate) struct Sqlite {
    pub(super) writer: Mutex<SqliteConnection>,
    pub(super) reads: SqlitePool,
    /// Released by the system however the process ends.
    _lock: File,
}

pub(super) fn dialect(sql: &str) -> SqlStr {
    fill(
        sql,
        &[
            ("{now}", "CAST(unixepoch('subsec') * 1000 AS integer)"),
            ("{in_list}", "IN (SELECT value FROM json_each($1))"),
            (
                "{claims}",
                "(SELECT value->>0 AS run_id, value->>1 AS number, value->>2 AS epoch FROM \
                 json_each($1))",
            ),
            ("{in_runs}", "IN (SELECT value FROM json_each($4))"),
            ("{rows}", "(SELECT value FROM json_each($1))"),
            ("{feed}", "run_changes"),
            ("{for_update}", ""),
            ("{skip_locked}", ""),
        ],
    )
}

fn write_script(rest: &str) -> SqlStr {
    let [by_caller, by_tenant] = usage::booking("{spending} WHERE true", 0);
    let sql = include_str!("../../sql/write_sqlite.sql")
        .replace("{usage}", &by_caller)
        .replace("{tenant_usage}", &by_tenant)
        .replace("{rest}", rest);
    dialect(&UNPACKING.name_tables(&sql))
}

impl Sqlite {
    pub async fn open(path: &Path) -> Result<Self, OpenError> {
        let place = format!("the SQLite file {}", path.display());
        let cannot_open = |error: &dyn std::error::Error| {
            OpenError(format!(
                "cannot open {place}: {error}; give --database a path that can be written"
            ))
        };
        if path.file_name().is_none_or(|name| name == ":memory:") {
            return Err(OpenError(
                "the database URL must name a file, as in sqlite://.retinue/retinue.db".to_owned(),
            ));
        }
        let had_data = path.metadata().is_ok_and(|file| file.len() > 0);
        let lock = sqlite_files::prepare(path).map_err(|error| cannot_open(&error))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => OpenError(format!(
                "another Retinue process is using {place}; call that one with --server URL, or \
                 give --database another file"
            )),
            TryLockError::Error(error) => cannot_open(&error),
        })?;

        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            // On macOS a plain fsync leaves the data in the drive's cache.
            .pragma("fullfsync", "on")
            .pragma("temp_store", "memory")
            .pragma("secure_delete", "on")
            .disable_statement_logging();
        let mut writer = options
            .connect()
            .await
            .map_err(|error| cannot_open(&error))?;
        migrator(MIGRATIONS)
            .run_direct(None, &mut writer, false)
            .await
            .map_err(|error| migration_failed(&place, &error))?;
        scrub_if_unmarked(&mut writer, had_data).await;
        let reads = SqlitePoolOptions::new()
            .max_connections(4)
            .test_before_acquire(false)
            .connect_lazy_with(options);
        Ok(Self {
            writer: Mutex::new(writer),
            reads,
            _lock: lock,
        })
    }

    pub(super) async fn write(&self, tables: Tables, params: &[Param<'_>]) -> Result<(), Error> {
        let script = match tables {
            Tables::RunsAndTasks => &WRITE_RUNS_AND_TASKS,
            Tables::All => &WRITE_ALL_TABLES,
        };
        self.run_script(SqlStr::clone(script), params).await
    }

    /// Runs a script that begins and commits a transaction. It must not be cancelled: that would
    /// leave it open.
    pub(super) async fn run_script(
        &self,
        script: SqlStr,
        params: &[Param<'_>],
    ) -> Result<(), Error> {
        let mut writer = self.writer.lock().await;
        let outcome = query::<_, ()>(script, params).fetch_all(&mut *writer).await;
        if outcome.is_err() {
            // Some failures have already rolled back, and then this fails too.
            writer.execute("ROLLBACK").await.ok();
        }
        Ok(outcome.map(drop)?)
    }
}
