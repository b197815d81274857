//! The state of a conversation: a fold over its log, and nothing else.

use std::{collections::BTreeMap, mem};

use indexmap::IndexMap;
use retinue_proto::{
    Code,
    api::{self, ApprovalKind, Decision, FinishReason, TaskStatus, Usage},
    mesh::{
        ApprovalAsked, ApprovalSettled, CallResult, Conclusion, Entry, HandedOff, Outcome, Prefix, Record, Reply,
        TaskEnded, TaskSpawned, TurnBegan, entry::Kind,
    },
    time::Millis,
};

use crate::{
    Item, RemoteRequest, Shown, results,
    view::{View, assistant_message},
};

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
    pub agent: String,
    pub fingerprint: String,
    pub steps: u32,
    pub steps_by_agent: BTreeMap<String, u32>,
    pub calls: u32,
    pub approvals: u32,
    pub handoffs: u32,
    pub last_transfer: Option<String>,
    pub repair_asked: bool,
    pub usage: Usage,
    pub last_text: String,
    pub step: Option<Step>,
    /// A remote turn has no steps, only one call that may pause and go on.
    pub remote: Option<(Call, RemoteRequest)>,
    pub conclusion: Option<Conclusion>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Step {
    pub reply: Option<Reply>,
    pub calls: IndexMap<String, Call>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Call {
    /// Its place among the turn's calls, from 1.
    pub number: u32,
    pub name: String,
    /// The model's, or the reviewer's after an edit.
    pub arguments: String,
    pub opened_at: Millis,
    pub phase: Phase,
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
        Prefix { conversation: self.spawned.conversation.clone(), length }
    }

    pub(crate) fn outcome(&self) -> Option<&Outcome> {
        self.ended.as_ref()?.outcome.as_ref()
    }

    pub fn describe(&self, now: Millis) -> api::Task {
        let status = self.outcome().map_or(TaskStatus::Running, |outcome| outcome.finish_reason().task_status());
        let until = self.ended.as_ref().map_or(now, |ended| ended.ended_at);
        api::Task {
            task_id: self.spawned.task_id.clone(),
            agent: self.spawned.agent.clone(),
            status: status.into(),
            description: self.spawned.description.clone(),
            elapsed_ms: (until - self.started_at).max(0) as u64,
            error: self.failure().filter(|_| status == TaskStatus::Failed).map(Into::into),
            run_id: self.run_id.clone(),
        }
    }
}

impl Conversation {
    /// Folds a conversation's records, after those of each conversation that it branched from.
    pub fn replay(lineage: impl IntoIterator<Item = Vec<Record>>) -> Self {
        lineage.into_iter().fold(Self::default(), |base, records| {
            // A branch inherits what was said, but no tasks: two conversations could then resume the same one.
            let mut branch = Self { view: base.view, last_task_number: base.last_task_number, ..Self::default() };
            records.into_iter().flat_map(|record| record.entries).for_each(|entry| branch.apply(entry));
            branch
        })
    }

    /// The model's view, followed by the reply whose calls are still open.
    pub fn messages(&self) -> Vec<api::Message> {
        let mut messages = self.view.messages();
        messages.extend(self.turn.step.iter().filter_map(|step| step.reply.as_ref()).map(assistant_message));
        messages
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
                self.set_phase(&asked.call_id.clone(), Phase::Asked(asked));
            }
            Kind::ApprovalSettled(settled) => self.settle_approval(settled),
            Kind::TaskSpawned(spawned) => self.spawn_task(spawned, entry.at),
            Kind::TaskEnded(ended) => self.end_task(ended),
            Kind::CallEnded(result) => self.set_phase(&result.call_id.clone(), Phase::Ended(result)),
            Kind::StepEnded(ended) => self.end_step(&ended.cuts),
            Kind::HandedOff(handed) => self.hand_off(handed),
            Kind::RepairAsked(repair) => {
                self.turn.repair_asked = true;
                self.view.push(Item::User(repair.text));
            }
            Kind::Drifted(drift) => self.turn.fingerprint = drift.fingerprint,
            Kind::Concluded(conclusion) => self.turn.conclusion = Some(conclusion),
            Kind::Retried(_) | Kind::TurnEnded(_) => {}
        }
    }

    fn begin_turn(&mut self, began: TurnBegan, at: Millis) {
        if self.turn.conclusion.is_none() {
            self.close_abandoned_turn(at);
        }
        self.target.take_if(|target| target.agent != began.agent);
        self.view.push(Item::User(began.input.clone()));
        let remote = began
            .task
            .is_some_and(|task| task.remote)
            .then(|| (Call { phase: Phase::Open, ..Call::default() }, RemoteRequest::Message(began.input.clone())));
        self.turn = Turn {
            run_id: began.run_id,
            input: began.input,
            agent: began.agent,
            fingerprint: began.fingerprint,
            usage: Usage::zero(),
            remote,
            ..Turn::default()
        };
    }

    /// The store ends a task unwritten if even closing it keeps killing processes.
    fn close_abandoned_turn(&mut self, at: Millis) {
        self.end_step(&BTreeMap::new());
        for task in self.tasks.values_mut().filter(|task| task.ended.is_none()) {
            let outcome = Outcome { finish_reason: FinishReason::Aborted.into(), ..Outcome::default() };
            task.ended =
                Some(TaskEnded { outcome: Some(outcome), length: u32::MAX, ended_at: at, ..TaskEnded::default() });
        }
    }

    fn take_reply(&mut self, reply: Reply) {
        if let Some(usage) = &reply.usage {
            self.turn.usage.add(usage);
        }
        self.turn.last_text.clone_from(&reply.text);
        let Some(step) = &mut self.turn.step else {
            return self.view.push(Item::Step { reply, results: Vec::new() });
        };
        for call in &reply.calls {
            self.turn.calls += 1;
            let (name, arguments) = (call.name.clone(), call.arguments.clone());
            step.calls.insert(call.id.clone(), Call { number: self.turn.calls, name, arguments, ..Call::default() });
        }
        step.reply = Some(reply);
    }

    fn settle_approval(&mut self, settled: ApprovalSettled) {
        let decision = settled.decision.unwrap_or_default();
        let Some(call) = self.call_mut(&settled.call_id) else { return };
        let Phase::Asked(asked) = call.phase.clone() else { return };
        if let Some(edited) = &decision.arguments_json {
            call.arguments.clone_from(edited);
        }
        call.phase = Phase::Decided(asked.clone(), decision.clone());
        let name = call.name.clone();
        match &mut self.turn.remote {
            Some((_, request)) if !asked.remote_id.is_empty() => {
                *request = RemoteRequest::Decision { kind: asked.kind(), remote_id: asked.remote_id, decision };
            }
            None if decision.approved && asked.kind() == ApprovalKind::Tool => {
                self.approved.insert(name, asked.fingerprint);
            }
            _ => {}
        }
    }

    fn spawn_task(&mut self, spawned: TaskSpawned, at: Millis) {
        let number = spawned.task_id.strip_prefix("task_").and_then(|number| number.parse().ok());
        self.last_task_number = self.last_task_number.max(number.unwrap_or_default());
        self.set_phase(&spawned.call_id, Phase::Delegated(spawned.task_id.clone()));
        let task = Delegation { spawned, run_id: self.turn.run_id.clone(), started_at: at, ended: None };
        self.tasks.insert(task.spawned.task_id.clone(), task);
    }

    fn end_task(&mut self, ended: TaskEnded) {
        if let Some(usage) = ended.outcome.as_ref().and_then(|outcome| outcome.usage.as_ref()) {
            self.turn.usage.add(usage);
        }
        if let Some(task) = self.tasks.get_mut(&ended.task_id) {
            task.ended = Some(ended);
        }
    }

    fn end_step(&mut self, cuts: &BTreeMap<String, u32>) {
        let Some(Step { reply: Some(reply), calls }) = self.turn.step.take() else { return };
        let shown = |(id, call): (String, Call)| {
            let mut result = match call.phase {
                Phase::Ended(result) => result,
                _ => results::failure(&id, &call.name, Code::Cancelled.because("The run ended first.").into()),
            };
            let content = match cuts.get(&id) {
                Some(limit) => results::cut(&result.content, result.footer_bytes as usize, *limit as usize),
                None => mem::take(&mut result.content),
            };
            Shown { content, is_error: result.error.is_some() }
        };
        self.view.push(Item::Step { reply, results: calls.into_iter().map(shown).collect() });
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
        self.target = Some(Target { agent, from, arguments_json: handed.arguments_json });
        self.view.hand_off(handoff, filter);
    }
}
