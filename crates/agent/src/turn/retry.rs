//! Going on with a turn that an earlier run left unfinished.

use std::task::{Poll, ready};

use retinue_config::Action;
use retinue_config::Hook;
use retinue_model::{
    Code, Conclusion, Content, EntryKind, LogRange, Opening, Prefix, StepStart, TaskEnded, TaskId,
    TurnRetried,
};
use serde_json::Value;

use crate::{
    Delegation,
    arguments::is_plain_prompt,
    catalog,
    context::Context,
    conversation::Phase,
    files,
    policy::Policies,
    progress::{Progress, done, halt},
    steps,
    tasks::{self, NewTask},
};

/// Returns how the turn ends, if it takes no more steps. `prompt` stands in for a message that was
/// lost before the guardrails had seen it.
pub(crate) fn begin(cx: &mut Context, mut prompt: Content) -> Option<Conclusion> {
    let agent = cx.agent_name().to_owned();
    cx.record(EntryKind::TurnRetried(TurnRetried {
        run_id: cx.scope.run.id.clone(),
        fingerprint: cx.scope.team.fingerprint(&agent),
        task: super::opening::task_start(&cx.scope, &agent),
        files: files::of_turn(cx),
    }));
    if let Some(conclusion) = &cx.log().turn.unannounced {
        return Some(conclusion.clone());
    }
    if cx.log().turn.withheld.is_some() {
        if prompt.text().is_empty() {
            let cause = "it was stopped before its prompt was stored; start a new task";
            return Some(Conclusion::failed(Code::SubagentFailed.because(cause)));
        }
        cx.withheld.set_input(Some(prompt.take_text()));
    }
    if cx.log().has_step_to_reopen() {
        let model = cx
            .agent()
            .map_or("", crate::model_call::own_model)
            .to_owned();
        let step = cx.log().turn.steps;
        cx.record(EntryKind::StepReopened(StepStart {
            step,
            agent,
            model,
            input: String::new(),
        }));
    }
    // Watchers hear of a call before they hear of its sub-agent.
    let calls = cx.log().open_calls();
    let delegated =
        calls.filter(|call| matches!(call.resumes_in.as_deref(), Some(Phase::Delegated(_))));
    for id in delegated.map(|call| call.id.clone()).collect::<Vec<_>>() {
        steps::open_call(cx, &id);
    }
    None
}

/// Has the sub-agents that were stopped with the earlier run go on too. One that cannot fails, and
/// the model hears of that as of any failure.
pub(crate) fn resume_tasks(cx: &mut Context) -> Poll<()> {
    while let Some(task) = cx.log().tasks.next_to_resume().cloned() {
        let LogRange::Prefix(conversation) = task.conversation() else {
            unreachable!("only a task whose end was read is resumed")
        };
        let length = conversation.length;
        match ready!(continuation(cx, &task, conversation)) {
            Ok(new) => tasks::spawn(
                cx,
                &task.origin.agent,
                task.call_id(),
                task.origin.call_number,
                new,
            ),
            Err(refusal) => cx.record(EntryKind::TaskEnded(TaskEnded {
                task_id: task.spawned.task_id,
                outcome: refusal.into_conclusion().into(),
                length,
                ended_at: cx.now,
            })),
        }
    }
    Poll::Ready(())
}

fn continuation(cx: &mut Context, task: &Delegation, conversation: Prefix) -> Progress<NewTask> {
    let Delegation {
        spawned, origin, ..
    } = task;
    let gone = || {
        Code::SubagentNotFound.because(format!(
            "'{}' can no longer give work to '{}'.",
            origin.agent, spawned.agent
        ))
    };
    let parent = cx
        .scope
        .team
        .member(&origin.agent)
        .ok_or_else(gone)?
        .clone();
    let mut new = NewTask {
        agent: spawned.agent.clone(),
        task_id: spawned.task_id.clone(),
        description: spawned.description.clone(),
        in_background: spawned.background,
        max_steps: None,
        opening: Opening::retry(),
        resumes: Some(conversation),
        supplied: None,
    };
    let is_of_a_delegate = spawned.task_id == TaskId::of_delegate(&spawned.call_id);
    if is_of_a_delegate {
        // Such a task is described by its tool's name.
        match parent
            .own_tool(&spawned.description)
            .map(|tool| &tool.action)
        {
            Some(Action::Delegate(delegate)) if delegate.agent == spawned.agent => {
                new.max_steps = delegate.max_steps
            }
            _ => return halt(gone()),
        }
    } else {
        let parent = parent.agent.local().ok_or_else(gone)?;
        if parent.catalog.is_none() && !parent.subagents.contains(&spawned.agent) {
            return halt(gone());
        }
        new.supplied = ready!(catalog::resolve(
            cx,
            &origin.agent,
            &spawned.call_id,
            &spawned.agent
        ))?;
    }
    // The log does not have what a hook made of such arguments.
    if let Some(json) = &origin.screened_arguments
        && !Policies::new(&cx.scope, &origin.agent).have_hook(Hook::BeforeTool)
    {
        let arguments = serde_json::from_str(json).unwrap_or(Value::Null);
        let prompt = arguments["prompt"]
            .as_str()
            .filter(|_| !is_of_a_delegate || is_plain_prompt(&arguments));
        new.opening.message = prompt.unwrap_or(json).into();
    }
    done(new)
}
