//! One task's turn, from its claim until it parks or ends.
//!
//! The machine looks at where the conversation stands and does whatever is missing. It knows which
//! calls are in flight only by its own memory, so recovery needs no code of its own: after a replay
//! nothing is in flight, and each call is taken up from the phase that the log gives it.

mod approvals;
mod background;
mod calls;
mod compaction;
mod delegation;
mod ending;
mod equipment;
mod guardrails;
mod halt;
mod handoffs;
mod hooks;
mod output;
mod permissions;
mod policy;
mod remote;
mod reservations;
mod screened_arguments;
mod screened_input;
mod screened_output;
mod steps;
mod unscreened;

use std::{
    collections::{HashMap, HashSet},
    mem,
    sync::Arc,
};

use halt::Halt;
use reservations::Reservations;
use retinue_config::{DriftPolicy, LocalAgent, Stage};
use retinue_proto::{
    Code,
    api::TaskStart,
    mesh::{
        Assignment, Brief, CallResult, ChildReport, Commit, Conclusion, Drifted, Entry, Opening,
        Release, RunContext, Signal, TaskSpawned, TurnBegan, Wait, commit::Then, entry::Kind,
        signal,
    },
    time::Millis,
};
use serde_json::{Value, json};
pub use steps::MAX_CALLS_PER_STEP;
use unscreened::Unscreened;

use crate::{Conversation, Effect, Input, Plan, RemoteAsk, Team, team::Member};

#[derive(Debug)]
pub struct Machine {
    team: Arc<Team>,
    run: RunContext,
    task: u32,
    brief: Brief,
    log: Conversation,
    /// How many records the conversation has, counting every commit handed out.
    length: u32,
    now: Millis,

    /// The next commit, so far.
    draft: Commit,
    /// Whether the draft holds anything that would be lost, or that an effect depends on.
    must_commit: bool,
    effects: Vec<Effect>,
    /// What the current poll found to wait for.
    wait: Wait,

    read_signal: u32,
    asking_model: bool,
    /// Whether the open step's model call was begun under this claim.
    step_is_ours: bool,
    /// Set while the model call is for a summary: how many items it covers.
    summarising: Option<usize>,
    summary: Option<compaction::Summary>,
    /// Tool calls by id, and questions to extensions by key.
    calls_in_flight: HashSet<String>,
    reservations: Reservations,
    unscreened: Unscreened,
    equipment: equipment::Equipment,
    /// What a remote has paused for, until it is raised here.
    remote_ask: Option<RemoteAsk>,
    cancels_sent: HashSet<String>,
    /// The store's account of the children, by call. It is fresh for one poll.
    report: Option<HashMap<String, ChildReport>>,
    report_asked: bool,
    /// The store's order to close the conversation.
    stop: Option<Conclusion>,
    draining: bool,
}

impl Machine {
    /// Takes up a task. `log` is its conversation, replayed to the assignment's length.
    pub fn new(team: Arc<Team>, assignment: Assignment, log: Conversation, now: Millis) -> Self {
        let mut machine = Self {
            team,
            run: assignment.run.unwrap_or_default(),
            task: assignment.claim.map_or(0, |claim| claim.task),
            brief: assignment.brief.unwrap_or_default(),
            log,
            length: assignment.length,
            now,
            draft: Commit::default(),
            must_commit: false,
            effects: Vec::new(),
            wait: Wait::default(),
            read_signal: 0,
            asking_model: false,
            step_is_ours: false,
            summarising: None,
            summary: None,
            remote_ask: None,
            equipment: equipment::Equipment::default(),
            calls_in_flight: HashSet::new(),
            reservations: Reservations::default(),
            unscreened: Unscreened::new(assignment.unscreened),
            cancels_sent: HashSet::new(),
            report: None,
            report_asked: false,
            stop: assignment.stop,
            draining: false,
        };
        match assignment.opening {
            Some(opening) => machine.begin_turn(opening),
            None => machine.check_drift(),
        }
        if machine.stop.is_some() && machine.end_is_announced() {
            machine.stop = None;
        }
        machine.read_signals(assignment.signals);
        machine
    }

    pub fn handle(&mut self, input: Input, now: Millis) {
        self.now = now;
        match input {
            Input::Model(outcome) => self.take_reply(outcome),
            Input::Retry(retry) => self.record_now(Kind::Retried(retry)),
            Input::Reserved { call_id, outcome } => self.reservations.answer(&call_id, outcome),
            Input::Tool(result) => self.take_result(result),
            Input::Remote(reply) => self.take_remote_reply(reply),
            Input::Ruled(ruling) => self.take_ruling(ruling),
            Input::Discovered(found) => self.take_discovered(found),
            Input::Accepted(verdict) => {
                if mem::take(&mut self.report_asked) {
                    self.report = Some(
                        verdict
                            .children
                            .into_iter()
                            .map(|child| (child.call_id.clone(), child))
                            .collect(),
                    );
                }
                self.read_signals(verdict.signals);
            }
            Input::Signalled(verdict) => self.read_signals(verdict.signals),
            Input::Drain => {
                (self.draining, self.asking_model) = (true, false);
                self.reservations = Reservations::default();
                self.stop_discovery();
                self.stop_following();
            }
        }
    }

    /// Goes as far as it can. Poll again after every input, including a commit's acceptance.
    ///
    /// Entries that a replay would write again, such as the start of a step, wait for the next
    /// commit so that a model call need not wait for a flush. `flush` commits them now, for
    /// watchers.
    pub fn poll(&mut self, now: Millis, flush: bool) -> Plan {
        self.now = now;
        self.wait = Wait::default();
        self.advance();
        self.report = None;
        self.reservations.expire();

        let wake_at = self.wait.wake_at;
        let busy = self.asking_model
            || !self.calls_in_flight.is_empty()
            || self.reservations.any_waiting()
            || self.draft.report_children;
        if self.draft.then.is_none() && !busy {
            let wait = mem::take(&mut self.wait);
            self.draft.then = Some(if self.draining {
                Then::Release(Release {})
            } else {
                Then::Park(wait)
            });
        }
        let due =
            self.must_commit || self.draft.then.is_some() || (flush && self.has_unsaved_entries());
        Plan {
            commit: due.then(|| self.take_commit()),
            effects: mem::take(&mut self.effects),
            wake_at,
        }
    }

    pub fn has_unsaved_entries(&self) -> bool {
        !self.draft.entries.is_empty()
    }

    /// The call that put the current agent to work: a delegation or a transfer. `None` for the
    /// lead.
    pub fn started_by(&self) -> Option<&str> {
        self.brief
            .subagent
            .as_ref()
            .map(|place| &place.tool_call_id)
            .or(self.log.turn.last_transfer.as_ref())
            .map(String::as_str)
    }

    /// The agent that has the conversation.
    pub fn agent(&self) -> &str {
        &self.log.turn.agent
    }

    pub fn brief(&self) -> &Brief {
        &self.brief
    }

    /// The conversation and its length, as of the last commit if that was accepted and nothing came
    /// since.
    pub fn into_conversation(self) -> (Conversation, u32) {
        (self.log, self.length)
    }

    fn advance(&mut self) {
        if let Some(stop) = self.stop.take() {
            self.conclude(stop);
        }
        while self.log.turn.conclusion.is_none() {
            match self.advance_turn() {
                Ok(()) => {}
                Err(Halt::Wait) => return,
                Err(Halt::End(conclusion)) => self.conclude(conclusion),
                Err(Halt::Refuse(refusal)) => self.fail(refusal.failure),
            }
        }
        self.finish();
    }

    /// Moves the turn on by a step, or says why it cannot.
    fn advance_turn(&mut self) -> Result<(), Halt> {
        // Going on without an overseer's definition would be going on without its policy.
        let unknown = self
            .brief
            .overseers
            .iter()
            .chain([&self.brief.agent, &self.log.turn.agent])
            .find(|name| self.team.member(name).is_none());
        let member = self
            .team
            .member(&self.log.turn.agent)
            .filter(|_| unknown.is_none())
            .cloned()
            .ok_or_else(|| {
                Code::AgentNotFound.because(format!(
                    "agent `{}` is not defined in this process",
                    unknown.map_or("", String::as_str)
                ))
            })?;
        match member.agent.local() {
            Some(agent) if self.log.turn.remote.is_none() => self.advance_step(&member, agent),
            _ => self.advance_remote(&member),
        }
    }

    fn begin_turn(&mut self, opening: Opening) {
        let agent = self.starting_agent();
        let member = self.team.member(&agent);
        let task = self.brief.subagent.as_ref().map(|_| TaskStart {
            background: self.brief.background_slots > 0,
            remote: member.is_some_and(|member| member.agent.remote().is_some()),
        });
        let fingerprint = member
            .map(|member| member.agent.fingerprint.clone())
            .unwrap_or_default();
        // Until it is screened the message stays out of the log, or a cancelled turn would smuggle
        // it into the next.
        let screens = |name: &String| {
            self.team
                .local(name)
                .is_none_or(|agent| agent.policy.guards(Stage::Input))
        };
        let withheld = !task.is_some_and(|task| task.remote)
            && self
                .brief
                .overseers
                .iter()
                .chain([&self.brief.agent, &agent])
                .any(screens);
        let Opening {
            mut input,
            base,
            images,
        } = opening;
        if withheld {
            self.unscreened.hold_input(Some(mem::take(&mut input)));
        }
        self.record(Kind::TurnBegan(TurnBegan {
            run_id: self.run.id.clone(),
            agent,
            fingerprint,
            input,
            base,
            task,
            images,
            withheld,
        }));
    }

    fn check_drift(&mut self) {
        let turn = &self.log.turn;
        let Some(Member { agent, .. }) = self.team.member(&turn.agent).map(AsRef::as_ref) else {
            return;
        };
        if agent.fingerprint == turn.fingerprint || turn.conclusion.is_some() || self.stop.is_some()
        {
            return;
        }
        let drifted = Drifted {
            agent: agent.name.clone(),
            fingerprint: agent.fingerprint.clone(),
        };
        match agent
            .local()
            .map(|local| local.on_drift)
            .unwrap_or_default()
        {
            DriftPolicy::Ignore => {}
            DriftPolicy::Warn => self.record(Kind::Drifted(drifted)),
            DriftPolicy::Error => {
                let cause = format!(
                    "the definition of `{}` changed during its turn; start a new run",
                    drifted.agent
                );
                self.stop = Some(ending::failed(Code::AgentDrift.because(cause)));
            }
        }
    }

    fn read_signals(&mut self, signals: Vec<Signal>) {
        for signal in signals {
            if signal.number <= self.read_signal {
                continue;
            }
            self.read_signal = signal.number;
            match signal.kind {
                Some(signal::Kind::TaskEnded(ended)) => self.record(Kind::TaskEnded(ended)),
                Some(signal::Kind::ApprovalSettled(settled)) => {
                    self.take_decision(settled, signal.unscreened)
                }
                Some(signal::Kind::LateResult(result)) => self.take_late_result(result),
                None => {}
            }
        }
    }

    fn record(&mut self, kind: Kind) {
        if let Kind::CallEnded(CallResult { call_id, .. })
        | Kind::TaskSpawned(TaskSpawned { call_id, .. }) = &kind
        {
            self.unscreened.forget_call(call_id);
        }
        let entry = Entry {
            at: self.now,
            kind: Some(kind),
        };
        self.log.apply(entry.clone());
        self.draft.entries.push(entry);
    }

    /// Records something that must be stored before anything else is done.
    fn record_now(&mut self, kind: Kind) {
        self.must_commit = true;
        self.record(kind);
    }

    fn take_commit(&mut self) -> Commit {
        self.must_commit = false;
        self.report_asked = self.draft.report_children;
        self.length += u32::from(self.has_unsaved_entries());
        let (agent, steps) = (self.log.turn.agent.clone(), self.log.turn.steps);
        Commit {
            read_signal: self.read_signal,
            agent,
            steps,
            unscreened: self.unscreened.take_change(),
            only_waiting: self.reservations.any_waiting() && self.calls_in_flight.is_empty(),
            ..mem::take(&mut self.draft)
        }
    }

    /// The agent that the task began with. Its limits and output schema outlast any handoff.
    fn owner(&self) -> Option<&LocalAgent> {
        self.team.local(&self.brief.agent)
    }

    fn depth(&self) -> u32 {
        self.brief.subagent.as_ref().map_or(0, |place| place.depth)
    }

    /// The variables that every condition can read, with `own` added.
    fn variables(&self, mut own: Value) -> Value {
        let caller = self.run.caller.clone().unwrap_or_default();
        own["principal"] =
            json!({ "name": caller.principal, "tenant": caller.tenant, "roles": caller.roles });
        own["metadata"] = json!(self.run.metadata);
        own
    }
}
