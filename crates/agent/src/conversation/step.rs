//! The open step: a reply, and how far each of its calls has got.

use std::mem;

use indexmap::IndexMap;
use retinue_config::builtin_tools;
use retinue_model::{
    ApprovalAsked, ApprovalKind, ArgumentsScreened, CallId, CallResult, Code, Decision, Edit,
    Millis, Overflowed, Refused, Reply, RunId, StepEnded, TaskId, WorkspacePath, clip,
};

use super::{ShownResult, Worth, stamp::Stamp};
use crate::{PersonsReply, Resumption, results};

const MAX_EDIT_CHARS_SHOWN: usize = 2000;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Step {
    pub reply: Option<Reply>,
    /// That of the reply.
    pub(super) stamp: Option<Stamp>,
    pub calls: IndexMap<CallId, Call>,
    /// Each time that the provider found the conversation too long. The last window is believed
    /// once it has worked.
    pub overflows: Vec<Overflowed>,
    /// Each refusal since the view last changed. The last says what is on trial.
    pub refusals: Vec<Refused>,
    pub rejected_summaries: usize,
    pub provider_away_since: Option<Millis>,
    /// The run that it began in, if a retry has reopened it.
    pub run_id: Option<RunId>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Call {
    pub id: CallId,
    /// Its place among the turn's calls, from 1.
    pub number: u32,
    pub name: String,
    /// The model's.
    pub arguments: String,
    /// Each reviewer's edit of them.
    pub edits: Vec<Edit>,
    /// How many approvals it has raised.
    pub approvals: u32,
    /// Whether a decision has put a person's words into its result: a note, a result or an edit.
    has_persons_words: bool,
    pub opened_at: Millis,
    pub phase: Phase,
    /// The phase that it was sent in, which it goes back to if it must be sent again.
    before_sending: Option<Box<Phase>>,
    /// The phase that it was in, if it ended only because its turn did.
    pub(super) interrupted_in: Option<Box<Phase>>,
    /// The phase that it goes on in once a retry has opened it again.
    pub resumes_in: Option<Box<Phase>>,
    /// Whether an earlier run asked for its approval. A yes to another call does not stand for
    /// that.
    pub needs_approval_again: bool,
    /// Whether a person has allowed it to be sent again, and that has yet to be done.
    pub is_approved_for_repeat: bool,
    /// Set once its tool has asked a person something.
    pub resumption: Option<Box<Resumption>>,
    /// The task that it started.
    pub(super) task_id: Option<TaskId>,
    pub screening: Screening,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Phase {
    /// Waiting for a place under `tool_concurrency`, or for its arguments to be screened.
    Unopened,
    Open,
    Asked(ApprovalAsked),
    Decided(ApprovalAsked, Box<Decision>),
    /// Sent, and not safe to send again.
    Sent,
    Delegated(TaskId),
    /// It has run, and hooks or guardrails have yet to see its result.
    Returned(CallResult),
    Ended(CallResult),
}

/// Where a call's latest arguments stand with the guardrails.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Screening {
    /// They are in the log as they were written.
    NotWithheld,
    /// They are not in the log yet.
    Withheld,
    /// The log has what the guardrails left of them.
    Done {
        /// A digest of the hooks and guardrails of that time.
        checks: String,
    },
}

impl Step {
    pub(super) fn take_reply(&mut self, reply: Reply, first_number: u32) {
        for (requested, number) in reply.calls.iter().zip(first_number..) {
            let call = Call {
                id: requested.id.clone(),
                number,
                name: requested.name.clone(),
                arguments: requested.arguments.clone(),
                edits: Vec::new(),
                approvals: 0,
                has_persons_words: false,
                opened_at: 0,
                phase: Phase::Unopened,
                before_sending: None,
                interrupted_in: None,
                resumes_in: None,
                needs_approval_again: false,
                is_approved_for_repeat: false,
                resumption: None,
                task_id: None,
                screening: match requested.withheld {
                    true => Screening::Withheld,
                    false => Screening::NotWithheld,
                },
            };
            self.calls.insert(requested.id.clone(), call);
        }
        self.reply = Some(reply);
    }

    pub(super) fn admit_arguments(&mut self, screened: ArgumentsScreened) {
        let Some((index, _, call)) = self.calls.get_full_mut(&screened.call_id) else {
            return;
        };
        call.screening = Screening::Done {
            checks: screened.checks,
        };
        if let Some(edit) = call.edits.last_mut() {
            *edit = Edit::Arguments(screened.arguments_json);
        } else if let Some(reply) = &mut self.reply {
            reply.calls[index]
                .arguments
                .clone_from(&screened.arguments_json);
            call.arguments = screened.arguments_json;
        }
    }

    /// The reply and its results as the model will see them; `None` if no reply came.
    pub(super) fn close(self, ended: StepEnded) -> Option<(Reply, Vec<ShownResult>)> {
        let mut reply = self.reply?;
        if mem::take(&mut reply.withheld) {
            reply.text.clear();
        }
        if let Some(json) = ended.provider_json {
            reply.provider_json = json;
        }
        let show = |call: Call| {
            let limit = ended.cuts.get(&call.id).copied();
            let kept = ended.kept.get(&call.id);
            call.into_shown(limit, kept)
        };
        Some((reply, self.calls.into_values().map(show).collect()))
    }
}

impl Call {
    /// The last edit, or else the model's.
    pub fn latest_arguments(&self) -> &str {
        self.edits.last().map_or(&self.arguments, Edit::as_str)
    }

    pub(super) fn mark_sent(&mut self) {
        self.before_sending = Some(Box::new(mem::replace(&mut self.phase, Phase::Sent)));
    }

    pub(super) fn mark_unsent(&mut self) {
        if let Some(phase) = self.before_sending.take() {
            self.phase = *phase;
        }
    }

    pub(super) fn note_inquiry(&mut self, state: String) {
        // A call that is safe to repeat was never marked.
        if self.phase != Phase::Sent {
            self.mark_sent();
        }
        self.is_approved_for_repeat = false;
        self.resumption = Some(Box::new(Resumption { state, reply: None }));
    }

    pub(super) fn note_answer(&mut self, answer: Option<String>) {
        if let Some(resumption) = &mut self.resumption {
            resumption.reply = Some(answer.map_or(PersonsReply::Declined, PersonsReply::Answer));
        }
        self.mark_unsent();
    }

    pub(super) fn note_decision(&mut self, kind: ApprovalKind, decision: &Decision) {
        self.is_approved_for_repeat = kind == ApprovalKind::OutcomeUnknown && decision.approved;
        if let Some(edit) = &decision.edit {
            self.screening = match edit {
                Edit::Arguments(_) => Screening::NotWithheld,
                Edit::Withheld => Screening::Withheld,
            };
            self.edits.push(edit.clone());
        }
        self.has_persons_words |=
            !decision.approved || decision.result.is_some() || decision.edit.is_some();
    }

    fn worth(&self) -> Worth {
        match self.name.as_str() {
            _ if self.has_persons_words => Worth::Lasting,
            builtin_tools::LOAD_SKILL => Worth::Lasting,
            builtin_tools::AGENT_AWAIT => Worth::Finding,
            _ if self.task_id.is_some() => Worth::Finding,
            _ => Worth::Replaceable,
        }
    }

    fn into_shown(self, limit: Option<u32>, kept: Option<&WorkspacePath>) -> ShownResult {
        let worth = self.worth();
        let result = match self.phase {
            Phase::Ended(result) => result,
            _ => {
                let failure = Code::Cancelled.because("The run ended first.");
                results::failure(&self.id, &self.name, failure.into())
            }
        };
        let mut content = result.content;
        if let Some(limit) = limit {
            content.cut(limit as usize, result.footer_bytes as usize);
        }
        let mut footer_bytes = result.footer_bytes as usize;
        if let Some(path) = kept {
            let pointer = results::where_to_read_on(path);
            footer_bytes += pointer.len();
            let text = content.take_text();
            content.set_text(text + &pointer);
        }
        if let Some(edit) = self.edits.last() {
            let text = content.take_text();
            let arguments = clip(edit.as_str(), MAX_EDIT_CHARS_SHOWN);
            content.set_text(format!(
                "{text}\n[A reviewer changed the arguments to: {arguments}]"
            ));
        }
        ShownResult {
            has_persons_words: self.has_persons_words,
            worth,
            footer_bytes,
            ..ShownResult::new(content, result.error.is_some())
        }
    }
}
