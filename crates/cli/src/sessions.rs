//! `retinue sessions`.

use std::{io, process::ExitCode};

use retinue_mesh::{call, pages};
use retinue_model::wire;
use retinue_proto::api::{
    DeleteSessionRequest, ForkSessionRequest, ListMessagesRequest, ListSessionsRequest, Message,
    Session,
};
use serde_json::json;

use crate::{
    args::{Group, SessionsAction},
    connect::{Need, with_api},
    files,
    listing::{self, age, word},
    terminal,
};

pub async fn run(
    Group { action, target }: Group<SessionsAction>,
    json: bool,
) -> anyhow::Result<ExitCode> {
    let need = if matches!(action, SessionsAction::Delete { .. }) {
        Need::Resuming
    } else {
        Need::Reading
    };
    with_api(&target, need, async |api| {
        match action {
            SessionsAction::List {
                filter,
                of_user,
                whose,
                limit,
            } => {
                let filter = filter.request();
                let sessions = pages(limit.limit.get(), async |page_size, page_token| {
                    let page = call(api.sessions().list_sessions(ListSessionsRequest {
                        page_size,
                        page_token,
                        principal: whose.principal(),
                        user: of_user.user(),
                        metadata: filter.metadata.clone(),
                        since: filter.since,
                        until: filter.until,
                        finish_reason: filter.finish_reason,
                    }))
                    .await?;
                    Ok((page.sessions, page.next_page_token))
                });
                listing::table(
                    sessions.await?,
                    json,
                    [
                        "SESSION",
                        "AGENT",
                        "STATE",
                        "RUNS",
                        "UPDATED",
                        "PRINCIPAL",
                        "USER",
                    ],
                    |session| {
                        let state = word(session.state().as_str_name());
                        [
                            session.id.clone(),
                            session.active_agent.clone(),
                            state,
                            session.runs.to_string(),
                            age(session.updated_at),
                            session.principal.clone(),
                            session.user.clone(),
                        ]
                    },
                )?;
            }
            SessionsAction::Show { id, whose } => {
                let messages = pages(usize::MAX, async |page_size, page_token| {
                    let request = ListMessagesRequest {
                        session_id: id.clone(),
                        principal: whose.principal(),
                        page_size,
                        page_token,
                        ..Default::default()
                    };
                    let page = call(api.sessions().list_messages(request)).await?;
                    Ok((page.messages, page.next_page_token))
                });
                messages.await?.items.iter().try_for_each(|message| {
                    if json {
                        terminal::print_json(message)
                    } else {
                        show(message)
                    }
                })?;
            }
            SessionsAction::Fork { id, new_id, before } => {
                let request = ForkSessionRequest {
                    session_id: id,
                    new_session_id: wire::or_empty(new_id),
                    before_run_id: wire::or_empty(before),
                };
                let forked = call(api.sessions().fork_session(request)).await?;
                let session: Session = wire::required(forked.session, "the session")?;
                if json {
                    terminal::print_json(&session)
                } else {
                    terminal::print(&session.id)
                }?;
            }
            SessionsAction::Delete { id, whose } => {
                call(api.sessions().delete_session(DeleteSessionRequest {
                    session_id: id.clone(),
                    principal: whose.principal(),
                }))
                .await?;
                if json {
                    terminal::print_value(&json!({ "deleted": id }))
                } else {
                    terminal::print(&format!("Deleted {id}."))
                }?;
            }
        }
        Ok(ExitCode::SUCCESS)
    })
    .await
}

fn show(message: &Message) -> io::Result<()> {
    let role = if message.is_error {
        "error".to_owned()
    } else {
        word(message.role().as_str_name())
    };
    let calls = message
        .tool_calls
        .iter()
        .map(|call| ("call", format!("{} {}", call.name, call.arguments_json)));
    let handoff = message
        .metadata
        .iter()
        .filter_map(|metadata| metadata.handoff.as_ref());
    let handoff = handoff.map(|handoff| ("handoff", format!("{} to {}", handoff.from, handoff.to)));
    listing::fields(
        [(role.as_str(), message.content.clone())]
            .into_iter()
            .chain([("files", files::describe(&message.files))])
            .chain(calls)
            .chain(handoff),
    )
}
