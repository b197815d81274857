//! A run with its live tasks and pending approvals, and the rules that change them.
//!
//! The run is the unit of order: every rule sees all of it, and what the rules changed is written
//! as a whole, provided that the run's row still has the version that they saw. Nothing here does
//! I/O or reads a clock.

mod approvals;
mod budget;
mod claims;
mod commit;
mod stopping;
mod waiting;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

pub use claims::MAX_LOST_LEASES;
use retinue_proto::{
    Code, Failure,
    api::{self, BusyPolicy, Event, FinishReason, RunState, Usage, event},
    ids,
    mesh::{
        Brief, Claim, Delivery, NewRun, Outcome, Prefix, Record, RunContext, Stage, StoredApproval,
        StoredRun, StoredTask,
    },
    queue,
    time::{self, Millis},
};

/// The lead's task number.
const LEAD: u32 = 0;

#[derive(Clone, Debug)]
pub struct Ledger {
    run: StoredRun,
    /// Boxed, because a node of the map has room for eleven and most runs have a few.
    tasks: BTreeMap<u32, Box<StoredTask>>,
    /// Pending ones only, by id.
    approvals: BTreeMap<String, StoredApproval>,
    runnable: BTreeSet<u32>,
    changes: Changes,
}

/// What the rules have done since the ledger was last written.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// Tasks to write, or to delete if they are gone, and whether their deadline starts afresh.
    pub tasks: BTreeMap<u32, bool>,
    pub approvals: BTreeMap<String, StoredApproval>,
    pub log: Vec<LogRow>,
    pub deliveries: Vec<Delivery>,
    /// Claims whose holders have news, with each holder's process id.
    pub news: Vec<(u64, Claim)>,
    /// Whether the run paused or ended.
    pub settled: bool,
    /// Whether a parked task has an ended child that did not wake it.
    pub nudge: bool,
}

#[derive(Clone, Debug)]
pub struct LogRow {
    pub conversation: String,
    pub position: u32,
    /// The number of its last event, or 0 if it has none.
    pub last_event: u32,
    pub record: Record,
}

impl Ledger {
    /// A new run. `previous` is the latest run of its session.
    pub fn open(new: &NewRun, previous: Option<&StoredRun>, now: Millis) -> Result<Self, Failure> {
        let context = RunContext {
            created_at: now,
            ..new.context.clone().unwrap_or_default()
        };
        let busy = previous.filter(|previous| !leaves_session_free(previous));
        if let (Some(busy), BusyPolicy::Unspecified) = (busy, new.if_busy()) {
            return Err(refuse_busy_session(busy));
        }
        let start = api::RunStart {
            agent: context.agent.clone(),
            session_id: context.session_id.clone(),
            principal: context.principal().to_owned(),
        };
        let run = StoredRun {
            state: RunState::Queued.into(),
            turn: previous.map_or(0, |previous| previous.turn) + 1,
            previous_id: previous
                .and_then(|previous| previous.context.as_ref())
                .map(|context| context.id.clone())
                .unwrap_or_default(),
            waiting: true,
            format: new.format,
            queued: new.opening.clone(),
            usage: Some(Usage {
                delegated: Some(Box::new(Usage::zero())),
                ..Usage::zero()
            }),
            agent_name: context.agent.clone(),
            context: Some(context),
            ..StoredRun::default()
        };
        let mut ledger = Self::restore(run, [], []);
        ledger.notice(event::Kind::RunStart(start), None, now);
        if busy.is_none() {
            ledger.take_turn(previous, now);
        }
        Ok(ledger)
    }

    pub fn restore(
        run: StoredRun,
        tasks: impl IntoIterator<Item = StoredTask>,
        approvals: impl IntoIterator<Item = StoredApproval>,
    ) -> Self {
        let tasks: BTreeMap<_, _> = tasks
            .into_iter()
            .map(|task| (task.number, Box::new(task)))
            .collect();
        let runnable = tasks
            .values()
            .filter(|task| task.stage() == Stage::Runnable)
            .map(|task| task.number)
            .collect();
        let approvals = approvals
            .into_iter()
            .filter_map(|stored| Some((stored.approval.as_ref()?.id.clone(), stored)));
        Self {
            run,
            tasks,
            approvals: approvals.collect(),
            runnable,
            changes: Changes::default(),
        }
    }

    /// Takes over the session's conversation from the run before, which has ended.
    ///
    /// A run that was cancelled while queued takes its turn too, only to pass the conversation on.
    pub fn take_turn(&mut self, previous: Option<&StoredRun>, now: Millis) {
        if !mem::take(&mut self.run.waiting) {
            return;
        }
        let first = || Prefix {
            conversation: ids::conversation(self.id(), LEAD, 0),
            length: 0,
        };
        let lead = previous
            .and_then(|previous| previous.lead.clone())
            .unwrap_or_else(first);
        self.run.lead = Some(lead.clone());
        self.run.format = self
            .run
            .format
            .max(previous.map_or(0, |previous| previous.format));
        if self.run.state() == RunState::Done {
            return;
        }
        let context = self.context();
        let registered = context
            .registered
            .iter()
            .any(|agent| agent.name == context.agent);
        let brief = Brief {
            agent: context.agent.clone(),
            queue: queue::lead(if registered {
                queue::REGISTERED
            } else {
                &context.agent
            }),
            conversation: lead.conversation,
            ..Brief::default()
        };
        let opening = self.run.queued.take().unwrap_or_default();
        let task = StoredTask {
            brief: Some(brief),
            opening: Some(opening),
            length: lead.length,
            ..StoredTask::default()
        };
        self.tasks.insert(LEAD, Box::new(task));
        self.set_stage(LEAD, Stage::Runnable);
        self.run.set_state(RunState::Running);
        self.run.clock_since = Some(now);
    }

    pub fn id(&self) -> &str {
        &self.context().id
    }

    pub fn tenant(&self) -> &str {
        self.context().tenant()
    }

    pub fn context(&self) -> &RunContext {
        self.run
            .context
            .as_ref()
            .expect("a run is never stored without its context")
    }

    pub fn stored(&self) -> &StoredRun {
        &self.run
    }

    pub fn task(&self, number: u32) -> Option<&StoredTask> {
        self.tasks.get(&number).map(Box::as_ref)
    }

    /// Notes that a process of this format is about to write the run's log.
    pub fn raise_format(&mut self, format: u32) {
        self.run.format = self.run.format.max(format);
    }

    /// Whether no rule will ever change the run again.
    pub fn is_final(&self) -> bool {
        leaves_session_free(&self.run)
    }

    /// Hands over what is to be written, under the next version.
    pub fn take_changes(&mut self) -> Changes {
        self.run.version += 1;
        mem::take(&mut self.changes)
    }

    /// The run as clients see it.
    pub fn describe(&self) -> api::Run {
        let (run, context) = (&self.run, self.context());
        let outcome = run.outcome.clone().unwrap_or_default();
        let paused = run.state() == RunState::Paused;
        api::Run {
            id: context.id.clone(),
            agent: context.agent.clone(),
            session_id: context.session_id.clone(),
            state: run.state,
            finish_reason: if paused {
                FinishReason::AwaitingApproval.into()
            } else {
                outcome.finish_reason
            },
            text: outcome.text,
            object_json: outcome.object_json,
            agent_name: run.agent_name.clone(),
            steps: run.steps,
            usage: run.usage.clone(),
            background_tasks: outcome.background_tasks,
            pending_approvals: self
                .pending_in_call_order()
                .filter_map(|stored| stored.approval.clone())
                .collect(),
            error: outcome.error,
            messages: Vec::new(),
            last_event: run.last_event,
            created_at: Some(time::timestamp(context.created_at)),
            finished_at: run
                .outcome
                .is_some()
                .then(|| time::timestamp(run.finished_at)),
            trace_id: context
                .trace
                .as_ref()
                .map(retinue_proto::mesh::Trace::hex_id)
                .unwrap_or_default(),
            metadata: context.metadata.clone(),
            principal: context.principal().to_owned(),
        }
    }

    /// A record's events, complete with the run's result if they include its end.
    pub fn events(&self, record: &Record) -> Vec<Event> {
        let mut events = record.events(self.id());
        if let Some(Event {
            kind: Some(event::Kind::RunDone(run)),
            ..
        }) = events.last_mut()
        {
            **run = self.describe();
        }
        events
    }

    fn finish(&mut self, outcome: Outcome, now: Millis) {
        self.run.set_state(RunState::Done);
        (self.run.outcome, self.run.finished_at) = (
            Some(Outcome {
                usage: None,
                ..outcome
            }),
            now,
        );
        self.run.queued = None;
        self.notice(event::Kind::RunDone(Box::default()), None, now);
        self.changes.settled = true;
        let context = self.context();
        let collector = context
            .trace
            .as_ref()
            .is_some_and(|trace| trace.exported)
            .then(String::new);
        for webhook in context
            .run_webhooks
            .iter()
            .cloned()
            .chain(collector)
            .collect::<Vec<_>>()
        {
            self.deliver(webhook, None, now);
        }
    }

    /// Adds an event of the store's own.
    fn notice(&mut self, kind: event::Kind, subagent: Option<api::Subagent>, now: Millis) {
        self.run.last_event += 1;
        if self.changes.log.is_empty() {
            // No conversation has the run's own id, so it can key the records that belong to none.
            let (conversation, position) = (self.id().to_owned(), self.run.last_event);
            let record = Record {
                first_event: position,
                ..Record::default()
            };
            self.changes.log.push(LogRow {
                conversation,
                position,
                last_event: 0,
                record,
            });
        }
        if let Some(row) = self.changes.log.last_mut() {
            let event = Event {
                time: Some(time::timestamp(now)),
                subagent,
                kind: Some(kind),
                ..Event::default()
            };
            row.record.notices.push(event);
            row.last_event = self.run.last_event;
        }
    }

    fn deliver(&mut self, webhook: String, approval: Option<api::Approval>, now: Millis) {
        let subject = approval.as_ref().map_or(self.id(), |approval| &approval.id);
        let (id, tenant, run_id) = (
            format!("{subject}_{webhook}"),
            self.tenant().to_owned(),
            self.id().to_owned(),
        );
        self.changes.deliveries.push(Delivery {
            id,
            tenant,
            run_id,
            webhook,
            approval,
            created_at: now,
        });
    }

    /// A task, marked to be written.
    fn edit(&mut self, number: u32) -> Option<&mut StoredTask> {
        let task = self.tasks.get_mut(&number)?;
        self.changes.tasks.entry(number).or_default();
        Some(task)
    }

    fn set_stage(&mut self, number: u32, stage: Stage) {
        let Some(task) = self.tasks.get_mut(&number) else {
            return;
        };
        task.set_stage(stage);
        if stage != Stage::Parked {
            (task.awaited, task.eager, task.wake_at) = Default::default();
        }
        self.changes.tasks.insert(number, true);
        if stage == Stage::Runnable {
            self.runnable.insert(number);
        } else {
            self.runnable.remove(&number);
        }
    }

    fn remove_task(&mut self, number: u32) {
        self.tasks.remove(&number);
        self.runnable.remove(&number);
        self.changes.tasks.insert(number, false);
    }

    /// Oldest first. A child's number is above its parent's, and a leaf needs no search at all.
    fn children(&self, parent: u32) -> impl Iterator<Item = &StoredTask> {
        let count = self
            .tasks
            .get(&parent)
            .map_or(0, |task| task.children as usize);
        self.tasks
            .range(parent..)
            .map(|(_, task)| &**task)
            .filter(move |task| task.parent == Some(parent))
            .take(count)
    }

    fn live_children(&self, parent: u32) -> impl Iterator<Item = &StoredTask> {
        self.children(parent)
            .filter(|task| task.stage() != Stage::Ended)
    }
}

pub(crate) fn leaves_session_free(run: &StoredRun) -> bool {
    run.state() == RunState::Done && !run.waiting
}

pub(crate) fn refuse_busy_session(busy: &StoredRun) -> Failure {
    let run_id = busy.context.as_ref().map_or("", |context| &context.id);
    let otherwise = "cancel it, or set if_busy to queue or interrupt";
    if busy.state() == RunState::Paused {
        Code::SessionAwaitingApproval.because(format!(
            "the session's run {run_id} is paused; decide its approvals, {otherwise}"
        ))
    } else {
        Code::SessionBusy.because(format!(
            "the session is busy with run {run_id}; wait for it, {otherwise}"
        ))
    }
}

/// The call that started a task; empty for the lead.
fn starting_call(task: &StoredTask) -> &str {
    task.brief
        .as_ref()
        .and_then(|brief| brief.subagent.as_ref())
        .map_or("", |place| &place.tool_call_id)
}

fn background_slots(task: &StoredTask) -> usize {
    task.brief
        .as_ref()
        .map_or(0, |brief| brief.background_slots as usize)
}

pub(crate) fn queue_of(task: &StoredTask) -> &str {
    task.brief.as_ref().map_or("", |brief| &brief.queue)
}
