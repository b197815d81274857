//! The processes of the simulated mesh, and what befalls them.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use retinue_agent::Team;
use retinue_mesh::{Clock, lock};
use retinue_model::{DEFAULT_POOL, Queue};
use retinue_runner::{Resources, Runner};
use retinue_store::{Mode, Options, Runners, engine::Engine};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{
    chance,
    checks::Witness,
    database::{Connection, Database},
    network::{Host, Network},
    promptness::Promptness,
    weather::{Dice, LEASE, Weather},
    world::Outside,
};

const STORES: usize = 2;
const RUNNERS: [Role; 4] = [
    Role::Orchestrator,
    Role::Orchestrator,
    Role::Worker,
    Role::Worker,
];
const TICK: Duration = Duration::from_millis(50);

pub type Replicas = Arc<Mutex<Vec<Replica>>>;

pub struct Cluster {
    pub dice: Arc<Dice>,
    pub clock: Clock,
    pub team: Arc<Team>,
    pub database: Arc<Database>,
    pub witness: Arc<Witness>,
    stores: Replicas,
    runners: Mutex<Vec<(Runner, Arc<Host>)>>,
}

/// One store.
#[derive(Clone)]
pub struct Replica {
    pub engine: Arc<Engine>,
    pub connection: Arc<Connection>,
}

#[derive(Clone, Copy)]
enum Role {
    Orchestrator,
    Worker,
}

impl Cluster {
    pub async fn start(dice: Arc<Dice>) -> Self {
        let clock = Clock::Runtime(dice.began);
        let witness = Arc::new(Witness::default());
        let database = Database::new(Promptness::new(dice.weather), witness.clone(), clock);
        let team = Team::new(chance::config(&mut dice.rng()));
        let cluster = Self {
            dice,
            clock,
            team: Arc::new(team),
            database: Arc::new(database),
            witness,
            stores: Arc::default(),
            runners: Mutex::default(),
        };
        for _ in 0..STORES {
            let store = cluster.start_store().await;
            lock(&cluster.stores).push(store);
        }
        *lock(&cluster.runners) = RUNNERS.map(|role| cluster.start_runner(role)).into();
        sleep(TICK).await;
        cluster
    }

    /// Any store. It may be dead.
    pub fn any_store(&self) -> Arc<Engine> {
        lock(&self.stores)[self.dice.rng().usize(..STORES)]
            .engine
            .clone()
    }

    pub async fn first_finding(&self) -> String {
        loop {
            self.database.check_promptness();
            if let Some(finding) = self.witness.first_finding() {
                return finding;
            }
            sleep(TICK).await;
        }
    }

    /// Goes on for ever.
    pub async fn suffer_faults(&self) {
        loop {
            sleep(self.dice.up_to(4 * TICK)).await;
            let index = self.dice.rng().usize(..RUNNERS.len());
            if self.dice.strikes(25) {
                let (_, host) = self.replace_runner(index);
                host.dead.cancel();
            } else if self.dice.strikes(25) {
                let (runner, host) = self.replace_runner(index);
                tokio::spawn(async move {
                    runner.drain().await;
                    host.dead.cancel();
                });
            } else if self.dice.strikes(25) {
                let until = Instant::now() + self.dice.up_to(3 * LEASE);
                *lock(&lock(&self.runners)[index].1.cut_off_until) = until;
            } else if self.dice.strikes(50) {
                self.restart_store(index % STORES).await;
            }
        }
    }

    async fn restart_store(&self, index: usize) {
        lock(&self.stores)[index].connection.dead.cancel();
        sleep(self.dice.up_to(LEASE)).await;
        let store = self.start_store().await;
        lock(&self.stores)[index] = store;
    }

    /// Starts a runner in another's place, and returns that one.
    fn replace_runner(&self, index: usize) -> (Runner, Arc<Host>) {
        let successor = self.start_runner(RUNNERS[index]);
        std::mem::replace(&mut lock(&self.runners)[index], successor)
    }

    async fn start_store(&self) -> Replica {
        let connection = Arc::new(Connection {
            database: self.database.clone(),
            dice: self.dice.clone(),
            dead: CancellationToken::new(),
        });
        let options = Options {
            lease: LEASE,
            runners: Runners::Elsewhere,
            mode: Mode::Serving,
            retention: None,
            decision_retention: None,
            max_active_runs: usize::MAX,
            closing: connection.dead.clone(),
        };
        let engine = Engine::start(connection.clone(), options, self.clock).await;
        Replica { engine, connection }
    }

    fn start_runner(&self, role: Role) -> (Runner, Arc<Host>) {
        let host = Arc::new(Host::new(self.dice.clone()));
        let agents = self.team.config.agents.keys();
        let queues = match role {
            Role::Orchestrator => agents.map(|agent| Queue::leads(agent)).collect(),
            Role::Worker => agents
                .map(|agent| Queue::tasks(DEFAULT_POOL, agent))
                .collect(),
        };
        // In calm weather no task may have to wait for a slot.
        let slots = match self.dice.weather {
            Weather::Stormy => self.dice.rng().u32(1..5),
            Weather::Calm | Weather::CalmBut(_) => 1000,
        };
        let resources = Resources {
            team: self.team.clone(),
            store: Arc::new(Network {
                host: host.clone(),
                stores: self.stores.clone(),
            }),
            world: Arc::new(Outside {
                host: host.clone(),
                database: self.database.clone(),
                witness: self.witness.clone(),
            }),
            tracing: None,
            lease: LEASE,
            clock: self.clock,
        };
        (Runner::start(resources, queues, slots), host)
    }
}
