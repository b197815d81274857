//! A2A 1.0. A message is sent without waiting, so that the remote task's id is stored before its
//! work is followed.

mod binding;

use backon::BackoffBuilder;
use retinue_mesh::{Backoff, NewFile};
use std::time::Duration;

use a2a::{
    Message, Part, PartContent, Role, SendMessageConfiguration, SendMessageRequest,
    SendMessageResponse, Task, TaskState, TaskStatus,
};
use binding::Binding;
use retinue_agent::{RemoteAsk, RemoteCall, RemoteEnd, RemoteReply, RemoteRequest};
use retinue_model::{
    ApprovalKind, Code, Decision, Failure, FinishReason, Question, RemoteHandle, media_signature,
    wire,
};
use retinue_proto::{exact, ids};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::{Link, answered, decision_json, ended, failed, read_ask};
use crate::{
    MAX_OUTPUT_BYTES,
    given::{Given, GivenFile},
};

/// Looking at a task is safe to repeat, so a remote may be away for this long, as it is during a
/// restart.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(30);
const MAX_ID_BYTES: usize = 512;

pub(super) async fn exchange(link: &Link<'_>, call: &RemoteCall) -> Result<RemoteReply, Failure> {
    let task_id = call.handle.task_id.as_deref().unwrap_or("");
    let accepted = || RemoteReply {
        handle: Some(call.handle.clone()),
        ..ended(Ok(RemoteEnd::Accepted))
    };
    match &call.request {
        RemoteRequest::Follow { answered } => {
            let task = follow(link, task_id, answered.as_deref()).await?;
            Ok(ended(conclude(link, &task).await))
        }
        RemoteRequest::Abandon { .. } => Binding::find(link)
            .await?
            .cancel(task_id)
            .await
            .map(|()| accepted()),
        RemoteRequest::Message(input) => {
            let mut parts = vec![Part::text(input)];
            parts.extend(link.files_of(call).await?.into_iter().map(part_of));
            send(link, call, parts).await
        }
        RemoteRequest::Decision {
            remote_id,
            kind,
            decision,
        } => {
            // Somebody may have settled it there, and then the decision must not land on the next
            // pause.
            match follow(link, task_id, None).await?.status {
                status if pause_id(&status) == *remote_id => {
                    send(link, call, reply_to(&status, *kind, decision)).await
                }
                _ => Ok(accepted()),
            }
        }
    }
}

fn part_of(NewFile { file, data }: NewFile) -> Part {
    Part {
        filename: Some(file.name),
        media_type: Some(file.media_type),
        ..Part::raw(data.into())
    }
}

async fn send(
    link: &Link<'_>,
    call: &RemoteCall,
    parts: Vec<Part>,
) -> Result<RemoteReply, Failure> {
    let message = Message {
        message_id: call.id.clone(),
        context_id: call.handle.context_id.clone(),
        task_id: call.handle.task_id.clone(),
        ..Message::new(Role::User, parts)
    };
    let configuration = SendMessageConfiguration {
        return_immediately: Some(true),
        history_length: Some(0),
        accepted_output_modes: None,
        task_push_notification_config: None,
    };
    let request = SendMessageRequest {
        message,
        configuration: Some(configuration),
        metadata: None,
        tenant: None,
    };
    let mut handle = RemoteHandle::default();
    let end = match Binding::find(link).await?.send(request).await? {
        SendMessageResponse::Message(said) => {
            handle.context_id = said.context_id.and_then(wire::non_empty);
            answer(link, said.parts.iter().collect()).await
        }
        SendMessageResponse::Task(task) => {
            handle.context_id = wire::non_empty(task.context_id.clone());
            handle.task_id = wire::non_empty(task.id.clone());
            if task.status.state.is_terminal() {
                conclude(link, &task).await
            } else {
                Ok(RemoteEnd::Accepted)
            }
        }
    };
    let task_id = handle.task_id.as_deref().unwrap_or("");
    let context_id = handle.context_id.as_deref().unwrap_or("");
    // An id becomes a segment of a URL, where dots alone would climb out of the path.
    let is_unusable =
        matches!(end, Ok(RemoteEnd::Accepted)) && task_id.trim_matches('.').is_empty();
    if is_unusable || task_id.len().max(context_id.len()) > MAX_ID_BYTES {
        return Err(failed("its task has no usable id"));
    }
    Ok(RemoteReply {
        handle: Some(handle),
        ..ended(end)
    })
}

/// Returns the task once it has ended, or is at a pause other than `answered`.
///
/// A stream only says when to look again; the task itself is what is believed.
async fn follow(link: &Link<'_>, task_id: &str, answered: Option<&str>) -> Result<Task, Failure> {
    let idle_timeout = link.remote.idle_timeout;
    let began = Instant::now();
    let mut last_seen = began;
    let mut remote = None;
    let mut delays = Backoff::POLLING.build();
    let is_news = |status: &TaskStatus| {
        status.state.is_terminal() || (is_paused(status) && Some(&*pause_id(status)) != answered)
    };
    loop {
        let look = async {
            let remote = match &remote {
                Some(known) => known,
                None => remote.insert(Binding::find(link).await?),
            };
            // A failure to subscribe only means polling; a task that has ended refuses it too.
            timeout(
                idle_timeout.min(OUTAGE_PATIENCE),
                remote.wait(task_id, is_news),
            )
            .await
            .ok();
            remote.get(task_id).await
        };
        match look.await {
            Ok(task) if is_news(&task.status) => return Ok(task),
            Ok(task) if is_paused(&task.status) && began.elapsed() > idle_timeout => {
                return Err(failed(format!(
                    "it did not act on the decision within {idle_timeout:?}"
                )));
            }
            Ok(_) => last_seen = Instant::now(),
            Err(failure) if failure.code == Code::RemoteUnauthorized => return Err(failure),
            Err(failure) if last_seen.elapsed() > 2 * idle_timeout.min(OUTAGE_PATIENCE) => {
                return Err(failure);
            }
            Err(_) => {}
        }
        sleep(delays.next().expect("polling has no limit")).await;
    }
}

fn is_paused(status: &TaskStatus) -> bool {
    matches!(
        status.state,
        TaskState::InputRequired | TaskState::AuthRequired
    )
}

/// Tells one pause of a task from the next.
fn pause_id(status: &TaskStatus) -> String {
    let said = status
        .message
        .as_ref()
        .map(|message| &message.message_id)
        .filter(|id| !id.is_empty());
    let mark = said.map_or_else(
        || {
            format!(
                "{:?} {:?}",
                status.timestamp,
                parts_of(status)
                    .filter_map(Part::as_text)
                    .collect::<Vec<_>>()
            )
        },
        String::clone,
    );
    format!(
        "{:016x}",
        ids::digest(0, [format!("{:?}", status.state).as_str(), &mark])
    )
}

fn parts_of(status: &TaskStatus) -> impl Iterator<Item = &Part> + Clone {
    status.message.iter().flat_map(|message| &message.parts)
}

fn data_of(part: &Part) -> Option<Value> {
    if let PartContent::Data(data) = &part.content {
        Some(exact::restore(data, &part.metadata))
    } else {
        None
    }
}

/// A2A has no form for an approval, so Retinue sends its own as data.
fn our_ask(status: &TaskStatus) -> Option<RemoteAsk> {
    parts_of(status).find_map(|part| read_ask(&data_of(part)?))
}

/// Pieces of one streamed text are joined as they are; anything else stands on a line of its own.
fn text_of<'a>(link: &Link<'_>, parts: impl Iterator<Item = &'a Part>) -> String {
    let piece = |part: &Part| match &part.content {
        PartContent::Text(text) => text.clone(),
        PartContent::Data(data) => format!("\n{}\n", exact::restore(data, &part.metadata)),
        PartContent::Url(url) => format!("\n[file: {url}]\n"),
        PartContent::Raw(bytes)
            if part
                .media_type
                .as_ref()
                .is_some_and(|kind| kind.starts_with("text/")) =>
        {
            format!("\n{}\n", String::from_utf8_lossy(bytes))
        }
        PartContent::Raw(bytes) => {
            format!(
                "\n[file {} of {} bytes]\n",
                part.filename.as_deref().unwrap_or("without a name"),
                bytes.len()
            )
        }
    };
    // The token may have come in pieces, or encoded.
    link.redact(parts.map(piece).collect::<String>().trim().to_owned())
}

/// An answer that is one piece of data is an object.
async fn answer(link: &Link<'_>, parts: Vec<&Part>) -> Result<RemoteEnd, Failure> {
    let object = match parts[..] {
        [only] => data_of(only),
        _ => None,
    };
    let file_of = |part: &&Part| match &part.content {
        PartContent::Raw(bytes) if media_signature(bytes).is_some() => Some(GivenFile {
            name: wire::or_empty(part.filename.clone()),
            data: bytes.clone().into(),
        }),
        _ => None,
    };
    let mut given = Given {
        files: parts.iter().filter_map(file_of).collect(),
        text: text_of(link, parts.into_iter()),
    };
    given.withhold_files_with_secrets(|text| link.redact(text));
    let mut content = given.store(link.files, &link.context.run).await?;
    let files = content.files().cloned().collect();
    answered(
        FinishReason::Stop,
        content.take_text(),
        object.as_ref(),
        files,
    )
}

async fn conclude(link: &Link<'_>, task: &Task) -> Result<RemoteEnd, Failure> {
    let said = parts_of(&task.status);
    let gap = Part::text("\n\n");
    match task.status.state {
        TaskState::Completed => {
            let parts = match task.artifacts.as_deref().unwrap_or(&[]) {
                [] if task.status.message.is_some() => said.collect(),
                [] => {
                    let mut history = task.history.iter().flatten();
                    let last = history.rfind(|said| said.role == Role::Agent);
                    last.into_iter().flat_map(|said| &said.parts).collect()
                }
                artifacts => artifacts
                    .iter()
                    .flat_map(|artifact| [&gap].into_iter().chain(&artifact.parts))
                    .skip(1)
                    .collect(),
            };
            answer(link, parts).await
        }
        TaskState::InputRequired | TaskState::AuthRequired => {
            ask(link, &task.status).map(RemoteEnd::Paused)
        }
        ref state => Err(failed(format!(
            "the remote task ended as {}: {}",
            json!(state),
            text_of(link, said)
        ))),
    }
}

/// Other agents explain in words what they wait for.
fn ask(link: &Link<'_>, status: &TaskStatus) -> Result<RemoteAsk, Failure> {
    let text = text_of(link, parts_of(status));
    if text.len() > MAX_OUTPUT_BYTES {
        return Err(failed(format!(
            "its question is over the limit of {MAX_OUTPUT_BYTES} bytes"
        )));
    }
    let in_words = || {
        let (kind, tool_name, key) = match status.state {
            TaskState::InputRequired => (
                ApprovalKind::Question,
                retinue_config::builtin_tools::ASK_QUESTION,
                "question",
            ),
            _ => (ApprovalKind::Tool, "authorize", "request"),
        };
        RemoteAsk {
            remote_id: String::new(),
            kind,
            tool_name: tool_name.to_owned(),
            arguments_json: json!({ key: text }).to_string(),
            question: (kind == ApprovalKind::Question).then(|| Question {
                text,
                options: Vec::new(),
                allow_free_text: true,
            }),
            subagent_path: Vec::new(),
            roles: Vec::new(),
        }
    };
    Ok(RemoteAsk {
        remote_id: pause_id(status),
        ..our_ask(status).unwrap_or_else(in_words)
    })
}

fn reply_to(status: &TaskStatus, kind: ApprovalKind, decision: &Decision) -> Vec<Part> {
    if let Some(asked) = our_ask(status) {
        let mut data = decision_json(kind, decision);
        data["approvalId"] = asked.remote_id.into();
        return vec![Part::data(data)];
    }
    let word = if decision.approved {
        "Approved."
    } else {
        "Rejected."
    };
    vec![Part::text(decision.result.clone().unwrap_or_else(|| {
        format!("{word} {}", decision.note).trim_end().to_owned()
    }))]
}
