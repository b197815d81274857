//! `agent_cancel`: stops a task, and answers once it has stopped.

use std::{
    sync::LazyLock,
    task::{Poll, ready},
};

use retinue_config::{Schema, builtin_tools};
use retinue_model::CallResult;
use serde_json::json;

use super::{Availability, Builtin, ResultSource, schema};
use crate::{
    arguments::CheckedCall,
    context::Context,
    progress::{Progress, done},
    screening::input::screen_task,
    tasks::{self, Tasks},
};

pub(super) static TOOL: Builtin = Builtin {
    name: builtin_tools::AGENT_CANCEL,
    description: "Cancels a background task that you have started.",
    define: |abilities| (!abilities.subagents.is_empty()).then(|| INPUT.clone().into()),
    availability: Availability::WhereDelegationIsAllowed,
    result_source: ResultSource::Own,
    call,
};

static INPUT: LazyLock<Schema> =
    LazyLock::new(|| schema(json!({ "taskId": { "type": "string" } }), &["taskId"]));

fn call(cx: &mut Context, tasks: &mut Tasks, checked: &CheckedCall<'_>) -> Progress<CallResult> {
    let task = tasks::find(cx, checked.arguments.required_text("taskId")?)?.clone();
    if !task.has_ended() {
        tasks.cancel(cx, task.call_id());
        cx.outbox.wait_for_child(task.call_id().clone());
        cx.outbox.wake_on_any_child();
        return Poll::Pending;
    }
    let task = ready!(screen_task(cx, task));
    done(checked.result(ready!(tasks.status(cx, &task))))
}
