//! A whole mesh on paused Tokio time: the real stores' engines and runners, joined by a network,
//! a database and an outside world that a seed controls.
//!
//! In calm weather nothing fails, and all work must be taken up promptly. That finds a lost
//! wake-up which a later sweep would otherwise cover. In a storm, messages are lost and late, and
//! processes die, stall and are replaced; every run must still end, and keep its promises.

mod chance;
mod checks;
mod cluster;
mod database;
mod network;
mod people;
mod promptness;
mod weather;
mod world;

use std::{sync::Arc, time::Duration};

use cluster::Cluster;
use proptest::{prelude::*, test_runner::RngSeed};
use retinue_proto::api::Event;
use weather::{Dice, WakeUp, Weather};

/// Far longer than any run here needs, so reaching it means that one never ends.
const TIME_LIMIT: Duration = Duration::from_secs(600);

/// Runs three turns of one session. Returns their events, or the first promise that was broken.
fn simulate(seed: u64, weather: Weather) -> Result<Vec<Event>, String> {
    // For the product's own random choices: process ids, and the jitter of retries.
    fastrand::seed(seed);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let cluster = Cluster::start(Arc::new(Dice::new(seed, weather))).await;
        tokio::select! {
            biased;
            finding = cluster.first_finding() => return Err(finding),
            () = people::hold_a_conversation(&cluster) => {}
            () = people::review(&cluster) => {}
            () = cluster.suffer_faults() => {}
            () = tokio::time::sleep(TIME_LIMIT) => {
                return Err(format!("a run never ends: {:#?}", cluster.database.rows().runs));
            }
        }
        checks::finished_runs(&cluster.database.rows(), &cluster.witness)
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: crate::support::setting("RETINUE_SIM_SEEDS").unwrap_or(192) as u32,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..ProptestConfig::default()
    })]

    #[test]
    fn in_calm_weather_no_work_waits_for_a_sweep(seed: u64) {
        simulate(seed, Weather::Calm).map_err(TestCaseError::fail)?;
    }

    #[test]
    fn in_a_storm_every_run_keeps_its_promises(seed: u64) {
        simulate(seed, Weather::Stormy).map_err(TestCaseError::fail)?;
    }
}

#[test]
fn a_wake_up_that_is_dropped_on_purpose_is_found() {
    let cases = [
        (WakeUp::Signal, "an unread signal"),
        (WakeUp::Hint, "a runnable task"),
    ];
    for (wake_up, complaint) in cases {
        let finds_it = |seed| {
            let finding = simulate(seed, Weather::CalmBut(wake_up)).err();
            finding.is_some_and(|finding| finding.contains(complaint))
                && simulate(seed, Weather::Calm).is_ok()
        };
        assert!(
            (0..1000).any(finds_it),
            "a dropped {wake_up:?} went unnoticed"
        );
    }
}

#[test]
fn a_seed_gives_the_same_events_every_time() {
    for seed in 0..crate::support::setting("RETINUE_SIM_SEEDS").unwrap_or(20) {
        let first = simulate(seed, Weather::Stormy);
        assert!(
            simulate(seed, Weather::Stormy) == first,
            "seed {seed} gave other events"
        );
    }
}

/// Guards against a generator that stops reaching the cases that matter.
#[test]
fn the_simulation_reaches_every_kind_of_event() {
    let mut missing = vec![
        "Handoff",
        "RunPaused",
        "ProviderRetry",
        "retry_of: \"run_",
        "estimated_calls: 1",
        "kind: Provider",
        "kind: Extension",
        "answered: true",
        "answered: false",
        "depth: 3",
        "background: true",
        "remote: true",
        "kind: OutcomeUnknown",
        "state: Withdrawn",
        "state: Expired",
        "finish_reason: BudgetExceeded",
        "finish_reason: Aborted",
        "SUBAGENT_TASK_BUSY",
        "TOOL_REJECTED",
        "TOOL_DENIED",
        "HOOK_FAILED",
        "GUARDRAIL_BLOCKED",
    ];
    for seed in 0..300 {
        let seen = format!("{:?}", simulate(seed, Weather::Stormy).unwrap());
        missing.retain(|piece| !seen.contains(piece));
        if missing.is_empty() {
            return;
        }
    }
    panic!("no event has {missing:?}");
}
