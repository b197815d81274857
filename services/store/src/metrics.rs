//! What a store counts as it writes. Each replica counts its own, so that their sum is the whole.

use std::sync::LazyLock;

use opentelemetry::{
    KeyValue, global,
    metrics::{Counter, Histogram},
};
use retinue_ledger::Changes;
use retinue_model::{CallResult, Code, EntryKind, Run};
use retinue_proto::api::RunChangeKind;

/// Counts what happens to runs, once that is on disk.
pub(crate) struct RunMeter {
    runs: Counter<u64>,
    run_seconds: Histogram<f64>,
    tool_calls: Counter<u64>,
    lost_leases: Counter<u64>,
}

impl RunMeter {
    pub fn new() -> Self {
        let meter = global::meter("retinue");
        let counter = |name, about| meter.u64_counter(name).with_description(about).build();
        let bounds = vec![
            0.1, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 900.0, 3600.0, 86_400.0,
        ];
        let lost_leases = counter(
            "retinue.leases.lost",
            "Tasks taken from a process that went silent",
        );
        // Prometheus sees no increase in a series that begins at 1.
        lost_leases.add(0, &[]);
        Self {
            runs: counter("retinue.runs", "Runs that have ended"),
            run_seconds: meter
                .f64_histogram("retinue.run.duration")
                .with_unit("s")
                .with_description("Time from a run's start to its end")
                .with_boundaries(bounds)
                .build(),
            tool_calls: counter("retinue.tool.calls", "Tool calls that have a result"),
            lost_leases,
        }
    }

    pub fn record(&self, run: &Run, changes: &Changes) {
        for entry in changes.log.iter().flat_map(|row| &row.record.entries) {
            if let EntryKind::CallEnded(result) = &entry.kind {
                self.count_call(run, result);
            }
        }
        for milestone in &changes.milestones {
            if milestone.kind == RunChangeKind::Done {
                let agent = KeyValue::new("agent", run.context.agent.clone());
                let reason = KeyValue::new("finish_reason", run.finish_reason().word());
                let millis = (milestone.at - run.context.created_at).max(0);
                self.runs.add(1, &[agent.clone(), reason]);
                self.run_seconds.record(millis as f64 / 1000.0, &[agent]);
            }
        }
    }

    pub fn count_lost_lease(&self) {
        self.lost_leases.add(1, &[]);
    }

    fn count_call(&self, run: &Run, result: &CallResult) {
        let code = result.error.as_ref().map(|error| error.code);
        // Models and callers can make up any number of names.
        let is_callers = run
            .context
            .caller_tools
            .iter()
            .any(|tool| tool.name == result.tool_name);
        let name = if is_callers || code == Some(Code::ToolNotFound) {
            String::new()
        } else {
            result.tool_name.clone()
        };
        let tool = KeyValue::new("gen_ai.tool.name", name);
        let error = KeyValue::new("error.type", code.map_or("", Code::name));
        self.tool_calls.add(1, &[tool, error]);
    }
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
