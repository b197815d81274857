//! The tools that an extension or an MCP server last listed.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use retinue_config::{Listed, Source, Tool};
use retinue_model::{Code, Failure};
use tokio::time::timeout;

/// How long a list is used before the source is asked again, and how long a failure to get one is.
const FRESH_FOR: Duration = Duration::from_secs(15);
const FAILED_FOR: Duration = Duration::from_millis(500);

pub(crate) type Listing = Result<Vec<Arc<Tool>>, Failure>;

/// The last listing, with when it runs out.
#[derive(Clone, Default)]
pub(crate) struct ListingCache(Option<(Listing, Instant)>);

impl ListingCache {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The last list, however old.
    pub fn last_tools(&self) -> Option<Vec<Arc<Tool>>> {
        self.0.as_ref()?.0.as_ref().ok().cloned()
    }

    /// Awaits `ask` only if the last listing has run out. While the source is away its last list
    /// stands, so that only calls to it fail and not whole runs.
    pub async fn get(
        &mut self,
        source: &Arc<Source>,
        ask: impl Future<Output = Result<Vec<Listed>, String>>,
    ) -> Listing {
        if let Some((listing, until)) = &self.0
            && Instant::now() < *until
        {
            return listing.clone();
        }
        let asked = timeout(source.timeout(), ask)
            .await
            .unwrap_or_else(|_| Err("it did not answer in time".to_owned()));
        let listing = match (asked, self.0.take()) {
            (Err(cause), Some((Ok(last), _))) => {
                tracing::warn!("cannot list the tools of `{}`: {cause}", source.name);
                Ok(last)
            }
            (asked, _) => asked
                .and_then(|listed| adopt(source, listed))
                .map_err(|cause| {
                    Code::ToolSourceFailed.because(format!(
                        "cannot use the tools of `{}`: {cause}",
                        source.name
                    ))
                }),
        };
        let life = if listing.is_ok() {
            FRESH_FOR
        } else {
            FAILED_FOR
        };
        self.0 = Some((listing.clone(), Instant::now() + life));
        listing
    }
}

/// In the order of their names, so that prompts stay the same whatever order a source lists them
/// in.
fn adopt(source: &Arc<Source>, mut listed: Vec<Listed>) -> Result<Vec<Arc<Tool>>, String> {
    source.check_settings(&listed)?;
    listed.sort_by(|left, right| left.name.cmp(&right.name));
    listed.dedup_by(|left, right| left.name == right.name);
    let mut tools = Vec::new();
    for tool in listed {
        let name = format!("{}/{}", source.name, tool.name.escape_debug());
        match source.adopt(tool) {
            Ok(tool) => tools.push(Arc::new(tool)),
            Err(cause) => {
                tracing::warn!("leaving out `{name}`, whose schema is not usable: {cause}")
            }
        }
    }
    Ok(tools)
}
