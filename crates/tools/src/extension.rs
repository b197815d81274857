//! Calling the user's `ExtensionService`.

use backon::BackoffBuilder;
use retinue_proto::limits::MAX_BYTES_WITH_FILES;
use std::{
    env,
    sync::{Arc, OnceLock},
    time::Duration,
};

use retinue_agent::{ExtensionRequest, ToolCall};
use retinue_config::{Address, Listed, MAX_INSTRUCTIONS_BYTES, Secret, Source, Transport};
use retinue_mesh::{Backoff, Channel, Gated, web};
use retinue_model::{Answer, Code, clip};
use retinue_proto::api::{
    CallToolRequest, File, ListToolsRequest, before_tool_response, check_guardrail_response,
    extension_service_client::ExtensionServiceClient,
};
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;
use tokio::time::{Instant, timeout_at};
use tonic::{Request, Response, Status};

use crate::{
    CallContext, doubt, failed,
    fault::{Absence, Fault},
    given::{Given, GivenFile},
    listing::Asked,
    listing::{Listing, ListingCache},
    within_limit,
};

type Client = ExtensionServiceClient<Channel>;

/// How long an extension that takes no connection gets to come back, as it would from a restart.
const RESTART_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) struct Extension {
    source: Arc<Source>,
    channel: OnceLock<Result<Gated<Channel>, String>>,
    listing: ListingCache,
}

impl Extension {
    pub fn new(source: Arc<Source>) -> Self {
        Self {
            source,
            channel: OnceLock::new(),
            listing: ListingCache::default(),
        }
    }

    pub fn patience(&self) -> Duration {
        self.source.patience()
    }

    pub async fn tools(self: &Arc<Self>, context: &CallContext) -> Listing {
        let ask = || self.clone().list_tools(context.detached());
        self.listing.get(&self.source, ask).await
    }

    async fn list_tools(self: Arc<Self>, context: CallContext) -> Asked {
        let ask = |mut client: Client, request| async move { client.list_tools(request).await };
        let listed = self
            .send(ListToolsRequest {}, &context, self.source.timeout(), ask)
            .await
            .map_err(|status| fault_of(&status))?;
        let tools = listed.tools.into_iter().map(|tool| Listed {
            input: if tool.input_schema_json.is_empty() {
                json!({})
            } else {
                // What is not JSON is refused later, like any schema that is not an object.
                serde_json::from_str(&tool.input_schema_json).unwrap_or(serde_json::Value::Null)
            },
            name: tool.name,
            description: tool.description,
            instructions: None,
            read_only: tool.read_only,
            idempotent: tool.idempotent,
        });
        Ok(Some(tools.collect()))
    }

    pub async fn call_tool(
        &self,
        name: &str,
        call: &ToolCall,
        context: &CallContext,
    ) -> Result<Given, Fault> {
        let request = CallToolRequest {
            context: Some(context.describe(call.idempotency_key.clone())),
            name: name.to_owned(),
            arguments_json: call.arguments.clone(),
        };
        let ask = |mut client: Client, request| async move { client.call_tool(request).await };
        match self.send(request, context, call.tool.timeout, ask).await {
            Ok(response) if response.is_error => Err(failed(response.result).into()),
            Ok(response) => {
                let file = |file: File| GivenFile {
                    name: file.name,
                    data: file.data,
                };
                Ok(Given {
                    text: within_limit(response.result),
                    files: response.files.into_iter().map(file).collect(),
                })
            }
            Err(status) => {
                let code = if status.code() == tonic::Code::DeadlineExceeded {
                    Code::ToolTimeout
                } else {
                    Code::ToolFailed
                };
                let fault = fault_of(&status);
                let doubt = if fault.was_never_sent() {
                    ""
                } else {
                    doubt(call)
                };
                let name = &self.source.name;
                Err(fault.map(|cause| {
                    code.because(format!("Extension `{name}` failed: {cause}.{doubt}"))
                }))
            }
        }
    }

    /// `name` is the function, and `key` names the consultation within its task's turn.
    pub async fn consult(
        &self,
        name: &str,
        key: &str,
        request: &ExtensionRequest,
        context: &CallContext,
    ) -> Result<Answer, Fault> {
        let described =
            context.describe(context.idempotency_key(format!("{}.{key}", context.claim.task)));
        // The generated requests share these two fields, but no trait.
        macro_rules! ask {
            ($method:ident, $request:expr) => {{
                let mut request = $request.clone();
                request.context = Some(described);
                request.name = name.to_owned();
                let ask =
                    |mut client: Client, request| async move { client.$method(request).await };
                let limit = self.source.timeout();
                let answered = self.send(request, context, limit, ask).await;
                let extension_failed = |cause| Code::ExtensionFailed.because(cause);
                answered.map_err(|status| fault_of(&status).map(extension_failed))
            }};
        }
        match request {
            ExtensionRequest::BeforeModel(request) => {
                ask!(before_model, request).map(|_| Answer::Proceed)
            }
            ExtensionRequest::AfterModel(request) => {
                ask!(after_model, request).map(|_| Answer::Proceed)
            }
            ExtensionRequest::OnHandoff(request) => {
                ask!(on_handoff, request).map(|_| Answer::Proceed)
            }
            ExtensionRequest::OnRunEnd(request) => {
                ask!(on_run_end, request).map(|_| Answer::Proceed)
            }
            ExtensionRequest::BeforeTool(request) => Ok(match ask!(before_tool, request)?.action {
                None => Answer::Proceed,
                Some(before_tool_response::Action::Deny(reason)) => Answer::Refused(reason),
                Some(before_tool_response::Action::ArgumentsJson(json)) => Answer::Text(json),
                Some(before_tool_response::Action::Result(result)) => {
                    Answer::Result(within_limit(result))
                }
            }),
            ExtensionRequest::AfterTool(request) => Ok(match ask!(after_tool, request)?.result {
                None => Answer::Proceed,
                Some(result) => Answer::Text(within_limit(result)),
            }),
            ExtensionRequest::FilterInput(request) => {
                Ok(Answer::Filtered(ask!(filter_input, request)?.messages))
            }
            ExtensionRequest::CheckGuardrail(request) => {
                Ok(match ask!(check_guardrail, request)?.action {
                    None => Answer::Proceed,
                    Some(check_guardrail_response::Action::Block(reason)) => {
                        Answer::Refused(reason)
                    }
                    Some(check_guardrail_response::Action::Rewrite(text)) => Answer::Text(text),
                })
            }
            ExtensionRequest::EvaluateCondition(request) => {
                let evaluated = ask!(evaluate_condition, request);
                // An outage has events of its own.
                if let Err(fault) = &evaluated
                    && (fault.absence.is_none() || self.patience().is_zero())
                {
                    tracing::warn!(
                        "the condition `{}/{name}` failed, so it takes the safe side: {}",
                        self.source.name,
                        fault.error.message
                    );
                }
                Ok(Answer::Text(evaluated?.value_json))
            }
            ExtensionRequest::ListCatalog(request) => {
                Ok(Answer::Listed(ask!(list_catalog, request)?.agents))
            }
            ExtensionRequest::WriteInstructions(request) => {
                let text = ask!(write_instructions, request)?.text;
                if text.len() > MAX_INSTRUCTIONS_BYTES {
                    let cause = format!("its text is over {MAX_INSTRUCTIONS_BYTES} bytes");
                    return Ok(Answer::Failed(Code::ExtensionFailed.because(cause)));
                }
                Ok(Answer::Text(text))
            }
            ExtensionRequest::ResolveAgent(request) => {
                let definition = ask!(resolve_agent, request)?.definition_json;
                Ok(definition.map_or(Answer::Proceed, Answer::Text))
            }
        }
    }

    /// Tries again only while nothing has been sent, so that no call is made twice.
    async fn send<M: Clone, R, F>(
        &self,
        message: M,
        context: &CallContext,
        limit: Duration,
        ask: impl Fn(Client, Request<M>) -> F,
    ) -> Result<R, Status>
    where
        F: Future<Output = Result<Response<R>, Status>>,
    {
        let (channel, token) = self.prepare().map_err(Status::failed_precondition)?;
        let mut delays = Backoff::QUICK
            .within(RESTART_PATIENCE.min(limit / 2))
            .build();
        let late = || Status::deadline_exceeded(format!("no answer within {limit:?}"));
        loop {
            let mut request = request(message.clone(), context, token.as_ref())?;
            request.set_timeout(limit);
            let channel = channel.open(context.lease.permit().await).clone();
            let client = Client::new(channel).max_decoding_message_size(MAX_BYTES_WITH_FILES);
            let deadline = Instant::now() + limit;
            let status = match timeout_at(deadline, ask(client, request)).await {
                Ok(Ok(response)) => return Ok(response.into_inner()),
                Ok(Err(status)) => status,
                Err(_) => return Err(late()),
            };
            if retinue_mesh::never_connected(&status)
                && let Some(delay) = delays.next()
            {
                tokio::time::sleep(delay).await;
                continue;
            }
            // The server has the same deadline, and may be the first to notice it.
            if Instant::now() + Duration::from_millis(5) >= deadline {
                return Err(late());
            }
            let message = web::redact(status.message().to_owned(), token.as_slice());
            return Err(Status::new(status.code(), message));
        }
    }

    fn prepare(&self) -> Result<(&Gated<Channel>, Option<SecretString>), String> {
        let Transport::Extension(address, token) = &self.source.transport else {
            return Err("not an extension".to_owned());
        };
        let connect = || {
            let url = match address {
                Address::Fixed(url) => url.origin().ascii_serialization(),
                Address::Named(variable) => env::var(variable)
                    .map_err(|_| format!("the environment variable {variable} is not set"))?,
            };
            let unusable =
                |_| "its URL is not usable; write it like http://127.0.0.1:50051".to_owned();
            retinue_mesh::connect_outside(url.trim()).map_err(unusable)
        };
        let channel = self.channel.get_or_init(connect).as_ref()?;
        let token = token.as_ref().map(Secret::reveal).transpose()?;
        Ok((channel, token))
    }
}

fn request<M>(
    message: M,
    context: &CallContext,
    token: Option<&SecretString>,
) -> Result<Request<M>, Status> {
    let mut request = Request::new(message);
    let bearer = token.map(|token| ("authorization", format!("Bearer {}", token.expose_secret())));
    for (name, value) in context.trace_headers().into_iter().chain(bearer) {
        let not_ascii = |_| Status::failed_precondition(format!("`{name}` is not ASCII"));
        request
            .metadata_mut()
            .insert(name, value.parse().map_err(not_ascii)?);
    }
    Ok(request)
}

fn fault_of(status: &Status) -> Fault<String> {
    let error = match status.message() {
        "" => format!("{:?}", status.code()),
        message => clip(message, 1000).into_owned(),
    };
    let absence = match status.code() {
        _ if retinue_mesh::never_connected(status) => Some(Absence::Unreachable(error.clone())),
        tonic::Code::Unavailable => Some(Absence::Failing("it is unavailable".to_owned())),
        tonic::Code::DeadlineExceeded => Some(Absence::Silent),
        _ => None,
    };
    Fault { error, absence }
}
