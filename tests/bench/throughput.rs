//! Runs a second: as they come, with tracing, and by the number of workers.

use anyhow::{Result, ensure};

use crate::{
    Bench, costs, heading,
    product::{Layout, Product},
    quantile,
};

pub async fn usual(bench: &Bench) -> Result<()> {
    let seconds = bench.args.seconds;
    let mut cost_rows = Vec::new();
    heading(&[
        "Work",
        "At once",
        "Runs/s",
        "p50, ms",
        "p99, ms",
        "Peak, MiB",
    ]);
    for (name, input, at_once, seconds) in [
        ("Fan-out", "fan=4", 32, seconds),
        ("Fan-out", "fan=4", 1, seconds),
        ("Handoff", "handoff=1", 32, seconds),
        ("Burst", "fan=4 delay=1000", 500, 0.0),
    ] {
        let product = Product::start(bench, Layout::default()).await?;
        product.client.load("fan=4", 8, seconds.min(1.0)).await?;
        let before = product.costs().await?;
        let load = product.client.load(input, at_once, seconds).await?;
        let [p50, p99] = [0.5, 0.99].map(|share| quantile(load.latencies_ms.clone(), share));
        println!(
            "| {name} | {at_once} | {:.0} | {p50:.1} | {p99:.1} | {:.0} |",
            load.per_second(),
            product.memory_mib("VmHWM")?
        );
        for ((role, after), (_, before)) in product
            .costs()
            .await?
            .into_iter()
            .zip(before)
            .filter(|_| seconds > 0.0)
        {
            let each = after
                .iter()
                .zip(before)
                .map(|(after, before)| (after - before) / load.latencies_ms.len() as f64);
            let cells: Vec<_> = each.map(|cost| format!("{cost:.2}")).collect();
            cost_rows.push(format!(
                "| {name} | {at_once} | {role} | {} |",
                cells.join(" | ")
            ));
        }
        product.stop().await?;
    }
    println!("\nFor each run:\n");
    heading(&[&["Work", "At once", "Process"][..], &costs::COLUMNS].concat());
    println!("{}", cost_rows.join("\n"));
    Ok(())
}

/// Off and on take turns, so that a drift of the machine's speed falls on both.
pub async fn tracing(bench: &Bench) -> Result<()> {
    let env = vec![
        (
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
            format!("{}/v1/traces", bench.model.url),
        ),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf".to_owned()),
    ];
    let off = Product::start(bench, Layout::default()).await?;
    let on = Product::start(
        bench,
        Layout {
            env,
            ..Layout::default()
        },
    )
    .await?;
    let mut ratios = Vec::new();
    let mut rates = Vec::new();
    for _ in 0..5 {
        let plain = off
            .client
            .load("fan=4", 32, bench.args.seconds)
            .await?
            .per_second();
        let mut traced = on.client.load("fan=4", 32, bench.args.seconds).await?;
        // Spans that are still on their way belong to the cost, but for the two waits that it takes
        // to see their end.
        let mut exported = u64::MAX;
        let began = std::time::Instant::now();
        while std::mem::replace(&mut exported, bench.model.trace_bytes()) != exported {
            tokio::time::sleep(std::time::Duration::from_millis(250)).await;
        }
        traced.seconds += (began.elapsed().as_secs_f64() - 0.5).max(0.0);
        ratios.push(traced.per_second() / plain);
        rates.push(plain);
    }
    ensure!(bench.model.trace_bytes() > 0, "no spans were exported");
    println!(
        "Tracing costs {:.0}% of {:.0} fan-outs a second.",
        100.0 * (1.0 - quantile(ratios, 0.5)),
        quantile(rates, 0.5)
    );
    off.stop().await?;
    on.stop().await
}

pub async fn scaling(bench: &Bench) -> Result<()> {
    heading(&["Workers of 8 slots, 100 ms a call", "Runs/s", "Of linear"]);
    let mut alone = None;
    for workers in [1, 2, 4, 8] {
        let layout = Layout {
            split: true,
            extra_workers: workers - 1,
            worker_flags: vec!["--slots=8"],
            ..Layout::default()
        };
        let product = Product::start(bench, layout).await?;
        let rate = product
            .client
            .load("fan=4 child_delay=100", 8 * workers, bench.args.seconds)
            .await?
            .per_second();
        println!(
            "| {workers} | {rate:.1} | {:.0}% |",
            100.0 * rate / *alone.get_or_insert(rate) / workers as f64
        );
        product.stop().await?;
    }
    Ok(())
}
