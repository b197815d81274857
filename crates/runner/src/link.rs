//! The runner's one stream to a replica of the store.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use backon::{BackoffBuilder, Retryable};
use futures::{StreamExt, stream::BoxStream};
use retinue_mesh::{Backoff, lock};
use retinue_model::{CallResult, Claim, ClaimUpdate, Code, Commit, Failure, NewRun, Offer};
use retinue_proto::{
    api,
    mesh::{
        AttachRequest, AttachResponse, LateResult, LiveDelta, Ping,
        attach_request::Kind as Request, attach_response::Kind as Response,
    },
};
use tokio::{
    sync::{Notify, mpsc, oneshot},
    time::{Instant, sleep},
};

use crate::{Attachment, Shared, claims::RENEWALS, task};

/// Each task has at most one request under way, so only deltas can fill this, and they may be
/// dropped.
const BACKLOG: usize = 65_536;
/// The id of a message that has no reply, or that is not one.
const UNPAIRED: u64 = 0;
/// Services start in any order, so the first second without a store is not worth a line.
const FIRST_WARNING: Duration = Duration::from_secs(1);
const WARNING_PERIOD: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Link {
    state: Mutex<State>,
    reconnected: Notify,
}

#[derive(Default)]
struct State {
    upstream: Option<mpsc::Sender<Box<AttachRequest>>>,
    awaiting: BTreeMap<u64, oneshot::Sender<Box<Response>>>,
    last_id: u64,
    connections: u64,
    /// Every assignment still to come on this stream was made after this.
    leases_began_after: Option<Instant>,
}

impl Link {
    pub async fn connected(&self) {
        loop {
            let reconnected = self.reconnected.notified();
            if self.is_connected() {
                return;
            }
            reconnected.await;
        }
    }

    pub fn is_connected(&self) -> bool {
        lock(&self.state).upstream.is_some()
    }

    /// Changes whenever the stream is replaced.
    pub fn connection(&self) -> u64 {
        lock(&self.state).connections
    }

    /// A time before the start of the lease of any assignment that arrives now.
    pub fn leases_began_after(&self) -> Option<Instant> {
        lock(&self.state).leases_began_after
    }

    /// One attempt. The gateway repeats a start, and the run's id makes that safe.
    pub async fn start_run(&self, run: NewRun) -> Result<api::Run, Failure> {
        match self.request(Request::Start(Box::new(run.into()))).await? {
            Response::Started(run) => Ok(*run),
            _ => Err(wrong_reply()),
        }
    }

    /// One attempt. A new stream begins with an offer anyway.
    pub async fn offer(&self, offer: Offer) -> Result<(), Failure> {
        self.request(Request::Offer(offer.into())).await?;
        Ok(())
    }

    pub async fn commit(&self, commit: Commit) -> Result<ClaimUpdate, Failure> {
        match self
            .until_answered(Request::Commit(Box::new(commit.into())))
            .await?
        {
            Response::Verdict(update) => Ok(update.try_into()?),
            _ => Err(wrong_reply()),
        }
    }

    /// Hands in the result of a call whose claim was lost.
    pub async fn hand_in(&self, claim: Claim, result: CallResult) -> Result<(), Failure> {
        let late = LateResult {
            claim: Some(claim.into()),
            result: Some(result.into()),
        };
        self.until_answered(Request::LateResult(Box::new(late)))
            .await?;
        Ok(())
    }

    /// Says that a slot is free. If this is lost, the next stream's offer says the same.
    pub fn report_dropped(&self, claim: Claim) {
        lock(&self.state).send(UNPAIRED, Request::Dropped(claim.into()));
    }

    /// If this is lost, the next stream's offer says the same.
    pub fn resize(&self, slots: u32) {
        lock(&self.state).send(UNPAIRED, Request::Resize(slots));
    }

    /// Dropped if the stream is far behind, since watchers get the whole text later.
    pub fn relay(&self, delta: LiveDelta) {
        let state = lock(&self.state);
        if state
            .upstream
            .as_ref()
            .is_some_and(|upstream| upstream.capacity() >= BACKLOG / 2)
        {
            state.send(UNPAIRED, Request::Delta(Box::new(delta)));
        }
    }

    /// Repeats a request until the store has answered it.
    async fn until_answered(&self, request: Request) -> Result<Response, Failure> {
        let attempt = || async {
            self.connected().await;
            self.request(request.clone()).await
        };
        attempt
            .retry(Backoff::QUICK)
            .when(Failure::is_transient)
            .await
    }

    /// One attempt. After a transient failure the request may or may not have been carried out.
    async fn request(&self, request: Request) -> Result<Response, Failure> {
        let reply = lock(&self.state).send_for_reply(request);
        match reply.await.map(|response| *response) {
            Ok(Response::Refusal(error)) => Err(error.into()),
            Ok(response) => Ok(response),
            Err(_) => Err(Code::Unavailable.because("the connection to the store was lost")),
        }
    }

    fn open(&self, upstream: mpsc::Sender<Box<AttachRequest>>, runner: &Shared) {
        let mut state = lock(&self.state);
        state.upstream = Some(upstream);
        state.connections += 1;
        state.leases_began_after = Some(Instant::now());
        // Nothing waits for the reply, but without an id it would pass for news of a claim.
        drop(state.send_for_reply(Request::Offer(runner.offer().into())));
        drop(state);
        self.reconnected.notify_waiters();
    }

    fn close(&self) {
        let mut state = lock(&self.state);
        state.upstream = None;
        state.awaiting.clear();
    }
}

impl State {
    /// Returns whether it was queued.
    fn send(&self, id: u64, request: Request) -> bool {
        retinue_mesh::metrics::count_request();
        let request = Box::new(AttachRequest {
            id,
            kind: Some(request),
        });
        self.upstream
            .as_ref()
            .is_some_and(|upstream| upstream.try_send(request).is_ok())
    }

    /// The receiver fails if the request cannot be sent, or the stream ends first.
    fn send_for_reply(&mut self, request: Request) -> oneshot::Receiver<Box<Response>> {
        let (reply, receiver) = oneshot::channel();
        self.last_id += 1;
        if self.send(self.last_id, request) {
            self.awaiting.insert(self.last_id, reply);
        }
        receiver
    }
}

fn wrong_reply() -> Failure {
    Code::Internal.because("the store gave the wrong kind of reply")
}

/// Keeps the runner attached to some replica for as long as the process lives.
pub(crate) async fn maintain(runner: Arc<Shared>) {
    loop {
        let mut warn_at = Instant::now() + FIRST_WARNING;
        for (failures, delay) in Backoff::QUICK.build().enumerate() {
            let outcome = attach(&runner, failures).await;
            sleep(delay).await;
            match outcome {
                Ok(()) => break,
                Err(failure) if Instant::now() >= warn_at => {
                    tracing::warn!("waiting for the store service: {}", failure.message);
                    warn_at = Instant::now() + WARNING_PERIOD;
                }
                Err(_) => {}
            }
        }
    }
}

/// Serves one stream until it ends. `skip` is how many replicas to pass over.
async fn attach(runner: &Arc<Shared>, skip: usize) -> Result<(), Failure> {
    let link = &runner.link;
    let (upstream, requests) = mpsc::channel(BACKLOG);
    let store = &runner.resources.store;
    let Attachment {
        responses,
        displaced,
    } = store.attach(runner.process, skip, requests).await?;
    link.open(upstream, runner);

    // A new replica takes over its share of the streams. Claims stop first, so that none is lost
    // on the way.
    let move_on = async {
        displaced.await;
        link.offer(Offer {
            queues: Vec::new(),
            ..runner.offer()
        })
        .await
        .ok();
    };
    tokio::select! {
        biased;
        () = move_on => tracing::debug!("moving to another replica of the store"),
        () = receive(runner, responses) => {
            if !runner.draining.is_cancelled() {
                tracing::info!("the stream to the store has ended; attaching again");
            }
        }
        () = keep_pinging(runner) => {}
    }
    link.close();
    Ok(())
}

async fn receive(runner: &Arc<Shared>, mut responses: BoxStream<'static, AttachResponse>) {
    while let Some(AttachResponse { id, kind }) = responses.next().await {
        let taken = match (id, kind) {
            (UNPAIRED, Some(Response::Assignment(assignment))) => (*assignment)
                .try_into()
                .map(|assignment| task::spawn(runner, Box::new(assignment))),
            (UNPAIRED, Some(Response::Verdict(news))) => {
                news.try_into().map(|news| runner.claims.pass_on(news))
            }
            (_, Some(response)) => {
                if let Some(reply) = lock(&runner.link.state).awaiting.remove(&id) {
                    reply.send(Box::new(response)).ok();
                }
                Ok(())
            }
            (_, None) => Ok(()),
        };
        // A new stream's offer tells the store which claims did not arrive.
        if let Err(malformed) = taken {
            tracing::error!("cannot read a message from the store, since {malformed}");
            return;
        }
    }
}

/// The reply to a ping comes after every assignment that was made before the ping was sent.
async fn keep_pinging(runner: &Shared) {
    loop {
        sleep(runner.resources.lease / RENEWALS).await;
        let sent_at = Instant::now();
        if runner.link.request(Request::Ping(Ping {})).await.is_ok() {
            lock(&runner.link.state).leases_began_after = Some(sent_at);
        }
    }
}
