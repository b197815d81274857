//! Waiting out an outage of a provider, a tool or an extension.
//!
//! The log has only a wait's start and its end. The time of the next try is the task's timer, so
//! whichever process claims the task next simply tries.

use std::collections::{HashMap, HashSet};

use retinue_model::{CallId, Dependency, EntryKind, Millis, WaitBegan, WaitEnded, WaitKind};
use retinue_proto::ids;

use crate::{Outage, Reach, context::Context};

/// Between these, tries are a quarter of the outage's age apart. So a short one costs little time,
/// and a long one few requests.
const SHORTEST_DELAY_MS: Millis = 1000;
const LONGEST_DELAY_MS: Millis = 15_000;

/// Names an effect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Attempt {
    Model,
    Discovery,
    Call(CallId),
    Consult(String),
}

/// What this claim knows of its waits beyond the log.
#[derive(Debug, Default)]
pub(crate) struct Waits {
    next_try: HashMap<Dependency, Millis>,
    /// The one effect that finds out whether each is back.
    trials: HashMap<Dependency, Attempt>,
    /// In this step. Other calls to them fail at once, and do not each wait again.
    given_up: HashSet<Dependency>,
    is_stopping: bool,
}

/// An outage that is worth waiting out.
pub(crate) struct Waiting {
    pub began: WaitBegan,
    pub next_try: Millis,
}

impl Waits {
    pub fn begin_step(&mut self) {
        self.given_up.clear();
    }

    /// A task that has been cancelled waits for nothing.
    pub fn stop(&mut self) {
        self.is_stopping = true;
        self.next_try.clear();
    }
}

/// Whether an effect may start now. If not, something will wake the task.
pub(crate) fn may_try(
    cx: &mut Context,
    dependency: impl FnOnce() -> Dependency,
    attempt: impl FnOnce() -> Attempt,
) -> bool {
    if cx.log().turn.waits.is_empty() {
        return true;
    }
    let dependency = dependency();
    if !cx.log().turn.waits.contains_key(&dependency) {
        return true;
    }
    if let Some(at) = cx
        .waits
        .next_try
        .get(&dependency)
        .filter(|at| cx.now < **at)
    {
        cx.outbox.wake_at(*at);
        return false;
    }
    if cx
        .waits
        .trials
        .get(&dependency)
        .is_some_and(|trial| cx.outbox.is_in_flight(trial))
    {
        return false;
    }
    cx.waits.trials.insert(dependency, attempt());
    true
}

pub(crate) fn is_waiting_for_model(cx: &Context) -> bool {
    cx.log()
        .turn
        .waits
        .keys()
        .any(|dependency| dependency.kind == WaitKind::Provider)
}

/// `None` if the outage is to be taken for a failure.
pub(crate) fn assess(cx: &mut Context, outage: Outage) -> Option<Waiting> {
    let open = cx.log().turn.waits.get(&outage.dependency).copied();
    let mut since = open
        .or_else(|| earlier_in_step(cx, &outage))
        .unwrap_or(cx.now);
    let patience = outage.patience.as_millis() as Millis;
    let earliest = cx.now.saturating_add(
        outage
            .retry_after
            .map_or(0, |wait| wait.as_millis() as Millis),
    );
    // Patience is for a provider that serves nobody, so a long line begins the wait anew.
    let served_at = outage
        .last_served
        .map(|ago| cx.now - ago.as_millis() as Millis);
    if let Some(served_at) = served_at.filter(|at| *at > since && earliest > since + patience / 2) {
        since = served_at;
        if open.is_some() {
            end(cx, outage.dependency.clone(), Ending::Unanswered);
        }
    }
    let until = since.saturating_add(patience);
    let is_hopeless = earliest >= until
        || cx.waits.is_stopping
        || cx.waits.given_up.contains(&outage.dependency)
        || (open.is_none() && may_be_wrong_address(cx, &outage));
    if is_hopeless {
        if cx.log().turn.waits.contains_key(&outage.dependency) {
            end(cx, outage.dependency.clone(), Ending::Unanswered);
            cx.waits.given_up.insert(outage.dependency);
        }
        return None;
    }
    let delay = ((cx.now - since) / 4).clamp(SHORTEST_DELAY_MS, LONGEST_DELAY_MS);
    let next_try = earliest.max(cx.now + delay) + jitter(cx, delay / 2);
    let Outage {
        dependency, reason, ..
    } = outage;
    Some(Waiting {
        began: WaitBegan {
            dependency,
            reason,
            since,
            until,
        },
        next_try: next_try.min(until),
    })
}

impl Waiting {
    /// Begins the wait, or prolongs it.
    pub fn begin(self, cx: &mut Context) {
        let dependency = &self.began.dependency;
        cx.waits.next_try.insert(dependency.clone(), self.next_try);
        cx.waits.trials.remove(dependency);
        if !cx.log().turn.waits.contains_key(dependency) {
            cx.record_now(EntryKind::WaitBegan(self.began));
        }
    }
}

/// An effect has got through, whatever its result.
pub(crate) fn note_answer(cx: &mut Context, attempt: &Attempt) {
    // The agent's model may have been changed for another while the task waited.
    let is_answered = |dependency: &&Dependency| match dependency.kind {
        WaitKind::Provider => *attempt == Attempt::Model,
        _ => cx.waits.trials.get(*dependency) == Some(attempt),
    };
    let answered: Vec<_> = cx
        .log()
        .turn
        .waits
        .keys()
        .filter(is_answered)
        .cloned()
        .collect();
    for dependency in answered {
        end(cx, dependency, Ending::Answered);
    }
}

/// The step or the turn is over, so nothing is needed any more.
pub(crate) fn end_all(cx: &mut Context) {
    while let Some(dependency) = cx.log().turn.waits.keys().next() {
        end(cx, dependency.clone(), Ending::Unanswered);
    }
}

#[derive(PartialEq, Eq)]
enum Ending {
    Answered,
    Unanswered,
}

fn end(cx: &mut Context, dependency: Dependency, ending: Ending) {
    cx.waits.next_try.remove(&dependency);
    cx.waits.trials.remove(&dependency);
    cx.record(EntryKind::WaitEnded(WaitEnded {
        dependency,
        answered: ending == Ending::Answered,
    }));
}

/// A provider whose streams begin and then break would otherwise be waited for anew each time.
fn earlier_in_step(cx: &Context, outage: &Outage) -> Option<Millis> {
    let step = cx.log().turn.step.as_ref()?;
    step.provider_away_since
        .filter(|_| outage.dependency.kind == WaitKind::Provider)
}

/// A run that has done nothing yet loses nothing by failing, and its user is likely to be watching.
fn may_be_wrong_address(cx: &Context, outage: &Outage) -> bool {
    let log = cx.log();
    let has_stored_a_step = !cx.scope.is_lead()
        || log.turn.steps > 1
        || log.turn.usage.model_calls > 0
        || log.reply().is_some();
    outage.reach == Reach::Unreachable && !has_stored_a_step
}

/// Keeps tasks that failed together from coming back together.
fn jitter(cx: &Context, most: Millis) -> Millis {
    let seed = (cx.now as u64) ^ (u64::from(cx.scope.task.0) << 40);
    let digest = ids::digest(seed, [cx.scope.run.id.as_str()]);
    ((digest >> 32) % most as u64) as Millis
}
