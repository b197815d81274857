//! Starting sub-agents, following them, and turning their ends into results.

use std::{
    collections::{HashMap, HashSet},
    mem,
    task::{Poll, ready},
};

use retinue_model::{
    CallId, CallResult, ChildReport, Code, Content, DEFAULT_POOL, EntryKind, File, Opening,
    Outcome, Placement, Prefix, Queue, RegisteredAgent, Spawn, Subagent, TaskId, TaskSpawned,
    TaskSpec, Usage,
};
use serde_json::{Value, json};

use crate::{
    Delegation,
    arguments::CheckedCall,
    context::Context,
    context::Scope,
    conversation::Call,
    permissions,
    policy::Policies,
    progress::{Progress, done},
    results::{self, Refusal},
    screening::input::screen_task,
};

const MAX_IDS_IN_ERROR: usize = 50;

/// What this claim knows of the task's children beyond the log.
#[derive(Debug, Default)]
pub(crate) struct Tasks {
    cancelled: HashSet<CallId>,
    has_asked_for_reports: bool,
    /// The store's account of the children. It is fresh for one poll.
    reports: HashMap<CallId, ChildReport>,
}

/// What differs between the ways to start a sub-agent.
pub(crate) struct NewTask {
    pub agent: String,
    pub task_id: TaskId,
    pub description: String,
    pub in_background: bool,
    pub max_steps: Option<u32>,
    pub opening: Opening,
    /// The conversation of the earlier task that it goes on with.
    pub resumes: Option<Prefix>,
    /// Its definition, if a catalog supplied one.
    pub supplied: Option<RegisteredAgent>,
}

/// A task's final text with its footer, which a cut must keep.
pub(crate) struct TaskAnswer {
    pub text: String,
    pub footer_bytes: usize,
    pub files: Vec<File>,
}

impl Tasks {
    pub fn start(
        &mut self,
        cx: &mut Context,
        checked: &CheckedCall<'_>,
        new: NewTask,
    ) -> Progress<CallResult> {
        // A remote agent would not be bound by plan mode, so it cannot be used in that mode.
        if cx.scope.team.is_remote(&new.agent) {
            permissions::refuse_while_planning(cx)?;
        }
        let task_id = new.task_id.clone();
        let parent = cx.agent_name().to_owned();
        spawn(cx, &parent, &checked.call.id, checked.call.number, new);
        self.result_of(cx, checked.call, &task_id)
    }

    /// The result of the call that started a task, once there is one.
    pub fn result_of(
        &mut self,
        cx: &mut Context,
        call: &Call,
        task_id: &TaskId,
    ) -> Progress<CallResult> {
        let task = find(cx, task_id.as_str())?;
        let call_id = &call.id;
        let tool_name = &call.name;
        if task.spawned.background {
            let status = ready!(self.status(cx, &task.clone()));
            let receipt = json!({
                "taskId": status["taskId"],
                "status": status["status"],
                "agent": status["agent"],
            });
            return done(CallResult::success(call_id, tool_name, receipt.to_string()));
        }
        if !task.has_ended() {
            cx.outbox.wait_for_child(task.call_id().clone());
            return Poll::Pending;
        }
        let task = ready!(screen_task(cx, task.clone()));
        if let Some(failure) = task.failure() {
            let refusal = Refusal::from(failure).with("taskId", task_id.as_str());
            return done(results::failure(call_id, tool_name, refusal));
        }
        let Some(answer) = answer_of(&task) else {
            return Poll::Pending;
        };
        let footer_bytes = answer.footer_bytes as u32;
        done(CallResult {
            footer_bytes,
            ..CallResult::success(
                call_id,
                tool_name,
                Content::with_files(answer.text, answer.files),
            )
        })
    }

    /// How a task stands, as a model is told. Only the store knows that of an unfinished one.
    pub fn status(&mut self, cx: &mut Context, task: &Delegation) -> Poll<Value> {
        let known = task.describe(cx.now);
        let mut status = json!({
            "taskId": known.task_id,
            "agent": known.agent,
            "status": known.status().word(),
            "elapsedMs": known.elapsed_ms,
        });
        if let Some(error) = known.error {
            status["error"] = error.message.into();
        }
        if task.has_ended() {
            return Poll::Ready(status);
        }
        let Some(report) = self.reports.get(task.call_id()) else {
            self.has_asked_for_reports = true;
            cx.outbox.ask_for_child_reports();
            return Poll::Pending;
        };
        status["status"] = report.status.word().into();
        if let Some(approval) = &report.awaits {
            status["approvalId"] = approval.id.as_str().into();
            status["toolName"] = approval.tool_name.as_str().into();
        }
        Poll::Ready(status)
    }

    /// The same for several, each with the task as the guardrails have left it.
    pub fn statuses(
        &mut self,
        cx: &mut Context,
        tasks: Vec<Delegation>,
    ) -> Poll<Vec<(Delegation, Value)>> {
        // All are screened at once, and not each after the one before.
        let screened: Vec<_> = tasks
            .into_iter()
            .map(|task| screen_task(cx, task))
            .collect();
        if screened.iter().any(Poll::is_pending) {
            return Poll::Pending;
        }
        let mut statuses = Vec::new();
        for task in screened {
            let task = ready!(task);
            let status = ready!(self.status(cx, &task));
            statuses.push((task, status));
        }
        Poll::Ready(statuses)
    }

    /// Asks the store once to cancel the task that this call started.
    pub fn cancel(&mut self, cx: &mut Context, started_by: &CallId) {
        if self.cancelled.insert(started_by.clone()) {
            cx.outbox.cancel_child(started_by.clone());
        }
    }

    /// From the reply to a commit.
    pub fn take_reports(&mut self, reports: Vec<ChildReport>) {
        if mem::take(&mut self.has_asked_for_reports) {
            self.reports = reports
                .into_iter()
                .map(|report| (report.call_id.clone(), report))
                .collect();
        }
    }

    pub fn end_poll(&mut self) {
        self.reports.clear();
    }
}

/// Creates the task that a call of the agent `parent` starts. `call_number` is that call's place in
/// the turn.
pub(crate) fn spawn(
    cx: &mut Context,
    parent: &str,
    call_id: &CallId,
    call_number: u32,
    new: NewTask,
) {
    let spec = spec_of(&cx.scope, parent, call_id, call_number, &new);
    cx.record_now(EntryKind::TaskSpawned(TaskSpawned {
        call_id: call_id.clone(),
        task_id: new.task_id,
        agent: new.agent,
        description: new.description,
        background: new.in_background,
        conversation: spec.conversation.clone(),
    }));
    let length = new.resumes.map_or(0, |earlier| earlier.length);
    cx.outbox.spawn(Spawn {
        spec,
        opening: new.opening,
        length,
    });
}

pub(crate) fn find<'a>(cx: &'a Context, task_id: &str) -> Result<&'a Delegation, Refusal> {
    cx.log().task(task_id).ok_or_else(|| {
        let cause = format!(
            "There is no task '{}' in this conversation.",
            results::label(task_id)
        );
        let ids = cx.log().tasks().map(|task| &task.spawned.task_id);
        let ids: Vec<_> = ids
            .filter(|id| id.number().is_some())
            .map(TaskId::as_str)
            .collect();
        let newest = &ids[ids.len().saturating_sub(MAX_IDS_IN_ERROR)..];
        Refusal::from(Code::SubagentTaskNotFound.because(cause)).with("available", newest)
    })
}

/// The `prompt` argument of a call that starts a task.
pub(crate) fn prompt_of<'a>(checked: &'a CheckedCall<'_>) -> Result<&'a str, Refusal> {
    checked
        .arguments
        .text("prompt")
        .filter(|text| !text.trim().is_empty())
        .ok_or_else(|| {
            let cause = "The prompt is empty, and it is all that the sub-agent sees.";
            Refusal::from(Code::ToolArgumentsInvalid.because(cause)).with("property", "prompt")
        })
}

/// `None` unless the task has answered.
pub(crate) fn answer_of(task: &Delegation) -> Option<TaskAnswer> {
    let outcome = task
        .outcome()
        .filter(|outcome| outcome.finish_reason().answered())?;
    let TaskSpawned {
        agent,
        task_id,
        call_id,
        ..
    } = &task.spawned;
    if *task_id == TaskId::of_delegate(call_id) {
        return Some(TaskAnswer {
            text: delegate_answer(outcome),
            footer_bytes: 0,
            files: outcome.files.clone(),
        });
    }
    let whose = match &outcome.remote_session {
        None => format!("sub-agent '{agent}': {} step(s)", outcome.steps),
        Some(session) => format!("remote sub-agent '{agent}': session '{session}'"),
    };
    let reason = outcome.finish_reason().word();
    let footer = format!("\n\n[{whose}, finish reason '{reason}', taskId '{task_id}']");
    Some(TaskAnswer {
        text: format!("{}{footer}", outcome.answer()),
        footer_bytes: footer.len(),
        files: outcome.files.clone(),
    })
}

fn delegate_answer(outcome: &Outcome) -> String {
    let usage = outcome.usage.unwrap_or(Usage::UNKNOWN);
    let usage = json!({
        "inputTokens": usage.input_tokens,
        "outputTokens": usage.output_tokens,
        "totalTokens": usage.total_tokens(),
        "modelCalls": usage.model_calls,
    });
    json!({ "text": outcome.answer(), "usage": usage }).to_string()
}

fn spec_of(
    scope: &Scope,
    parent: &str,
    call_id: &CallId,
    call_number: u32,
    new: &NewTask,
) -> TaskSpec {
    let settings = scope.team.local(parent);
    let known = scope.team.member(&new.agent).map(|member| &member.agent);
    let pool = known
        .and_then(|agent| agent.pool.as_deref())
        .unwrap_or(DEFAULT_POOL);
    let is_registered = new.supplied.is_some() || known.is_some_and(|agent| agent.registered);
    let mut supplied = scope.spec.supplied.clone();
    if let Some(definition) = &new.supplied {
        supplied.retain(|earlier| earlier.name != definition.name);
        supplied.push(definition.clone());
    }
    TaskSpec {
        agent: new.agent.clone(),
        subagent: Some(Subagent {
            name: new.agent.clone(),
            depth: scope.spec.depth() + 1,
            call_id: call_id.clone(),
            task_id: new.task_id.clone(),
            description: new.description.clone(),
            parent: scope.spec.subagent.clone().map(Box::new),
        }),
        queue: match is_registered {
            true => Queue::registered_tasks(pool),
            false => Queue::tasks(pool, &new.agent),
        },
        conversation: match &new.resumes {
            Some(earlier) => earlier.conversation.clone(),
            None => scope.run.id.conversation(scope.task, call_number),
        },
        placement: match settings {
            Some(parent) if new.in_background => Placement::Background {
                slots: parent.max_background,
            },
            _ => Placement::Foreground,
        },
        max_steps: new.max_steps,
        tool_concurrency: settings
            .and_then(|parent| parent.tool_concurrency.or(scope.spec.tool_concurrency)),
        call_path: scope.call_path(call_number),
        ancestors: Policies::new(scope, parent)
            .agents()
            .iter()
            .map(|agent| agent.name.clone())
            .collect(),
        supplied,
    }
}

#[cfg(test)]
mod tests {
    use retinue_model::TaskStatus;

    use super::*;
    use crate::testing::*;

    fn start(arguments: Value) -> (Context, Tasks, CallId) {
        let mut cx = context(json!({ "subagents": ["helper"] }));
        let mut tasks = Tasks::default();
        let id = reply_with(&mut cx, &[("task", arguments)]).remove(0);
        assert!(call_builtin(&mut cx, &mut tasks, &id).is_pending());
        (cx, tasks, id)
    }

    #[test]
    fn a_foreground_call_waits_for_its_task_and_gets_the_answer_with_a_footer() {
        let (mut cx, mut tasks, id) = start(json!({ "agent": "helper", "prompt": "work" }));
        let retinue_model::Next::Park(wait) = commit(&mut cx).next else {
            panic!("not parked")
        };
        let call = cx.log().call(&id).unwrap().clone();
        assert_eq!(wait.children, [id]);

        end_task(&mut cx, "task_1", "found it");
        let result = ready(tasks.result_of(&mut cx, &call, &TaskId::numbered(1))).unwrap();
        assert!(
            result
                .content
                .text()
                .starts_with("found it\n\n[sub-agent 'helper'")
        );
        assert_eq!(
            result.footer_bytes as usize,
            result.content.text().len() - "found it".len()
        );
    }

    #[test]
    fn the_stores_report_on_a_background_task_is_believed_for_one_poll() {
        let (mut cx, mut tasks, call_id) =
            start(json!({ "agent": "helper", "prompt": "work", "background": true }));
        assert!(commit(&mut cx).report_children);
        let task = find(&cx, "task_1").unwrap().clone();

        tasks.take_reports(vec![ChildReport {
            call_id,
            status: TaskStatus::Queued,
            awaits: None,
        }]);
        assert_eq!(ready(tasks.status(&mut cx, &task))["status"], "queued");
        tasks.end_poll();
        assert!(tasks.status(&mut cx, &task).is_pending());
    }
}
