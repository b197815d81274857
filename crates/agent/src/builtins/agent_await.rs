//! `agent_await`: waits for background tasks, and returns their answers.

use std::{
    sync::LazyLock,
    task::{Poll, ready},
};

use indexmap::IndexSet;
use retinue_config::{Schema, builtin_tools};
use retinue_model::{CallId, CallResult, Code, Content, File, Millis, fair_share};
use serde_json::{Value, json};

use super::{Availability, Builtin, ResultSource, schema};
use crate::{
    Delegation,
    arguments::CheckedCall,
    context::Context,
    progress::{Progress, done, halt},
    results,
    tasks::{self, Tasks},
    workspace,
};

pub(super) static TOOL: Builtin = Builtin {
    name: builtin_tools::AGENT_AWAIT,
    description: "Waits for tasks that you started with `background: true`, and returns their \
        results. It starts nothing.",
    define: |abilities| (!abilities.subagents.is_empty()).then(|| INPUT.clone().into()),
    availability: Availability::WhereDelegationIsAllowed,
    result_source: ResultSource::Relayed,
    call,
};

static INPUT: LazyLock<Schema> = LazyLock::new(|| {
    let properties = json!({
        "taskId": { "type": "string" },
        "taskIds": { "type": "array", "items": { "type": "string" } },
        "timeoutMs": {
            "type": "integer",
            "minimum": 0,
            "description": "Stop waiting after this long; the tasks go on",
        },
    });
    schema(properties, &[])
});

/// Room for each `"result"` key, and for the object around the list.
const KEY_CHARS: usize = 16;
/// Room for saying where an answer is whole.
const POINTER_CHARS: usize = 140;

fn call(cx: &mut Context, tasks: &mut Tasks, checked: &CheckedCall<'_>) -> Progress<CallResult> {
    let arguments = &checked.arguments;
    let listed = arguments.value["taskIds"]
        .as_array()
        .filter(|ids| !ids.is_empty());
    let mut ids: IndexSet<_> = listed
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .collect();
    ids.extend(arguments.text("taskId"));
    if ids.is_empty() {
        return halt(Code::ToolArgumentsInvalid.because("Give taskId or taskIds."));
    }
    let awaited = ids
        .iter()
        .map(|id| tasks::find(cx, id))
        .collect::<Result<Vec<_>, _>>()?;

    let unfinished = awaited.iter().filter(|task| !task.has_ended());
    let unfinished: Vec<_> = unfinished.map(|task| task.call_id().clone()).collect();
    let timeout = arguments.value["timeoutMs"].as_f64();
    let deadline = timeout.map(|timeout| checked.call.opened_at.saturating_add(timeout as Millis));
    if !unfinished.is_empty() && deadline.is_none_or(|deadline| cx.now < deadline) {
        for call in unfinished {
            cx.outbox.wait_for_child(call);
        }
        if let Some(deadline) = deadline {
            cx.outbox.wake_at(deadline);
        }
        return Poll::Pending;
    }

    let awaited = awaited.into_iter().cloned().collect();
    let (awaited, mut statuses): (Vec<_>, Vec<_>) =
        ready!(tasks.statuses(cx, awaited)).into_iter().unzip();
    let files = ready!(add_answers(cx, &checked.call.id, &awaited, &mut statuses));
    for status in &mut statuses {
        if status["status"] == "running" || status["status"] == "queued" {
            status["status"] = "timeout".into();
        }
    }
    let content = match listed {
        Some(_) => json!({ "tasks": statuses }),
        None => statuses.swap_remove(0),
    };
    done(CallResult {
        capped: true,
        content: Content::with_files(content.to_string(), files),
        ..checked.result("")
    })
}

/// Each answer is cut by itself, so that the JSON around them and every footer stay whole. Returns
/// their files.
fn add_answers(
    cx: &mut Context,
    call: &CallId,
    tasks: &[Delegation],
    statuses: &mut [Value],
) -> Poll<Vec<File>> {
    let (Some(agent), Some(step)) = (cx.agent(), &cx.log().turn.step) else {
        return Poll::Ready(Vec::new());
    };
    let max_chars = agent.max_result_chars as usize;
    let added = KEY_CHARS + if agent.workspace { POINTER_CHARS } else { 0 };
    let frame = json!(statuses).to_string().len() + added * (tasks.len() + 1);
    // The step's cap never cuts a result below an even share of it.
    let even_share = agent.max_step_result_chars as usize / step.calls.len().max(1);

    let mut answers = Vec::new();
    for (task, status) in tasks.iter().zip(statuses) {
        if let Some(answer) = tasks::answer_of(task) {
            // The step's cap counts it as JSON, with its escapes.
            let size = json!(answer.text).to_string().chars().count();
            answers.push((task.call_id(), status, answer, size));
        }
    }
    let sizes = answers.iter().map(|(.., size)| *size).collect();
    let share = fair_share(sizes, even_share.saturating_sub(frame));
    let mut files = Vec::new();
    let mut is_waiting = false;
    for (started_by, status, answer, size) in answers {
        let unescaped_share = share.saturating_mul(answer.text.chars().count()) / size;
        let mut content = Content::from(answer.text.as_str());
        content.cut(unescaped_share.min(max_chars), answer.footer_bytes);
        let mut text = content.take_text();
        if text != answer.text {
            match workspace::keep_text(cx, call, started_by, |_| answer.text) {
                Poll::Ready(Some(path)) => text += &results::where_to_read_on(&path),
                Poll::Ready(None) => {}
                Poll::Pending => is_waiting = true,
            }
        }
        status["result"] = text.into();
        files.extend(answer.files);
    }
    if is_waiting {
        Poll::Pending
    } else {
        Poll::Ready(files)
    }
}
