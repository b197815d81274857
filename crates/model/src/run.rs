//! Runs: one user turn, with all the work that it causes.

use std::{collections::BTreeMap, sync::Arc};

use retinue_proto::api;

use crate::{
    BusyPolicy, CallerTool, FinishReason, Limits, Millis, Opening, Outcome, PermissionMode, Prefix,
    Principal, RegisteredAgent, RunId, RunUsage, SessionId, SpendingCap, TaskNumber, Tenant, Trace,
    User, Workspace,
};

/// The most that the keys and values of a run's metadata may hold together.
pub const MAX_METADATA_BYTES: usize = 16 * 1024;

/// Who started a run, as the gateway established it.
#[derive(Clone, Debug, PartialEq)]
pub struct Caller {
    /// The tenant.
    pub tenant: Tenant,
    /// The principal, which owns the run.
    pub principal: Principal,
    /// The principal's roles; `*` stands for all.
    pub roles: Vec<String>,
}

/// What is fixed when a run starts.
#[derive(Clone, Debug, PartialEq)]
pub struct RunContext {
    /// The run's id.
    pub id: RunId,
    /// Who started it.
    pub caller: Caller,
    /// Who it is for.
    pub user: Option<User>,
    /// Whether that is the caller itself, and not one that it named.
    pub is_own_user: bool,
    /// Its lead.
    pub agent: String,
    /// Its session.
    pub session: Option<Session>,
    /// What lets its caller repeat the start safely.
    pub request: Option<RequestKey>,
    /// The caller's labels.
    pub metadata: BTreeMap<String, String>,
    /// Its trace; `None` if that was lost with a damaged row.
    pub trace: Option<Trace>,
    /// Its budget.
    pub limits: Limits,
    /// The spending caps that it shares with other runs.
    pub caps: Vec<SpendingCap>,
    /// The registered agents that it can reach, as they were at its start.
    pub registered: Vec<RegisteredAgent>,
    /// The webhooks to tell of each new approval.
    pub approval_webhooks: Vec<String>,
    /// The webhooks to tell of its end.
    pub run_webhooks: Vec<String>,
    /// When it was accepted.
    pub created_at: Millis,
    /// How deep sub-agents may nest.
    pub max_subagent_depth: u32,
    /// The restriction that its caller asked for.
    pub permission_mode: PermissionMode,
    /// The run that it goes on with.
    pub retry_of: Option<RunId>,
    /// The tools that its caller brought.
    pub caller_tools: Vec<CallerTool>,
    /// The session that it copied, if that is all it did.
    pub forked_from: Option<SessionId>,
}

/// Names a session within a tenant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Session {
    /// Whose it is. Only format 1 let another principal start a run in it.
    pub owner: Principal,
    /// The owner's name for it.
    pub id: SessionId,
}

/// A caller's name for one request to start a run.
#[derive(Clone, Debug, PartialEq)]
pub struct RequestKey {
    /// The name.
    pub id: String,
    /// A digest of what was asked for. Runs of format 1 have none.
    pub digest: Option<String>,
}

/// A run to create.
#[derive(Clone, Debug, PartialEq)]
pub struct NewRun {
    /// The run. Repeating its id, or its request key, gives the existing run.
    pub context: RunContext,
    /// The user's message.
    pub opening: Opening,
    /// What to do if its session is busy.
    pub if_busy: BusyPolicy,
    /// The stored format of the process that prepared it.
    pub format: u32,
    /// The messages that its conversation starts from.
    pub history: Vec<api::Message>,
}

/// A run, as the store keeps it.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    /// What was fixed at the start.
    pub context: Arc<RunContext>,
    /// Raised by every write. A write that does not follow the stored version is refused.
    pub version: i64,
    /// The newest format written in its session. Older processes are not given its tasks.
    pub format: u32,
    /// Its state.
    pub state: RunState,
    /// Its place in its session, from 1.
    pub turn: u32,
    /// The run whose conversation it takes over: the session's last, or the one that it retries.
    pub previous: Option<RunId>,
    /// The lead's conversation as far as this run has written it; `None` until its turn has come.
    pub conversation: Option<Prefix>,
    /// The agent that has the conversation.
    pub active_agent: String,
    /// Steps taken in that conversation.
    pub steps: u32,
    /// The number of its latest event.
    pub last_event: u32,
    /// The number of its latest task.
    pub last_task: TaskNumber,
    /// The number of its latest signal.
    pub last_signal: u32,
    /// What the whole tree has used.
    pub usage: RunUsage,
    /// What has been charged to its budget.
    pub spent: Spent,
    /// Its session's workspace.
    pub workspace: Workspace,
}

/// The state of a run.
#[derive(Clone, Debug, PartialEq)]
pub enum RunState {
    /// Waiting for an earlier run of its session, with the user's message.
    Queued(Opening),
    /// At work.
    Running,
    /// Its lead cannot take another step until somebody decides.
    Paused,
    /// Ended.
    Done {
        /// How.
        outcome: Box<Outcome>,
        /// When.
        at: Millis,
    },
}

/// What has been charged to a run's budget.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Spent {
    /// Input plus output tokens.
    pub tokens: u64,
    /// Cost.
    pub usd: f64,
    /// Time before `clock_since`.
    pub millis: Millis,
    /// Since when time is being charged; `None` while everything waits for people.
    pub clock_since: Option<Millis>,
}

impl RunContext {
    /// A run with no session, limits, trace or webhooks.
    pub fn new(id: RunId, caller: Caller, agent: String) -> Self {
        Self {
            id,
            caller,
            user: None,
            is_own_user: false,
            agent,
            session: None,
            request: None,
            metadata: BTreeMap::new(),
            trace: None,
            limits: Limits::default(),
            caps: Vec::new(),
            registered: Vec::new(),
            approval_webhooks: Vec::new(),
            run_webhooks: Vec::new(),
            created_at: 0,
            max_subagent_depth: 0,
            permission_mode: PermissionMode::Unspecified,
            retry_of: None,
            caller_tools: Vec::new(),
            forked_from: None,
        }
    }

    /// Its session's id as clients and extensions see it, which is empty if it has none.
    pub fn session_label(&self) -> &str {
        self.session
            .as_ref()
            .map_or("", |session| session.id.as_str())
    }

    /// Its user as clients and extensions see it, which is empty if it has none.
    pub fn user_label(&self) -> &str {
        self.user.as_ref().map_or("", User::as_str)
    }

    /// The principal whose conversation it is.
    pub fn conversation_owner(&self) -> &Principal {
        self.session
            .as_ref()
            .map_or(&self.caller.principal, |session| &session.owner)
    }
}

impl Run {
    /// A run that has done nothing, and has never been written.
    pub fn queued(context: RunContext, opening: Opening, format: u32) -> Self {
        Self {
            active_agent: context.agent.clone(),
            context: Arc::new(context),
            version: 0,
            format,
            state: RunState::Queued(opening),
            turn: 1,
            previous: None,
            conversation: None,
            steps: 0,
            last_event: 0,
            last_task: TaskNumber::LEAD,
            last_signal: 0,
            usage: RunUsage::default(),
            spent: Spent::default(),
            workspace: Workspace::default(),
        }
    }

    /// Its id.
    pub fn id(&self) -> &RunId {
        &self.context.id
    }

    /// When it ended.
    pub fn finished_at(&self) -> Option<Millis> {
        match self.state {
            RunState::Done { at, .. } => Some(at),
            _ => None,
        }
    }

    /// Why it ended, or that it is paused.
    pub fn finish_reason(&self) -> FinishReason {
        match &self.state {
            RunState::Queued(_) | RunState::Running => FinishReason::Unspecified,
            RunState::Paused => FinishReason::AwaitingApproval,
            RunState::Done { outcome, .. } => outcome.finish_reason(),
        }
    }

    /// Whether it has ended.
    pub fn is_done(&self) -> bool {
        self.finished_at().is_some()
    }

    /// Whether the run before it has yet to pass the conversation on.
    pub fn awaits_turn(&self) -> bool {
        self.conversation.is_none()
    }

    /// Whether it will never change again. One that was cancelled while queued must still take its
    /// turn, to pass the conversation on.
    pub fn is_final(&self) -> bool {
        self.is_done() && !self.awaits_turn()
    }
}

/// What counts toward [`MAX_METADATA_BYTES`].
pub fn metadata_bytes(metadata: &BTreeMap<String, String>) -> usize {
    let sizes = metadata.iter().map(|(key, value)| key.len() + value.len());
    sizes.sum()
}
