//! Drives the agent loop: pulls tasks, holds their leases, commits what the loop decides and
//! performs its effects.
//!
//! Orchestrators and workers are both a [`Runner`]; they differ in the queues that they pull from.

mod calls;
mod chat_span;
mod claims;
mod driver;
mod link;
mod memory;
mod metrics;

use std::{sync::Arc, time::Duration};

use retinue_agent::Team;
use retinue_config::Config;
use retinue_mesh::{Store, spawn_core, telemetry::Tracing};
use retinue_models::Models;
use retinue_proto::{
    Code, FORMAT, Failure, api,
    mesh::{NewRun, Offer, attach_request, attach_response},
    queue,
};
use retinue_tools::Tools;
use tokio::time::Instant;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// How long a start waits for the store before its caller is told.
const START_PATIENCE: Duration = Duration::from_secs(3);

/// What all the runners of a process share.
#[derive(Clone)]
pub struct Setting {
    team: Arc<Team>,
    models: Arc<Models>,
    tools: Arc<Tools>,
    pub store: Store,
    pub tracing: Option<Tracing>,
    lease: Duration,
}

impl Setting {
    pub fn new(
        config: Config,
        store: Store,
        tracing: Option<Tracing>,
        lease: Duration,
        max_commands: usize,
    ) -> Self {
        let tools = Arc::new(Tools::new(&config, store.clone(), max_commands));
        Self {
            models: Arc::new(Models::new(&config)),
            tools,
            team: Arc::new(Team::new(config)),
            store,
            tracing,
            lease,
        }
    }

    pub fn config(&self) -> &Config {
        &self.team.config
    }
}

#[derive(Clone)]
pub struct Runner(Arc<Shared>);

struct Shared {
    setting: Setting,
    spending: metrics::Spending,
    process: u64,
    queues: Vec<String>,
    slots: u32,
    link: link::Link,
    claims: claims::Claims,
    memory: memory::Memory,
    drivers: TaskTracker,
    draining: CancellationToken,
}

impl Runner {
    /// Starts pulling tasks from `queues`.
    pub fn start(setting: Setting, queues: impl IntoIterator<Item = String>, slots: u32) -> Self {
        let shared = Arc::new(Shared {
            queues: queues
                .into_iter()
                .chain([queue::CLOSING.to_owned()])
                .collect(),
            setting,
            spending: metrics::Spending::new(),
            process: fastrand::u64(1..),
            slots,
            link: link::Link::default(),
            claims: claims::Claims::default(),
            memory: memory::Memory::default(),
            drivers: TaskTracker::new(),
            draining: CancellationToken::new(),
        });
        spawn_core("the link to the store", link::maintain(shared.clone()));
        spawn_core("the renewal of leases", claims::renew(shared.clone()));
        Self(shared)
    }

    /// Stores a new run over this runner's own stream, where it joins the commits on their way.
    pub async fn start_run(&self, run: NewRun) -> Result<api::Run, Failure> {
        let unavailable = |_| Code::Unavailable.because("the store service is out of reach");
        tokio::time::timeout(START_PATIENCE, self.0.link.connected())
            .await
            .map_err(unavailable)?;
        match self
            .0
            .link
            .request(attach_request::Kind::Start(Box::new(run)))
            .await?
        {
            attach_response::Kind::Started(run) => Ok(*run),
            _ => Err(Code::Internal.because("the store gave the wrong kind of reply")),
        }
    }

    /// Stops claiming, lets the tools under way finish, and hands every task back.
    pub async fn drain(&self) {
        self.0.draining.cancel();
        // The reply comes after every assignment that was made before the store knew.
        self.0
            .link
            .request(attach_request::Kind::Offer(self.0.offer()))
            .await
            .ok();
        self.0.drivers.close();
        self.0.drivers.wait().await;
    }

    /// Whether it is attached to the store and taking work.
    pub fn is_ready(&self) -> bool {
        self.0.link.is_connected() && !self.0.draining.is_cancelled()
    }

    /// Reports its slots as metrics, under the name of its service.
    pub fn observed_as(self, service: &'static str) -> Self {
        metrics::observe_slots(&self, service);
        self
    }

    pub fn queues(&self) -> &[String] {
        &self.0.queues
    }

    pub fn slots(&self) -> u32 {
        self.0.slots
    }

    pub fn busy(&self) -> u32 {
        self.0.claims.held().len() as u32
    }
}

impl Shared {
    fn offer(&self) -> Offer {
        Offer {
            process: self.process,
            queues: if self.draining.is_cancelled() {
                Vec::new()
            } else {
                self.queues.clone()
            },
            slots: self.slots,
            lease_ms: self.lease_ms(),
            held: self.claims.held(),
            format: FORMAT,
        }
    }

    /// Calls start only in the first half of a lease, which leaves them time to be sent before it
    /// can run out.
    fn permits_end(&self, lease_began_after: Instant) -> Instant {
        lease_began_after + self.setting.lease / 2
    }

    fn lease_ms(&self) -> u32 {
        self.setting
            .lease
            .as_millis()
            .try_into()
            .unwrap_or(u32::MAX)
    }
}
