//! PostgreSQL.

mod address;
mod hints;
mod pool;
mod schema;
mod session;

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use address::Address;
use pool::{Connector, Pool, is_crowded};
use retinue_model::RunId;
pub use schema::Schema;
use session::Session;
use sqlx::{Connection, PgConnection, SqlStr};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Error, Lane, OpenError, Param, Row,
    batch::{BLOBS, Tables},
    columns::{Kind, Unpacking},
    fill, usage,
};
use crate::Mode;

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

/// The rows of usage that this process adds to.
static SHARD: LazyLock<i64> = LazyLock::new(|| fastrand::i64(0..usage::SHARDS));

static WRITE_RUNS_AND_TASKS: LazyLock<SqlStr> = LazyLock::new(|| write_statement(""));
static WRITE_ALL_TABLES: LazyLock<SqlStr> =
    LazyLock::new(|| write_statement(include_str!("../../sql/write_postgres_rest.sql")));

const SHARED_CONNECTIONS: usize = 8;

/// Missing this ends the process, so it allows for a node on which everything starts at once.
const FIRST_CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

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

pub(crate) struct Postgres {
    connector: Arc<Connector>,
    schema: Option<Schema>,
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
            ("{for_update}", "FOR UPDATE"),
            ("{skip_locked}", "FOR UPDATE SKIP LOCKED"),
        ],
    )
}

fn write_statement(rest: &str) -> SqlStr {
    let won = "{spending} given WHERE (run_id IN (SELECT id FROM won)) IS TRUE";
    let [by_caller, by_tenant] = usage::booking(won, *SHARD);
    let sql = include_str!("../../sql/write_postgres.sql")
        .replace("{usage}", &by_caller)
        .replace("{tenant_usage}", &by_tenant)
        .replace("{rest}", rest);
    dialect(&UNPACKING.name_tables(&sql))
}

impl Postgres {
    pub async fn open(url: &str, schema: Option<&Schema>, mode: Mode) -> Result<Self, OpenError> {
        let address = Address::parse(url)?;
        let place = address.place();
        // A pooler's session must not be left with this connection's prepared statements.
        let options = address.options.clone().statement_cache_capacity(0);
        let connecting = async {
            let mut connection = PgConnection::connect_with(&options).await?;
            let session = Session::survey(&mut connection, schema).await?;
            Ok((connection, session))
        };
        let limit = address.connect_timeout.unwrap_or(FIRST_CONNECT_TIMEOUT);
        let (mut connection, session) = timeout(limit, connecting)
            .await
            .unwrap_or(Err(Error::Silent))
            .map_err(|error| cannot_connect(&place, &error))?;
        schema::bring_up_to_date(&mut connection, schema, mode, &place).await?;
        connection.close().await.ok();
        let connector = Arc::new(Connector::new(address, session));
        Ok(Self {
            writer: Pool::new(connector.clone(), 1),
            leases: Pool::new(connector.clone(), 1),
            shared: Pool::new(connector.clone(), SHARED_CONNECTIONS),
            connector,
            schema: schema.cloned(),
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

fn cannot_connect(place: &str, error: &Error) -> OpenError {
    let remedy = match error {
        Error::Sql(sqlx::Error::Tls(_)) => {
            "set up TLS there, or allow plain text with ?sslmode=disable in the --database URL"
        }
        _ => "check that it is running, and the --database URL",
    };
    OpenError(format!("cannot connect to {place}: {error}; {remedy}"))
}
