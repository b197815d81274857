//! One claim on one task: decide, commit, then act, until the task parks, ends or is taken away.

use std::{sync::Arc, time::Duration};

use retinue_agent::{Effect, Flush, Input, Machine, ModelProgress, RemoteEnd, RemoteReply};
use retinue_mesh::{LeaseKeeper, sleep_until_some, span, telemetry};
use retinue_model::{
    CallId, CallResult, Claim, ClaimStatus, ClaimUpdate, Commit, EntryKind, Failure, Millis, Next,
    RunContext, TaskNumber, WaitBegan,
};
use retinue_models::Update;
use retinue_proto::{api::Event, mesh::LiveDelta, time};
use retinue_tools::CallContext;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use crate::{
    Shared,
    calls::{Calls, News},
    claims::Holding,
    deltas::Deltas,
    task::trace_id,
};

/// How long entries that nothing depends on may wait for the next commit, and so how late a watcher
/// can hear of a step whose model is slow to say anything.
const LINGER: Duration = Duration::from_millis(150);
/// A commit is copied several times on its way to disk, so it stops taking results at this size.
const COMMIT_BYTES: usize = 1 << 20;
/// A far-off time is approached in steps, since the runtime's timers do not reach all that a model
/// may ask.
const LONGEST_SLEEP_MS: Millis = 3_600_000;

pub(crate) struct Driver {
    runner: Arc<Shared>,
    run: Arc<RunContext>,
    claim: Claim,
    machine: Machine,
    lease: LeaseKeeper,
    calls: Calls,
    deltas: Deltas,
    /// Tool results that no accepted commit holds yet.
    unsaved_results: Vec<CallResult>,
    /// When entries that nothing depends on have waited long enough.
    flush_at: Option<Instant>,
    commits: u32,
    last_event: u32,
    /// Whether the conversation is likely to be taken up again soon.
    will_return: bool,
}

impl Driver {
    pub fn new(
        runner: Arc<Shared>,
        run: Arc<RunContext>,
        holding: &Holding,
        machine: Machine,
    ) -> Self {
        Self {
            lease: LeaseKeeper::new(holding.leases_began_after.map(|at| runner.permits_end(at))),
            runner,
            run,
            claim: holding.claim.clone(),
            machine,
            calls: Calls::new(),
            deltas: Deltas::default(),
            unsaved_results: Vec::new(),
            flush_at: None,
            commits: 0,
            last_event: 0,
            will_return: false,
        }
    }

    /// Returns how the claim ended.
    pub async fn work(&mut self, holding: &mut Holding) -> Result<ClaimStatus, Failure> {
        let draining = self.runner.draining.clone();
        let mut has_drained = false;
        loop {
            if draining.is_cancelled() && !has_drained {
                has_drained = true;
                self.calls.stop_droppable();
                self.handle(Input::Drain);
            }

            let plan = self.machine.poll(self.now(), self.flush());
            if let Some(commit) = plan.commit {
                let update = Box::pin(self.commit(commit)).await?;
                if update.status != ClaimStatus::Held {
                    return Ok(update.status);
                }
                self.accept(update);
                self.act(plan.effects);
                continue;
            }
            self.act(plan.effects);

            if self.machine.has_unsaved_news() {
                self.flush_at.get_or_insert_with(|| Instant::now() + LINGER);
            } else {
                self.flush_at = None;
            }
            let wake_at = plan.wake_at.map(|at| self.instant(at));
            let wake_at = wake_at.into_iter().chain(self.flush_at).min();
            tokio::select! {
                biased;
                changed = holding.news.changed() => {
                    let update = holding.news.borrow_and_update().clone();
                    if update.status != ClaimStatus::Held || changed.is_err() {
                        return Ok(update.status);
                    }
                    self.handle(Input::Signalled(update.signals));
                }
                () = self.lease.renewal_wanted() => match self.confirm_lease().await? {
                    ClaimStatus::Held => {}
                    status => return Ok(status),
                },
                news = self.calls.next() => {
                    self.take_news(news?);
                    if let Some(output_bytes) = self.deltas.take_growth() {
                        self.handle(Input::Progress(ModelProgress::Writing { output_bytes }));
                    }
                }
                () = draining.cancelled(), if !has_drained => {}
                () = sleep_until_some(wake_at) => {}
            }
        }
    }

    fn flush(&self) -> Flush {
        if self.deltas.is_holding() || self.flush_at.is_some_and(|at| at <= Instant::now()) {
            Flush::Now
        } else {
            Flush::Later
        }
    }

    async fn commit(&mut self, mut commit: Commit) -> Result<ClaimUpdate, Failure> {
        self.commits += 1;
        commit.sequence = self.commits;
        self.will_return = match commit.next {
            Next::End(_) => self.claim.task == TaskNumber::LEAD && self.run.session.is_some(),
            _ => true,
        };
        let spending = commit.spending.clone();
        let error_code = match &commit.next {
            Next::End(outcome) => outcome.conclusion.error.as_ref().map(|error| error.code),
            _ => None,
        };

        self.log_waits(&commit);
        let span = self.commit_span(&commit);
        let sent_at = Instant::now();
        let update = self.runner.link.commit(commit).instrument(span).await?;
        if update.status == ClaimStatus::Held {
            self.lease.extend(self.runner.permits_end(sent_at));
        }

        self.runner.usage.record(&spending);
        if let Some(code) = error_code {
            // Only the code: a message can quote what a user or a tool said.
            tracing::info!(
                run_id = self.run.id.as_str(),
                trace_id = trace_id(&self.run),
                agent = self.machine.agent(),
                code = code.name(),
                "a turn failed"
            );
        }
        Ok(update)
    }

    fn log_waits(&self, commit: &Commit) {
        for entry in &commit.entries {
            if let EntryKind::WaitBegan(WaitBegan { dependency, .. }) = &entry.kind {
                tracing::info!(
                    run_id = self.run.id.as_str(),
                    trace_id = trace_id(&self.run),
                    kind = dependency.kind.word(),
                    name = dependency.name,
                    "waiting out an outage"
                );
            }
        }
    }

    fn commit_span(&self, commit: &Commit) -> Span {
        let (Some(_), Some(parent)) = (&self.runner.resources.tracing, self.span(None)) else {
            return Span::none();
        };
        let _parent = telemetry::under(&self.run, parent).attach();
        span!(
            "commit",
            retinue.commit.entries = commit.entries.len() as i64
        )
    }

    fn accept(&mut self, update: ClaimUpdate) {
        self.last_event = update.last_event;
        self.flush_at = None;
        self.unsaved_results.clear();
        self.handle(Input::Accepted(update));
    }

    /// After a stall on either side, an assignment or a "held" may no longer be true, and that goes
    /// for the answer to this question too. An empty commit renews the lease, so one that is
    /// answered promptly leaves time to act.
    async fn confirm_lease(&mut self) -> Result<ClaimStatus, Failure> {
        while !self.lease.is_confirmed() {
            let status = Box::pin(self.commit(self.machine.empty_commit()))
                .await?
                .status;
            if status != ClaimStatus::Held {
                return Ok(status);
            }
        }
        Ok(ClaimStatus::Held)
    }

    fn act(&mut self, effects: Vec<Effect>) {
        self.send_delta();
        for effect in effects {
            let span = match &effect {
                Effect::Reserve(call) | Effect::CallTool(call) => self.span(Some(&call.id)),
                Effect::Consult(consult) => self.span(consult.call_id.as_ref()),
                _ => self.span(None),
            };
            if let Effect::AskModel(prompt) = &effect {
                self.deltas = Deltas::of(prompt);
            }
            let context = CallContext {
                run: self.run.clone(),
                agent: self.machine.agent().to_owned(),
                subagent: self.machine.spec().subagent.clone(),
                claim: self.claim.clone(),
                span,
                lease: self.lease.lease(),
            };
            self.calls.start(&self.runner, effect, context);
        }
        self.calls.end_poll();
    }

    /// The span of a tool call, or else that of the agent.
    fn span(&self, call: Option<&CallId>) -> Option<u64> {
        let trace = self.run.trace.as_ref()?;
        Some(match call {
            Some(call) => trace.tool_span(call),
            None => trace.agent_span(self.machine.started_by()),
        })
    }

    /// Takes all that is ready, so that results which arrive together share a commit. A delta ends
    /// that, since it must be sent before the next one is held.
    fn take_news(&mut self, first: News) {
        let mut next = Some(first);
        while let Some(news) = next {
            if matches!(news, News::Update(Update::Text(_) | Update::Reasoning(_)))
                && self.deltas.is_blank()
            {
                self.handle(Input::Answering);
            }
            let input = match news {
                News::Update(Update::Text(text)) => return self.deltas.add_text(text),
                News::Update(Update::Reasoning(text)) => return self.deltas.add_reasoning(text),
                News::Update(Update::Retry(retry)) => {
                    self.deltas.restart();
                    Input::Retry(retry)
                }
                News::Update(Update::Progress(progress)) => Input::Progress(progress),
                News::Done(input) => *input,
            };
            self.unsaved_results
                .extend(result_in(&input, self.machine.started_by()));
            self.handle(input);

            let results = self.unsaved_results.iter();
            let unsaved_bytes: usize = results.map(|result| result.content.bytes()).sum();
            next = if unsaved_bytes < COMMIT_BYTES {
                self.calls.try_next()
            } else {
                None
            };
        }
    }

    fn send_delta(&mut self) {
        let Some(kind) = self.deltas.release() else {
            return;
        };
        let event = Event {
            cut: false,
            run_id: self.run.id.to_string(),
            number: 0,
            time: Some(time::timestamp(self.now())),
            subagent: self.machine.spec().subagent.clone().map(Into::into),
            kind: Some(kind),
        };
        self.runner.link.relay(LiveDelta {
            event: Some(event),
            after_event: self.last_event,
        });
    }

    /// Call it only after a commit that released the claim.
    pub fn keep_conversation(self: Box<Self>) {
        if self.will_return {
            let (conversation, prefix) = self.machine.into_conversation();
            self.runner.cache.keep(prefix, conversation);
        }
    }

    /// An outage is not a crash: tools that were started finish, and their results count if the
    /// calls are still open.
    pub async fn hand_in_late_results(self: Box<Self>) {
        let Self {
            runner,
            run,
            claim,
            machine,
            lease,
            calls,
            mut unsaved_results,
            ..
        } = *self;
        tracing::warn!(
            run_id = run.id.as_str(),
            trace_id = trace_id(&run),
            task = claim.task.0,
            "lost a task whose lease ran out"
        );
        drop(lease);
        let mut unfinished = calls.into_unfinished();
        loop {
            for result in unsaved_results.drain(..) {
                runner.link.hand_in(claim.clone(), result).await.ok();
            }
            let Some(input) = unfinished.next().await else {
                return;
            };
            unsaved_results.extend(result_in(&input, machine.started_by()));
        }
    }

    fn handle(&mut self, input: Input) {
        self.machine.handle(input, self.now());
    }

    fn now(&self) -> Millis {
        self.runner.resources.clock.now()
    }

    fn instant(&self, at: Millis) -> Instant {
        let wait_ms = at.saturating_sub(self.now()).clamp(1, LONGEST_SLEEP_MS);
        Instant::now() + Duration::from_millis(wait_ms as u64)
    }
}

/// What is worth handing in even after the claim is lost, because it cannot simply be asked for
/// again.
fn result_in(input: &Input, started_by: Option<&CallId>) -> Option<CallResult> {
    match input {
        Input::Tool(result) => Some(result.clone()),
        Input::Remote(RemoteReply {
            end: Ok(RemoteEnd::Answered {
                text, object_json, ..
            }),
            ..
        }) => {
            let answer = object_json.as_ref().unwrap_or(text);
            Some(CallResult::success(started_by?, "", answer.as_str()))
        }
        _ => None,
    }
}
