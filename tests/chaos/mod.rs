//! A mixed load under seeded faults, judged by what the stand-in model and tools saw.
//!
//! `CHAOS_SEED` repeats a schedule of faults and work, though not their timing. `CHAOS_RUNS` and
//! `CHAOS_FAULTS` make it go on until both are reached. `CHAOS_OUTAGE` is how many seconds the
//! provider's first two outages last.

mod cast;
mod checker;
mod client;
mod cluster;
mod disk;
mod faults;
mod outside;
mod plan;
mod records;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::{Duration, Instant},
};

use cluster::Cluster;
use futures::future::join_all;
use records::Records;

use crate::support::*;

const CLIENTS: u64 = 64;

/// Longer than a model call's quick retries.
const USUAL_OUTAGE: Duration = Duration::from_secs(10);

fn longest_outage() -> Duration {
    setting("CHAOS_OUTAGE").map_or(USUAL_OUTAGE, Duration::from_secs)
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_mesh_on_postgres_loses_nothing_and_repeats_nothing() {
    let mut s = Scenario::embedded().await;
    let records = Records::default();
    let outside = cast::define(&mut s, &records);
    let mesh = Cluster::mesh(&s, &records).await;
    endure(&s, &mesh, &outside, &records, 40).await;
}

#[tokio::test]
#[ignore = "needs unshare, to mount a small disk"]
async fn one_process_on_sqlite_loses_nothing_and_repeats_nothing() {
    let mut s = Scenario::embedded().await;
    let records = Records::default();
    let outside = cast::define(&mut s, &records);
    let embedded = Cluster::embedded(&s, &records).await;
    endure(&s, &embedded, &outside, &records, 11).await;
}

async fn endure(
    s: &Scenario,
    cluster: &Cluster,
    outside: &outside::Outside,
    records: &Records,
    usual_faults: u64,
) {
    let seed = setting("CHAOS_SEED").unwrap_or_else(|| fastrand::u64(..));
    let least_runs = setting("CHAOS_RUNS").unwrap_or(200);
    let least_faults = setting("CHAOS_FAULTS").unwrap_or(usual_faults);
    eprintln!("CHAOS_SEED={seed}");
    let began = Instant::now();
    let runs = Cell::new(0);
    let inflicted = Cell::new(0);
    let more = || runs.get() < least_runs || inflicted.get() < least_faults;
    let outcomes = RefCell::new(Vec::new());
    let tally = RefCell::new(BTreeMap::<_, u32>::new());
    let api = client::Api::new(s, cluster, records);

    let load = (0..CLIENTS).map(|_| async {
        while more() {
            let number = runs.replace(runs.get() + 1);
            let outcome = api.see_through(number, seed).await;
            outcomes.borrow_mut().push(outcome);
            s.forget_hits();
        }
    });
    let schedule = RefCell::new(faults::Schedule::new(cluster, seed));
    let trouble = (0..cluster.faults_at_once()).map(|_| async {
        while more() {
            let fault = schedule.borrow_mut().next();
            *tally
                .borrow_mut()
                .entry(format!("{:?}", fault.kind))
                .or_default() += 1;
            fault.inflict(cluster, outside).await;
            inflicted.set(inflicted.get() + 1);
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    });
    tokio::join!(join_all(load), join_all(trouble));

    let mut violations = Vec::new();
    let ended = outcomes
        .take()
        .into_iter()
        .filter_map(|outcome| outcome.map_err(|stuck| violations.push(stuck)).ok());
    let outcomes: Vec<_> = ended.collect();
    violations.extend(api.reread(&outcomes).await);
    violations.extend(cluster.leftovers().await);
    violations.extend(checker::violations(&records.read(), &outcomes));
    eprintln!(
        "{} runs and {} faults in {:.0?}: {:?}",
        runs.get(),
        inflicted.get(),
        began.elapsed(),
        tally.take()
    );
    eprintln!("{}", checker::summary(&records.read(), &outcomes));
    violations
        .iter()
        .take(40)
        .for_each(|violation| eprintln!("violation: {violation}"));
    assert_eq!(violations.len(), 0, "CHAOS_SEED={seed}");
    assert_eq!(s.faults(), [""; 0], "invalid model requests");
}
