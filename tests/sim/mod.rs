//! The agent loop and the store's rules together, on simulated time, under every interleaving that
//! a seed picks.
//!
//! Teams, replies, decisions and cancels are random. A process can die before or after any commit,
//! repeat a commit, or lose its lease and carry on; the store can forget all but the rows that it
//! wrote.

mod chance;
mod checks;
mod database;

use std::{collections::HashMap, sync::Arc};

use database::Database;
use fastrand::Rng;
use proptest::{prelude::*, test_runner::RngSeed};
use retinue_agent::{Effect, Input, Machine, RemoteRequest, Team};
use retinue_proto::{
    api::RunState,
    mesh::{Claim, Commit, Prefix, Standing},
};

/// Far more than any run here needs; reaching it means that one never ends.
const MAX_MOVES: u32 = 200_000;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0, ..ProptestConfig::default() })]

    #[test]
    fn every_run_keeps_its_promises(seed: u64) {
        simulate(seed);
    }
}

/// Guards against a generator that stops reaching the cases that matter.
#[test]
fn the_simulation_reaches_every_kind_of_event() {
    let seen: String = (0..100)
        .map(|seed| format!("{:?}", simulate(seed)))
        .collect();
    let wanted = [
        "Handoff",
        "RunPaused",
        "ProviderRetry",
        "depth: 3",
        "background: true",
        "remote: true",
        "kind: OutcomeUnknown",
        "state: Withdrawn",
    ];
    for piece in wanted.into_iter().chain([
        "state: Expired",
        "finish_reason: BudgetExceeded",
        "SUBAGENT_TASK_BUSY",
        "TOOL_REJECTED",
        "TOOL_DENIED",
        "HOOK_FAILED",
        "GUARDRAIL_BLOCKED",
    ]) {
        assert!(seen.contains(piece), "no {piece}");
    }
}

/// A process with a claim, which it may have lost without knowing.
struct Holder {
    claim: Claim,
    machine: Machine,
    commits: u32,
    in_flight: Vec<Effect>,
    wake_at: Option<i64>,
    has_news: bool,
}

struct Simulation {
    rng: Rng,
    now: i64,
    team: Arc<Team>,
    db: Database,
    holders: Vec<Holder>,
    /// How often each call was really sent, by call id, as the tools and remotes would count.
    sent: HashMap<String, u32>,
}

/// Runs three turns of one session, and returns their events.
fn simulate(seed: u64) -> Vec<retinue_proto::api::Event> {
    let mut rng = Rng::with_seed(seed);
    let team = Arc::new(Team::new(chance::config(&mut rng)));
    let db = Database::open(&chance::new_run(&mut rng, &team));
    let mut sim = Simulation {
        rng,
        now: 0,
        team,
        db,
        holders: Vec::new(),
        sent: HashMap::new(),
    };
    let mut all_events = Vec::new();
    for _ in 0..3 {
        let moves = (0..MAX_MOVES).take_while(|_| sim.make_a_move()).count();
        assert!(moves < MAX_MOVES as usize, "the run never ends");
        checks::finished_run(&sim.db, &sim.sent);
        all_events.append(&mut sim.db.events);
        sim.holders.clear();
        sim.sent.clear();
        sim.db
            .follow_with(&chance::new_run(&mut sim.rng, &sim.team), sim.now);
    }
    all_events
}

impl Simulation {
    /// Returns whether the run goes on.
    fn make_a_move(&mut self) -> bool {
        self.now += self.rng.i64(0..3);
        let holder = self.rng.usize(..self.holders.len().max(1));
        match self.rng.u32(..2000) {
            0 => self.db.ledger.cancel(self.now),
            1..=12 if holder < self.holders.len() => {
                let Holder { claim, commits, .. } = &self.holders[holder];
                self.db
                    .ledger
                    .expire(claim, *commits, self.rng.bool(), self.now)
            }
            13..=60 => self.decide(),
            61..=160 => self.db.ledger.tick(self.now),
            161..=600 => self.claim(),
            _ if holder < self.holders.len() => self.work(holder),
            _ => {}
        }
        self.db.write(self.rng.u32(..8) == 0);
        if self.holders.is_empty() {
            checks::at_rest(&self.db);
        }
        self.db.ledger.stored().state() != RunState::Done
    }

    fn decide(&mut self) {
        if let Some(approval) = self.rng.choice(self.db.ledger.describe().pending_approvals) {
            self.db.ledger.decide(
                &approval.id,
                chance::decision(&mut self.rng, &approval),
                self.now,
            );
        }
    }

    fn claim(&mut self) {
        let runnable: Vec<_> = self
            .db
            .ledger
            .runnable()
            .map(|(task, _)| task.number)
            .collect();
        let Some(assignment) = self
            .rng
            .choice(runnable)
            .and_then(|task| self.db.ledger.claim(task, 1, 1000))
        else {
            return;
        };
        let own = Prefix {
            conversation: assignment.brief.clone().unwrap().conversation,
            length: assignment.length,
        };
        let log = self.db.replay(
            own,
            assignment
                .opening
                .as_ref()
                .and_then(|opening| opening.base.clone()),
        );
        let claim = assignment.claim.clone().unwrap();
        let machine = Machine::new(self.team.clone(), assignment, log, self.now);
        self.holders.push(Holder {
            claim,
            machine,
            commits: 0,
            in_flight: Vec::new(),
            wake_at: None,
            has_news: true,
        });
    }

    fn work(&mut self, index: usize) {
        let mut holder = self.holders.swap_remove(index);
        let standing = self.db.ledger.standing(&holder.claim);
        let is_due = holder.has_news || holder.wake_at.is_some_and(|at| at <= self.now);
        match self.rng.u32(..100) {
            0 => {
                return self
                    .db
                    .ledger
                    .expire(&holder.claim, holder.commits, true, self.now);
            }
            1..=20 if standing != Standing::Held => {
                return self.hand_in_late_results(holder, standing);
            }
            1..=20 => holder.machine.handle(
                Input::Signalled(self.db.ledger.verdict(&holder.claim, false)),
                self.now,
            ),
            21 => {
                holder.in_flight.retain(|effect| !effect.is_droppable());
                holder.machine.handle(Input::Drain, self.now);
            }
            _ if is_due && self.rng.bool() => return self.poll(holder),
            _ if !holder.in_flight.is_empty() => {
                let effect = holder
                    .in_flight
                    .swap_remove(self.rng.usize(..holder.in_flight.len()));
                holder
                    .machine
                    .handle(chance::outcome(&mut self.rng, &effect), self.now);
            }
            _ => {}
        }
        self.holders.push(Holder {
            has_news: true,
            ..holder
        });
    }

    fn poll(&mut self, mut holder: Holder) {
        let plan = holder.machine.poll(self.now, self.rng.bool());
        (holder.wake_at, holder.has_news) = (plan.wake_at, plan.commit.is_some());
        if let Some(commit) = plan.commit {
            holder.commits += 1;
            let commit = Commit {
                claim: Some(holder.claim.clone()),
                sequence: holder.commits,
                ..commit
            };
            let standing = self.db.ledger.commit(&commit, self.now);
            if self.rng.u32(..10) == 0 {
                self.db.write(true);
                self.db.ledger.commit(&commit, self.now);
            }
            self.db.write(false);
            match standing {
                Standing::Held if self.rng.u32(..30) == 0 => {
                    return self
                        .db
                        .ledger
                        .expire(&holder.claim, holder.commits, true, self.now);
                }
                Standing::Held => holder.machine.handle(
                    Input::Accepted(
                        self.db
                            .ledger
                            .verdict(&holder.claim, commit.report_children),
                    ),
                    self.now,
                ),
                Standing::Released => {
                    let conversation = holder.machine.brief().conversation.clone();
                    let (live, length) = holder.machine.into_conversation();
                    return assert_eq!(
                        self.db.replay(
                            Prefix {
                                conversation,
                                length
                            },
                            None
                        ),
                        live,
                        "a replay gives the same state"
                    );
                }
                standing => return self.hand_in_late_results(holder, standing),
            }
        }
        for effect in plan.effects {
            checks::effect(&self.db, &effect);
            match &effect {
                Effect::CallTool(call) if !call.tool.repeatable => {
                    *self.sent.entry(call.id.clone()).or_default() += 1
                }
                Effect::CallRemote(call)
                    if !matches!(call.request, RemoteRequest::Abandon { .. }) =>
                {
                    *self
                        .sent
                        .entry(holder.machine.started_by().unwrap().to_owned())
                        .or_default() += 1
                }
                _ => {}
            }
            holder.in_flight.push(effect);
        }
        self.holders.push(holder);
    }

    fn hand_in_late_results(&mut self, holder: Holder, standing: Standing) {
        for effect in holder
            .in_flight
            .iter()
            .filter(|_| standing == Standing::Lost)
        {
            if let Input::Tool(result) = chance::outcome(&mut self.rng, effect) {
                self.db
                    .ledger
                    .accept_late_result(holder.claim.task, result, self.now);
            }
        }
    }
}
