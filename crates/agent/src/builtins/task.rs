//! `task`: gives work to a sub-agent, in a new conversation or in that of an earlier task.

use std::task::ready;

use retinue_config::builtin_tools;
use retinue_model::{CallResult, Code, LogRange, Opening, Prefix, TaskId};
use serde_json::json;

use super::{Abilities, Availability, Builtin, Definition, ResultSource, list_item, schema};
use crate::{
    arguments::CheckedCall,
    catalog,
    context::Context,
    conversation::Phase,
    files,
    progress::{Progress, halt},
    results::{self, Refusal},
    tasks::{self, NewTask, Tasks},
};

pub(super) static TOOL: Builtin = Builtin {
    name: builtin_tools::TASK,
    description: "Gives a task to a sub-agent and returns its answer. A new task needs only \
        `agent` and `prompt`.",
    define,
    availability: Availability::WhereDelegationIsAllowed,
    result_source: ResultSource::Relayed,
    call,
};

const RULES: &str = "Give a sub-agent work with the `task` tool. It sees only the prompt you give \
    it, so put in everything that it needs. Tasks that you start in one reply run in parallel. A \
    finished task can be resumed or forked by its taskId. Await background tasks with \
    `agent_await` before you answer, or their results are lost.";

const EARLIER_TASK: &str = "Leave this out for a new task. To continue a finished one, the id \
    that its result gave";

fn define(Abilities { subagents, .. }: &Abilities<'_>) -> Option<Definition> {
    if subagents.is_empty() {
        return None;
    }
    let names: Vec<_> = subagents.iter().map(|entry| &entry.name).collect();
    let properties = json!({
        "agent": { "type": "string", "enum": names },
        "prompt": {
            "type": "string",
            "description": "Everything that the sub-agent needs to know",
        },
        "description": { "type": "string", "description": "A label of 3 to 5 words" },
        "background": {
            "type": "boolean",
            "description": "Return at once and let it work meanwhile",
        },
        "taskId": { "type": "string", "description": EARLIER_TASK },
        "mode": {
            "type": "string",
            "enum": ["new", "resume", "fork"],
            "description": "With a taskId: `resume` continues that task, and `fork` a copy of it",
        },
    });
    let list: String = subagents
        .iter()
        .map(|entry| list_item(&entry.name, &entry.description))
        .collect();
    Some(Definition {
        input: schema(properties, &["agent", "prompt"]),
        instructions: Some(format!("## Available sub-agents\n{list}\n{RULES}")),
    })
}

fn call(cx: &mut Context, tasks: &mut Tasks, checked: &CheckedCall<'_>) -> Progress<CallResult> {
    let arguments = &checked.arguments;
    let agent = arguments.required_text("agent")?;
    let mut new = NewTask {
        agent: agent.to_owned(),
        task_id: cx.log().tasks.next_id(),
        description: arguments
            .text("description")
            .map_or_else(String::new, results::label),
        in_background: arguments.value["background"] == true,
        max_steps: None,
        opening: Opening::with(files::prompt_with_files(cx, tasks::prompt_of(checked)?)),
        resumes: None,
        supplied: None,
    };
    match (arguments.text("mode"), arguments.text("taskId")) {
        (Some("new"), _) | (None, None) => {}
        (Some(mode), None) => {
            let cause = format!("Mode '{mode}' needs the taskId of an earlier task.");
            let refusal = Refusal::from(Code::ToolArgumentsInvalid.because(cause));
            return halt(refusal.with("property", "taskId"));
        }
        (Some("fork"), Some(task_id)) => {
            new.opening.base = Some(finished_conversation(cx, task_id, agent)?);
            if cx.scope.team.is_remote(agent) {
                return halt(Code::ToolArgumentsInvalid.because(
                    "A remote sub-agent's task cannot be forked. Resume it, or start a new one.",
                ));
            }
        }
        (_, Some(task_id)) => {
            new.resumes = Some(finished_conversation(cx, task_id, agent)?);
            check_answer_is_taken(cx, task_id)?;
            new.task_id = TaskId::new(task_id);
        }
    }
    let parent = cx.agent_name().to_owned();
    new.supplied = ready!(catalog::resolve(cx, &parent, &checked.call.id, agent))?;
    tasks.start(cx, checked, new)
}

/// Another turn would take the place of the answer that an earlier call has yet to get.
fn check_answer_is_taken(cx: &Context, task_id: &str) -> Result<(), Refusal> {
    let started_by = tasks::find(cx, task_id)?.call_id();
    if !matches!(cx.log().phase(started_by), Some(Phase::Delegated(_))) {
        return Ok(());
    }
    let cause = format!("Task '{task_id}' has yet to answer an earlier call. Resume it later.");
    Err(Refusal::from(Code::SubagentTaskBusy.because(cause)).with("taskId", task_id))
}

fn finished_conversation(cx: &Context, task_id: &str, agent: &str) -> Result<Prefix, Refusal> {
    let task = tasks::find(cx, task_id)?;
    let owner = &task.spawned.agent;
    let failure = match task.conversation() {
        _ if owner != agent => Code::SubagentTaskNotFound.because(format!(
            "Task '{task_id}' belongs to '{owner}', not '{agent}'."
        )),
        LogRange::Prefix(prefix) => return Ok(prefix),
        LogRange::Whole(_) if task.has_ended() => Code::SubagentTaskNotFound.because(format!(
            "Task '{task_id}' was abandoned and cannot be continued."
        )),
        LogRange::Whole(_) => Code::SubagentTaskBusy.because(format!(
            "Task '{task_id}' is still running. \
             Wait for it with agent_await or stop it with agent_cancel first."
        )),
    };
    Err(Refusal::from(failure).with("taskId", task_id))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[test]
    fn a_task_cannot_be_resumed_while_an_earlier_call_has_yet_to_get_its_answer() {
        let mut cx = context(json!({ "subagents": ["helper"] }));
        let mut tasks = Tasks::default();
        let start = json!({ "agent": "helper", "prompt": "first" });
        let resume = json!({ "agent": "helper", "prompt": "second", "taskId": "task_1" });
        let ids = reply_with(&mut cx, &[("task", start), ("task", resume)]);
        assert!(call_builtin(&mut cx, &mut tasks, &ids[0]).is_pending());
        end_task(&mut cx, "task_1", "answer");
        let refused = ready(call_builtin(&mut cx, &mut tasks, &ids[1])).unwrap_err();
        assert!(
            format!("{refused:?}").contains("SubagentTaskBusy"),
            "{refused:?}"
        );
    }
}
