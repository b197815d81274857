//! What each process has used, from `/proc` and its own metrics.

use std::fs;

use anyhow::{Context, Result};

use crate::{client::Client, product::Product};

pub const COLUMNS: [&str; 5] = ["CPU, ms", "RPCs", "Statements", "Rows", "Flushes"];
const METRICS: [&str; 4] = [
    "retinue_mesh_requests_total",
    "retinue_db_statements_total",
    "retinue_db_rows_total",
    "retinue_commit_duration_seconds_count",
];

/// Of the threads that are alive, in nanoseconds' precision.
fn cpu_ms(pid: &str) -> f64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten()
        .flatten();
    let stats =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
    stats
        .filter_map(|stat| stat.split(' ').next()?.parse::<f64>().ok())
        .sum::<f64>()
        / 1e6
}

/// Of every PostgreSQL process on this machine.
fn postgres_cpu_ms() -> f64 {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let ours = processes.filter(|entry| {
        fs::read_to_string(entry.path().join("comm")).is_ok_and(|name| name == "postgres\n")
    });
    ours.map(|entry| cpu_ms(&entry.file_name().to_string_lossy()))
        .sum()
}

/// `field` is `VmRSS` for now, or `VmHWM` for the peak.
pub fn memory_mib(pid: u32, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let line = status
        .lines()
        .find(|line| line.starts_with(field))
        .and_then(|line| line.split_whitespace().nth(1));
    Ok(line.context("no such figure")?.parse::<f64>()? / 1024.0)
}

impl Product {
    pub fn memory_mib(&self, field: &str) -> Result<f64> {
        self.processes
            .iter()
            .map(|process| memory_mib(process.child.id(), field))
            .sum()
    }

    /// With that of PostgreSQL.
    pub fn cpu_ms(&self) -> f64 {
        let own: f64 = self
            .processes
            .iter()
            .map(|process| cpu_ms(&process.child.id().to_string()))
            .sum();
        own + self.postgres.as_ref().map_or(0.0, |_| postgres_cpu_ms())
    }

    /// Running totals of [`COLUMNS`], by process.
    pub async fn costs(&self) -> Result<Vec<(&'static str, Vec<f64>)>> {
        let mut costs = Vec::new();
        for process in &self.processes {
            let text = Client::new(&process.url)?.get("/metrics").await?;
            let read = |name| {
                text.lines()
                    .find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
                    .unwrap_or(0.0)
            };
            costs.push((
                process.role,
                [
                    &[cpu_ms(&process.child.id().to_string())][..],
                    &METRICS.map(read),
                ]
                .concat(),
            ));
        }
        costs.extend(
            self.postgres
                .as_ref()
                .map(|_| ("PostgreSQL", vec![postgres_cpu_ms(), 0.0, 0.0, 0.0, 0.0])),
        );
        Ok(costs)
    }
}
