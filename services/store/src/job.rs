//! What the rest of the store can ask of its writer.

use retinue_proto::{
    Code, Failure,
    mesh::{Claim, Commit, Offer, Topic},
    time::Millis,
};
use tokio::sync::{mpsc, oneshot};

use crate::{Ledger, followers::Follower, links::Outbox};

/// Senders wait when this many requests are queued, which pushes back on the streams that they
/// read.
const CAPACITY: usize = 8192;

pub(crate) enum Request {
    Job(Job),
    /// With the id of the request, to acknowledge it.
    Offer(Offer, u64, Outbox),
    Ping(u64, Outbox),
    Detach(Outbox),
    Dropped {
        process: u64,
        claim: Claim,
    },
    /// A follower is new to a topic, and may have missed what was just written.
    Probe(Topic, Follower),
    /// Tasks may be waiting in this queue, or with `None` in any.
    Backlog(Option<String>),
    /// Another store changed this run under a process that may be attached here.
    Refresh(String),
    ServedQueues(oneshot::Sender<Vec<String>>),
}

/// A change to one run. It is applied again if another store gets to the run first.
pub(crate) struct Job {
    pub run_id: String,
    pub work: Work,
}

pub(crate) enum Work {
    /// Answers whether the run was created, or another with its id, request id or turn came first.
    Create(Option<Box<Ledger>>, oneshot::Sender<Result<bool, Failure>>),
    Commit(PendingCommit),
    Rule(Box<dyn Rule>),
}

pub(crate) struct PendingCommit {
    pub commit: Box<Commit>,
    pub process: u64,
    pub request_id: u64,
    pub outbox: Outbox,
    pub released: bool,
}

pub(crate) trait Rule: Send {
    fn apply(&mut self, ledger: &mut Ledger, now: Millis);
    fn finish(self: Box<Self>, written: Result<(), Failure>);
}

struct Awaited<F, T> {
    rule: F,
    output: Option<T>,
    reply: oneshot::Sender<Result<Option<T>, Failure>>,
}

impl<F: FnMut(&mut Ledger, Millis) -> T + Send, T: Send> Rule for Awaited<F, T> {
    fn apply(&mut self, ledger: &mut Ledger, now: Millis) {
        self.output = Some((self.rule)(ledger, now));
    }

    fn finish(self: Box<Self>, written: Result<(), Failure>) {
        let Self { output, reply, .. } = *self;
        reply.send(written.map(|()| output)).ok();
    }
}

type Reply<T> = oneshot::Receiver<Result<T, Failure>>;

impl Job {
    /// The reply is `None` if there is no such run.
    pub fn rule<T: Send + 'static>(
        run_id: &str,
        rule: impl FnMut(&mut Ledger, Millis) -> T + Send + 'static,
    ) -> (Self, Reply<Option<T>>) {
        let (reply, receiver) = oneshot::channel();
        (
            Self {
                run_id: run_id.to_owned(),
                work: Work::Rule(Box::new(Awaited {
                    rule,
                    output: None,
                    reply,
                })),
            },
            receiver,
        )
    }
}

pub(crate) struct Queue(mpsc::Sender<Request>);

impl Queue {
    pub fn new() -> (Self, mpsc::Receiver<Request>) {
        let (sender, receiver) = mpsc::channel(CAPACITY);
        (Self(sender), receiver)
    }

    /// Only fails once the store is closing, and whoever waits for a reply then hears of it.
    pub async fn send(&self, request: Request) {
        self.0.send(request).await.ok();
    }

    pub async fn create(&self, ledger: Ledger) -> Result<bool, Failure> {
        let (reply, receiver) = oneshot::channel();
        self.submit(
            Job {
                run_id: ledger.id().to_owned(),
                work: Work::Create(Some(Box::new(ledger)), reply),
            },
            receiver,
        )
        .await
    }

    /// Applies a rule to a run and waits until that is on disk. `None` if there is no such run.
    pub async fn apply<T: Send + 'static>(
        &self,
        run_id: &str,
        rule: impl FnMut(&mut Ledger, Millis) -> T + Send + 'static,
    ) -> Result<Option<T>, Failure> {
        let (job, receiver) = Job::rule(run_id, rule);
        self.submit(job, receiver).await
    }

    async fn submit<T>(&self, job: Job, reply: Reply<T>) -> Result<T, Failure> {
        self.send(Request::Job(job)).await;
        reply
            .await
            .unwrap_or_else(|_| Err(Code::Unavailable.because("the store is shutting down")))
    }
}
