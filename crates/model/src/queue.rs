//! The queues that tasks wait in. Stored tasks hold their names, so those must keep their form.

/// Names a queue. A process pulls only from those of the agents that it knows.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Queue(String);

/// The pool of agents and workers that name none.
pub const DEFAULT_POOL: &str = "default";

const CLOSING: &str = "1/close";

/// Stands for every registered agent, since their definitions travel with the run.
const REGISTERED: &str = "*";

impl Queue {
    /// Takes a name that was stored or sent.
    pub fn new(name: impl Into<String>) -> Self {
        Self(name.into())
    }

    /// Tasks that only need their conversation closed, which any process can do.
    pub fn closing() -> Self {
        Self::new(CLOSING)
    }

    /// Leads of one configured agent, which orchestrators pull.
    pub fn leads(agent: &str) -> Self {
        Self(format!("1/lead/{agent}"))
    }

    /// Leads of every registered agent.
    pub fn registered_leads() -> Self {
        Self::leads(REGISTERED)
    }

    /// Sub-agent tasks of one configured agent, which the workers of its pool pull.
    pub fn tasks(pool: &str, agent: &str) -> Self {
        Self(format!("1/task/{pool}/{agent}"))
    }

    /// Sub-agent tasks of every registered agent.
    pub fn registered_tasks(pool: &str) -> Self {
        Self::tasks(pool, REGISTERED)
    }

    /// Whether this is [`Queue::closing`].
    pub fn is_closing(&self) -> bool {
        self.0 == CLOSING
    }

    /// The pool of workers that pulls from it; `None` if it is not for workers alone.
    pub fn pool(&self) -> Option<&str> {
        let (_, rest) = self.0.split_once("/task/")?;
        let (pool, _) = rest.split_once('/')?;
        Some(pool)
    }

    /// What it shares with the queues that the same processes pull from: those of all leads, or of
    /// one pool.
    pub fn class(&self) -> &str {
        self.0.rsplit_once('/').map_or("", |(class, _)| class)
    }

    /// The name as it is stored.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<Queue> for String {
    fn from(queue: Queue) -> Self {
        queue.0
    }
}
