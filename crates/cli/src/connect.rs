//! Reaching the public API: on a server, or on services that are started here for one command.

use std::{path::Path, process::ExitCode, time::Duration};

use anyhow::{anyhow, ensure};
use futures::future::OptionFuture;
use retinue_mesh::{Api, call, telemetry};
use retinue_proto::{
    Code, Failure,
    api::{GetAgentRequest, RunState},
};

use retinue_store::Mode;

use crate::{
    args::Target,
    serve::Signals,
    services::{Running, script_notice},
    terminal::note,
};

/// What a command needs of the services that are started for it.
#[derive(Clone, Copy, PartialEq)]
pub enum Need<'a> {
    /// Only what is stored: no agent takes a step.
    Reading,
    /// The stored run that it names goes on.
    Resuming,
    /// New runs too, of this agent or of any.
    Starting(Option<&'a str>),
}

pub async fn with_api(
    target: &Target,
    need: Need<'_>,
    command: impl AsyncFnOnce(Api) -> anyhow::Result<ExitCode>,
) -> anyhow::Result<ExitCode> {
    let Some(server) = &target.server else {
        return embedded(target, need, command).await;
    };
    ensure!(
        target.source.model.is_none() || !matches!(need, Need::Starting(_)),
        "--model cannot change the agents of a server; give it to `retinue serve`"
    );
    let key = std::env::var("RETINUE_API_KEY")
        .ok()
        .map(|key| key.trim().into());
    let origin = server.origin().ascii_serialization();
    let channel = retinue_mesh::connect(&origin, &target.authority.with_token(key)?)
        .map_err(|error| anyhow!("cannot use {origin}: {error}"))?;
    command(Api::new(channel))
        .await
        .map_err(|error| match error.downcast_ref::<Failure>() {
            Some(failure) if failure.is_transient() => {
                anyhow!("cannot use the server at {origin}: {}", failure.message)
            }
            Some(failure) if failure.code == Code::Unauthenticated => {
                anyhow!("{origin} wants a valid API key; put one in RETINUE_API_KEY")
            }
            _ => error,
        })
}

/// A run whose agent this process does not know would wait for one that does, in silence.
pub async fn ensure_runnable(api: &Api, target: &Target, run_id: &str) -> anyhow::Result<()> {
    let run = api.run(run_id).await?;
    if target.server.is_none() && run.state() != RunState::Done {
        let known = call(api.agents().get_agent(GetAgentRequest {
            name: run.agent.clone(),
        }))
        .await
        .is_ok();
        ensure!(
            known,
            "{} has no agent `{}`; name the run's configuration with -c FILE",
            target.source.path().display(),
            run.agent
        );
    }
    Ok(())
}

async fn embedded(
    target: &Target,
    need: Need<'_>,
    command: impl AsyncFnOnce(Api) -> anyhow::Result<ExitCode>,
) -> anyhow::Result<ExitCode> {
    if let Some(file) = target
        .engine
        .database
        .sqlite_file()
        .filter(|_| !matches!(need, Need::Starting(_)))
    {
        ensure!(
            Path::new(file).exists(),
            "there is no {file}; go to the project's folder, or give --server URL"
        );
    }
    let tracing = telemetry::init(
        "retinue",
        telemetry::Logs {
            level: tracing::Level::WARN,
            json: false,
        },
    )
    .map_err(|cause| anyhow!(cause))?;
    let mut running = Running::default();
    let gateway = if need == Need::Reading {
        running.embed_for_reading(&target.engine).await?
    } else {
        let config = target.source.load()?;
        if let Need::Starting(Some(agent)) = need {
            script_notice(config.reachable(agent)).inspect(|notice| note(notice));
        }
        running
            .embed(config, &target.engine, Mode::OneCommand, tracing.clone())
            .await?
    };
    let outcome = command(gateway.into_api()).await;
    let mut signals = Signals::listen()?;
    let explain_the_wait = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        note("Letting the calls under way finish; Ctrl-C leaves at once.");
        std::future::pending().await
    };
    tokio::select! {
        () = running.shut_down(target.engine.drain) => {}
        () = explain_the_wait => {}
        () = signals.next() => {}
    }
    OptionFuture::from(tracing.map(telemetry::Tracing::shut_down)).await;
    outcome
}
