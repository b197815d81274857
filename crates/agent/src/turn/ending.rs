//! Ending a turn: a result for every open call, then a stop to every child.

use std::task::{Poll, ready};

use retinue_config::Hook;
use retinue_model::{
    CallId, CallResult, Code, Conclusion, EntryKind, FinishReason, Outcome, TurnEnded,
};

use super::remote;
use crate::{
    Delegation, approvals,
    context::Context,
    conversation::{Call, Phase},
    files, hooks,
    progress::{Halt, Progress, done, halt},
    results, screening, steps,
    tasks::Tasks,
};

/// A turn that takes no more steps.
#[derive(Debug)]
pub(crate) struct Ending {
    conclusion: Conclusion,
    has_told_remote: bool,
}

impl Ending {
    /// Closes the open step. The store's order to stop may replace an earlier conclusion this way.
    pub fn begin(cx: &mut Context, tasks: &mut Tasks, conclusion: Conclusion) -> Self {
        let calls = cx.log().turn.step.iter().flat_map(|step| step.calls.keys());
        for id in calls.cloned().collect::<Vec<_>>() {
            close_call(cx, tasks, &id, conclusion.finish_reason);
        }
        steps::end(cx, conclusion.finish_reason);
        cx.withheld.end_turn();
        cx.outbox.abandon_effects();
        cx.record_now(EntryKind::Concluded(conclusion.clone()));
        Self::resume(conclusion)
    }

    /// For a conclusion that is in the log already.
    pub fn resume(conclusion: Conclusion) -> Self {
        Self {
            conclusion,
            has_told_remote: false,
        }
    }

    /// Ready once the last child has stopped. It halts if a hook changes how the run ends.
    pub fn advance(&mut self, cx: &mut Context, tasks: &mut Tasks) -> Progress<Outcome> {
        let reason = self.conclusion.finish_reason;
        if !reason.answered() && !self.has_told_remote && !cx.outbox.is_draining() {
            self.has_told_remote = true;
            remote::abandon(cx);
        }
        if cx.outbox.has_request() {
            return Poll::Pending;
        }
        ready!(self.stop_children(cx, tasks));

        let outcome = self.outcome(cx);
        if !cx.scope.is_lead() {
            cx.record(EntryKind::TurnEnded(TurnEnded {
                finish_reason: reason,
                usage: outcome.usage,
            }));
            return done(outcome);
        }
        match ready!(hooks::on_run_end(cx, &outcome)) {
            // A run that has failed already keeps its own error.
            Err(Halt::End(failure)) if reason != FinishReason::Error => halt(failure),
            _ => done(outcome),
        }
    }

    /// Whether hooks may have been told how the run ended. It must then end that way.
    pub fn is_announced(&self, cx: &Context) -> bool {
        cx.scope.is_lead()
            && cx.log().tasks.unfinished().next().is_none()
            && cx.policies().have_hook(Hook::OnRunEnd)
    }

    fn stop_children(&self, cx: &mut Context, tasks: &mut Tasks) -> Poll<()> {
        let unfinished: Vec<_> = cx
            .log()
            .tasks
            .unfinished()
            .map(|task| task.call_id().clone())
            .collect();
        if unfinished.is_empty() {
            return Poll::Ready(());
        }
        let mut agents = cx.scope.first_agent().into_iter().chain(cx.agent());
        let lets_them_finish = agents.any(|agent| agent.await_background_on_finish)
            && !matches!(
                self.conclusion.finish_reason,
                FinishReason::Aborted | FinishReason::Error
            );
        for call in unfinished {
            if !lets_them_finish {
                tasks.cancel(cx, &call);
            }
            cx.outbox.wait_for_child(call);
        }
        Poll::Pending
    }

    fn outcome(&self, cx: &Context) -> Outcome {
        let log = cx.log();
        let remote_session =
            log.turn
                .remote
                .as_ref()
                .map(|_| match &log.remote_handle.context_id {
                    Some(context_id) => context_id.clone(),
                    None => cx.scope.spec.conversation.to_string(),
                });
        let text = log.turn.text(self.conclusion.finish_reason).to_owned();
        Outcome {
            conclusion: self.conclusion.clone(),
            files: files::of_answer(cx, &text),
            text,
            steps: log.turn.steps,
            usage: Some(log.turn.usage),
            background_tasks: log
                .tasks
                .in_background()
                .map(|task| task.describe(cx.now))
                .collect(),
            remote_session,
        }
    }
}

fn close_call(cx: &mut Context, tasks: &mut Tasks, id: &CallId, reason: FinishReason) {
    screening::arguments::give_up(cx, id);
    steps::open_call(cx, id);
    approvals::withdraw(cx, id);
    let Some(call) = cx.log().call(id).cloned() else {
        return;
    };
    let caveat = match call.phase {
        Phase::Ended(_) => return,
        Phase::Sent => " It had been sent and may have taken effect.",
        _ if call.resumption.is_some() => " It had begun, and may have taken effect.",
        Phase::Returned(_) => " It had run, but hooks had not seen its result.",
        _ => "",
    };
    let result = result_of_ended_task(cx, tasks, &call).unwrap_or_else(|| {
        let cause = format!(
            "The turn ended ({}) before this call did.{caveat}",
            reason.word()
        );
        results::failure(id, &call.name, Code::Cancelled.because(cause).into())
    });
    cx.record(EntryKind::CallEnded(result));
}

/// A sub-agent's answer is kept, unless hooks or an extension would have to see it first.
fn result_of_ended_task(cx: &mut Context, tasks: &mut Tasks, call: &Call) -> Option<CallResult> {
    let Phase::Delegated(task_id) = &call.phase else {
        return None;
    };
    let has_ended = cx
        .log()
        .task(task_id.as_str())
        .is_some_and(Delegation::has_ended);
    if !has_ended || cx.policies().have_hook(Hook::AfterTool) {
        return None;
    }
    match tasks.result_of(cx, call, task_id) {
        Poll::Ready(result) => result.ok(),
        Poll::Pending => None,
    }
}
