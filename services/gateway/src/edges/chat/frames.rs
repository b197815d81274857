//! Events and messages in the chat protocol's JSON.

use retinue_proto::{
    Failure,
    api::{
        Approval, ApprovalKind, Error, Event, File, FinishReason, Message, Role, Run, Subagent,
        Task, Usage, event::Kind,
    },
};
use serde_json::{Value, json};

/// `None` for events that the protocol has no use for, or that the response frames itself.
pub(super) fn event(event: &Event) -> Option<Value> {
    let call = |kind, id, name| json!({ "type": kind, "toolCallId": id, "toolName": name });
    let body = match event.kind.as_ref()? {
        Kind::StepStart(start) => {
            json!({ "type": "step.start", "step": start.step, "agentName": start.agent })
        }
        Kind::TextDelta(delta) => json!({ "type": "text.delta", "text": delta.text }),
        Kind::ReasoningDelta(delta) => json!({ "type": "reasoning.delta", "text": delta.text }),
        Kind::TextDone(done) => json!({ "type": "text.done", "text": done.text }),
        Kind::ToolStart(start) => with(
            call("tool.start", &start.tool_call_id, &start.tool_name),
            "args",
            Some(parsed(&start.arguments_json)),
        ),
        Kind::ToolDone(done) => {
            let body = call("tool.done", &done.tool_call_id, &done.tool_name);
            with_files(
                with(body, "result", Some(done.result.as_str())),
                &done.files,
            )
        }
        Kind::ToolError(failed) => with(
            call("tool.error", &failed.tool_call_id, &failed.tool_name),
            "error",
            failed.error.as_ref().map(error),
        ),
        Kind::ApprovalRequested(approval) => approval_requested(approval),
        Kind::ApprovalDecided(approval) => {
            let decision = approval.decision.as_ref()?;
            json!({
                "type": "approval.decided",
                "approvalId": approval.id,
                "approved": decision.approved,
                "decidedBy": decision.decided_by,
            })
        }
        Kind::RunPaused(_) => json!({ "type": "run.paused" }),
        Kind::RunResumed(_) => json!({ "type": "run.resumed" }),
        Kind::Handoff(handoff) => {
            json!({
                "type": "handoff",
                "from": handoff.from,
                "to": handoff.to,
                "toolCallId": handoff.tool_call_id,
            })
        }
        Kind::ProviderRetry(retry) => {
            json!({
                "type": "provider.retry",
                "reason": retry.reason,
                "delayMs": retry.delay_ms,
                "model": retry.model,
            })
        }
        Kind::WaitStart(wait) => json!({
            "type": "wait.start",
            "kind": wait.kind().word(),
            "name": wait.name,
            "reason": wait.reason,
            "since": wait.since.map(|time| time.to_string()),
            "until": wait.until.map(|time| time.to_string()),
        }),
        Kind::WaitDone(done) => json!({
            "type": "wait.done",
            "kind": done.kind().word(),
            "name": done.name,
            "answered": done.answered,
        }),
        Kind::AgentDrift(drift) => json!({ "type": "agent.drift", "agentName": drift.agent }),
        Kind::StepDone(done) => {
            let body = json!({
                "type": "step.done",
                "step": done.step,
                "finishReason": done.finish_reason().word(),
            });
            with(body, "usage", done.usage.as_ref().map(usage))
        }
        Kind::ContextCompacted(compacted) => {
            json!({
                "type": "context.compacted",
                "prunedResults": compacted.pruned_results,
                "summary": compacted.summary,
                "notice": compacted.notice,
            })
        }
        Kind::Error(cause) => json!({ "type": "error", "error": error(cause) }),
        Kind::RunStart(_) | Kind::RunDone(_) | Kind::TaskStart(_) | Kind::TaskDone(_) => {
            return None;
        }
    };
    Some(with(
        with(body, "subagent", event.subagent.as_ref().map(subagent)),
        "timestamp",
        event.time.map(|time| time.to_string()),
    ))
}

/// The last frames of a response. Clients decide the last approval that they read, so the first
/// comes last.
pub(super) fn ending(end: Result<Run, Failure>) -> Vec<Value> {
    let run = match end {
        Ok(run) => run,
        Err(failure) => {
            let failed = Run {
                finish_reason: FinishReason::Error.into(),
                ..Run::default()
            };
            return vec![
                json!({ "type": "error", "error": error(&failure.into()) }),
                run_done(&failed),
            ];
        }
    };
    run.pending_approvals
        .iter()
        .rev()
        .map(approval_requested)
        .chain([run_done(&run)])
        .collect()
}

fn run_done(run: &Run) -> Value {
    let usage = usage(&run.usage.clone().unwrap_or_default());
    let body = json!({
        "type": "run.done",
        "finishReason": run.finish_reason().word(),
        "text": run.text,
        "agentName": run.agent_name,
        "steps": run.steps,
        "usage": usage,
    });
    let body = with_files(body, &run.files);
    let tasks = Some(&run.background_tasks).filter(|tasks| !tasks.is_empty());
    let body = with(
        body,
        "backgroundTasks",
        tasks.map(|tasks| tasks.iter().map(task).collect::<Value>()),
    );
    with(
        with(body, "object", run.object_json.as_deref().map(parsed)),
        "error",
        run.error.as_ref().map(error),
    )
}

pub(in crate::edges) fn approval_requested(approval: &Approval) -> Value {
    let body = json!({
        "type": "approval.requested",
        "approvalId": approval.id,
        "toolCallId": approval.tool_call_id,
        "toolName": approval.tool_name,
        "args": parsed(&approval.arguments_json),
        "requestedBy": approval.requested_by,
    });
    let body = with(
        body,
        "roles",
        Some(approval.roles.clone()).filter(|roles| !roles.is_empty()),
    );
    let question = approval.question.as_ref().map(|question| {
        let body = json!({ "text": question.text, "allowFreeText": question.allow_free_text });
        with(
            body,
            "options",
            Some(question.options.clone()).filter(|options| !options.is_empty()),
        )
    });
    let body = with(
        body,
        "kind",
        Some(approval.kind())
            .filter(|kind| *kind != ApprovalKind::Tool)
            .map(ApprovalKind::word),
    );
    with(
        with(body, "question", question),
        "subagentPath",
        Some(approval.subagent_path.clone()).filter(|path| !path.is_empty()),
    )
}

fn with_files(body: Value, files: &[File]) -> Value {
    let described = files.iter().map(retinue_proto::json::to_value);
    with(
        body,
        "files",
        (!files.is_empty()).then(|| described.collect::<Value>()),
    )
}

pub(super) fn message(message: &Message) -> Value {
    let role = match message.role() {
        Role::Assistant => "assistant",
        Role::Tool => "tool",
        Role::Note => "note",
        Role::User | Role::Unspecified => "user",
    };
    let calls = message.tool_calls.iter().map(
        |call| json!({ "id": call.id, "name": call.name, "args": parsed(&call.arguments_json) }),
    );
    let handoff = message
        .metadata
        .as_ref()
        .and_then(|metadata| metadata.handoff.as_ref());
    let body = json!({ "role": role, "content": message.content });
    let body = with_files(body, &message.files);
    let body = with(
        body,
        "toolCalls",
        (!message.tool_calls.is_empty()).then(|| calls.collect::<Value>()),
    );
    let body = with(
        body,
        "toolCallId",
        Some(message.tool_call_id.as_str()).filter(|id| !id.is_empty()),
    );
    let body = with(body, "isError", message.is_error.then_some(true));
    with(
        body,
        "metadata",
        handoff.map(|handoff| json!({ "handoff": { "from": handoff.from, "to": handoff.to } })),
    )
}

/// Figures that are not known are `null`.
fn usage(figures: &Usage) -> Value {
    let body = json!({
        "inputTokens": figures.input_tokens,
        "outputTokens": figures.output_tokens,
        "totalTokens": figures.total_tokens(),
        "cachedTokens": figures.cached_tokens,
        "reasoningTokens": figures.reasoning_tokens,
        "modelCalls": figures.model_calls,
        "costUsd": figures.cost_usd,
    });
    let body = with(
        body,
        "estimatedCalls",
        Some(figures.estimated_calls).filter(|calls| *calls > 0),
    );
    let by_model = figures
        .by_model
        .iter()
        .map(|(model, figures)| (model.clone(), usage(figures)));
    let body = with(
        body,
        "byModel",
        (!figures.by_model.is_empty()).then(|| by_model.collect::<Value>()),
    );
    with(body, "delegated", figures.delegated.as_deref().map(usage))
}

fn subagent(place: &Subagent) -> Value {
    let body = json!({
        "name": place.name,
        "depth": place.depth,
        "toolCallId": place.tool_call_id,
        "description": place.description,
        "taskId": place.task_id,
    });
    with(body, "parent", place.parent.as_deref().map(subagent))
}

fn task(task: &Task) -> Value {
    let body = json!({
        "taskId": task.task_id,
        "agent": task.agent,
        "status": task.status().word(),
        "elapsedMs": task.elapsed_ms,
    });
    with(
        body,
        "error",
        task.error.as_ref().map(|error| error.message.as_str()),
    )
}

fn error(error: &Error) -> Value {
    json!({ "message": error.message, "code": error.code })
}

/// Arguments that are not JSON are passed on as the text that they are.
fn parsed(json: &str) -> Value {
    serde_json::from_str(json).unwrap_or_else(|_| json.into())
}

fn with(mut object: Value, key: &str, value: Option<impl Into<Value>>) -> Value {
    if let Some(value) = value {
        object[key] = value.into();
    }
    object
}
