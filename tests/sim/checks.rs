//! What must hold whatever happens.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Mutex, OnceLock},
};

use retinue_agent::{Item, Prompt};
use retinue_mesh::lock;
use retinue_model::{Approval, ApprovalKind, CallId, ProcessId};
use retinue_proto::api::{self, Event, event::Kind};
use retinue_tools::CallContext;

use super::{
    chance::{SAID, TOKENS_PER_CALL},
    database::{Rows, RunRows},
};

/// Keeps what was seen inside the product's own tasks, where a panic would end the process.
#[derive(Default)]
pub struct Witness {
    first_finding: OnceLock<String>,
    /// How often each call really left a runner, as the tools and remotes would count.
    sendings: Mutex<BTreeMap<CallId, usize>>,
}

impl Witness {
    pub fn report(&self, finding: String) {
        self.first_finding.get_or_init(|| finding);
    }

    pub fn require(&self, holds: bool, promise: &str) {
        if let Err(finding) = require(holds, promise) {
            self.report(finding);
        }
    }

    pub fn first_finding(&self) -> Option<String> {
        self.first_finding.get().cloned()
    }

    pub fn count_sending(&self, call: &CallId) {
        *lock(&self.sendings).entry(call.clone()).or_default() += 1;
    }
}

fn require(holds: bool, promise: &str) -> Result<(), String> {
    if holds {
        Ok(())
    } else {
        Err(format!("it is not true that {promise}"))
    }
}

/// A task that is being stopped can pass to another process before its holder has heard.
pub fn has_no_rival(rows: &Rows, context: &CallContext, process: ProcessId) -> bool {
    let Some(row) = rows.runs[&context.run.id].tasks.get(&context.claim.task) else {
        return true;
    };
    row.task.stop.is_some() || row.task.lease().is_none_or(|lease| lease.holder == process)
}

pub fn answers_every_call(prompt: &Prompt) -> bool {
    prompt.items.iter().all(|item| match &**item {
        Item::Step { reply, results, .. } => reply.calls.len() == results.len(),
        _ => true,
    })
}

pub fn is_approved(rows: &Rows, context: &CallContext, call: &CallId) -> bool {
    approvals_of(&rows.runs[&context.run.id], call)
        .any(|approval| approval.request.kind == ApprovalKind::Tool && was_granted(approval))
}

fn approvals_of<'a>(run: &'a RunRows, call: &'a CallId) -> impl Iterator<Item = &'a Approval> {
    run.approvals
        .values()
        .filter(move |approval| approval.request.call_id == *call)
}

fn was_granted(approval: &Approval) -> bool {
    approval
        .settlement
        .as_ref()
        .is_some_and(|settlement| settlement.decision.approved)
}

/// Returns the events of all of them.
pub fn finished_runs(rows: &Rows, witness: &Witness) -> Result<Vec<Event>, String> {
    if let Some(finding) = witness.first_finding() {
        return Err(finding);
    }
    for (call, times) in &*lock(&witness.sendings) {
        let allows_another = |approval: &&Approval| match approval.request.kind {
            ApprovalKind::OutcomeUnknown => was_granted(approval),
            _ => approval.request.tool_name == "remote",
        };
        // A retry goes on with the calls of the run before it.
        let approvals = rows.runs.values().flat_map(|run| approvals_of(run, call));
        let allowed = 1 + approvals.filter(allows_another).count();
        require(
            *times <= allowed,
            "a call is repeated only when somebody asks for that",
        )?;
    }
    let mut events = Vec::new();
    for run in rows.runs.values() {
        finished_run(run)?;
        events.extend_from_slice(&run.events);
    }
    Ok(events)
}

fn finished_run(run: &RunRows) -> Result<(), String> {
    let numbers = run.events.iter().map(|event| event.number);
    require(
        numbers.eq(1..=run.events.len() as u32),
        "events have no gaps",
    )?;
    require(
        run.tasks.is_empty() && run.pending().next().is_none(),
        "nothing is left behind",
    )?;
    let kinds: Vec<_> = run
        .events
        .iter()
        .filter_map(|event| event.kind.as_ref())
        .collect();
    let [Kind::RunStart(_), between @ .., Kind::RunDone(result)] = &kinds[..] else {
        return require(false, "a run starts and ends");
    };
    let is_internal = result
        .error
        .as_ref()
        .is_some_and(|error| error.code == "INTERNAL");
    require(!is_internal, "the ledger's invariants hold")?;
    everything_ends_once(between)?;
    let usage = result.usage.as_ref().unwrap();
    let local_calls = usage
        .by_model
        .get("ollama/m")
        .map_or(0, |usage| usage.model_calls);
    let before_last_call = u64::from(local_calls.saturating_sub(1)) * TOKENS_PER_CALL;
    require(
        before_last_call < run.run.context.limits.max_tokens(),
        "at most one call passes the limit",
    )?;
    usage_adds_up(&run.events, usage)
}

fn everything_ends_once(kinds: &[&Kind]) -> Result<(), String> {
    // By call: its starts, and its results.
    let mut calls: HashMap<&str, [u32; 2]> = HashMap::new();
    let mut open_tasks = 0;
    let mut open_steps = 0;
    let mut open_waits = 0;
    for kind in kinds {
        match kind {
            Kind::RunStart(_) | Kind::RunDone(_) => require(false, "a run starts and ends once")?,
            Kind::ToolStart(start) => calls.entry(&start.tool_call_id).or_default()[0] += 1,
            Kind::ToolDone(done) => calls.entry(&done.tool_call_id).or_default()[1] += 1,
            Kind::ToolError(failed) => calls.entry(&failed.tool_call_id).or_default()[1] += 1,
            Kind::TaskStart(_) => open_tasks += 1,
            Kind::TaskDone(_) => open_tasks -= 1,
            Kind::StepStart(_) => open_steps += 1,
            Kind::StepDone(_) => open_steps -= 1,
            Kind::WaitStart(_) => open_waits += 1,
            Kind::WaitDone(_) => open_waits -= 1,
            _ => {}
        }
    }
    require(
        calls.values().all(|counts| *counts == [1, 1]),
        "every call has exactly one result",
    )?;
    require(open_waits == 0, "every wait ends")?;
    require(
        open_tasks == 0 && open_steps == 0,
        "every task and step ends",
    )
}

fn usage_adds_up(events: &[Event], usage: &api::Usage) -> Result<(), String> {
    let mut replies = 0;
    let mut delegated = 0;
    for event in events {
        let depth = event.subagent.as_ref().map_or(0, |subagent| subagent.depth);
        match &event.kind {
            Some(Kind::TextDone(done)) if done.text == SAID => replies += 1,
            Some(Kind::ContextCompacted(compacted)) if !compacted.summary.is_empty() => {
                replies += 1
            }
            Some(Kind::TaskDone(done)) if depth == 1 => {
                delegated += done.usage.as_ref().map_or(0, |usage| usage.model_calls);
            }
            _ => {}
        }
    }
    let tokens = u64::from(replies) * TOKENS_PER_CALL;
    let by_model: u32 = usage.by_model.values().map(|usage| usage.model_calls).sum();
    require(usage.model_calls == replies, "every reply is counted once")?;
    let estimated = usage.total_tokens().unwrap().checked_sub(tokens);
    let adds_up = estimated.is_some_and(|tokens| (tokens > 0) == (usage.estimated_calls > 0));
    require(adds_up, "tokens add up")?;
    require(by_model == replies, "usage by model adds up")?;
    require(
        usage.delegated.as_ref().unwrap().model_calls == delegated,
        "delegated usage adds up",
    )
}
