//! `retinue serve`: the whole mesh in one process, or one role of it.

use std::{process::ExitCode, time::Duration};

use anyhow::{anyhow, bail, ensure};
use axum::Router;
use retinue_approvals::Approvals;
use retinue_config::{Auth, Config, Secret};
use retinue_gateway::{Authenticator, Gateway};
use retinue_mesh::{Listener, Peer, Tls, guard, metrics::Metrics, telemetry};
use retinue_model::DEFAULT_POOL;
use retinue_orchestrator::Orchestrator;
use retinue_proto::MESH_DESCRIPTORS;
use retinue_runner::Resources;
use retinue_store::{Mode, Runners};
use retinue_worker::Worker;
use secrecy::SecretString;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tonic::{server::NamedService, service::Routes};
use url::Url;

use crate::{
    args::{Role, Serve},
    capacity::Capacity,
    operations,
    services::{Running, script_notice},
};

/// How long the last responses get to leave once the work has been handed back.
const FAREWELL: Duration = Duration::from_secs(2);

pub async fn serve(args: Serve, json: bool) -> anyhow::Result<ExitCode> {
    let mut signals = Signals::listen()?;
    let runs_agents = matches!(args.role, None | Some(Role::Orchestrator | Role::Worker));
    let config = if runs_agents {
        args.source.load()
    } else {
        args.source.load_if_present()
    }?;
    let listener = Listener::bind(&args.listen).map_err(|cause| anyhow!(cause))?;
    let name = args.role.map_or("retinue".to_owned(), |role| {
        format!("retinue-{}", role.name())
    });
    let tls = args
        .tls_cert
        .clone()
        .zip(args.tls_key.clone())
        .map(|(chain, key)| Tls::load(chain, key))
        .transpose()
        .map_err(|cause| anyhow!(cause))?;
    let metrics = Metrics::init(&name).map_err(|cause| anyhow!(cause))?;
    let tracing = telemetry::init(
        &name,
        telemetry::Logs {
            level: args.log_level,
            json: json || args.log_format == "json",
        },
    )
    .map_err(|cause| anyhow!(cause))?;
    let access = operations::Access::new(&config.auth)?;
    let notice = script_notice(config.agents.values().map(AsRef::as_ref)).filter(|_| runs_agents);

    if matches!(args.role, None | Some(Role::Orchestrator)) && config.auth.is_on() {
        for doubt in config.doubts_about_entries() {
            tracing::warn!("{doubt}");
        }
    }

    if matches!(args.role, None | Some(Role::Approvals)) {
        retinue_approvals::check_secrets(&config).map_err(|cause| anyhow!(cause))?;
    }

    let mut running = Running::default();
    let routes = match args.role {
        None => {
            let authenticator = authenticator(&config, &listener)?;
            running
                .embed(config, &args.engine, Mode::Serving, tracing.clone())
                .await?
                .into_router(authenticator)
        }
        Some(role) => {
            start_role(
                role,
                &args,
                config,
                &listener,
                tracing.clone(),
                &mut running,
            )
            .await?
        }
    };
    let routes =
        operations::add_routes(routes, args.role, running.clone(), metrics.clone(), access);
    tracing::info!(
        "{name} is listening on {}://{}",
        if tls.is_some() { "https" } else { "http" },
        listener.address
    );
    if args.role.is_none_or(|role| role == Role::Gateway) {
        tracing::info!("the console is at /console/ on that address");
    }
    notice.inspect(|notice| tracing::info!("{notice}"));

    let mut server = tokio::spawn(listener.serve(routes, tls, running.closing.clone()));
    tokio::select! {
        () = signals.next() => {}
        stopped = &mut server => bail!("the listener stopped: {:?}", stopped?.err()),
    }
    tracing::info!("shutting down; a second signal ends it at once");
    let farewell = async {
        running.shut_down(args.engine.drain).await;
        tokio::time::timeout(FAREWELL, server).await.ok();
        futures::future::OptionFuture::from(tracing.map(telemetry::Tracing::shut_down)).await;
        metrics.shut_down().await;
    };
    tokio::select! {
        () = farewell => {}
        () = signals.next() => {}
    }
    Ok(ExitCode::SUCCESS)
}

async fn start_role(
    role: Role,
    args: &Serve,
    config: Config,
    listener: &Listener,
    tracing: Option<telemetry::Tracing>,
    running: &mut Running,
) -> anyhow::Result<Router> {
    ensure!(
        role == Role::Store || args.engine.database.url.is_none(),
        "only --role store takes --database; give this role --store URL"
    );
    let tokens = mesh_tokens(&config.auth)?;
    ensure!(
        role == Role::Gateway || !tokens.is_empty() || listener.is_loopback(),
        "{} is not a loopback address, so it needs authentication; set `auth.mesh_token_env` in \
         the configuration",
        listener.address
    );
    let trust = args.authority.with_token(tokens.first().cloned())?;
    let urls = |flag: &str, urls: &[Url]| match urls {
        [] => Err(anyhow!("--role {} needs --{flag} URL", role.name())),
        urls => Ok(urls.to_vec()),
    };
    let store = || Ok::<_, anyhow::Error>(Peer::remote(urls("store", &args.store)?, trust.clone()));
    let resources = |config, store| {
        let max_commands = args.engine.max_commands as usize;
        Resources::new(config, store, tracing, args.engine.lease, max_commands)
    };
    let mut capacity = Capacity::new(&args.engine);
    let closing = running.closing.clone();
    match role {
        Role::Gateway => {
            let orchestrator =
                Peer::remote(urls("orchestrator", &args.orchestrator)?, trust.clone());
            let approvals = Peer::remote(urls("approvals", &args.approvals)?, trust.clone());
            let authenticator = authenticator(&config, listener)?;
            let gateway = Gateway::new(store()?, orchestrator, approvals, closing);
            running.gateway = Some(gateway.clone());
            Ok(gateway.into_router(authenticator))
        }
        Role::Orchestrator => {
            let store = store()?;
            let resources = resources(config, store.clone());
            let orchestrator = Orchestrator::start(resources, store, capacity.first_slots());
            running.orchestrator = Some(orchestrator.clone());
            capacity.watch(running.runners());
            Ok(internal(orchestrator.into_service(), &tokens))
        }
        Role::Worker => {
            check_pools(&args.pool, &config)?;
            let resources = resources(config, store()?);
            let worker = Worker::start(resources, Some(&args.pool), capacity.first_slots());
            running.worker = Some(worker.clone());
            capacity.watch(running.runners());
            Ok(internal(worker.into_service(), &tokens))
        }
        Role::Approvals => {
            let approvals = Approvals::start(&config, store()?, closing);
            running.approvals = Some(approvals.clone());
            Ok(internal(approvals.into_service(), &tokens))
        }
        Role::Store => {
            // Each replica would keep a database of its own, and lose it with its container.
            ensure!(
                args.engine.database.url.is_some(),
                "--role store needs --database URL; all its replicas must share one database"
            );
            let store = running
                .open_store(&args.engine, Mode::Serving, Runners::Elsewhere)
                .await?;
            Ok(internal(store.into_service(), &tokens))
        }
    }
}

/// Those that are accepted. The first is the one that is sent.
fn mesh_tokens(auth: &Auth) -> anyhow::Result<Vec<SecretString>> {
    let named = auth.mesh_token.iter().chain(&auth.second_mesh_token);
    let reveal = |token: &Secret| {
        token
            .reveal()
            .map_err(|cause| anyhow!("no mesh token: {cause}"))
    };
    named.map(reveal).collect()
}

fn check_pools(pools: &[String], config: &Config) -> anyhow::Result<()> {
    for pool in pools {
        let is_used = config
            .agents
            .values()
            .any(|agent| agent.pool.as_ref() == Some(pool));
        ensure!(
            is_used || pool == DEFAULT_POOL,
            "no agent has `pool: {pool}`; correct --pool, or add that to an agent"
        );
    }
    Ok(())
}

fn internal<S>(service: S, tokens: &[SecretString]) -> Router
where
    S: tower::Service<http::Request<tonic::body::Body>, Error = std::convert::Infallible>
        + NamedService
        + Clone
        + Send
        + Sync
        + 'static,
    S::Response: axum::response::IntoResponse,
    S::Future: Send,
{
    let routes = retinue_mesh::with_reflection(Routes::new(service), MESH_DESCRIPTORS, &[S::NAME]);
    guard::internal(routes.into_axum_router(), tokens)
}

fn authenticator(config: &Config, listener: &Listener) -> anyhow::Result<Authenticator> {
    let authenticator = Authenticator::new(&config.auth).map_err(|cause| anyhow!(cause))?;
    ensure!(
        authenticator.asks_for_credentials() || listener.is_loopback(),
        "{} is not a loopback address, so it needs authentication; add `auth.api_keys` or \
         `auth.oidc` to the configuration",
        listener.address
    );
    Ok(authenticator)
}

/// Ctrl-C, and the request to end that supervisors send.
pub struct Signals([Signal; 2]);

impl Signals {
    pub fn listen() -> std::io::Result<Self> {
        Ok(Self([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
        ]))
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}
