//! `agent_status`: how one task stands, or all of the turn's background tasks.

use std::{sync::LazyLock, task::ready};

use retinue_config::{Schema, builtin_tools};
use retinue_model::CallResult;
use serde_json::json;

use super::{Availability, Builtin, ResultSource, schema};
use crate::{
    arguments::CheckedCall,
    context::Context,
    progress::{Progress, done},
    tasks::{self, Tasks},
};

pub(super) static TOOL: Builtin = Builtin {
    name: builtin_tools::AGENT_STATUS,
    description: "Reports on a task that you have started, or on all your background tasks.",
    define: |abilities| (!abilities.subagents.is_empty()).then(|| INPUT.clone().into()),
    availability: Availability::WhereDelegationIsAllowed,
    result_source: ResultSource::Relayed,
    call,
};

static INPUT: LazyLock<Schema> =
    LazyLock::new(|| schema(json!({ "taskId": { "type": "string" } }), &[]));

fn call(cx: &mut Context, tasks: &mut Tasks, checked: &CheckedCall<'_>) -> Progress<CallResult> {
    let wanted = match checked.arguments.text("taskId") {
        Some(task_id) => vec![tasks::find(cx, task_id)?.clone()],
        None => cx.log().tasks.in_background().cloned().collect(),
    };
    let statuses = ready!(tasks.statuses(cx, wanted));
    let statuses: Vec<_> = statuses.into_iter().map(|(_, status)| status).collect();
    done(checked.result(json!({ "tasks": statuses })))
}
