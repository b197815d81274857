//! PostgreSQL.

mod pool;

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::{StreamExt, stream::BoxStream};
use pool::{Connector, Pool, is_crowded, within};
use retinue_model::RunId;
use sqlx::{
    ConnectOptions, Connection, Executor, PgConnection, SqlStr,
    migrate::Migrate,
    postgres::{PgConnectOptions, PgListener, PgPoolOptions},
};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Error, Lane, OpenError, Param, Row,
    batch::{BLOBS, Tables},
    columns::{Kind, Unpacking},
    fill,
    migrations::{Script, migration_failed, migrator, scripts},
    usage,
};
use crate::Mode;

const MIGRATIONS: &[Script] = scripts!(
    "postgres": "0001_schema", "0002_owners", "0003_limits", "0004_users", "0005_files",
    "0006_filters", "0007_usage", "0008_feed", "0009_deliveries", "0010_waits",
);

pub(super) const UNPACKING: Unpacking = Unpacking {
    rows: |parameter| format!("jsonb_array_elements(${parameter}::jsonb)"),
    item: |kind, index| match kind {
        Kind::Text => format!("value->>{index}"),
        Kind::Integer => format!("(value->>{index})::bigint"),
        Kind::Boolean => format!("(value->>{index})::boolean"),
        Kind::Blob => format!(
            "substr(${BLOBS}, (value->{index})::int, (value->{})::int)",
            index + 1
        ),
    },
};

static WRITE_RUNS_AND_TASKS: LazyLock<SqlStr> = LazyLock::new(|| write_statement(""));
static WRITE_ALL_TABLES: LazyLock<SqlStr> =
    LazyLock::new(|| write_statement(include_str!("../../sql/write_postgres_rest.sql")));

const SHARED_CONNECTIONS: usize = 8;

/// The deadline of a query. A batch gets another second for each megabyte.
const QUERY_LIMIT: Duration = Duration::from_secs(10);
/// The deadline of a query about leases, which is the first to find a server gone silent.
const LEASE_QUERY_LIMIT: Duration = Duration::from_secs(5);
/// The deadline of a change outside a batch, which may delete a whole session.
const CHANGE_LIMIT: Duration = Duration::from_secs(60);

/// How long a query that was refused a connection goes on asking, and how often. The server takes
/// a moment to notice one that has been closed.
const WAIT_FOR_ROOM: Duration = Duration::from_secs(1);
const ASK_FOR_ROOM_EVERY: Duration = Duration::from_millis(50);

/// How long the connection that listens may hear nothing before it asks whether anybody is there.
const HEARTBEAT: Duration = Duration::from_secs(5);

pub(crate) struct Postgres {
    connector: Arc<Connector>,
    writer: Pool,
    leases: Pool,
    shared: Pool,
    /// Set while probes fail. Other queries then fail at once, so that their callers can go to
    /// another store.
    is_down: AtomicBool,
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
            ("{feed}", "new_run_changes"),
            ("{skip_locked}", "FOR UPDATE SKIP LOCKED"),
        ],
    )
}

fn write_statement(rest: &str) -> SqlStr {
    let won = "{spending} given WHERE (run_id IN (SELECT id FROM won)) IS TRUE";
    let [by_caller, by_tenant] = usage::booking(won, fastrand::i64(0..usage::SHARDS));
    let sql = include_str!("../../sql/write_postgres.sql")
        .replace("{usage}", &by_caller)
        .replace("{tenant_usage}", &by_tenant)
        .replace("{rest}", rest);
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
        let connector = Arc::new(Connector::new(options));
        let mut connection = connector.connect().await.map_err(|error| {
            OpenError(format!(
                "cannot connect to {place}: {error}; check that it is running, and \
                the --database URL"
            ))
        })?;
        // Building an index of a large table takes as long as it takes.
        connection
            .execute("SET statement_timeout = 0")
            .await
            .map_err(|error| migration_failed(&place, &error.into()))?;
        if mode != Mode::Serving {
            // Under the migrator's lock, so that a new database is never seen half set up. Closing
            // releases it.
            connection
                .lock()
                .await
                .map_err(|error| migration_failed(&place, &error))?;
            refuse_older_schema(&mut connection, &place).await?;
            connection
                .unlock()
                .await
                .map_err(|error| migration_failed(&place, &error))?;
        }
        // The migrator takes an advisory lock, so replicas that start together apply each script
        // once.
        migrator(MIGRATIONS)
            .run_direct(None, &mut connection, false)
            .await
            .map_err(|error| migration_failed(&place, &error))?;
        connection.close().await.ok();
        Ok(Self {
            writer: Pool::new(connector.clone(), 1),
            leases: Pool::new(connector.clone(), 1),
            shared: Pool::new(connector.clone(), SHARED_CONNECTIONS),
            connector,
            is_down: AtomicBool::new(false),
        })
    }

    pub(super) async fn read<T: Row>(
        &self,
        lane: Lane,
        sql: &str,
        params: &[Param<'_>],
        more: impl FnMut(&T) -> bool,
    ) -> Result<Vec<T>, Error> {
        self.fetch(lane, QUERY_LIMIT, dialect(sql), params, more)
            .await
    }

    pub(super) async fn change<T: Row>(
        &self,
        lane: Lane,
        sql: &str,
        params: &[Param<'_>],
    ) -> Result<Vec<T>, Error> {
        self.fetch(lane, CHANGE_LIMIT, dialect(sql), params, |_| true)
            .await
    }

    pub(super) async fn write(
        &self,
        tables: Tables,
        params: &[Param<'_>],
    ) -> Result<Vec<RunId>, Error> {
        let statement = match tables {
            Tables::RunsAndTasks => WRITE_RUNS_AND_TASKS.clone(),
            Tables::All => WRITE_ALL_TABLES.clone(),
        };
        let megabytes = params.iter().map(Param::bytes).sum::<usize>() >> 20;
        let limit = QUERY_LIMIT + Duration::from_secs(megabytes as u64);
        let overtaken: Vec<(String,)> = self
            .fetch(Lane::Writer, limit, statement, params, |_| true)
            .await?;
        Ok(overtaken
            .into_iter()
            .map(|(run_id,)| RunId::new(run_id))
            .collect())
    }

    pub(super) async fn run_together(
        &self,
        statements: &[String],
        params: &[Param<'_>],
    ) -> Result<(), Error> {
        let began = Instant::now();
        loop {
            let statements = statements.iter().map(|statement| dialect(statement));
            let pool = self.pool(Lane::Shared)?;
            match pool
                .transact(CHANGE_LIMIT, statements.collect(), params)
                .await
            {
                Err(error) if self.make_room(&error, began).await => {}
                outcome => return outcome,
            }
        }
    }

    /// A real write, which fails if the database is read-only, waits for a standby that is gone, or
    /// has the queue locked.
    pub(super) async fn probe(&self) -> Result<(), Error> {
        let sql = "
            WITH renewed AS (UPDATE tasks SET deadline = deadline WHERE false)
            UPDATE heartbeat SET beats = beats + 1 WHERE id = 1";
        let mut outcome = self.change::<()>(Lane::Leases, sql, &[]).await;
        if outcome.is_err() {
            // The fault may have been only that connection's.
            outcome = self.change(Lane::Leases, sql, &[]).await;
        }
        self.is_down.store(outcome.is_err(), Ordering::Relaxed);
        outcome.map(drop)
    }

    /// The notifications on a channel, until its connection breaks or goes silent.
    pub(super) async fn listen(&self, channel: &str) -> Result<BoxStream<'static, String>, Error> {
        let generation = self.connector.generation();
        let options = self.connector.options.clone();
        let connecting = async {
            let pool = PgPoolOptions::new()
                .max_connections(1)
                .connect_lazy_with(options);
            let mut listener = PgListener::connect_with(&pool).await?;
            listener.listen(channel).await?;
            Ok(listener)
        };
        let listener = match within(QUERY_LIMIT, &generation, connecting).await {
            Ok(listener) => listener,
            Err(error) => {
                // For the caller's next try.
                self.make_room(&error, Instant::now()).await;
                return Err(error);
            }
        };
        let payloads = futures::stream::unfold(listener, async |mut listener| {
            Some((next_payload(&mut listener).await?, listener))
        });
        Ok(payloads.take_until(generation.cancelled_owned()).boxed())
    }

    async fn fetch<T: Row>(
        &self,
        lane: Lane,
        limit: Duration,
        sql: SqlStr,
        params: &[Param<'_>],
        mut more: impl FnMut(&T) -> bool,
    ) -> Result<Vec<T>, Error> {
        let limit = if lane == Lane::Leases {
            LEASE_QUERY_LIMIT
        } else {
            limit
        };
        let generation = self.connector.generation();
        let began = Instant::now();
        let outcome = loop {
            match self
                .pool(lane)?
                .fetch(limit, sql.clone(), params, &mut more)
                .await
            {
                Err(error) if self.make_room(&error, began).await => {}
                outcome => break outcome,
            }
        };
        if lane == Lane::Leases
            && matches!(outcome, Err(Error::Silent))
            && !generation.is_cancelled()
        {
            tracing::warn!("the database has gone silent; connecting to it anew");
            self.connector.give_up_all_connections();
        }
        outcome
    }

    /// The shared connections give way to those that have a job of their own. Returns whether to
    /// try again, which is safe since a query that got no connection was never sent.
    async fn make_room(&self, error: &Error, began: Instant) -> bool {
        if !is_crowded(error) || began.elapsed() > WAIT_FOR_ROOM {
            return false;
        }
        self.shared.shrink().await;
        sleep(ASK_FOR_ROOM_EVERY).await;
        true
    }

    fn pool(&self, lane: Lane) -> Result<&Pool, Error> {
        match lane {
            Lane::Leases => Ok(&self.leases),
            _ if self.is_down.load(Ordering::Relaxed) => Err(Error::Down),
            Lane::Writer => Ok(&self.writer),
            Lane::Shared => Ok(&self.shared),
        }
    }
}

async fn next_payload(listener: &mut PgListener) -> Option<String> {
    loop {
        if let Ok(received) = timeout(HEARTBEAT, listener.try_recv()).await {
            return Some(received.ok()??.payload().to_owned());
        }
        timeout(QUERY_LIMIT, listener.execute(""))
            .await
            .ok()?
            .ok()?;
    }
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
