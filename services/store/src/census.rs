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
use retinue_model::DEFAULT_POOL;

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
        (Some(DEFAULT_POOL.to_owned()), Load::default()),
    ]);
    loop {
        if let (Ok(rows), Ok(approvals)) = (
            store.db.queue_loads().await,
            store.db.pending_approvals().await,
        ) {
            for load in loads.values_mut() {
                *load = Load::default();
            }
            for row in rows {
                let load = loads
                    .entry(row.queue.pool().map(str::to_owned))
                    .or_default();
                if row.is_running {
                    load.running += row.tasks;
                } else {
                    load.runnable += row.tasks;
                    load.longest_wait_ms = load.longest_wait_ms.max(row.longest_wait_ms);
                }
            }
            for (pool, load) in &loads {
                let [role, pool] = match pool {
                    Some(pool) => [
                        KeyValue::new("role", "worker"),
                        KeyValue::new("pool", pool.clone()),
                    ],
                    None => [
                        KeyValue::new("role", "orchestrator"),
                        KeyValue::new("pool", ""),
                    ],
                };
                let labels = |state| [role.clone(), pool.clone(), KeyValue::new("state", state)];
                tasks.record(load.runnable, &labels("runnable"));
                tasks.record(load.running, &labels("running"));
                age.record(load.longest_wait_ms as f64 / 1000.0, &[role, pool]);
            }
            pending.record(approvals, &[]);
        }
        tokio::time::sleep(PERIOD).await;
    }
}
