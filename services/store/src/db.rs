//! The thin layer over either database: how to run SQL, and nothing of what it means.
//!
//! Queries are written once. They name states as `{runnable}`, `{claimed}`, `{paused}` and
//! `{done}`, and use a placeholder where the dialects differ:
//!
//! - `{now}` is the database's clock in milliseconds.
//! - `{in_list}` tests membership of the JSON array `$1`, and `{in_runs}` that of `$4`.
//! - `{rows}` is the items of `$1`, in a column `value`.
//! - `{claims}` is `$1` as rows of `run_id, number, epoch`.
//! - `{feed}` is the table that new changes of runs go to.
//! - `{for_update}` locks rows.
//! - `{skip_locked}` takes only the rows that are not locked.

mod agents;
mod approvals;
mod batch;
mod columns;
mod deliveries;
mod erasure;
mod feed;
mod files;
mod forks;
mod ledgers;
mod limits;
mod log;
mod memories;
mod migrations;
mod postgres;
mod queue;
mod rows;
mod run_lists;
mod runs;
mod scrub;
mod sqlite;
mod sqlite_files;
mod upgrade;
mod usage;
mod users;
mod workspaces;

use std::sync::LazyLock;

pub(crate) use files::Holder;
pub(crate) use forks::Source;
use futures::{Stream, TryStreamExt};
pub use postgres::Schema;
use retinue_proto::{api::RunState, mesh::Stage};
pub(crate) use run_lists::Turns;
pub(crate) use runs::{RunKey, SessionKey};
use sqlx::{
    AssertSqlSafe, Encode, FromRow, SqlSafeStr, SqlStr, Type, postgres::PgRow, query::QueryAs,
    sqlite::SqliteRow,
};
pub(crate) use usage::{PageStart, Person, Spender};
pub(crate) use users::UserKey;
pub(crate) use workspaces::Paths;

use crate::{Mode, engine::StorageError as Error, metrics};

/// States go into the SQL as literals, since a partial index is not used for a bound value.
static STATES: LazyLock<[(&str, String); 4]> = LazyLock::new(|| {
    let states = [
        ("{runnable}", Stage::Runnable as i32),
        ("{claimed}", Stage::Claimed as i32),
        ("{paused}", RunState::Paused as i32),
        ("{done}", RunState::Done as i32),
    ];
    states.map(|(name, number)| (name, number.to_string()))
});

pub(crate) enum Database {
    Postgres(Box<postgres::Postgres>),
    Sqlite(sqlite::Sqlite),
}

/// Where the data is kept.
#[derive(Clone, Copy)]
pub struct Location<'a> {
    /// `sqlite://PATH`, or a PostgreSQL URL.
    pub url: &'a str,
    /// `None` is the first schema of the user's search path.
    pub schema: Option<&'a Schema>,
}

/// Why a database cannot be used, in one line that holds no password.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct OpenError(String);

#[derive(Clone, Copy)]
enum Param<'a> {
    Text(&'a str),
    Int(i64),
    Bytes(&'a [u8]),
}

impl Param<'_> {
    fn bytes(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Int(_) => size_of::<i64>(),
            Self::Bytes(bytes) => bytes.len(),
        }
    }
}

/// Which of PostgreSQL's connections a query takes. However many callers read, they hold up neither
/// commits nor renewals.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lane {
    /// The engine's writer has one to itself.
    Writer,
    /// So do renewals, with the queries that judge whether they were made.
    Leases,
    Shared,
}

struct Rows<T> {
    rows: Vec<T>,
    /// Whether the query may have had more.
    is_cut_short: bool,
}

trait Row: for<'r> FromRow<'r, PgRow> + for<'r> FromRow<'r, SqliteRow> + Send + Unpin {}

impl<T: for<'r> FromRow<'r, PgRow> + for<'r> FromRow<'r, SqliteRow> + Send + Unpin> Row for T {}

impl Database {
    /// Connects and migrates.
    pub async fn open(location: Location<'_>, mode: Mode) -> Result<Self, OpenError> {
        let db = Self::connect(location, mode).await?;
        db.upgrade().await.map_err(|error| {
            OpenError(format!(
                "cannot upgrade the stored data: {error}; start again to go on"
            ))
        })?;
        Ok(db)
    }

    async fn connect(
        Location { url, schema }: Location<'_>,
        mode: Mode,
    ) -> Result<Self, OpenError> {
        if let Some(path) = url.strip_prefix("sqlite://") {
            if schema.is_some() {
                return Err(OpenError(
                    "SQLite has no schemas; leave --database-schema out".to_owned(),
                ));
            }
            sqlite::Sqlite::open(path.as_ref()).await.map(Self::Sqlite)
        } else if url.starts_with("postgres://") || url.starts_with("postgresql://") {
            postgres::Postgres::open(url, schema, mode)
                .await
                .map(|postgres| Self::Postgres(Box::new(postgres)))
        } else {
            Err(OpenError(
                "the database URL must be sqlite://PATH or postgres://USER@HOST/NAME".to_owned(),
            ))
        }
    }

    /// Reads rows for as long as `more` asks for the next.
    async fn read_while<T: Row>(
        &self,
        lane: Lane,
        sql: &str,
        params: &[Param<'_>],
        more: impl FnMut(&T) -> bool,
    ) -> Result<Vec<T>, Error> {
        let rows = match self {
            Self::Postgres(db) => db.read(lane, sql, params, more).await?,
            Self::Sqlite(db) => {
                take_rows(query(sqlite::dialect(sql), params).fetch(&db.reads), more)
                    .await?
                    .rows
            }
        };
        metrics::count_statement(rows.len() as u64);
        Ok(rows)
    }

    async fn read_on<T: Row>(
        &self,
        lane: Lane,
        sql: &str,
        params: &[Param<'_>],
    ) -> Result<Vec<T>, Error> {
        self.read_while(lane, sql, params, |_| true).await
    }

    async fn read<T: Row>(&self, sql: &str, params: &[Param<'_>]) -> Result<Vec<T>, Error> {
        self.read_on(Lane::Shared, sql, params).await
    }

    /// For a query that gives one number, or no row for 0.
    async fn read_number(&self, sql: &str, params: &[Param<'_>]) -> Result<i64, Error> {
        Ok(self
            .read(sql, params)
            .await?
            .pop()
            .map_or(0, |(number,)| number))
    }

    /// Runs one statement that changes rows outside any batch.
    async fn change<T: Row>(&self, sql: &str, params: &[Param<'_>]) -> Result<Vec<T>, Error> {
        self.change_on(Lane::Shared, sql, params).await
    }

    async fn change_on<T: Row>(
        &self,
        lane: Lane,
        sql: &str,
        params: &[Param<'_>],
    ) -> Result<Vec<T>, Error> {
        metrics::count_statement(0);
        match self {
            Self::Postgres(db) => db.change(lane, sql, params).await,
            Self::Sqlite(db) => Ok(query(sqlite::dialect(sql), params)
                .fetch_all(&mut *db.writer.lock().await)
                .await?),
        }
    }

    /// Runs statements with the same parameters in one transaction. The future must not be dropped
    /// half-way.
    async fn change_together(
        &self,
        statements: &[String],
        params: &[Param<'_>],
    ) -> Result<(), Error> {
        match self {
            Self::Postgres(db) => db.run_together(statements, params).await,
            Self::Sqlite(db) => {
                let script = format!("BEGIN IMMEDIATE; {}; COMMIT;", statements.join("; "));
                db.run_script(sqlite::dialect(&script), params).await
            }
        }
    }
}

fn query<'q, DB, T>(sql: SqlStr, params: &[Param<'q>]) -> QueryAs<'q, DB, T, DB::Arguments>
where
    DB: sqlx::Database,
    T: for<'r> FromRow<'r, DB::Row>,
    &'q str: Encode<'q, DB> + Type<DB>,
    &'q [u8]: Encode<'q, DB> + Type<DB>,
    i64: Encode<'q, DB> + Type<DB>,
{
    params
        .iter()
        .fold(sqlx::query_as(sql), |query, param| match *param {
            Param::Text(text) => query.bind(text),
            Param::Int(number) => query.bind(number),
            Param::Bytes(bytes) => query.bind(bytes),
        })
}

async fn take_rows<T>(
    mut stream: impl Stream<Item = sqlx::Result<T>> + Unpin,
    mut more: impl FnMut(&T) -> bool,
) -> Result<Rows<T>, Error> {
    let mut rows = Vec::new();
    while let Some(row) = stream.try_next().await? {
        let is_cut_short = !more(&row);
        rows.push(row);
        if is_cut_short {
            return Ok(Rows { rows, is_cut_short });
        }
    }
    Ok(Rows {
        rows,
        is_cut_short: false,
    })
}

/// Fills in placeholders. Only SQL that is written in this crate comes here; values are always
/// bound.
fn fill(sql: &str, placeholders: &[(&str, &str)]) -> SqlStr {
    let states = STATES.iter().map(|(name, number)| (*name, number.as_str()));
    let mut sql = sql.to_owned();
    for (name, text) in placeholders.iter().copied().chain(states) {
        if sql.contains(name) {
            sql = sql.replace(name, text);
        }
    }
    AssertSqlSafe(sql).into_sql_str()
}
