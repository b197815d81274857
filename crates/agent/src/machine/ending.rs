//! Ending a turn: a result for every open call, then a stop to every child.

use retinue_config::Hook;
use retinue_proto::{
    Code, Failure,
    api::{FinishReason, TaskDone},
    mesh::{Conclusion, Outcome, commit::Then, entry::Kind},
};

use super::{Halt, Machine};
use crate::{conversation::Phase, results};

pub(super) fn because(reason: FinishReason) -> Conclusion {
    Conclusion {
        finish_reason: reason.into(),
        ..Conclusion::default()
    }
}

pub(super) fn failed(failure: Failure) -> Conclusion {
    Conclusion {
        error: Some(failure.into()),
        ..because(FinishReason::Error)
    }
}

impl Machine {
    pub(super) fn fail(&mut self, failure: Failure) {
        self.conclude(failed(failure));
    }

    /// Takes no more steps. The store's order to stop may replace an earlier conclusion.
    pub(super) fn conclude(&mut self, conclusion: Conclusion) {
        let open: Vec<_> = self
            .log
            .turn
            .step
            .iter()
            .flat_map(|step| step.calls.keys().cloned())
            .collect();
        for id in open {
            self.abandon_call(&id, conclusion.finish_reason());
        }
        self.end_step(conclusion.finish_reason());
        self.unscreened.end_turn();
        self.calls_in_flight.clear();
        self.effects.clear();
        self.record_now(Kind::Concluded(conclusion));
    }

    fn abandon_call(&mut self, id: &str, reason: FinishReason) {
        self.give_up_screening(id);
        self.open_call(id);
        self.withdraw_approval(id);
        self.reservations.cancel(id);
        let Some(call) = self.log.call(id).cloned() else {
            return;
        };
        // A result that hooks were to see first is not shown without them.
        let unhooked = self.hooks(Hook::AfterTool).is_empty();
        let ended = |task_id| {
            unhooked
                && self
                    .log
                    .tasks
                    .get(task_id)
                    .is_some_and(|task| task.ended.is_some())
        };
        let own_result = match &call.phase {
            Phase::Ended(_) => return,
            Phase::Delegated(task_id) if ended(task_id) => {
                self.follow_task(id, &call.name, task_id).ok()
            }
            _ => None,
        };
        let effect = match call.phase {
            Phase::Sent => " It had been sent and may have taken effect.",
            Phase::Returned(_) => " It had run, but hooks had not seen its result.",
            _ => "",
        };
        let cause = format!(
            "The turn ended ({}) before this call did.{effect}",
            reason.word()
        );
        self.record(Kind::CallEnded(own_result.unwrap_or_else(|| {
            results::failure(id, &call.name, Code::Cancelled.because(cause).into())
        })));
    }

    /// Ends the task once its last child has stopped.
    pub(super) fn finish(&mut self) {
        let Some(conclusion) = self.log.turn.conclusion.clone() else {
            return;
        };
        if self.release_remote() {
            return;
        }
        let unfinished = self.log.tasks.values().filter(|task| task.ended.is_none());
        let unfinished: Vec<_> = unfinished
            .map(|task| task.spawned.call_id.clone())
            .collect();
        if unfinished.is_empty() {
            return self.end_task(conclusion);
        }
        let agents = self
            .owner()
            .into_iter()
            .chain(self.team.local(&self.log.turn.agent));
        let patient = { agents }.any(|agent| agent.await_background_on_finish)
            && !matches!(
                conclusion.finish_reason(),
                FinishReason::Aborted | FinishReason::Error
            );
        if !patient {
            unfinished
                .iter()
                .for_each(|call_id| self.send_cancel(call_id));
        }
        self.wait.calls = unfinished;
    }

    fn end_task(&mut self, conclusion: Conclusion) {
        let turn = &self.log.turn;
        let outcome = Outcome {
            finish_reason: conclusion.finish_reason,
            text: turn.last_text.clone(),
            object_json: conclusion.object_json,
            error: conclusion.error,
            steps: turn.steps,
            usage: Some(turn.usage.clone()),
            background_tasks: self
                .background_tasks()
                .map(|task| task.describe(self.now))
                .collect(),
            remote_session: match (&turn.remote, self.log.attached.context_id.as_str()) {
                (None, _) => String::new(),
                (_, "") => self.brief.conversation.clone(),
                (_, context_id) => context_id.to_owned(),
            },
        };
        if self.brief.subagent.is_none() {
            match self.announce_end(&outcome) {
                Err(Halt::End(failure)) if outcome.finish_reason() != FinishReason::Error => {
                    self.conclude(failure.clone());
                    return self.end_task(failure);
                }
                Err(Halt::Wait) => return,
                _ => {}
            }
        } else {
            self.record(Kind::TurnEnded(TaskDone {
                finish_reason: outcome.finish_reason,
                usage: outcome.usage.clone(),
            }));
        }
        self.draft.then = Some(Then::End(outcome));
    }
}
