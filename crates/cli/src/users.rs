//! `retinue users`.

use std::process::ExitCode;

use retinue_mesh::call;
use retinue_proto::api::DeleteUserRequest;

use crate::{
    args::{Group, UsersAction},
    connect::{Need, with_api},
    terminal,
};

pub async fn run(
    Group { action, target }: Group<UsersAction>,
    json: bool,
) -> anyhow::Result<ExitCode> {
    let UsersAction::Delete { name, whose } = action;
    let request = DeleteUserRequest {
        user: name,
        principal: whose.principal(),
    };
    with_api(&target, Need::Resuming, async |api| {
        let deleted = call(api.users().delete_user(request)).await?;
        if json {
            terminal::print_json(&deleted)?;
        } else {
            terminal::print(&format!(
                "Deleted {} run(s) and {} note(s).",
                deleted.deleted_runs, deleted.deleted_memories
            ))?;
        }
        Ok(ExitCode::SUCCESS)
    })
    .await
}
