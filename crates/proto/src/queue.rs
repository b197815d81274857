//! Names of the queues that tasks wait in.
//!
//! Stored tasks hold these names, so their form must stay as it is.
/// Tasks that only need their conversation closed, which takes no definition.
pub const CLOSING: &str = "1/close";

/// Stands for every registered agent, whose definitions travel with the run.
pub const REGISTERED: &str = "*";

/// Leads of one agent, which orchestrators pull.
pub fn lead(agent: &str) -> String {
    format!("1/lead/{agent}")
}

/// The pool of agents and workers that name none.
pub const DEFAULT_POOL: &str = "default";

/// Sub-agent tasks of one agent, which the workers of its pool pull.
pub fn task(pool: &str, agent: &str) -> String {
    format!("1/task/{pool}/{agent}")
}

/// The pool that pulls from a queue; `None` if orchestrators do.
pub fn pool_of(queue: &str) -> Option<&str> {
    Some(queue.split_once("/task/")?.1.split_once('/')?.0)
}
