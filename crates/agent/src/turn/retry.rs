//! Going on with a turn that an earlier run left unfinished.

use std::task::ready;

use retinue_config::Action;
use retinue_model::{
    Code, Conclusion, EntryKind, LogRange, Opening, StepStart, TaskId, TurnRetried,
};

use crate::{
    Delegation, catalog,
    context::Context,
    conversation::Phase,
    progress::{Progress, done},
    steps,
    tasks::{self, NewTask},
    team::Member,
};

/// Returns how the turn must end, if it cannot go on.
pub(crate) fn begin(cx: &mut Context) -> Option<Conclusion> {
    let agent = cx.agent_name().to_owned();
    cx.record(EntryKind::TurnRetried(TurnRetried {
        run_id: cx.scope.run.id.clone(),
        fingerprint: cx.scope.team.fingerprint(&agent),
        task: super::opening::task_start(&cx.scope, &agent),
    }));
    if cx.log().turn.withheld.is_some() {
        let cause = "it was stopped before its prompt was stored; start a new task";
        return Some(Conclusion::failed(Code::SubagentFailed.because(cause)));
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
    let calls = cx
        .log()
        .turn
        .step
        .iter()
        .flat_map(|step| step.calls.values());
    let delegated =
        calls.filter(|call| matches!(call.resumes_in.as_deref(), Some(Phase::Delegated(_))));
    for id in delegated.map(|call| call.id.clone()).collect::<Vec<_>>() {
        steps::open_call(cx, &id);
    }
    None
}

/// Has the sub-agents that were stopped with the earlier run go on too.
pub(crate) fn resume_tasks(cx: &mut Context, member: &Member) -> Progress<()> {
    while let Some(task) = cx.log().tasks.next_to_resume().cloned() {
        let new = ready!(continuation(cx, member, &task))?;
        tasks::spawn(cx, task.call_id(), task.call_number, new);
    }
    done(())
}

fn continuation(cx: &mut Context, member: &Member, task: &Delegation) -> Progress<NewTask> {
    let spawned = &task.spawned;
    let mut new = NewTask {
        agent: spawned.agent.clone(),
        task_id: spawned.task_id.clone(),
        description: spawned.description.clone(),
        in_background: spawned.background,
        max_steps: None,
        opening: Opening::retry(),
        resumes: match task.conversation() {
            LogRange::Prefix(prefix) => Some(prefix),
            LogRange::Whole(_) => unreachable!("only a task whose end was read is resumed"),
        },
        supplied: None,
    };
    if spawned.task_id != TaskId::of_delegate(&spawned.call_id) {
        new.supplied = ready!(catalog::resolve(cx, &spawned.call_id, &spawned.agent))?;
    } else if let Some(call) = cx.log().call(&spawned.call_id)
        && let Some(Action::Delegate(delegate)) =
            member.own_tool(&call.name).map(|tool| &tool.action)
    {
        new.max_steps = delegate.max_steps;
    }
    done(new)
}
