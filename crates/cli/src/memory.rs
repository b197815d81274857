//! `retinue memory`.

use std::process::ExitCode;

use retinue_mesh::{Api, call, pages};
use retinue_proto::api::{DeleteMemoriesRequest, ListMemoriesRequest, Memory};
use serde_json::json;

use crate::{
    args::{Group, MemoryAction, Notes},
    connect::{Need, with_api},
    listing::{self, age, word},
    terminal,
};

pub async fn run(
    Group { action, target }: Group<MemoryAction>,
    json: bool,
) -> anyhow::Result<ExitCode> {
    with_api(&target, Need::Reading, async |api| {
        match action {
            MemoryAction::List { notes, limit } => {
                list(&api, notes, limit.limit.get(), json).await?
            }
            MemoryAction::Delete { id, notes, all } => delete(&api, id, notes, all, json).await?,
        }
        Ok(ExitCode::SUCCESS)
    })
    .await
}

async fn list(api: &Api, notes: Notes, limit: usize, json: bool) -> anyhow::Result<()> {
    let filter = ListMemoriesRequest {
        scope: notes.scope().into(),
        slot: notes.slot.unwrap_or_default(),
        principal: notes.whose.principal(),
        user: notes.of_user.user(),
        session_id: notes.session.unwrap_or_default(),
        ..Default::default()
    };
    let memories = pages(limit, async |page_size, page_token| {
        let page = call(api.memory().list_memories(ListMemoriesRequest {
            page_size,
            page_token,
            ..filter.clone()
        }))
        .await?;
        Ok((page.memories, page.next_page_token))
    });
    Ok(listing::table(
        memories.await?,
        json,
        ["NOTE", "SLOT", "SCOPE", "PRINCIPAL", "WRITTEN", "TEXT"],
        cells,
    )?)
}

fn cells(memory: &Memory) -> [String; 6] {
    let scope = format!(
        "{} {}{}",
        word(memory.scope().as_str_name()),
        memory.session_id,
        memory.user
    );
    [
        memory.id.clone(),
        memory.slot.clone(),
        scope,
        memory.principal.clone(),
        age(memory.created_at),
        memory.text.clone(),
    ]
}

async fn delete(
    api: &Api,
    id: Option<String>,
    notes: Notes,
    all: bool,
    json: bool,
) -> anyhow::Result<()> {
    let request = DeleteMemoriesRequest {
        id: id.unwrap_or_default(),
        scope: notes.scope().into(),
        slot: notes.slot.unwrap_or_default(),
        principal: notes.whose.principal(),
        user: notes.of_user.user(),
        session_id: notes.session.unwrap_or_default(),
        all,
    };
    let deleted = call(api.memory().delete_memories(request)).await?.deleted;
    if json {
        terminal::print_value(&json!({ "deleted": deleted }))?;
    } else {
        terminal::print(&format!("Deleted {deleted} note(s)."))?;
    }
    Ok(())
}
