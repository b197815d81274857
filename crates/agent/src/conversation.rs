//! The state of a conversation: a fold over its log, and nothing else.

use std::{collections::BTreeMap, mem};

use indexmap::IndexMap;
use retinue_proto::{
    Code,
    api::{self, ApprovalKind, Decision, FinishReason, TaskStatus, Usage},
    mesh::{
        ApprovalAsked, ApprovalSettled, ArgumentsScreened, CallResult, Compacted, Conclusion,
        Entry, HandedOff, HistoryScreened, InputScreened, Outcome, Overflowed, Prefix, Record,
        RemoteAttached, Reply, Ruling, StepEnded, TaskEnded, TaskSpawned, TurnBegan, entry::Kind,
        ruling::Answer,
    },
    time::Millis,
};

use crate::{
    Item, RemoteRequest, Shown, results,
    view::{View, assistant_message, estimate_tokens},
};

/// Who a decision of the lead's `approve` rule is recorded as coming from.
pub(crate) const BY_RULE: &str = "retinue:rule";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    pub(crate) view: View,
    /// Every task that it started, by task id.
    pub(crate) tasks: IndexMap<String, Delegation>,
    /// The highest N of any `task_N` that the view may mention.
    pub(crate) last_task_number: u32,
    /// The target of the last handoff, while it stays active.
    pub(crate) target: Option<Target>,
    /// Tools that were approved since then, with the fingerprint that they had.
    pub(crate) approved: BTreeMap<String, String>,
    /// Context windows that a provider has shown to be smaller than configured, by model.
    pub(crate) windows: BTreeMap<String, u64>,
    /// The context outlasts a turn, and the task does not.
    pub(crate) attached: RemoteAttached,
    pub(crate) turn: Turn,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Target {
    pub agent: String,
    pub from: String,
    pub arguments_json: String,
}

/// The latest turn.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Turn {
    pub run_id: String,
    pub input: String,
    /// The message's pictures, while it waits to be screened and is not in the view.
    pub withheld: Option<Vec<api::Image>>,
    /// The agents whose input guardrails it has passed.
    pub screened_by: Vec<String>,
    pub rulings: BTreeMap<String, Ruling>,
    pub agent: String,
    pub fingerprint: String,
    pub steps: u32,
    pub steps_by_agent: BTreeMap<String, u32>,
    pub calls: u32,
    /// The ids of the tasks that it ran in the background.
    pub background: Vec<String>,
    pub approvals: u32,
    pub handoffs: u32,
    pub last_transfer: Option<String>,
    pub repair_asked: bool,
    pub usage: Usage,
    pub last_text: String,
    pub step: Option<Step>,
    /// A remote turn has no steps, only one call that may pause and go on.
    pub remote: Option<(Call, RemoteRequest)>,
    /// Its answer, while that waits to be screened.
    pub remote_answer: Option<Reply>,
    pub conclusion: Option<Conclusion>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Step {
    pub reply: Option<Reply>,
    pub calls: IndexMap<String, Call>,
    /// Each time that the provider found the conversation too long. The last window is believed
    /// once it has worked.
    pub overflows: Vec<Overflowed>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Call {
    /// Its place among the turn's calls, from 1.
    pub number: u32,
    pub name: String,
    /// The model's.
    pub arguments: String,
    /// Each reviewer's edit of them.
    pub edits: Vec<String>,
    /// How many approvals it has raised.
    pub approvals: u32,
    /// Whether a decision has put a person's words into its result: a note, a result or an edit.
    pub has_persons_words: bool,
    pub opened_at: Millis,
    pub phase: Phase,
    pub screening: Screening,
}

/// Where a call's latest arguments stand with the guardrails.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Screening {
    /// They are in the log as they were written.
    #[default]
    NotWithheld,
    /// They are not in the log yet.
    Withheld,
    /// The log has what the guardrails left of them. `checks` is a digest of the hooks and
    /// guardrails of that time.
    Done { checks: String },
}

impl Call {
    /// The last edit, or else the model's.
    pub fn latest_arguments(&self) -> &str {
        self.edits.last().unwrap_or(&self.arguments)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Phase {
    /// Waiting for a place under `tool_concurrency`.
    #[default]
    Unopened,
    Open,
    Asked(ApprovalAsked),
    Decided(ApprovalAsked, Decision),
    /// Sent, and not safe to send again.
    Sent,
    /// It started the task with this id.
    Delegated(String),
    /// It has run, and hooks have yet to see its result.
    Returned(CallResult),
    Ended(CallResult),
}

/// A task, as the conversation that started it knows it.
#[derive(Clone, Debug, PartialEq)]
pub struct Delegation {
    pub(crate) spawned: TaskSpawned,
    pub(crate) run_id: String,
    pub(crate) started_at: Millis,
    pub(crate) ended: Option<TaskEnded>,
}

impl Delegation {
    /// The call that started its latest turn.
    pub fn call_id(&self) -> &str {
        &self.spawned.call_id
    }

    /// The task's conversation: all that is stored, if it is still being written.
    pub fn conversation(&self) -> Prefix {
        let length = self.ended.as_ref().map_or(u32::MAX, |ended| ended.length);
        Prefix {
            conversation: self.spawned.conversation.clone(),
            length,
        }
    }

    pub(crate) fn outcome(&self) -> Option<&Outcome> {
        self.ended.as_ref()?.outcome.as_ref()
    }

    pub fn describe(&self, now: Millis) -> api::Task {
        let status = self.outcome().map_or(TaskStatus::Running, |outcome| {
            outcome.finish_reason().task_status()
        });
        let until = self.ended.as_ref().map_or(now, |ended| ended.ended_at);
        api::Task {
            task_id: self.spawned.task_id.clone(),
            agent: self.spawned.agent.clone(),
            status: status.into(),
            description: self.spawned.description.clone(),
            elapsed_ms: (until - self.started_at).max(0) as u64,
            error: self
                .failure()
                .filter(|_| status == TaskStatus::Failed)
                .map(Into::into),
            run_id: self.run_id.clone(),
        }
    }
}

impl Conversation {
    /// Folds in the next record. A conversation's records follow those of the one that it branched
    /// from.
    pub fn replay(&mut self, record: Record) {
        record
            .entries
            .into_iter()
            .for_each(|entry| self.apply(entry));
    }

    /// The model's view, followed by the reply whose calls are still open.
    pub fn messages(&self) -> Vec<api::Message> {
        let mut messages = self.view.messages();
        messages.extend(
            self.turn
                .step
                .iter()
                .filter_map(|step| step.reply.as_ref())
                .map(assistant_message),
        );
        messages
    }

    /// The same, from the user's latest message on.
    pub fn messages_of_turn(&self) -> Vec<api::Message> {
        let mut latest = self.clone();
        latest.view.keep_last_turn();
        latest.messages()
    }

    pub fn tasks(&self) -> &IndexMap<String, Delegation> {
        &self.tasks
    }

    pub(crate) fn call(&self, id: &str) -> Option<&Call> {
        let remote = self.turn.remote.as_ref().map(|(call, _)| call);
        remote.or_else(|| self.turn.step.as_ref()?.calls.get(id))
    }

    fn call_mut(&mut self, id: &str) -> Option<&mut Call> {
        let remote = self.turn.remote.as_mut().map(|(call, _)| call);
        remote.or_else(|| self.turn.step.as_mut()?.calls.get_mut(id))
    }

    fn set_phase(&mut self, id: &str, phase: Phase) {
        if let Some(call) = self.call_mut(id) {
            call.phase = phase;
        }
    }

    pub(crate) fn apply(&mut self, entry: Entry) {
        let Some(kind) = entry.kind else { return };
        match kind {
            Kind::TurnBegan(began) => self.begin_turn(began, entry.at),
            Kind::StepBegan(start) => {
                self.turn.steps = start.step;
                *self.turn.steps_by_agent.entry(start.agent).or_default() += 1;
                self.turn.step = Some(Step::default());
            }
            Kind::Replied(reply) => self.take_reply(reply),
            Kind::CallOpened(start) => {
                if let Some(call) = self.call_mut(&start.tool_call_id) {
                    (call.phase, call.opened_at) = (Phase::Open, entry.at);
                }
            }
            Kind::CallSent(sent) => self.set_phase(&sent.call_id, Phase::Sent),
            Kind::ApprovalAsked(asked) => {
                self.turn.approvals += 1;
                self.call_mut(&asked.call_id)
                    .into_iter()
                    .for_each(|call| call.approvals += 1);
                self.set_phase(&asked.call_id.clone(), Phase::Asked(asked));
            }
            Kind::ApprovalSettled(settled) => self.settle_approval(settled),
            Kind::TaskSpawned(spawned) => self.spawn_task(spawned, entry.at),
            Kind::TaskEnded(ended) => self.end_task(ended),
            Kind::CallEnded(result) => {
                self.set_phase(&result.call_id.clone(), Phase::Ended(result))
            }
            Kind::StepEnded(ended) => self.end_step(ended),
            Kind::ArgumentsScreened(screened) => self.admit_arguments(screened),
            Kind::HistoryScreened(screened) => self.admit_history(screened),
            Kind::HandedOff(handed) => self.hand_off(handed),
            Kind::RepairAsked(repair) => {
                self.turn.repair_asked = true;
                self.view.push(Item::Note(repair.text));
            }
            Kind::Drifted(drift) => self.turn.fingerprint = drift.fingerprint,
            Kind::Concluded(conclusion) => self.turn.conclusion = Some(conclusion),
            Kind::Ruled(ruling) => drop(self.turn.rulings.insert(ruling.key.clone(), ruling)),
            Kind::CallReturned(result) => {
                self.set_phase(&result.call_id.clone(), Phase::Returned(result))
            }
            Kind::InputScreened(screened) => self.admit_input(screened),
            Kind::OutputScreened(passed) => {
                if let Some(reply) = self.turn.step.as_mut().and_then(|step| step.reply.as_mut()) {
                    self.turn.last_text.clone_from(&passed.text);
                    (reply.text, reply.withheld) = (passed.text, false);
                } else if self.turn.remote_answer.take().is_some() {
                    self.take_reply(Reply {
                        text: passed.text,
                        ..Reply::default()
                    });
                }
            }
            Kind::Overflowed(overflowed) => self
                .turn
                .step
                .iter_mut()
                .for_each(|step| step.overflows.push(overflowed.clone())),
            Kind::Compacted(compacted) => self.compact(compacted),
            Kind::RemoteAttached(attached) => self.attach(attached),
            Kind::Retried(_) | Kind::TurnEnded(_) => {}
        }
    }

    fn begin_turn(&mut self, began: TurnBegan, at: Millis) {
        if self.turn.conclusion.is_none() && began.base.is_none() {
            self.close_abandoned_turn(at);
        }
        self.view.coverage.suspend(self.view.items.len());
        if began.base.is_some() {
            // A branch inherits what was said, but no tasks: two conversations could then resume
            // the same one.
            *self = Self {
                view: mem::take(&mut self.view),
                last_task_number: self.last_task_number,
                ..Self::default()
            };
        }
        self.target.take_if(|target| target.agent != began.agent);
        self.attached.task_id.clear();
        if !began.withheld {
            self.view
                .push(Item::User(began.input.clone(), began.images.clone()));
        }
        let remote = began.task.is_some_and(|task| task.remote).then(|| {
            (
                Call {
                    phase: Phase::Open,
                    ..Call::default()
                },
                RemoteRequest::Message(began.input.clone()),
            )
        });
        self.turn = Turn {
            run_id: began.run_id,
            input: began.input,
            withheld: began.withheld.then_some(began.images),
            agent: began.agent,
            fingerprint: began.fingerprint,
            usage: Usage::zero(),
            remote,
            ..Turn::default()
        };
    }

    /// The store ends a task unwritten if even closing it keeps killing processes.
    fn close_abandoned_turn(&mut self, at: Millis) {
        self.end_step(StepEnded::default());
        for task in self.tasks.values_mut().filter(|task| task.ended.is_none()) {
            let outcome = Outcome {
                finish_reason: FinishReason::Aborted.into(),
                ..Outcome::default()
            };
            task.ended = Some(TaskEnded {
                outcome: Some(outcome),
                length: u32::MAX,
                ended_at: at,
                ..TaskEnded::default()
            });
        }
    }

    fn attach(&mut self, attached: RemoteAttached) {
        self.attached = attached;
        if let Some((call, request)) = &mut self.turn.remote {
            let answered = if let RemoteRequest::Decision { remote_id, .. } = request {
                mem::take(remote_id)
            } else {
                String::new()
            };
            (call.phase, *request) = (Phase::Open, RemoteRequest::Follow { answered });
        }
    }

    fn admit_input(
        &mut self,
        InputScreened {
            text,
            blocked,
            agents,
        }: InputScreened,
    ) {
        self.turn.screened_by.extend(agents);
        let rewritten = text.map(|text| self.turn.input = text).is_some();
        match self.turn.withheld.take() {
            Some(images) => self.view.push(Item::User(
                self.turn.input.clone(),
                if blocked { Vec::new() } else { images },
            )),
            None if rewritten => self
                .view
                .replace_last_user_message(&self.turn.input, !blocked),
            None => {}
        }
    }

    fn admit_arguments(
        &mut self,
        ArgumentsScreened {
            call_id,
            arguments_json,
            checks,
        }: ArgumentsScreened,
    ) {
        let Some(Step {
            reply: Some(reply),
            calls,
            ..
        }) = &mut self.turn.step
        else {
            return;
        };
        let Some((index, _, call)) = calls.get_full_mut(&call_id) else {
            return;
        };
        call.screening = Screening::Done { checks };
        if let Some(edit) = call.edits.last_mut() {
            *edit = arguments_json;
        } else if let Some(requested) = reply.calls.get_mut(index) {
            requested.arguments.clone_from(&arguments_json);
            call.arguments = arguments_json;
        }
    }

    fn admit_history(&mut self, screened: HistoryScreened) {
        self.view.replace(screened.replacements);
        self.view.coverage.extend(
            screened.guards,
            screened.items as usize,
            self.view.items.len(),
        );
        if let (Some(target), Some(arguments)) =
            (&mut self.target, screened.transfer_arguments_json)
        {
            target.arguments_json = arguments;
        }
    }

    fn compact(
        &mut self,
        Compacted {
            event,
            items,
            keep_chars,
            usage,
        }: Compacted,
    ) {
        usage.iter().for_each(|usage| self.turn.usage.add(usage));
        match event
            .map(|event| event.summary)
            .filter(|summary| !summary.is_empty())
        {
            Some(summary) => self.view.summarise(items as usize, summary),
            None => self.view.prune(items as usize, keep_chars as usize),
        }
    }

    fn take_reply(&mut self, reply: Reply) {
        if let Some(usage) = &reply.usage {
            self.turn.usage.add(usage);
        }
        self.turn.last_text = if reply.withheld {
            String::new()
        } else {
            reply.text.clone()
        };
        let Some(step) = &mut self.turn.step else {
            if reply.withheld {
                return self.turn.remote_answer = Some(reply);
            }
            // A remote's replies belong to no step, and those at its pauses only carry usage.
            if !reply.text.is_empty() {
                self.view.push(Item::Step {
                    author: self.turn.agent.clone(),
                    reply,
                    results: Vec::new(),
                });
            }
            return;
        };
        self.windows.extend(
            step.overflows
                .pop()
                .map(|tried| (tried.model, tried.window)),
        );
        for call in &reply.calls {
            self.turn.calls += 1;
            let screening = if call.withheld {
                Screening::Withheld
            } else {
                Screening::NotWithheld
            };
            let (name, arguments) = (call.name.clone(), call.arguments.clone());
            step.calls.insert(
                call.id.clone(),
                Call {
                    number: self.turn.calls,
                    name,
                    arguments,
                    screening,
                    ..Call::default()
                },
            );
        }
        step.reply = Some(reply);
    }

    fn settle_approval(&mut self, settled: ApprovalSettled) {
        let decision = settled.decision.unwrap_or_default();
        let Some(call) = self.call_mut(&settled.call_id) else {
            return;
        };
        let Phase::Asked(asked) = call.phase.clone() else {
            return;
        };
        if let Some(edit) = &decision.arguments_json {
            call.screening = if edit.is_empty() {
                Screening::Withheld
            } else {
                Screening::NotWithheld
            };
            call.edits.push(edit.clone());
        }
        call.has_persons_words |=
            !decision.approved || decision.result.is_some() || decision.arguments_json.is_some();
        call.phase = Phase::Decided(asked.clone(), decision.clone());
        let name = call.name.clone();
        match &mut self.turn.remote {
            Some((_, request)) if !asked.remote_id.is_empty() => {
                *request = RemoteRequest::Decision {
                    kind: asked.kind(),
                    remote_id: asked.remote_id,
                    decision,
                };
            }
            // Only a person's plain yes: a rule speaks for one call, and an edit says that the call
            // was wrong.
            None if asked.kind() == ApprovalKind::Tool
                && decision.approved
                && decision.arguments_json.is_none()
                && decision.decided_by != BY_RULE =>
            {
                self.approved.insert(name, asked.fingerprint);
            }
            _ => {}
        }
    }

    fn spawn_task(&mut self, spawned: TaskSpawned, at: Millis) {
        let number = spawned
            .task_id
            .strip_prefix("task_")
            .and_then(|number| number.parse().ok());
        self.last_task_number = self.last_task_number.max(number.unwrap_or_default());
        self.set_phase(&spawned.call_id, Phase::Delegated(spawned.task_id.clone()));
        if spawned.background && !self.turn.background.contains(&spawned.task_id) {
            self.turn.background.push(spawned.task_id.clone());
        }
        let task = Delegation {
            spawned,
            run_id: self.turn.run_id.clone(),
            started_at: at,
            ended: None,
        };
        self.tasks.insert(task.spawned.task_id.clone(), task);
    }

    fn end_task(&mut self, ended: TaskEnded) {
        if let Some(usage) = ended
            .outcome
            .as_ref()
            .and_then(|outcome| outcome.usage.as_ref())
        {
            self.turn.usage.add(usage);
        }
        if let Some(task) = self.tasks.get_mut(&ended.task_id) {
            task.ended = Some(ended);
        }
    }

    fn end_step(
        &mut self,
        StepEnded {
            cuts,
            provider_json,
            ..
        }: StepEnded,
    ) {
        self.turn.rulings.retain(|_, ruling| ruling.lasting);
        let Some(Step {
            reply: Some(mut reply),
            calls,
            ..
        }) = self.turn.step.take()
        else {
            return;
        };
        if mem::take(&mut reply.withheld) {
            reply.text.clear();
        }
        if !provider_json.is_empty() {
            reply.provider_json = provider_json;
        }
        let measured = reply.usage.as_ref().and_then(Usage::total_tokens);
        let shown = |(id, call): (String, Call)| {
            let mut result = match call.phase {
                Phase::Ended(result) => result,
                _ => results::failure(
                    &id,
                    &call.name,
                    Code::Cancelled.because("The run ended first.").into(),
                ),
            };
            let mut content = match cuts.get(&id) {
                Some(limit) => results::cut(
                    &result.content,
                    result.footer_bytes as usize,
                    *limit as usize,
                ),
                None => mem::take(&mut result.content),
            };
            if let Some(edited) = call.edits.last() {
                content += &format!(
                    "\n[A reviewer changed the arguments to: {}]",
                    results::clip(edited, 2000)
                );
            }
            Shown {
                content,
                is_error: result.error.is_some(),
                has_persons_words: call.has_persons_words,
            }
        };
        let results: Vec<_> = calls.into_iter().map(shown).collect();
        let added = estimate_tokens(results.iter().map(|result| result.content.len()).sum());
        self.view.push(Item::Step {
            author: self.turn.agent.clone(),
            reply,
            results,
        });
        if let Some(tokens) = measured {
            self.view.measured = Some((self.view.items.len(), tokens.saturating_add(added)));
        }
    }

    fn hand_off(&mut self, handed: HandedOff) {
        let filter = handed.filter();
        let handoff = handed.handoff.unwrap_or_default();
        self.turn.handoffs += 1;
        self.turn.last_transfer = Some(handoff.tool_call_id.clone());
        self.turn.agent.clone_from(&handoff.to);
        self.turn.fingerprint = handed.fingerprint;
        self.approved.clear();
        let (agent, from) = (handoff.to.clone(), handoff.from.clone());
        self.target = Some(Target {
            agent,
            from,
            arguments_json: handed.arguments_json,
        });
        let kept = match self
            .turn
            .rulings
            .remove(&handoff.tool_call_id)
            .and_then(|ruling| ruling.answer)
        {
            Some(Answer::Filtered(filtered)) => filtered.messages,
            _ => Vec::new(),
        };
        self.view.hand_off(handoff, filter, kept);
    }
}
