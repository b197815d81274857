//! The tools of a memory slot.

use retinue_agent::{ToolCall, shelf};
use retinue_config::MemoryScope;
use retinue_mesh::{Permit, Store, rpc};
use retinue_proto::{
    Failure,
    mesh::{Memory, RecallRequest, RememberRequest},
};
use serde_json::Value;

use crate::Site;

const SEARCH_RESULTS: u32 = 50;

fn argument(call: &ToolCall, key: &str) -> String {
    serde_json::from_str::<Value>(&call.arguments).unwrap_or_default()[key]
        .as_str()
        .unwrap_or_default()
        .to_owned()
}

pub(crate) async fn remember(
    store: &Store,
    slot: &str,
    scope: MemoryScope,
    call: &ToolCall,
    site: &Site,
    _: Permit,
) -> Result<String, Failure> {
    let memory = Some(Memory {
        text: argument(call, "text"),
    });
    rpc!(
        store,
        remember,
        RememberRequest {
            shelf: shelf(&site.run, slot, scope),
            id: site.idempotency_key(&call.id),
            memory
        }
    )
    .await?;
    Ok("Remembered.".to_owned())
}

pub(crate) async fn search(
    store: &Store,
    slot: &str,
    scope: MemoryScope,
    call: &ToolCall,
    site: &Site,
) -> Result<String, Failure> {
    let request = RecallRequest {
        shelf: shelf(&site.run, slot, scope),
        query: argument(call, "query"),
        limit: SEARCH_RESULTS,
    };
    Ok(Some(recall(store, request).await?)
        .filter(|items| !items.is_empty())
        .unwrap_or_else(|| "Nothing matches.".to_owned()))
}

/// An item to a line, so that none can pass for another part of a prompt.
pub(crate) async fn recall(store: &Store, request: RecallRequest) -> Result<String, Failure> {
    let line = |memory: &Memory| {
        format!(
            "- {}",
            memory.text.split_whitespace().collect::<Vec<_>>().join(" ")
        )
    };
    Ok(rpc!(store, recall, request)
        .await?
        .memories
        .iter()
        .map(line)
        .collect::<Vec<_>>()
        .join("\n"))
}
