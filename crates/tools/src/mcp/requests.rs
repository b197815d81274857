//! The calls that are open on one connection, and what the server asks of us meanwhile.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::future::BoxFuture;
use retinue_mesh::lock;
use rmcp::{
    ClientHandler, ErrorData, RoleClient, ServiceError,
    model::{
        CallToolResponse, ClientConfig, ElicitRequestParams, ElicitResult, ElicitationCapability,
        FormElicitationCapability, Implementation,
    },
    service::{NotificationContext, RequestContext},
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::form::Form;
use crate::listing::ListingCache;

/// Calls that are made together may reach the server in any order.
const TOGETHER: Duration = Duration::from_secs(1);

type Response = Result<CallToolResponse, ServiceError>;

/// Our side of a connection.
#[derive(Clone)]
pub(super) struct Handler {
    pub requests: Arc<Requests>,
    /// Runs out when the server says that its tools have changed.
    pub listing: ListingCache,
    /// A question does not say which call it belongs to, so it could reach the wrong caller.
    pub has_many_callers: bool,
}

#[derive(Default)]
pub(super) struct Requests {
    open: Mutex<BTreeMap<u64, Entry>>,
    /// Whether one was given up. The server may work on at it, and never says when it has stopped.
    has_abandoned_one: AtomicBool,
    /// Cancelled once no further call may use the connection.
    pub retired: CancellationToken,
}

struct Entry {
    sent_at: Instant,
    /// When its time began to run; `None` while it waits for a person.
    since: Option<Instant>,
    questions: mpsc::UnboundedSender<Asked>,
}

/// A call that has been sent. Dropping it cancels it.
pub(super) struct OpenRequest {
    requests: Arc<Requests>,
    number: u64,
    is_answered: bool,
    response: BoxFuture<'static, Response>,
    questions: mpsc::UnboundedReceiver<Asked>,
}

/// A question in the middle of a call.
pub(super) struct Asked {
    pub form: Form,
    pub reply_to: oneshot::Sender<ElicitResult>,
}

pub(super) enum News {
    Response(Box<Response>),
    Asked(Box<Asked>),
    TimedOut,
}

/// Whether a server may take its calls one at a time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Queueing {
    Possible,
    Unlikely,
}

impl Requests {
    pub fn open(self: &Arc<Self>, response: BoxFuture<'static, Response>) -> OpenRequest {
        let (sender, questions) = mpsc::unbounded_channel();
        let mut entries = lock(&self.open);
        let number = entries.last_key_value().map_or(0, |(last, _)| last + 1);
        entries.insert(
            number,
            Entry {
                sent_at: Instant::now(),
                since: Some(Instant::now()),
                questions: sender,
            },
        );
        OpenRequest {
            requests: self.clone(),
            number,
            is_answered: false,
            response,
            questions,
        }
    }

    fn pass_on(&self, asked: Asked) -> Result<(), &'static str> {
        let entries = lock(&self.open);
        if self.has_abandoned_one.load(Ordering::SeqCst) {
            self.retired.cancel();
            return Err("the user was not asked, since an earlier call may be asking; call again");
        }
        let mut at_work = entries.values().filter(|entry| entry.since.is_some());
        match (at_work.next(), at_work.next()) {
            (Some(only), None) => only.questions.send(asked).map_err(|_| "the call has ended"),
            (None, _) => Err("the user can be asked only during a call"),
            (Some(_), Some(_)) => Err(
                "the user cannot be asked while several calls are open; make them one at a time",
            ),
        }
    }
}

impl OpenRequest {
    /// A call that waits behind others in the server is not late, so its time starts again whenever
    /// an earlier one is answered.
    pub async fn next(&mut self, limit: Duration, queueing: Queueing) -> News {
        loop {
            let since = lock(&self.requests.open)
                .get(&self.number)
                .and_then(|entry| entry.since);
            let Some(deadline) = since
                .map(|since| since + limit)
                .filter(|at| Instant::now() < *at)
            else {
                return News::TimedOut;
            };
            tokio::select! {
                biased;
                response = &mut self.response => {
                    self.is_answered = true;
                    if queueing == Queueing::Possible {
                        self.restart_later_ones();
                    }
                    return News::Response(Box::new(response));
                }
                Some(asked) = self.questions.recv() => {
                    self.set_since(None);
                    return News::Asked(Box::new(asked));
                }
                () = sleep_until(deadline) => {}
            }
        }
    }

    /// Call it before the answer is sent, since another question may follow at once.
    pub fn resume(&self) {
        self.set_since(Some(Instant::now()));
    }

    fn set_since(&self, since: Option<Instant>) {
        if let Some(entry) = lock(&self.requests.open).get_mut(&self.number) {
            entry.since = since;
        }
    }

    fn restart_later_ones(&self) {
        let mut entries = lock(&self.requests.open);
        let Some(sent_at) = entries.get(&self.number).map(|own| own.sent_at) else {
            return;
        };
        for entry in entries
            .values_mut()
            .filter(|entry| entry.sent_at + TOGETHER >= sent_at)
        {
            entry.since = entry.since.map(|_| Instant::now());
        }
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        if !self.is_answered {
            self.requests
                .has_abandoned_one
                .store(true, Ordering::SeqCst);
        }
        lock(&self.requests.open).remove(&self.number);
    }
}

impl ClientHandler for Handler {
    fn get_info(&self) -> ClientConfig {
        let mut config = ClientConfig::default();
        config.client_info = Implementation::new("retinue", env!("CARGO_PKG_VERSION"));
        let forms = ElicitationCapability::new().with_form(FormElicitationCapability::new());
        config.capabilities.elicitation = Some(forms);
        config
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.listing.expire();
    }

    /// Where nobody has been asked the server gets an error, since it may act on a refusal.
    async fn create_elicitation(
        &self,
        request: ElicitRequestParams,
        _: RequestContext<RoleClient>,
    ) -> Result<ElicitResult, ErrorData> {
        let refuse = |cause: &str| ErrorData::invalid_request(cause.to_owned(), None);
        if self.has_many_callers {
            return Err(refuse("the user cannot be asked under `isolation: shared`"));
        }
        let form = Form::new(request).map_err(|cause| refuse(&cause))?;
        let (reply_to, reply) = oneshot::channel();
        self.requests
            .pass_on(Asked { form, reply_to })
            .map_err(refuse)?;
        reply
            .await
            .map_err(|_| refuse("the user has not answered in time"))
    }
}
