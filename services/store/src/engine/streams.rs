//! The store's two long-lived streams: those of runners, and those of followers.

use std::{
    pin::{Pin, pin},
    sync::Arc,
};

use futures::{Stream, StreamExt, stream};
use retinue_ledger::Command;
use retinue_model::{Claim, Code, Commit, Failure, NewRun, Offer, ProcessId, wire};
use retinue_proto::{
    api,
    mesh::{
        AttachRequest, AttachResponse, FollowRequest, FollowResponse, LateResult,
        attach_request::Kind, attach_response,
    },
};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{
    Engine,
    followers::Follower,
    links::ReplyTo,
    requests::{Request, Waiter, Work},
};
use crate::Runners;

/// A peer that falls this far behind is cut off. It reconnects and reads what it missed.
const BACKLOG: usize = 65_536;

/// The messages that the store sends on a stream.
pub type Outgoing<T> = Pin<Box<dyn Stream<Item = T> + Send>>;

pub(super) type RunnerStream = Sender<AttachResponse>;

/// The sending end of a response stream. It never waits, so a slow peer never slows the writer.
pub(super) struct Sender<T> {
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
    fn open(engine: &Engine) -> (Self, Outgoing<T>) {
        let (queue, receiver) = mpsc::channel(BACKLOG);
        let cut_off = engine.closed.child_token();
        // What is queued still goes out after a cut: a claim in it would otherwise wait out a
        // lease.
        let stream = stream::unfold(
            (receiver, cut_off.clone()),
            |(mut receiver, cut_off)| async {
                let next: Box<T> = tokio::select! {
                    biased;
                    next = receiver.recv() => next?,
                    () = cut_off.cancelled() => return None,
                };
                Some((*next, (receiver, cut_off)))
            },
        );
        (Self { queue, cut_off }, Box::pin(stream))
    }

    pub fn send(&self, message: T) {
        if self.cut_off.is_cancelled() {
            return;
        }
        if let Err(error) = self.queue.try_send(Box::new(message)) {
            if let mpsc::error::TrySendError::Full(_) = error {
                tracing::warn!("cutting off a process that is {BACKLOG} messages behind");
            }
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
}

impl Engine {
    /// Serves a runner until either side ends the stream. `start` creates the runs that it asks
    /// for.
    pub fn attach<F>(
        self: Arc<Self>,
        requests: impl Stream<Item = AttachRequest> + Send + 'static,
        start: impl Fn(NewRun) -> F + Send + Sync + 'static,
    ) -> Outgoing<AttachResponse>
    where
        F: Future<Output = Result<api::Run, Failure>> + Send + 'static,
    {
        let (stream, responses) = RunnerStream::open(&self);
        let requests = requests.take_until(stream.cut_off.clone().cancelled_owned());
        let runner = AttachedRunner {
            engine: self,
            stream,
            process: None,
            start,
        };
        tokio::spawn(runner.serve(requests));
        responses
    }

    /// Serves a follower until either side ends the stream.
    pub(crate) fn follow(
        self: Arc<Self>,
        requests: impl Stream<Item = FollowRequest> + Send + 'static,
    ) -> Outgoing<FollowResponse> {
        let (follower, responses) = Follower::open(&self);
        tokio::spawn(async move {
            let mut requests = pin!(requests.take_until(follower.cut_off.cancelled()));
            while let Some(FollowRequest {
                topic: Some(topic),
                stop,
            }) = requests.next().await
            {
                if stop {
                    self.followers.remove(&topic, &follower);
                } else {
                    self.followers.add(&topic, &follower);
                    self.send(Request::CatchUp(topic, follower.clone())).await;
                }
            }
            follower.cut_off.cancel();
            self.followers.remove_everywhere(&follower);
        });
        responses
    }
}

struct AttachedRunner<S> {
    engine: Arc<Engine>,
    stream: RunnerStream,
    /// Known from its first offer.
    process: Option<ProcessId>,
    start: S,
}

impl<S, F> AttachedRunner<S>
where
    S: Fn(NewRun) -> F,
    F: Future<Output = Result<api::Run, Failure>> + Send + 'static,
{
    async fn serve(mut self, requests: impl Stream<Item = AttachRequest>) {
        let mut requests = pin!(requests);
        while let Some(AttachRequest { id, kind }) = requests.next().await {
            let Some(kind) = kind else { continue };
            // Another store may still reach the database.
            if matches!(kind, Kind::Ping(_))
                && self.engine.options.runners == Runners::Elsewhere
                && !self.engine.is_healthy()
            {
                break;
            }
            match self.take(id, kind) {
                Ok(Some(request)) => self.engine.send(request).await,
                Ok(None) => {}
                Err(failure) => {
                    tracing::error!("refusing a runner's request: {}", failure.message);
                    self.reply_to(id).refuse(failure);
                }
            }
        }
        if let Some(ProcessId(process)) = self.process {
            tracing::debug!(process, "a runner has detached");
        }
        self.stream.cut_off.cancel();
        self.engine.send(Request::Detach(self.stream.clone())).await;
    }

    /// Returns what the writer must be told in the stream's order, and deals with the rest.
    fn take(&mut self, id: u64, kind: Kind) -> Result<Option<Request>, Failure> {
        Ok(match kind {
            Kind::Offer(offer) => {
                let offer = Offer::from(offer);
                if self.process.replace(offer.process).is_none() {
                    let process = offer.process.0;
                    tracing::debug!(process, slots = offer.slots, "a runner has attached");
                }
                Some(Request::Offer(offer, self.reply_to(id)))
            }
            Kind::Ping(_) => Some(Request::Ping(self.reply_to(id))),
            Kind::Resize(slots) => Some(Request::Resize(self.process()?, slots)),
            Kind::Dropped(claim) => Some(Request::Dropped(self.process()?, claim.into())),
            Kind::Commit(commit) => {
                let commit = Box::new(Commit::try_from(*commit)?);
                let run_id = commit.claim.run_id.clone();
                let waiter = Waiter::Runner(self.process()?, self.reply_to(id));
                Some(Request::Work(
                    run_id,
                    Work::command(Command::Commit(commit), waiter),
                ))
            }
            Kind::Delta(delta) => {
                self.engine.followers.relay(delta);
                None
            }
            Kind::Start(new) => {
                self.start_run(NewRun::try_from(*new)?, self.reply_to(id));
                None
            }
            Kind::LateResult(late) => {
                self.hand_in(*late, self.reply_to(id))?;
                None
            }
        })
    }

    fn start_run(&self, new: NewRun, reply: ReplyTo) {
        let started = (self.start)(new);
        tokio::spawn(async move {
            match started.await {
                Ok(run) => reply.send(attach_response::Kind::Started(Box::new(run))),
                Err(failure) => reply.refuse(failure),
            }
        });
    }

    fn hand_in(&self, late: LateResult, reply: ReplyTo) -> Result<(), Failure> {
        let Claim { run_id, task, .. } = wire::required(late.claim, "the claim")?;
        let result = Box::new(wire::required(late.result, "the result")?);
        let engine = self.engine.clone();
        tokio::spawn(async move {
            match engine
                .apply(&run_id, Command::LateResult { task, result })
                .await
            {
                Ok(_) => reply.acknowledge(),
                Err(failure) => reply.refuse(failure),
            }
        });
        Ok(())
    }

    fn process(&self) -> Result<ProcessId, Failure> {
        self.process
            .ok_or_else(|| Code::InvalidArgument.because("a stream begins with an offer"))
    }

    fn reply_to(&self, request_id: u64) -> ReplyTo {
        ReplyTo {
            stream: self.stream.clone(),
            request_id,
        }
    }
}
