//! The tools of a memory slot.

use retinue_agent::{ToolCall, memory_slot};
use retinue_config::MemoryScope;
use retinue_mesh::{Gated, Permit, Store};
use retinue_model::{Failure, MemorySlot};
use retinue_proto::mesh::{self, RecallRequest, RememberRequest};
use serde_json::Value;

use crate::{
    CallContext, failed,
    fault::{Absence, Fault},
};

const SEARCH_RESULTS: u32 = 50;

pub(crate) struct Memory {
    store: Gated<Store>,
}

impl Memory {
    pub fn new(store: Store) -> Self {
        Self {
            store: Gated::new(store),
        }
    }

    pub async fn remember(
        &self,
        slot: &str,
        scope: MemoryScope,
        call: &ToolCall,
        context: &CallContext,
        permit: Permit,
    ) -> Result<String, Fault> {
        let request = RememberRequest {
            shelf: Some(slot_of(slot, scope, context)?.into()),
            id: call.idempotency_key.clone(),
            memory: Some(mesh::Memory {
                text: argument(call, "text"),
            }),
        };
        retinue_mesh::call(self.store.open(permit).client().remember(request))
            .await
            .map_err(fault_of_store)?;
        Ok("Remembered.".to_owned())
    }

    pub async fn search(
        &self,
        slot: &str,
        scope: MemoryScope,
        call: &ToolCall,
        context: &CallContext,
        permit: Permit,
    ) -> Result<String, Fault> {
        let slot = slot_of(slot, scope, context)?;
        let notes = self
            .recall(slot, argument(call, "query"), SEARCH_RESULTS, permit)
            .await?;
        if notes.is_empty() {
            return Ok("Nothing matches.".to_owned());
        }
        Ok(notes)
    }

    pub async fn newest(
        &self,
        slot: &MemorySlot,
        limit: u32,
        permit: Permit,
    ) -> Result<String, Fault> {
        self.recall(slot.clone(), String::new(), limit, permit)
            .await
    }

    /// A note to a line, so that none can pass for another part of a prompt.
    async fn recall(
        &self,
        slot: MemorySlot,
        query: String,
        limit: u32,
        permit: Permit,
    ) -> Result<String, Fault> {
        let request = RecallRequest {
            shelf: Some(slot.into()),
            query,
            limit,
        };
        let notes = retinue_mesh::call(self.store.open(permit).client().recall(request))
            .await
            .map_err(fault_of_store)?
            .memories;
        let line = |note: &mesh::Memory| {
            let words: Vec<_> = note.text.split_whitespace().collect();
            format!("- {}", words.join(" "))
        };
        Ok(notes.iter().map(line).collect::<Vec<_>>().join("\n"))
    }
}

fn fault_of_store(error: Failure) -> Fault {
    let absence = error
        .is_transient()
        .then(|| Absence::Failing("the store is unavailable".to_owned()));
    Fault { error, absence }
}

fn slot_of(name: &str, scope: MemoryScope, context: &CallContext) -> Result<MemorySlot, Failure> {
    memory_slot(&context.run, name, scope)
        .ok_or_else(|| failed("This memory belongs to a session or a user, and this run has none."))
}

/// Empty if the model left it out.
fn argument(call: &ToolCall, key: &str) -> String {
    let arguments = serde_json::from_str(&call.arguments).unwrap_or(Value::Null);
    arguments[key].as_str().unwrap_or("").to_owned()
}
