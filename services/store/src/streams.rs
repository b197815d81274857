//! The store's two long-lived streams: processes that run agents, and followers.

use std::{pin::Pin, sync::Arc};

use futures::{Stream, StreamExt, stream};
use retinue_proto::mesh::{
    AttachRequest, AttachResponse, FollowRequest, FollowResponse, LateResult, Verdict,
    attach_request, attach_response,
};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tonic::{Status, Streaming};

use crate::{
    Shared,
    followers::Follower,
    job::{Job, PendingCommit, Request, Work},
    links::Outbox,
};

/// A peer that falls this far behind is cut off. It reconnects and reads what it missed.
const BACKLOG: usize = 65_536;

pub(crate) type Outgoing<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// The sending end of a response stream. It never waits, so a slow peer never slows the writer.
pub(crate) struct Sender<T> {
    queue: mpsc::Sender<Box<T>>,
    cut_off: CancellationToken,
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self {
            queue: self.queue.clone(),
            cut_off: self.cut_off.clone(),
        }
    }
}

impl<T: Send + 'static> Sender<T> {
    fn open(store: &Shared) -> (Self, Outgoing<T>) {
        let (queue, receiver) = mpsc::channel(BACKLOG);
        let cut_off = store.closed.child_token();
        // What is queued still goes out after a cut: it may hold claims, which would otherwise wait
        // out a lease.
        let stream = stream::unfold(
            (receiver, cut_off.clone()),
            |(mut receiver, cut_off)| async {
                let next: Box<T> = tokio::select! {
                    biased;
                    next = receiver.recv() => next?,
                    () = cut_off.cancelled() => return None,
                };
                Some((Ok(*next), (receiver, cut_off)))
            },
        );
        (Self { queue, cut_off }, Box::pin(stream))
    }

    pub fn send(&self, message: T) {
        if self.cut_off.is_cancelled() || self.queue.try_send(Box::new(message)).is_err() {
            self.cut_off.cancel();
        }
    }

    /// Whether the peer is so far behind that only what matters should be sent.
    pub fn is_lagging(&self) -> bool {
        self.queue.capacity() < BACKLOG / 2
    }

    pub fn is(&self, other: &Self) -> bool {
        self.queue.same_channel(&other.queue)
    }

    /// The peer's messages, until either side ends the stream.
    fn incoming<R>(&self, requests: Streaming<R>) -> impl Stream<Item = R> + use<T, R> {
        requests
            .scan((), |(), request| std::future::ready(request.ok()))
            .take_until(self.cut_off.clone().cancelled_owned())
    }
}

pub(crate) fn attach(
    store: Arc<Shared>,
    requests: Streaming<AttachRequest>,
) -> Outgoing<AttachResponse> {
    let (outbox, responses) = Outbox::open(&store);
    tokio::spawn(async move {
        let mut requests = std::pin::pin!(outbox.incoming(requests));
        let mut process = 0;
        while let Some(AttachRequest { id, kind }) = requests.next().await {
            if let Some(attach_request::Kind::Offer(offer)) = &kind {
                process = offer.process;
            }
            if let Some(request) =
                kind.and_then(|kind| take_request(&store, &outbox, process, id, kind))
            {
                store.writer.send(request).await;
            }
        }
        outbox.cut_off.cancel();
        store.writer.send(Request::Detach(outbox)).await;
    });
    responses
}

/// Returns what the writer must be told, in the stream's order; the rest is dealt with here.
fn take_request(
    store: &Arc<Shared>,
    outbox: &Outbox,
    process: u64,
    id: u64,
    kind: attach_request::Kind,
) -> Option<Request> {
    use attach_request::Kind;
    let (shared, outbox) = (store.clone(), outbox.clone());
    match kind {
        Kind::Offer(offer) => return Some(Request::Offer(offer, id, outbox)),
        Kind::Ping(_) => return Some(Request::Ping(id, outbox)),
        Kind::Dropped(claim) => return Some(Request::Dropped { process, claim }),
        Kind::Commit(commit) => {
            let run_id = commit
                .claim
                .as_ref()
                .map(|claim| claim.run_id.clone())
                .unwrap_or_default();
            let pending = PendingCommit {
                commit,
                process,
                request_id: id,
                outbox,
                released: false,
            };
            return Some(Request::Job(Job {
                run_id,
                work: Work::Commit(pending),
            }));
        }
        Kind::Delta(delta) => store.followers.relay(delta),
        Kind::Start(new) => answer(outbox, id, async move {
            shared
                .start(*new)
                .await
                .map(|run| attach_response::Kind::Started(Box::new(run)))
        }),
        Kind::LateResult(late) => {
            let LateResult { claim, result } = *late;
            let (claim, result) = (claim.unwrap_or_default(), result.unwrap_or_default());
            answer(outbox, id, async move {
                let accept = move |ledger: &mut crate::Ledger, now| {
                    ledger.accept_late_result(claim.task, result.clone(), now)
                };
                shared
                    .writer
                    .apply(&claim.run_id, accept)
                    .await
                    .map(|_| attach_response::Kind::Verdict(Verdict::default()))
            });
        }
    }
    None
}

fn answer(
    outbox: Outbox,
    id: u64,
    work: impl Future<Output = Result<attach_response::Kind, retinue_proto::Failure>> + Send + 'static,
) {
    tokio::spawn(async move {
        let kind = work
            .await
            .unwrap_or_else(|failure| attach_response::Kind::Refusal(failure.into()));
        outbox.send(AttachResponse {
            id,
            kind: Some(kind),
        });
    });
}

pub(crate) fn follow(
    store: Arc<Shared>,
    requests: Streaming<FollowRequest>,
) -> Outgoing<FollowResponse> {
    let (follower, responses) = Follower::open(&store);
    tokio::spawn(async move {
        let mut requests = std::pin::pin!(follower.incoming(requests));
        while let Some(FollowRequest { topic, stop }) = requests.next().await {
            let topic = topic.unwrap_or_default();
            if stop {
                store.followers.remove(&topic, &follower);
            } else {
                store.followers.add(&topic, &follower);
                store
                    .writer
                    .send(Request::Probe(topic, follower.clone()))
                    .await;
            }
        }
        follower.cut_off.cancel();
        store.followers.remove_everywhere(&follower);
    });
    responses
}
