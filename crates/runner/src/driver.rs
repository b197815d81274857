//! One claim on one task: decide, commit, then act, until the task parks, ends or is taken away.

use std::{collections::HashMap, mem, sync::Arc, time::Duration};

use retinue_agent::{Conversation, Effect, Input, Machine, RemoteEnd, RemoteReply};
use retinue_mesh::{LeaseKeeper, history};
use retinue_models::Progress;
use retinue_proto::{
    Code, Failure,
    api::{Delta, Event, FinishReason, event},
    mesh::{
        Assignment, CallResult, Claim, Commit, Conclusion, LateResult, LiveDelta, Outcome, Prefix,
        RunContext, Standing, Trace, Verdict, attach_request, attach_response, commit::Then,
    },
    time::{self, Millis},
};
use retinue_tools::{Reservation, Site};
use tokio::{
    sync::mpsc,
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep_until},
};

use crate::{
    Shared,
    calls::{self, Report},
    claims::Holding,
};

/// How long entries that nothing depends on may wait for the next commit, and so how late a watcher
/// can hear of a step whose model is slow to say anything.
const LINGER: Duration = Duration::from_millis(150);

/// A commit is copied several times on its way to disk, so it stops taking results at this size.
const COMMIT_BYTES: usize = 1 << 20;

/// Thousands of tasks wait for their models at once. So what a task needs only in passing is boxed,
/// and is not part of the future that it waits in.
pub(crate) fn spawn(runner: &Arc<Shared>, assignment: Box<Assignment>) {
    let claim = assignment.claim.clone().unwrap_or_default();
    // Registered before the next message is read, which may be news of this claim.
    let holding = Holding::new(runner.clone(), claim.clone(), assignment.stop.is_some());
    let (runner, connection) = (runner.clone(), runner.link.connection());
    runner.drivers.clone().spawn(async move {
        let (run_id, trace_id) = (claim.run_id.clone(), assignment.run.as_ref().map(trace_id));
        tracing::debug!(run_id, trace_id, task = claim.task, "claimed a task");
        let slot = Slot {
            runner: runner.clone(),
            claim,
            connection,
            freed: false,
        };
        if let Err(failure) = drive(runner, holding, slot, assignment).await {
            // Its lease runs out, which counts as an attempt, so a fault that persists ends the
            // task.
            tracing::error!(run_id, trace_id, "giving up a task: {failure}");
        }
    });
}

/// Tells the store that a slot is free, unless the commit that freed it did.
struct Slot {
    runner: Arc<Shared>,
    claim: Claim,
    connection: u64,
    freed: bool,
}

impl Drop for Slot {
    fn drop(&mut self) {
        if !self.freed || self.connection != self.runner.link.connection() {
            self.runner
                .link
                .send(attach_request::Kind::Dropped(mem::take(&mut self.claim)));
        }
    }
}

async fn drive(
    runner: Arc<Shared>,
    mut holding: Holding,
    mut slot: Slot,
    assignment: Box<Assignment>,
) -> Result<(), Failure> {
    if let Some(predecessor) = holding.predecessor.take() {
        predecessor.await.ok();
    }
    let stop = assignment.stop.clone().map(Box::new);
    let mut driver = match Box::pin(prepare(&runner, &holding, assignment)).await {
        Err(failure) if failure.code == Code::DataDamaged => {
            return Box::pin(fail_unread(&runner, &holding.claim, stop, failure)).await;
        }
        prepared => prepared?,
    };
    match driver.work(&mut holding).await? {
        Standing::Released => {
            slot.freed = true;
            if driver.will_return {
                let id = driver.machine.brief().conversation.clone();
                let (conversation, length) = driver.machine.into_conversation();
                runner.memory.keep(id, conversation, length);
            }
            drop(holding);
        }
        standing => {
            let claim = holding.claim.clone();
            drop((holding, slot));
            if standing == Standing::Lost {
                tracing::warn!(
                    run_id = claim.run_id,
                    trace_id = trace_id(&driver.run),
                    "lost a task whose lease ran out"
                );
                Box::pin(driver.hand_in_late_results(claim)).await;
            }
        }
    }
    Ok(())
}

/// A task whose log cannot be read fails its run. It is then claimed to be closed, and ends with
/// nothing written.
async fn fail_unread(
    runner: &Shared,
    claim: &Claim,
    stop: Option<Box<Conclusion>>,
    failure: Failure,
) -> Result<(), Failure> {
    tracing::error!(run_id = claim.run_id, "failing a run: {failure}");
    let mut commit = Commit {
        claim: Some(claim.clone()),
        sequence: 1,
        ..Commit::default()
    };
    match stop {
        Some(stop) => {
            let outcome = Outcome {
                finish_reason: stop.finish_reason,
                error: stop.error,
                ..Outcome::default()
            };
            commit.then = Some(Then::End(outcome));
        }
        None => commit.fail_run = Some(failure.into()),
    }
    runner
        .link
        .insist(|| attach_request::Kind::Commit(Box::new(commit.clone())))
        .await
        .map(drop)
}

async fn prepare(
    runner: &Arc<Shared>,
    holding: &Holding,
    mut assignment: Box<Assignment>,
) -> Result<Box<Driver>, Failure> {
    let run = Arc::new(assignment.run.clone().unwrap_or_default());
    let supplied = assignment
        .brief
        .as_ref()
        .map_or(&[][..], |brief| &brief.supplied);
    let registered = run
        .registered
        .iter()
        .filter(|agent| supplied.iter().all(|other| other.name != agent.name));
    let team = runner
        .memory
        .team(
            &runner.setting.team,
            &registered.chain(supplied).cloned().collect::<Vec<_>>(),
        )
        .unwrap_or_else(|problems| {
            let error = Some(Code::ConfigInvalid.because(problems.to_string()).into());
            assignment.stop.get_or_insert(Conclusion {
                finish_reason: FinishReason::Error.into(),
                error,
                object_json: None,
            });
            runner.setting.team.clone()
        });
    let conversation = load(runner, &assignment).await?;
    let task = assignment.claim.as_ref().map_or(0, |claim| claim.task);
    let (reporter, reports) = mpsc::channel(32);
    Ok(Box::new(Driver {
        machine: Machine::new(team, *assignment, conversation, time::now()),
        runner: runner.clone(),
        run,
        task,
        calls: JoinSet::new(),
        droppable_calls: Vec::new(),
        reservations: HashMap::new(),
        lease: LeaseKeeper::new(holding.vouched_at.map(|at| runner.permits_end(at))),
        reporter,
        reports,
        stream: Stream::default(),
        unsaved_results: Vec::new(),
        commits: 0,
        last_event: 0,
        will_return: false,
    }))
}

async fn load(runner: &Shared, assignment: &Assignment) -> Result<Conversation, Failure> {
    let id = assignment
        .brief
        .as_ref()
        .map_or("", |brief| &brief.conversation);
    let base = assignment
        .opening
        .as_ref()
        .and_then(|opening| opening.base.as_ref());
    let prefix = match (assignment.length, base) {
        (0, None) => return Ok(Conversation::default()),
        (0, Some(base)) => base.clone(),
        (length, _) => match runner.memory.take(id, length) {
            Some(conversation) => return Ok(conversation),
            None => Prefix {
                conversation: id.to_owned(),
                length,
            },
        },
    };
    loop {
        let mut conversation = Conversation::default();
        match history::read(&runner.setting.store, prefix.clone(), |record| {
            conversation.replay(record)
        })
        .await
        {
            Ok(()) => return Ok(conversation),
            Err(failure) if failure.is_transient() => {}
            Err(failure) => return Err(failure),
        }
    }
}

struct Driver {
    runner: Arc<Shared>,
    run: Arc<RunContext>,
    task: u32,
    machine: Machine,
    /// Dropping the set stops every call in it.
    calls: JoinSet<()>,
    /// The calls that another process could simply make again.
    droppable_calls: Vec<AbortHandle>,
    /// What tool calls have waited for since the last poll, by call id.
    reservations: HashMap<String, Reservation>,
    lease: LeaseKeeper,
    reporter: mpsc::Sender<Report>,
    reports: mpsc::Receiver<Report>,
    stream: Stream,
    /// Tool results that no accepted commit holds yet.
    unsaved_results: Vec<CallResult>,
    commits: u32,
    last_event: u32,
    /// Whether the conversation is likely to be taken up again soon.
    will_return: bool,
}

/// The text of the current attempt at a step.
#[derive(Default)]
struct Stream {
    step: u32,
    /// Whether watchers get none of it, because a guardrail comes first or it is only a summary.
    muted: bool,
    text_bytes: u32,
    reasoning_bytes: u32,
    /// A delta that waits for its step's start to be stored.
    held: Option<event::Kind>,
}

impl Driver {
    /// Returns how the claim ended.
    async fn work(&mut self, holding: &mut Holding) -> Result<Standing, Failure> {
        let draining = self.runner.draining.clone();
        let (mut flush_at, mut drained) = (None, false);
        loop {
            if draining.is_cancelled() && !mem::replace(&mut drained, true) {
                self.stop_waiting();
                self.machine.handle(Input::Drain, time::now());
            }
            let flush =
                self.stream.held.is_some() || flush_at.is_some_and(|at| at <= Instant::now());
            let plan = self.machine.poll(time::now(), flush);
            let committed = plan.commit.is_some();
            if let Some(commit) = plan.commit {
                let verdict = Box::pin(self.commit(holding, commit)).await?;
                if verdict.standing() != Standing::Held {
                    return Ok(verdict.standing());
                }
                (self.last_event, flush_at) = (verdict.last_event, None);
                self.unsaved_results.clear();
                self.machine.handle(Input::Accepted(verdict), time::now());
            }
            self.send_delta();
            for effect in plan.effects {
                self.perform(effect);
            }
            self.reservations.clear();
            self.droppable_calls.retain(|call| !call.is_finished());
            if committed {
                continue;
            }

            if self.machine.has_unsaved_entries() {
                flush_at.get_or_insert_with(|| Instant::now() + LINGER);
            }
            let wake_at = plan.wake_at.map(instant).into_iter().chain(flush_at).min();
            tokio::select! {
                biased;
                changed = holding.news.changed() => {
                    let verdict = holding.news.borrow_and_update().clone();
                    if verdict.standing() != Standing::Held || changed.is_err() {
                        return Ok(verdict.standing());
                    }
                    self.machine.handle(Input::Signalled(verdict), time::now());
                }
                () = self.lease.renewal_wanted() => match self.confirm(holding).await? {
                    Standing::Held => {}
                    standing => return Ok(standing),
                },
                Some(report) = self.reports.recv() => self.take_reports(report),
                Some(ended) = self.calls.join_next() => {
                    if ended.is_err_and(|error| error.is_panic()) {
                        return Err(Code::Internal.because("a call panicked"));
                    }
                }
                () = draining.cancelled(), if !drained => {}
                () = async { sleep_until(wake_at.unwrap_or_else(Instant::now)).await }, if wake_at.is_some() => {}
            }
        }
    }

    async fn commit(&mut self, holding: &Holding, commit: Commit) -> Result<Verdict, Failure> {
        let claim = &holding.claim;
        let sent_at = Instant::now();
        self.commits += 1;
        self.will_return = match commit.then {
            Some(Then::End(_)) => claim.task == 0 && !self.run.session_id.is_empty(),
            _ => true,
        };
        let commit = Commit {
            claim: Some(claim.clone()),
            sequence: self.commits,
            ..commit
        };
        let reply = self
            .runner
            .link
            .insist(|| attach_request::Kind::Commit(Box::new(commit.clone())))
            .await?;
        let attach_response::Kind::Verdict(verdict) = reply else {
            return Err(Code::Internal.because("the store gave the wrong kind of reply"));
        };
        if verdict.standing() == Standing::Held {
            self.lease.extend(self.runner.permits_end(sent_at));
        }
        self.runner.spending.record(&commit.spending);
        if let Some(Then::End(Outcome {
            error: Some(error), ..
        })) = &commit.then
        {
            // Only the code: a message can quote what a user or a tool said.
            tracing::info!(
                run_id = self.run.id,
                trace_id = trace_id(&self.run),
                agent = commit.agent,
                code = error.code,
                "a turn failed"
            );
        }
        Ok(verdict)
    }

    /// After a stall on either side, an assignment or a "held" may no longer be true, and that goes
    /// for the answer to this question too. An empty commit renews the lease, so one that is
    /// answered promptly leaves time to act.
    async fn confirm(&mut self, holding: &Holding) -> Result<Standing, Failure> {
        while !self.lease.is_confirmed() {
            let standing = Box::pin(self.commit(holding, Commit::default()))
                .await?
                .standing();
            if standing != Standing::Held {
                return Ok(standing);
            }
        }
        Ok(Standing::Held)
    }

    fn perform(&mut self, effect: Effect) {
        let site = Site {
            run: self.run.clone(),
            agent: self.machine.agent().to_owned(),
            subagent: self.machine.brief().subagent.clone(),
            task: self.task,
            span: self
                .run
                .trace
                .as_ref()
                .map_or(0, |trace| trace.agent_span(self.machine.started_by())),
            lease: self.lease.lease(),
        };
        if let Effect::AskModel(prompt) = &effect {
            self.stream = Stream {
                step: prompt.step,
                muted: !prompt.streamed,
                ..Stream::default()
            };
        }
        let droppable = effect.is_droppable();
        let reservation = match &effect {
            Effect::CallTool(call) => self.reservations.remove(&call.id),
            _ => None,
        };
        let call = calls::perform(
            self.runner.clone(),
            effect,
            reservation,
            site,
            self.reporter.clone(),
        );
        let call = self.calls.spawn(call);
        if droppable {
            self.droppable_calls.push(call);
        }
    }

    /// Takes all that is ready, so that results which arrive together share a commit.
    fn take_reports(&mut self, first: Report) {
        let mut next = Some(first);
        while let Some(report) = next {
            let input = match report {
                Report::Progress(Progress::Text(text)) => {
                    return self.stream.held = Some(event::Kind::TextDelta(delta(
                        text,
                        self.stream.step,
                        &mut self.stream.text_bytes,
                    )));
                }
                Report::Progress(Progress::Reasoning(text)) => {
                    let delta = delta(text, self.stream.step, &mut self.stream.reasoning_bytes);
                    return self.stream.held = Some(event::Kind::ReasoningDelta(delta));
                }
                Report::Reserved { call_id, outcome } => {
                    let outcome = outcome.map(|reservation| {
                        self.reservations.insert(call_id.clone(), reservation);
                    });
                    Input::Reserved { call_id, outcome }
                }
                Report::Progress(Progress::Retry(retry)) => {
                    (self.stream.text_bytes, self.stream.reasoning_bytes) = (0, 0);
                    Input::Retry(retry)
                }
                Report::Done(input) => *input,
            };
            self.unsaved_results
                .extend(result_in(&input, self.machine.started_by()));
            self.machine.handle(input, time::now());
            let unsaved_bytes: usize = self
                .unsaved_results
                .iter()
                .map(|result| result.content.len())
                .sum();
            next = if unsaved_bytes < COMMIT_BYTES {
                self.reports.try_recv().ok()
            } else {
                None
            };
        }
    }

    fn send_delta(&mut self) {
        let Some(kind) = self.stream.held.take().filter(|_| !self.stream.muted) else {
            return;
        };
        let event = Event {
            run_id: self.run.id.clone(),
            number: 0,
            time: Some(time::timestamp(time::now())),
            subagent: self.machine.brief().subagent.clone(),
            kind: Some(kind),
        };
        self.runner
            .link
            .send(attach_request::Kind::Delta(Box::new(LiveDelta {
                event: Some(event),
                after_event: self.last_event,
            })));
    }

    fn stop_waiting(&mut self) {
        for call in self.droppable_calls.drain(..) {
            call.abort();
        }
    }

    /// An outage is not a crash: tools that were started finish, and their results count if the
    /// calls are still open.
    async fn hand_in_late_results(mut self: Box<Self>, claim: Claim) {
        self.stop_waiting();
        drop(self.lease);
        drop(self.reservations);
        drop(self.reporter);
        loop {
            for result in mem::take(&mut self.unsaved_results) {
                let late = LateResult {
                    claim: Some(claim.clone()),
                    result: Some(result),
                };
                self.runner
                    .link
                    .insist(|| attach_request::Kind::LateResult(Box::new(late.clone())))
                    .await
                    .ok();
            }
            match self.reports.recv().await {
                Some(Report::Done(input)) => self
                    .unsaved_results
                    .extend(result_in(&input, self.machine.started_by())),
                Some(Report::Progress(_) | Report::Reserved { .. }) => {}
                None => return,
            }
        }
    }
}

/// What is worth handing in even after the claim is lost, because it cannot simply be asked for
/// again.
fn result_in(input: &Input, started_by: Option<&str>) -> Option<CallResult> {
    match input {
        Input::Tool(result) => Some(result.clone()),
        Input::Remote(RemoteReply {
            end: Ok(RemoteEnd::Answered {
                text, object_json, ..
            }),
            ..
        }) => Some(CallResult {
            call_id: started_by?.to_owned(),
            content: object_json.as_ref().unwrap_or(text).clone(),
            ..CallResult::default()
        }),
        _ => None,
    }
}

fn trace_id(run: &RunContext) -> String {
    run.trace.as_ref().map(Trace::hex_id).unwrap_or_default()
}

fn delta(text: String, step: u32, sent_bytes: &mut u32) -> Delta {
    let offset = *sent_bytes;
    *sent_bytes += text.len() as u32;
    Delta { text, offset, step }
}

/// A far-off time is approached an hour at a go, since the runtime's timers do not reach all that a
/// model may ask.
fn instant(at: Millis) -> Instant {
    Instant::now()
        + Duration::from_millis(at.saturating_sub(time::now()).clamp(1, 3_600_000) as u64)
}
