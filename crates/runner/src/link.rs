//! The runner's one stream to a replica of the store.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use retinue_mesh::lock;
use retinue_proto::{
    Code, Failure,
    mesh::{AttachRequest, AttachResponse, Offer, Ping, attach_request, attach_response::Kind},
};
use tokio::{
    sync::{Notify, mpsc, oneshot},
    time::Instant,
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};

use crate::{Shared, claims::RENEWALS, driver};

/// Each task has at most one request under way, so only deltas can fill this, and they may be
/// dropped.
const BACKLOG: usize = 65_536;

const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Link {
    state: Mutex<State>,
    reconnected: Notify,
}

#[derive(Default)]
struct State {
    upstream: Option<mpsc::Sender<Box<AttachRequest>>>,
    awaiting: HashMap<u64, oneshot::Sender<Box<Kind>>>,
    last_id: u64,
    connections: u64,
    /// Every assignment still to come on this stream was made after this.
    vouched_at: Option<Instant>,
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
    pub fn vouched_at(&self) -> Option<Instant> {
        lock(&self.state).vouched_at
    }

    /// One attempt. After a transient failure the request may or may not have been carried out.
    pub async fn request(&self, kind: attach_request::Kind) -> Result<Kind, Failure> {
        let (reply, receiver) = oneshot::channel();
        {
            let mut state = lock(&self.state);
            state.last_id += 1;
            let id = state.last_id;
            if state.send(id, kind) {
                state.awaiting.insert(id, reply);
            } else {
                drop(reply);
            }
        }
        match receiver.await.map(|kind| *kind) {
            Ok(Kind::Refusal(error)) => Err(error.into()),
            Ok(kind) => Ok(kind),
            Err(_) => Err(Code::Unavailable.because("the connection to the store was lost")),
        }
    }

    /// Repeats a request until the store has answered it.
    pub async fn insist(&self, kind: impl Fn() -> attach_request::Kind) -> Result<Kind, Failure> {
        loop {
            self.connected().await;
            match self.request(kind()).await {
                Err(failure) if failure.is_transient() => tokio::time::sleep(RECONNECT_PAUSE).await,
                outcome => return outcome,
            }
        }
    }

    /// Sends something that has no reply, and that a new stream makes up for.
    pub fn send(&self, kind: attach_request::Kind) {
        let state = lock(&self.state);
        let lagging = state
            .upstream
            .as_ref()
            .is_some_and(|upstream| upstream.capacity() < BACKLOG / 2);
        if !(lagging && matches!(kind, attach_request::Kind::Delta(_))) {
            state.send(0, kind);
        }
    }
}

impl State {
    fn send(&self, id: u64, kind: attach_request::Kind) -> bool {
        retinue_mesh::metrics::count_request();
        self.upstream.as_ref().is_some_and(|upstream| {
            upstream
                .try_send(Box::new(AttachRequest {
                    id,
                    kind: Some(kind),
                }))
                .is_ok()
        })
    }
}

/// Keeps the runner attached to some replica for as long as the process lives.
pub(crate) async fn maintain(runner: Arc<Shared>) {
    let mut failures = 0_u32;
    loop {
        match attach(&runner, failures as usize).await {
            Ok(()) => failures = 0,
            Err(failure) => {
                failures += 1;
                // Services start in any order, so the first second is not worth a line; later, one
                // a minute is.
                if failures % 600 == 10 {
                    tracing::warn!("waiting for the store service: {}", failure.message);
                }
            }
        }
        tokio::time::sleep(if failures < 3 {
            RECONNECT_PAUSE / 10
        } else {
            RECONNECT_PAUSE
        })
        .await;
    }
}

/// `skip` is how many replicas to pass over, in the order that this process prefers them.
async fn attach(runner: &Arc<Shared>, skip: usize) -> Result<(), Failure> {
    let link = &runner.link;
    let (upstream, requests) = mpsc::channel(BACKLOG);
    let requests = ReceiverStream::new(requests).map(|request: Box<AttachRequest>| *request);
    let (address, mut store) = runner.setting.store.preferred(runner.process, skip)?;
    let mut responses = store.attach(requests).await?.into_inner();
    {
        let mut state = lock(&link.state);
        (state.upstream, state.connections) = (Some(upstream), state.connections + 1);
        state.vouched_at = Some(Instant::now());
        state.send(0, attach_request::Kind::Offer(runner.offer()));
    }
    link.reconnected.notify_waiters();

    let receive = async {
        while let Ok(Some(AttachResponse { id, kind })) = responses.message().await {
            match (id, kind) {
                (0, Some(Kind::Assignment(assignment))) => driver::spawn(runner, assignment),
                (0, Some(Kind::Verdict(verdict))) => runner.claims.pass_on(verdict),
                (_, Some(kind)) => drop(
                    lock(&link.state)
                        .awaiting
                        .remove(&id)
                        .map(|reply| reply.send(Box::new(kind))),
                ),
                (_, None) => {}
            }
        }
    };
    // A new replica takes over its share of the streams. Claims stop first, so that none is lost on
    // the way.
    let move_on = async {
        runner
            .setting
            .store
            .until_not_preferred(runner.process, &address)
            .await;
        link.request(attach_request::Kind::Offer(Offer {
            queues: Vec::new(),
            ..runner.offer()
        }))
        .await
        .ok();
    };
    let ping = async {
        loop {
            tokio::time::sleep(runner.setting.lease / RENEWALS).await;
            let sent = Instant::now();
            if link
                .request(attach_request::Kind::Ping(Ping {}))
                .await
                .is_ok()
            {
                lock(&link.state).vouched_at = Some(sent);
            }
        }
    };
    tokio::select! {
        () = ping => {}
        () = receive => {}
        () = move_on => {}
    }
    let mut state = lock(&link.state);
    state.upstream = None;
    state.awaiting.clear();
    Ok(())
}
