//! Full load for a long time, and what the runs that it leaves do to throughput and lists.

use std::time::Instant;

use anyhow::Result;
use serde_json::json;

use crate::{
    Bench, heading, ms_since,
    product::{Layout, Product},
    quantile,
};

pub async fn run(bench: &Bench) -> Result<()> {
    let product = Product::start(bench, Layout::default()).await?;
    let mut stored = 0;
    heading(&[
        "Minute",
        "Runs stored",
        "Runs/s",
        "CPU ms a run",
        "Memory, MiB",
    ]);
    for minute in 1..=bench.args.minutes {
        let client = &product.client;
        let cpu = product.cpu_ms();
        let loads = tokio::try_join!(
            client.load("fan=4", 8, 60.0),
            client.load("handoff=1", 32, 60.0),
            client.load("steps=2", 8, 60.0)
        )?;
        let runs =
            loads.0.latencies_ms.len() + loads.1.latencies_ms.len() + loads.2.latencies_ms.len();
        stored += runs;
        let cpu = (product.cpu_ms() - cpu) / runs as f64;
        let memory = product.memory_mib("VmRSS")?;
        println!(
            "| {minute} | {stored} | {} | {cpu:.2} | {memory:.0} |",
            runs / 60
        );
    }
    against_empty(bench, &product).await?;
    lists(&product).await?;
    product.stop().await
}

/// The two take turns, so that a drift of the machine's speed falls on both.
pub async fn against_empty(bench: &Bench, product: &Product) -> Result<()> {
    let empty = Product::start(bench, Layout::default()).await?;
    let mut ratios = Vec::new();
    let rate = async |product: &Product| {
        anyhow::Ok(
            product
                .client
                .load("fan=4", 32, bench.args.seconds)
                .await?
                .per_second(),
        )
    };
    for _ in 0..5 {
        ratios.push(rate(product).await? / rate(&empty).await?);
    }
    println!(
        "\nFan-outs a second, against a new database measured in turn: {:.0}%.",
        100.0 * quantile(ratios, 0.5)
    );
    empty.stop().await
}

/// Filters that match little are the ones that could scan everything.
pub async fn lists(product: &Product) -> Result<()> {
    product.client.finish("fan=4", "rare").await?;
    let run = product.client.run("steps=1 gated=1", "").await?;
    let mut slowest = (0.0, String::new());
    let mut calls = vec![
        ("ApprovalService/ListApprovals", json!({})),
        (
            "ApprovalService/ListApprovals",
            json!({ "includeSettled": true }),
        ),
        (
            "ApprovalService/ListApprovals",
            json!({ "runId": run["id"] }),
        ),
        ("SessionService/ListSessions", json!({})),
        (
            "SessionService/ListMessages",
            json!({ "sessionId": "rare" }),
        ),
        ("SessionService/ListTasks", json!({ "sessionId": "rare" })),
        ("AgentService/ListAgents", json!({})),
    ];
    for state in ["UNSPECIFIED", "QUEUED", "RUNNING", "PAUSED", "DONE"] {
        for (agent, session) in [
            ("", ""),
            ("lead", ""),
            ("desk", ""),
            ("", "rare"),
            ("lead", "rare"),
        ] {
            calls.push((
                "RunService/ListRuns",
                json!({
                    "state": format!("RUN_STATE_{state}"),
                    "agent": agent,
                    "sessionId": session,
                }),
            ));
        }
    }
    for (method, request) in &calls {
        let mut times = Vec::new();
        for _ in 0..5 {
            let began = Instant::now();
            product.client.rpc(method, request.clone()).await?;
            times.push(ms_since(began));
        }
        let median = quantile(times, 0.5);
        if median > slowest.0 {
            slowest = (median, format!("{method} {request}"));
        }
    }
    println!(
        "\nThe slowest of {} list calls takes {:.1} ms: {}",
        calls.len(),
        slowest.0,
        slowest.1
    );
    Ok(())
}
