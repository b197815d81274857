//! The state of a conversation: a fold over its log, and nothing else.

mod approvals;
mod coverage;
mod handoffs;
mod item;
mod removal;
mod repeats;
mod retry;
mod screening;
mod shortening;
mod stamp;
mod step;
mod tasks;
mod turn;
mod view;
mod workspace;

use std::{collections::BTreeMap, mem};

pub use item::{Item, ShownResult};
pub(crate) use item::{ItemText, Worth, assistant_message, items_of, message};
use retinue_model::{
    Answer, ApprovalSettled, CallId, CallResult, Entry, EntryKind, HandedOff, Lifetime, Millis,
    Record, RemoteHandle, Reply, StepBegan, StepEnded, TaskSpawned, TurnBegan, Usage, WaitBegan,
    WaitKind,
};
use retinue_proto::api;
pub(crate) use step::{Call, Phase, Screening, Step};
pub use tasks::Delegation;
use tasks::Origin;
pub(crate) use turn::{LatestTurn, RemoteExchange};
pub(crate) use view::View;

use crate::RemoteRequest;

/// What a conversation's log amounts to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    pub(crate) view: view::View,
    pub(crate) tasks: tasks::Delegations,
    pub(crate) handoffs: handoffs::Handoffs,
    pub(crate) approvals: approvals::Approvals,
    /// Context windows that a provider has shown to be smaller than configured, by model.
    pub(crate) windows: BTreeMap<String, u64>,
    /// The remote's context outlasts a turn, and its task does not.
    pub(crate) remote_handle: RemoteHandle,
    pub(crate) workspace: workspace::Knowledge,
    pub(crate) turn: LatestTurn,
}

impl Conversation {
    /// Folds in the next record. A branch's records follow those of the conversation it came from.
    pub fn replay(&mut self, record: Record) {
        for entry in record.entries {
            self.apply(entry);
        }
    }

    /// The model's view, followed by the reply whose calls are still open.
    pub fn messages(&self) -> Vec<api::Message> {
        let mut messages = self.view.messages();
        if let Some(Step {
            reply: Some(reply),
            stamp: Some(stamp),
            ..
        }) = &self.turn.step
        {
            let mut open = [assistant_message(reply)];
            stamp.mark(&mut open);
            messages.extend(open);
        }
        messages
    }

    /// The same, from the user's latest message on.
    pub fn messages_of_turn(&self) -> Vec<api::Message> {
        let mut latest = self.clone();
        latest.view.keep_last_turn();
        latest.messages()
    }

    /// Every task that it started, oldest first.
    pub fn tasks(&self) -> impl Iterator<Item = &Delegation> {
        self.tasks.all()
    }

    /// The task that its model knows by this id.
    pub fn task(&self, task_id: &str) -> Option<&Delegation> {
        self.tasks.get(task_id)
    }

    /// The reply of the open step.
    pub(crate) fn reply(&self) -> Option<&Reply> {
        self.turn.step.as_ref()?.reply.as_ref()
    }

    /// A call of the open step.
    pub(crate) fn call(&self, id: &CallId) -> Option<&Call> {
        self.turn.step.as_ref()?.calls.get(id)
    }

    /// All calls of the open step, in order.
    pub(crate) fn open_calls(&self) -> impl Iterator<Item = &Call> {
        self.turn.step.iter().flat_map(|step| step.calls.values())
    }

    /// The phase of such a call, or of a remote turn's only one.
    pub(crate) fn phase(&self, id: &CallId) -> Option<&Phase> {
        match &self.turn.remote {
            Some(remote) => Some(&remote.phase),
            None => self.call(id).map(|call| &call.phase),
        }
    }

    fn call_mut(&mut self, id: &CallId) -> Option<&mut Call> {
        self.turn.step.as_mut()?.calls.get_mut(id)
    }

    fn set_phase(&mut self, id: &CallId, phase: Phase) {
        if let Some(remote) = &mut self.turn.remote {
            remote.phase = phase;
        } else if let Some(call) = self.call_mut(id) {
            call.phase = phase;
        }
    }

    pub(crate) fn apply(&mut self, Entry { at, kind }: Entry) {
        self.view.stamper.now = at;
        match kind {
            EntryKind::Imported(imported) => self.view.import(imported),
            EntryKind::Forked => self.fork(at),
            EntryKind::TurnBegan(began) => self.begin_turn(began, at),
            EntryKind::TurnRetried(retried) => {
                self.close_abandoned_turn(at);
                self.view.stamper.begin_run(&retried.run_id);
                self.retry_turn(retried);
            }
            EntryKind::StepReopened(_) => self.reopen_step(),
            EntryKind::Drifted(drift) => self.turn.fingerprint = drift.fingerprint,
            EntryKind::InputScreened(screened) => self.admit_input(screened),
            EntryKind::HistoryScreened(screened) => self.admit_history(screened),
            EntryKind::Ruled(ruling) => {
                self.workspace.note_ruling(&ruling);
                self.turn.rulings.insert(ruling.key.clone(), ruling);
            }
            EntryKind::StepBegan(StepBegan { start, .. }) => {
                self.workspace.begin_step();
                self.turn.steps = start.step;
                *self.turn.steps_by_agent.entry(start.agent).or_default() += 1;
                self.turn.step = Some(Step::default());
            }
            EntryKind::Overflowed(overflowed) => {
                if let Some(step) = &mut self.turn.step {
                    step.overflows.push(overflowed);
                }
            }
            EntryKind::Refused(refused) => self.note_refusal(refused),
            EntryKind::SummaryRejected(usage) => self.note_rejected_summary(usage),
            EntryKind::Compacted(compacted) => self.compact(compacted),
            EntryKind::Replied(reply) => self.take_reply(reply),
            EntryKind::OutputScreened(text) => self.admit_output(text),
            EntryKind::ArgumentsScreened(screened) => {
                if let Some(step) = &mut self.turn.step {
                    step.admit_arguments(screened);
                }
            }
            EntryKind::CallOpened(opened) => {
                if let Some(call) = self.call_mut(&opened.call_id) {
                    call.phase = call.resumes_in.take().map_or(Phase::Open, |phase| *phase);
                    call.opened_at = at;
                }
            }
            EntryKind::ApprovalAsked(asked) => {
                self.approvals.note_raised();
                if let Some(call) = self.call_mut(&asked.call_id) {
                    call.approvals += 1;
                }
                self.set_phase(&asked.call_id.clone(), Phase::Asked(asked));
            }
            EntryKind::ApprovalSettled(settled) => self.settle_approval(settled),
            EntryKind::CallSent(id) => match self.call_mut(&id) {
                Some(call) => call.mark_sent(),
                None => self.set_phase(&id, Phase::Sent),
            },
            EntryKind::CallUnsent(id) => {
                if let Some(call) = self.call_mut(&id) {
                    call.mark_unsent();
                }
            }
            EntryKind::ToolAsked(asked) => {
                if let Some(call) = self.call_mut(&asked.call_id) {
                    call.note_inquiry(asked.state);
                }
            }
            EntryKind::ToolAnswered(answered) => {
                if let Some(call) = self.call_mut(&answered.call_id) {
                    call.note_answer(answered.answer);
                }
            }
            EntryKind::WaitBegan(began) => self.begin_wait(began),
            EntryKind::WaitEnded(ended) => {
                self.turn.waits.remove(&ended.dependency);
            }
            EntryKind::RemoteAttached(handle) => self.attach(handle),
            EntryKind::TaskSpawned(spawned) => self.spawn_task(spawned, at),
            EntryKind::TaskEnded(ended) => {
                self.add_usage(ended.outcome.usage);
                self.tasks.end(ended);
            }
            EntryKind::CallReturned(result) => {
                self.set_phase(&result.call_id.clone(), Phase::Returned(result));
            }
            EntryKind::CallEnded(result) => self.end_call(result),
            EntryKind::StepEnded(ended) => self.end_step(ended),
            EntryKind::HandedOff(handed) => self.hand_off(handed),
            EntryKind::RepairAsked(text) => {
                self.turn.repair_asked = true;
                self.turn.last_step = retry::LastStep::Finished;
                self.view.push(Item::Note(text));
            }
            EntryKind::Concluded(conclusion) => self.conclude(conclusion),
            EntryKind::Retried(_) | EntryKind::TurnEnded(_) => {}
        }
    }

    fn begin_turn(&mut self, mut began: TurnBegan, at: Millis) {
        if began.base.is_none() {
            self.close_abandoned_turn(at);
        }
        self.view.suspend_coverage();
        if began.base.is_some() {
            // A branch inherits what was said, but no task: two conversations could then resume it.
            let view = mem::take(&mut self.view);
            *self = Self {
                view,
                workspace: mem::take(&mut self.workspace),
                tasks: self.tasks.for_branch(),
                ..Self::default()
            };
        }
        self.view.stamper.begin_run(&began.run_id);
        self.tasks.begin_turn();
        self.approvals.begin_turn();
        self.handoffs.begin_turn(&began.agent);
        self.remote_handle.task_id = None;

        let input = began.message.text().to_owned();
        let remote = began
            .task
            .is_some_and(|task| task.remote)
            .then(|| RemoteExchange {
                phase: Phase::Open,
                request: RemoteRequest::Message(input.clone()),
                withheld_answer: None,
                files: Vec::new(),
            });
        let withheld = began.withheld.then(|| mem::take(&mut began.message));
        if withheld.is_none() {
            self.view.push(Item::User(began.message));
        }
        self.turn = LatestTurn {
            run_id: Some(began.run_id),
            input,
            withheld,
            agent: began.agent,
            fingerprint: began.fingerprint,
            usage: Usage::ZERO,
            remote,
            ..LatestTurn::default()
        };
    }

    /// The tasks' own conversations stay with the original, and so does what was approved there.
    fn fork(&mut self, at: Millis) {
        self.close_abandoned_turn(at);
        self.tasks = self.tasks.for_branch();
        self.approvals.revoke_all();
    }

    /// The store ends a task unwritten if even closing it keeps killing processes.
    fn close_abandoned_turn(&mut self, at: Millis) {
        if self.turn.conclusion.is_none() {
            self.end_step(StepEnded::default());
            self.tasks.abandon_unfinished(at);
        }
    }

    fn spawn_task(&mut self, spawned: TaskSpawned, at: Millis) {
        let Some(run_id) = self.turn.run_id.clone() else {
            return;
        };
        if self.tasks.resume(&spawned.task_id, &run_id, at) {
            return;
        }
        let mut origin = Origin {
            agent: self.turn.agent.clone(),
            call_number: 0,
            screened_arguments: None,
        };
        if let Some(call) = self.call_mut(&spawned.call_id) {
            call.phase = Phase::Delegated(spawned.task_id.clone());
            call.task_id = Some(spawned.task_id.clone());
            origin.call_number = call.number;
            if call.screening != Screening::NotWithheld {
                origin.screened_arguments = Some(call.latest_arguments().to_owned());
            }
        }
        self.tasks.add(spawned, origin, run_id, at);
    }

    fn end_call(&mut self, result: CallResult) {
        let id = result.call_id.clone();
        self.workspace.note_result(&result);
        let interrupted_in = self.note_result(&result);
        self.set_phase(&id, Phase::Ended(result));
        if let Some(call) = self.call_mut(&id) {
            call.interrupted_in = interrupted_in.map(Box::new);
        }
    }

    fn begin_wait(
        &mut self,
        WaitBegan {
            dependency, since, ..
        }: WaitBegan,
    ) {
        if let (Some(step), WaitKind::Provider) = (&mut self.turn.step, dependency.kind) {
            step.provider_away_since = Some(since);
        }
        self.turn.waits.insert(dependency, since);
    }

    fn attach(&mut self, handle: RemoteHandle) {
        self.remote_handle = handle;
        let Some(remote) = &mut self.turn.remote else {
            return;
        };
        let answered = match &remote.request {
            RemoteRequest::Decision { remote_id, .. } => Some(remote_id.clone()),
            _ => None,
        };
        remote.phase = Phase::Open;
        remote.request = RemoteRequest::Follow { answered };
    }

    fn add_usage(&mut self, usage: Option<Usage>) {
        if let Some(usage) = usage {
            self.turn.usage.add(&usage);
        }
    }

    fn take_reply(&mut self, reply: Reply) {
        self.turn.last_step = retry::LastStep::Finished;
        self.tasks.note_reply();
        self.add_usage(reply.usage);
        let text = if reply.withheld { "" } else { &reply.text };
        self.turn.note_text(text.to_owned());
        if let Some(step) = &mut self.turn.step {
            if let Some(worked) = step.overflows.pop_if(|tried| tried.model == reply.model) {
                self.windows.insert(worked.model, worked.window);
            }
            let first_number = self.turn.calls + 1;
            self.turn.calls += reply.calls.len() as u32;
            step.take_reply(reply, first_number);
            step.stamp = Some(self.view.stamper.stamp());
        } else if let Some(remote) = &mut self.turn.remote {
            remote.files.extend_from_slice(&reply.files);
            // A remote's replies at its pauses have no text, and only carry usage.
            if reply.withheld {
                remote.withheld_answer = Some(reply);
            } else if !reply.text.is_empty() {
                let author = Some(self.turn.agent.clone());
                self.view.push(Item::Step {
                    author,
                    reply,
                    results: Vec::new(),
                });
            }
        }
    }

    fn settle_approval(
        &mut self,
        ApprovalSettled {
            call_id, decision, ..
        }: ApprovalSettled,
    ) {
        let Some(Phase::Asked(asked)) = self.phase(&call_id).cloned() else {
            return;
        };
        if let Some(remote) = &mut self.turn.remote {
            if let Some(remote_id) = asked.remote_id.clone() {
                let decision = decision.clone();
                remote.request = RemoteRequest::Decision {
                    remote_id,
                    kind: asked.kind,
                    decision,
                };
            }
        } else if let Some(call) = self.call_mut(&call_id) {
            call.note_decision(asked.kind, &decision);
            let tool_name = call.name.clone();
            self.approvals.note_decision(tool_name, &asked, &decision);
        }
        self.set_phase(&call_id, Phase::Decided(asked, Box::new(decision)));
    }

    fn end_step(&mut self, ended: StepEnded) {
        self.note_last_step();
        if let Some(step) = &self.turn.step {
            self.turn.repeats.note(step);
        }
        self.turn
            .rulings
            .retain(|_, ruling| ruling.lifetime == Lifetime::Turn);
        let Some(step) = self.turn.step.take() else {
            return;
        };
        let Some(stamp) = step.stamp.clone() else {
            return;
        };
        let Some((reply, results)) = step.close(ended) else {
            return;
        };
        let usage = reply.usage.filter(|_| !reply.used_hosted_tools);
        let counted = usage.and_then(|usage| usage.total_tokens());
        let added: u64 = results
            .iter()
            .map(|result| result.content.estimated_tokens())
            .sum();
        let item = Item::Step {
            author: Some(self.turn.agent.clone()),
            reply,
            results,
        };
        self.view
            .push_stamped(item, stamp.closed(self.view.stamper.now));
        if let Some(tokens) = counted {
            self.view.note_size(tokens.saturating_add(added));
        }
    }

    fn hand_off(&mut self, handed: HandedOff) {
        self.handoffs.note(&handed);
        self.turn.last_step = retry::LastStep::Finished;
        self.approvals.revoke_all();
        self.turn.repeats = repeats::Repeats::default();
        self.turn.earlier_text.clear();
        self.turn.last_text.clear();
        self.turn.agent.clone_from(&handed.handoff.to);
        self.turn.fingerprint = handed.fingerprint;
        let filtered = self.turn.rulings.remove(handed.handoff.call_id.as_str());
        let kept = match filtered.map(|ruling| ruling.answer) {
            Some(Answer::Filtered(messages)) => messages,
            _ => Vec::new(),
        };
        self.view.hand_off(handed.handoff, handed.filter, kept);
    }
}
