//! Metrics that describe the database: the queue, the inbox, outages and webhooks. Every replica
//! reports the same.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use opentelemetry::{KeyValue, global, metrics::Gauge};
use retinue_model::DEFAULT_POOL;

use crate::{Shared, db::Database, engine::StorageError};

const PERIOD: Duration = Duration::from_secs(5);

/// Whatever was seen once stays in its map, so that its figures fall to zero and do not stick.
struct Census {
    /// By pool; `None` is for leads.
    loads: BTreeMap<Option<String>, Load>,
    waiting: BTreeMap<String, i64>,
    backlogs: BTreeMap<String, Backlog>,
    gauges: Gauges,
}

#[derive(Default)]
struct Load {
    runnable: i64,
    running: i64,
    longest_wait_ms: i64,
}

#[derive(Default)]
struct Backlog {
    deliveries: i64,
    oldest_ms: i64,
}

struct Gauges {
    tasks: Gauge<i64>,
    queue_age: Gauge<f64>,
    approvals: Gauge<i64>,
    waiting: Gauge<i64>,
    backlog: Gauge<i64>,
    backlog_age: Gauge<f64>,
}

pub(crate) async fn run(store: Arc<Shared>) {
    let mut census = Census {
        loads: BTreeMap::from([
            (None, Load::default()),
            (Some(DEFAULT_POOL.to_owned()), Load::default()),
        ]),
        waiting: BTreeMap::new(),
        backlogs: BTreeMap::new(),
        gauges: Gauges::new(),
    };
    loop {
        // While the database is away, the last figures stand.
        census.take(&store.db).await.ok();
        tokio::time::sleep(PERIOD).await;
    }
}

impl Gauges {
    fn new() -> Self {
        let meter = global::meter("retinue");
        let count = |name, about| meter.i64_gauge(name).with_description(about).build();
        let seconds = |name, about| {
            meter
                .f64_gauge(name)
                .with_unit("s")
                .with_description(about)
                .build()
        };
        Self {
            tasks: count("retinue.queue.tasks", "Tasks that are runnable or running"),
            queue_age: seconds(
                "retinue.queue.age",
                "How long the oldest runnable task has waited",
            ),
            approvals: count(
                "retinue.approvals.pending",
                "Approvals that wait for a decision",
            ),
            waiting: count("retinue.tasks.waiting", "Tasks that wait out an outage"),
            backlog: count(
                "retinue.webhook.backlog",
                "Deliveries that have yet to arrive",
            ),
            backlog_age: seconds(
                "retinue.webhook.age",
                "How long the oldest delivery has waited",
            ),
        }
    }
}

impl Census {
    async fn take(&mut self, db: &Database) -> Result<(), StorageError> {
        self.count_queue(db).await?;
        self.gauges
            .approvals
            .record(db.pending_approvals().await?, &[]);
        self.count_waiting(db).await?;
        self.count_webhooks(db).await
    }

    async fn count_queue(&mut self, db: &Database) -> Result<(), StorageError> {
        let rows = db.queue_loads().await?;
        reset(&mut self.loads);
        for row in rows {
            let load = self
                .loads
                .entry(row.queue.pool().map(str::to_owned))
                .or_default();
            if row.is_running {
                load.running += row.tasks;
            } else {
                load.runnable += row.tasks;
                load.longest_wait_ms = load.longest_wait_ms.max(row.longest_wait_ms);
            }
        }
        for (pool, load) in &self.loads {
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
            self.gauges.tasks.record(load.runnable, &labels("runnable"));
            self.gauges.tasks.record(load.running, &labels("running"));
            self.gauges
                .queue_age
                .record(load.longest_wait_ms as f64 / 1000.0, &[role, pool]);
        }
        Ok(())
    }

    async fn count_waiting(&mut self, db: &Database) -> Result<(), StorageError> {
        let rows = db.waiting_tasks().await?;
        reset(&mut self.waiting);
        self.waiting.extend(rows);
        for (outage, tasks) in &self.waiting {
            if let Some((kind, name)) = outage.split_once(' ') {
                let kind = KeyValue::new("kind", kind.to_owned());
                let name = KeyValue::new("name", name.to_owned());
                self.gauges.waiting.record(*tasks, &[kind, name]);
            }
        }
        Ok(())
    }

    async fn count_webhooks(&mut self, db: &Database) -> Result<(), StorageError> {
        let rows = db.webhook_backlogs().await?;
        reset(&mut self.backlogs);
        for row in rows {
            let backlog = Backlog {
                deliveries: row.deliveries,
                oldest_ms: row.oldest_ms.max(0),
            };
            self.backlogs.insert(row.webhook, backlog);
        }
        for (webhook, backlog) in &self.backlogs {
            let labels = [KeyValue::new("webhook", webhook.clone())];
            self.gauges.backlog.record(backlog.deliveries, &labels);
            self.gauges
                .backlog_age
                .record(backlog.oldest_ms as f64 / 1000.0, &labels);
        }
        Ok(())
    }
}

fn reset<K, V: Default>(figures: &mut BTreeMap<K, V>) {
    for figure in figures.values_mut() {
        *figure = V::default();
    }
}
