//! An extension or an MCP server, and the tools that it last listed.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use retinue_agent::{Consult, ToolCall};
use retinue_config::{Listed, Source, Tool};
use retinue_proto::{Code, Failure, mesh::ruling::Answer};
use tokio::{sync::Mutex, time::timeout};

use crate::{Site, extension::Extension, mcp::Server};

/// How long a list is used before the source is asked again, and how long a failure to get one is.
const FRESH_FOR: Duration = Duration::from_secs(15);
const FAILED_FOR: Duration = Duration::from_millis(500);

type Listing = Result<Vec<Arc<Tool>>, Failure>;

pub(crate) struct Connection {
    source: Arc<Source>,
    client: Client,
    /// With when it runs out.
    listing: Mutex<Option<(Listing, Instant)>>,
}

enum Client {
    Extension(Extension),
    Mcp(Server),
}

impl Connection {
    pub fn new(source: Arc<Source>) -> Self {
        let client = if source.is_extension() {
            Client::Extension(Extension::new(source.clone()))
        } else {
            Client::Mcp(Server::new(source.clone()))
        };
        Self { source, client, listing: Mutex::default() }
    }

    pub async fn call(&self, name: &str, call: &ToolCall, site: &Site) -> Result<String, Failure> {
        match &self.client {
            Client::Extension(extension) => extension.call_tool(name, call, site).await,
            Client::Mcp(server) => server.call_tool(name, call, site).await,
        }
    }

    pub async fn consult(&self, name: &str, consult: &Consult, site: &Site) -> Result<Option<Answer>, Failure> {
        match &self.client {
            Client::Extension(extension) => extension.consult(name, consult, site).await,
            Client::Mcp(_) => Err(Code::Internal.because("an MCP server serves only tools")),
        }
    }

    /// While the source is away its last list stands, so that only calls to it fail and not whole runs.
    pub async fn tools(&self) -> Listing {
        let mut cached = self.listing.lock().await;
        if let Some((listing, _)) = cached.as_ref().filter(|(_, until)| Instant::now() < *until) {
            return listing.clone();
        }
        let asked = timeout(self.source.timeout(), self.list())
            .await
            .unwrap_or_else(|_| Err("it did not answer in time".to_owned()));
        let listing = match (asked, cached.take()) {
            (Err(cause), Some((Ok(last), _))) => {
                tracing::warn!("cannot list the tools of `{}`: {cause}", self.source.name);
                Ok(last)
            }
            (asked, _) => asked.and_then(|listed| self.adopt(listed)).map_err(|cause| {
                Code::ToolSourceFailed.because(format!("cannot use the tools of `{}`: {cause}", self.source.name))
            }),
        };
        *cached = Some((listing.clone(), Instant::now() + if listing.is_ok() { FRESH_FOR } else { FAILED_FOR }));
        listing
    }

    async fn list(&self) -> Result<Vec<Listed>, String> {
        match &self.client {
            Client::Extension(extension) => extension.list_tools().await,
            Client::Mcp(server) => server.list_tools().await,
        }
    }

    /// In the order of their names, so that prompts stay the same whatever order a source lists them in.
    fn adopt(&self, mut listed: Vec<Listed>) -> Result<Vec<Arc<Tool>>, String> {
        self.source.check_settings(&listed)?;
        listed.sort_by(|left, right| left.name.cmp(&right.name));
        listed.dedup_by(|left, right| left.name == right.name);
        let adopt = |tool: Listed| {
            let name = format!("{}/{}", self.source.name, tool.name.escape_debug());
            self.source
                .adopt(tool)
                .map_err(|cause| tracing::warn!("leaving out `{name}`, whose schema is not usable: {cause}"))
                .ok()
        };
        Ok(listed.into_iter().filter_map(adopt).map(Arc::new).collect())
    }
}
