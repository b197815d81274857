//! Runs and their events as A2A's tasks and updates.

use a2a::{
    Artifact, Message, Part, Role, StreamResponse, Task, TaskArtifactUpdateEvent, TaskState,
    TaskStatus, TaskStatusUpdateEvent,
};
use retinue_proto::{
    api::{self, Event, FinishReason, Run, RunState, event::Kind},
    exact,
    time::{self, Timestamp},
};

use crate::edges::{chat, progress_line};

/// A run that was started some other way may have no session.
pub(super) fn context_id(run: &Run) -> String {
    if run.session_id.is_empty() {
        &run.id
    } else {
        &run.session_id
    }
    .clone()
}

/// A paused run's state is that of its first approval, which the run must therefore list.
pub(super) fn state(run: &Run) -> TaskState {
    match (run.state(), run.finish_reason()) {
        (RunState::Queued, _) => TaskState::Submitted,
        (RunState::Paused, _)
            if run
                .pending_approvals
                .first()
                .is_some_and(|first| first.kind().needs_answer()) =>
        {
            TaskState::InputRequired
        }
        (RunState::Paused, _) => TaskState::AuthRequired,
        (RunState::Done, FinishReason::Aborted) => TaskState::Canceled,
        (RunState::Done, FinishReason::Guardrail) => TaskState::Rejected,
        (RunState::Done, reason) if reason.answered() => TaskState::Completed,
        (RunState::Done, _) => TaskState::Failed,
        _ => TaskState::Working,
    }
}

/// When its status was last set, as far as a list of runs tells.
pub(super) fn updated_at(run: &Run) -> time::Millis {
    run.finished_at.or(run.created_at).map_or(0, time::millis)
}

fn message(run: &Run, message_id: String, role: Role, parts: Vec<Part>) -> Message {
    Message {
        message_id,
        context_id: Some(context_id(run)),
        task_id: Some(run.id.clone()),
        ..Message::new(role, parts)
    }
}

fn data(value: serde_json::Value) -> Part {
    Part {
        metadata: exact::keep(&value),
        ..Part::data(value)
    }
}

fn status_at(at: Option<Timestamp>, state: TaskState, message: Option<Message>) -> TaskStatus {
    TaskStatus {
        state,
        message,
        timestamp: at
            .and_then(|at| std::time::SystemTime::try_from(at).ok())
            .map(Into::into),
    }
}

fn status(run: &Run) -> TaskStatus {
    let state = state(run);
    let said = match (&state, run.pending_approvals.first()) {
        (TaskState::InputRequired | TaskState::AuthRequired, Some(first)) => {
            let decision = serde_json::json!({ "approvalId": first.id, "approved": true });
            let advice = format!(
                "\nA reviewer can decide in Retinue, or you can send this task the data part \
                 {decision}."
            );
            let text = Part::text(
                first.describe()
                    + if state == TaskState::AuthRequired {
                        &advice
                    } else {
                        ""
                    },
            );
            Some(message(
                run,
                first.id.clone(),
                Role::Agent,
                vec![text, data(chat::approval_requested(first))],
            ))
        }
        (TaskState::Failed | TaskState::Rejected, _) => Some(message(
            run,
            format!("{}_end", run.id),
            Role::Agent,
            vec![Part::text(run.describe_failure())],
        )),
        _ => None,
    };
    status_at(Some(time::timestamp(updated_at(run))), state, said)
}

fn answer_of(part: Part) -> Artifact {
    Artifact {
        artifact_id: "answer".to_owned(),
        name: None,
        description: None,
        parts: vec![part],
        metadata: None,
        extensions: None,
    }
}

fn answer(run: &Run) -> Option<Artifact> {
    let object = || {
        run.object_json
            .as_deref()
            .and_then(|json| serde_json::from_str(json).ok())
    };
    (state(run) == TaskState::Completed)
        .then(|| answer_of(object().map_or_else(|| Part::text(&run.text), data)))
}

/// The history is the last `history_length` texts of the run's own turn, if the run holds its
/// messages.
pub(super) fn task(run: &Run, history_length: usize) -> Task {
    let turn = run
        .messages
        .iter()
        .rposition(|message| message.role() == api::Role::User)
        .unwrap_or(0);
    let texts = run
        .messages
        .iter()
        .enumerate()
        .skip(turn)
        .filter(|(_, said)| matches!(said.role(), api::Role::User | api::Role::Assistant))
        .filter(|(_, said)| !said.content.is_empty());
    let mut history: Vec<_> = texts
        .map(|(place, said)| {
            let role = if said.role() == api::Role::User {
                Role::User
            } else {
                Role::Agent
            };
            message(
                run,
                format!("{}_m{place}", run.id),
                role,
                vec![Part::text(&said.content)],
            )
        })
        .collect();
    history.drain(..history.len().saturating_sub(history_length));
    Task {
        id: run.id.clone(),
        context_id: context_id(run),
        status: status(run),
        artifacts: answer(run).map(|answer| vec![answer]),
        history: Some(history).filter(|history| !history.is_empty()),
        metadata: None,
    }
}

fn status_update(run: &Run, status: TaskStatus) -> StreamResponse {
    StreamResponse::StatusUpdate(TaskStatusUpdateEvent {
        task_id: run.id.clone(),
        context_id: context_id(run),
        status,
        metadata: None,
    })
}

/// What an update does to the answer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Piece {
    /// Starts it afresh.
    First,
    Next,
    /// Replaces it for good.
    Whole,
}

fn artifact_update(run: &Run, artifact: Artifact, piece: Piece) -> StreamResponse {
    StreamResponse::ArtifactUpdate(TaskArtifactUpdateEvent {
        task_id: run.id.clone(),
        context_id: context_id(run),
        artifact,
        append: Some(piece == Piece::Next),
        last_chunk: Some(piece == Piece::Whole),
        metadata: None,
    })
}

/// The lead's text streams into the answer, and each new attempt or step starts it afresh.
pub(super) fn update(run: &Run, event: &Event) -> Option<StreamResponse> {
    let working = |said| {
        Some(status_update(
            run,
            status_at(event.time, TaskState::Working, said),
        ))
    };
    match event.kind.as_ref()? {
        Kind::TextDelta(delta) if event.subagent.is_none() => {
            let piece = if delta.offset == 0 {
                Piece::First
            } else {
                Piece::Next
            };
            Some(artifact_update(
                run,
                answer_of(Part::text(&delta.text)),
                piece,
            ))
        }
        Kind::RunResumed(_) => working(None),
        Kind::StepStart(start) if start.step == 1 && event.subagent.is_none() => working(None),
        _ => {
            let parts = vec![Part::text(progress_line(event, &run.agent)?)];
            working(Some(message(
                run,
                format!("{}_e{}", run.id, event.number),
                Role::Agent,
                parts,
            )))
        }
    }
}

pub(super) fn settled(run: &Run) -> impl Iterator<Item = StreamResponse> + use<> {
    answer(run)
        .map(|answer| artifact_update(run, answer, Piece::Whole))
        .into_iter()
        .chain([status_update(run, status(run))])
}
