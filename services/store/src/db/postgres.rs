//! PostgreSQL.

use std::{sync::LazyLock, time::Duration};

use retinue_model::RunId;
use sqlx::{
    ConnectOptions, Connection, Executor, PgConnection, PgPool, SqlStr,
    migrate::Migrate,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tokio::{sync::Mutex, time::timeout};

use super::{
    Error, OpenError, Param,
    columns::{Kind, Unpacking},
    fill, migration_failed, migrator, query,
};
use crate::Mode;

const MIGRATIONS: [(&str, &str); 2] = [
    (
        "schema",
        include_str!("../../migrations/postgres/0001_schema.sql"),
    ),
    (
        "owners",
        include_str!("../../migrations/postgres/0002_owners.sql"),
    ),
];

const UNPACKING: Unpacking = Unpacking {
    rows: |parameter| format!("jsonb_array_elements(${parameter}::jsonb)"),
    item: |kind, index| match kind {
        Kind::Text => format!("value->>{index}"),
        Kind::Integer => format!("(value->>{index})::bigint"),
        Kind::Boolean => format!("(value->{index})::boolean"),
        Kind::Blob => format!(
            "substr($7, (value->{index})::int, (value->{})::int)",
            index + 1
        ),
    },
};

static WRITE_RUNS_AND_TASKS: LazyLock<SqlStr> = LazyLock::new(|| write_statement(""));
static WRITE_ALL_TABLES: LazyLock<SqlStr> =
    LazyLock::new(|| write_statement(include_str!("../../sql/write_postgres_rest.sql")));

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);

/// Every query here is a lookup by index. Plans are made once, possibly while the tables are still
/// empty, so the planner is kept from choosing anything that is only good for small ones. A standby
/// is refused, so that no connection made during a failover stays on it.
const SESSION_SETTINGS: &str = "
    DO $$ BEGIN IF current_setting('transaction_read_only')::boolean
        THEN RAISE 'it is read-only'; END IF; END $$;
    SET plan_cache_mode = force_generic_plan; SET jit = off;
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off;
        SET enable_mergejoin = off;
    SET idle_in_transaction_session_timeout = '30s';
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off'";

pub(crate) struct Postgres {
    options: PgConnectOptions,
    /// Batches keep a connection of their own, because a pool checks each one that is returned to
    /// it.
    writer: Mutex<Option<PgConnection>>,
    pub(super) reads: PgPool,
    /// For renewals and other small writes, which must not wait behind batches or reads.
    pub(super) changes: PgPool,
}

pub(super) fn dialect(sql: &str) -> SqlStr {
    let claims = "(SELECT (r->>0) COLLATE \"C\" AS run_id, (r->1)::bigint AS number, \
            (r->2)::bigint AS epoch \
        FROM jsonb_array_elements($1::jsonb) r)";
    fill(
        sql,
        &[
            (
                "{now}",
                "(SELECT (date_part('epoch', statement_timestamp()) * 1000)::bigint)",
            ),
            (
                "{in_list}",
                "= ANY (ARRAY(SELECT jsonb_array_elements_text($1::jsonb)))",
            ),
            (
                "{in_runs}",
                "= ANY (ARRAY(SELECT jsonb_array_elements_text($4::jsonb)))",
            ),
            (
                "{rows}",
                "(SELECT r AS value FROM jsonb_array_elements($1::jsonb) r)",
            ),
            ("{claims}", claims),
            ("{skip_locked}", "FOR UPDATE SKIP LOCKED"),
        ],
    )
}

fn write_statement(rest: &str) -> SqlStr {
    let sql = include_str!("../../sql/write_postgres.sql").replace("{rest}", rest);
    dialect(&UNPACKING.name_tables(&sql))
}

impl Postgres {
    pub async fn open(url: &str, mode: Mode) -> Result<Self, OpenError> {
        let options: PgConnectOptions = url.parse().map_err(|_| {
            OpenError(
                "the database URL is not valid; write postgres://USER:PASSWORD@HOST:PORT/NAME"
                    .to_owned(),
            )
        })?;
        let options = options
            .application_name("retinue")
            .disable_statement_logging();
        let place = format!(
            "PostgreSQL at {}:{}",
            options.get_host(),
            options.get_port()
        );
        let mut writer = connect(&options).await.map_err(|error| {
            OpenError(format!(
                "cannot connect to {place}: {error}; check that it is running, and \
                the --database URL"
            ))
        })?;
        if mode != Mode::Serving {
            // Under the migrator's lock, so that a new database is never seen half set up. Closing
            // releases it.
            writer
                .lock()
                .await
                .map_err(|error| migration_failed(&place, &error))?;
            refuse_older_schema(&mut writer, &place).await?;
            writer
                .unlock()
                .await
                .map_err(|error| migration_failed(&place, &error))?;
        }
        // The migrator takes an advisory lock, so replicas that start together apply each script
        // once.
        migrator(&MIGRATIONS)
            .run_direct(None, &mut writer, false)
            .await
            .map_err(|error| migration_failed(&place, &error))?;
        let pool = |size| {
            PgPoolOptions::new()
                .max_connections(size)
                .acquire_timeout(CONNECT_TIMEOUT)
                .test_before_acquire(false)
                .after_connect(|connection, _| {
                    Box::pin(async { connection.execute(SESSION_SETTINGS).await.map(drop) })
                })
                .connect_lazy_with(options.clone())
        };
        Ok(Self {
            reads: pool(8),
            changes: pool(3),
            writer: Mutex::new(Some(writer)),
            options,
        })
    }

    pub(super) async fn write_runs_and_tasks(
        &self,
        params: &[Param<'_>],
    ) -> Result<Vec<RunId>, Error> {
        self.write(WRITE_RUNS_AND_TASKS.clone(), params).await
    }

    pub(super) async fn write_all_tables(&self, params: &[Param<'_>]) -> Result<Vec<RunId>, Error> {
        self.write(WRITE_ALL_TABLES.clone(), params).await
    }

    async fn write(&self, statement: SqlStr, params: &[Param<'_>]) -> Result<Vec<RunId>, Error> {
        let mut slot = self.writer.lock().await;
        let mut connection = match slot.take() {
            Some(connection) => connection,
            None => connect(&self.options).await?,
        };
        let written = query::<_, (String,)>(statement, params).fetch_all(&mut connection);
        let outcome = timeout(WRITE_TIMEOUT, written)
            .await
            .map_err(|_| Error::Silent)?
            .map_err(Error::from);
        if outcome.as_ref().err().is_none_or(Error::is_refusal) {
            *slot = Some(connection);
        }
        Ok(outcome?
            .into_iter()
            .map(|(run_id,)| RunId::new(run_id))
            .collect())
    }

    pub(super) async fn run_together(
        &self,
        statements: &[String],
        params: &[Param<'_>],
    ) -> Result<(), Error> {
        let mut transaction = self.reads.begin().await?;
        for statement in statements {
            query::<_, ()>(dialect(statement), params)
                .fetch_all(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }
}

async fn connect(options: &PgConnectOptions) -> Result<PgConnection, Error> {
    let mut connection = timeout(CONNECT_TIMEOUT, PgConnection::connect_with(options))
        .await
        .map_err(|_| Error::Silent)??;
    connection.execute(SESSION_SETTINGS).await?;
    Ok(connection)
}

/// Migrating would shut out the servers that still use the database, and only their operator can
/// replace them.
async fn refuse_older_schema(connection: &mut PgConnection, place: &str) -> Result<(), OpenError> {
    let cannot_read = |error: sqlx::Error| {
        OpenError(format!(
            "cannot read the schema's version in {place}: {error}"
        ))
    };
    let has_schema =
        sqlx::query_scalar::<_, bool>("SELECT to_regclass('_sqlx_migrations') IS NOT NULL");
    if !has_schema
        .fetch_one(&mut *connection)
        .await
        .map_err(cannot_read)?
    {
        return Ok(());
    }
    let is_older = sqlx::query_scalar::<_, bool>(
        "SELECT coalesce(max(version) < $1, false) FROM _sqlx_migrations",
    );
    if is_older
        .bind(MIGRATIONS.len() as i64)
        .fetch_one(connection)
        .await
        .map_err(cannot_read)?
    {
        return Err(OpenError(format!(
            "{place} has the data of an older Retinue; upgrade its servers first, or give \
             --server URL"
        )));
    }
    Ok(())
}
