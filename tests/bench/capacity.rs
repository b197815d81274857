//! What waiting costs: for a model, for people, and for work.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use crate::{
    Bench, costs, heading, ms_since,
    product::{Layout, Product},
    quantile, soak,
};

pub async fn crowd(bench: &Bench) -> Result<()> {
    let product = Product::start(
        bench,
        Layout {
            split: true,
            ..Layout::default()
        },
    )
    .await?;
    let calls_before = bench.model.calls();
    let in_flight = async {
        sleep(Duration::from_millis(3900)).await;
        bench.model.calls() - calls_before - 50
    };
    let (load, in_flight) = tokio::join!(
        product.client.load("fan=100 child_delay=4000", 50, 0.0),
        in_flight
    );
    let worker = product
        .processes
        .iter()
        .find(|process| process.role == "worker")
        .context("no worker")?;
    let peak = costs::memory_mib(worker.child.id(), "VmHWM")?;
    let seconds = load?.seconds;
    println!(
        "{in_flight} sub-agents in flight on one worker: {peak:.0} MiB at its peak. With 4 s a \
         call, all ended in {seconds:.1} s."
    );
    product.stop().await
}

pub async fn paused(bench: &Bench) -> Result<()> {
    let product = Product::start(bench, Layout::default()).await?;
    heading(&["Paused runs", "Memory at rest, MiB", "CPU at rest"]);
    let mut paused = 0;
    for count in [10_000, 100_000] {
        let pause = async |_| {
            ensure!(
                product.client.run("steps=1 gated=1", "").await?["state"] == "RUN_STATE_PAUSED",
                "it did not pause"
            );
            Ok(())
        };
        stream::iter(std::mem::replace(&mut paused, count)..count)
            .map(pause)
            .buffer_unordered(32)
            .try_collect::<()>()
            .await?;
        let cpu = idle_percent(&product).await;
        println!(
            "| {count} | {:.0} | {cpu:.2}% |",
            product.memory_mib("VmRSS")?
        );
    }
    soak::against_empty(bench, &product).await?;
    soak::lists(&product).await?;
    product.stop().await
}

async fn idle_percent(product: &Product) -> f64 {
    sleep(Duration::from_secs(5)).await;
    let cpu = product.cpu_ms();
    let began = Instant::now();
    sleep(Duration::from_secs(5)).await;
    100.0 * (product.cpu_ms() - cpu) / ms_since(began)
}

pub async fn rest(bench: &Bench) -> Result<()> {
    let mut product = Product::start(bench, Layout::default()).await?;
    let cpu = idle_percent(&product).await;
    println!(
        "Idle: {cpu:.2}% of a core, with the database, and {:.0} MiB.\n",
        product.memory_mib("VmRSS")?
    );
    heading(&["Process", "From start to ready, ms"]);
    for process in product.processes.iter_mut().rev() {
        let mut times = Vec::new();
        for _ in 0..5 {
            let began = Instant::now();
            process.restart().await?;
            times.push(ms_since(began));
        }
        println!("| {} | {:.0} |", process.role, quantile(times, 0.5));
    }
    product.stop().await
}
