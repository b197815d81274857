//! Delays that people notice: of tokens, of decisions, and after a process has gone.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use retinue_mesh::Trust;
use retinue_proto::api::{StreamRunRequest, event::Kind, run_service_client::RunServiceClient};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    Bench,
    client::Client,
    heading,
    model::clock,
    ms_since,
    product::{Layout, Product},
    quantile,
};

pub async fn streams(bench: &Bench) -> Result<()> {
    const TOKENS: usize = 250;
    let product = Product::start(bench, Layout::default()).await?;
    let channel = retinue_mesh::connect(&product.client.url, &Trust::default())
        .map_err(anyhow::Error::from_boxed)?;
    let watch = async |_| {
        let request = StreamRunRequest {
            agent: "lead".to_owned(),
            input: format!("tokens={TOKENS}"),
            ..StreamRunRequest::default()
        };
        let mut events = RunServiceClient::new(channel.clone())
            .stream_run(request)
            .await?
            .into_inner();
        let mut delays = Vec::new();
        while let Some(next) = events.message().await? {
            if let Some(Kind::TextDelta(delta)) = next.event.and_then(|event| event.kind) {
                delays.extend(ages_ms(&delta.text));
            }
        }
        anyhow::Ok(delays)
    };
    let model = Client::new(&bench.model.url)?;
    let listen = async |_| {
        let request =
            json!({ "messages": [{ "role": "user", "content": format!("tokens={TOKENS}") }] });
        let mut response = model.send("/chat/completions", &request).await?;
        let mut delays = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            delays.extend(str::from_utf8(&chunk)?.split('"').flat_map(ages_ms));
        }
        anyhow::Ok(delays)
    };
    heading(&["Streams of 50 tokens/s", "From", "p50, ms", "p99, ms"]);
    for count in [50, 250, 500] {
        let direct = try_join_all((0..count).map(listen)).await?;
        for (source, delays) in [
            ("The model", direct),
            ("Retinue", try_join_all((0..count).map(watch)).await?),
        ] {
            let delays = delays.concat();
            ensure!(
                delays.len() == count * TOKENS,
                "{} tokens came",
                delays.len()
            );
            println!(
                "| {count} | {source} | {:.2} | {:.2} |",
                quantile(delays.clone(), 0.5),
                quantile(delays, 0.99)
            );
        }
    }
    product.stop().await
}

/// Each token is a space and the time at which it was sent.
fn ages_ms(text: &str) -> impl Iterator<Item = f64> {
    text.split(' ')
        .skip(1)
        .filter_map(|token| token.parse::<u64>().ok())
        .map(|sent| (clock() - sent) as f64 / 1000.0)
}

pub async fn decision(bench: &Bench) -> Result<()> {
    let product = Product::start(bench, Layout::default()).await?;
    let mut delays = Vec::new();
    for _ in 0..200 {
        let run = product.client.run("steps=1 gated=1", "").await?;
        let decision = json!({ "approvalId": run["pendingApprovals"][0]["id"], "approved": true });
        let sent = clock();
        product
            .client
            .rpc("ApprovalService/DecideApproval", decision)
            .await?;
        product
            .client
            .post(
                "/retinue.v1.RunService/WatchRun",
                &json!({ "runId": run["id"] }),
            )
            .await?;
        delays.push(
            bench
                .model
                .tool_called_at()
                .checked_sub(sent)
                .context("the tool was not called")? as f64
                / 1000.0,
        );
    }
    println!(
        "A decision reaches its tool in {:.1} ms, and {:.1} ms at p99.",
        quantile(delays.clone(), 0.5),
        quantile(delays, 0.99)
    );
    product.stop().await
}

pub async fn recovery(bench: &Bench) -> Result<()> {
    heading(&[
        "A worker gets",
        "Until another has resumed all its tasks, ms: median",
        "Longest of 5",
    ]);
    let layout = Layout {
        split: true,
        extra_workers: 1,
        env: vec![("RETINUE_LEASE", "2s".to_owned())],
        ..Layout::default()
    };
    let mut product = Product::start(bench, layout).await?;
    for (name, signal) in [
        ("SIGTERM", Signal::TERM),
        ("SIGKILL, under a lease of 2 s", Signal::KILL),
    ] {
        let mut times = Vec::new();
        for _ in 0..5 {
            let before = bench.model.calls();
            let start = json!({ "agent": "lead", "input": "fan=100 child_delay=600000" });
            let run = product.client.rpc("RunService/StartRun", start).await?;
            until_called(bench, before + 101).await;
            sleep(Duration::from_millis(fastrand::u64(..500))).await;
            let worker = product
                .processes
                .iter_mut()
                .find(|process| process.role == "worker")
                .context("no worker")?;
            let metrics = crate::client::Client::new(&worker.url)?
                .get("/metrics")
                .await?;
            let held = metrics.lines().find_map(|line| {
                line.strip_prefix("retinue_slots_busy")?
                    .rsplit(' ')
                    .next()?
                    .parse::<u64>()
                    .ok()
            });
            let held = held
                .filter(|held| *held > 0)
                .context("the worker has no tasks")?;
            let began = Instant::now();
            kill_process(Pid::from_child(&worker.child), signal)?;
            until_called(bench, before + 101 + held).await;
            times.push(ms_since(began));
            product
                .client
                .rpc("RunService/CancelRun", json!({ "runId": run["run"]["id"] }))
                .await?;
            worker.restart().await?;
        }
        println!(
            "| {name} | {:.0} | {:.0} |",
            quantile(times.clone(), 0.5),
            quantile(times, 1.0)
        );
    }
    product.stop().await
}

async fn until_called(bench: &Bench, calls: u64) {
    while bench.model.calls() < calls {
        sleep(Duration::from_millis(1)).await;
    }
}
