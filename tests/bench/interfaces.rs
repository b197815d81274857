//! Each feature, small and large, through each interface: the median time of one run.

use std::{process::Stdio, time::Instant};

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use retinue_mesh::Trust;
use retinue_proto::api::{
    RunRequest, StreamRunRequest, event::Kind, run_service_client::RunServiceClient,
};
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, process::Command};

use crate::{
    Bench,
    client::check,
    heading,
    model::filler,
    ms_since,
    product::{Layout, Product},
    quantile,
};

const REPEATS: usize = 9;

pub async fn run(bench: &Bench) -> Result<()> {
    let product = Product::start(bench, Layout::default()).await?;
    let json = &product.client;
    let url = &product.client.url;
    let grpc = RunServiceClient::new(
        retinue_mesh::connect(url, &Trust::default()).map_err(anyhow::Error::from_boxed)?,
    );
    let columns = [
        "Work, ms",
        "gRPC",
        "gRPC stream",
        "JSON",
        "Chat",
        "Command line",
        "Python",
    ];
    heading(&columns[..columns.len() - usize::from(bench.args.python.is_none())]);
    for (name, input) in [
        ("An answer", "hello".to_owned()),
        ("A message of 1 MB", filler(1_000_000)),
        ("A handoff", "handoff=1".to_owned()),
        ("4 sub-agents", "fan=4".to_owned()),
        ("300 sub-agents", "fan=300".to_owned()),
        ("30 background tasks", "fan=30 background=1".to_owned()),
        ("A tool call", "steps=1".to_owned()),
        ("50 tool calls in turn", "steps=50".to_owned()),
        ("A result of 1 MB", "steps=1 bytes=1000000".to_owned()),
    ] {
        let agent = || "lead".to_owned();
        let input = &input;
        let unary = median(input, async || {
            let reply = grpc
                .clone()
                .run(RunRequest {
                    agent: agent(),
                    input: input.clone(),
                    ..RunRequest::default()
                })
                .await?;
            Ok(reply.into_inner().run.unwrap_or_default().text)
        });
        let streamed = median(input, async || {
            let request = StreamRunRequest {
                agent: agent(),
                input: input.clone(),
                ..StreamRunRequest::default()
            };
            let mut events: Vec<_> = grpc
                .clone()
                .stream_run(request)
                .await?
                .into_inner()
                .try_collect()
                .await?;
            let Some(Kind::RunDone(run)) = events.pop().and_then(|last| last.event?.kind) else {
                return Ok(String::new());
            };
            Ok(run.text)
        });
        let as_json = median(input, async || {
            Ok(json.run(input, "").await?["text"]
                .as_str()
                .unwrap_or_default()
                .to_owned())
        });
        let chat = median(input, async || {
            let frames = json
                .post(
                    "/agents/lead/chat",
                    &json!({ "sessionId": filler(20), "input": input }),
                )
                .await?;
            let done = frames
                .lines()
                .rev()
                .filter_map(|line| line.strip_prefix("data: "))
                .nth(1)
                .context("no frames")?;
            Ok(serde_json::from_str::<Value>(done)?["text"]
                .as_str()
                .unwrap_or_default()
                .to_owned())
        });
        let command = median(input, async || {
            output(
                Command::new(&bench.args.binary).args(["run", "lead", "--server", url]),
                input,
            )
            .await
        });
        let mut times = vec![
            unary.await?,
            streamed.await?,
            as_json.await?,
            chat.await?,
            command.await?,
        ];
        if let Some(python) = &bench.args.python {
            let report = output(
                Command::new(python).args(["tests/bench/client.py", url, &REPEATS.to_string()]),
                input,
            )
            .await?;
            let (ms, answer) = report.split_once(' ').context("no report")?;
            check(input, answer)?;
            times.push(ms.parse()?);
        }
        println!(
            "| {name} | {} |",
            times
                .iter()
                .map(|ms| format!("{ms:.1}"))
                .collect::<Vec<_>>()
                .join(" | ")
        );
    }
    product.stop().await
}

async fn median(input: &str, answer: impl AsyncFn() -> Result<String>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..REPEATS {
        let began = Instant::now();
        check(input, &answer().await?)?;
        times.push(ms_since(began));
    }
    Ok(quantile(times, 0.5))
}

async fn output(command: &mut Command, stdin: &str) -> Result<String> {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    child
        .stdin
        .take()
        .context("no stdin")?
        .write_all(stdin.as_bytes())
        .await?;
    let output = child.wait_with_output().await?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}
