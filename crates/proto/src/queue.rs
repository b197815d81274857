//! Names of the queues that tasks wait in.
//!
//! A name starts with the log's version, so that during an upgrade no process claims a log it cannot read.

/// Tasks that only need their conversation closed, which takes no definition.
pub const CLOSING: &str = "1/close";

/// Stands for every registered agent, whose definitions travel with the run.
pub const REGISTERED: &str = "*";

/// Leads of one agent, which orchestrators pull.
pub fn lead(agent: &str) -> String {
    format!("1/lead/{agent}")
}

/// Sub-agent tasks of one agent, which workers pull.
pub fn task(agent: &str) -> String {
    format!("1/task/{agent}")
}
