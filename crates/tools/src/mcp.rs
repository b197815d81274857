//! MCP servers, over stdio and streamable HTTP.

use std::{env, sync::Arc, time::Duration};

use retinue_agent::{ToolCall, clip};
use retinue_config::{Command, HttpTarget, Listed, Secret, Source, Transport};
use retinue_mesh::web;
use retinue_proto::Failure;
use rmcp::{
    RoleClient, ServiceError,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ClientConfig, Implementation, MetaObject,
        ProtocolVersion, RequestMetaObject,
    },
    service::{ClientLifecycleMode, ClientServiceExt, RunningService},
    transport::{
        IntoTransport, StreamableHttpClientTransport, streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use tokio::{io::AsyncReadExt, process::ChildStderr, sync::Mutex};

use crate::{Site, doubt, failed, process};

/// A server that pages on past this is going round in circles.
const MAX_PAGES: usize = 200;
const MAX_CONCURRENT_REQUESTS: usize = 256;

pub(crate) struct Server {
    source: Arc<Source>,
    session: Mutex<Option<Arc<Session>>>,
}

struct Session {
    service: RunningService<RoleClient, ClientConfig>,
    token: Option<SecretString>,
    _process: Option<(tokio::process::Child, process::Group)>,
}

impl Server {
    pub fn new(source: Arc<Source>) -> Self {
        Self { source, session: Mutex::default() }
    }

    pub async fn list_tools(&self) -> Result<Vec<Listed>, String> {
        let session = self.session().await?;
        let listed = match session.service.list_all_tools_with_max_pages(MAX_PAGES).await {
            Ok(listed) => listed.items,
            Err(error) => return Err(self.explain(&session, &error).await),
        };
        let tools = listed.into_iter().map(|tool| Listed {
            name: tool.name.into_owned(),
            description: tool.description.unwrap_or_default().into_owned(),
            input: Value::Object(Arc::unwrap_or_clone(tool.input_schema)),
            read_only: tool.annotations.as_ref().is_some_and(|hints| hints.read_only_hint == Some(true)),
            idempotent: tool.annotations.as_ref().is_some_and(|hints| hints.idempotent_hint == Some(true)),
        });
        Ok(tools.collect())
    }

    pub async fn call_tool(&self, name: &str, call: &ToolCall, site: &Site) -> Result<String, Failure> {
        let whose = format!("MCP server `{}`", self.source.name);
        let session = self.session().await.map_err(|cause| failed(format!("{whose} is not available: {cause}")))?;
        let mut request = CallToolRequestParams::new(name.to_owned());
        let meta = site.trace_context().chain([("dev.retinue/idempotency-key", site.idempotency_key(&call.id))]);
        request.meta =
            Some(RequestMetaObject(MetaObject(meta.map(|(key, value)| (key.to_owned(), value.into())).collect())));
        request.arguments = serde_json::from_str(&call.arguments).ok();
        match session.service.call_tool_once(request).await {
            Ok(CallToolResponse::Complete(result)) => {
                let text = web::redact(text_of(&result), session.token.as_ref());
                if result.is_error == Some(true) { Err(failed(text)) } else { Ok(text) }
            }
            Ok(_) => Err(failed(format!("{whose} wants more input or a task of its own, and neither is supported."))),
            Err(error) => {
                let doubt = if matches!(error, ServiceError::McpError(_)) { "" } else { doubt(call) };
                Err(failed(format!("{whose} failed: {}.{doubt}", self.explain(&session, &error).await)))
            }
        }
    }

    /// Starts or reaches the server, again if it has gone since.
    async fn session(&self) -> Result<Arc<Session>, String> {
        let mut current = self.session.lock().await;
        if let Some(session) = current.as_ref().filter(|session| !session.service.is_transport_closed()) {
            return Ok(session.clone());
        }
        let session = match &self.source.transport {
            Transport::McpStdio(command) => start(command).await?,
            Transport::McpHttp(target) => reach(target).await?,
            Transport::Extension(..) => return Err("not an MCP server".to_owned()),
        };
        Ok(current.insert(Arc::new(session)).clone())
    }

    /// After anything but the server's own refusal the session is in doubt, and the next call begins another.
    async fn explain(&self, session: &Arc<Session>, error: &ServiceError) -> String {
        if !matches!(error, ServiceError::McpError(_)) {
            self.session.lock().await.take_if(|current| Arc::ptr_eq(current, session));
        }
        describe(error, session.token.as_ref())
    }
}

async fn start(command: &Command) -> Result<Session, String> {
    // Servers are mostly started by launchers such as npx and uvx, which need these two.
    let usual = ["PATH", "HOME"].into_iter().filter_map(|name| Some((name, env::var(name).ok()?)));
    let (mut child, group) = process::start(command, false, usual)?;
    let pipes = child.stdout.take().zip(child.stdin.take()).ok_or("the server has no pipes")?;
    let last_words = tokio::spawn(last_words(child.stderr.take()));
    match handshake(pipes, None).await {
        Ok(service) => Ok(Session { service, token: None, _process: Some((child, group)) }),
        Err(cause) => {
            drop(group);
            let said =
                tokio::time::timeout(Duration::from_secs(1), last_words).await.ok().and_then(Result::ok).flatten();
            Err(said.map_or(cause.clone(), |said| format!("{cause}; it said: {said}")))
        }
    }
}

/// Keeps stderr flowing, and returns its last line, which usually says why a server did not start.
async fn last_words(stderr: Option<ChildStderr>) -> Option<String> {
    let (mut stderr, mut chunk, mut tail) = (stderr?, [0; 1024], Vec::new());
    while let Ok(size @ 1..) = stderr.read(&mut chunk).await {
        tail.drain(..tail.len().saturating_sub(chunk.len()));
        tail.extend_from_slice(&chunk[..size]);
    }
    String::from_utf8_lossy(&tail)
        .lines()
        .rfind(|line| !line.trim().is_empty())
        .map(|line| clip(line.trim(), 300).into_owned())
}

async fn reach(target: &HttpTarget) -> Result<Session, String> {
    let token = target.token.as_ref().map(Secret::reveal).transpose()?;
    let headers = target.headers.iter().filter_map(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?)));
    let mut config = StreamableHttpClientTransportConfig::with_uri(target.url.as_str())
        .custom_headers(headers.collect())
        .max_concurrent_requests(MAX_CONCURRENT_REQUESTS);
    config.auth_header = token.as_ref().map(|token| token.expose_secret().to_owned());
    let transport = StreamableHttpClientTransport::with_client(web::client_for(&target.url)?.clone(), config);
    Ok(Session { service: handshake(transport, token.as_ref()).await?, token, _process: None })
}

/// Speaks the stateless revision to servers that know it, and `initialize` to older ones.
async fn handshake<T, E, A>(
    transport: T,
    token: Option<&SecretString>,
) -> Result<RunningService<RoleClient, ClientConfig>, String>
where
    T: IntoTransport<RoleClient, E, A>,
    E: std::error::Error + Send + Sync + 'static,
{
    let mut client = ClientConfig::default();
    client.client_info = Implementation::new("retinue", env!("CARGO_PKG_VERSION"));
    let lifecycle =
        ClientLifecycleMode::Auto { preferred_versions: vec![ProtocolVersion::LATEST], legacy_version: None };
    client.serve_with_lifecycle(transport, lifecycle).await.map_err(|error| describe(&error, token))
}

fn describe(error: &(dyn std::error::Error + 'static), token: Option<&SecretString>) -> String {
    clip(&web::redact(web::root_cause(error), token), 1000).into_owned()
}

/// Text and text resources as they are; of anything else, a note that it was there.
fn text_of(result: &CallToolResult) -> String {
    let blocks = result.content.iter().filter_map(|block| serde_json::to_value(block).ok());
    let describe =
        |block: Value| match (block["text"].as_str().or(block["resource"]["text"].as_str()), block["uri"].as_str()) {
            (Some(text), _) => text.to_owned(),
            (None, Some(uri)) => format!("[link: {uri}]"),
            (None, None) => {
                format!("[{} content, which cannot be shown here]", block["type"].as_str().unwrap_or("other"))
            }
        };
    match blocks.map(describe).collect::<Vec<_>>() {
        parts if parts.is_empty() => result.structured_content.as_ref().map(Value::to_string).unwrap_or_default(),
        parts => parts.join("\n"),
    }
}
