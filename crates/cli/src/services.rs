//! All five services in one process, joined by in-memory channels.

use std::{sync::Arc, time::Duration};

use retinue_approvals::Approvals;
use retinue_config::Config;
use retinue_gateway::Gateway;
use retinue_mesh::{Peer, Trust, in_memory, telemetry::Tracing};
use retinue_orchestrator::Orchestrator;
use retinue_runner::{Resources, Runner};
use retinue_store::{Mode, Runners, Store};
use retinue_worker::Worker;
use tokio_util::sync::CancellationToken;

use crate::{args::Engine, capacity::Capacity, local_link::LocalLink};

/// The services that a process runs.
#[derive(Clone, Default)]
pub struct Running {
    pub orchestrator: Option<Orchestrator>,
    pub worker: Option<Worker>,
    pub store: Option<Store>,
    pub approvals: Option<Approvals>,
    pub gateway: Option<Gateway>,
    /// Ends the streams that this process serves to clients.
    pub closing: CancellationToken,
    /// Last, because the others need the store to hand their work back.
    pub store_closing: CancellationToken,
}

impl Running {
    /// Opens the store with the options of the command line.
    pub async fn open_store(
        &mut self,
        engine: &Engine,
        mode: Mode,
        runners: Runners,
    ) -> anyhow::Result<Store> {
        let options = retinue_store::Options {
            lease: engine.lease,
            runners,
            mode,
            retention: engine.retain,
            decision_retention: engine.retain_decisions,
            max_active_runs: engine.max_active_runs as usize,
            closing: self.store_closing.clone(),
        };
        let store = Store::open(engine.database.location(), options).await?;
        self.store = Some(store.clone());
        Ok(store)
    }

    /// Starts all five services.
    pub async fn embed(
        &mut self,
        config: Config,
        engine: &Engine,
        mode: Mode,
        tracing: Option<Tracing>,
    ) -> anyhow::Result<Gateway> {
        let service = self
            .open_store(engine, mode, Runners::InThisProcess)
            .await?;
        let store = Peer::local(in_memory(service.clone().into_service()));
        let approvals = Approvals::start(&config, store.clone(), self.closing.clone());
        let mut resources = Resources::new(
            config,
            store.clone(),
            tracing,
            engine.lease,
            engine.max_commands as usize,
        );
        resources.store = Arc::new(LocalLink {
            store: service,
            channel: store.clone(),
        });
        let mut capacity = Capacity::new(engine);
        let slots = capacity.first_slots();
        let orchestrator = Orchestrator::start(resources.clone(), store.clone(), slots);
        self.orchestrator = Some(orchestrator.clone());
        self.worker = Some(Worker::start(resources, None, slots));
        capacity.watch(self.runners());

        let orchestrator = Peer::local(in_memory(orchestrator.into_service()));
        let approvals = Peer::local(in_memory(approvals.into_service()));
        Ok(Gateway::new(
            store,
            orchestrator,
            approvals,
            self.closing.clone(),
        ))
    }

    /// The same API with nothing behind it that runs an agent or sends a webhook.
    pub async fn embed_for_reading(&mut self, engine: &Engine) -> anyhow::Result<Gateway> {
        let store = self
            .open_store(engine, Mode::Passive, Runners::Elsewhere)
            .await?;
        let store = Peer::local(in_memory(store.into_service()));
        let approvals = Approvals::without_webhooks(store.clone(), self.closing.clone());
        let approvals = Peer::local(in_memory(approvals.into_service()));
        let orchestrator = Peer::remote(Vec::new(), Trust::default());
        Ok(Gateway::new(
            store,
            orchestrator,
            approvals,
            self.closing.clone(),
        ))
    }

    pub fn runners(&self) -> Vec<Runner> {
        let leads = self.orchestrator.iter().map(Orchestrator::runner);
        leads
            .chain(self.worker.iter().map(Worker::runner))
            .cloned()
            .collect()
    }

    /// Whether it should be sent work. Unlike being alive, this takes the services and database
    /// behind it.
    pub fn is_ready(&self) -> bool {
        !self.closing.is_cancelled()
            && self.store.as_ref().is_none_or(Store::is_ready)
            && self
                .orchestrator
                .as_ref()
                .is_none_or(Orchestrator::is_ready)
            && self.worker.as_ref().is_none_or(Worker::is_ready)
            && self.approvals.as_ref().is_none_or(Approvals::is_ready)
            && self.gateway.as_ref().is_none_or(Gateway::is_ready)
    }

    /// Cancels no run: whatever is unfinished goes back to the queue.
    pub async fn shut_down(&self, drain: Duration) {
        self.closing.cancel();
        let leads = futures::future::OptionFuture::from(
            self.orchestrator.as_ref().map(Orchestrator::drain),
        );
        let tasks = futures::future::OptionFuture::from(self.worker.as_ref().map(Worker::drain));
        if tokio::time::timeout(drain, futures::future::join(leads, tasks))
            .await
            .is_err()
        {
            tracing::warn!("leaving with work under way; it is taken over when its leases run out");
        }
        if let Some(runner) = self.runners().first() {
            runner.leave().await;
        }
        self.store_closing.cancel();
        if let Some(store) = &self.store {
            store.scrub().await;
        }
    }
}

/// A line that says which agents play a script, if any do.
pub fn script_notice<'a>(
    agents: impl Iterator<Item = &'a retinue_config::Agent>,
) -> Option<String> {
    let scripted = agents.filter(|agent| {
        agent
            .local()
            .is_some_and(|local| local.models.iter().any(|model| model.is_scripted()))
    });
    let names: Vec<_> = scripted.map(|agent| agent.name.as_str()).collect();
    (!names.is_empty()).then(|| {
        format!(
            "Scripted: the replies of {} are played from a file, and no model is called. Use \
             --model for a real one.",
            names.join(", ")
        )
    })
}
