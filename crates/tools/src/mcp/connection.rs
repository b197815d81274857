//! One connection to an MCP server: a process on stdio, or a session over streamable HTTP.

use std::{env, sync::Arc, time::Duration};

use retinue_agent::ToolCall;
use retinue_config::{Command, Credentials, HttpTarget, Listed, McpEndpoint};
use retinue_mesh::{Gated, Permit, web};
use retinue_model::{clip, wire};
use rmcp::{
    RoleClient, ServiceError,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ClientConfig, Implementation,
        MetaObject, ProtocolVersion, RequestMetaObject,
    },
    service::{ClientLifecycleMode, ClientServiceExt, RunningService},
    transport::{
        IntoTransport, StreamableHttpClientTransport,
        streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use serde_json::Value;
use tokio::{io::AsyncReadExt, process::ChildStderr};
use tokio_util::sync::CancellationToken;

use super::absence;
use crate::{CallContext, doubt, fault::Fault, process, secrets::Secrets};

/// A server that pages on past this is going round in circles.
const MAX_PAGES: usize = 200;
/// Far above an instance's own cap on calls. A request that queued inside the library would outlast
/// its permit.
const MAX_CONCURRENT_REQUESTS: usize = 1 << 16;
const STDERR_TAIL_BYTES: usize = 16 * 1024;

pub(super) struct Connection {
    service: Gated<RunningService<RoleClient, ClientConfig>>,
    secrets: Secrets,
    broken: CancellationToken,
    _process: Option<(tokio::process::Child, process::Group)>,
}

impl Connection {
    pub async fn open(
        endpoint: &McpEndpoint,
        sandboxed: bool,
        permit: Permit,
    ) -> Result<Self, Fault<String>> {
        match endpoint {
            McpEndpoint::Stdio(command) => start(command, sandboxed, permit).await,
            McpEndpoint::Http(target) => reach(target, permit).await,
        }
    }

    pub fn is_usable(&self) -> bool {
        !self.broken.is_cancelled() && !self.service.is(|service| service.is_transport_closed())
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
            description: self.secrets.redact(wire::or_empty(tool.description)),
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

    /// `server` is its name in the configuration, and `name` its own for the tool.
    pub async fn call_tool(
        &self,
        server: &str,
        name: &str,
        call: &ToolCall,
        context: &CallContext,
        permit: Permit,
    ) -> Result<String, Fault<String>> {
        let mut request = CallToolRequestParams::new(name.to_owned());
        request.meta = Some(meta_of(call, context));
        request.arguments = serde_json::from_str(&call.arguments).ok();
        match self.service.open(permit).call_tool_once(request).await {
            Ok(CallToolResponse::Complete(result)) => {
                let text = self.secrets.redact(text_of(&result));
                if result.is_error == Some(true) {
                    Err(text.into())
                } else {
                    Ok(text)
                }
            }
            Ok(_) => {
                let cause = format!(
                    "MCP server `{server}` wants more input or a task of its own, and neither is \
                     supported."
                );
                Err(cause.into())
            }
            Err(error) => {
                let fault = self.explain(&error);
                let is_certain =
                    matches!(error, ServiceError::McpError(_)) || fault.was_never_sent();
                let doubt = if is_certain { "" } else { doubt(call) };
                Err(fault.map(|cause| format!("MCP server `{server}` failed: {cause}.{doubt}")))
            }
        }
    }

    /// After anything but the server's own refusal the connection is in doubt, and the next call
    /// opens another.
    fn explain(&self, error: &ServiceError) -> Fault<String> {
        if !matches!(error, ServiceError::McpError(_)) {
            self.broken.cancel();
        }
        Fault {
            error: describe(error, &self.secrets),
            absence: absence::of_request(error),
        }
    }
}

/// Who a call is made for, and where in their run.
fn meta_of(call: &ToolCall, context: &CallContext) -> RequestMetaObject {
    let mut meta = serde_json::Map::new();
    for (name, value) in context.trace_headers() {
        meta.insert(name.to_owned(), value.into());
    }
    let key = call.idempotency_key.clone();
    meta.insert("dev.retinue/idempotency-key".to_owned(), key.into());
    for (name, value) in context.identity() {
        meta.insert(format!("dev.retinue/{name}"), value.into());
    }
    RequestMetaObject(MetaObject(meta))
}

async fn start(
    command: &Command,
    sandboxed: bool,
    permit: Permit,
) -> Result<Connection, Fault<String>> {
    // Servers are mostly started by launchers such as npx and uvx, which need these two.
    let usual = ["PATH", "HOME"]
        .into_iter()
        .filter_map(|name| Some((name, env::var(name).ok()?)));
    let secrets = Secrets::of_command(command);
    let (mut child, group) = process::start(command, sandboxed, usual, permit)?;
    let pipes = child
        .stdout
        .take()
        .zip(child.stdin.take())
        .ok_or("the server has no pipes".to_owned())?;
    let last_line = tokio::spawn(last_line(child.stderr.take()));
    match handshake(pipes, &secrets).await {
        Ok(service) => Ok(Connection {
            service: Gated::new(service),
            secrets,
            broken: CancellationToken::new(),
            _process: Some((child, group)),
        }),
        Err(mut fault) => {
            drop(group);
            if let Ok(Ok(Some(said))) =
                tokio::time::timeout(Duration::from_secs(1), last_line).await
            {
                fault.error += &format!("; it said: {}", clip(&secrets.redact(said), 300));
            }
            Err(fault)
        }
    }
}

/// Keeps stderr flowing, and returns its last line, which usually says why a server did not start.
async fn last_line(stderr: Option<ChildStderr>) -> Option<String> {
    let mut stderr = stderr?;
    let mut chunk = [0; 1024];
    let mut tail = Vec::new();
    while let Ok(size @ 1..) = stderr.read(&mut chunk).await {
        tail.drain(..tail.len().saturating_sub(STDERR_TAIL_BYTES));
        tail.extend_from_slice(&chunk[..size]);
    }
    String::from_utf8_lossy(&tail)
        .lines()
        .map(str::trim)
        .rfind(|line| !line.is_empty())
        .map(str::to_owned)
}

async fn reach(target: &HttpTarget, permit: Permit) -> Result<Connection, Fault<String>> {
    let Credentials { headers, secrets } = target.credentials()?;
    let headers = headers
        .iter()
        .map(|(name, value)| (name.clone(), value.clone()));
    let config = StreamableHttpClientTransportConfig::with_uri(target.url.as_str())
        .custom_headers(headers.collect())
        .max_concurrent_requests(MAX_CONCURRENT_REQUESTS);
    let transport = StreamableHttpClientTransport::with_client(
        web::client_for(&target.url, permit)?.clone(),
        config,
    );
    let secrets = Secrets::new(secrets);
    let service = handshake(transport, &secrets).await?;
    Ok(Connection {
        service: Gated::new(service),
        secrets,
        broken: CancellationToken::new(),
        _process: None,
    })
}

/// Speaks the stateless revision to servers that know it, and `initialize` to older ones.
async fn handshake<T, E, A>(
    transport: T,
    secrets: &Secrets,
) -> Result<RunningService<RoleClient, ClientConfig>, Fault<String>>
where
    T: IntoTransport<RoleClient, E, A>,
    E: std::error::Error + Send + Sync + 'static,
{
    let mut client = ClientConfig::default();
    client.client_info = Implementation::new("retinue", env!("CARGO_PKG_VERSION"));
    let lifecycle = ClientLifecycleMode::Auto {
        preferred_versions: vec![ProtocolVersion::LATEST],
        legacy_version: None,
    };
    client
        .serve_with_lifecycle(transport, lifecycle)
        .await
        .map_err(|error| Fault {
            error: describe(&error, secrets),
            absence: absence::of_handshake(&error),
        })
}

fn describe(error: &(dyn std::error::Error + 'static), secrets: &Secrets) -> String {
    clip(&secrets.redact(web::root_cause(error)), 1000).into_owned()
}

/// Text and text resources as they are; of anything else, a note that it was there.
fn text_of(result: &CallToolResult) -> String {
    let blocks = result
        .content
        .iter()
        .filter_map(|block| serde_json::to_value(block).ok());
    let describe = |block: Value| match (
        block["text"]
            .as_str()
            .or(block["resource"]["text"].as_str()),
        block["uri"].as_str(),
    ) {
        (Some(text), _) => text.to_owned(),
        (None, Some(uri)) => format!("[link: {uri}]"),
        (None, None) => {
            format!(
                "[{} content, which cannot be shown here]",
                block["type"].as_str().unwrap_or("other")
            )
        }
    };
    match blocks.map(describe).collect::<Vec<_>>() {
        parts if parts.is_empty() => {
            wire::or_empty(result.structured_content.as_ref().map(Value::to_string))
        }
        parts => parts.join("\n"),
    }
}
