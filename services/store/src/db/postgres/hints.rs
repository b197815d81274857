//! Passing text between stores: by `NOTIFY`, or through a table where a pooler is in the way.
//!
//! A `LISTEN` would stay with one of the pooler's sessions, and reach whoever has that next.

use std::time::Duration;

use futures::{StreamExt, stream, stream::BoxStream};
use sqlx::{
    Executor, PgConnection, Row,
    postgres::{PgListener, PgPoolOptions},
};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Postgres, QUERY_LIMIT,
    pool::within,
    session::{Route, sql},
};
use crate::db::{Error, Lane, Param::Text};

/// How long the connection that listens may hear nothing before it asks whether anybody is there.
const HEARTBEAT: Duration = Duration::from_secs(5);

const POLL_PERIOD: Duration = Duration::from_millis(25);

impl Postgres {
    pub(in crate::db) async fn notify(&self, payload: &str) -> Result<(), Error> {
        let channel = self.channel();
        let sent = match self.connector.session.route {
            Route::Direct => {
                let params = [Text(&channel), Text(payload)];
                self.read::<()>(Lane::Shared, "SELECT pg_notify($1, $2)", &params, |_| true)
                    .await
            }
            Route::Pooled => {
                // Each new row pushes an old one out.
                let sql = "
                    WITH added AS (INSERT INTO hints (payload) VALUES ($1) RETURNING id)
                    DELETE FROM hints WHERE id = ANY (ARRAY(
                        SELECT id FROM hints WHERE id < (SELECT id - 1000 FROM added) {skip_locked}))";
                self.change::<()>(Lane::Shared, sql, &[Text(payload)]).await
            }
        };
        sent.map(drop)
    }

    /// What stores send from now on, until the connection breaks or goes silent.
    pub(in crate::db) async fn listen(&self) -> Result<BoxStream<'static, String>, Error> {
        let generation = self.connector.generation();
        let connecting = async {
            match self.connector.session.route {
                Route::Direct => self.notifications().await,
                Route::Pooled => self.polled_rows().await,
            }
        };
        match within(QUERY_LIMIT, &generation, connecting).await {
            Ok(payloads) => Ok(payloads.take_until(generation.cancelled_owned()).boxed()),
            Err(error) => {
                // For the caller's next try.
                self.make_room(&error, Instant::now()).await;
                Err(error)
            }
        }
    }

    /// Channels belong to a database, which installations in other schemas may share.
    fn channel(&self) -> String {
        match &self.schema {
            Some(schema) => format!("retinue {}", schema.as_str()),
            None => "retinue".to_owned(),
        }
    }

    async fn notifications(&self) -> Result<BoxStream<'static, String>, Error> {
        let options = self.connector.address.options.clone();
        let pool = PgPoolOptions::new()
            .max_connections(1)
            .connect_lazy_with(options);
        let mut listener = PgListener::connect_with(&pool).await?;
        listener.listen(&self.channel()).await?;
        let payloads = stream::unfold(listener, async |mut listener| {
            Some((next_payload(&mut listener).await?, listener))
        });
        Ok(payloads.boxed())
    }

    async fn polled_rows(&self) -> Result<BoxStream<'static, String>, Error> {
        let table = match &self.schema {
            Some(schema) => format!("{}.hints", schema.quoted()),
            None => "hints".to_owned(),
        };
        let mut connection = self.connector.connect().await?;
        let last = sql(format!("SELECT coalesce(max(id), 0) FROM {table}"));
        let last_id = connection.fetch_one(last).await?.try_get(0)?;
        let poller = Poller {
            connection,
            table,
            last_id,
        };
        let batches = stream::unfold(poller, async |mut poller| {
            sleep(POLL_PERIOD).await;
            let payloads = timeout(QUERY_LIMIT, poller.poll()).await.ok()?.ok()?;
            Some((stream::iter(payloads), poller))
        });
        Ok(batches.flatten().boxed())
    }
}

struct Poller {
    connection: PgConnection,
    table: String,
    last_id: i64,
}

impl Poller {
    /// Without parameters, this is one round trip and needs no transaction.
    async fn poll(&mut self) -> sqlx::Result<Vec<String>> {
        let Self { table, last_id, .. } = self;
        let query = sql(format!(
            "SELECT id, payload FROM {table} WHERE id > {last_id} ORDER BY id"
        ));
        let mut payloads = Vec::new();
        for row in self.connection.fetch_all(query).await? {
            self.last_id = row.try_get("id")?;
            payloads.push(row.try_get("payload")?);
        }
        Ok(payloads)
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
