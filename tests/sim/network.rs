//! What lies between one runner and the stores.
//!
//! A stream keeps its order, as TCP does. So a message on it is lost only together with the
//! connection, and each end hears of that in its own time.

use std::sync::{Arc, Mutex, OnceLock};

use futures::{Stream, StreamExt, future::pending};
use retinue_mesh::{history::Log, lock};
use retinue_model::{Claim, ClaimNews, Code, Failure, LogRange, ProcessId, Record};
use retinue_proto::mesh::{AttachResponse, attach_response::Kind};
use retinue_runner::{Attachment, Requests, StoreLink};
use retinue_store::engine::Storage;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;

use super::{
    cluster::{Replica, Replicas},
    weather::{Dice, LEASE, WakeUp},
};

/// The machine of one runner, as far as others can tell.
pub struct Host {
    pub dice: Arc<Dice>,
    /// Known once the runner has attached.
    pub process: OnceLock<ProcessId>,
    pub dead: CancellationToken,
    /// Until then it cannot reach any store, though it can still call tools.
    pub cut_off_until: Mutex<Instant>,
}

pub struct Network {
    pub host: Arc<Host>,
    pub stores: Replicas,
}

impl Host {
    pub fn new(dice: Arc<Dice>) -> Self {
        Self {
            dice,
            process: OnceLock::new(),
            dead: CancellationToken::new(),
            cut_off_until: Mutex::new(Instant::now()),
        }
    }

    /// Never returns on a dead host.
    pub async fn be_alive(&self) {
        if self.dead.is_cancelled() {
            pending().await
        }
    }

    /// One message's way to or from this host.
    async fn travel(&self) -> Result<(), Failure> {
        self.dice.travel().await;
        let cut_off_until = *lock(&self.cut_off_until);
        sleep_until(cut_off_until).await;
        self.be_alive().await;
        if self.dice.strikes(150) {
            return Err(Code::Unavailable.because("the connection broke"));
        }
        Ok(())
    }

    /// One direction of a stream. A loss ends both.
    fn carry<T: Send + 'static, S: Stream<Item = T> + Send + 'static>(
        self: &Arc<Self>,
        messages: S,
        broken: &CancellationToken,
    ) -> impl Stream<Item = T> + Send + use<T, S> {
        let host = self.clone();
        let breaker = broken.clone();
        let arriving = messages.then(move |message| {
            let host = host.clone();
            let breaker = breaker.clone();
            async move {
                if host.travel().await.is_err() {
                    breaker.cancel();
                    pending().await
                }
                message
            }
        });
        let dice = self.dice.clone();
        let broken = broken.clone();
        arriving.take_until(async move {
            broken.cancelled().await;
            dice.travel().await;
        })
    }
}

impl Network {
    async fn reach(&self, index: usize) -> Result<Replica, Failure> {
        self.host.travel().await?;
        let stores = lock(&self.stores);
        let store = &stores[index % stores.len()];
        if store.connection.dead.is_cancelled() {
            return Err(Code::Unavailable.because("no connection could be made"));
        }
        Ok(store.clone())
    }

    async fn reach_any(&self) -> Result<Replica, Failure> {
        let index = self.host.dice.rng().usize(..);
        self.reach(index).await
    }
}

#[tonic::async_trait]
impl StoreLink for Network {
    async fn attach(
        &self,
        process: ProcessId,
        skip: usize,
        requests: Requests,
    ) -> Result<Attachment, Failure> {
        self.host.process.get_or_init(|| process);
        let store = self.reach(process.0 as u32 as usize + skip).await?;
        let broken = store.connection.dead.child_token();
        let requests = ReceiverStream::new(requests).map(|request| *request);
        let start = |_| async { Err(Code::Internal.because("people start runs at the store")) };
        let responses = store
            .engine
            .attach(self.host.carry(requests, &broken), start);
        let dice = self.host.dice.clone();
        let responses = responses.filter(move |response| {
            std::future::ready(!(is_signal(response) && dice.drops(WakeUp::Signal)))
        });
        let host = self.host.clone();
        Ok(Attachment {
            responses: self.host.carry(responses, &broken).boxed(),
            displaced: Box::pin(async move {
                while !host.dice.strikes(10) {
                    sleep(LEASE).await;
                }
            }),
        })
    }

    async fn renew(&self, claims: Vec<Claim>, lease_ms: u32) -> Result<Vec<ClaimNews>, Failure> {
        let store = self.reach_any().await?;
        let ended = store.connection.renew(&claims, lease_ms).await?;
        self.host.travel().await?;
        Ok(ended)
    }
}

#[tonic::async_trait]
impl Log for Network {
    async fn read_page(&self, range: &LogRange, skip: u32) -> Result<Vec<Record>, Failure> {
        let LogRange::Prefix(prefix) = range else {
            unreachable!("a runner knows the length")
        };
        let store = self.reach_any().await?;
        let rows = store.connection.database.rows();
        let records = &rows.log[&prefix.conversation][skip as usize..prefix.length as usize];
        Ok(records.iter().take(16).cloned().collect())
    }
}

fn is_signal(response: &AttachResponse) -> bool {
    matches!(&response.kind, Some(Kind::Verdict(news)) if response.id == 0 && !news.signals.is_empty())
}
