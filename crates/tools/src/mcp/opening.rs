//! Starting or reaching an MCP server.

use std::{
    env,
    sync::{Arc, Mutex},
    time::Duration,
};

use retinue_config::{Command, HttpTarget, McpEndpoint};
use retinue_mesh::{Permit, lock};
use retinue_model::clip;
use rmcp::{
    RoleClient,
    model::ProtocolVersion,
    service::{ClientCacheConfig, ClientLifecycleMode, ClientServiceExt},
    transport::{
        IntoTransport, StreamableHttpClientTransport,
        streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use tokio::{io::AsyncReadExt, process::ChildStderr, time::timeout};
use tokio_util::io::StreamReader;

use super::{
    absence,
    connection::{Connection, Service, describe},
    http,
    requests::Handler,
    unicode,
};
use crate::{fault::Fault, process, secrets::Secrets};

/// Far above an instance's own cap on calls. A request that queued inside the library would outlast
/// its permit.
const MAX_CONCURRENT_REQUESTS: usize = 1 << 16;
const STDERR_TAIL_BYTES: usize = 16 * 1024;

/// The first message that a server gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Greeting {
    /// `server/discover` of the stateless revision, and `initialize` if that is refused.
    Discover,
    Initialize,
}

pub(super) struct Opening {
    pub handler: Handler,
    pub greeting: Greeting,
    pub sandboxed: bool,
}

impl Opening {
    pub async fn open(
        self,
        endpoint: &McpEndpoint,
        permit: Permit,
    ) -> Result<Connection, Fault<String>> {
        match endpoint {
            McpEndpoint::Stdio(command) => self.start(command, permit).await,
            McpEndpoint::Http(target) => self.reach(target, permit).await,
        }
    }

    async fn start(self, command: &Command, permit: Permit) -> Result<Connection, Fault<String>> {
        // Servers are mostly started by launchers such as npx and uvx, which need these two.
        let usual = ["PATH", "HOME"]
            .into_iter()
            .filter_map(|name| Some((name, env::var(name).ok()?)));
        let secrets = Arc::new(Mutex::new(Secrets::of_command(command)));
        let sandbox = (self.sandboxed || command.sandbox).then(process::Mounts::default);
        let (mut child, group) = process::start(command, sandbox, usual, permit)?;
        let no_pipe = || "the server has no pipes".to_owned();
        let stdout = child.stdout.take().ok_or_else(no_pipe)?;
        let stdin = child.stdin.take().ok_or_else(no_pipe)?;
        let stdout = StreamReader::new(unicode::mended_lines(stdout));
        let last_line = tokio::spawn(last_line(child.stderr.take()));
        match self.handshake((stdout, stdin), &secrets).await {
            Ok(service) => Ok(Connection::new(service, secrets, Some((child, group)))),
            Err(mut fault) => {
                drop(group);
                if let Ok(Ok(Some(said))) = timeout(Duration::from_secs(1), last_line).await {
                    let said = lock(&secrets).redact(said);
                    fault.error += &format!("; it said: {}", clip(&said, 300));
                }
                Err(fault)
            }
        }
    }

    async fn reach(self, target: &HttpTarget, permit: Permit) -> Result<Connection, Fault<String>> {
        let secrets = Arc::default();
        let client = http::Client::new(target, Arc::clone(&secrets), permit)?;
        let config = StreamableHttpClientTransportConfig::with_uri(target.url.as_str())
            .max_concurrent_requests(MAX_CONCURRENT_REQUESTS);
        let transport = StreamableHttpClientTransport::with_client(client, config);
        let service = self.handshake(transport, &secrets).await?;
        Ok(Connection::new(service, secrets, None))
    }

    async fn handshake<T, E, A>(
        self,
        transport: T,
        secrets: &Mutex<Secrets>,
    ) -> Result<Service, Fault<String>>
    where
        T: IntoTransport<RoleClient, E, A>,
        E: std::error::Error + Send + Sync + 'static,
    {
        let lifecycle = match self.greeting {
            Greeting::Discover => ClientLifecycleMode::Auto {
                preferred_versions: vec![ProtocolVersion::LATEST],
                legacy_version: None,
            },
            Greeting::Initialize => ClientLifecycleMode::Initialize,
        };
        let served = self
            .handler
            .serve_with_lifecycle(transport, lifecycle)
            .await;
        let service = served.map_err(|error| Fault {
            error: describe(&error, &lock(secrets)),
            absence: absence::of_handshake(&error),
        })?;
        // Lists are kept by this crate, which knows when a call may have changed them.
        service
            .set_response_cache_config(ClientCacheConfig::disabled())
            .await;
        Ok(service)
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
