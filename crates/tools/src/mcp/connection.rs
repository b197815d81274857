//! One connection to an MCP server: a process on stdio, or a session over streamable HTTP.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use retinue_config::Listed;
use retinue_mesh::{Gated, Permit, lock, web};
use retinue_model::{clip, wire};
use rmcp::{
    RoleClient, ServiceError,
    model::{CallToolRequestParams, ClientRequest, ElicitResult, PingRequest},
    service::RunningService,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::{process::Child, sync::oneshot, time::timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    absence,
    requests::{Handler, News, OpenRequest, Queueing},
};
use crate::{fault::Fault, process, secrets::Secrets};

/// A server that pages on past this is going round in circles.
const MAX_PAGES: usize = 200;
const MAX_INSTRUCTION_CHARS: usize = 8000;

pub(super) type Service = RunningService<RoleClient, Handler>;

pub(super) struct Connection {
    service: Gated<Service>,
    secrets: Arc<Mutex<Secrets>>,
    pub queueing: Queueing,
    instructions: Option<Arc<str>>,
    /// Whether the server has said that its tools may change.
    pub has_changing_tools: bool,
    held: Mutex<HashMap<Ticket, (HeldCall, DropGuard)>>,
    is_being_probed: AtomicBool,
    retired: CancellationToken,
    _process: Option<(Child, process::Group)>,
}

/// A call that waits for a person's answer.
pub(super) struct HeldCall {
    pub request: OpenRequest,
    pub reply_to: oneshot::Sender<ElicitResult>,
}

/// Names a held call among those of all processes.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Ticket(u64);

impl HeldCall {
    /// The server gets an error for this question and any further one, and a moment to finish.
    async fn release(mut self) {
        const GRACE: Duration = Duration::from_secs(5);
        self.request.resume();
        drop(self.reply_to);
        while let News::Asked(_) = self.request.next(GRACE, Queueing::Unlikely).await {
            self.request.resume();
        }
    }
}

impl Connection {
    pub fn new(
        service: Service,
        secrets: Arc<Mutex<Secrets>>,
        process: Option<(Child, process::Group)>,
    ) -> Self {
        let info = service.peer_info();
        let instructions = info.as_ref().and_then(|info| info.instructions.clone());
        let instructions = instructions
            .filter(|text| !text.trim().is_empty())
            .map(|text| clip(&lock(&secrets).redact(text), MAX_INSTRUCTION_CHARS).into());
        let tools = info
            .as_ref()
            .and_then(|info| info.capabilities.tools.as_ref());
        Self {
            has_changing_tools: tools.is_some_and(|tools| tools.list_changed == Some(true)),
            instructions,
            retired: service.service().requests.retired.clone(),
            service: Gated::new(service),
            secrets,
            queueing: match process {
                Some(_) => Queueing::Possible,
                None => Queueing::Unlikely,
            },
            held: Mutex::default(),
            is_being_probed: AtomicBool::new(false),

            _process: process,
        }
    }

    pub fn is_usable(&self) -> bool {
        !self.retired.is_cancelled() && !self.service.is(|service| service.is_transport_closed())
    }

    pub fn redact(&self, text: String) -> String {
        lock(&self.secrets).redact(text)
    }

    pub async fn list_tools(&self, permit: Permit) -> Result<Vec<Listed>, Fault<String>> {
        let listed = self
            .service
            .open(permit)
            .list_all_tools_with_max_pages(MAX_PAGES)
            .await;
        let listed = listed.map_err(|error| self.explain(&error))?;
        let tools = listed.items.into_iter().map(|tool| Listed {
            name: tool.name.into_owned(),
            description: self.redact(wire::or_empty(tool.description)),
            instructions: self.instructions.clone(),
            input: Value::Object(Arc::unwrap_or_clone(tool.input_schema)),
            read_only: tool
                .annotations
                .as_ref()
                .is_some_and(|hints| hints.read_only_hint == Some(true)),
            idempotent: tool
                .annotations
                .as_ref()
                .is_some_and(|hints| hints.idempotent_hint == Some(true)),
        });
        Ok(tools.collect())
    }

    pub fn send(&self, request: CallToolRequestParams, permit: Permit) -> OpenRequest {
        let service = self.service.open(permit);
        let peer = service.peer().clone();
        let response = async move { peer.call_tool_once(request).await };
        service.service().requests.open(Box::pin(response))
    }

    /// Keeps the call open until it is taken, or `no_longer_wanted` returns.
    pub fn hold(
        self: &Arc<Self>,
        call: HeldCall,
        no_longer_wanted: impl Future<Output = ()> + Send + 'static,
    ) -> Ticket {
        let ticket = Ticket(fastrand::u64(..));
        let taken = CancellationToken::new();
        lock(&self.held).insert(ticket, (call, taken.clone().drop_guard()));
        let connection = Arc::downgrade(self);
        tokio::spawn(async move {
            taken.run_until_cancelled(no_longer_wanted).await;
            if let Some(held) = connection.upgrade().and_then(|open| open.take_held(ticket)) {
                held.release().await;
            }
        });
        ticket
    }

    pub fn take_held(&self, ticket: Ticket) -> Option<HeldCall> {
        lock(&self.held).remove(&ticket).map(|(call, _)| call)
    }

    /// A call has timed out. A server that does not answer a ping either, in any way, is stuck, and
    /// the next call opens another connection.
    pub fn replace_if_stuck(self: &Arc<Self>, patience: Duration) {
        if self.is_being_probed.swap(true, Ordering::SeqCst) {
            return;
        }
        let connection = self.clone();
        tokio::spawn(async move {
            #[expect(clippy::disallowed_methods, reason = "a ping changes nothing")]
            let service = connection.service.open(Permit::without_lease());
            let ping = service.send_request(ClientRequest::PingRequest(PingRequest::default()));
            if timeout(patience, ping).await.is_err() {
                tracing::warn!("an MCP server answers nothing any more, and is replaced");
                connection.retired.cancel();
            }
            connection.is_being_probed.store(false, Ordering::SeqCst);
        });
    }

    /// After anything but the server's own refusal the connection is in doubt, and the next call
    /// opens another.
    pub fn explain(&self, error: &ServiceError) -> Fault<String> {
        if !matches!(error, ServiceError::McpError(_)) {
            self.retired.cancel();
        }
        Fault {
            error: describe(error, &lock(&self.secrets)),
            absence: absence::of_request(error),
        }
    }
}

pub(super) fn describe(error: &(dyn std::error::Error + 'static), secrets: &Secrets) -> String {
    clip(&secrets.redact(web::root_cause(error)), 1000).into_owned()
}
