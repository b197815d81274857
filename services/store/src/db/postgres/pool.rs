//! Connections to PostgreSQL, none of which is trusted to answer.
//!
//! After a failover, old connections can stay open and silent for many minutes. So a connection is
//! used again only after it has answered in time, and closing one never waits for the server.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use retinue_mesh::lock;
use sqlx::{Connection, Executor, PgConnection, SqlStr};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    address::Address,
    session::{Route, Session},
};
use crate::db::{Error, Param, Row, query, take_rows};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_WAIT_FOR_A_PLACE: Duration = Duration::from_secs(10);

/// Firewalls and load balancers forget idle connections after a few minutes, and tell neither end.
const LONGEST_IDLE: Duration = Duration::from_secs(60);

/// How long a pool does without a connection that the server had no room for.
const SHRUNK_FOR: Duration = Duration::from_secs(60);
const TOO_MANY_CONNECTIONS: &str = "53300";

/// The way to one server.
pub(super) struct Connector {
    pub address: Address,
    pub session: Session,
    /// Cancelled to give up every connection that has been made so far.
    generation: Mutex<CancellationToken>,
}

pub(super) struct Pool {
    connector: Arc<Connector>,
    /// The last one is the one that was used last.
    idle: Mutex<Vec<Idle>>,
    places: Arc<Semaphore>,
    /// One fewer than the places, so that a pool never shrinks to nothing.
    spare_places: Arc<Semaphore>,
}

struct Idle {
    connection: PgConnection,
    generation: CancellationToken,
    since: Instant,
}

/// A connection in use. Dropping this closes it.
struct Loan {
    connection: PgConnection,
    generation: CancellationToken,
    _place: OwnedSemaphorePermit,
}

impl Connector {
    pub fn new(address: Address, session: Session) -> Self {
        Self {
            address,
            session,
            generation: Mutex::default(),
        }
    }

    pub async fn connect(&self) -> Result<PgConnection, Error> {
        let connecting = async {
            let mut connection = PgConnection::connect_with(&self.address.options).await?;
            connection.execute(self.session.set_up.clone()).await?;
            Ok(connection)
        };
        within(
            self.address.connect_timeout.unwrap_or(CONNECT_TIMEOUT),
            &self.generation(),
            connecting,
        )
        .await
    }

    pub fn generation(&self) -> CancellationToken {
        lock(&self.generation).clone()
    }

    /// Fails the queries under way too, so that each need not wait out its own deadline.
    pub fn give_up_all_connections(&self) {
        std::mem::take(&mut *lock(&self.generation)).cancel();
    }
}

impl Pool {
    pub fn new(connector: Arc<Connector>, size: usize) -> Self {
        Self {
            connector,
            idle: Mutex::default(),
            places: Arc::new(Semaphore::new(size)),
            spare_places: Arc::new(Semaphore::new(size - 1)),
        }
    }

    /// Runs one statement, and reads rows for as long as `more` asks for the next.
    pub async fn fetch<T: Row>(
        &self,
        limit: Duration,
        sql: SqlStr,
        params: &[Param<'_>],
        mut more: impl FnMut(&T) -> bool,
    ) -> Result<Vec<T>, Error> {
        let mut loan = self.borrow().await?;
        let session = &self.connector.session;
        let fetching = async {
            let statement = query(sql, params).persistent(session.route == Route::Direct);
            if session.route == Route::Pooled {
                let mut transaction = loan.connection.begin_with(session.begin.clone()).await?;
                let rows = take_rows(statement.fetch(&mut *transaction), &mut more).await?;
                transaction.commit().await?;
                return Ok(rows.rows);
            }
            let rows = take_rows(statement.fetch(&mut loan.connection), &mut more).await?;
            if rows.is_cut_short {
                // This reads the rest, which the server would otherwise wait to send.
                loan.connection.ping().await?;
            }
            Ok(rows.rows)
        };
        let outcome = within(limit, &loan.generation, fetching).await;
        let is_usable = match &outcome {
            Ok(_) => true,
            // A transaction that has failed is rolled back by closing its connection.
            Err(error) => error.is_refusal() && session.route == Route::Direct,
        };
        if is_usable {
            self.give_back(loan);
        }
        outcome
    }

    /// Runs statements with the same parameters in one transaction.
    pub async fn transact(
        &self,
        limit: Duration,
        statements: Vec<SqlStr>,
        params: &[Param<'_>],
    ) -> Result<(), Error> {
        let mut loan = self.borrow().await?;
        let session = &self.connector.session;
        let running = async {
            let mut transaction = loan.connection.begin_with(session.begin.clone()).await?;
            for statement in statements {
                query::<_, ()>(statement, params)
                    .persistent(session.route == Route::Direct)
                    .fetch_all(&mut *transaction)
                    .await?;
            }
            Ok(transaction.commit().await?)
        };
        // After a failure, closing the connection is what rolls back.
        within(limit, &loan.generation, running).await?;
        self.give_back(loan);
        Ok(())
    }

    /// Does with one connection fewer for a while. Returns false if it has only one left.
    pub async fn shrink(&self) -> bool {
        let Ok(spare) = self.spare_places.clone().try_acquire_owned() else {
            return false;
        };
        let Ok(place) = self.place().await else {
            return false;
        };
        lock(&self.idle).truncate(self.places.available_permits());
        tokio::spawn(async move {
            sleep(SHRUNK_FOR).await;
            drop(place);
            drop(spare);
        });
        true
    }

    async fn borrow(&self) -> Result<Loan, Error> {
        loop {
            match self.try_borrow().await {
                Err(error) if is_crowded(&error) && self.shrink().await => {}
                outcome => return outcome,
            }
        }
    }

    async fn try_borrow(&self) -> Result<Loan, Error> {
        let _place = self.place().await?;
        if let Some(Idle {
            connection,
            generation,
            ..
        }) = self.take_idle()
        {
            return Ok(Loan {
                connection,
                generation,
                _place,
            });
        }
        let generation = self.connector.generation();
        let connection = self.connector.connect().await?;
        Ok(Loan {
            connection,
            generation,
            _place,
        })
    }

    async fn place(&self) -> Result<OwnedSemaphorePermit, Error> {
        match timeout(
            LONGEST_WAIT_FOR_A_PLACE,
            self.places.clone().acquire_owned(),
        )
        .await
        {
            Ok(Ok(place)) => Ok(place),
            _ => Err(Error::Busy),
        }
    }

    fn take_idle(&self) -> Option<Idle> {
        let mut idle = lock(&self.idle);
        idle.retain(|idle| !idle.generation.is_cancelled() && idle.since.elapsed() < LONGEST_IDLE);
        idle.pop()
    }

    fn give_back(&self, loan: Loan) {
        lock(&self.idle).push(Idle {
            connection: loan.connection,
            generation: loan.generation,
            since: Instant::now(),
        });
    }
}

/// Whether the server, or the user's role, has no room for another connection.
pub(super) fn is_crowded(error: &Error) -> bool {
    matches!(error, Error::Sql(sqlx::Error::Database(refusal))
        if refusal.code().as_deref() == Some(TOO_MANY_CONNECTIONS))
}

/// Gives up on work when its time is over, or its connection has been given up.
pub(super) async fn within<T>(
    limit: Duration,
    generation: &CancellationToken,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    match timeout(limit, generation.run_until_cancelled(work)).await {
        Ok(Some(outcome)) => outcome,
        Ok(None) | Err(_) => Err(Error::Silent),
    }
}
