//! A run to try commands on.

use retinue_model::*;

use crate::{Applied, Command, Grant, Ledger};

pub const LEAD: TaskNumber = TaskNumber::LEAD;
pub const FIRST: TaskNumber = TaskNumber(1);
pub const SECOND: TaskNumber = TaskNumber(2);
pub const PROCESS: ProcessId = ProcessId(7);

pub struct TestRun {
    pub ledger: Ledger,
    pub now: Millis,
    commits: u32,
}

impl TestRun {
    pub fn start() -> Self {
        Self::with_limits(Limits::default())
    }

    pub fn with_limits(limits: Limits) -> Self {
        let mut new = new_run();
        new.context.limits = limits;
        Self {
            ledger: Ledger::open(&new, None, 0).unwrap(),
            now: 0,
            commits: 0,
        }
    }

    pub fn apply(&mut self, command: Command) -> Applied {
        self.ledger.apply(&command, self.now).unwrap()
    }

    pub fn tick_at(&mut self, now: Millis) {
        self.now = now;
        self.apply(Command::Tick);
    }

    pub fn claim(&mut self, task: TaskNumber) -> Claim {
        let grant = Grant {
            task,
            process: PROCESS,
            lease_ms: 1000,
            format: 1,
        };
        match self.apply(Command::Claim(vec![grant])) {
            Applied::Claimed(mut assignments) => assignments.remove(0).claim,
            other => panic!("{other:?}"),
        }
    }

    pub fn next_commit(&mut self, claim: &Claim) -> Commit {
        self.commits += 1;
        Commit {
            sequence: self.commits,
            ..Commit::empty(claim.clone())
        }
    }

    pub fn commit(&mut self, claim: &Claim, fill: impl FnOnce(&mut Commit)) -> ClaimStatus {
        let mut commit = self.next_commit(claim);
        fill(&mut commit);
        match self.apply(Command::Commit(Box::new(commit))) {
            Applied::Committed(status) => status,
            other => panic!("{other:?}"),
        }
    }

    pub fn park(&mut self, claim: &Claim, calls: &[&str]) -> ClaimStatus {
        let children = calls.iter().copied().map(CallId::new).collect();
        self.commit(claim, |commit| {
            commit.next = Next::Park(Wait {
                children,
                ..Wait::default()
            })
        })
    }

    pub fn end(&mut self, claim: &Claim) {
        self.commit(claim, |commit| commit.next = Next::End(answer()));
    }

    pub fn run_to_end(&mut self, task: TaskNumber) {
        let claim = self.claim(task);
        self.end(&claim);
    }

    pub fn ask_and_park(&mut self, task: TaskNumber, ask: Ask) {
        let claim = self.claim(task);
        self.commit(&claim, |commit| commit.asks.push(ask));
        self.park(&claim, &[]);
    }

    pub fn decide(&mut self, id: &str, decision: Decision) -> Option<Box<Approval>> {
        let decision = Box::new(decision);
        match self.apply(Command::Decide {
            approval: ApprovalId::new(id),
            decision,
        }) {
            Applied::Decided(approval) => approval,
            other => panic!("{other:?}"),
        }
    }

    pub fn approve(&mut self, id: &str) -> Option<Box<Approval>> {
        self.decide(id, Decision::approval(reviewer()))
    }

    pub fn task(&self, number: TaskNumber) -> &Task {
        self.ledger.task(number).unwrap()
    }

    pub fn runnable(&self) -> Vec<TaskNumber> {
        self.ledger.runnable().map(|task| task.number).collect()
    }

    pub fn conclusion(&self) -> Conclusion {
        match &self.ledger.run().state {
            RunState::Done { outcome, .. } => outcome.conclusion.clone(),
            other => panic!("{other:?}"),
        }
    }
}

pub fn new_run() -> NewRun {
    let caller = Caller {
        tenant: Tenant::new("t"),
        principal: Principal::new("p"),
        roles: vec![],
    };
    NewRun {
        history: Vec::new(),
        context: RunContext::new(RunId::generate(), caller, "lead".to_owned()),
        opening: Opening::default(),
        if_busy: BusyPolicy::Unspecified,
        format: 1,
    }
}

/// A child that the call with this id starts.
pub fn child(call: &str) -> Spawn {
    let queue = Queue::tasks(DEFAULT_POOL, "helper");
    let mut spec = TaskSpec::lead("helper".to_owned(), queue, ConversationId::new(call));
    spec.subagent = Some(Subagent {
        name: "helper".to_owned(),
        depth: 1,
        call_id: CallId::new(call),
        task_id: TaskId::new(call),
        description: String::new(),
        parent: None,
    });
    Spawn {
        spec,
        opening: Opening::default(),
        length: 0,
    }
}

/// The same in the background, where there is one slot.
pub fn background_child(call: &str) -> Spawn {
    let mut spawn = child(call);
    spawn.spec.placement = Placement::Background { slots: 1 };
    spawn
}

pub fn ask(id: &str) -> Ask {
    Ask {
        request: ApprovalRequest::new(ApprovalId::new(id), ApprovalKind::Tool, CallId::new(id)),
        call_path: Vec::new(),
        withholding: Withholding::default(),
        decision: None,
    }
}

pub fn reviewer() -> Decider {
    Decider::Person(Principal::new("reviewer"))
}

pub fn reply() -> Entry {
    Entry {
        at: 0,
        kind: EntryKind::Replied(Reply::default()),
    }
}

pub fn answer() -> Box<Outcome> {
    Box::new(Conclusion::because(FinishReason::Stop).into())
}
