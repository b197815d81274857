//! Drives the agent loop: pulls tasks, holds their leases, commits what the loop decides and
//! performs its effects.
//!
//! Orchestrators and workers are both a [`Runner`]; they differ in the queues that they pull from.
//! A runner reaches the store only through [`StoreLink`] and all else only through [`World`], so a
//! simulation can run it.

mod cache;
mod calls;
mod chat_span;
mod claims;
mod deltas;
mod driver;
mod link;
mod loading;
mod metrics;
mod model_listener;
mod store_link;
mod task;
mod world;

use std::{
    sync::Arc,
    sync::Mutex,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use retinue_agent::Team;
use retinue_config::Config;
use retinue_mesh::{Clock, Store, lock, spawn_core, telemetry::Tracing};
use retinue_model::{Code, Failure, NewRun, Offer, ProcessId, Queue};
use retinue_proto::{FORMAT, api};
pub use store_link::{Attachment, Requests, StoreLink};
use tokio::time::{Instant, timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
pub use world::World;

/// How long a start waits for the store before its caller is told.
const START_PATIENCE: Duration = Duration::from_secs(3);

/// How often a full runner hands a task back. Each time costs a commit and a claim.
const YIELD_PERIOD: Duration = Duration::from_millis(50);

/// What all the runners of a process share.
#[derive(Clone)]
pub struct Resources {
    /// The configured agents.
    pub team: Arc<Team>,
    /// Where tasks come from and commits go.
    pub store: Arc<dyn StoreLink>,
    /// What effects act on.
    pub world: Arc<dyn World>,
    /// `None` if traces are not exported.
    pub tracing: Option<Tracing>,
    /// How long a claim lasts without a renewal.
    pub lease: Duration,
    /// The time that goes in the log.
    pub clock: Clock,
}

impl Resources {
    /// The real store, providers and tools. At most `max_commands` programs run at once.
    pub fn new(
        config: Config,
        store: Store,
        tracing: Option<Tracing>,
        lease: Duration,
        max_commands: usize,
    ) -> Self {
        Self {
            world: Arc::new(world::RealWorld::new(&config, store.clone(), max_commands)),
            team: Arc::new(Team::new(config)),
            store: Arc::new(store),
            tracing,
            lease,
            clock: Clock::System,
        }
    }

    /// The configuration that the process started with.
    pub fn config(&self) -> &Config {
        &self.team.config
    }
}

/// Pulls tasks from some queues, and drives as many at once as it has slots.
#[derive(Clone)]
pub struct Runner(Arc<Shared>);

struct Shared {
    resources: Resources,
    usage: metrics::UsageMeter,
    process: ProcessId,
    queues: Vec<Queue>,
    slots: AtomicU32,
    link: link::Link,
    claims: claims::Claims,
    cache: cache::Cache,
    drivers: TaskTracker,
    draining: CancellationToken,
    next_yield: Mutex<Instant>,
}

impl Runner {
    /// Starts pulling tasks from `queues`.
    pub fn start(resources: Resources, mut queues: Vec<Queue>, slots: u32) -> Self {
        queues.push(Queue::closing());
        let shared = Arc::new(Shared {
            queues,
            resources,
            usage: metrics::UsageMeter::new(),
            process: ProcessId(fastrand::u64(1..)),
            slots: AtomicU32::new(slots),
            link: link::Link::default(),
            claims: claims::Claims::default(),
            cache: cache::Cache::default(),
            drivers: TaskTracker::new(),
            draining: CancellationToken::new(),
            next_yield: Mutex::new(Instant::now()),
        });
        spawn_core("the link to the store", link::maintain(shared.clone()));
        spawn_core("the renewal of leases", claims::renew(shared.clone()));
        Self(shared)
    }

    /// Stores a new run over this runner's own stream, where it joins the commits on their way.
    pub async fn start_run(&self, run: NewRun) -> Result<api::Run, Failure> {
        let link = &self.0.link;
        if timeout(START_PATIENCE, link.connected()).await.is_err() {
            return Err(Code::Unavailable.because("the store service is out of reach"));
        }
        link.start_run(run).await
    }

    /// Stops claiming, lets the calls under way finish, and hands every task back.
    pub async fn drain(&self) {
        self.0.draining.cancel();
        // The reply comes after every assignment that was made before the store knew.
        self.0.link.offer(self.0.offer()).await.ok();
        self.0.drivers.close();
        self.0.drivers.wait().await;
    }

    /// Gives back what the process holds of providers' limits. Call it once all its runners have
    /// drained.
    pub async fn leave(&self) {
        self.0.resources.world.leave().await;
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

    /// The queues that it pulls from.
    pub fn queues(&self) -> &[Queue] {
        &self.0.queues
    }

    /// How many tasks it holds at most.
    pub fn slots(&self) -> u32 {
        self.0.slots.load(Ordering::Relaxed)
    }

    /// Changes that. It keeps the tasks that it holds already.
    pub fn resize(&self, slots: u32) {
        if self.0.slots.swap(slots, Ordering::Relaxed) != slots {
            self.0.link.resize(slots);
        }
    }

    /// How many tasks it holds now.
    pub fn busy(&self) -> u32 {
        self.0.claims.count()
    }
}

impl Shared {
    /// Whether a task that is between model calls should go back to the queue. While a runner is
    /// full that happens now and then, so that long tasks cannot keep other runs from every slot.
    fn wants_a_slot_back(&self) -> bool {
        if self.claims.count() < self.slots.load(Ordering::Relaxed) {
            return false;
        }
        let now = Instant::now();
        let mut next_yield = lock(&self.next_yield);
        let is_due = *next_yield <= now;
        if is_due {
            *next_yield = now + YIELD_PERIOD;
        }
        is_due
    }

    fn offer(&self) -> Offer {
        Offer {
            process: self.process,
            queues: if self.draining.is_cancelled() {
                Vec::new()
            } else {
                self.queues.clone()
            },
            slots: self.slots.load(Ordering::Relaxed),
            lease_ms: self.lease_ms(),
            held: self.claims.held(),
            format: FORMAT,
        }
    }

    /// Calls start only in the first half of a lease, which leaves them time to be sent before it
    /// can run out.
    fn permits_end(&self, lease_began_after: Instant) -> Instant {
        lease_began_after + self.resources.lease / 2
    }

    fn lease_ms(&self) -> u32 {
        self.resources
            .lease
            .as_millis()
            .try_into()
            .unwrap_or(u32::MAX)
    }
}
