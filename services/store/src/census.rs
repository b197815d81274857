//! The store's metrics. Those of the queue and the inbox describe the database, so every replica
//! reports the same.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
    time::Duration,
};

use opentelemetry::{
    KeyValue, global,
    metrics::{Counter, Histogram},
};
use retinue_proto::{mesh::Stage, queue};

use crate::Shared;

const PERIOD: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Load {
    runnable: i64,
    running: i64,
    longest_wait_ms: i64,
}

pub(crate) fn commit_seconds() -> Histogram<f64> {
    let meter = global::meter("retinue");
    let histogram = meter
        .f64_histogram("retinue.commit.duration")
        .with_unit("s");
    let bounds = vec![
        0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0,
    ];
    histogram
        .with_description("Time to write and flush one batch")
        .with_boundaries(bounds)
        .build()
}

pub(crate) fn count_statement(rows: u64) {
    static COUNTERS: LazyLock<[Counter<u64>; 2]> = LazyLock::new(|| {
        [
            (
                "retinue.db.statements",
                "Queries and batches sent to the database",
            ),
            (
                "retinue.db.rows",
                "Rows that were read, or written in batches",
            ),
        ]
        .map(|(name, description)| {
            global::meter("retinue")
                .u64_counter(name)
                .with_description(description)
                .build()
        })
    });
    COUNTERS[0].add(1, &[]);
    COUNTERS[1].add(rows, &[]);
}

pub(crate) async fn run(store: Arc<Shared>) {
    let meter = global::meter("retinue");
    let tasks = meter
        .i64_gauge("retinue.queue.tasks")
        .with_description("Tasks that are runnable or running")
        .build();
    let age = meter
        .f64_gauge("retinue.queue.age")
        .with_unit("s")
        .with_description("How long the oldest runnable task has waited")
        .build();
    let pending = meter
        .i64_gauge("retinue.approvals.pending")
        .with_description("Approvals that wait for a decision")
        .build();
    // A pool that was ever seen stays, so that its figures fall to zero and do not stick.
    let mut loads = BTreeMap::from([
        (None, Load::default()),
        (Some(queue::DEFAULT_POOL.to_owned()), Load::default()),
    ]);
    loop {
        if let (Ok(rows), Ok(approvals)) =
            (store.db.census().await, store.db.pending_approvals().await)
        {
            loads.values_mut().for_each(|load| *load = Load::default());
            for (name, stage, count, waited_ms) in rows {
                let load = loads
                    .entry(queue::pool_of(&name).map(str::to_owned))
                    .or_default();
                if stage == i64::from(i32::from(Stage::Runnable)) {
                    (load.runnable, load.longest_wait_ms) =
                        (load.runnable + count, load.longest_wait_ms.max(waited_ms));
                } else {
                    load.running += count;
                }
            }
            for (pool, load) in &loads {
                let role = KeyValue::new(
                    "role",
                    if pool.is_some() {
                        "worker"
                    } else {
                        "orchestrator"
                    },
                );
                let labels = |state| {
                    [
                        role.clone(),
                        KeyValue::new("pool", pool.clone().unwrap_or_default()),
                        KeyValue::new("state", state),
                    ]
                };
                tasks.record(load.runnable, &labels("runnable"));
                tasks.record(load.running, &labels("running"));
                age.record(load.longest_wait_ms as f64 / 1000.0, &labels("")[..2]);
            }
            pending.record(approvals, &[]);
        }
        tokio::time::sleep(PERIOD).await;
    }
}
