//! Where guardrails meet the loop: what is withheld from the log, and when it is let in.

pub(crate) mod arguments;
mod files;
pub(crate) mod history;
pub(crate) mod input;
pub(crate) mod output;
