//! What a task asks the store to write.

use crate::{
    Activity, ApprovalId, ApprovalRequest, CallId, Claim, Decision, Entry, Failure, OpenModelCall,
    Opening, Outcome, Spending, TaskSpec, Unscreened, Wait, Withholding,
};

/// Everything that a task decided since its last commit. All of it is stored, or none.
#[derive(Clone, Debug, PartialEq)]
pub struct Commit {
    /// The claim, which fences the write.
    pub claim: Claim,
    /// Counts this claim's commits from 1, so that one can be repeated.
    pub sequence: u32,
    /// New entries of its conversation.
    pub entries: Vec<Entry>,
    /// Signals up to this number are read.
    pub read_signal: u32,
    /// Children to create.
    pub spawns: Vec<Spawn>,
    /// Children to cancel, by the calls that started them.
    pub cancels: Vec<CallId>,
    /// Approvals to create.
    pub asks: Vec<Ask>,
    /// Approvals that are no longer needed.
    pub withdrawals: Vec<ApprovalId>,
    /// Usage to add.
    pub spending: Vec<Spending>,
    /// The model call that the task is making, or makes next.
    pub model_call: OpenModelCall,
    /// The agent that has the conversation.
    pub agent: String,
    /// The steps of its turn so far.
    pub steps: u32,
    /// Whether the reply should describe its children.
    pub report_children: bool,
    /// What the task now keeps out of the log; `None` if that has not changed.
    pub unscreened: Option<Box<Unscreened>>,
    /// Ends the whole run with this error.
    pub fail_run: Option<Failure>,
    /// What becomes of the task.
    pub next: Next,
}

/// What becomes of a task after a commit.
#[derive(Clone, Debug, PartialEq)]
pub enum Next {
    /// It keeps its claim.
    Continue(Activity),
    /// It gives up its claim and waits. That is refused while it has an unread signal.
    Park(Wait<CallId>),
    /// It goes back to the queue, because its process is shutting down.
    Release,
    /// It goes back to the queue before a model call, so that others get a turn.
    Yield,
    /// It is over.
    End(Box<Outcome>),
}

/// A child to create.
#[derive(Clone, Debug, PartialEq)]
pub struct Spawn {
    /// What it is.
    pub spec: TaskSpec,
    /// How its turn begins.
    pub opening: Opening,
    /// How many records its conversation has, which is 0 unless it is resumed.
    pub length: u32,
}

/// An approval to create.
#[derive(Clone, Debug, PartialEq)]
pub struct Ask {
    /// What is asked.
    pub request: ApprovalRequest,
    /// The call's place in the call order of the whole tree.
    pub call_path: Vec<u32>,
    /// What to withhold of its decision.
    pub withholding: Withholding,
    /// Set if a rule or the run's mode has decided already.
    pub decision: Option<Decision>,
}

impl Commit {
    /// A commit that changes nothing, and only renews the lease.
    pub fn empty(claim: Claim) -> Self {
        Self {
            claim,
            sequence: 0,
            entries: Vec::new(),
            read_signal: 0,
            spawns: Vec::new(),
            cancels: Vec::new(),
            asks: Vec::new(),
            withdrawals: Vec::new(),
            spending: Vec::new(),
            model_call: OpenModelCall::default(),
            agent: String::new(),
            steps: 0,
            report_children: false,
            unscreened: None,
            fail_run: None,
            next: Next::Continue(Activity::Working),
        }
    }

    /// Whether the task asks to give up its claim.
    pub fn gives_up_claim(&self) -> bool {
        !matches!(self.next, Next::Continue(_))
    }
}
