//! Taking an interrupted turn up again.
//!
//! A turn that is stopped gives each open call a result, so that the conversation is whole for the
//! next message. A retry takes those results back.

use std::mem;

use retinue_model::{Answer, ApprovalKind, Code, Ruling, RunId, TurnRetried, Usage};

use super::{Conversation, Item, Phase, Screening, Step};
use crate::{RemoteRequest, hooks};

/// What a retry must do about the last step that ended.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum LastStep {
    /// Nothing: the next step follows it.
    #[default]
    Finished,
    /// Its reply never came, so it does not count.
    Unanswered,
    /// The same, but the view has what was left of a reply that the guardrails never saw.
    Unscreened,
    /// Its reply has no calls. What was to follow from that has yet to.
    Answered,
    /// Some of its calls were cut short.
    Interrupted(Box<Step>, Vec<Ruling>),
}

impl Conversation {
    /// Whether the log has this run's message, and nothing from a later run.
    pub fn can_be_retried(&self, run_id: &RunId) -> bool {
        self.turn.run_id.as_ref() == Some(run_id) && self.turn.withheld.is_none()
    }

    /// Whether a retry has a step to reopen.
    pub(crate) fn has_step_to_reopen(&self) -> bool {
        matches!(
            self.turn.last_step,
            LastStep::Answered | LastStep::Interrupted(..)
        )
    }

    /// Call it just before the open step is closed.
    pub(super) fn note_last_step(&mut self) {
        let Some(step) = &self.turn.step else { return };
        self.turn.last_step = match &step.reply {
            None => LastStep::Unanswered,
            Some(reply) if reply.withheld => LastStep::Unscreened,
            Some(reply) if reply.calls.is_empty() => LastStep::Answered,
            Some(_)
                if step
                    .calls
                    .values()
                    .any(|call| call.interrupted_in.is_some()) =>
            {
                let mut step = Box::new(step.clone());
                step.run_id = step.run_id.or_else(|| self.turn.run_id.clone());
                LastStep::Interrupted(step, self.turn.rulings.values().cloned().collect())
            }
            Some(_) => LastStep::Finished,
        };
    }

    /// Whether an error result says only that the call's turn or run was stopped.
    pub(super) fn is_interruption(&self, phase: &Phase, code: Code) -> bool {
        match phase {
            Phase::Delegated(task_id) if self.tasks.was_interrupted(task_id) => true,
            _ => code == Code::Cancelled,
        }
    }

    pub(super) fn retry_turn(&mut self, retried: TurnRetried) {
        if let Some(run_id) = self.turn.run_id.replace(retried.run_id) {
            self.tasks.note_retry(&run_id);
        }
        let turn = &mut self.turn;
        turn.fingerprint = retried.fingerprint;
        turn.conclusion = None;
        turn.usage = Usage::ZERO;
        turn.waits.clear();
        turn.rulings.retain(|_, ruling| stands(ruling));
        if let Some(remote) = &mut turn.remote {
            // The remote was told to stop, and may have done some of the work by then.
            let was_sent =
                remote.phase != Phase::Open || !matches!(remote.request, RemoteRequest::Message(_));
            remote.phase = if was_sent { Phase::Sent } else { Phase::Open };
            remote.request = RemoteRequest::Message(turn.input.clone());
            remote.withheld_answer = None;
            self.remote_handle.task_id = None;
        }
        if turn.last_step == LastStep::Unscreened {
            self.view.pop();
        }
        if matches!(turn.last_step, LastStep::Unanswered | LastStep::Unscreened) {
            turn.last_step = LastStep::Finished;
            turn.steps -= 1;
            turn.steps_by_agent
                .entry(turn.agent.clone())
                .and_modify(|steps| *steps -= 1);
        }
    }

    pub(super) fn reopen_step(&mut self) {
        let mut step = match (mem::take(&mut self.turn.last_step), self.view.pop()) {
            (LastStep::Interrupted(step, rulings), _) => {
                let standing = rulings.into_iter().filter(stands);
                self.turn
                    .rulings
                    .extend(standing.map(|ruling| (ruling.key.clone(), ruling)));
                *step
            }
            (_, Some(Item::Step { reply, .. })) => Step {
                reply: Some(reply),
                ..Step::default()
            },
            _ => return,
        };
        if let Some(reply) = &mut step.reply {
            // The earlier run has reported it.
            reply.usage = None;
        }
        for call in step.calls.values_mut() {
            let Some(phase) = call.interrupted_in.take() else {
                continue;
            };
            call.resumes_in = match *phase {
                Phase::Delegated(_) | Phase::Returned(_) => Some(phase),
                // What it would run with was kept out of the log, and went with the run. The model
                // has been told that it did not end, and can make it again.
                _ if call.screening != Screening::NotWithheld => continue,
                Phase::Sent => Some(phase),
                Phase::Asked(asked) | Phase::Decided(asked, _)
                    if asked.kind == ApprovalKind::OutcomeUnknown =>
                {
                    Some(Box::new(Phase::Sent))
                }
                // No approval carries over to another run.
                _ => None,
            };
            call.phase = Phase::Unopened;
        }
        self.turn.step = Some(step);
    }
}

/// What failed is asked again, and hooks hear of the end of each run.
fn stands(ruling: &Ruling) -> bool {
    !matches!(ruling.answer, Answer::Failed(_)) && !hooks::is_about_run_end(&ruling.key)
}
