//! The agent loop, as a state machine with no I/O and no clock.
//!
//! A [`Conversation`] is the fold of a log. A [`Machine`] takes one and the news of the world, and
//! answers with a [`Plan`]: entries to commit, then effects to perform. Leads, sub-agents and
//! handoff targets all run it.
//!
//! Calls go one way. The machine calls a turn, a turn calls features, and a feature calls those
//! below it and the context, through which it reads the log and writes to the outbox.

mod approvals;
mod arguments;
mod builtins;
mod calls;
mod catalog;
mod checks;
mod compaction;
mod consult;
mod context;
mod conversation;
mod delegate;
mod effect;
mod files;
mod guardrails;
mod handoffs;
mod hooks;
mod inquiries;
mod instructions;
mod loops;
mod machine;
mod memory;
mod model_call;
mod offers;
mod outbox;
mod output;
mod own_tools;
mod permissions;
mod policy;
mod progress;
mod refusals;
mod results;
mod screening;
mod spending;
mod steps;
mod tasks;
mod team;
#[cfg(test)]
mod testing;
mod toolbox;
mod turn;
mod waits;
mod withheld;
mod workspace;

pub use conversation::{Conversation, Delegation, Item, ShownResult};
pub use effect::*;
pub use machine::Machine;
pub use memory::memory_slot;
pub use model_call::MAX_CALLS_PER_STEP;
pub use team::{Offered, Team};
