//! What every feature works with: the task, its conversation, and the outbox.

use std::sync::Arc;

use retinue_config::LocalAgent;
use retinue_model::{
    CallId, Claim, Entry, EntryKind, Millis, RunContext, TaskNumber, TaskSpec, Unscreened,
};

use crate::{
    Conversation, Team, outbox::Outbox, policy::Policies, waits::Waits, withheld::Withheld,
};

/// What stays the same for as long as a task is claimed.
#[derive(Debug)]
pub(crate) struct Scope {
    pub team: Arc<Team>,
    pub run: Arc<RunContext>,
    pub task: TaskNumber,
    pub spec: TaskSpec,
}

#[derive(Debug)]
pub(crate) struct Context {
    pub scope: Scope,
    pub outbox: Outbox,
    pub withheld: Withheld,
    pub waits: Waits,
    pub now: Millis,
    /// Private, so that it changes only through [`Context::record`].
    log: Conversation,
}

impl Scope {
    /// The agent that the task began with. Its limits and output schema outlast any handoff.
    pub fn first_agent(&self) -> Option<&LocalAgent> {
        self.team.local(&self.spec.agent)
    }

    pub fn is_lead(&self) -> bool {
        self.spec.subagent.is_none()
    }

    pub fn may_delegate(&self) -> bool {
        self.spec.depth() < self.run.max_subagent_depth
    }

    /// The place of this task's `call_number`th call in the call order of the whole tree.
    pub fn call_path(&self, call_number: u32) -> Vec<u32> {
        let mut path = self.spec.call_path.clone();
        path.push(call_number);
        path
    }
}

impl Context {
    /// The size of what its model is sent of the conversation.
    pub fn view_tokens(&self) -> u64 {
        let room = self
            .agent()
            .map_or(u64::MAX, LocalAgent::room_for_text_files);
        self.log.view.tokens() - self.log.view.tokens_cut_from_files(room)
    }

    /// `length` is how many records `log` was folded from.
    pub fn new(
        scope: Scope,
        claim: Claim,
        log: Conversation,
        length: u32,
        unscreened: Option<Box<Unscreened>>,
        now: Millis,
    ) -> Self {
        let outbox = Outbox::new(claim, length);
        Self {
            scope,
            outbox,
            withheld: Withheld::new(unscreened),
            waits: Waits::default(),
            now,
            log,
        }
    }

    pub fn log(&self) -> &Conversation {
        &self.log
    }

    pub fn into_log(self) -> Conversation {
        self.log
    }

    /// The name of the agent that has the conversation.
    pub fn agent_name(&self) -> &str {
        &self.log.turn.agent
    }

    /// That agent, unless it is remote or not defined in this process.
    pub fn agent(&self) -> Option<&LocalAgent> {
        self.scope.team.local(self.agent_name())
    }

    pub fn policies(&self) -> Policies<'_> {
        Policies::new(&self.scope, self.agent_name())
    }

    /// The call that put that agent to work: a delegation or a transfer. `None` for the lead.
    pub fn started_by(&self) -> Option<&CallId> {
        self.scope
            .spec
            .started_by()
            .or(self.log.handoffs.last_transfer())
    }

    /// How many of that agent's calls may be under way together.
    pub fn tool_concurrency(&self) -> Option<u32> {
        self.agent()?
            .tool_concurrency
            .or(self.scope.spec.tool_concurrency)
    }

    /// Adds a fact to the conversation. It may wait for a later commit, so it must be one that a
    /// replay would write again.
    pub fn record(&mut self, kind: EntryKind) {
        match &kind {
            EntryKind::CallEnded(result) => self.withheld.forget_call(&result.call_id),
            EntryKind::TaskSpawned(spawned) => self.withheld.forget_call(&spawned.call_id),
            _ => {}
        }
        let entry = Entry { at: self.now, kind };
        self.log.apply(entry.clone());
        self.outbox.append(entry);
    }

    /// Adds a fact that must be stored before anything else is done.
    pub fn record_now(&mut self, kind: EntryKind) {
        self.outbox.require_commit();
        self.record(kind);
    }
}
