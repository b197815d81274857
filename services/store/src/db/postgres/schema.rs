//! The schema that holds Retinue's tables, and bringing those up to date.

use std::str::FromStr;

use sqlx::{Connection, Executor, PgConnection, migrate::MigrateError};

use super::session::sql;
use crate::{
    Mode,
    db::{
        OpenError,
        migrations::{Script, migration_failed, migrator, scripts, written_by_newer},
    },
};

const MIGRATIONS: &[Script] = scripts!(
    "postgres":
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
    "0011_hints",
);

/// Replicas that start together take turns under this advisory lock. It spells `retinue`.
const LOCK: i64 = 0x0072_6574_696e_7565;

const INSUFFICIENT_PRIVILEGE: &str = "42501";

/// The name of a PostgreSQL schema, which is safe to write into SQL.
#[derive(Clone, Debug)]
pub struct Schema(String);

impl FromStr for Schema {
    type Err = &'static str;

    /// It is also part of a channel's name, which has at most 63 bytes.
    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let is_plain =
            |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"_-".contains(&byte);
        if (1..=50).contains(&name.len()) && name.bytes().all(is_plain) {
            Ok(Self(name.to_owned()))
        } else {
            Err("use 1 to 50 lower-case ASCII letters, digits, `_` and `-`")
        }
    }
}

impl Schema {
    /// Its name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(super) fn quoted(&self) -> String {
        format!("\"{}\"", self.0)
    }

    pub(super) fn setting(&self) -> String {
        format!("search_path = {}", self.quoted())
    }
}

/// All in one transaction, which is also what keeps a pooler on one session. Tables that are up to
/// date are only read, so the user then needs no right to change them.
pub(super) async fn bring_up_to_date(
    connection: &mut PgConnection,
    schema: Option<&Schema>,
    mode: Mode,
    place: &str,
) -> Result<(), OpenError> {
    let failed = |error: sqlx::Error| explain(place, error.into());
    // Building an index of a large table takes as long as it takes.
    let mut begin =
        "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = 0;".to_owned();
    if let Some(schema) = schema {
        begin += &format!("SET LOCAL {};", schema.setting());
    }
    begin += &format!("SELECT pg_advisory_xact_lock({LOCK})");
    let mut transaction = connection.begin_with(sql(begin)).await.map_err(failed)?;
    let version = version(&mut transaction).await.map_err(failed)?;
    if version > MIGRATIONS.len() {
        return Err(written_by_newer(place));
    }
    if version < MIGRATIONS.len() {
        // That would shut out the servers that still use it, which only their operator can replace.
        if version > 0 && mode != Mode::Serving {
            return Err(OpenError(format!(
                "{place} has the data of an older Retinue; upgrade its servers first, or give \
                 --server URL"
            )));
        }
        migrate(&mut transaction, schema)
            .await
            .map_err(|error| explain(place, error))?;
    }
    transaction.commit().await.map_err(failed)
}

/// How many scripts have been applied.
async fn version(connection: &mut PgConnection) -> sqlx::Result<usize> {
    let has_tables =
        sqlx::query_scalar::<_, bool>("SELECT to_regclass('_sqlx_migrations') IS NOT NULL");
    if !has_tables.fetch_one(&mut *connection).await? {
        return Ok(0);
    }
    let last =
        sqlx::query_scalar::<_, i64>("SELECT coalesce(max(version), 0) FROM _sqlx_migrations");
    Ok(last.fetch_one(connection).await? as usize)
}

async fn migrate(
    connection: &mut PgConnection,
    schema: Option<&Schema>,
) -> Result<(), MigrateError> {
    if let Some(schema) = schema {
        // `IF NOT EXISTS` would still need the right to create one.
        let exists = sqlx::query_scalar::<_, bool>("SELECT to_regnamespace($1) IS NOT NULL");
        if !exists
            .bind(schema.quoted())
            .fetch_one(&mut *connection)
            .await?
        {
            connection
                .execute(sql(format!("CREATE SCHEMA {}", schema.quoted())))
                .await?;
        }
    }
    let mut migrator = migrator(MIGRATIONS);
    migrator.set_locking(false);
    migrator.run_direct(None, connection, false).await
}

fn explain(place: &str, error: MigrateError) -> OpenError {
    if let MigrateError::Execute(sqlx::Error::Database(refusal))
    | MigrateError::ExecuteMigration(sqlx::Error::Database(refusal), _) = &error
        && refusal.code().as_deref() == Some(INSUFFICIENT_PRIVILEGE)
    {
        return OpenError(format!(
            "cannot set up the tables in {place}: {}; run `retinue migrate` as their owner, and \
             grant this user the use of them",
            refusal.message()
        ));
    }
    migration_failed(place, &error)
}
