//! One task's turn, from its claim until it parks or ends. The machine only dispatches.

use std::{sync::Arc, task::Poll};

use retinue_model::{
    Assignment, CallId, Commit, Conclusion, EntryKind, FinishReason, Millis, Prefix, Signal,
    SignalKind, TaskSpec,
};

use crate::{
    Conversation, Flush, Input, Outage, Plan, Team, approvals, consult,
    context::{Context, Scope},
    model_call::ModelCall,
    outbox::{CallState, Request},
    refusals, spending,
    tasks::Tasks,
    turn::retry,
    turn::{ending::Ending, local::LocalTurn, opening, remote::RemoteTurn},
    waits,
};

/// The agent loop for one claim on one task.
#[derive(Debug)]
pub struct Machine {
    cx: Context,
    tasks: Tasks,
    turn: Turn,
}

#[derive(Debug)]
enum Turn {
    Local(LocalTurn),
    Remote(RemoteTurn),
    Ending(Ending),
}

impl Machine {
    /// Takes up a task. `log` is its conversation, replayed to the assignment's length.
    pub fn new(team: Arc<Team>, assignment: Assignment, log: Conversation, now: Millis) -> Self {
        let Assignment {
            claim,
            run,
            spec,
            length,
            opening,
            mut signals,
            mut stop,
            unscreened,
            was_parked,
            ..
        } = assignment;
        let scope = Scope {
            team,
            run,
            task: claim.task,
            spec,
        };
        let mut cx = Context::new(scope, claim, log, length, unscreened, now);
        if stop
            .as_ref()
            .is_some_and(|stop| stop.finish_reason == FinishReason::Aborted)
        {
            cx.waits.stop();
        }
        match opening {
            Some(opening) if opening.is_retry => {
                stop = stop.or(retry::begin(&mut cx, opening.message))
            }
            Some(opening) => opening::begin(&mut cx, opening),
            None if stop.is_none() => stop = opening::check_drift(&mut cx),
            None => {}
        }
        let model_call = if was_parked {
            ModelCall::Own
        } else {
            ModelCall::Inherited
        };
        let turn = Turn::of(&cx, model_call);
        if stop.is_some() && matches!(turn, Turn::Remote(_)) {
            // It would be the answer of a task that has been stopped.
            signals.retain(|signal| !matches!(signal.kind, SignalKind::LateResult(_)));
        }
        if matches!(&turn, Turn::Ending(ending) if ending.is_announced(&cx)) {
            stop = None;
        }
        let mut machine = Self {
            cx,
            tasks: Tasks::default(),
            turn,
        };
        machine.read_signals(signals);
        machine.conclude(stop);
        machine
    }

    /// Takes news. Poll afterwards.
    pub fn handle(&mut self, input: Input, now: Millis) {
        let cx = &mut self.cx;
        cx.now = now;
        if !cx.log().turn.waits.is_empty()
            && let Some(attempt) = input.attempt()
        {
            waits::note_answer(cx, &attempt);
        }
        match (input, &mut self.turn) {
            (Input::Away(outage, instead), _) => self.take_outage(*outage, *instead),
            (Input::Answering, _) => {}
            (Input::Progress(progress), _) => spending::take_progress(cx, progress),
            (Input::Yielded, _) => {
                if cx.outbox.finish_request(Request::Model) {
                    cx.outbox.yield_slot();
                }
            }
            (Input::ModelDropped, _) => {
                cx.outbox.finish_request(Request::Model);
                cx.outbox.drain();
            }
            (Input::Accepted(update), _) => {
                self.tasks.take_reports(update.children);
                self.read_signals(update.signals);
            }
            (Input::Signalled(signals), _) => self.read_signals(signals),
            (Input::Ruled(ruling), _) => consult::take_ruling(cx, ruling),
            (Input::Drain, _) => cx.outbox.drain(),

            // Nothing was streamed, or the wait would be over.
            (Input::Retry(_), _) if waits::is_waiting_for_model(cx) => {}
            (Input::Retry(retry), Turn::Local(_)) => cx.record_now(EntryKind::Retried(retry)),
            (Input::Model(outcome), Turn::Local(turn)) => {
                let failure = turn.take_completion(cx, outcome).err();
                self.conclude(failure.map(Conclusion::failed));
            }
            (Input::Discovered(found), Turn::Local(turn)) => turn.take_discovered(cx, found),
            (Input::Reserved(id, outcome), Turn::Local(turn)) => {
                turn.take_reservation(cx, id, outcome)
            }
            (Input::Tool(result) | Input::ToolInWorkspace(result), Turn::Local(turn)) => {
                turn.take_result(cx, result)
            }
            (Input::ToolAsked(id, inquiry), Turn::Local(turn)) => {
                turn.take_inquiry(cx, id, *inquiry)
            }
            // It stays as sent, so a person is asked what to do about it.
            (Input::ToolLost(id), Turn::Local(_)) => {
                cx.outbox.finish_call(&id, CallState::Running);
            }

            (Input::Remote(reply), Turn::Remote(turn)) => {
                let conclusion = turn.take_reply(cx, reply);
                self.conclude(conclusion);
            }
            (Input::Remote(_), Turn::Ending(_)) => {
                cx.outbox.finish_remote_request();
            }
            // Of an effect that was under way when the turn ended.
            (_, Turn::Ending(_)) => {}
            (input, turn) => debug_assert!(false, "{turn:?} has no effect that gives {input:?}"),
        }
    }

    /// Goes as far as it can. Poll again after every input, including a commit's acceptance.
    pub fn poll(&mut self, now: Millis, flush: Flush) -> Plan {
        self.cx.now = now;
        self.advance();
        self.tasks.end_poll();
        let mut plan = self.cx.outbox.take_plan(flush);
        if let Some(commit) = &mut plan.commit {
            commit.agent = self.cx.agent_name().to_owned();
            commit.steps = self.cx.log().turn.steps;
            commit.unscreened = self.cx.withheld.take_change();
        }
        plan
    }

    /// Whether anything waits for a commit, which [`Flush::Now`] would bring about.
    pub fn has_unsaved_news(&self) -> bool {
        self.cx.outbox.has_unsaved_news()
    }

    /// A commit that changes nothing, and only renews the lease.
    pub fn empty_commit(&self) -> Commit {
        self.cx.outbox.empty_commit()
    }

    /// The call that put the current agent to work: a delegation or a transfer. `None` for the
    /// lead.
    pub fn started_by(&self) -> Option<&CallId> {
        self.cx.started_by()
    }

    /// The agent that has the conversation.
    pub fn agent(&self) -> &str {
        self.cx.agent_name()
    }

    /// What the task is.
    pub fn spec(&self) -> &TaskSpec {
        &self.cx.scope.spec
    }

    /// The conversation, and the records that it is the fold of. That holds if the last commit was
    /// accepted and nothing has come since.
    pub fn into_conversation(self) -> (Conversation, Prefix) {
        let conversation = self.spec().conversation.clone();
        let prefix = Prefix {
            conversation,
            length: self.cx.outbox.length(),
        };
        (self.cx.into_log(), prefix)
    }

    fn take_outage(&mut self, outage: Outage, instead: Input) {
        let cx = &mut self.cx;
        let Some(attempt) = instead
            .attempt()
            .filter(|attempt| cx.outbox.is_in_flight(attempt))
        else {
            return;
        };
        let waiting = match &instead {
            Input::Model(Err(failed)) if refusals::has_remedy(cx, failed) => None,
            _ => waits::assess(cx, outage),
        };
        let Some(waiting) = waiting else {
            let now = cx.now;
            return self.handle(instead, now);
        };
        cx.outbox.forget(&attempt);
        if let Turn::Local(turn) = &mut self.turn {
            turn.take_back(cx, attempt, &waiting);
        }
        waiting.begin(cx);
    }

    fn advance(&mut self) {
        loop {
            let cx = &mut self.cx;
            let progress = match &mut self.turn {
                Turn::Local(turn) => turn.advance(cx, &mut self.tasks),
                Turn::Remote(turn) => turn.advance(cx),
                Turn::Ending(ending) => match ending.advance(cx, &mut self.tasks) {
                    Poll::Ready(Ok(outcome)) => {
                        waits::end_all(cx);
                        return cx.outbox.end_task(outcome);
                    }
                    progress => progress.map_ok(drop),
                },
            };
            match progress {
                Poll::Pending => return,
                Poll::Ready(outcome) => {
                    self.conclude(outcome.err().map(|halt| halt.into_conclusion()))
                }
            }
        }
    }

    /// Begins to end the turn, if there is a conclusion.
    fn conclude(&mut self, conclusion: Option<Conclusion>) {
        if let Some(conclusion) = conclusion {
            self.turn = Turn::Ending(Ending::begin(&mut self.cx, &mut self.tasks, conclusion));
        }
    }

    fn read_signals(&mut self, signals: Vec<Signal>) {
        for Signal { number, kind } in signals {
            let cx = &mut self.cx;
            if !cx.outbox.acknowledge(number) {
                continue;
            }
            match (kind, &mut self.turn) {
                (SignalKind::TaskEnded(ended), _) => cx.record(EntryKind::TaskEnded(ended)),
                (
                    SignalKind::ApprovalSettled {
                        settled,
                        unscreened,
                    },
                    _,
                ) => {
                    approvals::take_decision(cx, settled, unscreened);
                }
                (SignalKind::LateResult(result), Turn::Local(turn)) => {
                    turn.take_late_result(cx, result)
                }
                (SignalKind::LateResult(result), Turn::Remote(turn)) => {
                    let conclusion = turn.take_late_result(cx, result);
                    self.conclude(conclusion);
                }
                (SignalKind::LateResult(_), Turn::Ending(_)) => {}
            }
        }
    }
}

impl Turn {
    fn of(cx: &Context, model_call: ModelCall) -> Self {
        let latest = &cx.log().turn;
        match (
            &latest.conclusion,
            &latest.remote,
            cx.scope.spec.started_by(),
        ) {
            (Some(conclusion), _, _) => Self::Ending(Ending::resume(conclusion.clone())),
            (None, Some(_), Some(call_id)) => Self::Remote(RemoteTurn::new(call_id.clone())),
            (None, _, _) => Self::Local(LocalTurn::new(model_call)),
        }
    }
}
