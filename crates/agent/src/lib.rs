//! The agent loop, as a state machine with no I/O and no clock.
//!
//! A [`Conversation`] is the fold of a log. A [`Machine`] takes one and the news of the world, and
//! answers with a [`Plan`]: entries to commit, then effects to perform. Leads, sub-agents and
//! handoff targets all run it.

mod arguments;
mod consult;
mod conversation;
mod coverage;
mod effect;
mod machine;
mod results;
mod team;
mod view;

pub use consult::{Consult, Question, shelf};
pub use conversation::{Conversation, Delegation};
pub use effect::{
    Effect, Input, Plan, Prompt, RemoteAsk, RemoteCall, RemoteEnd, RemoteReply, RemoteRequest,
    ToolCall,
};
pub use machine::{MAX_CALLS_PER_STEP, Machine};
pub use results::clip;
pub use team::{Offered, Team};
pub use view::{Item, Shown};
