//! The benchmark: `tests/bench/run --help`. Every answer is checked, and the figures are printed as
//! Markdown.

mod capacity;
mod client;
mod costs;
mod growth;
mod interfaces;
mod latency;
mod model;
mod product;
mod soak;
mod throughput;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use model::Model;
use url::Url;

/// Measures Retinue against a stand-in model, on this machine.
#[derive(Parser)]
struct Args {
    /// What to measure [default: all but soak]
    sections: Vec<Section>,
    /// Run five processes, on a new database of this PostgreSQL server [default: one process on
    /// SQLite]
    #[arg(long, value_name = "URL")]
    postgres: Option<Url>,
    #[arg(long, default_value = "target/dist/retinue")]
    binary: PathBuf,
    /// How long each measurement of throughput takes
    #[arg(long, default_value_t = 3.0)]
    seconds: f64,
    /// How long the soak takes
    #[arg(long, default_value_t = 20)]
    minutes: u32,
    /// An interpreter that has the Python client installed; without it, that column is left out
    #[arg(long, value_name = "FILE")]
    python: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Section {
    /// Runs a second, and what a run costs in each process
    Throughput,
    Tracing,
    Scaling,
    /// Each feature through each interface
    Interfaces,
    /// Time and stored bytes as the work grows
    Growth,
    /// 5,000 sub-agents in flight
    Crowd,
    /// 100,000 paused runs
    Paused,
    /// The delay added to streamed tokens
    Streams,
    /// From a decision to its tool
    Decision,
    /// From a signal to the work's resumption
    Recovery,
    /// Start-up time, and CPU when idle
    Rest,
    /// Throughput and memory over time, then list calls on all that was stored
    Soak,
}

struct Bench {
    args: Args,
    model: Model,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit {
            current: files.maximum,
            ..files
        },
    )?;
    let bench = Bench {
        args: Args::parse(),
        model: Model::start()?,
    };
    let usual = Section::value_variants()
        .iter()
        .copied()
        .filter(|section| *section != Section::Soak);
    let sections = if bench.args.sections.is_empty() {
        usual.collect()
    } else {
        bench.args.sections.clone()
    };
    for section in sections {
        println!("\n## {section:?}\n");
        match section {
            Section::Throughput => throughput::usual(&bench).await,
            Section::Tracing => throughput::tracing(&bench).await,
            Section::Scaling => throughput::scaling(&bench).await,
            Section::Interfaces => interfaces::run(&bench).await,
            Section::Growth => growth::run(&bench).await,
            Section::Crowd => capacity::crowd(&bench).await,
            Section::Paused => capacity::paused(&bench).await,
            Section::Rest => capacity::rest(&bench).await,
            Section::Streams => latency::streams(&bench).await,
            Section::Decision => latency::decision(&bench).await,
            Section::Recovery => latency::recovery(&bench).await,
            Section::Soak => soak::run(&bench).await,
        }?;
    }
    Ok(())
}

fn heading(columns: &[&str]) {
    println!(
        "| {} |\n|{}",
        columns.join(" | "),
        " --- |".repeat(columns.len())
    );
}

/// The value that `share` of the samples are below.
fn quantile(mut samples: Vec<f64>, share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples
        .get((samples.len() as f64 * share) as usize)
        .or(samples.last())
        .copied()
        .unwrap_or(f64::NAN)
}

fn ms_since(began: std::time::Instant) -> f64 {
    began.elapsed().as_secs_f64() * 1000.0
}
