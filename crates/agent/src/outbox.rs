//! The one owner of the next commit, of the effects that follow it, and of what is in flight.
//!
//! What is in flight is known only here, in memory. So recovery needs no code of its own: after a
//! replay nothing is in flight, and each call is taken up from the phase that the log gives it.

use std::{collections::HashMap, mem};

use retinue_model::{
    Activity, ApprovalId, Ask, CallId, Claim, Commit, Entry, EntryKind, Failure, Millis, Next,
    OpenModelCall, Outcome, Spawn, Spending, Wait, WakeOn,
};

use crate::{
    Consult, Discovery, Effect, Flush, Plan, Prompt, RemoteCall, ToolCall, waits::Attempt,
};

#[derive(Debug)]
pub(crate) struct Outbox {
    draft: Commit,
    /// Whether the draft holds anything that would be lost, or that an effect depends on.
    must_commit: bool,
    /// Whether the draft holds a model's reply.
    has_reply: bool,
    /// How many records the conversation has, counting every commit handed out.
    length: u32,
    read_signal: u32,
    effects: Vec<Effect>,
    /// What the current poll has found to wait for.
    wait: Wait<CallId>,
    /// Whether the current poll has found something that only this process knows.
    keeps_claim: bool,
    request: Option<Request>,
    /// These two are of the latest model call, and count while that is the request.
    model_call: OpenModelCall,
    input_tokens: u64,
    /// The model call as the last commit had it.
    stored_model_call: OpenModelCall,
    calls: HashMap<CallId, CallState>,
    consults: HashMap<String, AnswerPlace>,
    /// How the task leaves this process, once it must.
    leaves_by: Option<Next>,
}

/// A request that the whole turn waits for. There is one at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    Model,
    Discovery,
    /// One that a remote agent acts on.
    Remote,
    /// A wait for a remote agent's work, which any process can take up.
    RemoteWait,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallState {
    /// Waiting for a place, or for its server to start. Nothing has been sent.
    Reserving,
    Running,
}

/// Where the answer to a consultation is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AnswerPlace {
    Log,
    /// With the withheld text, since it may quote what a guardrail masks.
    Withheld,
    /// Nowhere: it is large, and can be had again.
    Memory,
}

/// The next commit.
impl Outbox {
    pub fn new(claim: Claim, length: u32) -> Self {
        Self {
            draft: Commit::empty(claim),
            must_commit: false,
            has_reply: false,
            length,
            read_signal: 0,
            effects: Vec::new(),
            wait: Wait::default(),
            keeps_claim: false,
            request: None,
            model_call: OpenModelCall::default(),
            input_tokens: 0,
            stored_model_call: OpenModelCall::default(),
            calls: HashMap::new(),
            consults: HashMap::new(),
            leaves_by: None,
        }
    }

    pub fn append(&mut self, entry: Entry) {
        self.has_reply |= matches!(entry.kind, EntryKind::Replied(_));
        self.draft.entries.push(entry);
    }

    pub fn require_commit(&mut self) {
        self.must_commit = true;
    }

    pub fn has_entries(&self) -> bool {
        !self.draft.entries.is_empty()
    }

    pub fn has_unsaved_news(&self) -> bool {
        self.has_entries()
            || (self.request == Some(Request::Model) && self.model_call != self.stored_model_call)
    }

    pub fn empty_commit(&self) -> Commit {
        Commit {
            model_call: self.stored_model_call.clone(),
            ..Commit::empty(self.draft.claim.clone())
        }
    }

    pub fn has_message(&self) -> bool {
        retinue_model::message_in(&self.draft.entries).is_some()
    }

    pub fn has_reply(&self) -> bool {
        self.has_reply
    }

    /// How many records the conversation has, without the next commit's.
    pub fn length(&self) -> u32 {
        self.length
    }

    /// Returns false if the signal was read before.
    pub fn acknowledge(&mut self, signal: u32) -> bool {
        let is_new = signal > self.read_signal;
        self.read_signal = self.read_signal.max(signal);
        is_new
    }

    pub fn spawn(&mut self, spawn: Spawn) {
        self.draft.spawns.push(spawn);
        self.must_commit = true;
    }

    pub fn cancel_child(&mut self, started_by: CallId) {
        self.draft.cancels.push(started_by);
        self.must_commit = true;
    }

    pub fn ask_for_child_reports(&mut self) {
        self.draft.report_children = true;
        self.must_commit = true;
    }

    pub fn ask(&mut self, ask: Ask) {
        self.draft.asks.push(ask);
        self.must_commit = true;
    }

    pub fn withdraw(&mut self, approval: ApprovalId) {
        self.draft.withdrawals.push(approval);
    }

    pub fn charge(&mut self, spending: Spending) {
        self.draft.spending.push(spending);
    }

    pub fn fail_run(&mut self, failure: Failure) {
        self.draft.fail_run = Some(failure);
    }

    pub fn end_task(&mut self, outcome: Outcome) {
        self.draft.next = Next::End(Box::new(outcome));
    }

    /// If the task parks after this poll, the end of this child wakes it.
    pub fn wait_for_child(&mut self, started_by: CallId) {
        self.wait.children.push(started_by);
    }

    pub fn wake_on_any_child(&mut self) {
        self.wait.wake_on = WakeOn::Any;
    }

    pub fn wake_at(&mut self, at: Millis) {
        self.wait.wake_at = Some(self.wait.wake_at.map_or(at, |earlier| earlier.min(at)));
    }

    /// The task does not park after this poll, since it would forget what it has only in memory.
    pub fn keep_claim(&mut self) {
        self.keeps_claim = true;
    }

    /// Ends a poll. With nothing in flight, the task gives up its claim.
    pub fn take_plan(&mut self, flush: Flush) -> Plan {
        let wait = mem::take(&mut self.wait);
        let wake_at = wait.wake_at;
        let keeps_claim = mem::take(&mut self.keeps_claim);
        if !matches!(self.draft.next, Next::End(_)) {
            self.draft.next = match (self.activity(), &self.leaves_by) {
                (Some(activity), _) => Next::Continue(activity),
                (None, Some(leaving)) => leaving.clone(),
                (None, None) if keeps_claim => Next::Continue(Activity::Queueing),
                (None, None) => Next::Park(wait),
            };
        }
        let is_due = self.must_commit
            || self.draft.gives_up_claim()
            || (flush == Flush::Now && self.has_unsaved_news());
        let commit = is_due.then(|| self.take_commit());
        Plan {
            commit,
            effects: mem::take(&mut self.effects),
            wake_at,
        }
    }

    fn take_commit(&mut self) -> Commit {
        self.must_commit = false;
        self.has_reply = false;
        self.length += u32::from(self.has_entries());
        self.stored_model_call = match self.request {
            Some(Request::Model) => self.model_call.clone(),
            _ => OpenModelCall::default(),
        };
        self.draft.model_call = self.stored_model_call.clone();
        let next_draft = Commit::empty(self.draft.claim.clone());
        Commit {
            read_signal: self.read_signal,
            ..mem::replace(&mut self.draft, next_draft)
        }
    }

    fn activity(&self) -> Option<Activity> {
        let is_working = self.request.is_some()
            || !self.consults.is_empty()
            || self
                .calls
                .values()
                .any(|state| *state == CallState::Running);
        if is_working {
            Some(Activity::Working)
        } else if !self.calls.is_empty() {
            Some(Activity::Queueing)
        } else {
            self.draft.report_children.then_some(Activity::Working)
        }
    }
}

/// Effects. Each `finish_` method says whether its result is still wanted.
impl Outbox {
    pub fn ask_model(&mut self, prompt: Prompt, call: OpenModelCall) {
        // Only an accepted commit shows that the budget has room for it.
        self.must_commit |= call.reservation.is_some();
        self.model_call = call;
        self.input_tokens = prompt.estimated_tokens;
        self.start_request(Request::Model, Effect::AskModel(prompt));
    }

    /// The estimated input of the model call, if one is in flight.
    pub fn tokens_in_flight(&self) -> Option<u64> {
        (self.request == Some(Request::Model)).then_some(self.input_tokens)
    }

    pub fn if_abandoned(&self) -> Option<&Spending> {
        self.model_call.if_abandoned.as_deref()
    }

    pub fn set_if_abandoned(&mut self, estimate: Option<Box<Spending>>) {
        self.model_call.if_abandoned = estimate;
    }

    pub fn discover(&mut self, discovery: Discovery) {
        self.start_request(Request::Discovery, Effect::Discover(discovery));
    }

    pub fn call_remote(&mut self, call: RemoteCall) {
        let effect = Effect::CallRemote(call);
        let request = if effect.is_droppable() {
            Request::RemoteWait
        } else {
            Request::Remote
        };
        self.start_request(request, effect);
    }

    fn start_request(&mut self, request: Request, effect: Effect) {
        debug_assert_eq!(self.request, None, "one request at a time");
        self.request = Some(request);
        self.effects.push(effect);
    }

    pub fn has_request(&self) -> bool {
        self.request.is_some()
    }

    pub fn finish_request(&mut self, request: Request) -> bool {
        self.request
            .take_if(|current| *current == request)
            .is_some()
    }

    pub fn finish_remote_request(&mut self) -> bool {
        self.finish_request(Request::Remote) || self.finish_request(Request::RemoteWait)
    }

    pub fn reserve(&mut self, call: ToolCall) {
        self.start_call(call.id.clone(), CallState::Reserving, Effect::Reserve(call));
    }

    pub fn call_tool(&mut self, call: ToolCall) {
        self.start_call(call.id.clone(), CallState::Running, Effect::CallTool(call));
    }

    /// Only an accepted commit shows that the claim, and so the approval, still stands.
    fn start_call(&mut self, id: CallId, state: CallState, effect: Effect) {
        let earlier = self.calls.insert(id, state);
        debug_assert_eq!(earlier, None, "a call is in flight once");
        self.must_commit = true;
        self.effects.push(effect);
    }

    pub fn has_call(&self, id: &CallId) -> bool {
        self.calls.contains_key(id)
    }

    pub fn finish_call(&mut self, id: &CallId, state: CallState) -> bool {
        self.calls.get(id) == Some(&state) && self.calls.remove(id).is_some()
    }

    pub fn forget_call(&mut self, id: &CallId) {
        self.calls.remove(id);
    }

    pub fn consult(&mut self, consult: Consult, place: AnswerPlace) {
        // Whatever an extension is told of has happened, and a crash will not undo it.
        self.must_commit |= self.has_entries();
        self.consults.insert(consult.key.clone(), place);
        self.effects.push(Effect::Consult(Box::new(consult)));
    }

    pub fn has_consult(&self, key: &str) -> bool {
        self.consults.contains_key(key)
    }

    pub fn finish_consult(&mut self, key: &str) -> Option<AnswerPlace> {
        self.consults.remove(key)
    }

    pub fn is_in_flight(&self, attempt: &Attempt) -> bool {
        match attempt {
            Attempt::Model => self.request == Some(Request::Model),
            Attempt::Discovery => self.request == Some(Request::Discovery),
            Attempt::Call(id) => self.has_call(id),
            Attempt::Consult(key) => self.has_consult(key),
        }
    }

    /// The effect is over with no result, so a later poll can start it again.
    pub fn forget(&mut self, attempt: &Attempt) {
        match attempt {
            Attempt::Model | Attempt::Discovery => self.request = None,
            Attempt::Call(id) => self.forget_call(id),
            Attempt::Consult(key) => {
                self.consults.remove(key);
            }
        }
    }

    /// The turn is over, so nothing starts and no result is wanted.
    pub fn abandon_effects(&mut self) {
        self.effects.clear();
        self.request = None;
        self.calls.clear();
        self.consults.clear();
        self.wait = Wait::default();
        self.keeps_claim = false;
    }

    /// The process is leaving, and has dropped every effect that another can repeat at no cost.
    pub fn drain(&mut self) {
        self.leaves_by = Some(Next::Release);
        self.request
            .take_if(|request| !matches!(request, Request::Model | Request::Remote));
        self.calls.retain(|_, state| *state == CallState::Running);
    }

    pub fn yield_slot(&mut self) {
        self.leaves_by = Some(Next::Yield);
    }

    /// Lets effects start again until [`Self::resume_draining`], for work that must be finished.
    pub fn suspend_draining(&mut self) -> Suspended {
        Suspended(self.leaves_by.take())
    }

    pub fn resume_draining(&mut self, suspended: Suspended) {
        self.leaves_by = suspended.0;
    }

    /// Nothing new may start while this holds.
    pub fn is_draining(&self) -> bool {
        self.leaves_by.is_some()
    }
}

#[must_use]
pub(crate) struct Suspended(Option<Next>);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    fn next_after(outbox: &mut Outbox) -> Option<Next> {
        outbox
            .take_plan(Flush::Later)
            .commit
            .map(|commit| commit.next)
    }

    #[test]
    fn a_task_parks_once_nothing_is_in_flight() {
        let call = tool_call("read");
        let id = call.id.clone();
        let mut outbox = Outbox::new(claim(), 0);
        outbox.call_tool(call);
        assert_eq!(
            next_after(&mut outbox),
            Some(Next::Continue(Activity::Working))
        );
        assert_eq!(next_after(&mut outbox), None);

        assert!(outbox.finish_call(&id, CallState::Running));
        assert!(!outbox.finish_call(&id, CallState::Running));
        assert_eq!(next_after(&mut outbox), Some(Next::Park(Wait::default())));
    }

    #[test]
    fn draining_gives_up_a_wait_for_a_place() {
        let mut outbox = Outbox::new(claim(), 0);
        outbox.reserve(tool_call("write"));
        assert_eq!(
            next_after(&mut outbox),
            Some(Next::Continue(Activity::Queueing))
        );

        outbox.drain();
        assert_eq!(next_after(&mut outbox), Some(Next::Release));
    }
}
