//! The settings that Retinue's statements run under, and how they are kept from other clients.

use sqlx::{AssertSqlSafe, PgConnection, Row, SqlSafeStr, SqlStr};

use super::Schema;

/// Every query here is a lookup by index. Plans are made once, possibly while the tables are still
/// empty, so the planner is kept from choosing anything that is only good for small ones. The
/// timeout ends what a connection that was given up has left running.
const SETTINGS: [&str; 7] = [
    "plan_cache_mode = force_generic_plan",
    "jit = off",
    "enable_seqscan = off",
    "enable_bitmapscan = off",
    "enable_hashjoin = off",
    "enable_mergejoin = off",
    "statement_timeout = '60s'",
];

/// Stores add to the same rows, which a stricter level refuses.
const ISOLATION: &str = "ISOLATION LEVEL READ COMMITTED";

/// So that no connection made during a failover stays on a standby.
const REFUSE_STANDBY: &str = "
    DO $$ BEGIN
        IF current_setting('transaction_read_only')::boolean THEN RAISE 'it is read-only'; END IF;
    END $$;";

/// What a client sets as it logs in has the source `client`, but only if the server itself took
/// that login. A pooler sets those values afterwards.
const SURVEY: &str = "
    SELECT count(*) FILTER (WHERE source = 'client'
               AND name IN ('application_name', 'DateStyle', 'TimeZone')) = 3 AS is_direct,
           count(*) FILTER (WHERE name = 'default_toast_compression'
               AND 'lz4' = ANY (enumvals)) = 1 AS has_lz4
    FROM pg_settings";

/// How connections to one server are used.
pub(super) struct Session {
    pub route: Route,
    /// Sent once on each new connection.
    pub set_up: SqlStr,
    /// Begins each transaction.
    pub begin: SqlStr,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    /// A connection is a session of the server's, which keeps settings and prepared statements.
    Direct,
    /// Any transaction may get another session, which other clients use too. So each statement has
    /// a transaction of its own with its settings, and leaves nothing behind. No client can tell
    /// whether a pooler shares sessions, so every pooler is taken to.
    Pooled,
}

impl Session {
    pub async fn survey(
        connection: &mut PgConnection,
        schema: Option<&Schema>,
    ) -> sqlx::Result<Self> {
        sqlx::raw_sql(REFUSE_STANDBY)
            .execute(&mut *connection)
            .await?;
        let found = sqlx::raw_sql(SURVEY).fetch_all(connection).await?;
        let found = found.first().ok_or(sqlx::Error::RowNotFound)?;
        let mut settings = SETTINGS.map(str::to_owned).to_vec();
        settings.extend(schema.map(Schema::setting));
        if found.try_get("has_lz4")? {
            // The default takes several times the CPU, on the one connection that writes.
            settings.push("default_toast_compression = lz4".to_owned());
        }
        let route = if found.try_get("is_direct")? {
            Route::Direct
        } else {
            Route::Pooled
        };
        let settings = route.statements(&settings);
        Ok(match route {
            Route::Direct => Self {
                route,
                set_up: sql(format!(
                    "{REFUSE_STANDBY}
                     SET SESSION CHARACTERISTICS AS TRANSACTION {ISOLATION}; {settings}"
                )),
                begin: sql("BEGIN".to_owned()),
            },
            Route::Pooled => Self {
                route,
                set_up: sql(REFUSE_STANDBY.to_owned()),
                begin: sql(format!("BEGIN {ISOLATION}; {settings}")),
            },
        })
    }
}

impl Route {
    fn statements(self, settings: &[String]) -> String {
        let is_local = self == Self::Pooled;
        let set = if is_local { "SET LOCAL" } else { "SET" };
        // Behind a pooler every commit is a transaction, whose locks a frozen store would keep.
        let idle_seconds = if is_local { 8 } else { 30 };
        let mut statements = String::new();
        for setting in settings {
            statements += &format!("{set} {setting}; ");
        }
        format!(
            "{statements} {set} idle_in_transaction_session_timeout = '{idle_seconds}s';
             SELECT set_config('synchronous_commit', 'on', {is_local})
             WHERE current_setting('synchronous_commit') = 'off'"
        )
    }
}

/// For text that is made in this crate, with no value from outside but a [`Schema`].
pub(super) fn sql(text: String) -> SqlStr {
    AssertSqlSafe(text).into_sql_str()
}
