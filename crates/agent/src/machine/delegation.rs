//! Starting sub-agents, by the `task` tool or a delegate tool, and turning their ends into results.

use retinue_config::{Delegate, TASK_TOOLS};
use retinue_proto::{
    Code, Failure,
    api::{FinishReason, Subagent},
    ids,
    mesh::{
        Brief, CallResult, Opening, Outcome, Prefix, RegisteredAgent, Spawn, TaskSpawned,
        entry::Kind,
    },
    queue,
};
use serde_json::json;

use super::{
    Halt, Machine,
    calls::{Checked, Progress},
};
use crate::{
    Delegation,
    results::{self, Refusal},
};

/// What differs between the ways to start a sub-agent.
#[derive(Default)]
struct Order {
    agent: String,
    task_id: String,
    description: String,
    background: bool,
    max_steps: Option<u32>,
    opening: Opening,
    resumes: Option<Prefix>,
    /// Its definition, if a catalog supplied one.
    supplied: Option<RegisteredAgent>,
}

impl Machine {
    pub(super) fn may_delegate(&self) -> bool {
        self.depth() < self.run.max_subagent_depth
    }

    pub(super) fn start_task(&mut self, checked: &Checked<'_>) -> Progress {
        let mut order = Order {
            agent: checked.text("agent").unwrap_or_default().to_owned(),
            task_id: format!("task_{}", self.log.last_task_number + 1),
            description: results::label(checked.text("description").unwrap_or_default()),
            background: checked.arguments.value["background"] == true,
            opening: Opening {
                input: prompt(checked.text("prompt"))?,
                ..Opening::default()
            },
            ..Order::default()
        };
        match (checked.text("mode"), checked.text("taskId")) {
            (Some("new"), _) | (None, None) => {}
            (Some(mode), None) => {
                let cause = format!("Mode '{mode}' needs the taskId of an earlier task.");
                return Err(Refusal::from(Code::ToolArgumentsInvalid.because(cause))
                    .with("property", "taskId")
                    .into());
            }
            (Some("fork"), Some(task_id)) => {
                order.opening.base = Some(self.finished_task(task_id, &order.agent)?);
                if self
                    .team
                    .member(&order.agent)
                    .is_some_and(|member| member.agent.remote().is_some())
                {
                    let cause = "A remote sub-agent's task cannot be forked. Resume it, or start a new one.";
                    return Err(Code::ToolArgumentsInvalid.because(cause).into());
                }
            }
            (_, Some(task_id)) => {
                order.resumes = Some(self.finished_task(task_id, &order.agent)?);
                task_id.clone_into(&mut order.task_id);
            }
        }
        order.supplied = self.resolve_in_catalog(checked.id, &order.agent)?;
        self.spawn(checked, order)
    }

    pub(super) fn start_delegate(
        &mut self,
        checked: &Checked<'_>,
        delegate: &Delegate,
    ) -> Progress {
        if self.depth() >= delegate.max_depth {
            let cause = format!(
                "Delegation is already {} levels deep (max_depth). Do this yourself.",
                self.depth()
            );
            return Err(Code::SubagentDepthExceeded.because(cause).into());
        }
        let input = if is_plain_prompt(&checked.arguments.value) {
            prompt(checked.text("prompt"))?
        } else {
            checked.arguments.json.clone()
        };
        // The commit that creates the child is the next record, and the child's history includes
        // it.
        let history = Prefix {
            conversation: self.brief.conversation.clone(),
            length: self.length + 1,
        };
        let order = Order {
            agent: delegate.agent.clone(),
            task_id: checked.id.to_owned(),
            description: checked.call.name.clone(),
            max_steps: delegate.max_steps,
            opening: Opening {
                input,
                base: delegate.full_history.then_some(history),
                images: Vec::new(),
            },
            ..Order::default()
        };
        self.spawn(checked, order)
    }

    pub(super) fn task(&self, task_id: &str) -> Result<&Delegation, Refusal> {
        self.log.tasks.get(task_id).ok_or_else(|| {
            let cause = format!(
                "There is no task '{}' in this conversation.",
                results::label(task_id)
            );
            Code::SubagentTaskNotFound.because(cause).into()
        })
    }

    fn finished_task(&self, task_id: &str, agent: &str) -> Result<Prefix, Refusal> {
        let task = self.task(task_id)?;
        let conversation = task.conversation();
        let failure = if task.spawned.agent != agent {
            Code::SubagentTaskNotFound.because(format!(
                "Task '{task_id}' belongs to '{}', not '{agent}'.",
                task.spawned.agent
            ))
        } else if task.ended.is_none() {
            let advice = "Wait for it with agent_await or stop it with agent_cancel first.";
            Code::SubagentTaskBusy.because(format!("Task '{task_id}' is still running. {advice}"))
        } else if conversation.length == u32::MAX {
            Code::SubagentTaskNotFound.because(format!(
                "Task '{task_id}' was abandoned and cannot be continued."
            ))
        } else {
            return Ok(conversation);
        };
        Err(Refusal::from(failure).with("taskId", task_id))
    }

    fn spawn(&mut self, checked: &Checked<'_>, order: Order) -> Progress {
        // No mode reaches another deployment.
        if self
            .team
            .member(&order.agent)
            .is_some_and(|member| member.agent.remote().is_some())
        {
            self.refuse_while_planning()?;
        }
        let Order {
            agent,
            task_id,
            description,
            background,
            max_steps,
            opening,
            resumes,
            supplied,
        } = order;
        let Prefix {
            conversation,
            length,
        } = resumes.unwrap_or_else(|| Prefix {
            conversation: ids::conversation(&self.run.id, self.task, checked.call.number),
            length: 0,
        });
        let parent = self.team.local(&self.log.turn.agent);
        let registered = supplied.is_some()
            || self
                .team
                .member(&agent)
                .is_some_and(|member| member.agent.registered);
        let pool = self
            .team
            .member(&agent)
            .and_then(|member| member.agent.pool.as_deref());
        let inherited = self
            .brief
            .supplied
            .iter()
            .filter(|earlier| supplied.is_none() || earlier.name != agent);
        let subagent = Subagent {
            name: agent.clone(),
            depth: self.depth() + 1,
            tool_call_id: checked.id.to_owned(),
            description: description.clone(),
            parent: self.brief.subagent.clone().map(Box::new),
            task_id: task_id.clone(),
        };
        let brief = Brief {
            agent: agent.clone(),
            subagent: Some(subagent),
            queue: queue::task(
                pool.unwrap_or(queue::DEFAULT_POOL),
                if registered {
                    queue::REGISTERED
                } else {
                    &agent
                },
            ),
            conversation: conversation.clone(),
            background_slots: parent
                .filter(|_| background)
                .map_or(0, |parent| parent.max_background),
            max_steps,
            tool_concurrency: parent.and_then(|parent| self.tool_concurrency(parent)),
            call_path: self.call_path(checked.call.number),
            overseers: self
                .overseers()
                .iter()
                .map(|agent| agent.name.clone())
                .collect(),
            supplied: inherited.cloned().chain(supplied.clone()).collect(),
        };
        self.draft.spawns.push(Spawn {
            brief: Some(brief),
            opening: Some(opening),
            length,
        });
        let call_id = checked.id.to_owned();
        let spawned = TaskSpawned {
            call_id,
            task_id: task_id.clone(),
            agent,
            description,
            background,
            conversation,
        };
        self.record_now(Kind::TaskSpawned(spawned));
        self.follow_task(checked.id, &checked.call.name, &task_id)
    }

    pub(super) fn call_path(&self, call_number: u32) -> Vec<u32> {
        self.brief
            .call_path
            .iter()
            .copied()
            .chain([call_number])
            .collect()
    }

    /// The result of the call that started a task, once there is one.
    pub(super) fn follow_task(
        &mut self,
        call_id: &str,
        tool_name: &str,
        task_id: &str,
    ) -> Progress {
        let task = self.task(task_id)?;
        if task.spawned.background {
            return Ok(results::success(
                call_id,
                tool_name,
                self.background_receipt(task_id)?,
            ));
        }
        let task = if task.ended.is_some() {
            Some(self.screened_task(task_id)?)
        } else {
            None
        };
        let Some((task, outcome)) = task.as_ref().and_then(|task| Some((task, task.outcome()?)))
        else {
            self.wait.calls.push(call_id.to_owned());
            return Err(Halt::Wait);
        };
        if let Some(failure) = task.failure() {
            return Ok(results::failure(
                call_id,
                tool_name,
                Refusal::from(failure).with("taskId", task_id),
            ));
        }
        let (content, footer_bytes) = if tool_name == TASK_TOOLS[0] && task_id != call_id {
            task.answer(outcome)
        } else {
            (delegate_answer(outcome), 0)
        };
        Ok(CallResult {
            footer_bytes: footer_bytes as u32,
            ..results::success(call_id, tool_name, content)
        })
    }
}

fn prompt(text: Option<&str>) -> Result<String, Refusal> {
    let missing = || {
        Code::ToolArgumentsInvalid
            .because("The prompt is empty, and it is all that the sub-agent sees.")
    };
    text.filter(|text| !text.trim().is_empty())
        .map(str::to_owned)
        .ok_or_else(|| Refusal::from(missing()).with("property", "prompt"))
}

fn final_text(outcome: &Outcome) -> &str {
    outcome.object_json.as_ref().unwrap_or(&outcome.text)
}

fn delegate_answer(outcome: &Outcome) -> String {
    let usage = outcome.usage.clone().unwrap_or_default();
    let usage = json!({
        "inputTokens": usage.input_tokens,
        "outputTokens": usage.output_tokens,
        "totalTokens": usage.total_tokens(),
        "modelCalls": usage.model_calls,
    });
    json!({ "text": final_text(outcome), "usage": usage }).to_string()
}

impl Delegation {
    /// The task's final text with its footer, and the footer's length in bytes.
    pub(crate) fn answer(&self, outcome: &Outcome) -> (String, usize) {
        let TaskSpawned { agent, task_id, .. } = &self.spawned;
        let whose = match outcome.remote_session.as_str() {
            "" => format!("sub-agent '{agent}': {} step(s)", outcome.steps),
            session => format!("remote sub-agent '{agent}': session '{session}'"),
        };
        let footer = format!(
            "\n\n[{whose}, finish reason '{}', taskId '{task_id}']",
            outcome.finish_reason().word()
        );
        (format!("{}{footer}", final_text(outcome)), footer.len())
    }

    /// Why the task ended without an answer.
    pub(crate) fn failure(&self) -> Option<Failure> {
        let outcome = self
            .outcome()
            .filter(|outcome| !outcome.finish_reason().answered())?;
        let (code, what) = match (
            outcome.finish_reason(),
            outcome.error.clone().map(Failure::from),
        ) {
            (FinishReason::Aborted, _) => (Code::Cancelled, "was cancelled".to_owned()),
            (FinishReason::MaxSteps, _) => (
                Code::SubagentFailed,
                format!(
                    "used all {} of its steps (max_steps) without an answer",
                    outcome.steps
                ),
            ),
            (
                _,
                Some(Failure {
                    code: code @ (Code::RemoteUnauthorized | Code::RemoteRequestFailed),
                    message,
                }),
            ) => (code, format!("failed: {message}")),
            (_, Some(failure)) => (Code::SubagentFailed, format!("failed: {failure}")),
            (reason, None) => (
                Code::SubagentFailed,
                format!("ended with finish reason '{}'", reason.word()),
            ),
        };
        Some(code.because(format!(
            "Sub-agent '{}' (taskId '{}') {what}",
            self.spawned.agent, self.spawned.task_id
        )))
    }
}

/// Whether a delegate tool passes on only its `prompt`. One with a schema of its own passes its
/// arguments on whole.
pub(super) fn is_plain_prompt(arguments: &serde_json::Value) -> bool {
    arguments.as_object().is_some_and(|keys| keys.len() == 1) && arguments["prompt"].is_string()
}
