//! Tasks: the units of work in the queue. A run has one for its lead and one for each sub-agent.

use crate::{
    ApprovalSettled, BudgetShare, CallId, CallResult, Conclusion, Content, ConversationId,
    Decision, Epoch, Millis, Prefix, ProcessId, Queue, RegisteredAgent, Spending, TaskEnded,
    TaskId, TaskNumber, Unscreened, WaitBegan,
};

/// A task, as the store keeps it.
#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    /// Its number in the run.
    pub number: TaskNumber,
    /// `None` for the lead.
    pub parent: Option<TaskNumber>,
    /// What it is.
    pub spec: TaskSpec,
    /// Where it stands in the queue.
    pub state: TaskState,
    /// Fences out all but the latest claim.
    pub epoch: Epoch,
    /// The process that held it before, and may still have its conversation in memory.
    pub last_holder: Option<LastHolder>,
    /// Leases that ran out since it last made progress.
    pub lost_leases: u32,
    /// How many records its conversation has.
    pub length: u32,
    /// How its turn begins, until that is in the log.
    pub opening: Option<Opening>,
    /// Set once it must stop. The next claim only closes its conversation.
    pub stop: Option<Conclusion>,
    /// Its unread signals, other than the ends of its children.
    pub inbox: Vec<Signal>,
    /// How many tasks name it as their parent.
    pub children: u32,
    /// What it keeps out of the log.
    pub unscreened: Option<Box<Unscreened>>,
    /// When it began to wait for a slot, if its run is traced.
    pub queued_at: Option<Millis>,
    /// The outages that it is waiting out.
    pub waits: Vec<WaitBegan>,
    /// Whether it has parked since it was last claimed.
    pub was_parked: bool,
    /// Its part of the run's budget.
    pub share: Option<BudgetShare>,
    /// What to charge for its model call if it is taken from its process.
    pub if_abandoned: Option<Box<Spending>>,
    /// The number of its latest call that has changed the workspace.
    pub last_change: u32,
}

/// Where a task stands in the queue.
#[derive(Clone, Debug, PartialEq)]
pub enum TaskState {
    /// Waiting for a process with a free slot.
    Runnable,
    /// Held by a process.
    Claimed(Lease),
    /// Waiting for children, a person or a time, and holding no slot.
    Parked(Wait<TaskNumber>),
    /// Waiting for one of its parent's background slots.
    HeldBack,
    /// Over. It stays until its parent has read this signal.
    Ended(Box<Signal>),
}

/// A process's hold on a task. When it runs out is kept by the database, on its own clock.
#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    /// The process.
    pub holder: ProcessId,
    /// How long it lasts without a renewal.
    pub duration_ms: u32,
    /// The sequence number of its last commit.
    pub last_commit: u32,
    /// What that commit said the task was doing.
    pub activity: Activity,
}

/// What a task is doing in the process that holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// Anything that could be the cause of a crash.
    Working,
    /// Only waiting for a place for its calls, so a crash is not its fault.
    Queueing,
}

/// The process that last held a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LastHolder {
    /// It gave the task back, or was told to.
    Released(ProcessId),
    /// Its lease ran out, so it may have stalled.
    Lapsed(ProcessId),
}

/// What a parked task waits for, besides decisions on its own approvals.
///
/// The agent loop names a child by the call that started it, and the store by its number.
#[derive(Clone, Debug, PartialEq)]
pub struct Wait<Child> {
    /// The children to wait for.
    pub children: Vec<Child>,
    /// How many of them must end.
    pub wake_on: WakeOn,
    /// When to wake whatever has happened.
    pub wake_at: Option<Millis>,
}

/// How many of the awaited children must end to wake their parent at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WakeOn {
    /// All. This saves a claim for each but the last.
    All,
    /// One.
    Any,
}

/// What a task is, for as long as it exists.
#[derive(Clone, Debug, PartialEq)]
pub struct TaskSpec {
    /// The agent to run.
    pub agent: String,
    /// Its place in the tree; `None` for the lead.
    pub subagent: Option<Subagent>,
    /// The queue that it waits in.
    pub queue: Queue,
    /// Its conversation.
    pub conversation: ConversationId,
    /// Whether its parent waits for it.
    pub placement: Placement,
    /// Replaces the agent's own `max_steps`.
    pub max_steps: Option<u32>,
    /// The parent's `tool_concurrency`, for an agent that sets none.
    pub tool_concurrency: Option<u32>,
    /// The number of each call from the lead down to this task, which gives the tree's call order.
    pub call_path: Vec<u32>,
    /// The agents above it whose hooks, rules and guardrails it inherits, outermost first.
    pub ancestors: Vec<String>,
    /// Definitions that catalogs supplied for it and for the agents above it.
    pub supplied: Vec<RegisteredAgent>,
}

/// Whether a task's parent waits for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// It does.
    Foreground,
    /// It goes on meanwhile.
    Background {
        /// How many of its background tasks may run together.
        slots: u32,
    },
}

/// Where in the tree of a run a sub-agent works.
#[derive(Clone, Debug, PartialEq)]
pub struct Subagent {
    /// The agent's name.
    pub name: String,
    /// 1 for a sub-agent of the lead.
    pub depth: u32,
    /// The call that started it.
    pub call_id: CallId,
    /// What its parent calls it.
    pub task_id: TaskId,
    /// The delegating model's label.
    pub description: String,
    /// `None` at depth 1.
    pub parent: Option<Box<Subagent>>,
}

/// How a task's turn begins.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Opening {
    /// The user's message.
    pub message: Content,
    /// The conversation that a new one starts from.
    pub base: Option<Prefix>,
    /// Whether the conversation's last turn goes on. The message is then used only if that turn
    /// lost its own.
    pub is_retry: bool,
}

/// News for a task. It is kept until a commit of that task acknowledges it.
#[derive(Clone, Debug, PartialEq)]
pub struct Signal {
    /// Its number in the run.
    pub number: u32,
    /// The news.
    pub kind: SignalKind,
}

/// The kinds of [`Signal`].
#[derive(Clone, Debug, PartialEq)]
pub enum SignalKind {
    /// A child has ended.
    TaskEnded(TaskEnded),
    /// An approval was decided or expired.
    ApprovalSettled {
        /// What goes in the log.
        settled: ApprovalSettled,
        /// The whole decision, if some of it is withheld there.
        unscreened: Option<Box<Decision>>,
    },
    /// A tool answered a process that had lost the task.
    LateResult(CallResult),
}

impl Task {
    /// A task that has never been claimed. `length` is above 0 if it goes on with a conversation.
    pub fn new(
        number: TaskNumber,
        parent: Option<TaskNumber>,
        spec: TaskSpec,
        opening: Opening,
        length: u32,
    ) -> Self {
        Self {
            number,
            parent,
            state: match spec.placement {
                Placement::Foreground => TaskState::Runnable,
                Placement::Background { .. } => TaskState::HeldBack,
            },
            spec,
            epoch: Epoch::default(),
            last_holder: None,
            lost_leases: 0,
            length,
            opening: Some(opening),
            stop: None,
            inbox: Vec::new(),
            children: 0,
            unscreened: None,
            queued_at: None,
            waits: Vec::new(),
            was_parked: false,
            share: None,
            if_abandoned: None,
            last_change: 0,
        }
    }

    /// Its lease, while it is claimed.
    pub fn lease(&self) -> Option<&Lease> {
        match &self.state {
            TaskState::Claimed(lease) => Some(lease),
            _ => None,
        }
    }

    /// What it waits for, while it is parked.
    pub fn wait(&self) -> Option<&Wait<TaskNumber>> {
        match &self.state {
            TaskState::Parked(wait) => Some(wait),
            _ => None,
        }
    }

    /// The signal for its parent, once it has ended.
    pub fn end(&self) -> Option<&Signal> {
        match &self.state {
            TaskState::Ended(signal) => Some(signal),
            _ => None,
        }
    }
}

impl Opening {
    /// A turn that begins with this message, and starts from no other conversation.
    pub fn with(message: impl Into<Content>) -> Self {
        Self {
            message: message.into(),
            ..Self::default()
        }
    }

    /// The conversation's last turn goes on.
    pub fn retry() -> Self {
        Self {
            is_retry: true,
            ..Self::default()
        }
    }
}

impl Lease {
    /// A lease under which nothing has been committed.
    pub fn new(holder: ProcessId, duration_ms: u32) -> Self {
        Self {
            holder,
            duration_ms,
            last_commit: 0,
            activity: Activity::Working,
        }
    }
}

impl<Child> Default for Wait<Child> {
    fn default() -> Self {
        Self {
            children: Vec::new(),
            wake_on: WakeOn::All,
            wake_at: None,
        }
    }
}

impl TaskSpec {
    /// The task of a run's lead.
    pub fn lead(agent: String, queue: Queue, conversation: ConversationId) -> Self {
        Self {
            agent,
            subagent: None,
            queue,
            conversation,
            placement: Placement::Foreground,
            max_steps: None,
            tool_concurrency: None,
            call_path: Vec::new(),
            ancestors: Vec::new(),
            supplied: Vec::new(),
        }
    }

    /// The call that started the task; `None` for the lead.
    pub fn started_by(&self) -> Option<&CallId> {
        self.subagent.as_ref().map(|subagent| &subagent.call_id)
    }

    /// 0 for the lead, and 1 for its sub-agents.
    pub fn depth(&self) -> u32 {
        self.subagent.as_ref().map_or(0, |subagent| subagent.depth)
    }

    /// Whether its parent goes on meanwhile.
    pub fn is_background(&self) -> bool {
        self.placement != Placement::Foreground
    }
}

impl Subagent {
    /// Agent names from the outermost sub-agent down to this one.
    pub fn path(&self) -> Vec<String> {
        let upwards = std::iter::successors(Some(self), |subagent| subagent.parent.as_deref());
        let mut names: Vec<_> = upwards.map(|subagent| subagent.name.clone()).collect();
        names.reverse();
        names
    }
}
