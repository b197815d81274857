//! A turn that runs here, as steps: one model call, then the calls that it asked for.

use std::{
    sync::Arc,
    task::{Poll, ready},
};

use retinue_config::{LocalAgent, Tool};
use retinue_model::{
    CallId, CallResult, Conclusion, Dependency, EntryKind, Failure, FinishReason, WaitKind,
};

use crate::{
    Completion, Inquiry, ModelFailure,
    calls::{self, CallPass},
    compaction::Compaction,
    consult::Key,
    context::Context,
    conversation::Phase,
    handoffs,
    hooks::{self, Purpose},
    inquiries, loops,
    model_call::{self, ModelCall},
    outbox::{CallState, Request},
    output,
    own_tools::OwnTools,
    progress::{Progress, done, halt},
    refusals, screening, spending, steps,
    tasks::Tasks,
    team::Member,
    toolbox::Toolbox,
    waits::{self, Attempt, Waiting},
    workspace,
};

#[derive(Debug)]
pub(crate) struct LocalTurn {
    model_call: ModelCall,
    compaction: Compaction,
    toolbox: Toolbox,
    own_tools: OwnTools,
}

impl LocalTurn {
    pub fn new(model_call: ModelCall) -> Self {
        Self {
            model_call,
            compaction: Compaction::Idle,
            toolbox: Toolbox::default(),
            own_tools: OwnTools::default(),
        }
    }

    /// Ready when a step has ended and the turn goes on.
    pub fn advance(&mut self, cx: &mut Context, tasks: &mut Tasks) -> Progress<()> {
        let progress = self.advance_step(cx, tasks);
        self.own_tools.end_poll();
        progress
    }

    fn advance_step(&mut self, cx: &mut Context, tasks: &mut Tasks) -> Progress<()> {
        if cx.outbox.has_request() {
            return Poll::Pending;
        }
        let base = super::current_member(cx)?;
        let agent = base
            .agent
            .local()
            .ok_or_else(|| super::changed_placement(&base))?;
        ready!(super::retry::resume_tasks(cx));
        ready!(handoffs::announce(cx))?;
        ready!(screening::input::screen_message(cx))?;
        ready!(screening::history::screen_history(cx))?;
        match cx.log().reply() {
            None => self.ask_model(cx, &base, agent),
            Some(_) => self.act_on_reply(cx, tasks, &base, agent),
        }
    }

    fn ask_model(
        &mut self,
        cx: &mut Context,
        base: &Arc<Member>,
        agent: &LocalAgent,
    ) -> Progress<()> {
        if cx.outbox.is_draining() {
            // A summary that has been paid for must not be written again.
            let suspended = cx.outbox.suspend_draining();
            let adoption = self.compaction.adopt_summary(cx);
            cx.outbox.resume_draining(suspended);
            ready!(adoption)?;
            return Poll::Pending;
        }
        if cx.log().turn.step.is_none() && steps::are_used_up(cx) {
            return halt(Conclusion::because(FinishReason::MaxSteps));
        }
        loops::check(cx)?;
        ready!(workspace::keep_attachments(cx));
        self.toolbox.begin_step();
        let member = ready!(self.toolbox.equip(cx, base, agent))?;
        self.model_call.begin(cx, agent);
        let provider = || Dependency::new(WaitKind::Provider, model_call::own_model(agent));
        if !waits::may_try(cx, provider, || Attempt::Model) {
            return Poll::Pending;
        }
        ready!(self.compaction.fit(cx, &member, agent))?;
        ready!(hooks::before_model(
            cx,
            model_call::own_model(agent),
            Purpose::Reply
        ))?;
        let prompt = model_call::prompt(cx, &member, agent);
        spending::ask_model(cx, agent, prompt);
        Poll::Pending
    }

    fn act_on_reply(
        &mut self,
        cx: &mut Context,
        tasks: &mut Tasks,
        base: &Arc<Member>,
        agent: &LocalAgent,
    ) -> Progress<()> {
        ready!(hooks::after_model(
            cx,
            &Key::of_step(cx.log().turn.steps),
            |cx| { hooks::describe_reply(cx, &screening::output::as_written(cx)) }
        ))?;
        ready!(screening::output::screen_reply(cx))?;
        let member = ready!(self.toolbox.equip(cx, base, agent))?;

        let answer = cx
            .log()
            .reply()
            .filter(|reply| reply.calls.is_empty() && !reply.unfinished);
        let answered_with = answer.map(|reply| reply.finish_reason);
        ready!(CallPass::new(&member, tasks, &mut self.own_tools).advance(cx))?;
        match answered_with.and_then(|reason| output::take_answer(cx, reason)) {
            Some(conclusion) => halt(conclusion),
            None => done(()),
        }
    }

    /// An error fails the turn.
    pub fn take_completion(
        &mut self,
        cx: &mut Context,
        outcome: Result<Completion, ModelFailure>,
    ) -> Result<(), Failure> {
        if !cx.outbox.finish_request(Request::Model) {
            return Ok(());
        }
        let member = super::current_member(cx)?;
        let agent = member
            .agent
            .local()
            .ok_or_else(|| super::changed_placement(&member))?;
        if self.compaction.is_summarising() {
            return self.compaction.take_outcome(cx, agent, outcome);
        }
        match outcome {
            Ok(completion) => model_call::take_reply(cx, agent, completion),
            Err(failed) => refusals::take_failure(cx, agent, failed),
        }
    }

    /// An effect has met an outage, and will be started again.
    pub fn take_back(&mut self, cx: &mut Context, attempt: Attempt, waiting: &Waiting) {
        match attempt {
            Attempt::Model => {
                self.compaction = Compaction::Idle;
                model_call::note_outage(cx, waiting);
            }
            // Only a call that never left is waited for, unless it is safe to repeat.
            Attempt::Call(id) if cx.log().phase(&id) == Some(&Phase::Sent) => {
                cx.record_now(EntryKind::CallUnsent(id))
            }
            Attempt::Call(_) | Attempt::Discovery | Attempt::Consult(_) => {}
        }
    }

    pub fn take_discovered(&mut self, cx: &mut Context, found: Result<Vec<Arc<Tool>>, Failure>) {
        self.toolbox.take_discovered(cx, found);
    }

    pub fn take_reservation(&mut self, cx: &mut Context, id: CallId, outcome: Result<(), Failure>) {
        self.own_tools.take_reservation(cx, id, outcome);
    }

    pub fn take_result(&mut self, cx: &mut Context, result: CallResult) {
        if cx.outbox.finish_call(&result.call_id, CallState::Running) {
            self.toolbox.note_result(&result.tool_name);
            calls::record_result(cx, self.toolbox.equipped(cx).as_deref(), result);
        }
    }

    pub fn take_inquiry(&mut self, cx: &mut Context, id: CallId, inquiry: Inquiry) {
        if cx.outbox.finish_call(&id, CallState::Running) {
            inquiries::ask(cx, self.toolbox.equipped(cx).as_deref(), id, inquiry);
        }
    }

    pub fn take_late_result(&mut self, cx: &mut Context, result: CallResult) {
        calls::record_late_result(cx, self.toolbox.equipped(cx).as_deref(), result);
    }
}
