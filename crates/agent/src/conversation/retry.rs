//! Taking an interrupted turn up again.
//!
//! A turn that is stopped gives each open call a result, so that the conversation is whole for the
//! next message. A retry takes those results back.

use std::mem;

use retinue_config::builtin_tools;
use retinue_model::{
    Answer, ApprovalKind, CallId, CallResult, Code, Conclusion, Ruling, RunId, TurnRetried, Usage,
};
use serde_json::Value;

use super::{Call, Conversation, Item, Phase, Screening, Step, repeats::Repeats};
use crate::{RemoteRequest, hooks};

/// What a retry must do about the last step that had a reply.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum LastStep {
    /// Nothing: the next step follows it.
    #[default]
    Finished,
    /// Its reply has no calls. What was to follow from that has yet to.
    Answered(Vec<Ruling>),
    /// Some of its calls were cut short.
    Interrupted(Box<Step>, Vec<Ruling>),
}

/// A step after that one, which a retry takes again and which does not count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum VoidStep {
    Unanswered,
    /// The view has what was left of its reply.
    Unusable,
}

impl Conversation {
    /// Whether the log has this run's message, and nothing from a later run.
    pub fn can_be_retried(&self, run_id: &RunId) -> bool {
        self.turn.run_id.as_ref() == Some(run_id) && self.turn.withheld.is_none()
    }

    pub(crate) fn has_step_to_reopen(&self) -> bool {
        self.turn.last_step != LastStep::Finished
    }

    /// Call it just before the open step is closed.
    pub(super) fn note_last_step(&mut self) {
        let turn = &mut self.turn;
        let Some(step) = &turn.step else { return };
        let rulings = || turn.rulings.values().cloned().collect();
        match &step.reply {
            None => turn.void_step = Some(VoidStep::Unanswered),
            Some(reply) if reply.withheld => turn.void_step = Some(VoidStep::Unusable),
            Some(reply) if reply.calls.is_empty() => turn.last_step = LastStep::Answered(rulings()),
            Some(_)
                if step
                    .calls
                    .values()
                    .any(|call| call.interrupted_in.is_some()) =>
            {
                let mut step = Box::new(step.clone());
                step.run_id = step.run_id.or_else(|| turn.run_id.clone());
                turn.last_step = LastStep::Interrupted(step, rulings());
            }
            Some(_) => {}
        }
    }

    /// Returns the phase that a retry would take the call back to, unless its result stands.
    pub(super) fn note_result(&mut self, result: &CallResult) -> Option<Phase> {
        let call = self.turn.step.as_ref()?.calls.get(&result.call_id)?;
        if let (Some(task_id), Some(_)) = (&call.task_id, &result.error)
            && self.tasks.was_interrupted(task_id)
        {
            return Some(Phase::Delegated(task_id.clone()));
        }
        if let Some(error) = &result.error {
            return (error.code == Code::Cancelled).then(|| call.phase.clone());
        }
        if call.name == builtin_tools::AGENT_CANCEL {
            let arguments: Value = serde_json::from_str(call.latest_arguments()).ok()?;
            self.tasks.dismiss(arguments["taskId"].as_str()?);
        }
        (call.name == builtin_tools::AGENT_AWAIT && self.tasks.has_faulted_in_background())
            .then_some(Phase::Open)
    }

    pub(super) fn conclude(&mut self, conclusion: Conclusion) {
        let turn = &mut self.turn;
        let has_failed_to_announce = |ruling: &Ruling| {
            hooks::is_about_run_end(&ruling.key) && matches!(ruling.answer, Answer::Failed(_))
        };
        let before = turn.conclusion.replace(conclusion);
        turn.unannounced = before.filter(|before| {
            !before.finish_reason.is_retryable()
                && turn.rulings.values().any(has_failed_to_announce)
        });
    }

    pub(super) fn retry_turn(&mut self, retried: TurnRetried) {
        let turn = &mut self.turn;
        let error = turn
            .conclusion
            .take()
            .and_then(|conclusion| conclusion.error);
        // Its calls were too many to be kept, so it only looks like an answer.
        if matches!(turn.last_step, LastStep::Answered(_))
            && turn.void_step.is_none()
            && error.is_some_and(|error| error.code == Code::LimitExceeded)
        {
            turn.last_step = LastStep::Finished;
            turn.void_step = Some(VoidStep::Unusable);
        }
        if let Some(void) = turn.void_step.take() {
            turn.steps -= 1;
            turn.steps_by_agent
                .entry(turn.agent.clone())
                .and_modify(|steps| *steps -= 1);
            if void == VoidStep::Unusable {
                self.view.pop();
            }
        }
        let is_reopened = |id: &CallId| match &turn.last_step {
            LastStep::Interrupted(step, _) => step.calls.contains_key(id),
            LastStep::Finished | LastStep::Answered(_) => false,
        };
        if let (Some(run_id), None) = (&turn.run_id, &turn.unannounced) {
            self.tasks.note_retry(run_id, is_reopened);
        }
        turn.run_id = Some(retried.run_id);
        turn.fingerprint = retried.fingerprint;
        turn.usage = Usage::ZERO;
        turn.waits.clear();
        turn.repeats = Repeats::default();
        turn.rulings.retain(|_, ruling| stands(ruling));
        if let Some(remote) = &mut turn.remote {
            // The remote was told to stop, and may have done some of the work by then.
            let was_sent =
                remote.phase != Phase::Open || !matches!(remote.request, RemoteRequest::Message(_));
            remote.phase = if was_sent { Phase::Sent } else { Phase::Open };
            remote.request = RemoteRequest::Message(turn.input.clone());
            remote.withheld_answer = None;
            remote.files.clear();
            self.remote_handle.task_id = None;
        }
    }

    pub(super) fn reopen_step(&mut self) {
        let Some((Item::Step { mut reply, .. }, stamp)) = self.view.pop() else {
            return;
        };
        let (mut step, mut rulings) = match mem::take(&mut self.turn.last_step) {
            LastStep::Interrupted(step, rulings) => (*step, rulings),
            LastStep::Answered(rulings) => (Step::default(), rulings),
            LastStep::Finished => (Step::default(), Vec::new()),
        };
        // The earlier run has reported it.
        reply.usage = None;
        step.reply = Some(reply);
        step.stamp = Some(stamp);
        for call in step.calls.values_mut() {
            if call.reopen() {
                rulings.retain(|ruling| !hooks::is_about_result(&ruling.key, &call.id));
            }
        }
        let standing = rulings.into_iter().filter(stands);
        self.turn
            .rulings
            .extend(standing.map(|ruling| (ruling.key.clone(), ruling)));
        self.turn.step = Some(step);
    }
}

impl Call {
    /// Returns whether it will get another result than the one that hooks may have seen.
    fn reopen(&mut self) -> bool {
        let Some(phase) = self.interrupted_in.take() else {
            return false;
        };
        let keeps_result = matches!(*phase, Phase::Returned(_));
        self.resumes_in = match &*phase {
            Phase::Delegated(_) | Phase::Returned(_) => Some(phase),
            Phase::Decided(_, decision) if !decision.approved => Some(phase),
            // What it would run with was kept out of the log, and went with the run. The model
            // has been told that it did not end, and can make it again.
            _ if self.screening != Screening::NotWithheld => return false,
            Phase::Sent => Some(phase),
            Phase::Asked(asked) | Phase::Decided(asked, _) => {
                self.needs_approval_again |= asked.kind == ApprovalKind::Tool;
                (asked.kind == ApprovalKind::OutcomeUnknown).then(|| Box::new(Phase::Sent))
            }
            Phase::Unopened | Phase::Open | Phase::Ended(_) => None,
        };
        self.phase = Phase::Unopened;
        !keeps_result
    }
}

/// What failed is asked again, and hooks hear of the end of each run.
fn stands(ruling: &Ruling) -> bool {
    !matches!(ruling.answer, Answer::Failed(_)) && !hooks::is_about_run_end(&ruling.key)
}
